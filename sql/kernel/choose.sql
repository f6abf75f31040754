-- One round's walk through the queue. It takes one request at a time, so a batch gets what single
-- admissions would, and it counts in memory. Here `n` is a lane, `x` a limit and `s` a refused lane.

-- Finds who takes a lane's next request, and so which limits it meets. Without a taker, or if its weight
-- can never fit, `s` says what it waits for. n.offer is null if it takes more offers to tell.
create or replace function _find_taker(
    r _resource, inout t _promotion, p_caller _caller, inout n _front, inout offers _offer[], p_used integer[],
    p_limits _limit[], p_rooms numeric[], p_hosts text[], p_common integer[], out s _stop
) language plpgsql as $$
declare
    f _offer;
    p integer;
    x _limit;
begin
    n.offer := 0;
    n.host := n.shape ->> 'host';
    while n.task is not null and f.granted is null loop
        n.offer := _best_offer(r, n, offers, p_used, p_limits, p_rooms, p_hosts);
        exit when n.offer is null;
        f := offers[n.offer];
        if f.granted is null then
            f := _lock_offer(r, f, p_caller);
            if f.granted is null then  -- it is in a call of its own: keep its place, and have it come
                t.held_slots := t.held_slots + least(f.room, n.depth) * n.weight;
                t.held := t.held || jsonb_build_object('offer/' || f.owner, f.room);
                n.offer := null;
                return;
            end if;
            offers[n.offer] := f;
        end if;
        f.granted := case when f.room > 0 then f.granted end;
        n.host := f.host;
        n.declared := _declared(f.tasks, n.task);
    end loop;
    n.host_limit := case when n.host is not null and n.offer is not null then array_position(p_hosts, n.host) end;
    n.drawn := array_remove(n.limits || n.host_limit || p_common, null);

    foreach p in array case when n.weight > 1 or n.task is null then n.drawn else '{}' end loop
        x := p_limits[p];
        if x.unit is null and n.weight > x.size then
            s.condition := 'size/' || x.condition || n.weight::text;
        end if;
    end loop;
    s.sleeps := true;
    if s.condition is not null then
        n.offer := 0;
    elsif n.offer is null then
        if not t.more_offers or not exists (select from unnest(offers) o
            where _serves(o.task_names, o.options, n.shape))
        then
            s.terms := _terms_of(n.shape, offers);
            s.condition := _worker_condition(s.terms);
            n.offer := 0;
        end if;
    elsif n.task is null and _owner_is_gone(n.shape, p_caller) then
        s.condition := _condition('owner', n.shape ->> 'owner');
    elsif p_rooms[n.host_limit] < 1 then
        x := p_limits[n.host_limit];
        s.condition := x.condition;
        s.sleeps := x.room < 1;  -- or else it is held back, or was filled in this round
        t.closed := case when s.sleeps or x.condition = any(t.closed) then t.closed else t.closed || x.condition end;
    end if;
end $$;

-- `taken` counts the choices of each lane, and `used` those of each offer. The walk ends early where
-- what it has read no longer tells who is next; t.more then asks for another round.
create or replace function _choose(
    r _resource, inout l _ledger, inout t _promotion, p_caller _caller, p_lanes _front[], p_limits _limit[],
    inout offers _offer[], p_want integer,
    out choices _choice[], out stops _stop[], out taken integer[], out used integer[]
) language plpgsql as $$
declare
    v record := _spread_limits(t, p_lanes, p_limits, p_want);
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
    v_held_slots bigint := t.held_slots;
    v_free bigint := r.capacity - l.busy - t.held_slots;
    v_slots integer := 0;
    v_ends boolean := false;
    v_asks boolean;
    v_first boolean;
    v_short integer;
    c record;
    i integer;  -- the lane's place in the list
    o integer;  -- the offer's
    p integer;  -- a limit's
    f _offer;
    n _front;
    s _stop;
    x _limit;
