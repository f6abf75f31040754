-- The queue: notes, lanes, and the choice of who is next.

-- Records that rows like w entered or, with a negative count, left _waiting other than by admission.
create or replace function _note(
    w _waiting, p_count bigint, p_announce boolean default false, p_shape jsonb default null
) returns void language plpgsql as $$
begin
    insert into _arrival (
        resource_id, lane, first_at, due_at, queued, parked, context, announce, shape)
    values (
        w.resource_id, w.lane,
        case when w.parked is null and p_count > 0 then w.queued_at end,
        case when p_count > 0 then w.due_at end,
        case when w.parked is null then p_count else 0 end,
        case when w.parked is null then 0 else p_count end,
        p_count * _context(w.options), p_announce, coalesce(p_shape, _shape(w.task, w.options)));
    if w.options ? 'labels' and p_count > 0 then
        perform _announce_demand(w.resource_id, w.options);
    end if;
end $$;

-- Finds a lane's new head. The search starts at the old one, so it never walks the dead entries
-- before it.
create or replace function _move_head(r _resource, p_generation bigint, p_lane bigint, p_admitted bigint)
returns void language plpgsql as $$
declare
    v_empty boolean;
begin
    update _lane n set
        depth = n.depth - p_admitted,
        (head_at, head_id, rank) = (
            select w.queued_at, w.id, _rank(n.static, w.queued_at, r.aging) from _waiting w
            where w.lane = n.id and w.parked is null and (w.queued_at, w.id) >= (n.head_at, n.head_id)
            order by w.queued_at, w.id limit 1)
    where n.id = p_lane and n.generation = p_generation
    returning n.depth = 0 and n.head_id is null into v_empty;
    if v_empty then
        delete from _lane where id = p_lane and generation = p_generation;
    end if;
end $$;

-- With p_may_admit, a lone arrival may be admitted instead.
create or replace function _fold(
    r _resource, inout l _ledger, p_may_admit boolean default false, p_caller _caller default null
) language plpgsql as $$
declare
    v_oldest_open xid8 := pg_snapshot_xmin(pg_current_snapshot());
    v_first_notes _arrival[];
    v_busy bigint := l.busy;
    v_head_stays boolean;
    v record;
begin
    if l.fold_from > v_oldest_open then  -- restored into a cluster with lower xids
        l.fold_from := '0';
    end if;
    v_first_notes := array(select a from _arrival a where resource_id = r.id and xid >= l.fold_from limit 2);
    if v_first_notes = '{}' then
        return;
    elsif p_may_admit and cardinality(v_first_notes) = 1 then
        l := _admit_lone_arrival(r, l, p_caller, v_first_notes[1]);
        if l.busy > v_busy then
            l.fold_from := v_oldest_open;
            return;
        end if;
    end if;
    for v in
        with notes as (
            delete from _arrival where resource_id = r.id and xid >= l.fold_from returning *)
        select lane, shape, min(first_at) as first_at, min(due_at) as due_at,
            sum(queued)::bigint as queued, sum(parked)::bigint as parked,
            sum(context)::bigint as context, min(queued) < 0 as some_left
        from notes group by lane, shape
    loop
        l.depth := l.depth + v.queued;
        l.tickets := l.tickets + case when v.shape ? 'task' then 0 else v.queued end;
        l.parked := l.parked + v.parked;
        l.queued_context := l.queued_context + v.context;
        l.due_at := least(l.due_at, v.due_at);
        if v.shape ? 'labels' then  -- no worker will call in when it is due
            perform _attend_to_runners(r.id);
        end if;
        continue when v.queued = 0 and v.first_at is null;
        insert into _lane as n (
            id, resource_id, generation, depth, static, head_at, head_id, weight, plain, fair, task, tenant,
            shape)
        values (
            v.lane, r.id, l.generation, v.queued, _static_priority(r, v.shape), v.first_at, 0, _weight(v.shape),
            not _has_gates(v.shape), r.fair_share, v.shape ->> 'task',
            coalesce(v.shape ->> 'tenant', ''), v.shape)
        on conflict (id, generation) do update set
            depth = n.depth + v.queued,
            head_at = least(n.head_at, v.first_at),
            head_id = case when n.head_at < v.first_at or v.first_at is null then n.head_id else 0 end
        returning head_id > 0 and not v.some_left into v_head_stays;
        if v_head_stays is not true then
            perform _move_head(r, l.generation, v.lane, 0);
        end if;
        if 'tenants' = any(r.gates) then
            l := _count_tenant(r, l, v.shape ->> 'tenant', v.queued, 0);
        end if;
    end loop;
    l.fold_from := v_oldest_open;
end $$;

