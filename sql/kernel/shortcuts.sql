-- The two commonest turns, in a few statements: one slot came free, or one request came to an empty
-- queue. Each makes the grant that _promote would, or changes nothing and leaves the turn to it. They
-- are for resources with no gate, no sleepers and nothing due.
--
-- A lone hand-off is bound by the number of statements and expressions that it runs, since PostgreSQL
-- sets each up again in every transaction.

-- _grant for one request of weight 1 that has been charged. For a job, k is its worker before the grant.
create or replace function _grant_one(r _resource, inout l _ledger, p_caller _caller, w _waiting, k _worker)
language plpgsql as $$
declare
    v_ttl interval := _lease_ttl(r, w.options, k.lease_ttl);
    v_slots integer[];
    s _lease;
begin
    if r.capacity is not null then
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

-- Grants a lane's first request, if its taker is beyond doubt: the calling worker, or a ticket's live owner.
create or replace function _grant_head(r _resource, inout l _ledger, p_caller _caller, n _lane)
language plpgsql as $$
declare
    w _waiting;
    k _worker;
begin
    if (case when n.shape ? 'task' then p_caller.worker is null else _owner_is_gone(n.shape, p_caller) end) then
        return;
    end if;
    select * into w from _waiting
    where lane = n.id and parked is null and (queued_at, id) >= (n.head_at, n.head_id)
    order by queued_at, id limit 1 for update skip locked;
    if w.task is not null then
        update _worker set granted = granted + 1, delivered = granted + 1, idle = idle and granted + 1 < allowance
        where owner = p_caller.worker and version >= (select max(version) from _worker where owner = p_caller.worker)
            and granted < allowance and kept_on is null and r.id = any(resources) and _serves(task_names, options, n.shape)
        returning owner, granted - 1, tasks, lease_ttl, host into k.owner, k.granted, k.tasks, k.lease_ttl, k.host;
    end if;
    if found then
        l := _grant_one(r, l, p_caller, w, k);
    end if;
end $$;

create or replace function _fill_one_slot(r _resource, inout l _ledger, p_caller _caller)
language plpgsql as $$
declare
    v_depth bigint := l.depth;
    n _lane;
begin
    select * into n from _lane where resource_id = r.id and generation = l.generation and awaits = l.awake and rank is not null
    order by rank, head_at, head_id limit 1;
    if n.plain then
        l := _grant_head(r, l, p_caller, n);
    end if;
    if l.depth = v_depth then
        return;
    elsif n.depth > 1 then
        update _lane set depth = depth - 1, met = '{}', starved = false, (head_at, head_id, rank) = (
            select queued_at, id, _rank(n.static, queued_at, r.aging) from _lane_head(n.id, n.head_at, n.head_id))
        where id = n.id and generation = l.generation;
    else
        n.depth := n.depth - 1;
        perform _find_head(r, l, n, n.head_at);
    end if;
end $$;

-- The only unfolded note tells of one request, and the queue is empty: it needs no lane.
create or replace function _admit_lone_arrival(r _resource, inout l _ledger, p_caller _caller, a _arrival)
language plpgsql as $$
declare
    v_with_it _ledger := l;
    n _lane;
begin
    if a.queued <> 1 or a.parked <> 0 or a.due_at <= l.turn_at or not _is_plain_shape(a.shape) then
        return;
    end if;
    n.id := a.lane;
    n.shape := a.shape;
    n.head_at := a.first_at;
    n.head_id := 0;
    v_with_it.depth := 1;
    v_with_it.tickets := (not a.shape ? 'task')::integer;
    v_with_it.queued_context := l.queued_context + a.context;
    v_with_it := _grant_head(r, v_with_it, p_caller, n);
    if v_with_it.depth = 0 then
        l := v_with_it;
        -- A lane is there only if the request was seen before its note.
        with gone as (delete from _lane where id = a.lane and generation = l.generation and depth = 0)
        delete from _arrival where resource_id = r.id and xid = a.xid;
    end if;
end $$;
