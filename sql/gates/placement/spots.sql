-- Where a request can start now, and its start.

-- The promises that a request must keep. One of higher priority that also goes first may break a firm one;
-- under fair share only within its tenant, where alone priority orders.
create or replace function _wish_of(r _resource, l _ledger, w _waiting, p_limits _limit[], p_held jsonb)
returns _wish language plpgsql stable as $$
declare
    v_wish _wish;
    x _limit;
begin
    v_wish.id := w.id;
    v_wish.shape := _shape(w.task, w.options);
    v_wish.tenant := coalesce(w.options ->> 'tenant', '');
    v_wish.weight := _weight(w.options);
    v_wish.members := _members(w.options);
    v_wish.static := _static_priority(r, w.options);
    v_wish.rank := _rank(v_wish.static, w.queued_at, r.aging);
    v_wish.tags := case when w.options ? 'requires' then _tag_query(w.options) end;
    v_wish.total_room := r.capacity - l.busy;
    foreach x in array p_limits loop
        if x.gate = 'tenants' then
            v_wish.tenant_room := x.room - coalesce((p_held -> _held_name(x))::bigint, 0);
        end if;
    end loop;
    v_wish.promises := array(
        select _promise from _promise
        where resource_id = r.id and id <> w.id
            and not (firm and _outranks(r, v_wish.tenant, v_wish.static, v_wish.rank, _promise)));
    return v_wish;
end $$;

create or replace function _outranks(r _resource, p_tenant text, p_static bigint, p_rank numeric, p_promise _promise)
returns boolean language sql immutable as $$
    select p_static > p_promise.static and p_rank < p_promise.rank and (not r.fair_share or p_tenant = p_promise.tenant)
$$;

-- A host's usable slots, held or not, that are promised to none of these.
create or replace function _open_slots(p_host _host, p_promises _promise[]) returns int4multirange
language plpgsql immutable as $$
begin
    if p_promises = '{}' then
        return p_host.usable;
    end if;
    return p_host.usable - coalesce((select range_agg(slots) from unnest(p_promises) where host = p_host.host), '{}');
end $$;

-- By how many slots its tenant's limit and the resource's capacity fall short of so many members, once the
-- promises are kept. Not above 0 where they do not.
create or replace function _shortfalls(r _resource, p_wish _wish, p_members integer, out of_tenant bigint, out of_total bigint)
language plpgsql immutable as $$
begin
    of_tenant := coalesce(p_members * p_wish.weight - p_wish.tenant_room, '-2147483647');
    of_total := coalesce(p_members * p_wish.weight - p_wish.total_room, '-2147483647');
    if p_wish.promises <> '{}' then
        -- Without hosts, the slots' numbers say what is promised.
        select of_tenant + coalesce(sum(weight) filter (where tenant = p_wish.tenant), 0),
            of_total + coalesce(sum(weight) filter (where host <> ''), 0)
        into of_tenant, of_total from unnest(p_wish.promises);
    end if;
end $$;

create or replace function _is_able(k _worker, p_resource_id bigint, p_shape jsonb, p_now timestamptz) returns boolean
language sql stable as $$
    select p_resource_id = any(k.resources) and k.expires_at > p_now and _serves(k.task_names, k.options, p_shape)
$$;

-- The live workers of a host that could run jobs of this shape.
create or replace function _able_workers(p_resource_id bigint, p_shape jsonb, p_host text, p_now timestamptz)
returns setof _worker language sql stable as $$
    select * from _worker k
    where p_host <> '' and host = p_host and _is_able(k, p_resource_id, p_shape, p_now) and not _is_gone(owner, attached)
    union all
    select * from _worker k
    where p_host = '' and _is_able(k, p_resource_id, p_shape, p_now) and not _is_gone(owner, attached)
$$;

-- Whether somebody could take the request on this host, now or later.
create or replace function _has_taker(r _resource, l _ledger, p_shape jsonb, p_host text) returns boolean
language plpgsql stable as $$
begin
    return not p_shape ? 'task' or exists (select from _able_workers(r.id, p_shape, p_host, l.turn_at));
end $$;

-- Whether a promised job needs this worker's place: each promise on a host keeps one among those that can run it.
create or replace function _is_spoken_for(r _resource, l _ledger, k _worker, p_promises _promise[], p_host text) returns boolean
language plpgsql stable as $$
declare
    v_ids bigint[] := array(select id from unnest(p_promises) where host = p_host and slots <> '{}');
begin
    return exists (
        select from unnest(v_ids) promised,
            lateral (select _shape(task, options) as shape from _waiting where id = promised and task is not null offset 0) job
        where _is_able(k, r.id, shape, l.turn_at) and cardinality(v_ids) >= (
            select sum(places) from (
                select _room(able, r.id) as places from _able_workers(r.id, shape, p_host, l.turn_at) able
                where _room(able, r.id) > 0 limit cardinality(v_ids) + 1) idle));
end $$;

-- The offer that takes a job on this host: the caller's, or else the least busy worker's.
create or replace function _offer_on(r _resource, l _ledger, p_caller _caller, p_wish _wish, p_host text) returns _offer
language plpgsql stable as $$
declare
    k _worker;
begin
    if p_host = '' then
        select * into k from (
            (select * from _worker where owner = p_caller.worker order by version desc limit 1)
            union all select * from _idle_workers(r.id, l.turn_at)) worker
        where _room(worker, r.id) > 0 and _is_able(worker, r.id, p_wish.shape, l.turn_at) and not _is_gone(owner, attached)
            and (p_wish.promises = '{}' or not _is_spoken_for(r, l, worker, p_wish.promises, p_host))
        limit 1;
    else
        select * into k from _able_workers(r.id, p_wish.shape, p_host, l.turn_at) able
        where _room(able, r.id) > 0 and (p_wish.promises = '{}' or not _is_spoken_for(r, l, able, p_wish.promises, p_host))
        order by owner is not distinct from p_caller.worker desc, _room(able, r.id) desc, owner limit 1;
    end if;
    return row(k.owner, k.host, 1, k.attached, k.task_names, k.options, k.version, k.crew, null, k.tasks, null)::_offer;