-- While an old snapshot is open, no version of a lane can be removed, and a search walks them all.
-- So every few turns the lanes move to a new part of their indexes, and leave those behind. More
-- lanes move less often, and over 1,000 stay where they are, so that no turn is held up for long.
create or replace function _next_generation(inout l _ledger) language plpgsql as $$
declare
    v_lanes tid[] := array(
        select ctid from _lane where resource_id = l.resource_id and generation = l.generation limit 1001);
begin
    l.generation_turns := 32 + 4 * cardinality(v_lanes);
    if cardinality(v_lanes) <= 1000 then
        l.generation := l.generation + 1;
        update _lane set generation = l.generation where ctid = any(v_lanes);
    end if;
end $$;

create or replace function _rerank(r _resource) returns void
language plpgsql as $$
begin
    update _lane set
        static = _static_priority(r, shape),
        rank = case when head_id is not null
            then _rank(_static_priority(r, shape), head_at, r.aging) end,
        fair = r.fair_share
    where resource_id = r.id;
end $$;

-- A worker that declares the task 'family:*' runs every task whose name starts with 'family:'.
create or replace function _task_family(p_task text) returns text
language sql immutable return left(p_task, strpos(p_task, ':')) || '*';

-- Whether a worker could run the jobs of a lane. Labels alone decide for a runner job, and a worker
-- with a tenant or a batch runs only that one's.
create or replace function _serves(p_task_names text[], p_worker_options jsonb, p_shape jsonb)
returns boolean language sql immutable
return case when p_shape ? 'labels' then ((p_worker_options -> 'labels') @> (p_shape -> 'labels')) is true
        else (p_shape ->> 'task' = any(p_task_names) or _task_family(p_shape ->> 'task') = any(p_task_names))
            and coalesce(p_shape -> 'release' = p_worker_options -> 'release',
                not (p_shape ? 'release' or p_worker_options ? 'pinned_only')) end
        and (not p_worker_options ? 'tenant' or (p_shape -> 'tenant' = p_worker_options -> 'tenant') is true)
        and (not p_worker_options ? 'batch' or (p_shape -> 'batch' = p_worker_options -> 'batch') is true);

create or replace function _offers(p_resource_id bigint, p_now timestamptz) returns _offer[]
language plpgsql stable as $$
begin
    return array(
        select row(owner, host, allowance - granted, attached, task_names, options)::_offer
        from _worker
        where p_resource_id = any(resources) and granted < allowance and expires_at > p_now);
end $$;

-- Whether a request of this weight could ever run on the host, and some slot is free there now.
create or replace function _host_is_open(r _resource, p_host text, p_weight integer, p_closed text[])
returns boolean language plpgsql stable as $$
declare
    h _host;
begin
    select * into h from _host where resource_id = r.id and host = p_host;
    return p_host is not null and p_host <> all(p_closed)
        and coalesce(h.capacity, r.per_host) >= greatest(p_weight, coalesce(h.busy, 0) + 1);
end $$;

-- Lanes that have a taker; with null for p_offers, every job has one. The planner inlines this, so
-- callers' order and limit reach the index.
create or replace function _open_lanes(
    r _resource, p_generation bigint, p_offers _offer[], p_passed bigint[], p_closed_hosts text[]
) returns setof _lane language sql stable as $$
    select * from _lane n
    where n.resource_id = r.id and n.generation = p_generation and n.rank is not null and n.id <> all(p_passed)
        and (r.capacity is null or n.weight <= r.capacity)
        and case when n.task is null
            then r.per_host is null or _host_is_open(r, n.shape ->> 'host', n.weight, p_closed_hosts)
            else p_offers is null or exists (
                select from unnest(p_offers) o
                where _serves(o.task_names, o.options, n.shape)
                    and (r.per_host is null or _host_is_open(r, o.host, n.weight, p_closed_hosts)))
        end
$$;

create or replace function _next_lanes(
    r _resource, l _ledger, p_offers _offer[], p_passed bigint[], p_closed_hosts text[],
    p_closed_tenants text[], p_limit bigint
) returns _lane[] language plpgsql stable as $$
begin
    if r.fair_share then
        return _fair_lane(r, l, p_offers, p_passed, p_closed_hosts, p_closed_tenants);
    elsif 'tenants' = any(r.gates) then
        return array(
            select n from _open_lanes(r, l.generation, p_offers, p_passed, p_closed_hosts) n
            where (
                select _tenant_is_open(r, t, n.weight, l.turn_at, p_closed_tenants) from _tenant t
                where t.resource_id = r.id and t.tenant = n.tenant) is not false
            order by n.rank, n.head_at, n.head_id limit p_limit);
    end if;
    return array(
        select n from _open_lanes(r, l.generation, p_offers, p_passed, p_closed_hosts) n
        order by n.rank, n.head_at, n.head_id limit p_limit);
