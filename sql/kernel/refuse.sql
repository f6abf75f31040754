-- What follows when a round refuses a lane's request: where the lane is filed, and who waits behind it.
-- The outcome is a `stop`, which kernel/sleep.sql stores.

-- Holds back what a request needs of every limit and of its worker, for the rest of the turn.
create or replace function _hold_back(
    inout promotion _promotion, n _front, p_limits _limit[], p_worker text, p_options jsonb
) language plpgsql as $$
begin
    promotion.held_slots := promotion.held_slots + n.weight;
    promotion.held := _add_amounts(promotion.held, coalesce((
        select jsonb_object_agg(name, amount) from (
            select _held_name(p_limits[limit_no]), _need((p_limits[limit_no]).unit, p_options, n.weight)
            from unnest(n.drawn) limit_no
            where (p_limits[limit_no]).room is not null and (p_limits[limit_no]).gate <> 'slots'
            union all
            select 'offer/' || p_worker, 1 where p_worker is not null) needs (name, amount)), '{}'));
end $$;

-- The kind of the rate or budget that last refused a request, if that still has too little room. Another
-- refusal may come first and hide it, but the request has not got past it.
create or replace function _still_short(n _front, p_limits _limit[], p_rooms numeric[], p_options jsonb) returns text
language plpgsql immutable as $$
declare
    v_limit_no integer;
    x _limit;
begin
    foreach v_limit_no in array coalesce(n.limits, '{}') loop
        x := p_limits[v_limit_no];
        if x.unit is not null and starts_with(x.condition, n.met[cardinality(n.met)] || '/')
            and p_rooms[v_limit_no] < least(_need(x.unit, p_options, n.weight), x.size)
        then
            return n.met[cardinality(n.met)];
        end if;
    end loop;
    return null;
end $$;

-- A limit has too little room for a request: decides where its lane is filed, and who waits behind it.
-- x.room is what is left if nothing were held back, and p_first whether nobody waits for it yet.
create or replace function _refuse_lane(
    r _resource, inout l _ledger, inout promotion _promotion, n _front, p_limits _limit[], p_rooms numeric[], x _limit,
    p_first boolean, p_id bigint, p_options jsonb, p_worker text, out stop _stop, out closes boolean
) language plpgsql as $$
declare
    v_need numeric := least(_need(x.unit, p_options, n.weight), x.size);
begin
    stop.refused_by := x;
    stop.starved := n.starved or split_part(x.condition, '/', 1) = any(n.met[:cardinality(n.met) - 1]);
    if stop.starved and not n.starved then
        stop.starved := _still_short(n, p_limits, p_rooms, p_options) is null;
    end if;
    closes := x.scope <> 'lane';
    if p_first and stop.starved and x.scope = 'group' then
        p_first := not _sleeps_ahead(l, n, x.condition);
    end if;
    if p_first and stop.starved and x.scope = 'group' and x.unit is not null then
        -- A rate may take hours to refill, so it sleeps until about when a slot must be held to be there in time.
        stop.id := p_id;
        stop.host := n.host;
        stop.retry_at := _retry_time_of(r, l, stop) - interval '1 second' * greatest(_typical_run(l), 10);
        stop.starved := (stop.retry_at <= l.turn_at) is true;
        stop.retry_at := case when not stop.starved then stop.retry_at end;
    end if;
    if x.scope = 'lane' then  -- a cheaper request may pass, so only those of the same cost sleep together
        stop.condition := case when x.room < v_need then _need_condition(x.condition, x.unit, v_need) end;
        stop.sleeps := true;
    elsif x.scope <> 'group' and not n.plain and _is_barred(n.shape, p_id, n.host, l.turn_at) then
        closes := false;
        l.passed := array_append(l.passed, n.id);
    elsif x.scope = 'resource' then
        l.holding := true;
        promotion.more := false;
    else
        -- Any host will do for a job, so none is its condition.
        stop.condition := case when x.scope = 'group' or n.task is null then x.condition end;
        -- Slots that are held back must be offered again at once if their request goes elsewhere.
        stop.sleeps := case when x.unit is null then x.room < 1 else p_first and x.room < v_need end;
        if p_first and (x.room >= 1 or not stop.sleeps or stop.starved) then
            promotion.closed := array_append(promotion.closed, x.condition);
            l.holding := l.holding or not stop.sleeps or stop.starved;
        end if;
        if p_first and stop.starved then
            promotion := _hold_back(promotion, n, p_limits, p_worker, p_options);
            stop.condition := null;
        end if;
    end if;
end $$;

-- Puts a request that fits all counts to the gates that cannot count. Lanes that share such a limit's
-- condition and a priority get the same answer; with the scope `group`, whatever their priority.
create or replace function _ask_gates(
    r _resource, inout l _ledger, inout promotion _promotion, n _front, p_limits _limit[], p_row tid,
    out stop _stop, out scope text
) language plpgsql as $$
declare
    v_refusal _refusal;
    v record;
    v_limit_no integer;
    w _waiting;
    x _limit;
begin
    foreach v_limit_no in array n.drawn loop
        x := p_limits[v_limit_no];
        continue when x.room is not null;
        stop.condition := case when x.condition = any(promotion.closed) then x.condition
            else x.condition || n.static::text end;
        if stop.condition = any(promotion.closed) then
            scope := 'lane';
            return;
        elsif w.id is null then
            select * into w from _waiting where ctid = p_row;
        end if;
        l.busy := l.busy + promotion.held_slots;
        v := _refuse_at(r, l, w, n.host, x, true);
        l := v.l;
        l.busy := l.busy - promotion.held_slots;
        v_refusal := v.refusal;
        exit when v_refusal.gate is not null;
    end loop;

    scope := v_refusal.scope;
    stop.retry_at := v_refusal.retry_at;
    stop.sleeps := (stop.retry_at < l.turn_at + interval '10 milliseconds') is not true;  -- any turn may try a lock again
    stop.condition := case scope when 'group' then x.condition when 'lane' then stop.condition end;
    if scope in ('host', 'resource') and not n.plain and _is_barred(n.shape, w.id, n.host, l.turn_at) then
        scope := 'lane';
    end if;
    l.holding := l.holding or scope in ('needs', 'host', 'resource') is true;
    if stop.condition is not null then
        promotion.closed := array_append(promotion.closed, stop.condition);
    elsif scope in ('lane', 'group') then
        l.passed := array_append(l.passed, n.id);
    elsif scope = 'request' then
        l := _withdraw(r, l, w, v_refusal.gate, v_refusal.reason, 'failed');
    elsif scope = 'resource' then
        promotion.more := false;
    elsif scope is not null then
        if n.host_limit is not null then
            promotion.closed := array_append(promotion.closed, (p_limits[n.host_limit]).condition);
        end if;
        if scope = 'needs' then  -- not its worker, who may be needed to free what it waits for
            promotion := _hold_back(promotion, n, p_limits, null, w.options);
        end if;
    end if;
end $$;
