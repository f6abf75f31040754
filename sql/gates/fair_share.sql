-- Weighted fair share: an order of the queue, in place of the order by rank.
--
-- Each tenant has a virtual time: the slot-seconds it has used, divided by its share. The next slot goes
-- to the lowest, and in a tie to the oldest request. Time is charged as it passes, so long jobs cost more
-- than short ones without anyone having to estimate them. Each running request is also charged one typical
-- run in advance, or one tenant would take every slot that came free at once.
--
-- The ledger's virtual time is how far service has come. _tenant_queue is the line of tenants, one for each
-- condition, so that a tenant whose lanes all sleep costs the search nothing.

create or replace function _virtual_time(p_tenant _tenant, p_now timestamptz) returns double precision
language sql immutable as $$
    select p_tenant.virtual_time + p_tenant.running * _seconds(p_now - p_tenant.accrued_at) / coalesce(p_tenant.share, 1)
$$;

-- Being held by another gate earns no credit: a tenant that could run never lags this far.
create or replace function _greatest_lag(r _resource, l _ledger) returns double precision
language sql immutable as $$ select coalesce(r.capacity, l.busy) * _typical_run(l) $$;

create or replace function _fair_standing(
    p_tenant _tenant, p_now timestamptz, p_floor double precision, p_lag double precision)
returns double precision language sql immutable
as $$ select greatest(_virtual_time(p_tenant, p_now), p_floor - p_lag / coalesce(p_tenant.share, 1)) $$;

create or replace function _tenant_lanes_under(
    p_resource_id bigint, p_generation bigint, p_tenant text, p_condition text, p_skipped bigint[], p_count bigint
) returns setof _lane language sql stable as $$
    select * from _lane
    where fair and resource_id = p_resource_id and generation = p_generation and tenant = p_tenant
        and awaits = p_condition and rank is not null and id <> all(p_skipped)
    order by rank, head_at, head_id limit p_count
$$;

create or replace function _tenant_lanes(
    p_resource_id bigint, p_generation bigint, p_tenant text, p_conditions text[], p_skipped bigint[], p_count bigint
) returns setof _lane language sql stable as $$
    select n.* from unnest(p_conditions) condition,
        _tenant_lanes_under(p_resource_id, p_generation, p_tenant, condition, p_skipped, p_count) n
    order by rank, head_at, head_id limit p_count
$$;

-- The tenants that hold slots, whose standing moves, and the first p_count of the others.
create or replace function _first_in_line(p_resource_id bigint, p_condition text, p_count integer)
returns table (tenant text) language sql stable as $$
    select tenant from _tenant_queue
    where resource_id = p_resource_id and awaits = p_condition and virtual_time = '-infinity'
    union all (
        select tenant from _tenant_queue
        where resource_id = p_resource_id and awaits = p_condition and virtual_time > '-infinity'
        order by virtual_time, head_at, head_id limit p_count)
$$;

-- Brings these tenants' places in line up to date. Each may now have lanes under its condition, or awake.
create or replace function _line_up(r _resource, l _ledger, p_tenants text[], p_conditions text[] default null)
returns void language plpgsql as $$
declare
    v_generation bigint := l.generation;
begin
    with places as (
        select named.tenant, named.awaits, n.head_at, n.head_id,
            (select known from _tenant known where resource_id = r.id and tenant = named.tenant) as known
        from (
            select tenant, coalesce(awaits, l.awake) as awaits
            from unnest(p_tenants, p_conditions) given (tenant, awaits)
            union
            select in_queue.* from (select distinct unnest(p_tenants)) tenants (given),
                lateral (select tenant, awaits from _tenant_queue
                    where resource_id = r.id and tenant = given offset 0) in_queue) named
        left join _tenant_lanes_under(r.id, v_generation, named.tenant, named.awaits, '{}', 1) n on true),
    emptied as (
        delete from _tenant_queue in_queue using places
        where places.head_id is null
            and in_queue.ctid = (select ctid from _tenant_queue
                where resource_id = r.id and tenant = places.tenant and awaits = places.awaits))
    insert into _tenant_queue as in_queue
    select r.id, tenant, awaits,
        case when (known).running > 0 then '-infinity' else coalesce((known).virtual_time, 0) end,
            head_at, head_id
    from places where head_id is not null
    on conflict (resource_id, tenant, awaits) do update
        set virtual_time = excluded.virtual_time, head_at = excluded.head_at, head_id = excluded.head_id
        where in_queue.virtual_time <> excluded.virtual_time
            or (in_queue.virtual_time > '-infinity' and in_queue.head_id <> excluded.head_id);
