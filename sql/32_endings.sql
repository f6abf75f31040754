-- How attempts end: the lease or waiting row is deleted and a history row is written. An update in
-- place would let an old snapshot accept a stale token.

-- Takes what a caller reported. Only a wrong call raises: a bad result fails its own job.
create or replace function _checked_ending(e _ending) returns _ending
language plpgsql as $$
declare
    v_fault text := _payload_fault(e.result);
begin
    e.state := coalesce(e.state, 'completed');
    if e.state not in ('completed', 'failed', 'cancelled', 'interrupted', 'suspended') then
        perform _refuse(format(
            'state must be completed, failed, cancelled, interrupted or suspended, not %s', _quoted(e.state)));
    elsif jsonb_typeof(e.usage) <> 'object' or octet_length(e.usage::text) > 65536 then
        e.usage := null;
        v_fault := 'reported with a usage that is no JSON object of at most 65536 bytes';
    end if;
    if e.state = 'suspended' then
        perform _refuse(format('request %s is a ticket, and only a job can be suspended', id))
        from _lease where id = e.id and task is null;
        e.retry := true;
        e.spend := false;
    elsif e.cause = 'backpressure' and e.state <> 'completed' then
        e := _backpressure_ending(e);
    end if;
    if e.cause = 'uncommitted' and e.state = 'completed' then
        -- The holder called complete(). If that committed, its mark overrules this.
        e.state := 'failed';
        e.error := 'the handler called complete(), and that transaction did not commit';
    end if;
    if v_fault is not null then
        e.state := 'failed';
        e.cause := 'error';
        e.error := 'the result is ' || v_fault;
        e.result := null;
        e.retry := false;
        e.spend := true;
    end if;
    e.error := left(e.error, 16384);
    e.cause := left(e.cause, 255);
    e.delay := case when e.delay is not null then least(greatest(e.delay, 0), 2147483647) end;
    return e;
end $$;

create or replace function _try_leases(p_endings _ending[]) returns _ending[]
language plpgsql as $$
begin
    return array(
        select row(e.id, e.token, e.state, e.cause, e.error, e.result, e.usage, e.retry, e.spend,
            e.delay, s.resource_id, s.ctid, s.also_slots)::_ending
        from unnest(p_endings) e, lateral (
            select resource_id, ctid, also_slots from _lease
            where id = e.id and token = e.token for update skip locked) s);
end $$;

-- Locks the leases that the tokens still hold, leaving out those with a fenced transaction open.
create or replace function _lock_leases(p_endings _ending[]) returns _ending[]
language plpgsql as $$
declare
    v_locked _ending[] := _try_leases(p_endings);
begin
    if cardinality(v_locked) < cardinality(p_endings) then
        -- This weaker lock waits for a renewal or a recovery to commit, and not for a fence.
        perform from unnest(p_endings) e, lateral (
            select from _lease where id = e.id and token = e.token for no key update) s;
        return _try_leases(p_endings);
    end if;
    return v_locked;
end $$;

-- The answer for a lease that _lock_leases left out.
create or replace function _why_not_locked(p_id bigint, p_token bigint) returns text
language plpgsql stable as $$
begin
    return case
        when exists (select from _lease where id = p_id and token = p_token) then 'busy'
        when exists (
            select from _history
            where id = p_id and token = p_token and cause is distinct from 'lease_expired')
            then 'released'
        else 'lease_lost' end;
end $$;

create or replace function _resources_of(p_endings _ending[]) returns bigint[]
language plpgsql stable as $$
declare
    v_ids bigint[] := '{}';
    e _ending;
begin
    foreach e in array p_endings loop
        if e.resource_id <> all(v_ids) then
            v_ids := array_append(v_ids, e.resource_id);
        end if;
        if e.also_slots is not null then
            v_ids := v_ids
                || array(select resource_id from _hold where id = e.id and resource_id <> all(v_ids));
        end if;
    end loop;
    return v_ids;
end $$;

create or replace function _usage(p_usage jsonb, p_unit text) returns numeric
language sql immutable
return case when jsonb_typeof(p_usage -> p_unit) = 'number'
    then least(greatest((p_usage -> p_unit)::numeric, 0), 1e15) end;

-- Doubling from `backoff`, then anywhere in the upper half, so that failures spread out.
create or replace function _backoff(p_options jsonb, p_spent bigint) returns interval
language sql volatile as $$
    select interval '1 second' * (0.5 + random() / 2) * least(
        coalesce((p_options -> 'backoff')::double precision, 1) * 2 ^ least(p_spent - 1, 60),
        coalesce((p_options -> 'max_backoff')::double precision, 3600))
