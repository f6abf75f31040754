-- What operators see and do: the tokens of provisioners and manual runners, and lists of machines.

-- A token as the protocol shows it. The nil id stands for whoever made it without an operator token.
create or replace function _token_json(t _token) returns jsonb
language sql volatile as $$
    select jsonb_build_object(
        'id', t.id, 'workspace_id', t.workspace_id, 'prefix', t.prefix, 'name', t.name,
        'scope', case when t.workspace_id is null then 'installation' else 'workspace' end,
        'status', _token_status(t, _now()),
        'created_by_user_id', coalesce(t.created_by, '00000000-0000-0000-0000-000000000000'),
        'revoked_by_user_id', t.revoked_by, 'created_at', _wire_time(t.created_at),
        'updated_at', _wire_time(coalesce(t.revoked_at, t.rotated_at, t.created_at)),
        'expires_at', _wire_time(t.expires_at),
        'revoked_at', _wire_time(t.revoked_at), 'last_seen_at', _wire_time(t.last_seen_at))
$$;

create or replace function workspace_tokens(workspace uuid, kind text)
returns jsonb language sql security definer set search_path from current as $$
    select to_jsonb(array(
        select _token_json(t) from _token t
        where t.subject is null and t.kind = workspace_tokens.kind and t.workspace_id = workspace
            and _token_status(t, (select _now())) = 'active'
        order by t.created_at desc, t.id desc))
$$;
comment on function workspace_tokens is 'A workspace''s usable tokens of one kind, newest first.';

create or replace function create_workspace_token(
    workspace uuid, kind text, actor uuid, name text default null, ttl interval default null
) returns jsonb language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    v record;
begin
    select made.* into strict v
    from _workspace, create_token(kind, _workspace.name, name, ttl, created_by => actor) made
    where _workspace.id = workspace;
    return (select _token_json(t) from _token t where t.id = v.id) || jsonb_build_object('raw_token', v.secret);
end $$;
comment on function create_workspace_token is 'create_token, with the runner protocol''s answer.';

create or replace function revoke_workspace_token(workspace uuid, kind text, id uuid, actor uuid)
returns jsonb language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
begin
    perform revoke_token(t.id, actor) from _token t
    where t.id = id and t.kind = kind and t.workspace_id = workspace;
    return case when found then (select _token_json(t) from _token t where t.id = id)
        else _refused('not-found') end;
end $$;
comment on function revoke_workspace_token is 'revoke_token, with the runner protocol''s answer.';

create or replace function active_provisioners(workspace uuid)
returns jsonb language sql security definer set search_path from current as $$
    select jsonb_build_object('provisioners', array(
        select _token_json(t) from _token t
        where t.subject is null and t.kind = 'provisioner' and t.workspace_id = workspace
            and _token_status(t, (select _now())) = 'active'
            and t.last_seen_at > (select _now()) - interval '120 seconds'
        order by t.last_seen_at desc, t.id))
$$;
comment on function active_provisioners is 'A workspace''s provisioners that were seen within 120 seconds.';

create or replace function active_runners(workspace uuid)
returns jsonb language plpgsql security definer set search_path from current as $$
declare
    v_since timestamptz := _now() - interval '60 seconds';
begin
    return jsonb_build_object('runners', array(
        select jsonb_build_object(
            'state', case when e.id is null then instance.state else 'busy' end,
            'labels', coalesce(instance.labels, (select labels from _session where id = e.session_id), '{}'),
            'runner_session_id', coalesce(e.session_id, instance.session_id),
            'provider_runner_id', instance.provider_runner_id, 'provisioner_id', instance.provisioner_id,
            'template_key', instance.template_key, 'provider_kind', instance.provider_kind,
            'job_id', _as_uuid(e.ids ->> 'jobId'),
            'workflow_run_attempt_id', _as_uuid(e.ids ->> 'workflowRunAttemptId'), 'project_id', e.project_id,
            'reported_at', _wire_time(instance.reported_at), 'last_heartbeat_at', _wire_time(e.heartbeat_at))
        from (
            select * from _instance where workspace_id = workspace and closed_at is null and updated_at > v_since
            order by updated_at desc limit 1000) instance
        full join (
            select * from _execution
            where workspace_id = workspace and ended_at is null and token is not null and heartbeat_at > v_since
            order by heartbeat_at desc limit 1000) e on e.session_id = instance.session_id
        order by greatest(instance.updated_at, e.heartbeat_at) desc, instance.number desc, e.token desc));
