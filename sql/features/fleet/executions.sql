-- A runner's job, from its claim to its result.

-- A session's name as a worker, and as the owner of its leases.
create or replace function _runner_owner(p_session_id uuid) returns text
language sql immutable return 'http:runner/' || p_session_id::text;

-- The resources on which jobs wait that a session could run, the one with the most urgent job first.
create or replace function _claimable_resources(p_workspace text, p_labels text[]) returns bigint[]
language plpgsql stable as $$
begin
    return array(
        select r.id from _labelled_lanes n join _resource r on r.id = n.resource_id
        where n.workspace = p_workspace and to_jsonb(p_labels) @> (n.shape -> 'labels')
        group by r.id order by min(_urgency(r, n.shape, n.oldest_at)), r.id);
end $$;

-- Offers to run one job, for as long as one turn on each resource takes. Nobody else sees the offer.
create or replace function _offer_once(p_session _session, p_workspace text, p_resource_ids bigint[]) returns _lease
language plpgsql as $$
declare
    v_owner text := _runner_owner(p_session.id);
    v_now timestamptz := _now();
    s _lease;
begin
    insert into _worker (
        owner, granted, delivered, allowance, expires_at, started_at, lease_ttl, host, resources,
        task_names, tasks, options)
    values (
        v_owner, p_session.claims, p_session.claims, p_session.claims + 1, v_now + interval '1 hour', v_now,
        '60 seconds',  -- until the first heartbeat
        coalesce(p_session.host, (select provider_runner_id from _instance where id = p_session.instance_id),
            p_session.id::text),
        p_resource_ids, '{}', '{}', jsonb_build_object('labels', p_session.labels, 'tenant', p_workspace));
    perform _end_and_advance('{}', p_resource_ids, row(v_owner, null, null)::_caller);
    delete from _worker where owner = v_owner;
    -- It will not be back for an alarm, nor for slots that were held back for it.
    perform _take_turn(resource_id) from _ledger
    where resource_id = any(p_resource_ids) and (alarm_owner = v_owner or linked or holding);

    update _lease set ttl = (
        select _lease_ttl(r, options, '180 seconds') from _resource r where r.id = resource_id)
    where owner = v_owner and delivery = p_session.claims + 1 returning * into s;
    return s;
end $$;

-- The first attempt at a job that came as an event has its row already. Any other gets new ids.
create or replace function _start_execution(p_session _session, s _lease, p_key text) returns _execution
language plpgsql as $$
declare
    v_id uuid := gen_random_uuid();
    e _execution;
begin
    select * into e from _execution where request_id = s.id order by attempt desc limit 1;
    if e.attempt is distinct from s.attempt then
        insert into _execution (id, execution_id, ids, project_id, workspace_id, request_id, attempt, created_at)
        values (
            v_id, v_id, coalesce(e.ids, jsonb_build_object(
                'workflowRunId', gen_random_uuid(), 'workflowRunAttemptId', gen_random_uuid(),
                'jobId', gen_random_uuid())) || jsonb_build_object('jobExecutionId', v_id),
            e.project_id, p_session.workspace_id, s.id, s.attempt, s.admitted_at)
        returning * into e;
    end if;
    update _execution set
        token = s.token, session_id = p_session.id, claim_key = p_key, claimed_at = s.admitted_at,
        heartbeat_at = s.admitted_at
    where id = e.id returning * into e;
    perform _emit(
        'runners.job.claimed', e.workspace_id, e.ids || jsonb_build_object('claimedAt', _wire_time(e.claimed_at)));
    return e;
end $$;

-- The lease token is also the attempt's token, which carries the job's authority.
create or replace function _claim_answer(e _execution) returns jsonb
language plpgsql as $$
declare
    v_secret text := _issue('lease', e.id, e.workspace_id, '90 minutes',
        jsonb_build_object('job_id', _as_uuid(e.ids ->> 'jobId')));
begin
    insert into _attempt_token
    values (sha256(convert_to(v_secret, 'UTF8')), e.request_id, e.token, _now() + interval '5 minutes', (
        select t.id from _session join _token t on t.id = _session.token_id
        where _session.id = e.session_id and t.settings ? 'budget'));
    return jsonb_build_object(
        'workflow_run_id', _as_uuid(e.ids ->> 'workflowRunId'),
        'workflow_run_attempt_id', _as_uuid(e.ids ->> 'workflowRunAttemptId'),
        'job_id', _as_uuid(e.ids ->> 'jobId'), 'job_execution_id', e.execution_id, 'lease_token', v_secret);
end $$;

create or replace function claim_job(session uuid, key text default null, again boolean default false)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_now timestamptz;
    v_revoked boolean;
    v_resource_ids bigint[] := '{}';
    v_session _session;
    v_workspace _workspace;
    s _lease;
    e _execution;