begin
    choices := '{}';
    stops := '{}';
    taken := array_fill(0, array[cardinality(v_lanes)]);
    used := array_fill(0, array[cardinality(offers)]);
    for c in
        select place, row, w.*
        from unnest(v_read.rows, v_read.places) read (row, place) left join lateral (
            select id, attempt, due_at, options from _waiting where ctid = row for update skip locked) w on true
    loop
        continue when v_refused[c.place];
        if i is distinct from c.place then
            i := c.place;
            n := v_lanes[i];
        end if;
        if o <> n.offer then
            o := n.offer;
            f := offers[o];
        end if;

        if n.offer is null or used[o] = f.room or v_rooms[n.host_limit] < n.weight then
            -- An offer's room may be used up, and its host's too.
            v_ends := choices <> '{}' and l.tickets = 0 and not _any_room(offers, used);
            t.more := t.more_offers or not v_ends;
            exit when v_ends;
            v := _find_taker(r, t, p_caller, n, offers, used, p_limits, v_rooms, v_hosts, v_common);
            t := v.t;
            n := v.n;
            s := v.s;
            offers := v.offers;
            v_lanes[i] := n;
            v_ends := n.offer is null;
            exit when v_ends;
            o := n.offer;
            f := offers[o];
        end if;

        -- A row that somebody has locked, or that has lapsed and awaits its turn to be ended, is passed over.
        if s.condition is null and c.id is not null
            and (c.due_at <= l.turn_at and l.due_at <= l.turn_at) is not true
        then
            v_short := null;
            v_asks := false;
            foreach p in array n.drawn loop
                v_needs[p] := _need(v_units[p], c.options, n.weight);
                continue when v_rooms[p] >= v_needs[p];
                x := p_limits[p];
                v_asks := v_asks or x.room is null;
                -- A cost above a size that has since been lowered goes when the limit is full.
                v_short := case when v_rooms[p] < least(v_needs[p], x.size) then p end;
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
                v := _turn_away(r, l, t, n, p_limits, v_rooms, x, v_first, c.id, c.options, f.owner);
                l := v.l;
                t := v.t;
                s := v.s;
                v_rooms[v_short] := case when v.closes then '-infinity' else v_rooms[v_short] end;
            elsif v_asks then
                v_ends := choices <> '{}';  -- the gate must see what has been granted
                exit when v_ends;
                v := _ask_gates(r, l, t, n, p_limits, c.row);
                l := v.l;
                t := v.t;
                s := v.s;
                v_short := case when v.scope is not null then 0 end;
                v_ends := v.scope is distinct from 'lane' and v.scope is distinct from 'group';
                exit when v.scope = 'request';
            end if;

            if v_short is null then
                if o > 0 then
                    used[o] := used[o] + 1;
                end if;
                choices := array_append(choices, row(
                    c.row, c.id, c.attempt, c.options, n.weight, v_slots, n.host, f.owner,
                    f.granted + used[o], n.declared, f.lease_ttl, null, null)::_choice);
                taken[i] := taken[i] + 1;
                v_slots := v_slots + n.weight;
                foreach p in array n.drawn loop
                    v_rooms[p] := v_rooms[p] - v_needs[p];
                end loop;
                v_ends := v_ends or v_slots >= v_free or n.is_last or (taken[i] = n.quota and n.quota < n.depth)
                    or (not n.plain and n.shape ? 'alone');
                exit when v_ends;
                continue;
            end if;
        end if;

        s.lane := n.id;
        s.tenant := n.tenant;
        s.id := c.id;
        s.host := n.host;
        s.kind := case when taken[i] = 0 and n.met <> '{}' then _still_short(n, p_limits, v_rooms, c.options) end;
        stops := array_append(stops, s);
        if s.condition is null then
            t.skipped := array_append(t.skipped, n.id);
        end if;
        if n.party is not null and (s.refused_by).scope is distinct from 'group' then
            v_refused_parties := array_append(v_refused_parties, n.party);
        end if;
        s := null;
        v_refused[i] := true;
        v_ends := v_ends or n.is_last or not t.more or t.held_slots > v_held_slots;
        exit when v_ends;
    end loop;

    if v_ends is not true then  -- it has seen all that was read
        t.more := coalesce(cardinality(v_read.rows), 0) = p_want + cardinality(v_lanes);
        for j in 1 .. cardinality(v_lanes) loop
            -- Its requests have left, and their notes are unread.
            if not t.more and taken[j] = 0 and not v_refused[j] then
                t.skipped := array_append(t.skipped, (v_lanes[j]).id);
                v_ends := v_ends or (v_lanes[j]).is_last;
            end if;
        end loop;
        t.more := t.more or v_ends is true;
    end if;
end $$;
