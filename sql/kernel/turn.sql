-- Turns: locking a ledger, and everything that follows a change. See the lock order in base/basics.sql.

create or replace function _try_ledger(p_resource_id bigint) returns boolean
language plpgsql as $$
begin
    perform from _ledger where resource_id = p_resource_id for no key update skip locked;
    return found;
end $$;

create or replace function _wait_for_ledger(p_resource_id bigint, p_patience text) returns boolean
language plpgsql set lock_timeout = '5s' as $$
begin
    perform set_config('lock_timeout', p_patience, true);
    perform from _ledger where resource_id = p_resource_id for no key update;
    return true;
exception when lock_not_available then
    return false;
end $$;

create or replace function _lock_ledger(p_resource_id bigint) returns void
language plpgsql as $$
begin
    if not _wait_for_ledger(p_resource_id, '5s') then
        perform _refuse(format(
            'resource %s has been locked for 5 s by an open transaction%s: calls other than enqueue '
            'and assert_fence belong in autocommit',
            (select _quoted(name) from _resource where id = p_resource_id),
            (select ' in backend ' || min(k.pid) from _ledger l join pg_locks k on k.transactionid = l.xmax
             where l.resource_id = p_resource_id and k.granted and k.mode = 'ExclusiveLock')), 'CO005');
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
    select * into l from _ledger where resource_id = p_resource_id for no key update skip locked;
    if not found then
        perform _lock_ledger(p_resource_id);
        select * into l from _ledger where resource_id = p_resource_id;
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
        turn_at = l.turn_at, busy = l.busy, held = l.held, last_token = l.last_token,
        expiry_from = l.expiry_from, generation = l.generation, generation_turns = l.generation_turns,
        fold_from = l.fold_from, depth = l.depth, tickets = l.tickets, parked = l.parked,
        queued_context = l.queued_context, due_at = l.due_at, announced_at = l.announced_at,
        alarm_at = l.alarm_at, alarm_owner = l.alarm_owner, was_full = l.was_full, linked = l.linked,
        neighbours = l.neighbours, passed = l.passed, virtual_time = l.virtual_time,
        history_day = l.history_day, idle_from = l.idle_from, avoidable_idle = l.avoidable_idle,
        max_depth = l.max_depth, completed = l.completed, failed = l.failed, cancelled = l.cancelled,
        interrupted = l.interrupted, runs = l.runs, total_wait = l.total_wait, total_run = l.total_run,
        input_tokens = l.input_tokens, output_tokens = l.output_tokens
    where resource_id = l.resource_id;
end $$;

create or replace function _is_caller(p_caller _caller, p_owner text) returns boolean
language sql immutable
as $$ select (p_owner = p_caller.worker or p_owner = any(p_caller.owners)) is true $$;

-- When an owner should call in. A gate's alarm may ring many times a second, so it wakes one
-- owner; callers that name none are always told.
create or replace function _due_for(l _ledger, p_owner text) returns timestamptz
language sql immutable as $$
    select least(l.due_at, case when (l.alarm_owner <> p_owner) is not true then l.alarm_at end)
$$;

create or replace function _seconds_until(p_time timestamptz) returns double precision
language sql volatile as $$
    select case when p_time is not null then greatest(_seconds(p_time - _now()), 0) end
$$;

-- Sees to it that somebody calls in when time alone will make a difference.
create or replace function _set_alarms(
    r _resource, inout l _ledger, p_caller _caller, p_old_alarm_at timestamptz
) language plpgsql as $$
declare
    v_owner text;
begin
    if l.due_at < coalesce(l.announced_at, 'infinity') and r.notify then
        perform _notify(listener, jsonb_build_object('wake_in', greatest(_seconds(l.due_at - l.turn_at), 0)))
        from _listeners(r.id, l.turn_at) listener where not _is_caller(p_caller, listener);
    end if;
    l.announced_at := l.due_at;
    if l.alarm_at is not null and r.notify then
        select listener into v_owner from _listeners(r.id, l.turn_at) with ordinality heard (listener, n)
        order by _is_caller(p_caller, listener) desc, listener is not distinct from l.alarm_owner desc, n
        limit 1;
        if not _is_caller(p_caller, v_owner) and (
            v_owner = l.alarm_owner and p_old_alarm_at > l.turn_at and p_old_alarm_at <= l.alarm_at
        ) is not true then
            perform _notify(v_owner, jsonb_build_object('wake_in', _seconds(l.alarm_at - l.turn_at)));
        end if;
    end if;
    l.alarm_owner := v_owner;
end $$;

-- Folds, expires, promotes and saves. p_changed: whether the caller may have changed something that
-- requests in other queues wait for.
create or replace function _finish_turn(r _resource, inout l _ledger, p_caller _caller, p_changed boolean)
language plpgsql as $$
declare
    v_old_alarm_at timestamptz := l.alarm_at;
    v_old_token bigint := l.last_token;
    v_old_passed bigint[] := l.passed;
    v_claiming bigint[] := '{}';
    v_closed bigint[] := '{}';
    v_simple boolean := r.gates <@ '{tenants}' and not l.linked and (l.due_at <= l.turn_at) is not true
        and _has_room(r, l.busy);
    v_busy bigint;
    v record;
begin
    l := _fold(r, l, v_simple and l.depth = 0 and r.gates = '{}', p_caller);
    if l.due_at <= l.turn_at then
        v := _expire(r, l);
        l := v.l;
        p_changed := true;
        v_closed := _closed_lanes(r, l);
        v_simple := v_simple and v_closed = '{}';
    end if;
    l.alarm_at := null;
    if (l.due_at <= l.turn_at) is not true then  -- or else the head of the queue may have lapsed
        l.passed := '{}';
        -- Several slots are filled faster in a batch, unless tenants rule one out.
        while v_simple and l.depth > 0 and (r.capacity = l.busy + 1 or (r.gates <> '{}' and _has_room(r, l.busy))) loop
            v_busy := l.busy;
            l := _fill_one_slot(r, l, p_caller);
            exit when l.busy = v_busy;
        end loop;
        if l.depth > 0 and _has_room(r, l.busy) then
            v := _promote(r, l, p_caller, v_closed);
            l := v.l;
            v_claiming := v.claiming;
        end if;
    end if;
    l.max_depth := greatest(l.max_depth, l.depth);

    if l.linked or v_claiming <> '{}' then
        l := _settle_claims(
            r, l, v_claiming, p_changed or l.last_token <> v_old_token or l.passed <> v_old_passed);
    end if;
    if l.neighbours <> '{}' then
        l.neighbours := array(select distinct id from unnest(l.neighbours) id where id <> r.id order by id);
    end if;
    if _has_room(r, l.busy) then
        if l.depth > 0 and 'tenants' = any(r.gates) then
            l.alarm_at := least(l.alarm_at, (
                select min(blocked_until) from _tenant
                where resource_id = r.id and blocked_until > l.turn_at));
        end if;
        -- An enqueue that is committing now may still take the resource for full.
        if l.was_full is not false and _arrival_missed(r.id, true) then
            l.alarm_at := l.turn_at + interval '2 milliseconds';
            l.was_full := null;
        else
            l.was_full := false;
        end if;
    else
        l.was_full := true;
        l.idle_from := null;
    end if;
    if l.alarm_at is not null or l.due_at is distinct from l.announced_at then
        l := _set_alarms(r, l, p_caller, v_old_alarm_at);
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
    select * into l from _ledger where resource_id = r.id;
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