end $$;

-- After a change of settings.
create or replace function _line_up_again(r _resource, l _ledger) returns void
language plpgsql as $$
begin
    delete from _tenant_queue where resource_id = r.id;
    if r.fair_share then
        insert into _tenant (resource_id, tenant, virtual_time, accrued_at)
        select distinct r.id, tenant, l.virtual_time, l.turn_at from _lane
        where resource_id = r.id on conflict do nothing;
        perform _line_up(r, l, array_agg(tenant), array_agg(awaits)) from _lane where resource_id = r.id;
    end if;
end $$;

-- A tenant that had nothing waiting starts level with the active ones: being away earns no credit.
create or replace function _join_line(r _resource, inout l _ledger, p_tenants text[])
language plpgsql as $$
declare
    v_new text[] := array(
        select distinct named from unnest(p_tenants) named
        where not exists (select from _tenant_queue where resource_id = r.id and tenant = named offset 0));
    v_now timestamptz := l.turn_at;
    v_ahead double precision;
begin
    if v_new <> '{}' then
        l.virtual_time := greatest(l.virtual_time, least(
            (select min(_virtual_time(_tenant, v_now)) from _tenant where resource_id = r.id and running > 0),
            (select min((select virtual_time from _tenant where resource_id = r.id and tenant = named))
                from unnest(l.resting) named
             where exists (select from _tenant_queue where resource_id = r.id and tenant = named offset 0)),
            (select min(virtual_time) from _tenant_queue
                where resource_id = r.id and awaits = l.awake and virtual_time > '-infinity')));
        v_ahead := greatest(l.newcomers_start - l.virtual_time, 0);
        insert into _tenant (resource_id, tenant, virtual_time, accrued_at)
        select r.id, unnest(v_new), l.virtual_time + v_ahead, v_now
        on conflict (resource_id, tenant) do update set accrued_at = v_now,
            virtual_time = greatest(_virtual_time(_tenant, v_now), l.virtual_time + v_ahead / greatest(_tenant.share, 1));
    end if;
    perform _line_up(r, l, p_tenants);
end $$;

-- These tenants hold no slot any more. One that leaves moves the start for newcomers on by its service,
-- up to a typical run, or a stream of newcomers would keep that where it is and always go first.
-- The ledger's virtual time stays, since a waiting tenant with a large share would lose its place in the jump.
create or replace function _after_service(r _resource, inout l _ledger, p_tenants text[])
language plpgsql as $$
declare
    v_start double precision := greatest(l.newcomers_start, l.virtual_time);
    v_left double precision := (
        select max((select virtual_time from _tenant where resource_id = r.id and tenant = named))
        from unnest(p_tenants) named
        where not exists (select from _tenant_queue where resource_id = r.id and tenant = named offset 0));
begin
    if v_left > v_start then
        l.newcomers_start := least(v_left, v_start + _typical_run(l));
    end if;
    l.resting := l.resting || p_tenants;
end $$;

-- Not before the turn's grants, since most of those whose last request ended get another at once.
create or replace function _line_up_resting(r _resource, inout l _ledger, p_served text[], p_conditions text[])
language plpgsql as $$
begin
    perform _line_up(r, l, p_served || l.resting, p_conditions);
    l.resting := '{}';
end $$;

