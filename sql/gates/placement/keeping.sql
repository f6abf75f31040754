-- What each turn does with the promises that outlast turns: the firm one, and those of requests that have preempted.

-- The spots that were preempted for a request, if all are free and have a taker.
create or replace function _own_spots(r _resource, l _ledger, p_caller _caller, p_wish _wish) returns _spot[]
language plpgsql stable as $$
declare
    v record := _shortfalls(r, p_wish, p_wish.members);
    v_spots _spot[] := '{}';
    v_host _host;
    v_promise _promise;
begin
    p_wish.promises := '{}';
    for v_promise in select * from _promise where resource_id = r.id and id = p_wish.id order by host loop
        v_host := _place_named(r, l, v_promise.host);
        v_host.usable := v_host.usable * v_promise.slots;
        v_spots := v_spots || _spot_on(r, l, p_caller, p_wish, v_host);
    end loop;
    return case when cardinality(v_spots) = p_wish.members and v.of_tenant <= 0 and v.of_total <= 0 then v_spots end;
end $$;

-- Whether a request that cannot start keeps what was preempted for it. Once its victims have gone, it does for a minute.
create or replace function _keep_preempted_slots(
    r _resource, l _ledger, w _waiting, p_wish _wish, p_own _promise, out keeps boolean, out until timestamptz
) language plpgsql as $$
begin
    until := case when _awaited_victims(r.id, w.id) = '{}' then coalesce(p_own.lapses_at, l.turn_at + interval '1 minute') end;
    keeps := (until <= l.turn_at) is not true and (w.options ? 'labels'  -- a runner makes no standing offer
        or not exists (
            select from _promise where resource_id = r.id and id = w.id and not _has_taker(r, l, p_wish.shape, host)));
    update _promise set lapses_at = until where resource_id = r.id and id = w.id and lapses_at is distinct from until;
end $$;

-- Plans the firm promise again. It is given up if the request has its slots, and lacks only a worker that may never come.
-- p_at_gate: another gate is what holds it.
create or replace function _plan_again(
    r _resource, l _ledger, p_wish _wish, p_own _promise, p_at_gate boolean, out keeps boolean, out until timestamptz
) language plpgsql as $$
declare
    v record := _plan_start(r, l, p_wish);
    v_new _promise := v.promises[1];
begin
    -- A worker whose lease has expired offers that place only at its next call, which may take a minute.
    until := case when v.has_slots and p_own.starts_by + interval '1 minute' > l.turn_at
        and (v_new.starts_by is null or p_own.starts_by <= l.turn_at) then p_own.starts_by + interval '1 minute' end;
    keeps := (v_new.slots <> '{}' and (
        not v.has_slots or p_wish.members > 1 or p_at_gate or until is not null or v_new.starts_by <= p_own.starts_by)) is true;
    if keeps and until is null then
        perform _make_promise(r, v.promises, true, false) where (
            select array_agg(promised order by host) from unnest(v.promises) promised) is distinct from (
            select array_agg(_promise_of(r, p_wish, host, slots, weight, starts_by) order by host)
            from _promise where resource_id = r.id and id = p_wish.id);
    end if;
end $$;

-- A request that has preempted, or has the firm promise, starts or keeps what it has. `waits`: it keeps it.
create or replace function _keep_promise(
    r _resource, inout l _ledger, inout promotion _promotion, p_caller _caller, p_id bigint, out waits boolean
) language plpgsql as $$
declare
    v_own _promise := (select _promise from _promise where resource_id = r.id and id = p_id limit 1);
    v_awaits boolean;
    v_limits _limit[];
    v_spots _spot[];
    v_wish _wish;
    v record;
    w _waiting;
    x _limit;
begin
    select * into w from _waiting where id = p_id for update skip locked;
    waits := v_own.id is not null;
    if not found or not waits or _has_lapsed(l, w.due_at) or w.lane = any(promotion.skipped) then
        l.alarm_at := least(l.alarm_at, case when waits and w.id is null then l.turn_at + interval '20 milliseconds' end);
        return;
    end if;
    v_limits := _limits_of(r, l, w, null, true);
    v_wish := _wish_of(r, l, w, v_limits, promotion.held);
    if v_own.stops then
        -- Others' slots are kept from it, but their share of the counts only while it awaits victims that make up for
        -- that. Those who have preempted have victims of their own.
        v_awaits := _awaited_victims(r.id, p_id) <> '{}';
        v_wish.promises := array(
            select row(resource_id, id, host, slots, case when v_awaits and not stops and static >= v_wish.static
                then weight else 0 end, tenant, static, rank, starts_by, firm, stops, lapses_at)::_promise
            from unnest(v_wish.promises));
    end if;
    x := _short_cost(promotion, v_limits, w.options);
    waits := w.task is not null or not _owner_is_gone(v_wish.shape, p_caller);
    v_spots := case when waits and x.gate is null then coalesce(
        case when v_own.stops then _own_spots(r, l, p_caller, v_wish) end,
        _find_spots(r, l, p_caller, v_wish, promotion.closed)) end;
    if v_spots is not null then
        v := _start_at(r, l, promotion, p_caller, _front_of(l, w.lane), w, v_spots, v_limits);
        l := v.l;
        promotion := v.promotion;
        waits := not v.started and (v.scope in ('lane', 'group', 'request')) is not true;
        l.alarm_at := least(l.alarm_at, (v.stop).retry_at);
    elsif x.gate is not null then
        waits := waits and (x.scope = 'resource' or (v_own.stops and x.scope = 'group'));
        l.alarm_at := least(l.alarm_at, _retry_time_of(r, l, row(null, null, w.id, null, x, null, null, null, null, null, null)));
    end if;

    if waits then
        if v_own.stops then
            v := _keep_preempted_slots(r, l, w, v_wish, v_own);
        elsif v_spots is null and x.gate is null and _may_preempt(r, v_wish.static) and _preempt(r, l, w, v_wish) then
            select true as keeps, null::timestamptz as until into v;
        else
            v := _plan_again(r, l, v_wish, v_own, v_spots is not null or x.gate is not null);
            promotion.skipped := case when v.keeps then promotion.skipped || w.lane else promotion.skipped end;
        end if;
        waits := v.keeps;
        l.alarm_at := least(l.alarm_at, case when waits then v.until end);
    end if;
    if waits then
        promotion := _hold_costs(promotion, v_limits, w.options);
    else
        delete from _promise where resource_id = r.id and id = p_id;
    end if;
end $$;