end $$;

create or replace function _spot_on(r _resource, l _ledger, p_caller _caller, p_wish _wish, p_host _host, out spots _spot[])
language plpgsql stable as $$
declare
    v_free int4multirange := _open_slots(p_host, p_wish.promises) - p_host.held;
    o _offer;
begin
    spots := '{}';
    if p_host.room >= p_wish.weight and _has_tags(p_host.tags, p_wish.tags)
        and _largest_fit(v_free, r.slots_per_device) >= p_wish.weight
    then
        o := case when p_wish.shape ? 'task' then _offer_on(r, l, p_caller, p_wish, p_host.host) end;
        if o.owner is not null or not p_wish.shape ? 'task' then
            spots := array[row(p_host.host, _pick_slots(v_free, p_wish.weight, r.slots_per_device), o)::_spot];
        end if;
    end if;
end $$;

-- A spot for each member, or null. Hosts in use go first, and the fullest of them, so that whole hosts stay free.
-- p_closed has the hosts that other gates hold back.
create or replace function _find_spots(r _resource, l _ledger, p_caller _caller, p_wish _wish, p_closed text[])
returns _spot[] language plpgsql stable set enable_sort = off set jit = off as $$
declare
    v record := _shortfalls(r, p_wish, p_wish.members);
    v_wanted integer := case when _minds_host(p_wish.shape) then 32 else p_wish.members end;
    v_spots _spot[] := '{}';
    v_host _host;
begin
    if v.of_tenant > 0 or v.of_total > 0 then
        return null;
    elsif r.per_host is null or not p_wish.shape ? 'task' then
        v_host := _place_named(r, l, p_wish.shape ->> 'host');
        return case when _condition('host', v_host.host) <> all(p_closed) and v_host.host is not null and p_wish.members = 1
            then nullif(_spot_on(r, l, p_caller, p_wish, v_host), '{}') end;
    end if;
    for v_host in
        select * from _host
        where resource_id = r.id and room >= p_wish.weight and _has_tags(tags, p_wish.tags)
            and _condition('host', host) <> all(p_closed)
            and exists (select from _worker where host = _host.host and granted < allowance offset 0)
        order by busy = 0, room, host
    loop
        v_spots := v_spots || _spot_on(r, l, p_caller, p_wish, v_host);
        exit when cardinality(v_spots) = v_wanted;
    end loop;
    if v_wanted > p_wish.members then
        v_spots := array(
            select spot from (select v_spots[i] as spot, i from generate_series(1, cardinality(v_spots)) i) found
            order by _distance(p_wish.shape, (spot).host, 0), i limit 1);
    end if;
    return case when cardinality(v_spots) = p_wish.members then v_spots end;
end $$;

-- Grants a request, whose row is locked and which all gates that count have room for. `stop` has its lane if a
-- gate that cannot count refuses it. If one of the workers is in a call of its own, that worker's turn goes on from here.
create or replace function _start_at(
    r _resource, inout l _ledger, inout promotion _promotion, p_caller _caller, n _front, w _waiting, p_spots _spot[],
    p_limits _limit[], out started boolean, out stop _stop, out scope text
) language plpgsql as $$
declare
    v_row tid := (select ctid from _waiting where id = w.id);
    v_offers _offer[] := '{}';
    v_choices _choice[] := '{}';
    v_spot _spot;
    v record;
    o _offer;
begin
    started := false;
    foreach v_spot in array p_spots loop
        if w.task is not null then
            o := _lock_offer(r, v_spot.offer, p_caller);
            if o.granted is null or o.room = 0 then
                promotion.more := false;
                l.holding := true;
                l.alarm_at := least(l.alarm_at, l.turn_at + interval '20 milliseconds');
                return;
            end if;
            v_offers := array_append(v_offers, o);
        end if;
        n.host := coalesce(o.host, w.options ->> 'host');
        v_choices := array_append(v_choices, row(
            v_row, w.id, w.attempt, w.options, n.weight, 0, n.host, o.owner, o.granted + 1, _declared(o.tasks, w.task),
            o.lease_ttl, case when coalesce(r.per_host, r.capacity) is not null then _first_slots(v_spot.slots, n.weight) end,
            null)::_choice);
    end loop;

    if exists (select from unnest(p_limits) where room is null) then
        p_limits := _limits_of(r, l, w, n.host, true);
        n.drawn := array(select generate_subscripts(p_limits, 1));
        n.host_limit := (select ordinality from unnest(p_limits) with ordinality x where x.scope = 'host');
        v := _ask_gates(r, l, promotion, n, p_limits, v_row);
        l := v.l;
        promotion := v.promotion;
        scope := v.scope;
        if scope is not null then
            stop := v.stop;
            stop.lane := n.id;
            stop.host := n.host;
            return;
        end if;
    end if;

    if w.options ? 'hosts' then
        v := _form_gang(l, w, v_choices);
        l := v.l;
        v_choices := v.choices;
    end if;
    delete from _promise where resource_id = r.id and id = w.id;
    delete from _passed_over where id = w.id;
    l := _carry_out(r, l, p_caller, array[n], v_choices, n.shape, v_offers,
        array_fill(1, array[cardinality(v_offers)]), '{1}', '{}');
    if w.options ? 'hosts' then
        perform _hold_gang(w.id);
    end if;
    started := true;
end $$;
