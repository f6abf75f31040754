-- What a host application sends and asks, and the outbox that it follows. In all of these,
-- `workspace` confines the caller to one workspace, and null stands for the whole installation.

create or replace function _emit(p_type text, p_workspace_id uuid, p_payload jsonb) returns void
language plpgsql as $$
begin
    insert into _event (type, workspace_id, created_at, payload) values (p_type, p_workspace_id, _now(), p_payload);
    perform _notify('http:events', jsonb_build_object('workspace_id', p_workspace_id));
end $$;

-- Numbers the events that have committed. A number given at insert could commit after a higher one,
-- and a cursor would pass it by; these become visible in order, since the lock lasts until commit.
create or replace function _place_events() returns void
language plpgsql as $$
declare
    v_id bigint;
begin
    for v_id in select id from _event where position is null order by id limit 5000 loop
        update _event set position = nextval('_event_position') where id = v_id;
    end loop;
end $$;

create or replace function read_events(
    after bigint default 0, max_events integer default 100, workspace uuid default null
) returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_events _event[];
    v_horizon bigint;
begin
    if exists (select from _event where position is null) then
        perform pg_advisory_xact_lock(_lock_key('events'));
        perform _place_events();
    end if;
    v_events := case when workspace is null
        then array(select _event from _event where position > after order by position limit max_events)
        else array(
            select _event from _event where workspace_id = workspace and position > after
            order by position limit max_events) end;
    select position into v_horizon from _event_horizon
    where workspace_id = coalesce(workspace, '00000000-0000-0000-0000-000000000000');
    if after > 0 and after < v_horizon then
        return _refused('cursor-expired', jsonb_build_object('resume_after', v_horizon));
    end if;
    return jsonb_build_object(
        'cursor', coalesce((v_events[cardinality(v_events)]).position, after),
        'events', array(
            select jsonb_build_object(
                'position', position, 'type', type, 'workspace_id', workspace_id,
                'created_at', _wire_time(created_at), 'payload', payload)
            from unnest(v_events)));
end $$;
comment on function read_events is
    'The outbox''s events after a cursor, in order, and the next cursor. Call it in autocommit.';

create or replace function _event_ids(p_event jsonb) returns jsonb
language sql immutable as $$
    select jsonb_object_agg(key, p_event -> key)
    from unnest('{workflowRunId,workflowRunAttemptId,jobId,jobExecutionId}'::text[]) key
$$;

-- Lets only one event of an execution through at a time, and returns its id.
create or replace function _lock_execution_id(p_event jsonb) returns uuid
language plpgsql as $$
declare
    v_id uuid := _as_uuid(p_event ->> 'jobExecutionId');
begin
    perform _check_name(key, value) from jsonb_each_text(_event_ids(p_event));
    perform pg_advisory_xact_lock(_lock_key('execution/' || v_id::text));
    return v_id;
end $$;

create or replace function job_queued(event jsonb, workspace uuid default null, by_token uuid default null)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_id uuid := _lock_execution_id(event);
    v_named text := event ->> 'workspaceId';
    v_uuid uuid := case when _is_uuid(v_named) then v_named::uuid end;
    v_workspace _workspace := coalesce(
        (select _workspace from _workspace where id = v_uuid), (select _workspace from _workspace where name = v_named));
    r _resource;
    w _waiting;
    e _execution;
begin
    if workspace is not null and workspace is distinct from v_workspace.id then
        return _refused('forbidden');
    elsif v_workspace.id is null then
        v_workspace := _ensure_workspace(v_named, v_uuid);
    end if;
    select * into e from _execution where execution_id = v_id and coalesce(workspace_id, v_workspace.id) = v_workspace.id;
    if found then
        return jsonb_build_object('applied', false, 'id', e.request_id);
    elsif v_workspace.state = 'deleted' then
        return _refused('workspace-inactive');
    elsif v_workspace.state = 'suspended' and workspace is not null then
        return _refused('workspace-suspended');
    end if;
    r := _find_resource(coalesce(event ->> 'resource', 'default'));
    w := _new_request(r, 'runner:execution', jsonb_build_object(
        'labels', event -> 'requiredLabels', 'tenant', v_workspace.name, 'priority', event -> 'priority',
        'max_attempts', 1, 'execution', event -> 'jobExecutionId', 'by_workspace', workspace is not null,
        'by_token', by_token));
    w.queued_at := coalesce((event ->> 'queuedAt')::timestamptz, w.queued_at);
    if workspace is not null then
        w.queued_at := greatest(w.queued_at, w.enqueued_at - interval '1 minute');  -- age is priority too
    end if;
    w.id := (_submit(r, w, jsonb_build_array(
        _event_ids(event) || jsonb_build_object('projectId', event -> 'projectId')), null, null))[1];
    insert into _execution (id, execution_id, ids, project_id, workspace_id, request_id, attempt, created_at)
    values (
        gen_random_uuid(), v_id, _event_ids(event), _as_uuid(event ->> 'projectId'), v_workspace.id, w.id, 1,
        w.enqueued_at);
    return jsonb_build_object('applied', true, 'id', w.id);
end $$;
comment on function job_queued is
    'Queues a job execution with one attempt, unless it has been heard of before, as queued or as ended.';

