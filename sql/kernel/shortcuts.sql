-- The commonest turns, in a few statements. Each does what _promote or _end_leases would, or changes
-- nothing and leaves the turn to them. A small turn is bound by the number of statements and expressions
-- that it runs, since PostgreSQL sets each up again in every transaction.
--
-- The server's CPU with these, as a share of that without, on PostgreSQL 18:
--   one attempt completes, and its slot goes on (_complete_one, _grant_head)    0.66
--   one request comes to an empty queue (_admit_lone_arrival)                   0.64
--   a worker takes 200, or 1,000, from the only lane, ungated (_grant_run)      0.79, 0.89

-- _grant for one request of weight 1 that has been charged. For a job, k is its worker before the grant.
-- p_slots is null unless a gate has numbered them.
create or replace function _grant_one(
    r _resource, inout l _ledger, p_caller _caller, w _waiting, k _worker, p_slots integer[]
) language plpgsql as $$
declare
    v_ttl interval := _lease_ttl(r, w.options, k.lease_ttl);
    v_slots integer[] := p_slots;
    s _lease;
begin
    if r.capacity is not null and v_slots is null then
        v_slots := _lowest_free(l.held, 1);
        l.held := l.held + _as_ranges(v_slots);
    end if;
    l.busy := l.busy + 1;
    l := _count_grants(l, 1, w.ready_at, v_ttl, greatest(_seconds(l.turn_at - w.ready_at), 0), _context(w.options));
    with removed as (delete from _waiting where id = w.id)
    insert into _lease (
        id, resource_id, token, delivery, enqueued_at, ready_at, admitted_at, expires_at, ttl, attempt,
        spent, weight, slots, owner, host, task, options, declared, args)
    values (
        w.id, r.id, l.last_token, k.granted + 1, w.enqueued_at, w.ready_at, l.turn_at, l.turn_at + v_ttl,
        v_ttl, w.attempt, w.spent + 1, 1, v_slots, coalesce(k.owner, w.options ->> 'owner'),
        coalesce(k.host, w.options ->> 'host'), w.task, w.options, _declared(k.tasks, w.task), w.args)
    returning id, token, slots, expires_at, ttl, weight, owner, options
    into s.id, s.token, s.slots, s.expires_at, s.ttl, s.weight, s.owner, s.options;
    if w.task is null then
        l.tickets := l.tickets - 1;
        if r.notify and (w.id = any(p_caller.tickets)) is not true then
            perform _announce_grant(s);
        end if;
    end if;
end $$;

-- Whether all gates count, and have room for a lane's first request, which is locked.
create or replace function _fits_at_once(r _resource, l _ledger, n _front, w _waiting, p_worker text) returns boolean
language plpgsql as $$
declare
    v_host text := n.shape ->> 'host';
    x _limit;
begin
    if w.task is not null then
        select host into v_host from _worker where owner = p_worker order by version desc limit 1;
        if not found or (v_host is null and not _has_room_on(r, v_host)) then
            return false;
        end if;
    end if;
    foreach x in array _allow(r, l, n.shape, array[n], array[v_host], true) loop
        if (x.room >= _need(x.unit, w.options, 1)) is not true then
            return false;
        elsif x.scope = 'group' and l.sleeping > l.unserved then  -- an earlier lane may sleep on it
            perform from _wait where resource_id = r.id and condition = x.condition;
            if found then
                return false;
            end if;
        end if;
    end loop;
    return true;
end $$;

-- Grants a lane's first request, if its taker is beyond doubt: the calling worker, or a ticket's live owner.
create or replace function _grant_head(r _resource, inout l _ledger, p_caller _caller, n _front)
language plpgsql as $$
declare
    v_gated boolean := not _is_plain(r, l) or not n.plain;
    v record;
    c _choice;
    w _waiting;
    k _worker;
