-- What follows when a round refuses a lane's request: where the lane is filed, and who waits behind it.
-- Here `n` is the lane, `x` a limit, and `s` the outcome, which kernel/sleep.sql stores.

-- Holds back what a request needs of every limit and of its worker, for the rest of the turn.
create or replace function _hold_back(inout t _promotion, n _front, p_limits _limit[], p_worker text, p_options jsonb)
language plpgsql as $$
begin
    t.held_slots := t.held_slots + n.weight;
    t.held := _add_amounts(t.held, coalesce((
        select jsonb_object_agg(name, amount) from (
            select _held_name(p_limits[p]), _need((p_limits[p]).unit, p_options, n.weight) from unnest(n.drawn) p
            where (p_limits[p]).room is not null and (p_limits[p]).gate <> 'slots'
            union all
            select 'offer/' || p_worker, 1 where p_worker is not null) needs (name, amount)), '{}'));
end $$;

-- The kind of the rate or budget that last refused a request, if that still has too little room. Another
-- refusal may come first and hide it, but the request has not got past it.
create or replace function _still_short(n _front, p_limits _limit[], p_rooms numeric[], p_options jsonb) returns text
language plpgsql immutable as $$
declare
    p integer;
    x _limit;
begin
    foreach p in array coalesce(n.limits, '{}') loop
        x := p_limits[p];
        if x.unit is not null and starts_with(x.condition, n.met[cardinality(n.met)] || '/')
            and p_rooms[p] < least(_need(x.unit, p_options, n.weight), x.size)
        then
            return n.met[cardinality(n.met)];
        end if;
    end loop;
    return null;
end $$;

-- A limit has too little room for a request: decides where its lane is filed, and who waits behind it.
-- x.room is what is left if nothing were held back, and p_first whether nobody waits for it yet.
create or replace function _turn_away(
    r _resource, inout l _ledger, inout t _promotion, n _front, p_limits _limit[], p_rooms numeric[], x _limit,
    p_first boolean, p_id bigint, p_options jsonb, p_worker text, out s _stop, out closes boolean
) language plpgsql as $$
declare
    v_need numeric := least(_need(x.unit, p_options, n.weight), x.size);
begin
    s.refused_by := x;
    s.starved := n.starved or split_part(x.condition, '/', 1) = any(n.met[:cardinality(n.met) - 1]);
    if s.starved and not n.starved then
        s.starved := _still_short(n, p_limits, p_rooms, p_options) is null;
    end if;
    closes := x.scope <> 'lane';
    if p_first and s.starved and x.scope = 'group' then
        p_first := not _sleeps_ahead(l, n, x.condition);
    end if;
    if p_first and s.starved and x.scope = 'group' and x.unit is not null then
        -- A rate may take hours to refill, so it sleeps until about when a slot must be held to be there in time.
        s.id := p_id;
        s.host := n.host;
        s.retry_at := _retry_time_of(r, l, s) - interval '1 second' * greatest(_typical_run(l), 10);
        s.starved := (s.retry_at <= l.turn_at) is true;
        s.retry_at := case when not s.starved then s.retry_at end;
    end if;
    if x.scope = 'lane' then  -- a cheaper request may pass, so only those of the same cost sleep together
        s.condition := case when x.room < v_need then _need_condition(x.condition, x.unit, v_need) end;
        s.sleeps := true;
    elsif x.scope <> 'group' and not n.plain and _is_barred(n.shape, p_id, n.host, l.turn_at) then
        closes := false;
        l.passed := array_append(l.passed, n.id);
    elsif x.scope = 'resource' then
        l.holding := true;
        t.more := false;
    else
        -- Any host will do for a job, so none is its condition.
        s.condition := case when x.scope = 'group' or n.task is null then x.condition end;
        -- Slots that are held back must be offered again at once if their request goes elsewhere.
        s.sleeps := case when x.unit is null then x.room < 1 else p_first and x.room < v_need end;
        if p_first and (x.room >= 1 or not s.sleeps or s.starved) then
            t.closed := array_append(t.closed, x.condition);
            l.holding := l.holding or not s.sleeps or s.starved;
        end if;
        if p_first and s.starved then
            t := _hold_back(t, n, p_limits, p_worker, p_options);
            s.condition := null;
        end if;
    end if;
end $$;

-- Puts a request that fits all counts to the gates that cannot count. Lanes that share such a limit's
-- condition and a priority get the same answer; with the scope `group`, whatever their priority.
create or replace function _ask_gates(
    r _resource, inout l _ledger, inout t _promotion, n _front, p_limits _limit[], p_row tid,
    out s _stop, out scope text
) language plpgsql as $$
declare
    v_refusal _refusal;
    v record;
    p integer;
    w _waiting;
    x _limit;
begin
    foreach p in array n.drawn loop
        x := p_limits[p];
        continue when x.room is not null;
        s.condition := case when x.condition = any(t.closed) then x.condition else x.condition || n.static::text end;
        if s.condition = any(t.closed) then
            scope := 'lane';
            return;
        elsif w.id is null then
            select * into w from _waiting where ctid = p_row;
        end if;
        l.busy := l.busy + t.held_slots;
        v := _refuse_at(r, l, w, n.host, x, true);
        l := v.l;
        l.busy := l.busy - t.held_slots;
        v_refusal := v.refusal;
        exit when v_refusal.gate is not null;
    end loop;

    scope := v_refusal.scope;
    s.retry_at := v_refusal.retry_at;
    s.sleeps := (s.retry_at < l.turn_at + interval '10 milliseconds') is not true;  -- any turn may try a lock again
    s.condition := case scope when 'group' then x.condition when 'lane' then s.condition end;
    if scope in ('host', 'resource') and not n.plain and _is_barred(n.shape, w.id, n.host, l.turn_at) then
        scope := 'lane';
    end if;
    l.holding := l.holding or scope in ('needs', 'host', 'resource') is true;
    if s.condition is not null then
        t.closed := array_append(t.closed, s.condition);
    elsif scope in ('lane', 'group') then
        l.passed := array_append(l.passed, n.id);
    elsif scope = 'request' then
        l := _withdraw(r, l, w, v_refusal.gate, v_refusal.reason, 'failed');
    elsif scope = 'resource' then
        t.more := false;
    elsif scope is not null then
        if n.host_limit is not null then
            t.closed := array_append(t.closed, (p_limits[n.host_limit]).condition);
        end if;
        if scope = 'needs' then  -- not its worker, who may be needed to free what it waits for
            t := _hold_back(t, n, p_limits, null, w.options);
        end if;
    end if;
end $$;
