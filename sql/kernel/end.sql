-- How attempts end: the lease or waiting row is deleted and a history row is written. An update in
-- place would let an old snapshot accept a stale token.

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
        or (e.cause = 'backpressure' and _refused_too_long(s, v_options, p_now))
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
    h.options := _next_options(h);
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
            delete from _mark where id = any(p_ids) and (kind in ('stop', 'outcome', 'company') or id <> all(p_retried))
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

create or replace function _end_lease(r _resource, inout l _ledger, e _ending, out retried boolean)
language plpgsql as $$
declare
    s _lease;
    h _history;
begin
    delete from _lease where ctid = e.lease_row returning * into s;
    if not found then  -- it was reported twice
        return;
    end if;
    insert into _history (
        id, resource_id, attempt, spent, token, enqueued_at, ready_at, admitted_at, finished_at, retry_at,
        weight, state, cause, task, owner, host, slots, also_slots, options, usage, error, args, result)
    values (
        s.id, r.id, s.attempt, s.spent - (e.spend is false)::integer, s.token, s.enqueued_at, s.ready_at,
        s.admitted_at, l.turn_at, case when e.state <> 'completed' then _retry_at(s, e, l.turn_at) end,
        s.weight, e.state,
        coalesce(e.cause, case e.state when 'failed' then 'error' when 'cancelled' then 'cancelled' end),
        s.task, s.owner, s.host, s.slots, s.also_slots, s.options, e.usage, e.error, s.args, e.result)
    returning * into h;
    l.busy := l.busy - s.weight;
    l.runs := l.runs + 1;
    l.total_run := l.total_run + greatest(_seconds(l.turn_at - s.admitted_at), 0);
    if s.slots is not null then
        l.held := l.held - _as_ranges(s.slots);
    end if;
    if e.state = 'completed' and e.usage is null and r.gates = '{}' and not _has_gates(s.options) then
        l.completed := l.completed + 1;
    else
        l := _after_ending(r, l, h);
        retried := h.retry_at is not null;
    end if;
end $$;

-- _end_lease in one statement, for those of the endings that need no _after_ending.
create or replace function _complete_batch(r _resource, inout l _ledger, p_endings _ending[])
language plpgsql as $$
declare
    v_now timestamptz := l.turn_at;
    v record;
begin
    with removed as (
        delete from _lease s using unnest(p_endings) e
        where s.ctid = e.lease_row and e.resource_id = r.id and e.state = 'completed' and e.usage is null
            and (s.options = '{}' or not _has_gates(s.options))
        returning s.id, attempt, spent - (spend is false)::integer as spent, s.token, enqueued_at, ready_at,
            admitted_at, cause, task, owner, host, slots, options, error, args, result),
    stored as (
        insert into _history (
            resource_id, finished_at, weight, state, id, attempt, spent, token, enqueued_at, ready_at,
            admitted_at, cause, task, owner, host, slots, options, error, args, result)
        select r.id, v_now, 1, 'completed', * from removed)
    select count(*), coalesce(_seconds(sum(greatest(v_now - admitted_at, '0'))), 0) as run,
        coalesce(range_agg(int4range(slots[1], slots[1], '[]')) filter (where slots is not null), '{}') as slots
    into v from removed;
    l.busy := l.busy - v.count;
    l.runs := l.runs + v.count;
    l.total_run := l.total_run + v.run;
    l.held := l.held - v.slots;
    l.completed := l.completed + v.count;
end $$;

-- Ends those of the locked leases that belong to this resource. The caller holds the ledgers.
create or replace function _end_leases(r _resource, inout l _ledger, p_endings _ending[])
language plpgsql as $$
declare
    v_ids bigint[] := '{}';
    v_retried bigint[] := '{}';
    v_runs bigint := l.runs;
    v_marked boolean;
    v record;
    e _ending;
begin
    foreach e in array p_endings loop
        if e.resource_id = r.id then
            v_ids := array_append(v_ids, e.id);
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

    if cardinality(v_ids) > 2 and r.gates = '{}' then
        l := _complete_batch(r, l, p_endings);
        p_endings := case when l.runs - v_runs = cardinality(v_ids) then '{}' else array(
            select rest from unnest(p_endings) rest
            where exists (select from _lease where ctid = rest.lease_row offset 0)) end;
    end if;
    foreach e in array p_endings loop
        continue when e.resource_id <> r.id;
        v := _end_lease(r, l, e);
        l := v.l;
        if v.retried then
            v_retried := array_append(v_retried, e.id);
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
