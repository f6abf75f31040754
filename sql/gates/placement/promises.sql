-- Promises: the very slots that are held back for a request that cannot start, and when it will have them.
--
-- The first such request gets a *firm* promise. That outlasts the turn and binds whoever comes later, so its time
-- never moves back; each turn plans it again, in case it can start sooner elsewhere. Those behind it get promises
-- for one turn, on other slots. With backfill, a promise does not bind work that ends before its time.

-- The promises that bind a request from another resource's queue. Between queues the older request goes first.
create or replace function _promises_before(r _resource, w _waiting) returns _promise[]
language plpgsql stable as $$
begin
    return array(
        select _promise from _promise, lateral (select queued_at from _waiting where id = _promise.id offset 0) promised
        where resource_id = r.id and (stops or (promised.queued_at, id) < (w.queued_at, w.id)));
end $$;

create or replace function _promised_to_others(r _resource, l _ledger, w _waiting, p_host text) returns _refusal
language plpgsql stable as $$
declare
    v_wish _wish := _wish_of(r, l, w, _limits_of(r, l, w, p_host, false), '{}');
    v_host _host := _place_named(r, l, p_host);
    v record;
begin
    v_wish.promises := _promises_before(r, w);
    v := _shortfalls(r, v_wish, 1);
    return case when v.of_tenant > 0 or v.of_total > 0
        or _largest_fit(_open_slots(v_host, v_wish.promises) - v_host.held, r.slots_per_device) < v_wish.weight
        then row('slots', 'resource', format('the slots of %s that it needs are in use or held back', _quoted(r.name)),
            null)::_refusal end;
end $$;

-- When so many more slots of the resource, or of one tenant, will have come free. 'infinity': it is not known.
create or replace function _freed_by(r _resource, p_tenant text, p_count bigint) returns timestamptz
language plpgsql stable set enable_sort = off set jit = off as $$
begin
    if p_count <= 0 then
        return '-infinity';
    end if;
    return coalesce((
        select ends_by from (
            select ends_by, sum(weight) over (order by ends_by) as freed from _running
            where resource_id = r.id and ends_by is not null and (tenant = p_tenant) is not false) endings
        where freed >= p_count limit 1), 'infinity');
end $$;

-- The slots that are held above a host's capacity, since that was lowered. They count against it until they are free.
create or replace function _surplus(r _resource, p_host _host) returns int4multirange
language sql immutable as $$ select p_host.held - _slots_below(coalesce(p_host.capacity, r.per_host)) $$;

-- The slots with which a request would start soonest on a host, and when. Null slots: they are promised to others.
create or replace function _plan_on(
    r _resource, l _ledger, p_wish _wish, p_host _host, out slots int4multirange, out starts_by timestamptz, out missing integer
) language plpgsql stable as $$
declare
    v_open int4multirange := _open_slots(p_host, p_wish.promises);
    v_free int4multirange := v_open - p_host.held;
    v_later int4multirange := v_free;
    v_fits boolean := _largest_fit(v_free, r.slots_per_device) >= p_wish.weight;
    v_has_place boolean := not p_wish.shape ? 'task' or (_offer_on(r, l, null, p_wish, p_host.host)).owner is not null;
    v_surplus int4multirange := _surplus(r, p_host);
    v record;
begin
    starts_by := '-infinity';
    if not (v_fits and v_has_place and v_surplus = '{}') then
        starts_by := 'infinity';
        for v in
            select _running.slots, ends_by, owner from _running
            where resource_id = r.id and host = p_host.host and ends_by is not null order by ends_by
        loop
            v_later := v_later + v.slots * v_open;
            v_surplus := v_surplus - v.slots;
            if not v_has_place then
                v_has_place := exists (select from _worker k where owner = v.owner and _is_able(k, r.id, p_wish.shape, l.turn_at));
            end if;
            v_fits := _largest_fit(v_later, r.slots_per_device) >= p_wish.weight;
            if v_fits and v_has_place and v_surplus = '{}' then
                starts_by := v.ends_by;
                exit;
            end if;
        end loop;
    end if;
    if starts_by = 'infinity' then  -- any of them may come free first
        v_later := v_open;
        v_fits := _largest_fit(v_open, r.slots_per_device) >= p_wish.weight;
    end if;
    if v_fits then
        slots := _pick_slots(v_later, p_wish.weight, r.slots_per_device, v_free);
        missing := _count_slots(slots - v_free);
    end if;
end $$;

