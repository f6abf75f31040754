-- Limits: what the gates answer when they are asked how many may go. sql/README.md lists the fields of one.

-- What a request needs of a limit.
create or replace function _need(p_unit text, p_options jsonb, p_weight integer) returns numeric
language sql immutable as $$
    select case when p_unit is null then p_weight when p_unit = 'one each' then 1 else _estimate(p_options, p_unit) end
$$;

create or replace function _held_name(x _limit) returns text
language sql immutable as $$ select coalesce(x.condition, x.gate) || coalesce(x.unit, '') $$;

-- The resource's own slots, which come before its gates' common limits.
create or replace function _slot_limit(r _resource, p_busy bigint) returns _limit[]
language sql immutable as $$
    select case when r.capacity is null then '{}'
        else array[row('slots', 'resource', null, null, null, r.capacity - p_busy, r.capacity, 'slots/')::_limit] end
$$;

-- The limits for these lanes and the hosts of their takers, and the options that switch gates on.
create or replace function _limits_for(
    r _resource, l _ledger, p_promotion _promotion, p_lanes _front[], p_offers _offer[], out limits _limit[],
    out switches jsonb
) language plpgsql as $$
declare
    v_hosts text[] := '{}';
    n _front;
    o _offer;
begin
    switches := '{}';
    limits := _slot_limit(r, l.busy + p_promotion.held_slots);
    foreach n in array p_lanes loop
        if not n.plain then
            switches := switches || n.shape;
        end if;
        if n.task is null then
            v_hosts := array_append(v_hosts, n.shape ->> 'host');
        end if;
    end loop;
    if not _is_plain(r, l) or _has_gates(switches) then
        foreach o in array p_offers loop
            v_hosts := array_append(v_hosts, o.host);
        end loop;
        limits := limits || _allow(r, l, switches, p_lanes, v_hosts, true);
    end if;
end $$;

-- Tells each lane its own limits, and how many of its requests to read: p_want from every lane would
-- be quadratic. `rooms` is what each limit has left after holds, and -infinity once it is closed.
create or replace function _spread_limits(
    p_promotion _promotion, inout lanes _front[], p_limits _limit[], p_want integer,
    out rooms numeric[], out units text[], out hosts text[], out common integer[]
) language plpgsql as $$
declare
    i integer;
    n _front;
    x _limit;
begin
    common := '{}';
    for v_lane_no in 1 .. cardinality(lanes) loop
        lanes[v_lane_no].quota := least(p_want / v_lane_no + 1, p_want);
    end loop;
    for v_limit_no in 1 .. cardinality(p_limits) loop
        x := p_limits[v_limit_no];
        hosts[v_limit_no] := x.host;
        units[v_limit_no] := x.unit;
        rooms[v_limit_no] := case when x.room is not null and x.condition = any(p_promotion.closed) then '-infinity'
            else x.room - coalesce((p_promotion.held -> _held_name(x))::numeric, 0) end;
        if x.scope = 'resource' then
            common := array_append(common, v_limit_no);
        end if;
        foreach i in array coalesce(x.lanes, '{}') loop
            n := lanes[i];
            n.limits := array_append(n.limits, v_limit_no);
            -- As many as fit, and one more to be refused.
            if x.room is not null and (x.unit is null or x.unit in ('requests', 'one each')) then
                n.quota := least(n.quota, div(greatest(rooms[v_limit_no], 0), _need(x.unit, '{}', n.weight)) + 1);
            end if;
            lanes[i] := n;
        end loop;
    end loop;
end $$;

-- The same for one request, in the order in which it meets them.
create or replace function _limits_of(r _resource, l _ledger, w _waiting, p_host text, p_admitting boolean)
returns _limit[] language plpgsql as $$
declare
    v_limits _limit[];
    n _front;
begin
    n.id := w.lane;
    n.task := w.task;
    n.shape := _shape(w.task, w.options);
    n.tenant := coalesce(w.options ->> 'tenant', '');
    n.weight := _weight(w.options);
    v_limits := _slot_limit(r, l.busy) || _allow(r, l, n.shape, array[n], array[p_host], p_admitting);
    return array(
        select v_limits[limit_no] from generate_subscripts(v_limits, 1) limit_no
        order by (v_limits[limit_no]).room is null, (v_limits[limit_no]).scope = 'resource',
            (v_limits[limit_no]).scope = 'host', limit_no);
end $$;

-- The first gate that refuses one request, or null. Unless p_admitting, nothing is locked or written.
create or replace function _refusal(r _resource, l _ledger, w _waiting, p_host text, p_admitting boolean)
returns _refusal language plpgsql as $$
declare
    v_refusal _refusal;
    x _limit;
begin
    foreach x in array _limits_of(r, l, w, p_host, p_admitting) loop
        continue when x.room >= least(_need(x.unit, w.options, _weight(w.options)),
            case when x.unit is not null then x.size end);
        v_refusal := (_refuse_at(r, l, w, p_host, x, p_admitting)).refusal;
        exit when v_refusal.gate is not null;
    end loop;
    return v_refusal;
end $$;
