-- A runner's way from boot to a session that may claim.

-- Spends a single-use token. Only the call that spent it, known by its key, may use it again.
create or replace function _spend(p_token_id uuid, p_key text) returns boolean
language plpgsql as $$
begin
    update _token t set spent_by = coalesce(p_key, gen_random_uuid()::text)
    where id = p_token_id and _token_status(t, _now()) = 'active' and (spent_by is null or spent_by = p_key);
    return found;
end $$;

create or replace function exchange_bootstrap(hash text, key text default null, presence boolean default false)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    t _token := (select _token from _token where _token.hash = decode(hash, 'hex') and _token.kind = 'bootstrap');
    v_instance _instance := _lock_instance(t.subject);
    v_now timestamptz := _now();
begin
    if v_instance.id is null or (v_instance.booted_at is not null and v_instance.control_until is null)
        or not _spend(t.id, key)
    then
        return _refused('runner-bootstrap-token-invalid');
    end if;
    update _instance set
        booted_at = coalesce(booted_at, v_now), updated_at = v_now,
        control_until = coalesce(control_until, v_now + interval '1 hour')
    where id = v_instance.id returning * into v_instance;
    perform _hear(v_instance.id);
    return jsonb_strip_nulls(jsonb_build_object(
        'runner_instance_id', v_instance.id, 'expires_at', _wire_time(v_instance.control_until),
        'control_session_token', _issue('control', v_instance.id, null, v_instance.control_until - v_now),
        'presence_token', case when presence then _issue('presence', v_instance.id, null, '1 day') end));
end $$;
comment on function exchange_bootstrap is
    'Spends a bootstrap token, given by its SHA-256 in hex, and opens the instance''s control session.';

-- A fresh activation token, the only one that works from now on. Null while there is no assignment.
create or replace function _activation(p_instance_id uuid) returns jsonb
language plpgsql as $$
declare
    v_workspace_id uuid := (
        select workspace_id from _instance
        where id = p_instance_id and state = 'running' and session_id is null and released_at is null);
begin
    if v_workspace_id is null then
        return '{"activation_token": null}';
    end if;
    perform _revoke_issued(p_instance_id, 'activation');
    return jsonb_build_object(
        'activation_token', _issue('activation', p_instance_id, v_workspace_id, '300 seconds'));
end $$;

create or replace function enroll_instance(
    instance uuid, labels jsonb, provider_kind text, protocol_version text, capabilities jsonb default null
) returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_instance _instance := _lock_instance(instance);
    v_now timestamptz := _now();
    v_labels text[] := _label_set(labels, (select _barred_labels(t) from _token t where t.id = v_instance.provisioner_id));
begin
    if (v_instance.control_until > v_now) is not true then
        return _refused('unauthorized');
    end if;
    -- Or its job would start one such machine after another.
    perform _close_instance(v_instance.id, 'failed',
        format('its runner has the labels %s, and its template promised %s', to_json(v_labels), to_json(v_instance.labels)), v_now)
    from _runner_reservation reservation
    where reservation.id = v_instance.intended_reservation_id and v_instance.boot_by is not null
        and v_instance.closed_at is null and not v_labels @> reservation.labels;
    if found or v_instance.closed_at is not null then
        return _refused('runner-control-session-invalid');
    end if;
    update _instance set
        state = 'running', reported_at = v_now, updated_at = v_now, enrolled_at = coalesce(_instance.enrolled_at, v_now),
        first_seen = jsonb_build_object('running', v_now) || _instance.first_seen
    where _instance.id = v_instance.id;
    perform _hear(v_instance.id);
    update _instance set
        labels = v_labels, enrolled_labels = v_labels, provider_kind = provider_kind,
        protocol_version = protocol_version, capabilities = capabilities
    where _instance.id = v_instance.id and _instance.assigned_at is null;
    if _assign(v_instance.provisioner_id, coalesce(v_instance.intended_reservation_id, v_instance.reservation_id),
        array[v_instance.id], v_now) is null
    then
        return _activation(v_instance.id);
    end if;
    perform _signal_provisioner(v_instance.provisioner_id);  -- it can be adopted now
    return '{"activation_token": null}';
end $$;
comment on function enroll_instance is
    'Records that a runner is up, and assigns it to the reservation that it was started for.';

create or replace function _hear_waiting(p_instance_id uuid) returns void
language plpgsql as $$
begin
    -- One that was silent can be adopted again.
    perform _signal_provisioner(provisioner_id) from _instance where id = p_instance_id and _is_silent(_instance, _now());
    perform _hear(p_instance_id);
end $$;

create or replace function heartbeat_instance(instance uuid)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
begin
    if ((_lock_instance(instance)).control_until > _now()) is not true then
        return _refused('unauthorized');
    end if;
    update _instance set reported_at = _now(), updated_at = _now() where id = instance and closed_at is null;
    perform _hear_waiting(instance);
    return '{"ok": true}';
end $$;
comment on function heartbeat_instance is 'Records that a runner which waits for an assignment is alive.';

create or replace function poll_assignment(instance uuid, again boolean default false)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
begin
    if ((_lock_instance(instance)).control_until > _now()) is not true then
        return _refused('unauthorized');
    elsif not again then
        perform _hear_waiting(instance);
    end if;
    return _activation(instance);
end $$;
comment on function poll_assignment is
    'Returns a new activation token if the instance has been assigned. `again`: the server asks, and not the runner.';

create or replace function register_runner(
    token uuid, labels jsonb, capabilities jsonb default null, key text default null, host text default null
) returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    t _token := (select _token from _token where _token.id = token and _token.kind in ('runner', 'activation'));
    v_instance _instance := _lock_instance(t.subject);
    v_owner _token := coalesce((select _token from _token where _token.id = v_instance.provisioner_id), t);
    v_labels text[] := _label_set(labels, _barred_labels(v_owner));
    v_now timestamptz := _now();
    v_id uuid := case when key is null then gen_random_uuid() else _as_uuid(format('%s/%s', token, key)) end;
begin
    perform _check_name('host', host) where host is not null;
    if t.id is null or _token_status(t, v_now) <> 'active' or (t.kind = 'activation' and (
        v_instance.workspace_id is null or v_instance.session_id <> v_id
        or coalesce(v_instance.closed_at, v_instance.released_at) is not null))
    then
        return _refused('unauthorized');
    elsif v_labels = '{}' then
        return _refused('runner-labels-reserved', jsonb_build_object('labels', _label_set(labels)));
    elsif t.kind = 'activation' then
        v_labels := array(select label from unnest(v_labels) label
            where label = any(v_instance.labels || v_instance.enrolled_labels));
        if v_labels = '{}' then
            return _refused('empty-runner-labels');
        elsif not _spend(t.id, key) then
            return _refused('unauthorized');
        end if;
        update _instance set session_id = v_id, control_until = null, updated_at = v_now where id = v_instance.id;
        perform _revoke_issued(v_instance.id, 'control'), _hear(v_instance.id);
    end if;
    insert into _session (
        id, workspace_id, token_id, instance_id, labels, capabilities, capabilities_at, created_at, seen_at, host)
    values (v_id, t.workspace_id, v_owner.id, v_instance.id, v_labels, capabilities, v_now, v_now, v_now, host)
    on conflict do nothing;
    return jsonb_build_object(
        'session_id', v_id, 'session_token', _issue('session', v_id, t.workspace_id, '1 hour'),
        'mode', case when v_instance.id is null then 'manual' else 'activation' end,
        'max_claims', case when v_instance.id is not null then 1 end);
end $$;
comment on function register_runner is
    'Opens a session with the id of a runner or activation token. The latter allows one claim.';
