-- Provisioners and runners: what the other files of this folder share.
--
--     poll --> _runner_reservation --> _instance --> _session --> _execution --> _lease
--
-- A runner job is a job with the option `labels`; its tenant is its workspace. A provisioner's poll
-- reserves units of the demand for such jobs. It records an instance for each machine; the machine
-- enrols and registers a session; the session claims by making a momentary offer to promotion.
--
-- The public functions return the protocol's JSON. A refusal is {"code": ...} and raises nothing.
-- They trust the id of the caller that they are given: the service has authenticated it.
--
-- A provisioner's lock guards all of its reservations and instances. A runner's claims and heartbeats
-- take its instance's row alone. sql/README.md has the lock order.

create or replace function _refused(p_code text, p_details jsonb default null) returns jsonb
language sql immutable
return jsonb_strip_nulls(jsonb_build_object('code', p_code, 'details', p_details));

-- Clients refuse any offset, +00:00 too.
create or replace function _wire_time(p_time timestamptz) returns text
language sql stable return to_char(p_time at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"');

-- The text itself if it is a UUID, and otherwise one made from it.
create or replace function _as_uuid(p_text text) returns uuid
language sql immutable
return (case when _is_uuid(p_text) then p_text else overlay(overlay(
    left(encode(sha256(convert_to(p_text, 'UTF8')), 'hex'), 32) placing '8' from 13) placing '8' from 17)
end)::uuid;

create or replace function _label_set(p_labels jsonb, p_without text[] default '{}') returns text[]
language sql immutable
return array(
    select distinct lower(label collate "C") from jsonb_array_elements_text(p_labels) label
    where lower(label collate "C") <> all(p_without) order by 1);

create or replace function _checked_labels(p_labels jsonb) returns jsonb
language plpgsql as $$
declare
    v_bad jsonb;
begin
    if jsonb_array_length(p_labels) not between 1 and 20 then
        perform _refuse(format('labels must be 1 to 20 names, not %s', jsonb_array_length(p_labels)));
    end if;
    select label into v_bad from jsonb_array_elements(p_labels) label
    where jsonb_typeof(label) <> 'string'
        or btrim(label #>> '{}') collate "C" !~ '^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$';
    if found then
        perform _refuse(format(
            'a label is up to 128 ASCII letters, digits, ".", "_" and "-", and starts with a letter '
            'or digit, unlike %s', left(v_bad::text, 80)));
    end if;
    return to_jsonb(_label_set((select jsonb_agg(btrim(label)) from jsonb_array_elements_text(p_labels) label)));
end $$;

-- The labels that the holder of this token may not use.
create or replace function _barred_labels(t _token) returns text[]
language plpgsql stable as $$
begin
    return case when t.workspace_id is null then '{}' else (select reserved_labels from _runner_settings) end;
end $$;

create or replace function configure_runners(
    inout installation_workspaces text[] default null, inout reserved_labels text[] default null,
    out details jsonb
) language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
begin
    perform _check_name('workspace', name) from unnest(installation_workspaces) name;
    perform _checked_labels(jsonb_build_array(label)) from unnest(reserved_labels) label;
    perform _notify('http:demand', '{}') where num_nonnulls(installation_workspaces, reserved_labels) > 0;
    update _runner_settings settings set
        installation_workspaces = coalesce(installation_workspaces, settings.installation_workspaces),
        reserved_labels = _label_set(to_jsonb(coalesce(reserved_labels, settings.reserved_labels)))
    where settings.only_row
    returning settings.installation_workspaces, settings.reserved_labels into installation_workspaces, reserved_labels;
    details := '{}';
end $$;
comment on function configure_runners is
    'Sets, and returns, the workspaces that installation provisioners may serve (''{*}'' for all) and '
    'the labels that only they may offer. Null leaves a setting as it is.';

-- Wakes the workspace's waiting polls: with labels, only those that could serve them.
create or replace function _signal_demand(p_workspace text, p_labels jsonb default null) returns void
language plpgsql as $$
begin
    perform _notify('http:demand', jsonb_build_object('workspace', p_workspace, 'labels', p_labels));
end $$;

-- For a runner job that enters the queue or is parked: the service also sets its alarm by this.
create or replace function _announce_demand(p_resource_id bigint, p_options jsonb) returns void
language plpgsql as $$
begin
    perform _signal_demand(p_options ->> 'tenant', p_options -> 'labels')
    from _resource where id = p_resource_id and notify and not p_options ? 'notify';
end $$;

-- For news of a request that only a turn can act on. No worker may be there to take one for a runner job.
create or replace function _ask_service_for_turn(p_resource_id bigint, p_options jsonb) returns void
language plpgsql as $$
begin
    if p_options ? 'labels' then
        insert into _arrival (resource_id, lane, queued, parked, context, announce, shape)
        values (p_resource_id, 0, 0, 0, 0, false, jsonb_build_object('labels', p_options -> 'labels'));
        perform _announce_demand(p_resource_id, p_options);
    end if;
end $$;

create or replace function _signal_provisioner(p_id uuid) returns void
language plpgsql as $$
begin
    perform _notify('http:demand', jsonb_build_object('provisioner', p_id));
end $$;

create or replace function _signal_instance(p_id uuid) returns void
language plpgsql as $$
begin
    perform _notify('http:instance/' || p_id::text, '{}');
end $$;

-- Returns its token as it is once the lock is held, since a revocation may have gone first.
create or replace function _lock_provisioner(p_id uuid) returns _token
language plpgsql as $$
declare
    t _token;
begin
    perform pg_advisory_xact_lock(_lock_key('provisioner/' || p_id::text));
    select * into t from _token where id = p_id and kind = 'provisioner';
    if not found then
        perform _refuse(format('unknown provisioner %s', p_id));
    end if;
    return t;
end $$;

create or replace function _try_provisioner(p_id uuid) returns boolean
language plpgsql as $$
begin
    return pg_try_advisory_xact_lock(_lock_key('provisioner/' || p_id::text));
end $$;

create or replace function _lock_instance(p_id uuid) returns _instance
language plpgsql as $$
begin
    perform _lock_provisioner(provisioner_id) from _instance where id = p_id;
    return (select _instance from _instance where id = p_id);
end $$;

create or replace function _revoke_issued(p_subject uuid, variadic p_kinds text[]) returns void
language plpgsql as $$
begin
    update _token set revoked_at = _now()
    where subject = p_subject and kind = any(p_kinds) and revoked_at is null;
end $$;

create or replace function _is_in_force(p_reservation_id uuid, p_now timestamptz) returns boolean
language plpgsql stable as $$
begin
    return exists (
        select from _runner_reservation where id = p_reservation_id and ended_at is null and expires_at > p_now);
end $$;

-- The instances that hold its units.
create or replace function _occupants(p_reservation_id uuid) returns uuid[]
language plpgsql stable as $$
begin
    return array(
        select id from _instance where reservation_id = p_reservation_id and released_at is null
        union
        select id from _instance where intended_reservation_id = p_reservation_id and released_at is null);
end $$;

-- How many more machines the provisioner may start for the reservation.
create or replace function _vacancies(p_reservation_id uuid, p_provisioner_id uuid, p_now timestamptz)
returns integer language plpgsql stable as $$
begin
    return coalesce((
        select greatest(units - cardinality(_occupants(id)), 0) from _runner_reservation
        where id = p_reservation_id and provisioner_id = p_provisioner_id and kind = 'launch'
            and ended_at is null and expires_at > p_now), 0);
end $$;

-- Runners that have not registered go back to being idle. The row stays, for the record.
create or replace function _end_reservation(p_id uuid, p_as text, p_now timestamptz) returns void
language plpgsql as $$
declare
    v_id uuid;
begin
    update _runner_reservation set ended_at = least(p_now, expires_at), ended_as = p_as
    where id = p_id and ended_at is null;
    for v_id in
        update _instance set workspace_id = null, reservation_id = null, assigned_at = null
        where reservation_id = p_id and released_at is null and session_id is null returning id
    loop
        perform _revoke_issued(v_id, 'activation');
    end loop;
    update _instance set intended_reservation_id = null where intended_reservation_id = p_id;
end $$;

create or replace function _drop_units(p_reservation_id uuid, p_count integer, p_now timestamptz) returns void
language plpgsql as $$
declare
    v_reservation _runner_reservation;
begin
    update _runner_reservation set units = units - p_count
    where id = p_reservation_id and ended_at is null and expires_at > p_now returning * into v_reservation;
    if found then
        perform _end_reservation(v_reservation.id, 'released', p_now) where v_reservation.units = 0;
        perform _signal_demand(name, to_jsonb(v_reservation.labels)) from _workspace where id = v_reservation.workspace_id;
    end if;
end $$;

-- Gives the instance's unit back for good, unless it has a job. From then on it can get none.
create or replace function _release_unit(p_instance_id uuid, p_now timestamptz) returns void
language plpgsql as $$
declare
    v_instance _instance;
begin
    select * into v_instance from _instance where id = p_instance_id for no key update;  -- after any claim
    if v_instance.released_at is null and not _has_job(v_instance) then
        update _instance set released_at = p_now, intended_reservation_id = null where id = v_instance.id;
        perform _drop_units(coalesce(v_instance.intended_reservation_id, v_instance.reservation_id), 1, p_now);
    elsif v_instance.released_at is null and v_instance.closed_at is not null then
        perform _signal_demand(name) from _workspace where id = v_instance.workspace_id;  -- sets the service's alarm
    end if;
end $$;

-- Takes a machine that has not registered off its reservation. It can be adopted again.
create or replace function _detach(p_instance _instance, p_now timestamptz) returns void
language plpgsql as $$
begin
    update _instance set workspace_id = null, reservation_id = null, intended_reservation_id = null, assigned_at = null
    where id = p_instance.id;
    perform _revoke_issued(p_instance.id, 'activation'),
        _drop_units(coalesce(p_instance.intended_reservation_id, p_instance.reservation_id), 1, p_now);
end $$;

-- The server's own verdict that a machine is gone. If it may have a job, _end_lost_jobs must follow.
create or replace function _close_instance(p_id uuid, p_state text, p_reason text, p_now timestamptz)
returns void language plpgsql as $$
begin
    update _instance set
        state = p_state, reason = p_reason, closed_at = p_now, updated_at = p_now,
        first_seen = jsonb_build_object(p_state, p_now) || first_seen
    where id = p_id and closed_at is null;
    perform _release_unit(p_id, p_now);
end $$;

create or replace function _retire_provisioner(p_id uuid) returns void
language plpgsql as $$
declare
    v_now timestamptz := _now();
    v_id uuid;
begin
    for v_id in
        update _instance set control_until = null where provisioner_id = p_id and session_id is null
        returning id
    loop
        perform _revoke_issued(v_id, 'bootstrap', 'control', 'activation'), _signal_instance(v_id),
            _close_instance(v_id, 'terminated', 'provisioner-revoked', v_now);
    end loop;
    -- Nobody will fill these, and until they expired they would hide demand from other provisioners.
    perform _end_reservation(id, 'withdrawn', v_now), _notify('http:demand', '{}')
    from _runner_reservation where provisioner_id = p_id and ended_at is null;
    delete from _advertisement where provisioner_id = p_id;
    perform _signal_provisioner(p_id);
end $$;

-- The session's newest lease. One that a "job ended" event removed counts for as long as its
-- runner goes on heartbeating, so that the runner and its provisioner both get to hear of it.
create or replace function _bound_execution(p_session_id uuid, p_now timestamptz) returns _execution
language plpgsql stable as $$
begin
    return (
        select e from (
            select e from _execution e where session_id = p_session_id order by token desc limit 100) recent
        where (e).ended_at is null or _awaits_notice(e, p_now)
        order by (e).token desc limit 1);
end $$;

create or replace function _awaits_notice(e _execution, p_now timestamptz) returns boolean
language sql immutable
return e.announced_status is not null and e.cause is distinct from 'lease_expired'
    and e.heartbeat_at > p_now - interval '180 seconds';
