-- Limits: what the gates answer when they are asked how many may go. sql/README.md lists the fields of one.
-- Here `x` is a limit, and `n` a lane.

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
    r _resource, l _ledger, t _promotion, p_lanes _front[], p_offers _offer[], out limits _limit[], out switches jsonb
) language plpgsql as $$
declare
    v_hosts text[] := '{}';
    n _front;
    f _offer;
begin
    switches := '{}';
    limits := _slot_limit(r, l.busy + t.held_slots);
    foreach n in array p_lanes loop
        if not n.plain then
            switches := switches || n.shape;
        end if;
        if n.task is null then
            v_hosts := array_append(v_hosts, n.shape ->> 'host');
        end if;
    end loop;
    if not _is_plain(r, l) or _has_gates(switches) then
        foreach f in array p_offers loop
            v_hosts := array_append(v_hosts, f.host);
        end loop;
        limits := limits || _allow(r, l, switches, p_lanes, v_hosts, true);
    end if;
end $$;

-- Tells each lane its own limits, and how many of its requests to read: p_want from every lane would
-- be quadratic. `rooms` is what each limit has left after holds, and -infinity once it is closed.
create or replace function _spread_limits(
    t _promotion, inout lanes _front[], p_limits _limit[], p_want integer,
    out rooms numeric[], out units text[], out hosts text[], out common integer[]
) language plpgsql as $$
declare
    i integer;
    n _front;
    x _limit;
begin
    common := '{}';
    for j in 1 .. cardinality(lanes) loop
        lanes[j].quota := least(p_want / j + 1, p_want);
    end loop;
    for p in 1 .. cardinality(p_limits) loop
        x := p_limits[p];
        hosts[p] := x.host;
        units[p] := x.unit;
        rooms[p] := case when x.room is not null and x.condition = any(t.closed) then '-infinity'
            else x.room - coalesce((t.held -> _held_name(x))::numeric, 0) end;
        if x.scope = 'resource' then
            common := array_append(common, p);
        end if;
        foreach i in array coalesce(x.lanes, '{}') loop
            n := lanes[i];
            n.limits := array_append(n.limits, p);
            -- As many as fit, and one more to be refused.
            if x.room is not null and (x.unit is null or x.unit in ('requests', 'one each')) then
                n.quota := least(n.quota, div(greatest(rooms[p], 0), _need(x.unit, '{}', n.weight)) + 1);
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
        select v_limits[p] from generate_subscripts(v_limits, 1) p
        order by (v_limits[p]).room is null, (v_limits[p]).scope = 'resource', (v_limits[p]).scope = 'host', p);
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
