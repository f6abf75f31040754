-- What a provisioner says about its machines.

create or replace function _state_rank(p_state text) returns integer
language sql immutable
return array_position('{starting,running,stopping,stopped,failed,terminated}'::text[], p_state);

create or replace function _is_terminal(p_state text) returns boolean
language sql immutable return _state_rank(p_state) >= 4;

create or replace function create_instances(provisioner uuid, instances jsonb, provider_kind text default null)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_token _token := _lock_provisioner(provisioner);
    v_now timestamptz := _now();
    v_made jsonb[] := '{}';
    v_id uuid;
    v record;
begin
    if v_token.revoked_at is not null then
        return _refused('provisioner-token-revoked');
    end if;
    for v in
        with asked as (
            select nth, item, (item ->> 'reservation_id')::uuid as reservation_id,
                _span(item #> '{boot,timeout_seconds}') as boot_timeout
            from jsonb_array_elements(instances) with ordinality items (item, nth))
        select * from asked where reservation_id is null or nth = any(array(
            select unnest((array_agg(nth order by nth))[:_vacancies(reservation_id, v_token.id, v_now)])
            from asked group by reservation_id))
        order by nth
    loop
        insert into _instance (
            provisioner_id, intended_reservation_id, launch_kind, template_key, provider_kind, provider_runner_id,
            labels, boot_by, created_at, updated_at, reported_at)
        values (
            v_token.id, v.reservation_id, case when v.reservation_id is null then 'warm' else 'demand' end,
            v.item ->> 'template_key', provider_kind, v.item #>> '{boot,provider_runner_id}',
            _label_set(v.item #> '{boot,labels}', _barred_labels(v_token)), v_now + v.boot_timeout, v_now, v_now, v_now)
        on conflict do nothing returning id into v_id;
        continue when not found;  -- its name is taken
        v_made := v_made || jsonb_build_object(
            'runner_instance_id', v_id, 'request_index', v.nth - 1,
            'bootstrap_token', _issue('bootstrap', v_id, null, coalesce(v.boot_timeout, '300 seconds')));
    end loop;
    perform _keep_reservations(v_token.id, v_now);
    return jsonb_strip_nulls(jsonb_build_object(
        'runner_instances', v_made,
        'reservation_unavailable', nullif(cardinality(v_made) < jsonb_array_length(instances), false)));
end $$;
comment on function create_instances is
    'Records machines that are about to start, never more than a reservation has room for, and returns '
    'their bootstrap tokens.';

create or replace function attach_instance(instance uuid, provider_runner_id text, provisioner uuid default null)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_instance _instance := _lock_instance(instance);
begin
    if v_instance.id is null or v_instance.provisioner_id <> provisioner or v_instance.closed_at is not null then
        return '{"attached": false}';
    elsif v_instance.provider_runner_id is not null then
        return jsonb_build_object('attached', v_instance.provider_runner_id = provider_runner_id);
    end if;
    update _instance set provider_runner_id = provider_runner_id, updated_at = _now()
    where _instance.id = v_instance.id and not exists (
        select from _instance
        where _instance.provisioner_id = v_instance.provisioner_id and _instance.provider_runner_id = provider_runner_id);
    if not found then
        return '{"attached": false}';
    elsif v_instance.state = 'running' then  -- it enrolled first, and lacked only this
        perform _assign(v_instance.provisioner_id, v_instance.intended_reservation_id, array[v_instance.id], _now()),
            _signal_provisioner(v_instance.provisioner_id);
    end if;
    return '{"attached": true}';
end $$;
comment on function attach_instance is
    'Gives an instance its provisioner''s name for it, once. Without `provisioner`, the runner itself asks.';

-- All or nothing. Returns the code of a refusal, or null.
create or replace function _assign(
    p_provisioner_id uuid, p_reservation_id uuid, p_instance_ids uuid[], p_now timestamptz
) returns text language plpgsql as $$
declare
    v_open uuid[] := array(
        select distinct asked from unnest(p_instance_ids) asked where not exists (
            select from _instance
            where id = asked and provisioner_id = p_provisioner_id and reservation_id = p_reservation_id
                and assigned_at is not null));
    v_reservation _runner_reservation;
begin
    if v_open = '{}' then
        return null;
    end if;
    select * into v_reservation from _runner_reservation
    where id = p_reservation_id and provisioner_id = p_provisioner_id and kind = 'launch';
    if not found then
        return 'reservation-not-found';
    elsif not _is_in_force(v_reservation.id, p_now) then
        return 'reservation-expired';
    elsif v_reservation.units < (select count(distinct id) from unnest(_occupants(v_reservation.id) || v_open) id)
        or cardinality(v_open) > (
            select count(*) from _instance
            where id = any(v_open) and provisioner_id = p_provisioner_id and state = 'running'
                and coalesce(reservation_id, v_reservation.id) = v_reservation.id and provider_runner_id is not null
                and control_until > p_now and labels @> v_reservation.labels and released_at is null)
    then
        return 'runner-instance-not-assignable';
    end if;
    perform _bind(v_open, v_reservation.id, p_now);
    return null;
end $$;

create or replace function assign_instances(provisioner uuid, reservation uuid, instances uuid[])
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_code text := _assign((_lock_provisioner(provisioner)).id, reservation, instances, _now());
begin
    return case when v_code is null then jsonb_build_object('runner_instance_ids', instances)
        else _refused(v_code) end;
end $$;
comment on function assign_instances is 'Assigns enrolled instances to a launch reservation: all, or none.';

-- The events of one runner as one: the furthest state, then the latest.
create or replace function _collapse(p_events jsonb[], p_now timestamptz) returns jsonb
language plpgsql stable as $$
declare
    v_kept jsonb;
    v_event jsonb;
begin
    foreach v_event in array p_events loop
        v_event := v_event || jsonb_build_object('reported_at', least((v_event ->> 'reported_at')::timestamptz, p_now));
        if v_kept is null or (_state_rank(v_event ->> 'state'), (v_event ->> 'reported_at')::timestamptz)
            >= (_state_rank(v_kept ->> 'state'), (v_kept ->> 'reported_at')::timestamptz)
        then
            v_kept := coalesce(v_kept - 'reason', '{}') || v_event;
        end if;
    end loop;
    return v_kept;
end $$;

create or replace function _first_seen(p_known jsonb, p_events jsonb[], p_now timestamptz) returns jsonb
language plpgsql stable as $$
begin
    return p_known || coalesce((
        select jsonb_object_agg(state, least(seen_at, p_now, (p_known ->> state)::timestamptz)) from (
            select each_event ->> 'state' as state, min((each_event ->> 'reported_at')::timestamptz) as seen_at
            from unnest(p_events) each_event where each_event ->> 'state' <> 'starting' group by 1) earliest), '{}');
end $$;

-- Returns the instance's id if the events say that it has ended.
create or replace function _report(p_token _token, p_barred text[], p_events jsonb[], p_now timestamptz)
returns uuid language plpgsql as $$
declare
    v_event jsonb := _collapse(p_events, p_now);
    v_state text := v_event ->> 'state';
    v_at timestamptz := v_event ->> 'reported_at';
    v_reservation_id uuid := v_event ->> 'reservation_id';
    v_session_id uuid := v_event ->> 'runner_session_id';
    v_instance _instance;
begin
    select * into v_instance from _instance
    where provisioner_id = p_token.id and provider_runner_id = v_event ->> 'provider_runner_id';
    if not found then
        insert into _instance (
            provisioner_id, provider_runner_id, workspace_id, launch_kind, created_at, updated_at, reported_at)
        values (p_token.id, v_event ->> 'provider_runner_id', p_token.workspace_id, 'manual', p_now, p_now, v_at)
        returning * into v_instance;
    end if;
    v_instance.first_seen := _first_seen(v_instance.first_seen, p_events, p_now);
    if (_state_rank(v_state), v_at) < (_state_rank(v_instance.state), v_instance.reported_at) then
        update _instance set first_seen = v_instance.first_seen, updated_at = p_now where id = v_instance.id;
    else
        if v_instance.reservation_id is null and (v_reservation_id = v_instance.intended_reservation_id or (
            not _is_terminal(v_state) and v_instance.intended_reservation_id is null and v_instance.released_at is null
            and _vacancies(v_reservation_id, p_token.id, p_now) > 0))
        then
            v_instance.reservation_id := v_reservation_id;
        end if;
        -- Naming another workspace's session would show this provisioner that session's job.
        if v_instance.session_id is null and v_session_id is not null and not exists (
            select from _session
            where id = v_session_id and workspace_id is distinct from coalesce(v_instance.workspace_id,
                p_token.workspace_id))
        then
            v_instance.session_id := v_session_id;
        end if;
        update _instance set
            state = v_state, labels = _label_set(v_event -> 'labels', p_barred), reason = v_event ->> 'reason',
            template_key = coalesce(v_event ->> 'template_key', template_key),
            provider_kind = coalesce(v_event ->> 'provider_kind', provider_kind),
            reservation_id = v_instance.reservation_id, session_id = v_instance.session_id,
            first_seen = v_instance.first_seen,
            closed_at = case when _is_terminal(v_state) then (v_instance.first_seen ->> v_state)::timestamptz end,
            reported_at = v_at, updated_at = p_now
        where id = v_instance.id;
    end if;
    if not _is_terminal(v_state) then
        return null;
    end if;
    perform _release_unit(v_instance.id, p_now);
    return v_instance.id;
end $$;

create or replace function _live_units(p_provisioner_id uuid, p_now timestamptz) returns bigint
language plpgsql stable as $$
begin
    return (
        select coalesce(sum(units), 0) from _runner_reservation
        where provisioner_id = p_provisioner_id and ended_at is null and expires_at > p_now);
end $$;

create or replace function report_instances(provisioner uuid, events jsonb)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_token _token := _lock_provisioner(provisioner);
    v_now timestamptz := _now();
    v_barred text[] := _barred_labels(v_token);
    v_units bigint := _live_units(v_token.id, v_now);
    v_ended uuid[] := '{}';
    v_events jsonb[];
begin
    if v_token.revoked_at is not null then
        return _refused('provisioner-token-revoked');
    end if;
    for v_events in
        select array_agg(event order by nth) from jsonb_array_elements(events) with ordinality given (event, nth)
        group by event ->> 'provider_runner_id' order by min(nth)
    loop
        v_ended := array_append(v_ended, _report(v_token, v_barred, v_events, v_now));
    end loop;
    perform _end_lost_jobs(array_remove(v_ended, null));
    return jsonb_build_object(
        'accepted', cardinality(v_ended), 'reservations_released', v_units - _live_units(v_token.id, v_now));
end $$;
comment on function report_instances is
    'Applies a provisioner''s observations of its machines. A state never goes backwards, and a machine''s end is its job''s too.';

create or replace function reconcile_instances(provisioner uuid, observed text[], with_intents boolean default true)
returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_token _token := _lock_provisioner(provisioner);
    v_now timestamptz := _now();
    v_absent text[] := '{}';
    v_runners jsonb[] := '{}';
    v_name text;
    v_instance _instance;
    e _execution;
begin
    perform _notice_silence(v_token.id, v_now);
    -- An empty list more likely comes from a provider that cannot see than from an empty fleet.
    for v_name in
        select provider_runner_id collate "C" from _instance
        where provisioner_id = v_token.id and closed_at is null and provider_runner_id is not null
            and reported_at < v_now - interval '120 seconds' and observed <> '{}'
            and (silent_at is null or noticed_at <= v_now - interval '10 seconds'
                or (noticed_at is not null and not _has_job(_instance)))
        except select unnest(observed) order by 1
    loop
        perform _close_instance(id, 'terminated', 'absent', v_now) from _instance
        where provisioner_id = v_token.id and provider_runner_id = v_name;
        v_absent := v_absent || v_name;
    end loop;
    perform _end_lost_jobs(array(
        select id from _instance where provisioner_id = v_token.id and provider_runner_id = any(v_absent)));
    foreach v_name in array observed loop
        select * into v_instance from _instance where provisioner_id = v_token.id and provider_runner_id = v_name;
        e := case when v_instance.session_id is not null and v_token.workspace_id is not null
            then _bound_execution(v_instance.session_id, v_now) end;
        v_runners := v_runners || (jsonb_build_object(
            'provider_runner_id', v_name, 'state', v_instance.state, 'reservation_id', v_instance.reservation_id,
            'intended_reservation_id', v_instance.intended_reservation_id, 'runner_session_id', v_instance.session_id,
            'bound_job', case when e.id is not null then jsonb_build_object(
                'job_id', _as_uuid(e.ids ->> 'jobId'),
                'workflow_run_attempt_id', _as_uuid(e.ids ->> 'workflowRunAttemptId'),
                'last_heartbeat_at', _wire_time(e.heartbeat_at),
                'cancellation_requested_at', _wire_time(e.cancel_requested_at)) end,
            'desired_intent', case
                when v_instance.closed_at is not null or v_instance.released_at is not null
                    or _reason_to_terminate(v_instance, v_now) in ('cancelled', 'spent') then 'terminate'
                else 'keep' end)
            - case when with_intents then '' else 'intended_reservation_id' end);
    end loop;
    return jsonb_build_object('runners', v_runners, 'terminated_absent_provider_runner_ids', v_absent);
end $$;
comment on function reconcile_instances is
    'Compares the machines that a provisioner sees with the record, and says which to keep.';