$$;

-- When a job that did not complete runs again. Null: never.
create or replace function _retry_at(s _lease, e _ending, p_now timestamptz) returns timestamptz
language plpgsql as $$
declare
    v_options jsonb := coalesce(s.declared, '{}') || s.options;
begin
    if s.task is null or e.state = 'cancelled' or not e.retry
        or (e.spend is not false and s.spent >= coalesce((v_options -> 'max_attempts')::bigint, 3))
        -- Backpressure spends no attempt, so time is what bounds it.
        or (e.cause = 'backpressure' and p_now >= _span(v_options -> 'queue_timeout')
            + greatest(s.enqueued_at, (v_options ->> 'run_at')::timestamptz))
    then
        return null;
    end if;
    return p_now + coalesce(
        e.delay * interval '1 second',
        case when e.state = 'failed' and e.spend is not false then _backoff(v_options, s.spent) end,
        '0');
end $$;

-- A job keeps its first place in the queue through all of its attempts.
create or replace function _requeue(h _history, p_ready_at timestamptz, p_now timestamptz)
returns void language plpgsql as $$
declare
    w _waiting;
begin
    insert into _waiting (
        id, resource_id, lane, enqueued_at, queued_at, ready_at, due_at, attempt, spent, parked, task,
        options, args)
    values (
        h.id, h.resource_id, _lane_id(h.resource_id, _shape(h.task, h.options)), h.enqueued_at,
        greatest(h.enqueued_at, (h.options ->> 'run_at')::timestamptz), p_ready_at,
        case when p_ready_at > p_now then p_ready_at end, h.attempt + 1, h.spent,
        case when p_ready_at > p_now then 'time' end, h.task, h.options, h.args)
    returning * into w;
    if h.state = 'suspended' or h.options ?| array['depends_on', 'root', 'tree_budget'] then
        w := _park_again(w, h, p_now);
    end if;
    perform _note(w, 1);
end $$;

-- A stop request rules out a retry. An outcome, committed with the holder's own writes, stands
-- whatever is reported afterwards, and even if the lease then expires.
create or replace function _apply_marks(p_endings _ending[]) returns _ending[]
language plpgsql stable as $$
declare
    m _mark;
    e _ending;
begin
    for i in 1 .. cardinality(p_endings) loop
        e := p_endings[i];
        for m in select * from _mark where id = e.id and kind in ('outcome', 'stop') order by kind loop
            if m.kind = 'outcome' then
                e := row(e.id, e.token, 'completed', null, null, m.data -> 'result',
                    coalesce(m.data -> 'usage', e.usage), false, true, null, e.resource_id,
                    e.lease_row, e.also_slots);
            elsif m.kind = 'stop' and e.state <> 'completed' then
                e.retry := false;
                if e.spend is false then
                    e.state := 'cancelled';
                    e.cause := 'cancelled';
                end if;
            end if;
            p_endings[i] := e;
        end loop;
    end loop;
    return p_endings;
end $$;

create or replace function _clear_marks(r _resource, inout l _ledger, p_ids bigint[], p_retried bigint[])
language plpgsql as $$
declare
    v record;
begin
    l := _answer_marks(l, p_ids, p_retried);
    for v in
        with cleared as (
            delete from _mark where id = any(p_ids) and (kind in ('stop', 'outcome') or id <> all(p_retried))
            returning *)
        select owner, array_agg(id) as ids from cleared where kind = 'watch' and r.notify group by owner
    loop
        perform _notify(v.owner, jsonb_build_object(
            'ended', case when cardinality(v.ids) <= 300 then v.ids else '{}' end));
    end loop;
end $$;

-- What follows a history row. A plain job that completes needs none of it, and is only counted.
create or replace function _after_ending(r _resource, inout l _ledger, h _history)
language plpgsql as $$
begin
    case h.state
        when 'completed' then l.completed := l.completed + 1;
        when 'failed' then l.failed := l.failed + 1;
        when 'cancelled' then l.cancelled := l.cancelled + 1;
        when 'interrupted' then l.interrupted := l.interrupted + 1;
        else null;
    end case;
    if h.usage is not null then
        l.input_tokens := l.input_tokens + coalesce(_usage(h.usage, 'input_tokens'), 0);
        l.output_tokens := l.output_tokens + coalesce(_usage(h.usage, 'output_tokens'), 0);
    end if;
    l := _settle(r, l, h, h.weight, h.slots);
    if h.also_slots is not null then
        l := _free_also(l, h);
    end if;
    if h.retry_at is not null then
        perform _requeue(h, h.retry_at, l.turn_at);
    elsif h.state <> 'completed' and h.task is not null then
        l := _after_unfinished(l, h);
    end if;
