-- Turns: locking a ledger, and everything that follows a change. See the lock order in sql/README.md.

create or replace function _try_ledger(p_resource_id bigint) returns boolean
language plpgsql as $$
begin
    perform from _ledger where resource_id = p_resource_id order by version desc limit 1 for no key update skip locked;
    return found;
end $$;

create or replace function _wait_for_ledger(p_resource_id bigint, p_timeout text) returns boolean
language plpgsql set lock_timeout = '5s' as $$
begin
    perform set_config('lock_timeout', p_timeout, true);
    perform from _ledger where resource_id = p_resource_id order by version desc limit 1 for no key update;
    return true;
exception when lock_not_available then
    return false;
end $$;

-- Whoever holds a ledger, as far as this role may know.
create or replace function _ledger_holder(p_resource_id bigint) returns text
language plpgsql as $$
declare
    v record;
begin
    perform pg_stat_clear_snapshot();
    select pg_locks.pid, activity.state into v
    from _ledger l join pg_locks on pg_locks.transactionid = l.xmax
    left join pg_stat_activity activity on activity.pid = pg_locks.pid
    where l.resource_id = p_resource_id and pg_locks.granted and pg_locks.mode = 'ExclusiveLock';
    return case
        when v.state like 'idle in transaction%' then format(
            'an open transaction in backend %s: calls other than enqueue and assert_fence belong in autocommit', v.pid)
        when v.state = 'active' then format('a statement that is still running in backend %s', v.pid)
        else format('%s, which is running a slow statement or has left a transaction open',
            coalesce('backend ' || v.pid, 'another backend')) end;
end $$;

create or replace function _lock_ledger(p_resource_id bigint) returns void
language plpgsql as $$
begin
    if not _wait_for_ledger(p_resource_id, '5s') then
        perform _refuse(format('resource %s has been locked for 5 s by %s',
            (select _quoted(name) from _resource where id = p_resource_id), _ledger_holder(p_resource_id)), 'CO005');
    end if;
end $$;

create or replace function _lock_ledgers(p_resource_ids bigint[]) returns void
language plpgsql as $$
declare
    v_id bigint;
begin
    for v_id in select distinct id from unnest(p_resource_ids) id order by id loop
        if not _try_ledger(v_id) then
            perform _lock_ledger(v_id);
        end if;
    end loop;
end $$;

create or replace function _open(p_resource_id bigint, out r _resource, out l _ledger)
language plpgsql as $$
begin
    -- Trying first spares the usual case a subtransaction.
    select * into l from _ledger where resource_id = p_resource_id
    order by version desc limit 1 for no key update skip locked;
    if not found then
        perform _lock_ledger(p_resource_id);
        select * into l from _ledger_of(p_resource_id);
    end if;
    select * into r from _resource where id = p_resource_id;
    l.turn_at := _now();
    l.idle_from := coalesce(l.idle_from, l.turn_at);
end $$;

-- Every turn writes the ledger, so a turn on an older snapshot fails instead of overshooting.
create or replace function _save(l _ledger) returns void
language plpgsql as $$
begin
    update _ledger set
        turn_at = l.turn_at, busy = l.busy, held = l.held, last_token = l.last_token, expiry_from = l.expiry_from,
        generation = l.generation, generation_turns = l.generation_turns, fold_from = l.fold_from, depth = l.depth,
        tickets = l.tickets, parked = l.parked, queued_context = l.queued_context, due_at = l.due_at,
        announced_at = l.announced_at, alarm_at = l.alarm_at, alarm_owner = l.alarm_owner, was_full = l.was_full,
        linked = l.linked, neighbours = l.neighbours, passed = l.passed, virtual_time = l.virtual_time,
        newcomers_start = l.newcomers_start, history_day = l.history_day, idle_from = l.idle_from,
        avoidable_idle = l.avoidable_idle, max_depth = l.max_depth, completed = l.completed, failed = l.failed,
        cancelled = l.cancelled, interrupted = l.interrupted, runs = l.runs, total_wait = l.total_wait,
        total_run = l.total_run, input_tokens = l.input_tokens, output_tokens = l.output_tokens,
        fold_open = l.fold_open, awake = l.awake, sleeping = l.sleeping, unserved = l.unserved,
        wake_at = l.wake_at, opened = l.opened, closed = l.closed, holding = l.holding, resting = l.resting,
        last_grants = l.last_grants, last_lanes = l.last_lanes, missed_wakeups = l.missed_wakeups, placed = l.placed,
        turns = turns + 1, version = turns / 64
    where resource_id = l.resource_id and version >= l.version;
end $$;

-- Folds, expires, promotes and saves. p_changed: whether the caller may have changed something that
-- requests in other queues wait for.
create or replace function _finish_turn(r _resource, inout l _ledger, p_caller _caller, p_changed boolean)
language plpgsql as $$
declare
    v_before _ledger := l;
    v_skipped bigint[];  -- null: nothing was due
    v_done boolean := false;
    v record;