begin
    if (case when n.shape ? 'task' then p_caller.worker is null else _owner_is_gone(n.shape, p_caller) end) then
        return;
    end if;
    select * into w from _waiting
    where lane = n.id and parked is null and (queued_at, id) >= (n.head_at, n.head_id)
    order by queued_at, id limit 1 for update skip locked;
    if not found or (v_gated and not _fits_at_once(r, l, n, w, p_caller.worker)) then
        return;
    elsif w.task is not null then
        update _worker set granted = granted + 1, delivered = granted + 1, idle = idle and granted + 1 < allowance
        where owner = p_caller.worker and version >= (select max(version) from _worker where owner = p_caller.worker)
            and granted < allowance and kept_on is null and r.id = any(resources)
            and _serves(task_names, options, n.shape)
        returning owner, granted - 1, tasks, lease_ttl, host into k.owner, k.granted, k.tasks, k.lease_ttl, k.host;
        if not found then
            return;
        end if;
    end if;
    if v_gated then
        c := row(null, w.id, w.attempt, w.options, 1, 0, coalesce(k.host, w.options ->> 'host'), k.owner,
            null, _declared(k.tasks, w.task), null, null, null);
        v := _charge(r, l, n.shape, array[c]);
        l := v.l;
        c := v.choices[1];
        w.options := c.options;
    end if;
    l := _grant_one(r, l, p_caller, w, k, c.slots);
end $$;

-- _grant for the first p_count jobs of a lane, all for the worker k.
create or replace function _grant_run(r _resource, inout l _ledger, k _worker, n _front, p_count integer)
language plpgsql as $$
declare
    v_base bigint := _token_base(l);
    v_now timestamptz := l.turn_at;
    v_slots integer[] := case when r.capacity is not null then _lowest_free(l.held, p_count) end;
    v_declared jsonb := _declared(k.tasks, n.task);
    v_usual_ttl interval := _lease_ttl(r, '{}', k.lease_ttl);
    v_rows tid[] := array(
        select ctid from _waiting where lane = n.id and parked is null and (queued_at, id) >= (n.head_at, n.head_id)
        order by queued_at, id limit p_count for update skip locked);
    v_count integer := cardinality(v_rows);
    v record;
begin
    if v_count = 0 then
        return;
    end if;
    with removed as (
        delete from _waiting w using unnest(v_rows) with ordinality picked (tid, number) where w.ctid = picked.tid
        returning number, id, enqueued_at, ready_at, attempt, spent, task, options, args,
            case when options = '{}' then v_usual_ttl else _lease_ttl(r, options, k.lease_ttl) end as ttl),
    granted as (
        insert into _lease (
            id, resource_id, token, delivery, enqueued_at, ready_at, admitted_at, expires_at, ttl,
            attempt, spent, weight, slots, owner, host, task, options, declared, args)
        select id, r.id, v_base + number, k.granted + number, enqueued_at, ready_at, v_now, v_now + ttl, ttl,
            attempt, spent + 1, 1, v_slots[number : number], k.owner, k.host, task, options, v_declared, args
        from removed),
    used as (
        update _worker set granted = k.granted + v_count, delivered = k.granted + v_count,
            idle = idle and k.granted + v_count < allowance
        where owner = k.owner and version = k.version)
    select min(ready_at) as ready_at, min(ttl) as ttl, sum(_context(options))::bigint as context,
        _seconds(sum(greatest(v_now - ready_at, '0'))) as wait
    into v from removed;
    l.busy := l.busy + v_count;
    if v_slots is not null then
        l.held := l.held + _as_ranges(v_slots[:v_count]);
    end if;
    l := _count_grants(l, v_count, v.ready_at, v.ttl, v.wait, v.context);
end $$;

-- Serves the first lane, if one request of it can go, or if the calling worker takes from the only lane and
-- no gate is on. `done`: nobody is left who could take more.
create or replace function _serve_first_lane(r _resource, inout l _ledger, p_caller _caller, out done boolean)
language plpgsql as $$
declare
    v_depth bigint := l.depth;
    v_count bigint := least(r.capacity - l.busy, l.depth, 10000);
    k _worker;
    n _front;
