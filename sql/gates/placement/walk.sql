-- Promotion on a placed resource. Requests that have preempted go first, then the one with the firm promise,
-- then each lane's next in the queue's order. Each starts, or preempts, or is given a promise, or waits.
--
-- A lane that finds no place is filed with those that would find none for the same reason, and that condition
-- stays open: a turn asks the first of them, and the rest cost nothing.

create or replace function _front_of(l _ledger, p_lane bigint) returns _front
language plpgsql stable as $$
declare
    n _front;
begin
    select id, awaits, depth, static, head_at, head_id, weight, plain, task, tenant, shape, '{}', false
    into n.id, n.awaits, n.depth, n.static, n.head_at, n.head_id, n.weight, n.plain, n.task, n.tenant, n.shape, n.met, n.starved
    from _lane where id = p_lane and generation = l.generation;
    return n;
end $$;

-- A ticket or a deadline that is over, and has yet to be ended.
create or replace function _has_lapsed(l _ledger, p_due_at timestamptz) returns boolean
language sql immutable as $$ select (p_due_at <= l.turn_at and l.due_at <= l.turn_at) is true $$;

-- Files a lane where its stop says, and passes it over for the rest of the turn.
create or replace function _set_aside(
    r _resource, inout l _ledger, inout promotion _promotion, n _front, w _waiting, p_stop _stop
) language plpgsql as $$
begin
    p_stop.lane := n.id;
    p_stop.tenant := n.tenant;
    p_stop.id := w.id;
    if p_stop.condition is null or (p_stop.sleeps is not true and p_stop.condition <> all(promotion.closed)) then
        promotion.skipped := array_append(promotion.skipped, n.id);
    end if;
    if (p_stop.condition = n.awaits and p_stop.condition like 'place/%') is not true then
        l := _carry_out(r, l, null, array[n], '{}', null, null, null, '{0}', array[p_stop]);
    end if;
end $$;

-- A lane's next request cannot start, and may stop nobody. `lacks_place`: it is slots that it waits for.
create or replace function _make_wait(
    r _resource, inout l _ledger, inout promotion _promotion, n _front, w _waiting, p_wish _wish, p_limits _limit[], x _limit,
    p_offers _offer[], p_first boolean, p_any_free boolean, p_has_gap boolean, out lacks_place boolean
) language plpgsql as $$
declare
    v_total integer := p_wish.members * p_wish.weight;
    v_tenant _limit := (select tenant_limit from unnest(p_limits) tenant_limit where gate = 'tenants');
    v_promises _promise[];
    v_no_taker boolean := false;
    v_stop _stop;
    v record;
begin
    lacks_place := false;
    if v_total > least(v_tenant.size, r.capacity) then
        v_stop.condition := 'size/' || case when v_total > r.capacity then 'slots/' else v_tenant.condition end || v_total;
        v_stop.sleeps := true;
    elsif v_tenant.room < 1 and not _may_preempt(r, n.static) then
        v_stop.condition := v_tenant.condition;
        v_stop.sleeps := true;
    elsif x.gate is not null then
        v_no_taker := not exists (select from _hosts_to_plan(r, l, p_wish));
        if not v_no_taker then
            n.met := '{}';
            n.starved := false;
            v := _refuse_lane(r, l, promotion, n, '{}', '{}', x, x.condition <> all(promotion.closed), w.id, w.options, null);
            l := v.l;
            promotion := v.promotion;
            v_stop := v.stop;
        end if;
    elsif p_any_free and (v_total > 1 or not p_has_gap)
        and ((v_total > 1 and (p_first or p_wish.tenant_room < v_total)) or _has_unpromised(r, l, p_wish))
    then
        v := _plan_start(r, l, p_wish);
        v_no_taker := case when v.promises is null then (select count(*) < p_wish.members from _hosts_to_plan(r, l, p_wish))
            else v.has_slots and p_wish.members = 1 end and w.task is not null;
        v_promises := case when v_total > 1 and not v_no_taker then v.promises end;
    end if;

    if v_no_taker and w.task is not null then
        v_stop.terms := _terms_of(n.shape, p_offers);
        v_stop.condition := _worker_condition(v_stop.terms);
        v_stop.sleeps := true;
    elsif v_stop is null and p_wish.tenant_room >= v_total is not false then
        lacks_place := true;
        v_stop.condition := _condition('place', to_hex(_lane_id(0, jsonb_build_array(
            _terms_of(n.shape, p_offers), n.static, n.shape -> 'host', n.shape -> 'preemptible', n.shape -> 'also',
            case when 'tenants' = any(r.gates) and (p_wish.promises <> '{}' or _may_preempt(r, n.static)) then n.tenant end))));
        if not p_has_gap or cardinality(promotion.skipped) >= 100 then
            promotion.closed := array_append(promotion.closed, v_stop.condition);
        end if;
    end if;
    if v_promises is not null then
        perform _make_promise(r, v_promises, p_first and lacks_place, false);
        promotion := _hold_costs(promotion, p_limits, w.options);
    end if;
    v := _set_aside(r, l, promotion, n, w, v_stop);
    l := v.l;
    promotion := v.promotion;
