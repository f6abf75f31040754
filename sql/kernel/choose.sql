-- One round's walk through the queue. It takes one request at a time, so a batch gets what single
-- admissions would, and it counts in memory. A _stop is a refused lane.

-- Finds who takes a lane's next request, and so which limits it meets. Without a taker, or if its weight
-- can never fit, `stop` says what it waits for. n.offer is null if it takes more offers to tell.
create or replace function _find_taker(
    r _resource, inout promotion _promotion, p_caller _caller, inout n _front, inout offers _offer[], p_used integer[],
    p_limits _limit[], p_rooms numeric[], p_hosts text[], p_common integer[], out stop _stop
) language plpgsql as $$
declare
    o _offer;
    v_limit_no integer;
    x _limit;
begin
    n.offer := 0;
    n.host := n.shape ->> 'host';
    while n.task is not null and o.granted is null loop
        n.offer := _best_offer(r, n, offers, p_used, p_limits, p_rooms, p_hosts);
        exit when n.offer is null;
        o := offers[n.offer];
        if o.granted is null then
            o := _lock_offer(r, o, p_caller);
            if o.granted is null then  -- it is in a call of its own: keep its place, and have it come
                promotion.held_slots := promotion.held_slots + least(o.room, n.depth) * n.weight;
                promotion.held := promotion.held || jsonb_build_object('offer/' || o.owner, o.room);
                n.offer := null;
                return;
            end if;
            offers[n.offer] := o;
        end if;
        o.granted := case when o.room > 0 then o.granted end;
        n.host := o.host;
        n.declared := _declared(o.tasks, n.task);
    end loop;
    n.host_limit := case when n.host is not null and n.offer is not null then array_position(p_hosts, n.host) end;
    if promotion.more_offers and n.task is not null and p_rooms[n.host_limit] < n.weight then
        n.offer := null;  -- it may fit on the host of an offer that was not read
        return;
    end if;
    n.drawn := array_remove(n.limits || n.host_limit || p_common, null);

    foreach v_limit_no in array case when n.weight > 1 or n.task is null then n.drawn else '{}' end loop
        x := p_limits[v_limit_no];
        if x.unit is null and n.weight > x.size then
            stop.condition := 'size/' || x.condition || n.weight::text;
        end if;
    end loop;
    stop.sleeps := true;
    if stop.condition is not null then
        n.offer := 0;
    elsif n.offer is null then
        if not promotion.more_offers or not exists (select from unnest(offers) other
            where _serves(other.task_names, other.options, n.shape))
        then
            stop.terms := _terms_of(n.shape, offers);
            stop.condition := _worker_condition(stop.terms);
            n.offer := 0;
        end if;
    elsif n.task is null and _owner_is_gone(n.shape, p_caller) then
        stop.condition := _condition('owner', n.shape ->> 'owner');
    elsif p_rooms[n.host_limit] < 1 then
        x := p_limits[n.host_limit];
        stop.condition := x.condition;
        stop.sleeps := x.room < 1;  -- or else it is held back, or was filled in this round
        promotion.closed := case when stop.sleeps or x.condition = any(promotion.closed) then promotion.closed
            else promotion.closed || x.condition end;
    end if;
end $$;

-- `taken` counts the choices of each lane, and `used` those of each offer. The walk ends early where
-- what it has read no longer tells who is next; promotion.more then asks for another round.
create or replace function _choose(
    r _resource, inout l _ledger, inout promotion _promotion, p_caller _caller, p_lanes _front[], p_limits _limit[],
    inout offers _offer[], p_want integer,
    out choices _choice[], out stops _stop[], out taken integer[], out used integer[]
) language plpgsql as $$
declare
    v record := _spread_limits(promotion, p_lanes, p_limits, p_want);
    v_lanes _front[] := v.lanes;
    v_rooms numeric[] := v.rooms;
    v_hosts text[] := v.hosts;
    v_common integer[] := v.common;
    v_units text[] := v.units;
    v_first_rooms numeric[] := v.rooms;
    v_needs numeric[] := v.rooms;
    v_read record := _next_requests(r, v_lanes, p_want + cardinality(v_lanes));
    v_refused boolean[] := array_fill(false, array[cardinality(v_lanes)]);
    v_refused_parties integer[] := '{}';
    v_held_slots bigint := promotion.held_slots;
    v_free bigint := r.capacity - l.busy - promotion.held_slots;
    v_slots integer := 0;
    v_ends boolean := false;
    v_asks boolean;
    v_first boolean;
    v_short integer;
    v_request record;
    i integer;  -- the lane's place in the list
    v_offer_no integer;
    v_limit_no integer;
    o _offer;
    n _front;
    v_stop _stop;
    x _limit;
