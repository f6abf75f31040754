-- Promotion: the choice of who is granted a lease. The caller holds the ledger.
--
-- It goes in rounds. A round reads the first lanes, asks the gates how much room each has, and walks
-- those lanes' requests in order, counting in memory (kernel/choose.sql). Then it charges, grants and
-- files the refused lanes, in a few statements for all. Most turns take one round, which reads
-- about twice what the last turn used; each further round reads eight times as much.

-- The first lanes by rank, of those that are filed under the conditions.
create or replace function _lanes_by_rank(l _ledger, p_conditions text[], p_skipped bigint[], p_count integer)
returns _front[] language plpgsql stable as $$
begin
    return array(
        select row(id, awaits, depth, static, head_at, head_id, weight, plain, task, tenant, shape, met, starved,
            row_number() over () = p_count, null, null, null, null, null, null, null, null, null, null, null)::_front
        from (
            select n.* from unnest(p_conditions) condition, lateral (
                select * from _lane
                where resource_id = l.resource_id and generation = l.generation and awaits = condition
                    and rank is not null and id <> all(p_skipped)
                order by rank, head_at, head_id limit p_count) n
            order by rank, head_at, head_id limit p_count) first_lanes);
end $$;

-- If not, the order is by time alone, which takes a third as long to sort by.
create or replace function _priorities_differ(p_lanes _front[]) returns boolean
language plpgsql immutable as $$
begin
    return (select min(static) <> max(static) from unnest(p_lanes));
end $$;

-- The lanes' first requests, merged by rank: each one's row, and its lane's place in the list.
create or replace function _requests_by_rank(
    r _resource, p_lanes _front[], p_count integer, out rows tid[], out places integer[]
) language plpgsql stable as $$
declare
    v_mixed boolean;
    n _front := p_lanes[1];
begin
    if cardinality(p_lanes) = 1 then
        rows := array(
            select ctid from _waiting
            where lane = n.id and parked is null and (queued_at, id) >= (n.head_at, n.head_id)
            order by queued_at, id limit n.quota);
        places := array_fill(1, array[cardinality(rows)]);
        return;
    end if;
    v_mixed := _priorities_differ(p_lanes);
    select array_agg(ctid), array_agg(place) into rows, places from (
        select w.ctid, ranked.ordinality::integer as place
        from unnest(p_lanes) with ordinality ranked, lateral (
            select ctid, queued_at, id from _waiting
            where lane = ranked.id and parked is null and (queued_at, id) >= (ranked.head_at, ranked.head_id)
            order by queued_at, id limit ranked.quota) w
        order by case when v_mixed then _rank(ranked.static, w.queued_at, r.aging) end, w.queued_at, w.id
        limit p_count) merged;
end $$;

-- Grants a round's choices, and files the lanes that it refused. p_used and p_taken count the choices of each offer and lane.
create or replace function _carry_out(
    r _resource, inout l _ledger, p_caller _caller, p_lanes _front[], p_choices _choice[], p_switches jsonb,
    p_offers _offer[], p_used integer[], p_taken integer[], p_stops _stop[]
) language plpgsql as $$
declare
    v_tenants text[];
    v_conditions text[];
begin
    if p_choices <> '{}' then
        l := _grant(r, l, p_caller, p_choices, p_switches);
        perform _use_offers(r, p_caller, p_offers, p_used, p_choices[cardinality(p_choices)]),
            _move_heads(r, l, p_lanes, p_taken);
    end if;
    if p_stops <> '{}' then
        l := _file_lanes(r, l, p_stops);
    end if;
    if _is_reordered(r) then
        select array_agg(tenant), array_agg(condition) into v_tenants, v_conditions from (
            select tenant, condition from unnest(p_stops)
            union all
            select tenant, null from unnest(p_lanes) with ordinality where p_taken[ordinality] > 0) changed;
        l := _on_served(r, l, v_tenants, v_conditions);
    end if;
end $$;

