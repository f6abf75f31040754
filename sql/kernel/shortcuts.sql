-- The two commonest turns, in a few statements: one slot came free, or one request came to an empty
-- queue. Each makes the grant that _promote would, or changes nothing and leaves the turn to it.
-- They are for resources on which nothing is due, and which have no gate or, for the first, only tenants.

-- Grants a lane's first request, if it meets no gate and its taker is beyond doubt: the calling
-- worker, or a ticket's live owner.
create or replace function _grant_head(r _resource, inout l _ledger, p_caller _caller, n _lane)
language plpgsql as $$
declare
    w _waiting;
begin
    if n.shape ? 'task' then
        select * into w from _waiting
        where lane = n.id and parked is null and (queued_at, id) >= (n.head_at, n.head_id) and exists (
            select from _worker k
            where k.owner = p_caller.worker and k.granted < k.allowance and r.id = any(k.resources)
                and _serves(k.task_names, k.options, n.shape))
        order by queued_at, id limit 1 for update skip locked;
    elsif not _owner_is_gone(n.shape, p_caller) then
        w := _lock_head(n);
    end if;
    if w.id is not null then
        l := _grant(r, l, p_caller, w, case when w.task is not null then p_caller.worker end, null);
    end if;
end $$;

create or replace function _fill_one_slot(r _resource, inout l _ledger, p_caller _caller)
language plpgsql as $$
declare
    v_depth bigint := l.depth;
    n _lane;
begin
    if r.gates = '{}' then
        select * into n from _lane where resource_id = r.id and generation = l.generation and rank is not null
        order by rank, head_at, head_id limit 1;
    else
        n := (_next_lanes(r, l, null, '{}', '{}', '{}', 1))[1];
    end if;
    if n.plain then
        l := _grant_head(r, l, p_caller, n);
        if l.depth < v_depth then
            perform _move_head(r, l.generation, n.id, 1);
            if r.gates <> '{}' then
                l := _count_tenant(r, l, n.tenant, -1, 1);
            end if;
        end if;
    end if;
end $$;

-- The only unfolded note tells of one request, and the queue is empty: it needs no lane.
create or replace function _admit_lone_arrival(r _resource, inout l _ledger, p_caller _caller, a _arrival)
language plpgsql as $$
declare
    v_with_it _ledger := l;
    n _lane;
begin
    if a.queued <> 1 or a.parked <> 0 or a.due_at <= l.turn_at or _has_gates(a.shape) then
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