-- The hosts that a plan looks at: the emptiest, and those whose leases end first. One that has a promise looks
-- at its own and at those with a free slot, since another's time comes nearer only as a lease ends there.
create or replace function _hosts_to_plan(r _resource, l _ledger, p_wish _wish) returns setof _host
language plpgsql stable set enable_sort = off set jit = off as $$
declare
    v_names text[] := array(select host from _promise where resource_id = r.id and id = p_wish.id);
    v_count integer := p_wish.members + least(cardinality(p_wish.promises), 32) + 3;
    v_kept integer := 0;
    v_host _host;
begin
    if r.per_host is null or not p_wish.shape ? 'task' then
        return query select * from _place_named(r, l, p_wish.shape ->> 'host') only_one
        where host is not null and p_wish.members = 1 and _has_tags(tags, p_wish.tags) and _has_taker(r, l, p_wish.shape, host);
        return;
    end if;
    for v_host in
        select known.* from unnest(v_names) name,
            lateral (select * from _host where resource_id = r.id and host = name offset 0) known
        where size >= p_wish.weight and _has_tags(tags, p_wish.tags) and _has_taker(r, l, p_wish.shape, host)
    loop
        v_kept := v_kept + 1;
        return next v_host;
    end loop;
    for v_host in
        select * from _host
        where resource_id = r.id and room >= case when v_kept = p_wish.members then 1 else -2147483647 end
            and size >= p_wish.weight and _has_tags(tags, p_wish.tags) and host <> all(v_names)
            and _has_taker(r, l, p_wish.shape, host)
        order by busy = 0 desc, room desc, host desc limit v_count
    loop
        v_names := array_append(v_names, v_host.host);
        return next v_host;
    end loop;
    if r.backfill and v_kept < p_wish.members and cardinality(v_names) >= v_count then
        return query
        select distinct known.* from (
            select host from _running where resource_id = r.id and ends_by is not null order by ends_by limit v_count) ending,
            lateral (select * from _host where resource_id = r.id and host = ending.host offset 0) known
        where known.host <> all(v_names) and size >= p_wish.weight and _has_tags(tags, p_wish.tags)
            and _has_taker(r, l, p_wish.shape, known.host);
    end if;
end $$;

-- Whether any slot is free that is promised to nobody, and so could be held back.
create or replace function _has_unpromised(r _resource, l _ledger, p_wish _wish) returns boolean
language plpgsql stable set enable_sort = off set jit = off as $$
begin
    if r.per_host is null then
        return _open_slots(_only_host(r, l), p_wish.promises) - l.held <> '{}';
    end if;
    return p_wish.promises = '{}' or not p_wish.shape ? 'task' or (
        select true from _host where resource_id = r.id and room > 0 and _open_slots(_host, p_wish.promises) - held <> '{}'
        order by busy = 0, room limit 1) is not null;
end $$;

create or replace function _promise_of(
    r _resource, p_wish _wish, p_host text, p_slots int4multirange, p_weight integer, p_starts_by timestamptz
) returns _promise language sql immutable as $$
    select row(r.id, p_wish.id, p_host, p_slots, p_weight, p_wish.tenant, p_wish.static, p_wish.rank,
        case when r.backfill and isfinite(p_starts_by) then p_starts_by end, false, false, null)::_promise
$$;

-- The promise that a request could be given, a row for each member, or null. While its own tenant's limit stops it,
-- it holds back only that tenant's slots, unless it can still keep a start that it was promised.
-- `has_slots`: they are free now, and it waits for workers.
create or replace function _plan_start(r _resource, l _ledger, p_wish _wish, out promises _promise[], out has_slots boolean)
language plpgsql stable as $$
declare
    v_short record := _shortfalls(r, p_wish, p_wish.members);
    v_by timestamptz := greatest(_freed_by(r, p_wish.tenant, v_short.of_tenant), _freed_by(r, null, v_short.of_total));
    v_own text[] := array(select host from _promise where resource_id = r.id and id = p_wish.id);
begin
    with best as (
        select host, (plan).* from (
            select known.host, known.room, _plan_on(r, l, p_wish, known) as plan from _hosts_to_plan(r, l, p_wish) known
            offset 0) planned
        where (plan).slots is not null
        order by (plan).starts_by, (plan).missing, host <> all(v_own), room, host limit p_wish.members)
    select array_agg(_promise_of(r, p_wish, host, slots, p_wish.weight,
            greatest(v_by, (select max(starts_by) from best), l.turn_at))),
        sum(missing) = 0 and v_short.of_tenant <= 0 and v_short.of_total <= 0
    into promises, has_slots from best
    having count(*) = p_wish.members and (p_wish.members * p_wish.weight > r.capacity) is not true;
    if promises is not null and p_wish.tenant_room < p_wish.members * p_wish.weight and not exists (
        select from _promise where resource_id = r.id and id = p_wish.id and starts_by >= (promises[1]).starts_by)
    then
        promises := array[_promise_of(r, p_wish, '', '{}', p_wish.members * p_wish.weight, (promises[1]).starts_by)];
    end if;