end $$;
comment on function active_runners is 'A workspace''s machines and leases that were heard of within 60 seconds.';

-- The first call under a key, or a refusal. Its token_id is null if this call is the first.
create or replace function _administer(
    p_actor uuid, p_key text, p_request jsonb, out admin_call _admin_call, out refusal jsonb
) language plpgsql as $$
begin
    insert into _admin_call (actor, key, request, correlation_id, made_at)
    values (p_actor, p_key, p_request, gen_random_uuid(), _now()) on conflict do nothing;
    select * into admin_call from _admin_call where actor = p_actor and key = p_key;
    refusal := case when admin_call.request <> p_request then _refused('idempotency-key-reused') end;
end $$;

create or replace function _record_action(p_call _admin_call, p_token_id uuid) returns void
language plpgsql as $$
begin
    perform _emit('administration.action.performed', null, jsonb_build_object(
        'actorId', p_call.actor, 'command', 'runners.provisioner_token.' || (p_call.request ->> 'action'),
        'targetType', 'provisioner-token', 'targetId', p_token_id, 'reason', p_call.request -> 'reason',
        'correlationId', p_call.correlation_id, 'occurredAt', _wire_time(p_call.made_at)));
end $$;

-- The secret must be shown again on a replay and must not be stored. So the caller derives it from
-- its own secret and a salt, and a replay is given the first call's salt.
create or replace function create_installation_token(
    actor uuid, key text, reason text, hash text, prefix text, salt text, name text default null,
    ttl interval default null
) returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    v record := _administer(actor, key, jsonb_build_object(
        'action', 'create', 'name', name, 'ttl', _seconds(ttl), 'reason', reason));
    v_call _admin_call := v.admin_call;
begin
    if v.refusal is not null then
        return v.refusal;
    elsif v_call.made_at < _now() - interval '1 day' then
        return _refused('idempotency-replay-unavailable');
    elsif v_call.token_id is null then
        v_call.token_id := (create_token('provisioner', null, name, ttl, created_by => actor)).id;
        v_call.salt := salt;
        update _token t set hash = decode(hash, 'hex'), prefix = prefix where t.id = v_call.token_id;
        update _admin_call set token_id = v_call.token_id, salt = salt
        where _admin_call.actor = actor and _admin_call.key = key;
        perform _record_action(v_call, v_call.token_id);
    end if;
    return (select _token_json(t) from _token t where t.id = v_call.token_id)
        || jsonb_build_object('correlation_id', v_call.correlation_id, 'salt', v_call.salt);
end $$;
comment on function create_installation_token is
    'Makes an installation provisioner''s token from its hash, once for each key, and writes an audit event.';

create or replace function revoke_installation_token(actor uuid, key text, id uuid, reason text)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    v record;
begin
    if not exists (select from _token t where t.id = id and t.kind = 'provisioner' and t.workspace_id is null) then
        return _refused('not-found');
    end if;
    v := _administer(actor, key, jsonb_build_object('action', 'revoke', 'id', id, 'reason', reason));
    if v.refusal is not null then
        return v.refusal;
    elsif (revoke_token(id, actor)).status = 'revoked' then
        perform _record_action(v.admin_call, id);
    end if;
    return (select _token_json(t) from _token t where t.id = id)
        || jsonb_build_object('correlation_id', (v.admin_call).correlation_id);
end $$;
comment on function revoke_installation_token is
    'Revokes an installation provisioner''s token. The first revocation writes an audit event.';

create or replace function installation_tokens(
    max_rows integer default 50, cursor text default null, status text default null
) returns jsonb language plpgsql security definer set search_path from current as $$
declare
    v_now timestamptz := _now();
    v_last _token := (
        select t from _token t where id = _as_uuid(cursor) and kind = 'provisioner' and workspace_id is null);
    v_rows _token[] := array(
        select t from _token t
        where subject is null and kind = 'provisioner' and workspace_id is null
            and (cursor is null or (created_at, id) < (v_last.created_at, v_last.id))
            and (status is null or _token_status(t, v_now) = status)
        order by created_at desc, id desc limit max_rows + 1);