-- The first lanes of the first p_count tenants. The tenant in place j has j - 1 before it, and so needs fewer.
-- It reads two more from each line: in a tie, a tenant's place there may be ahead of that of its first request.
create or replace function _fair_lanes(r _resource, l _ledger, p_conditions text[], p_skipped bigint[], p_count integer)
returns _front[] language plpgsql stable as $$
declare
    v_generation bigint := l.generation;
    v_now timestamptz := l.turn_at;
    v_floor double precision := l.virtual_time;
    v_lag double precision := _greatest_lag(r, l);
    v_run double precision := _typical_run(l);
begin
    -- The same for one lane, with no ranking of tenants: a hand-off then takes 0.92 of the server's CPU.
    if p_count = 1 and cardinality(p_conditions) = 1 and p_skipped = '{}' then
        return array(
            select row(n.id, n.awaits, n.depth, n.static, n.head_at, n.head_id, n.weight, n.plain, n.task, n.tenant,
                n.shape, n.met, n.starved, true, 1, served.base, served.running, served.step,
                null, null, null, null, null, null, null)::_front
            from _first_in_line(r.id, p_conditions[1], 3) in_front, lateral (
                select _fair_standing(_tenant, v_now, v_floor, v_lag) as base, running, v_run / coalesce(share, 1) as step
                from _tenant where resource_id = r.id and tenant = in_front.tenant offset 0) served,
                _tenant_lanes_under(r.id, v_generation, in_front.tenant, p_conditions[1], '{}', 1) n
            order by served.base + served.running * served.step, n.head_at, n.head_id limit 1);
    end if;
    return array(
        with in_line as (
            select distinct tenant from unnest(p_conditions) condition,
                _first_in_line(r.id, condition, p_count + cardinality(p_skipped) + 2)),
        tenants as (
            select tenant, conditions, base, running, step,
                row_number() over (order by base + running * step, head_at, head_id) as place
            from in_line, lateral (
                select _fair_standing(_tenant, v_now, v_floor, v_lag) as base, running,
                    v_run / coalesce(share, 1) as step, array(
                    select awaits from _tenant_queue
                    where resource_id = r.id and tenant = in_line.tenant
                        and (awaits = any(p_conditions)) is true) as conditions
                from _tenant where resource_id = r.id and tenant = in_line.tenant offset 0) served,
                lateral (select head_at, head_id
                    from _tenant_lanes(r.id, v_generation, tenant, conditions, p_skipped, 1)) head
            order by place limit p_count)
        select row(n.id, n.awaits, n.depth, n.static, n.head_at, n.head_id, n.weight, n.plain, n.task, n.tenant,
            n.shape, n.met, n.starved, n.number > p_count / in_order.place or in_order.place = p_count,
            in_order.place, in_order.base, in_order.running, in_order.step,
            null, null, null, null, null, null, null)::_front
        from tenants in_order, lateral (
            select *, row_number() over () as number
            from _tenant_lanes(r.id, v_generation, in_order.tenant, in_order.conditions, p_skipped,
                p_count / in_order.place + 1)) n);
end $$;

create or replace function _fair_requests(
    r _resource, p_lanes _front[], p_count integer, out rows tid[], out places integer[]
) language plpgsql stable as $$
declare
    v_mixed boolean := _priorities_differ(p_lanes);
begin
    select array_agg(ctid), array_agg(place) into rows, places from (
        select w.ctid, n.ordinality::integer as place
        from unnest(p_lanes) with ordinality n, lateral (
            select ctid, queued_at, id from _waiting
            where lane = n.id and parked is null and (queued_at, id) >= (n.head_at, n.head_id)
            order by queued_at, id limit n.quota) w
        order by n.base + n.step * (n.slots - n.weight + sum(n.weight) over (
                partition by n.party order by case when v_mixed then _rank(n.static, w.queued_at, r.aging) end,
                    w.queued_at, w.id
                rows unbounded preceding)),
            w.queued_at, w.id
        limit p_count) merged;
end $$;