-- A finished job's lease goes at once. A cancelled job keeps its slot until its runner has stopped.
create or replace function _end_execution(e _execution, p_status text, p_reason text) returns void
language plpgsql as $$
declare
    v_ending _ending;
    v_locked _ending[];
    v record;
    w _waiting;
begin
    if e.token is null then
        select * into w from _waiting where id = e.request_id;
        if found then
            v := _open(w.resource_id);
            select * into w from _waiting where id = e.request_id and attempt = e.attempt for update;
            if found then
                perform _advance(v.r, _withdraw(v.r, v.l, w, 'cancelled', p_reason));
            else  -- claimed meanwhile, and too late in the lock order to wait for its lease
                perform cancel(id) from _lease where id = e.request_id and attempt = e.attempt;
            end if;
            return;
        end if;
        select * into e from _execution where id = e.id;
    end if;
    v_ending.id := e.request_id;
    v_ending.token := e.token;
    v_ending.state := case p_status when 'succeeded' then 'completed' else 'failed' end;
    v_ending.error := case when p_status = 'failed' then p_reason end;
    v_locked := _lock_leases(array[_checked_ending(v_ending)]);
    if v_locked <> '{}' and p_status <> 'cancelled' then
        perform _end_and_advance(v_locked, _resources_of(v_locked), null);
    else
        perform cancel(id) from _lease where id = e.request_id and token = e.token;
    end if;
end $$;

create or replace function job_ended(event jsonb, workspace uuid default null)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_id uuid := _lock_execution_id(event);
    v_status text := event ->> 'status';
    v_applied boolean := false;
    e _execution;
begin
    if (v_status in ('succeeded', 'failed', 'cancelled')) is not true then
        perform _refuse(format('status must be succeeded, failed or cancelled, not %s', _quoted(v_status)));
    end if;
    for e in select * from _execution where execution_id = v_id and (workspace is null or workspace_id = workspace) loop
        continue when e.ended_at is not null or e.announced_status is not null;
        perform _end_execution(
            e, v_status, nullif(concat_ws(': ', event ->> 'statusReason', event ->> 'statusReasonMessage'), ''));
        update _execution set
            announced_status = v_status,
            cancel_requested_at = case when token is not null then coalesce(cancel_requested_at, _now()) end
        where id = e.id;
        v_applied := true;
    end loop;
    if e.id is null then  -- its "queued" event may still come
        insert into _execution (id, execution_id, ids, workspace_id, created_at, announced_status, ended_at)
        values (gen_random_uuid(), v_id, _event_ids(event), workspace, _now(), v_status, _now());
    end if;
    return jsonb_build_object('applied', v_applied, 'id', e.request_id);
end $$;
comment on function job_ended is
    'Ends a job execution: it leaves the queue, or its runner is told to stop. One that is unknown will never run.';

create or replace function lease_state(job_execution_id text, workspace uuid default null)
returns jsonb language plpgsql stable security definer set search_path from current as $$
declare
    e _execution;
begin
    select * into e from _execution
    where execution_id = _as_uuid(job_execution_id) and (workspace is null or workspace_id = workspace)
    order by ended_at desc limit 1;
    return jsonb_build_object(
        'active', e.token is not null and e.ended_at is null,
        'state', case when e.id is null then 'unknown' when e.ended_at is not null then 'ended'
            when e.token is null then 'pending' when e.cancel_requested_at is null then 'leased'
            else 'cancel_requested' end,
        'runner_session_id', e.session_id, 'last_heartbeat_at', _wire_time(e.heartbeat_at));
end $$;
comment on function lease_state is 'Whether a runner holds a job execution, and which.';

create or replace function job_counts(workspace_ids uuid[])
returns jsonb language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
begin
    return jsonb_build_object('counts', array(
        select jsonb_build_object(
            'workspace_id', asked,
            'queued', (
                select coalesce(sum(queued), 0)::bigint from _labelled_lanes
                where workspace = (select name from _workspace where id = asked)),
            'running', (
                select count(*) from _execution
                where workspace_id = asked and ended_at is null and token is not null))
        from unnest(workspace_ids) asked));
end $$;
comment on function job_counts is 'How many runner jobs are queued and running in each of these workspaces.';

create or replace function runner_capabilities(session uuid, workspace uuid default null)
returns jsonb language plpgsql stable security definer set search_path from current as $$
begin
    return coalesce((
        select jsonb_build_object(
            'capabilities', capabilities, 'reported_at', _wire_time(capabilities_at),
            'stale', capabilities_at < _now() - interval '60 seconds')
        from _session where id = session and workspace_id = coalesce(workspace, workspace_id)),
        _refused('not-found'));
end $$;
comment on function runner_capabilities is
    'The tools that a runner session last said it has. They are stale after 60 seconds.';

create or replace view runner_events as
select _event.id, _event.created_at as at, _event.type, _workspace.name as workspace, _event.payload
from _event left join _workspace on _workspace.id = _event.workspace_id;
comment on view runner_events is 'The outbox, for reports. To follow it without missing an event, use read_events.';
select _describe_columns('runner_events', '{
    "id": "Its number.", "at": "When it happened.", "type": "The protocol''s name for it.",
    "workspace": "Whose it is.", "payload": "Its fields."}');