begin
    if cursor is not null and v_last.id is null then
        return _refused('invalid-cursor');
    end if;
    return jsonb_build_object(
        'tokens', array(select _token_json(listed) from unnest(v_rows[:max_rows]) listed),
        'next_cursor', case when cardinality(v_rows) > max_rows then (v_rows[max_rows]).id end);
end $$;
comment on function installation_tokens is 'A page of installation provisioners'' tokens, newest first.';

create or replace function _instance_json(p_instance _instance, p_now timestamptz) returns jsonb
language sql stable as $$
    select jsonb_build_object(
        'id', p_instance.id, 'labels', p_instance.labels, 'created_at', _wire_time(p_instance.created_at),
        'compute_state', p_instance.state,
        'lifecycle_state', case when p_instance.workspace_id is null then 'unassigned'
            when p_instance.closed_at is not null then 'completed' when p_instance.session_id is null then 'assigned'
            when exists (select from _session where id = p_instance.session_id and claims > 0) then 'claimed'
            else 'activated' end,
        'enrollment_state', case when p_instance.session_id is not null then 'activated'
            when p_instance.control_until > p_now then 'enrolled' else 'pending' end,
        'assignment_presence', case when p_instance.workspace_id is null then 'unassigned' else 'assigned' end,
        'assigned_workspace', case
            when p_instance.workspace_id is not null then jsonb_build_object('id', p_instance.workspace_id) end,
        'last_heartbeat_at', _wire_time(p_instance.reported_at), 'closure_reason', p_instance.reason,
        'closed_at', _wire_time(p_instance.closed_at),
        'provisioner', jsonb_build_object('id', t.id, 'scope', 'installation', 'name', t.name),
        'reconciliation_status', case when p_instance.closed_at is not null then 'terminal'
            when t.last_seen_at is null then 'unknown'
            when least(t.last_seen_at, p_instance.reported_at) <= p_now - interval '300 seconds' then 'stale'
            else 'current' end)
    from _token t where t.id = p_instance.provisioner_id
$$;

create or replace function installation_instances(
    max_rows integer default 50, cursor text default null, state text default null,
    assignment text default null, label text default null
) returns jsonb language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    v_now timestamptz := _now();
    v_rows _instance[];
begin
    if cursor !~ '^[0-9]{1,18}$' then
        return _refused('invalid-cursor');
    end if;
    v_rows := array(
        select _instance from _instance join _token t on t.id = _instance.provisioner_id
        where t.workspace_id is null and _instance.number < coalesce(cursor::bigint, 9223372036854775807)
            and (state is null or _instance.state = state)
            and (assignment is null or (_instance.workspace_id is not null) = (assignment = 'assigned'))
            and (label is null or lower(label collate "C") = any(_instance.labels))
        order by _instance.number desc limit max_rows + 1);
    return jsonb_build_object(
        'runners', array(select _instance_json(instance, v_now) from unnest(v_rows[:max_rows]) instance),
        'next_cursor', case when cardinality(v_rows) > max_rows then (v_rows[max_rows]).number::text end);
end $$;
comment on function installation_instances is 'A page of installation provisioners'' machines, newest first.';

create or replace view runner_reservations as
select reservation.id, reservation.provisioner_id, _workspace.name as workspace, reservation.labels, reservation.kind,
    reservation.granted, reservation.units,
    coalesce(reservation.ended_as,
        case when reservation.expires_at > (select _now()) then 'live' else 'expired' end) as state,
    reservation.created_at, reservation.expires_at
from _runner_reservation reservation join _workspace on _workspace.id = reservation.workspace_id;
comment on view runner_reservations is 'Provisioners'' promises to supply runners.';
comment on column runner_reservations.id is 'Its id.';
comment on column runner_reservations.provisioner_id is 'The id of its provisioner''s token.';
comment on column runner_reservations.workspace is 'The workspace that the runners are for.';
comment on column runner_reservations.labels is 'The label set of the jobs.';
comment on column runner_reservations.kind is 'launch: machines are to be started; bound: idle runners were adopted.';
comment on column runner_reservations.granted is 'How many runners were promised.';
comment on column runner_reservations.units is 'Of those, how many were not given back while it was live.';
comment on column runner_reservations.state is 'live, expired, released or withdrawn.';
comment on column runner_reservations.created_at is 'When it was made.';
comment on column runner_reservations.expires_at is 'When it stops counting.';