-- Grants until nothing more can run, or until it has granted or put to sleep 20,000, or fewer on a slow server.
create or replace function _promote(r _resource, inout l _ledger, p_caller _caller, p_skipped bigint[])
language plpgsql as $$
declare
    v_promotion _promotion := row(
        least(2 * l.last_grants + 8, r.capacity - l.busy, 2000), p_skipped, '{}', '{}', 0, false, true);
    v_until timestamptz := clock_timestamp() + interval '1.5 seconds';  -- others give up on the lock after five
    v_granted integer := 0;
    v_served integer := 0;
    v_slept integer := 0;
    v_failed bigint := l.failed;
    v_first boolean := true;
    v_stuck boolean := false;  -- the last round changed nothing, so this one reads all offers
    v_want integer;
    v_open text[];
    v_offers _offer[];
    v_lanes _front[];
    v_gates record;
    v record;
begin
    while v_promotion.more and l.depth > 0 and _has_room(r, l.busy + v_promotion.held_slots) loop
        if v_granted + v_slept >= 20000 or (v_granted + v_slept >= 2000 and clock_timestamp() > v_until) then
            l.alarm_at := l.turn_at;
            exit;
        end if;
        v_want := 0;
        v_offers := '{}';
        if l.depth > l.tickets then
            select * into v_offers, v_want, v_promotion.more_offers from _offers(r, l, p_caller, v_promotion.held,
                case when not v_stuck then least(v_promotion.size, 200,
                    case when v_first then l.depth + 1 end)::integer end);
            exit when v_want = 0 and l.tickets = 0 and not v_promotion.more_offers;
            if l.unserved > 0 and v_first then
                l := _wake_for_offers(l, v_offers);
            end if;
        end if;
        v_want := least(greatest(v_want + l.tickets, 1), r.capacity - l.busy - v_promotion.held_slots, v_promotion.size);
        v_lanes := _next_lanes(r, l, _open_conditions(l, v_promotion.closed), v_promotion.skipped,
            case when v_first then least(v_want, 2 * l.last_lanes + 1) else v_promotion.size end);
        exit when v_lanes = '{}';
        v_first := false;
        if v_promotion.more_offers and exists (select from unnest(v_lanes) n where _needs_best_offer(n.shape)) then
            select offers, more into v_offers, v_promotion.more_offers from _offers(r, l, p_caller, v_promotion.held, null);
        end if;
        v_gates := _limits_for(r, l, v_promotion, v_lanes, v_offers);
        if l.sleeping > l.unserved and r.gates <> '{}' then
            v_open := l.opened;
            l := _wake_those_ahead(l, v_gates.limits, v_promotion.closed);
            continue when cardinality(l.opened) > cardinality(v_open);
        end if;

        v_open := l.opened;  -- it can be long, and each refusal copies the ledger
        l.opened := '{}';
        v := _choose(r, l, v_promotion, p_caller, v_lanes, v_gates.limits, v_offers, v_want);
        v_stuck := v.choices = '{}' and v.stops = '{}' and (v.promotion).held = v_promotion.held;
        l := v.l;
        l.opened := v_open || l.opened;
        v_promotion := v.promotion;
        v_granted := v_granted + cardinality(v.choices);
        v_served := v_served + cardinality(array_remove(v.taken, 0));
        if v.stops <> '{}' then
            v_slept := v_slept + (select count(condition) from unnest(v.stops));
        end if;
        l := _carry_out(r, l, p_caller, v_lanes, v.choices, v_gates.switches, v.offers, v.used, v.taken, v.stops);
        if l.failed > v_failed then  -- a gate has ended a request
            v_failed := l.failed;
            l := _fold(r, l);
            exit when l.placed;
        end if;
        v_promotion.size := least(8 * v_promotion.size, 2000);
    end loop;

    l.closed := v_promotion.closed;
    l.holding := l.holding or v_promotion.held_slots > 0;
    l.last_grants := greatest(v_granted, l.last_grants / 2);
    l.last_lanes := greatest(v_served, l.last_lanes / 2, 1);
    if v_slept > 200 then
        l := _rename_awake(r, l);
    end if;
end $$;