begin
    choices := '{}';
    stops := '{}';
    taken := array_fill(0, array[cardinality(v_lanes)]);
    used := array_fill(0, array[cardinality(offers)]);
    for v_request in
        select place, row, w.*
        from unnest(v_read.rows, v_read.places) read (row, place) left join lateral (
            select id, attempt, due_at, options from _waiting where ctid = row for update skip locked) w on true
    loop
        continue when v_refused[v_request.place];
        if i is distinct from v_request.place then
            i := v_request.place;
            n := v_lanes[i];
        end if;
        if v_offer_no <> n.offer then
            v_offer_no := n.offer;
            o := offers[v_offer_no];
        end if;

        if n.offer is null or used[v_offer_no] = o.room or v_rooms[n.host_limit] < n.weight then
            -- An offer's room may be used up, and its host's too.
            v_ends := choices <> '{}' and l.tickets = 0 and not _any_room(offers, used);
            promotion.more := promotion.more_offers or not v_ends;
            exit when v_ends;
            v := _find_taker(r, promotion, p_caller, n, offers, used, p_limits, v_rooms, v_hosts, v_common);
            promotion := v.promotion;
            n := v.n;
            v_stop := v.stop;
            offers := v.offers;
            v_lanes[i] := n;
            v_ends := n.offer is null;
            exit when v_ends;
            v_offer_no := n.offer;
            o := offers[v_offer_no];
        end if;

        -- A row that somebody has locked, or that has lapsed and is yet to be ended, is passed over.
        if v_stop.condition is null and v_request.id is not null
            and (v_request.due_at <= l.turn_at and l.due_at <= l.turn_at) is not true
        then
            v_short := null;
            v_asks := false;
            foreach v_limit_no in array n.drawn loop
                v_needs[v_limit_no] := _need(v_units[v_limit_no], v_request.options, n.weight);
                continue when v_rooms[v_limit_no] >= v_needs[v_limit_no];
                x := p_limits[v_limit_no];
                v_asks := v_asks or x.room is null;
                -- A cost above a size that has since been lowered goes when the limit is full.
                v_short := case when v_rooms[v_limit_no] < least(v_needs[v_limit_no], x.size) then v_limit_no end;
                exit when v_short is not null;
            end loop;

            if v_short is null and v_refused_parties <> '{}' then
                -- The places of their other requests counted on the one that was refused.
                v_ends := exists (
                    select from unnest(v_lanes) with ordinality
                    where party = any(v_refused_parties) and not v_refused[ordinality]);
                exit when v_ends;
                v_refused_parties := '{}';
            end if;
            if v_short is not null then
                if taken[i] > 0 then  -- it has a new head
                    n.met := '{}';
                    n.starved := false;
                end if;
                v_first := v_rooms[v_short] > '-infinity';
                if v_first then  -- less what this round has taken
                    x.room := x.room - (v_first_rooms[v_short] - v_rooms[v_short]);
                    v_first_rooms[v_short] := v_rooms[v_short];
                    p_limits[v_short] := x;
                end if;
                v := _refuse_lane(r, l, promotion, n, p_limits, v_rooms, x, v_first, v_request.id,
                    v_request.options, o.owner);
                l := v.l;
                promotion := v.promotion;
                v_stop := v.stop;
                v_rooms[v_short] := case when v.closes then '-infinity' else v_rooms[v_short] end;
            elsif v_asks then
                v_ends := choices <> '{}';  -- the gate must see what has been granted
                exit when v_ends;
                v := _ask_gates(r, l, promotion, n, p_limits, v_request.row);
                l := v.l;
                promotion := v.promotion;
                v_stop := v.stop;
                v_short := case when v.scope is not null then 0 end;
                v_ends := v.scope is distinct from 'lane' and v.scope is distinct from 'group';
                exit when v.scope = 'request';
            end if;

            if v_short is null then
                if v_offer_no > 0 then
                    used[v_offer_no] := used[v_offer_no] + 1;
                end if;
                choices := array_append(choices, row(
                    v_request.row, v_request.id, v_request.attempt, v_request.options, n.weight, v_slots, n.host, o.owner,
                    o.granted + used[v_offer_no], n.declared, o.lease_ttl, null, null)::_choice);
                taken[i] := taken[i] + 1;
                v_slots := v_slots + n.weight;
                foreach v_limit_no in array n.drawn loop
                    v_rooms[v_limit_no] := v_rooms[v_limit_no] - v_needs[v_limit_no];
                end loop;
                v_ends := v_ends or v_slots >= v_free or n.is_last or (taken[i] = n.quota and n.quota < n.depth)
                    or (not n.plain and n.shape ? 'alone');
                exit when v_ends;
                continue;
            end if;
        end if;

        v_stop.lane := n.id;
        v_stop.tenant := n.tenant;
        v_stop.id := v_request.id;
        v_stop.host := n.host;
        v_stop.kind := case when taken[i] = 0 and n.met <> '{}'
            then _still_short(n, p_limits, v_rooms, v_request.options) end;
        stops := array_append(stops, v_stop);
        if v_stop.condition is null then
            promotion.skipped := array_append(promotion.skipped, n.id);
        end if;
        if n.party is not null and (v_stop.refused_by).scope is distinct from 'group' then
            v_refused_parties := array_append(v_refused_parties, n.party);
        end if;
        v_stop := null;
        v_refused[i] := true;
        v_ends := v_ends or n.is_last or not promotion.more or promotion.held_slots > v_held_slots;
        exit when v_ends;
    end loop;

    if v_ends is not true then  -- it has seen all that was read
        promotion.more := coalesce(cardinality(v_read.rows), 0) = p_want + cardinality(v_lanes);
        for v_lane_no in 1 .. cardinality(v_lanes) loop
            -- Its requests have left, and their notes are unread.
            if not promotion.more and taken[v_lane_no] = 0 and not v_refused[v_lane_no] then
                promotion.skipped := array_append(promotion.skipped, (v_lanes[v_lane_no]).id);
                v_ends := v_ends or (v_lanes[v_lane_no]).is_last;
            end if;
        end loop;
        promotion.more := promotion.more or v_ends is true;
    end if;
end $$;