begin
    select * into v_session from _session where _session.id = session for no key update;
    if v_session.instance_id is not null then
        -- Whoever gives the machine up takes this row too, so it gets no job after that.
        perform from _instance where _instance.id = v_session.instance_id and _instance.closed_at is null for no key update;
        perform _hear(v_session.instance_id) where not again;
    end if;
    v_now := _now();
    select * into e from _execution
    where _execution.session_id = v_session.id and _execution.claim_key = key and _execution.ended_at is null;
    if found then
        return _claim_answer(e);
    end if;
    v_revoked := (select t.revoked_at is not null from _token t where t.id = v_session.token_id);
    if v_session.id is null or (v_session.instance_id is not null and (v_session.claims > 0 or v_revoked or not exists (
        select from _instance where _instance.id = v_session.instance_id and _instance.closed_at is null
            and _instance.released_at is null)))
    then
        return _refused('runner-session-exhausted');
    elsif v_revoked then
        return _refused('unauthorized');
    end if;

    select * into v_workspace from _workspace where _workspace.id = v_session.workspace_id;
    if v_workspace.state = 'active' then
        v_resource_ids := _claimable_resources(v_workspace.name, v_session.labels);
    end if;
    if v_resource_ids <> '{}' then
        s := _offer_once(v_session, v_workspace.name, v_resource_ids);
    end if;
    if s.id is null then
        update _session set seen_at = v_now
        where _session.id = v_session.id and _session.seen_at <= v_now - interval '10 seconds';
        return jsonb_build_object('labels', v_session.labels, 'held_back', v_resource_ids <> '{}');
    end if;
    update _session set
        claims = _session.claims + 1, seen_at = v_now, first_claimed_at = coalesce(_session.first_claimed_at, s.admitted_at)
    where _session.id = v_session.id;
    -- Started for other labels, it leaves their job without a runner.
    perform _signal_demand(v_workspace.name, to_jsonb(reservation.labels))
    from _instance join _runner_reservation reservation on reservation.id = _instance.reservation_id
    where _instance.id = v_session.instance_id and to_jsonb(reservation.labels) <> s.options -> 'labels';
    e := _start_execution(v_session, s, key);
    perform _hear(v_session.instance_id) where v_session.instance_id is not null;  -- it is now to be heard more often
    return _claim_answer(e);
end $$;
comment on function claim_job is
    'Leases the next job that the session can run. Without one, the answer has no `lease_token`, and '
    '`held_back` says whether a limit is the reason. A repeat with the same key gives the same job. '
    '`again`: the server asks, and not the runner.';

create or replace function heartbeat_job(execution uuid, capabilities jsonb default null)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    e _execution := (select _execution from _execution where _execution.id = execution);
    v_held boolean;
    v_details jsonb;
    v_now timestamptz := _now();
begin
    update _session set seen_at = v_now, capabilities = capabilities, capabilities_at = v_now
    where _session.id = e.session_id;
    perform _hear(_instance.id) from _instance where _instance.session_id = e.session_id;
    select status = 'renewed', details into v_held, v_details from renew(e.request_id, e.token);
    update _execution set heartbeat_at = v_now
    where _execution.id = e.id and (v_held or _awaits_notice(_execution, v_now)) returning * into e;
    if not found then
        return _refused('running-job-execution-not-found');
    end if;
    update _token t set expires_at = v_now + interval '90 minutes' where t.subject = e.id and t.kind = 'lease';
    return jsonb_strip_nulls(jsonb_build_object(
        'cancel', e.cancel_requested_at is not null, 'stop', v_details -> 'stop',
        'lease_ttl', (
            select v_details -> 'lease_ttl' from _lease s
            where s.id = e.request_id and v_details -> 'lease_ttl' <> to_jsonb(_seconds(s.ttl)))));
end $$;
comment on function heartbeat_job is 'Renews a runner''s lease and its token, and says whether to stop.';

create or replace function read_job(execution uuid)
returns jsonb language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
begin
    return coalesce((
        select jsonb_build_object(
            'id', s.id, 'token', s.token, 'task', s.task, 'args', _payload(s.args), 'attempt', s.attempt,
            'spent', s.spent, 'notes', _payload_notes(s.args),
            'resource', r.name, 'tenant', s.options -> 'tenant', 'slots', coalesce(s.slots, '{}'),
            'also', s.also_slots, 'lease_ttl', _seconds(s.ttl), 'options', s.options,
            'job_id', _as_uuid(e.ids ->> 'jobId'), 'job_execution_id', e.execution_id,
            'cancel', e.cancel_requested_at is not null) || _as_written('args', s.args)
        from _execution e
        join _lease s on s.id = e.request_id and s.token = e.token
        join _resource r on r.id = s.resource_id
        where e.id = execution), _refused('running-job-execution-not-found'));