end $$;

-- Stores a request's promise. A firm one takes the place of any other.
create or replace function _make_promise(r _resource, p_promises _promise[], p_firm boolean, p_stops boolean) returns void
language plpgsql as $$
begin
    delete from _promise where resource_id = r.id and (id = (p_promises[1]).id or (p_firm and firm));
    insert into _promise
    select resource_id, id, host, slots, weight, tenant, static, rank, starts_by, p_firm, p_stops, null from unnest(p_promises);
end $$;

-- The promise for which a worker keeps a place from its other resources. That is once only its own jobs are in the way,
-- since others may be waiting for this very worker.
create or replace function _promise_for_worker(k _worker, p_resource_ids bigint[]) returns _promise
language plpgsql as $$
declare
    v_promise _promise;
begin
    for v_promise in
        select * from _promise where resource_id = any(p_resource_ids) and host in (k.host, '') and (firm or stops)
    loop
        if exists (select from _waiting w where id = v_promise.id and _serves(k.task_names, k.options, _shape(task, options)))
            and not exists (
                select from _running where resource_id = v_promise.resource_id and host = v_promise.host
                    and slots && v_promise.slots and owner is distinct from k.owner)
            and not exists (
                select from _worker where kept_for = v_promise.id and owner <> k.owner and v_promise.host in (host, '')
                    and expires_at > _now() and granted < allowance and not _is_gone(owner, attached))
            and (select state <> 'paused' from _resource where id = v_promise.resource_id)
        then
            return v_promise;
        end if;
    end loop;
    return null;
end $$;

-- Holds back what a promised request needs of rates and budgets, for the rest of the turn.
create or replace function _hold_costs(inout promotion _promotion, p_limits _limit[], p_options jsonb)
language plpgsql as $$
begin
    promotion.held := _add_amounts(promotion.held, coalesce((
        select jsonb_object_agg(_held_name(x), _need(x.unit, p_options, 1))
        from unnest(p_limits) x where x.unit is not null and x.room is not null), '{}'));
end $$;

-- The rate or budget that has too little room for a request, if any.
create or replace function _short_cost(p_promotion _promotion, p_limits _limit[], p_options jsonb) returns _limit
language plpgsql immutable as $$
declare
    x _limit;
begin
    foreach x in array p_limits loop
        if x.unit is not null and x.room is not null and (x.condition = any(p_promotion.closed)
            or x.room - coalesce((p_promotion.held -> _held_name(x))::numeric, 0) < least(_need(x.unit, p_options, 1), x.size))
        then
            return x;
        end if;
    end loop;
    return null;
end $$;

-- The first request of a lane that can start on promised slots and end before they are needed, locked.
-- It looks at the first 50, and at the 50 with the shortest limits. `has_gap`: a short enough one would have fitted.
create or replace function _backfill(
    r _resource, l _ledger, p_promotion _promotion, p_caller _caller, n _front, p_wish _wish, p_limits _limit[],
    out w _waiting, out spots _spot[], out has_gap boolean
) language plpgsql as $$
declare
    v_promises _promise[] := p_wish.promises;
    v_declared jsonb;
    v_gap double precision;
    v_until timestamptz;
    v record;
begin
    has_gap := false;
    for v_until in select distinct starts_by from unnest(v_promises) where starts_by > l.turn_at order by 1 desc loop
        p_wish.promises := array(select promised from unnest(v_promises) promised where (starts_by >= v_until) is not true);
        spots := _find_spots(r, l, p_caller, p_wish, p_promotion.closed);
        continue when spots is null;
        has_gap := true;
        v_gap := _seconds(v_until - l.turn_at);
        v_declared := _declared((spots[1]).offer.tasks, n.task);
        for v in
            select id, options from (
                (select id, queued_at, options from _waiting
                 where lane = n.id and parked is null and (queued_at, id) >= (n.head_at, n.head_id)
                 order by queued_at, id limit 50)
                union all
                (select id, queued_at, options from _waiting
                 where lane = n.id and parked is null and options ? 'planned_limit'
                    and (options -> 'planned_limit')::double precision <= v_gap
                 order by (options -> 'planned_limit')::double precision, queued_at, id limit 50)) candidates
            where _longest_hold(r, options, v_declared) <= v_gap and (queued_at, id) >= (n.head_at, n.head_id)
            order by queued_at, id
        loop
            continue when (_short_cost(p_promotion, p_limits, v.options)).gate is not null
                or exists (select from unnest(v_promises) where id = v.id);
            select * into w from _waiting where id = v.id and not _has_lapsed(l, due_at) for update skip locked;
            if found then
                return;
            end if;
        end loop;
    end loop;
    spots := null;
end $$;
