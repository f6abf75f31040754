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
create or replace function _retry_at(s _lease, p_ending _ending, p_now timestamptz) returns timestamptz
language plpgsql as $$
declare
    v_options jsonb := coalesce(s.declared, '{}') || s.options;
begin
    if s.task is null or p_ending.state = 'cancelled' or not p_ending.retry
        or (p_ending.spend is not false and s.spent >= coalesce((v_options -> 'max_attempts')::bigint, 3))
        or (p_ending.cause = 'backpressure' and _refused_too_long(s, v_options, p_now))
    then
        return null;
    end if;
    return p_now + coalesce(
        p_ending.delay * interval '1 second',
        case when p_ending.state = 'failed' and p_ending.spend is not false then _backoff(v_options, s.spent) end,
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
    perform _note(_on_requeued(w, h, p_now), 1);
end $$;

create or replace function _ended_for(inout ending _ending, p_mark _mark)
language plpgsql stable as $$
begin
    if p_mark.kind = 'give_way' then
        ending := jsonb_populate_record(ending,
            p_mark.data || '{"state": "interrupted", "retry": true, "spend": false, "delay": null}');
    elsif ending.spend is not false and (p_mark.data #>> '{}')::timestamptz
        <= (select least(_now(), expires_at) from _lease where id = ending.id)
    then
        ending := jsonb_populate_record(ending, jsonb_build_object('state', 'failed', 'cause', 'timeout', 'error', (
            select format('ran longer than its time limit of %s s', _seconds((p_mark.data #>> '{}')::timestamptz - admitted_at))
            from _lease where id = ending.id)));
    end if;
end $$;

-- A stop request rules out a retry. An outcome, committed with the holder's own writes, stands
-- whatever is reported afterwards, and even if the lease then expires. An attempt that is past its time
-- limit, or was told to give way, ends for that cause unless it completes.
create or replace function _apply_marks(p_endings _ending[]) returns _ending[]
language plpgsql stable as $$
declare
    v_mark _mark;
    v_ending _ending;
begin
    for i in 1 .. cardinality(p_endings) loop
        v_ending := p_endings[i];
        for v_mark in
            select * from _mark where id = v_ending.id and kind in ('time_up', 'give_way', 'outcome', 'stop')
            order by kind <> 'time_up', kind
        loop
            if v_mark.kind in ('time_up', 'give_way') then
                v_ending := case when v_ending.state in ('completed', 'suspended') or v_ending.cause = 'timeout'
                    then v_ending else _ended_for(v_ending, v_mark) end;
            elsif v_mark.kind = 'outcome' then
                v_ending := row(v_ending.id, v_ending.token, 'completed', null, null, v_mark.data -> 'result',
                    coalesce(v_mark.data -> 'usage', v_ending.usage), false, true, null, v_ending.resource_id,
                    v_ending.lease_row, v_ending.also_slots);
            elsif v_mark.kind = 'stop' and v_ending.state <> 'completed' then
                v_ending.retry := false;
                if v_ending.spend is false then
                    v_ending.state := 'cancelled';
                    v_ending.cause := 'cancelled';
                end if;
            end if;
            p_endings[i] := v_ending;
        end loop;
    end loop;
    return p_endings;
end $$;

create or replace function _clear_marks(r _resource, inout l _ledger, p_ids bigint[], p_retried bigint[])
language plpgsql as $$
declare
    v record;
begin
    l := _on_marks(l, p_ids, p_retried);
    for v in
        with cleared as (
            delete from _mark where id = any(p_ids)
                and (kind in ('stop', 'outcome', 'company', 'time_up', 'give_way') or id <> all(p_retried))
            returning *)
        select owner, array_agg(id) as ids from cleared where kind = 'watch' and r.notify group by owner
    loop
        perform _notify(v.owner, jsonb_build_object(
            'ended', case when cardinality(v.ids) <= 300 then v.ids else '{}' end));
    end loop;
end $$;

-- What follows the history row of a request that did not complete.
create or replace function _after_ending(inout l _ledger, h _history)
language plpgsql as $$
begin
    l.failed := l.failed + (h.state = 'failed')::integer;
    l.cancelled := l.cancelled + (h.state = 'cancelled')::integer;
    l.interrupted := l.interrupted + (h.state = 'interrupted')::integer;
    if h.retry_at is not null then
        perform _requeue(h, h.retry_at, l.turn_at);
    elsif h.task is not null then
        l := _on_ended(l, h);
    end if;
end $$;

create or replace function _settle_all(r _resource, inout l _ledger, p_ended _ended[])
language plpgsql as $$
declare
    v_switches jsonb := '{}';
    v_unseen text[] := _switches();
    v_ended _ended;
begin
    foreach v_ended in array p_ended loop
        if v_ended.options ?| v_unseen then
            v_switches := v_switches || v_ended.options;
            v_unseen := array(select name from unnest(v_unseen) name where not v_switches ? name);
        end if;
    end loop;
    l := _settle(r, l, v_switches, p_ended);
end $$;

-- Ends those of the locked leases that belong to this resource. The caller holds the ledgers.
create or replace function _end_leases(r _resource, inout l _ledger, p_endings _ending[])
language plpgsql as $$
declare
    v_ids bigint[] := '{}';
    v_retried bigint[] := '{}';
    v_now timestamptz;
    v_marked boolean;
    v record;
    v_ending _ending;
    h _history;
begin
    foreach v_ending in array p_endings loop
        if v_ending.resource_id = r.id then
            v_ids := array_append(v_ids, v_ending.id);
        end if;
    end loop;
    if v_ids = '{}' then
        return;
    end if;
    perform from _mark where id = any(v_ids) limit 1;
    v_marked := found;
    if v_marked then
        p_endings := _on_ending(r, _apply_marks(p_endings));
        v_ids := array(select id from unnest(p_endings) where resource_id = r.id);
    end if;
    if l.history_day is distinct from _day(l.turn_at) then
        l.history_day := _ensure_partition(_day(l.turn_at));
    end if;

    if cardinality(p_endings) = 1 and not v_marked and v_ending.state = 'completed' and v_ending.usage is null then
        l := _complete_one(r, l, v_ending);
        return;
    end if;

    v_now := l.turn_at;
    with removed as (
        delete from _lease s using unnest(p_endings) ending where s.ctid = ending.lease_row and ending.resource_id = r.id
        returning s.id, attempt, spent - (spend is false)::integer as spent, s.token, enqueued_at, ready_at,
            admitted_at, case when state <> 'completed' then _retry_at(s, ending, v_now) end as retry_at, weight, state,
            coalesce(cause, case state when 'failed' then 'error' when 'cancelled' then 'cancelled' end) as cause,
            task, owner, host, slots, s.also_slots,
            case when state = 'completed' then options else _options_to_keep(options, declared) end as options,
            _usage_to_keep(options, usage, cause) as usage, error, args, result),
    stored as (
        insert into _history (
            resource_id, finished_at, id, attempt, spent, token, enqueued_at, ready_at, admitted_at, retry_at, weight,
            state, cause, task, owner, host, slots, also_slots, options, usage, error, args, result)
        select r.id, v_now, * from removed returning case when state <> 'completed' then _history end as unfinished)
    select count(*), coalesce(sum(weight), 0) as weight,
        coalesce(_seconds(sum(greatest(v_now - admitted_at, '0'))), 0) as run,
        coalesce(range_agg(int4range(slots[1], slots[weight], '[]'))
            filter (where slots[weight] - slots[1] = weight - 1), '{}')
        + coalesce(range_agg(_as_ranges(slots))
            filter (where slots[weight] - slots[1] <> weight - 1), '{}') as slots,
        array_agg(usage) filter (where usage is not null) as usages,
        array_agg(row(id, attempt, token, state, cause, admitted_at, options, weight, host, slots, usage,
            case when state <> 'completed' then result end, retry_at is null)::_ended)
                filter (where r.gates <> '{}' or _has_gates(options)) as gated,
        array(select unfinished from stored where (unfinished).id is not null) as unfinished
    into v from removed;
    l.busy := l.busy - v.weight;
    l.held := l.held - v.slots;
    l.runs := l.runs + v.count;
    l.total_run := l.total_run + v.run;
    l.completed := l.completed + v.count - cardinality(v.unfinished);
    if v.usages is not null then
        select l.input_tokens + coalesce(sum(_usage(used, 'input_tokens')), 0),
            l.output_tokens + coalesce(sum(_usage(used, 'output_tokens')), 0)
        into l.input_tokens, l.output_tokens from unnest(v.usages) used;
    end if;
    if v.gated is not null then
        l := _settle_all(r, l, v.gated);
    end if;
    foreach h in array v.unfinished loop
        l := _after_ending(l, h);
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
    if _has_gates(w.options) then
        l := _settle(r, l, w.options, array[row(
            w.id, w.attempt, null, p_state, p_cause, null, w.options, h.weight, h.host, null, null, null, true)::_ended]);
    end if;
    l := _after_ending(l, h);
    l := _clear_marks(r, l, array[w.id], '{}');
    if w.task is null and r.notify then
        perform _notify(w.options ->> 'owner', jsonb_build_object('ended', array[w.id]));
    end if;
end $$;