end $$;

-- Ends those of the locked leases that belong to this resource. The caller holds the ledgers.
create or replace function _end_leases(r _resource, inout l _ledger, p_endings _ending[])
language plpgsql as $$
declare
    v_ids bigint[] := '{}';
    v_rows tid[] := '{}';
    v_marked boolean;
    v_retried bigint[] := '{}';
    v record;
    v_ending _ending;
    h _history;
begin
    foreach v_ending in array p_endings loop
        if v_ending.resource_id = r.id then
            v_ids := array_append(v_ids, v_ending.id);
            v_rows := array_append(v_rows, v_ending.lease_row);
        end if;
    end loop;
    if v_ids = '{}' then
        return;
    end if;
    perform from _mark where id = any(v_ids) limit 1;
    v_marked := found;
    if v_marked then
        p_endings := _apply_marks(p_endings);
    end if;
    if l.history_day is distinct from _day(l.turn_at) then
        l.history_day := _ensure_partition(_day(l.turn_at));
    end if;

    with removed as (delete from _lease where ctid = any(v_rows)),
    ended as (
        insert into _history as a (
            id, resource_id, attempt, spent, token, enqueued_at, ready_at, admitted_at, finished_at,
            retry_at, weight, state, cause, task, owner, host, slots, also_slots, options, usage, error,
            args, result)
        select s.id, r.id, s.attempt, s.spent - (e.spend is false)::integer, s.token, s.enqueued_at,
            s.ready_at, s.admitted_at, l.turn_at,
            case when e.state <> 'completed' then _retry_at(s, e, l.turn_at) end, s.weight, e.state,
            coalesce(e.cause, case e.state when 'failed' then 'error' when 'cancelled' then 'cancelled' end),
            s.task, s.owner, s.host, s.slots, s.also_slots, s.options, e.usage, e.error, s.args, e.result
        from unnest(p_endings) e, lateral (select * from _lease where ctid = e.lease_row offset 0) s
        where e.resource_id = r.id
        returning weight, slots, admitted_at,
            case when state <> 'completed' or usage is not null or r.gates <> '{}' or _has_gates(options)
                then a end as whole)
    select sum(weight) as weight, sum(greatest(_seconds(l.turn_at - admitted_at), 0)) as run,
        range_agg(case when weight = 1 then multirange(int4range(slots[1], slots[1], '[]'))
            else _as_ranges(slots) end) filter (where slots is not null) as slots,
        coalesce(array_agg(whole) filter (where (whole).id is not null), '{}') as to_follow_up
    into v from ended;

    l.busy := l.busy - v.weight;
    l.held := l.held - coalesce(v.slots, '{}');
    l.completed := l.completed + cardinality(v_ids) - cardinality(v.to_follow_up);
    l.runs := l.runs + cardinality(v_ids);
    l.total_run := l.total_run + v.run;
    foreach h in array v.to_follow_up loop
        l := _after_ending(r, l, h);
        if h.retry_at is not null then
            v_retried := array_append(v_retried, h.id);
        end if;
    end loop;
    if v_marked then
        l := _clear_marks(r, l, v_ids, v_retried);
    end if;
end $$;

-- Ends a request that is waiting. The caller holds the ledger and has locked the row.
create or replace function _withdraw(
    r _resource, inout l _ledger, w _waiting, p_cause text, p_error text, p_state text default 'cancelled'
) language plpgsql as $$
declare
    h _history;
begin
    if l.history_day is distinct from _day(l.turn_at) then
        l.history_day := _ensure_partition(_day(l.turn_at));
    end if;
    delete from _waiting where id = w.id;
    perform _note(w, -1);
    insert into _history (
        id, resource_id, attempt, spent, enqueued_at, ready_at, finished_at, weight, state, cause, task,
        owner, host, options, error, args)
    values (
        w.id, r.id, w.attempt, w.spent, w.enqueued_at, w.ready_at, l.turn_at, _weight(w.options),
        p_state, p_cause, w.task, w.options ->> 'owner', w.options ->> 'host', w.options, p_error, w.args)
    returning * into h;
    l := _after_ending(r, l, h);
    l := _clear_marks(r, l, array[w.id], '{}');
    if w.task is null and r.notify then
        perform _notify(w.options ->> 'owner', jsonb_build_object('ended', array[w.id]));
    end if;
end $$;