begin
    done := false;
    if v_count > 1 then
        select * into k from _worker where owner = p_caller.worker order by version desc limit 1;
        v_count := least(v_count, coalesce(k.allowance - k.granted, 0));
    end if;
    if v_count <= 0 or (v_count > 1 and (l.sleeping > 0 or not _is_plain(r, l))) then
        return;
    elsif l.unserved > 0 then
        l := _wake_for_offers(l, (_offers(r, l, p_caller, '{}', 1)).offers);
    end if;
    if l.opened = '{}' and not _is_reordered(r) then
        select id, depth, static, head_at, head_id, weight, plain, task, tenant, shape
        into n.id, n.depth, n.static, n.head_at, n.head_id, n.weight, n.plain, n.task, n.tenant, n.shape
        from _lane where resource_id = r.id and generation = l.generation and awaits = l.awake and rank is not null
        order by rank, head_at, head_id limit 1;
    else
        n := (_next_lanes(r, l, _open_conditions(l, '{}'), '{}', 1))[1];
    end if;

    if v_count = 1 and n.weight = 1 and not n.shape ? 'alone' then
        l := _grant_head(r, l, p_caller, n);
    elsif n.plain and n.depth = l.depth and k.kept_on is null and r.id = any(k.resources)
        and _serves(k.task_names, k.options, n.shape)
    then
        l := _grant_run(r, l, k, n, v_count::integer);
    end if;
    if l.depth = v_depth then
        return;
    end if;

    n.depth := n.depth - (v_depth - l.depth);
    if n.depth > 0 then
        update _lane set depth = n.depth, awaits = l.awake, met = '{}', starved = false, (head_at, head_id, rank) = (
            select queued_at, id, _rank(n.static, queued_at, r.aging) from _lane_head(n.id, n.head_at, n.head_id))
        where id = n.id and generation = l.generation;
    else
        perform _find_head(r, l, n.id, n.depth, n.head_at, n.head_id, n.head_at);
    end if;
    if _is_reordered(r) then
        l := _on_served(r, l, array[n.tenant]);
    end if;
    if l.depth > 0 and l.tickets = 0 and n.task is not null and k.allowance - k.granted = v_depth - l.depth then
        done := not exists (select from _idle_workers(r.id, l.turn_at));
    end if;
end $$;

-- The only unfolded note tells of one request, and the queue is empty: it needs no lane.
create or replace function _admit_lone_arrival(r _resource, inout l _ledger, p_caller _caller, p_arrival _arrival)
language plpgsql as $$
declare
    v_with_it _ledger := l;
    n _front;
begin
    if p_arrival.queued <> 1 or p_arrival.parked <> 0 or p_arrival.due_at <= l.turn_at
        or not _is_plain_shape(p_arrival.shape)
    then
        return;
    end if;
    n.id := p_arrival.lane;
    n.shape := p_arrival.shape;
    n.plain := true;
    n.head_at := p_arrival.first_at;
    n.head_id := 0;
    v_with_it.depth := 1;
    v_with_it.tickets := (not p_arrival.shape ? 'task')::integer;
    v_with_it.queued_context := l.queued_context + p_arrival.context;
    v_with_it := _grant_head(r, v_with_it, p_caller, n);
    if v_with_it.depth = 0 then
        l := v_with_it;
        -- A lane is there only if the request was seen before its note.
        with gone as (delete from _lane where id = p_arrival.lane and generation = l.generation and depth = 0)
        delete from _arrival where resource_id = r.id and xid = p_arrival.xid;
    end if;
end $$;

-- _end_leases for one attempt that completed, and has no marks and no usage.
create or replace function _complete_one(r _resource, inout l _ledger, p_ending _ending)
language plpgsql as $$
declare
    s _lease;
begin
    delete from _lease where ctid = p_ending.lease_row returning * into s;
    if not found then
        return;
    end if;
    p_ending.usage := _usage_to_keep(s.options, null, p_ending.cause);
    insert into _history (
        id, resource_id, attempt, spent, token, enqueued_at, ready_at, admitted_at, finished_at, weight, state, cause,
        task, owner, host, slots, also_slots, options, usage, error, args, result)
    values (
        s.id, r.id, s.attempt, s.spent - (p_ending.spend is false)::integer, s.token, s.enqueued_at, s.ready_at,
        s.admitted_at, l.turn_at, s.weight, 'completed', p_ending.cause, s.task, s.owner, s.host, s.slots,
        s.also_slots, s.options, p_ending.usage, p_ending.error, s.args, p_ending.result);
    l.busy := l.busy - s.weight;
    l.runs := l.runs + 1;
    l.completed := l.completed + 1;
    l.total_run := l.total_run + greatest(_seconds(l.turn_at - s.admitted_at), 0);
    if s.slots is not null then
        l.held := l.held - _as_ranges(s.slots);
    end if;
    if r.gates <> '{}' or _has_gates(s.options) then
        l := _settle(r, l, s.options, array[row(s.id, s.attempt, s.token, 'completed', p_ending.cause, s.admitted_at,
            s.options, s.weight, s.host, s.slots, p_ending.usage, null, true)::_ended]);
    end if;
end $$;