begin
    l.alarm_at := null;
    l.holding := false;
    l.passed := '{}';
    l.closed := '{}';
    l := _fold(r, l, l.depth = 0 and _is_plain(r, l) and _has_room(r, l.busy) and (l.due_at <= l.turn_at) is not true,
        p_caller);
    if l.due_at <= l.turn_at then
        l := (_expire(r, l)).l;
        v_skipped := _lanes_to_skip(r, l);
        p_changed := true;
    end if;
    if l.sleeping > 0 then
        l := _wake_for_turn(l, p_caller);
    end if;
    if l.placed or (l.depth > 0 and _has_room(r, l.busy)) then
        if l.placed then
            l := _promote_placed(r, l, p_caller, coalesce(v_skipped, '{}'));
            v_done := true;
        elsif v_skipped is null then
            v := _serve_first_lane(r, l, p_caller);
            l := v.l;
            v_done := v.done;
        end if;
        if not v_done and l.depth > 0 and _has_room(r, l.busy) then
            l := _promote(r, l, p_caller, coalesce(v_skipped, '{}'));
        end if;
        if l.opened <> '{}' then
            l := _tidy_conditions(r, l, l.closed);
        end if;
        if l.holding or l.passed <> '{}' or l.sleeping > l.unserved or (r.gates <> '{}' and l.depth > 0) then
            l.idle_from := null;  -- whatever waits until the next turn cannot help it
        end if;
    end if;
    l.max_depth := greatest(l.max_depth, l.depth);

    if not _is_plain(r, l) then
        l := _on_promoted(r, l, p_changed
            or (l.last_token, l.passed, l.closed, l.sleeping)
                <> (v_before.last_token, v_before.passed, v_before.closed, v_before.sleeping));
    end if;
    if l.neighbours <> '{}' then
        l.neighbours := array(select distinct id from unnest(l.neighbours) id where id <> r.id order by id);
    end if;
    if _has_room(r, case when l.placed then 0 else l.busy end) then  -- a placed resource can make room
        if l.depth > 0 and l.sleeping > 0 then
            l.alarm_at := least(l.alarm_at, l.wake_at);
        end if;
        -- An enqueue that is committing now may still take the resource for full.
        if l.was_full is not false and _arrival_missed(l, true) then
            l.alarm_at := least(l.alarm_at, l.turn_at + interval '2 milliseconds');
            l.was_full := null;
        else
            l.was_full := false;
        end if;
    else
        l.was_full := true;
        l.idle_from := null;
    end if;
    if l.alarm_at is not null or l.due_at is distinct from l.announced_at then
        l := _set_alarms(r, l, p_caller, v_before.alarm_at);
    end if;
    l.generation_turns := l.generation_turns - 1;
    if l.generation_turns < 0 then
        l := _next_generation(l);
    end if;
    perform _save(l);
end $$;

-- Gives a turn to each resource that is owed one. Those whose ledger is taken stay owed, and an
-- alarm brings somebody back for them.
create or replace function _visit_neighbours(r _resource, p_owed bigint[], p_caller _caller)
returns _ledger language plpgsql as $$
declare
    v_missed bigint[] := '{}';
    v_first_round integer := cardinality(p_owed);
    v_visits integer := 0;
    v_id bigint;
    v record;
    l _ledger;
begin
    update _ledger set neighbours = '{}' where resource_id = r.id;
    while p_owed <> '{}' loop
        v_id := p_owed[1];
        p_owed := array_remove(p_owed, v_id);
        v_visits := v_visits + 1;
        if v_visits > v_first_round + 64 or not _try_ledger(v_id) then
            v_missed := array_append(v_missed, v_id);
            continue;
        end if;
        v := _open(v_id);
        l := _finish_turn(v.r, v.l, p_caller, v_visits <= v_first_round);
        if l.neighbours <> '{}' then
            p_owed := p_owed || l.neighbours;
            update _ledger set neighbours = '{}' where resource_id = v_id;
        end if;
    end loop;
    select * into l from _ledger_of(r.id);
    if v_missed <> '{}' then
        perform _wake_resource(id) from unnest(v_missed) id;
        l.neighbours := v_missed;
        l.alarm_at := least(l.alarm_at, l.turn_at + interval '50 milliseconds');
        l := _set_alarms(r, l, p_caller, null);
        perform _save(l);
    end if;
    return l;
end $$;

create or replace function _advance(r _resource, inout l _ledger, p_caller _caller default null)
language plpgsql as $$
begin
    l := _finish_turn(r, l, p_caller, true);
    if l.neighbours <> '{}' then
        l := _visit_neighbours(r, l.neighbours, p_caller);
    end if;
end $$;

-- A turn in which the caller changes nothing.
create or replace function _take_turn(p_resource_id bigint, p_caller _caller default null)
returns _ledger language plpgsql as $$
declare
    v record := _open(p_resource_id);
begin
    return _advance(v.r, v.l, p_caller);
end $$;

-- The same without waiting: if the ledger is taken, those who wait for the resource are told to call in.
create or replace function _give_turn(p_resource_id bigint) returns boolean
language plpgsql as $$
begin
    if _try_ledger(p_resource_id) then
        perform _take_turn(p_resource_id);
        return true;
    end if;
    perform _wake_resource(p_resource_id);
    return false;
end $$;
