-- Where a request stands, and why it waits. The readers are STABLE so that each sees one snapshot:
-- a request that moves between tables is never missed.

create or replace function _live_resource(p_id bigint) returns bigint
language plpgsql stable as $$
begin
    return coalesce(
        (select resource_id from _waiting where id = p_id),
        (select resource_id from _lease where id = p_id));
end $$;

-- A list of words as a shell would need them typed. A line for the shell stays as it is.
create or replace function _command_line(p_command jsonb) returns text
language sql stable
return left(case when jsonb_typeof(p_command) = 'array' then array_to_string(array(
        select case when word collate "C" ~ '^[A-Za-z0-9_@%+=:,./-]+$' then word
            else '''' || replace(word, '''', '''\''''') || '''' end
        from jsonb_array_elements_text(p_command) word), ' ')
    else p_command #>> '{}' end, 4096);

-- It reads p_args once, so that a view can have it inlined.
create or replace function _command(p_task text, p_args jsonb, p_options jsonb) returns text
language sql stable
return case when p_task is null then p_options #>> '{metadata,program}'
    when p_task = 'shell' or p_task like 'shell:%' then nullif(array_to_string(
        array[p_options #>> '{metadata,name}', _command_line(_payload(p_args) -> 'command')], ': '), '') end;

create or replace function _priority_details(r _resource, w _waiting) returns jsonb
language plpgsql as $$
declare
    v_static bigint := _static_priority(r, w.options);
    v_aging numeric := _aging_points(w.queued_at, _now(), r.aging);
    v_details jsonb := jsonb_build_object('aging', v_aging, 'static', v_static, 'effective', v_static + v_aging);
    v_options jsonb := w.options - 'priority_ceiling';
    v_asked bigint := _static_priority(r, v_options);
    v_term text;
begin
    if v_asked > v_static then
        v_details := v_details || jsonb_build_object('ceiling', v_static - v_asked);
    end if;
    foreach v_term in array array['priority', 'interactive', 'verification', 'unblocks'] loop
        v_details := v_details || jsonb_build_object(v_term, v_asked - _static_priority(r, v_options - v_term));
    end loop;
    return v_details;
end $$;

create or replace function _aging_points(p_queued_at timestamptz, p_now timestamptz, p_aging interval)
returns numeric language sql immutable
return greatest(floor(extract(epoch from p_now - p_queued_at) / extract(epoch from p_aging)), 0);

create or replace function _parked_reason(w _waiting) returns _refusal
language plpgsql stable as $$
declare
    v_refusal _refusal := case when w.parked <> 'time' then _wait_reason(w) end;
begin
    if v_refusal.gate is not null then
        return v_refusal;
    elsif w.line is not null and w.options ? 'depends_on' then  -- it is about to leave its line
        w.parked := 'dependencies';
        return _wait_reason(w);
    elsif w.line is not null and w.ready_at <= _now() then
        return null;
    end if;
    return row('time', 'lane', format(
        case when (_last_attempt(w.id)).state = 'suspended' then 'it sleeps until %s'
            when w.attempt > 1 then 'it will be tried again at %s'
            when w.options ? 'debounce' then 'it is debounced, and runs at %s unless it is enqueued again' else 'it is to run at %s' end,
        date_trunc('second', w.ready_at)), w.ready_at)::_refusal;
end $$;

-- Whether anybody could take the request, and on which host it would stand the best chance.
create or replace function _taker_refusal(
    r _resource, w _waiting, p_now timestamptz, out refusal _refusal, out host text
) language plpgsql as $$
declare
    v_idle boolean;
    v_kept_for bigint;
begin
    if w.task is null then
        host := w.options ->> 'host';
        if _is_gone(w.options ->> 'owner', w.options ? 'attached') then
            refusal := row('owner', 'lane', 'its owner''s connection is gone', null);
        end if;
        return;
    elsif w.options ? 'labels' then
        -- A runner makes no standing offer. Any gate that refuses is the better explanation.
        refusal := row('no_runner', 'lane', null, null);
        host := '';
        return;
    end if;
    select k.host, _room(k, r.id) > 0, case when k.granted < k.allowance then k.kept_for end
    into host, v_idle, v_kept_for from _worker k
    where r.id = any(k.resources) and k.expires_at > p_now and not _is_gone(k.owner, k.attached)
        and _serves(k.task_names, k.options, _shape(w.task, w.options))
    order by _could_run_on(r, k.host, w.options) desc, _room(k, r.id) > 0 desc, _host_room(r, k.host) desc limit 1;
    if not found then
        refusal := row('no_worker', 'lane', format(
            'no live worker%s runs task %s on %s', ' of release ' || (w.options -> 'release')::text,
            _quoted(w.task), _quoted(r.name)), null);
    elsif r.declared_hosts_only and not (_host_of(r, host)).declared then
        refusal := row('no_worker', 'lane', format(
            'no live worker that can run it is on a declared host of %s: host %s is not declared, and so has no slots',
            _quoted(r.name), _quoted(host)), null);
    elsif not v_idle then
        refusal := row('workers_busy', 'lane', concat('every worker that can run it is busy',
            ', or keeps a place for job ' || v_kept_for), null);
    end if;
end $$;

-- Where the budget in a reason comes from, if the request need not have named it.
create or replace function _budget_origin(r _resource, w _waiting, p_reason text) returns text
language plpgsql stable as $$
begin
    return coalesce((
        select format('; that is the budget of %s', origin) from (
            select 'token ' || case when t.name is null then t.id::text else _quoted(t.name) end, unnest(_budget_names(t.settings))
            from _token t where t.id = any(_tokens_of(w.options))
            union all
            select 'resource ' || _quoted(other.name), other.budget from _resource other
            where other.budget is not null and (other.id = r.id or w.options -> 'also' ? other.name
                or (w.options ? 'metered' and other.name = 'inference'))) origins (origin, budget)
        where strpos(p_reason, 'budget ' || _quoted(budget)) > 0 limit 1), '');
end $$;

-- The gate that holds a waiting request. It puts the questions that promotion puts, and locks nothing.
-- A caller that asks about many runner jobs may give their lane's outlook.
create or replace function _explain(r _resource, w _waiting, p_position bigint, p_outlook _outlook default null)
returns _refusal language plpgsql stable as $$
declare
    v_weight integer := _weight(w.options);
    v_largest integer := _largest_weight(r, w.options ->> 'host', w.options ->> 'tenant');
    v_refusal _refusal := _cancellation_refusal(r, w);
    v_taker record;
    v_awaits text;
    l _ledger;
begin
    if v_refusal.gate is null and w.parked is not null then
        v_refusal := _parked_reason(w);
    end if;
    if v_refusal.gate is not null then
        return v_refusal;
    elsif r.state = 'paused' then
        return row('paused', 'resource', format('%s is paused', _quoted(r.name)), null)::_refusal;
    elsif r.declared_hosts_only and v_largest = 0 then
        return row('hosts', 'lane', format('no declared host of %s has a slot for it', _quoted(r.name)), null)::_refusal;
    elsif v_weight > v_largest then
        return row('weight', 'lane', format(
            'its weight of %s is above the capacity that is now open to it, %s', v_weight, v_largest),
            null)::_refusal;
    end if;
    select * into l from _ledger_of(r.id);
    l.turn_at := _now();
    v_taker := _taker_refusal(r, w, l.turn_at);
    if (v_taker.refusal).gate not in ('workers_busy', 'no_runner') then
        v_refusal := v_taker.refusal;
    else
        v_refusal := _refusal(r, l, w, v_taker.host, false);
        if v_refusal.gate = 'host_slots' and w.options ? 'labels' then  -- its runner's host is not known yet
            v_refusal := null;
        elsif v_refusal.gate = 'budget' then
            v_refusal.reason := v_refusal.reason || _budget_origin(r, w, v_refusal.reason);
        end if;
    end if;
    if l.placed or w.options ?| _switches('placement') then
        v_refusal := _placement_reason(r, l, w, p_position, v_refusal);
    end if;
    if v_refusal.gate is null and w.options ? 'labels' then
        return _runner_refusal(r, w, coalesce(p_outlook, _outlook_of(r, w.options)));
    end if;
    select split_part(awaits, '/', 1) into v_awaits from _lane where id = w.lane and generation = l.generation;
    return case
        -- Slots have come free, and gone to others for want of a worker.
        when v_refusal.gate in ('slots', 'host_slots') and v_awaits = 'worker'
            and (v_taker.refusal).gate = 'workers_busy'
            then v_taker.refusal
        when v_refusal.gate is not null then v_refusal
        when (v_taker.refusal).gate is not null then v_taker.refusal
        when v_awaits in ('tenant', 'rate', 'host')
            then row('order', 'lane', format('%s held back for a request ahead of it',
            case v_awaits when 'tenant' then 'its tenant''s slots are' when 'rate' then 'its tenant''s rate is'
                else 'the slots of its host are' end), null)::_refusal
        when p_position > 1 or (r.fair_share and l.depth > 1)
            then row('order', 'lane', 'the free slots are held back for a request ahead of it', null)::_refusal
        else row('order', 'lane', 'it is next, and is about to be admitted', null)::_refusal end;
end $$;

create or replace function _admitted(s _lease, p_resource text, p_stop_requested boolean, p_progress jsonb)
returns admission language plpgsql stable as $$
begin
    return row('admitted', s.id, null, s.slots[1], s.token, s.expires_at, jsonb_strip_nulls(
        jsonb_build_object(
            'resource', p_resource, 'task', s.task, 'tenant', s.options -> 'tenant', 'attempt', s.attempt,
            'owner', s.owner, 'host', s.host, 'slots', coalesce(s.slots, '{}'), 'also', s.also_slots,
            'lease_ttl', _seconds(s.ttl), 'admitted_at', s.admitted_at,
            'waited', _seconds(s.admitted_at - s.ready_at), 'progress', p_progress,
            'cancel_requested', p_stop_requested) || _told_with_lease(s.options)))::admission;
end $$;

-- A waiting request's position stops counting at 10,000, since the caller may hold the ledger.
create or replace function _describe(p_id bigint, p_in_full boolean) returns admission
language plpgsql stable as $$
declare
    v_answer admission := row('unknown', p_id, null, null, null, null, '{}');
    r _resource;
    s _lease;
    w _waiting;
    h _history;
    v_refusal _refusal;
begin
    select * into s from _lease where id = p_id;
    if found then
        return _admitted(s, (select name from _resource where id = s.resource_id), _stop_cause(p_id) is not null,
            case when s.task is not null then _progress_of(p_id) end);
    end if;

    select * into w from _waiting where id = p_id;
    if found then
        select * into r from _resource where id = w.resource_id;
        v_answer.status := 'queued';
        v_answer.expires_at := case when w.task is null then w.due_at end;
        if p_in_full then
            v_answer.position := case when w.parked is null then _position(r, w, 10000) end;
            v_refusal := _explain(r, w, v_answer.position);
        end if;
        v_answer.details := jsonb_strip_nulls(jsonb_build_object(
            'resource', r.name, 'task', w.task, 'tenant', w.options -> 'tenant', 'attempt', w.attempt,
            'owner', w.options -> 'owner', 'lease_ttl', case when w.task is null
                then _seconds(_lease_ttl(r, w.options)) end,
            'progress', case when w.attempt > 1 then _progress_of(p_id) end,
            'priority', _priority_details(r, w), 'gate', v_refusal.gate, 'reason', v_refusal.reason))
            || _runner_details(v_refusal);
        return v_answer;
    end if;

    h := _last_attempt(p_id);
    if h.id is not null then
        v_answer.status := 'terminal';
        v_answer.details := jsonb_strip_nulls(jsonb_build_object(
            'resource', (select name from _resource where id = h.resource_id), 'task', h.task,
            'tenant', h.options -> 'tenant', 'attempt', h.attempt, 'owner', h.owner, 'state', h.state,
            'cause', h.cause, 'error', h.error, 'usage', h.usage, 'finished_at', h.finished_at,
            'erased_at', h.options -> 'erased_at', 'erased', _erasure_reason(h.options),
            'cost', h.usage -> (h.options #>> '{price,currency}'), 'currency', h.options #> '{price,currency}',
            'waited', greatest(_seconds(coalesce(h.admitted_at, h.finished_at) - h.ready_at), 0)));
        if h.result is not null then  -- added last, so that nulls inside it survive
            v_answer.details := v_answer.details || jsonb_build_object('result', _payload(h.result))
                || _as_written('result', h.result);
        end if;
    end if;
    return v_answer;
end $$;

create or replace function inspect(id bigint) returns admission
language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan set datestyle = 'ISO' as $$  -- the dashboard finds the times in a reason
begin
    return _describe(id, true);
end $$;

-- A guess from the mean run time so far. Null if there is none, or if time alone will not help.
create or replace function _estimated_start(
    r _resource, w _waiting, p_position bigint, p_refusal _refusal
) returns timestamptz language plpgsql stable as $$
declare
    v_slots double precision;
    l _ledger;
begin
    select * into l from _ledger_of(r.id);
    if p_refusal.gate in ('rate', 'tenant_rate', 'backpressure') then
        return greatest(p_refusal.retry_at, _paced_start(r, w, p_position));
    -- The mean knows nothing of slots that are held back.
    elsif (l.placed and (p_refusal.retry_at is not null or exists (select from _promise where resource_id = r.id)))
        or p_refusal.gate not in ('slots', 'host_slots', 'tenant_limit', 'workers_busy', 'order')
    then
        return p_refusal.retry_at;
    elsif l.runs = 0 then
        return null;
    end if;
    v_slots := least(
        greatest(l.busy, 1), case when p_refusal.gate = 'tenant_limit'
            then _largest_weight(r, null, w.options ->> 'tenant') end);
    if r.fair_share then
        select v_slots * coalesce(
            sum(coalesce(share, 1)) filter (where tenant = coalesce(w.options ->> 'tenant', ''))
            / sum(coalesce(share, 1)), 1)
        into v_slots from _tenant
        where resource_id = r.id and tenant in (select tenant from _tenant_queue where resource_id = r.id);
    end if;
    return greatest(_paced_start(r, w, p_position), _now() + interval '1 second'
        * least(_typical_run(l) * (p_position + _weight(w.options) - 1) / v_slots, 3e9));
end $$;

create or replace function why(
    inout id bigint, out status text, out gate text, out reason text, out "position" bigint,
    out estimated_start timestamptz, out details jsonb
) language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_answer admission := _describe(id, false);
    v_refusal _refusal;
    r _resource;
    w _waiting;
begin
    status := v_answer.status;
    details := v_answer.details - 'result' - 'result_text';
    if status = 'unknown' then
        perform _refuse(format('unknown request %s', id), 'CO008');
    elsif status = 'admitted' then
        reason := format('it is running%s', ' on ' || _quoted(coalesce(details ->> 'host', details ->> 'owner')));
        if coalesce(details ->> 'host', details ->> 'owner') is null then
            reason := 'it is running';
        end if;
    elsif status = 'terminal' then
        reason := format('it has ended as %s%s%s', details ->> 'state', ' (' || (details ->> 'cause') || ')',
            ', and ' || (details ->> 'erased'));
    else
        select * into w from _waiting where _waiting.id = id;
        select * into r from _resource where _resource.id = w.resource_id;
        "position" := case when w.parked is null then _position(r, w, null) end;
        v_refusal := _explain(r, w, "position");
        gate := v_refusal.gate;
        reason := v_refusal.reason;
        details := details || _runner_details(v_refusal);
        estimated_start := _estimated_start(r, w, "position", v_refusal);
    end if;
    reason := reason || _placement_note(id) || _rerun_note(id) || _deploy_note(id);
    if not _caller_sees_payloads() then
        select * into reason, details from _without_payloads(gate, reason, details);
    end if;
end $$;

-- Returns those of the requests that have ended or are unknown, and has the owner notified when
-- each of the others ends for good. Writing the ledger orders this against a turn that is ending
-- one of them; if a ledger stays locked, the owner's next call catches what was missed.
create or replace function watch(owner text, ids bigint[], max_bytes integer default null) returns setof admission
language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v record;
    v_bytes bigint := 0;
    v_answer admission;
begin
    perform _check_name('owner', owner);
    for v in
        select resource_id, array_agg(asked) as ids from (
            select asked, _live_resource(asked) as resource_id from unnest(ids) asked
            where not exists (
                select from _mark where _mark.id = asked and _mark.kind = 'watch' and _mark.owner = owner)) live
        where resource_id is not null group by resource_id order by resource_id
    loop
        if _try_ledger(v.resource_id) or _wait_for_ledger(v.resource_id, '100ms') then
            insert into _mark (id, kind, owner)
            select asked, 'watch', owner from unnest(v.ids) asked where _live_resource(asked) is not null
            on conflict do nothing;
            update _ledger l set turn_at = l.turn_at where l.resource_id = v.resource_id;
        end if;
    end loop;
    for v in select asked from unnest(ids) asked where _live_resource(asked) is null loop
        v_answer := _describe(v.asked, false);
        continue when v_answer.status in ('queued', 'admitted');  -- it has just been retried
        v_bytes := v_bytes + octet_length(v_answer.details::text);
        if v_bytes >= max_bytes then  -- the caller asks again about the ids after this one
            v_answer.details := v_answer.details || '{"more": true}';
        end if;
        return next v_answer;
        exit when v_bytes >= max_bytes;
    end loop;
end $$;

-- What `why` adds to its reason.
create or replace function _rerun_note(p_id bigint) returns text
language plpgsql stable as $$
begin
    return coalesce((
        select format('; it has lost %s workers, and so runs alone on one, once that one''s other jobs have ended',
            options -> 'losses')
        from _live where id = p_id and options ? 'alone'), '');
end $$;