end $$;

-- Deals with a lane's next request. p_first: no lane before it lacks a place.
create or replace function _consider(
    r _resource, inout l _ledger, inout promotion _promotion, p_caller _caller, n _front, p_offers _offer[], p_first boolean,
    p_any_free boolean, out lacks_place boolean
) language plpgsql as $$
declare
    v_opened integer := cardinality(l.opened);
    v_has_gap boolean := false;
    v_limits _limit[];
    v_spots _spot[];
    v_stop _stop;
    v_wish _wish;
    v record;
    w _waiting;
    x _limit;
begin
    lacks_place := false;
    select * into w from _waiting
    where lane = n.id and parked is null and (queued_at, id) >= (n.head_at, n.head_id) and not _has_lapsed(l, due_at)
        and not exists (select from _promise where resource_id = r.id and id = _waiting.id offset 0)
    order by queued_at, id limit 1 for update skip locked;
    if not found then
        promotion.skipped := array_append(promotion.skipped, n.id);
        return;
    elsif w.task is null and _owner_is_gone(n.shape, p_caller) then
        v_stop.condition := _condition('owner', n.shape ->> 'owner');
        v_stop.sleeps := true;
        v := _set_aside(r, l, promotion, n, w, v_stop);
    else
        v_limits := _limits_of(r, l, w, null, true);
        if l.sleeping > l.unserved then
            l := _wake_those_ahead(l, v_limits, promotion.closed);
            if cardinality(l.opened) > v_opened then
                return;
            end if;
        end if;
        v_wish := _wish_of(r, l, w, v_limits, promotion.held);
        v_wish.total_room := v_wish.total_room - promotion.held_slots;
        x := _short_cost(promotion, v_limits, w.options);
        if x.gate is null and p_any_free then
            v_spots := _find_spots(r, l, p_caller, v_wish, promotion.closed);
            if v_spots is null and r.backfill and v_wish.promises <> '{}' then
                v := _backfill(r, l, promotion, p_caller, n, v_wish, v_limits);
                v_spots := v.spots;
                v_has_gap := v.has_gap;
                w := case when v_spots is null then w else v.w end;
            end if;
        end if;
        if v_spots is not null then
            v := _start_at(r, l, promotion, p_caller, n, w, v_spots, v_limits);
            if v.scope = 'request' then
                v.l := _fold(r, v.l);
            elsif v.scope is not null then
                v := _set_aside(r, v.l, v.promotion, n, w, v.stop);
            end if;
        elsif x.gate is null and _may_preempt(r, n.static) and _preempt(r, l, w, v_wish) then
            promotion := _hold_costs(promotion, v_limits, w.options);
            return;
        else
            v := _make_wait(r, l, promotion, n, w, v_wish, v_limits, x, p_offers, p_first, p_any_free, v_has_gap);
            lacks_place := v.lacks_place;
        end if;
    end if;
    l := v.l;
    promotion := v.promotion;
end $$;

-- Preemptible work lets any lane go first that would stop it as soon as it had started. Work that it could
-- not stop keeps its place before that lane.
create or replace function _lane_to_consider(r _resource, l _ledger, p_promotion _promotion) returns _front
language plpgsql stable as $$
declare
    v_conditions text[] := _open_conditions(l, p_promotion.closed);
    n _front := (_next_lanes(r, l, v_conditions, p_promotion.skipped, 1))[1];
    v_higher _lane;
    v_between bigint;
begin
    if n.shape ? 'preemptible' then
        select * into v_higher from _lane
        where resource_id = r.id and generation = l.generation and awaits = any(v_conditions) and rank is not null
            and static > n.static and id <> all(p_promotion.skipped)
            and (not r.fair_share or tenant = n.tenant or not shape ? 'preemptible')
        order by static desc, rank, head_at, head_id limit 1;
    end if;
    if v_higher.id is null then
        return n;
    end if;
    select id into v_between from _lane
    where resource_id = r.id and generation = l.generation and awaits = any(v_conditions)
        and (rank, head_at, head_id) < (v_higher.rank, v_higher.head_at, v_higher.head_id) and id <> all(p_promotion.skipped)
        and (not shape ? 'preemptible' or static >= v_higher.static)
        and (not r.fair_share or tenant in (n.tenant, v_higher.tenant))
    order by rank, head_at, head_id limit 1;
    return _front_of(l, coalesce(v_between, v_higher.id));