end $$;
comment on function read_job is 'What a runner is to run: the task, its arguments and its options.';

-- A runner claims by label, so it learns only afterwards which of its tasks this is.
create or replace function declare_job(execution uuid, defaults jsonb)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
begin
    defaults := _checked_options('job', defaults);
    update _lease s set declared = defaults,
        options = _with_declared_limit((select r from _resource r where r.id = s.resource_id), s.options, defaults)
    from _execution e where e.id = execution and s.id = e.request_id and s.token = e.token;
    return case when found then '{"ok": true}' else _refused('running-job-execution-not-found') end;
end $$;
comment on function declare_job is
    'Gives a runner''s attempt the defaults of its task, as `register_worker` does for a worker''s. The '
    'job''s own options come first.';

create or replace function write_output(execution uuid, sequence bigint, stream text, text text)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    e _execution;
begin
    select * into e from _execution where _execution.id = execution and _execution.ended_at is null for no key update;
    if not found then
        return _refused('running-job-execution-not-found');
    end if;
    perform _store_chunk(e.request_id, e.attempt, sequence, stream, null, convert_to(text, 'UTF8'));
    return jsonb_build_object('truncated', _is_truncated(e));
end $$;
comment on function write_output is
    'Stores one numbered chunk of an attempt''s output, once. Past the limit, the first chunks are dropped.';

create or replace function _is_truncated(e _execution) returns boolean
language plpgsql stable as $$
begin
    return exists (select from _output_stream where id = e.request_id and attempt = e.attempt and written > kept);
end $$;

create or replace function read_output(
    id bigint, attempt bigint default null, start bigint default 0, workspace uuid default null
) returns jsonb language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
begin
    return coalesce((
        select jsonb_build_object(
            'attempt', e.attempt, 'truncated', _is_truncated(e), 'ended', e.ended_at is not null,
            'chunks', array(
                select jsonb_build_object('sequence', chunk.sequence, 'stream', chunk.stream, 'text', _output_text(chunk.bytes))
                from _output_chunk chunk
                where chunk.id = e.request_id and chunk.attempt = e.attempt and chunk.sequence >= start
                order by chunk.sequence))
        from _execution e
        where e.request_id = id and e.token is not null and e.attempt = coalesce(attempt, e.attempt)
            and e.workspace_id = coalesce(workspace, e.workspace_id)
        order by e.attempt desc limit 1), _refused('not-found'));
end $$;
comment on function read_output is
    'What a runner job printed in one attempt, by default its latest, from chunk number `start` on.';

create or replace function finish_job(execution uuid, outcome jsonb)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    e _execution := (select _execution from _execution where _execution.id = execution);
    v_ending _ending := jsonb_populate_record(
        null::_ending, outcome || jsonb_build_object('id', e.request_id, 'token', e.token));
    v_locked _ending[];
    v_status text := 'released';
begin
    v_ending.cause := nullif(v_ending.cause, 'lease_expired');  -- that verdict is ours alone
    v_locked := _lock_leases(array[_checked_ending(v_ending)]);
    if v_locked = '{}' then
        v_status := _why_not_locked(e.request_id, e.token);
        perform _await_standby();
    else
        perform _end_and_advance(v_locked, _resources_of(v_locked), null);
    end if;
    return case when v_status = 'lease_lost' then _refused('running-job-execution-not-found')
        else jsonb_build_object('status', v_status) end;
end $$;
comment on function finish_job is
    'Ends a runner''s attempt. The outcome has the keys of an element of exchange''s `finished`.';

-- Its machine may be due to stop, or to give back its unit. The caller holds a ledger and so only
-- tries the provisioner's lock and the row; _release_overlooked sees to what that misses.
create or replace function _review_runner(p_session_id uuid, p_now timestamptz) returns void
language plpgsql as $$
declare
    v_instance _instance;
begin
    for v_instance in select * from _instance where session_id = p_session_id loop
        if v_instance.closed_at is null then
            perform _signal_provisioner(v_instance.provisioner_id);
        elsif _try_provisioner(v_instance.provisioner_id) then
            perform _release_unit(id, p_now) from (
                select id from _instance where id = v_instance.id for no key update skip locked) free;
        end if;
    end loop;
end $$;

create or replace function _pass_on_stop() returns trigger
language plpgsql as $$
declare
    v_session_id uuid;
begin
    update _execution set cancel_requested_at = _now()
    where request_id = new.id and token is not null and ended_at is null and cancel_requested_at is null
    returning session_id into v_session_id;
    if found then
        perform _review_runner(v_session_id, _now());
    end if;
    return null;
end $$;

do $$
begin
    create or replace trigger _stop_runner after insert on _mark
    for each row when (new.kind in ('stop', 'give_way')) execute function _pass_on_stop();
end $$;