end $$;

create or replace function _lock_head(n _lane) returns _waiting
language plpgsql as $$
declare
    w _waiting;
begin
    select * into w from _waiting
    where lane = n.id and parked is null and (queued_at, id) >= (n.head_at, n.head_id)
    order by queued_at, id limit 1 for update skip locked;
    return w;
end $$;

-- Locks the first p_count requests of the lanes, merged in order, that go before the head of
-- p_barrier. It may stop short; it never skips ahead.
create or replace function _pick(
    r _resource, p_lanes _lane[], p_barrier _lane, p_count bigint, out rows tid[], out lanes bigint[]
) language plpgsql as $$
declare
    n _lane := p_lanes[1];
begin
    if cardinality(p_lanes) = 1 and p_barrier.id is null then
        rows := array(
            select w.ctid from _waiting w
            where w.lane = n.id and w.parked is null and (w.queued_at, w.id) >= (n.head_at, n.head_id)
            order by w.queued_at, w.id limit p_count for update skip locked);
        lanes := array_fill(n.id, array[cardinality(rows)]);
        return;
    end if;
    -- Reading p_count rows from every lane would be quadratic, so lane j gives p_count / j, and the
    -- merge ends with the last row of the first lane that may have more.
    select coalesce(array_agg(ctid), '{}'), array_agg(lane) into rows, lanes from (
        select ctid, lane from (
            select *, bool_or(is_last) over (
                order by rank, queued_at, id rows between unbounded preceding and 1 preceding) as cut
            from (
                select w.*, q.id as lane, _rank(q.static, w.queued_at, r.aging) as rank
                from unnest(p_lanes) with ordinality q, lateral (
                    select *, row_number() over () > p_count / q.ordinality as is_last from (
                        select w.ctid, w.queued_at, w.id from _waiting w
                        where w.lane = q.id and w.parked is null
                            and (w.queued_at, w.id) >= (q.head_at, q.head_id)
                        order by w.queued_at, w.id limit p_count / q.ordinality + 1
                        for update skip locked) locked) w) candidates
            where p_barrier.id is null
                or (rank, queued_at, id) < (p_barrier.rank, p_barrier.head_at, p_barrier.head_id)
        ) merged
        where cut is not true
        order by rank, queued_at, id limit p_count) chosen;
end $$;

-- Its place in admission order, counting at most p_limit requests ahead. Under fair share the order
-- between tenants is decided slot by slot, so this is its place among its tenant's requests.
-- A lane whose last request goes first is not read, so a newcomer's place costs a probe for each lane.
create or replace function _position(r _resource, w _waiting, p_limit bigint) returns bigint
language plpgsql stable as $$
declare
    v_static bigint := _static_priority(r, w.options);
    v_rank numeric := _rank(v_static, w.queued_at, r.aging);
begin
    return (
        with lanes as materialized (
            select n.*, (
                select (_rank(n.static, tail.queued_at, r.aging), tail.queued_at, tail.id)
                    <= (v_rank, w.queued_at, w.id)
                from _waiting tail
                where tail.lane = n.id and tail.parked is null and tail.queued_at >= n.head_at
                order by tail.queued_at desc, tail.id desc limit 1) as all_ahead
            from (
                select id, static, min(head_at) as head_at, sum(depth) as depth, bool_or(folded) as folded from (
                    select id, static, head_at, tenant, depth, true as folded from _lane
                    where resource_id = r.id and rank <= v_rank
                        and generation = (select generation from _ledger where resource_id = r.id)
                    union all
                    select lane, _static_priority(r, shape), first_at, coalesce(shape ->> 'tenant', ''), queued, false
                    from _arrival
                    where resource_id = r.id
                        and xid >= (select fold_from from _ledger where resource_id = r.id)
                ) folded_or_not
                where not r.fair_share or tenant = coalesce(w.options ->> 'tenant', '')
                group by id, static) n)
        select 1 + least(p_limit,
            (select coalesce(sum(depth - (id = w.lane and w.parked is null)::integer), 0)
             from lanes where all_ahead and folded)
            + (select count(*) from (
                select from lanes n, lateral (
                    select from _waiting ahead
                    where ahead.lane = n.id and ahead.parked is null and ahead.queued_at >= n.head_at
                        and ahead.queued_at <= case when n.static <= v_static then w.queued_at else 'infinity' end
                        and (_rank(n.static, ahead.queued_at, r.aging), ahead.queued_at, ahead.id)
                            < (v_rank, w.queued_at, w.id)
                    offset 0) ahead
                where not (n.all_ahead and n.folded)
                limit p_limit) counted)));
end $$;