end $$;

create or replace function _place(r _resource, inout l _ledger, p_caller _caller, p_skipped bigint[])
language plpgsql as $$
declare
    v_promotion _promotion := row(1, p_skipped, '{}', '{}', 0, false, true);
    v_until timestamptz := clock_timestamp() + interval '1.5 seconds';
    v_first_token bigint := l.last_token;
    v_tokens bigint := -1;
    v_first boolean := true;
    v_any_free boolean;
    v_asked integer := 0;
    v_sift_at integer := 0;
    v_offers _offer[];
    v_firm _promise;
    v_kept _promise;
    v_is_stale boolean := false;
    v_promise _promise;
    v record;
    n _front;
begin
    delete from _promise where resource_id = r.id and (not (firm or stops) or not exists (
        select from _waiting where id = _promise.id and parked is null offset 0));
    if l.depth <= 0 or r.state = 'paused' then
        return;
    elsif 'placement' <> all(r.gates) then
        r.gates := array_append(r.gates, 'placement');
    end if;
    if p_caller.worker like 'http:%' then  -- a runner's offer comes with no note
        perform _add_host(r, host) from _worker where owner = p_caller.worker;
    end if;
    for v_promise in
        select * from (select distinct on (id) * from _promise where resource_id = r.id order by id) promised order by rank, id
    loop
        v_firm := case when v_promise.firm then v_promise else v_firm end;
        continue when v_promise.firm or not v_promotion.more;
        v := _keep_promise(r, l, v_promotion, p_caller, v_promise.id);
        l := v.l;
        v_promotion := v.promotion;
    end loop;

    while v_promotion.more and l.depth > 0 loop
        if clock_timestamp() > v_until then  -- others give up on the lock after five seconds
            -- If nothing has started, the next turn would only do the same.
            l.alarm_at := least(l.alarm_at,
                l.turn_at + case when l.last_token = v_first_token then interval '5 seconds' else '0' end);
            exit;
        elsif l.last_token <> v_tokens then
            v_offers := case when l.depth > l.tickets then (_offers(r, l, p_caller, '{}', 1)).offers else '{}' end;
            v_any_free := _has_room(r, l.busy) and (v_offers <> '{}' or l.tickets > 0);
            if l.unserved > 0 and v_tokens < 0 then
                l := _wake_for_offers(l, v_offers);
            end if;
            v_tokens := l.last_token;
        end if;
        if v_asked >= v_sift_at and not v_first and cardinality(l.opened) - cardinality(v_promotion.closed) > 12 then
            v_promotion.closed := v_promotion.closed || _hopeless_conditions(r, l, v_promotion, v_offers);
            v_sift_at := 2 * v_asked + 4;  -- starts and promises take what was free
        end if;
        n := case when v_any_free or (v_asked < 100 and _lowest_preemptible(r) is not null)
            then _lane_to_consider(r, l, v_promotion) end;
        if v_firm.id is not null and not coalesce(
            _outranks(r, n.tenant, n.static, _rank(n.static, n.head_at, r.aging), v_firm), false)
        then
            v := _keep_promise(r, l, v_promotion, p_caller, v_firm.id);
            v_first := v_first and not v.waits;
            v_kept := case when v.waits then v_firm end;
            v_firm := null;
        else
            exit when n.id is null;
            v := _consider(r, l, v_promotion, p_caller, n, v_offers, v_first, v_any_free);
            v_first := v_first and not v.lacks_place;
            v_asked := v_asked + (n.awaits like 'place/%')::integer;
            v_is_stale := v_is_stale or ((v.l).last_token <> l.last_token
                and _outranks(r, n.tenant, n.static, _rank(n.static, n.head_at, r.aging), v_kept)) is true;
        end if;
        l := v.l;
        v_promotion := v.promotion;
    end loop;
    if v_firm.id is not null then  -- the walk has ended before it, and may have given its slots away
        l := (_keep_promise(r, l, v_promotion, p_caller, v_firm.id)).l;
    elsif v_is_stale then  -- it has given them away since
        l.alarm_at := l.turn_at;
    end if;
    -- Nothing has changed for the lanes that were not asked, so they stay where they are filed.
    l.closed := array(select unnest(v_promotion.closed) union select name from unnest(l.opened) name where name like 'place/%');
end $$;
