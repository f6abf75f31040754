-- Preemption: whom a request that cannot start may stop, and the least of them that will do.
--
-- It may stop preemptible work of lower priority. Under fair share it may also stop that of a tenant above its
-- share, if its own tenant is below, and will still hold less for its share than the other did.
--
-- There is no cycle: priority only ever stops lower priority, and work that has just been preempted stops nobody
-- for the sake of a share. Nor does preemptible work use its priority to take its tenant above its share.

-- The leases that have been preempted, and are still there.
create or replace function _leaving(p_resource_id bigint) returns setof _running
language sql stable as $$
    select * from (select * from _running where stopped_for > 0 offset 0) told where resource_id = p_resource_id
$$;

-- The lowest priority of the preemptible work that runs, or null.
create or replace function _lowest_preemptible(r _resource) returns bigint
language plpgsql stable set enable_sort = off set jit = off as $$
begin
    return (select static from _running where resource_id = r.id and preemptible order by static limit 1);
end $$;

-- Whether a request of this priority may have anybody to stop.
create or replace function _may_preempt(r _resource, p_static bigint) returns boolean
language sql stable as $$
    select (_lowest_preemptible(r) < case when r.fair_share then 9223372036854775807 else p_static end) is true
$$;

-- The slots that tenants share: those in use, and the free ones of hosts that have a worker.
create or replace function _shared_slots(r _resource, l _ledger) returns bigint
language plpgsql stable set enable_sort = off set jit = off as $$
begin
    return coalesce(least(r.capacity, case when r.per_host is not null then l.busy + (
        select coalesce(sum(room), 0) from (
            select room from _host where resource_id = r.id and room > 0
                and (busy > 0 or exists (select from _worker where host = _host.host and expires_at > l.turn_at offset 0))
            order by busy = 0, room) open_hosts) end), l.busy);
end $$;

-- What each tenant that runs or waits will hold once the preemptions under way are done, and its fair share.
create or replace function _fair_shares(r _resource, l _ledger)
returns table (tenant text, share double precision, holds bigint, fair double precision) language sql stable as $$
    select tenant, share, holds, (select _shared_slots(r, l)) * share / sum(share) over () from (
        select tenant, coalesce(share, 1) as share, running
            - (select coalesce(sum(weight), 0) from _leaving(r.id) where tenant = _tenant.tenant)
            + (select coalesce(sum(weight), 0) from _promise where resource_id = r.id and stops and tenant = _tenant.tenant) as holds
        from _tenant where resource_id = r.id and (running > 0
            or exists (select from _tenant_queue where resource_id = r.id and tenant = _tenant.tenant offset 0))) tenants
$$;

-- Adds whom the request may stop in other tenants.
create or replace function _with_fair_rights(r _resource, l _ledger, inout p_wish _wish, p_was_preempted boolean)
language plpgsql stable as $$
declare
    v_asked bigint := p_wish.members * p_wish.weight;
begin
    with shares as (select * from _fair_shares(r, l))
    select not p_wish.shape ? 'preemptible' or own.holds + v_asked <= own.fair, (
        select jsonb_object_agg(tenant, spare) from (
            select tenant, holds - greatest(fair, (own.holds + v_asked) * share / own.share) as spare from shares) above
        where spare > 1e-9 and tenant <> own.tenant and own.holds < own.fair and not p_was_preempted)
    into p_wish.any_tenant, p_wish.spare from shares own where tenant = p_wish.tenant;
end $$;

create or replace function _is_lower(p_wish _wish, p_static bigint, p_tenant text) returns boolean
language sql immutable as $$ select p_static < p_wish.static and (p_wish.any_tenant or p_tenant = p_wish.tenant) $$;

create or replace function _may_stop(p_wish _wish, p_static bigint, p_tenant text) returns boolean
language sql immutable as $$ select _is_lower(p_wish, p_static, p_tenant) or p_wish.spare ? p_tenant $$;

-- The leases that a request may stop.
create or replace function _stoppable(p_resource_id bigint, p_wish _wish) returns setof _running
language sql stable as $$
    select * from _running
    where resource_id = p_resource_id and preemptible
        and static < case when p_wish.spare is null then p_wish.static else 9223372036854775807 end
        and _may_stop(p_wish, static, tenant)
$$;

-- What stopping these frees that a request on one host needs.
create or replace function _is_enough(
    r _resource, p_wish _wish, p_free int4multirange, p_places bigint, p_of_tenant bigint, p_of_total bigint
) returns boolean language sql immutable as $$
    select p_places > 0 and p_of_tenant <= 0 and p_of_total <= 0 and _largest_fit(p_free, r.slots_per_device) >= p_wish.weight
$$;

-- Takes victims in the order given until the request fits, and then lets off those that it can do without, the
-- last first. `victims` is null if all are not enough.
create or replace function _fewest_of(
    r _resource, p_wish _wish, inout victims _victim[], inout free int4multirange, p_places bigint, p_of_tenant bigint,
    p_of_total bigint
) language plpgsql immutable as $$
declare
    v_taken _victim[] := '{}';
    v_own bigint;
    v_victim _victim;
begin
    foreach v_victim in array victims loop
        exit when _is_enough(r, p_wish, free, p_places, p_of_tenant, p_of_total);
        continue when not v_victim.by_priority and (p_wish.spare -> v_victim.tenant)::numeric <= 1e-9;
        p_wish.spare := p_wish.spare || jsonb_strip_nulls(jsonb_build_object(
            v_victim.tenant, (p_wish.spare -> v_victim.tenant)::numeric - v_victim.weight));
        v_taken := array_prepend(v_victim, v_taken);
        free := free + v_victim.slots;
        p_places := p_places + v_victim.frees_worker::integer;
        p_of_tenant := p_of_tenant - case when v_victim.tenant = p_wish.tenant then v_victim.weight else 0 end;
        p_of_total := p_of_total - v_victim.weight;
    end loop;
    victims := case when _is_enough(r, p_wish, free, p_places, p_of_tenant, p_of_total) then '{}'::_victim[] end;
    foreach v_victim in array case when victims is null then '{}' else v_taken end loop
        v_own := case when v_victim.tenant = p_wish.tenant then v_victim.weight else 0 end;
        if _is_enough(r, p_wish, free - v_victim.slots, p_places - v_victim.frees_worker::integer, p_of_tenant + v_own,
            p_of_total + v_victim.weight)
        then
            free := free - v_victim.slots;
            p_places := p_places - v_victim.frees_worker::integer;
            p_of_tenant := p_of_tenant + v_own;
            p_of_total := p_of_total + v_victim.weight;
        else
            victims := array_append(victims, v_victim);
        end if;
    end loop;
end $$;

-- The victims with which member number p_member could start on a host, once p_chosen have gone too; and its slots.
-- `cost` is their slots, and then the slot-seconds that they lose. The best set is a knapsack problem, so this tries
-- a few orders: the youngest first, the emptiest device first, and the heaviest first up to each weight.
create or replace function _victims_on(
    r _resource, l _ledger, p_wish _wish, p_host _host, p_member integer, p_chosen _victim[],
    out victims _victim[], out slots int4multirange, out cost numeric[]
) language plpgsql stable as $$
declare
    v_open int4multirange := _open_slots(p_host, p_wish.promises);
    v_jobs bigint[] := array(select job from unnest(p_chosen));
    v_short record := _shortfalls(r, p_wish, p_member);
    v_needs _wish := p_wish;
    v_leaving record;
    v_candidates _victim[];
    v_free int4multirange;
    v_places bigint;
    v_cost numeric[];
    v_order bigint;
    v record;
begin
    select coalesce(range_agg(_running.slots) filter (where host = p_host.host), '{}') as slots,
        count(*) filter (where host = p_host.host and exists (
            select from _worker k where owner = _running.owner and _is_able(k, r.id, p_wish.shape, l.turn_at))) as places,
        coalesce(sum(weight) filter (where tenant = p_wish.tenant), 0) as own, coalesce(sum(weight), 0) as total
    into v_leaving from (
        select * from _leaving(r.id) union all select * from _running where job = any(v_jobs) and preemptible) _running;
    v_short.of_tenant := v_short.of_tenant - v_leaving.own;
    v_short.of_total := v_short.of_total - v_leaving.total;
    v_free := v_open - (p_host.held - v_leaving.slots);
    v_needs.weight := p_wish.weight + case when r.per_host is null then 0
        else _count_slots(_surplus(r, p_host) - v_leaving.slots) end;
    v_places := case when not p_wish.shape ? 'task' then 1 else v_leaving.places
        + (select coalesce(sum(greatest(_room(k, r.id), 0)), 0) from _able_workers(r.id, p_wish.shape, p_host.host, l.turn_at) k)
        - (select count(*) from unnest(p_wish.promises) where host = p_host.host and (stops or host <> '')) end;

    v_candidates := array(
        select distinct on (job) row(job, tenant,
            case when members = 1 then weight else (select sum(weight) from _running where job = near.job and preemptible) end,
            case when here then near.slots * v_open else '{}' end,
            here and exists (select from _worker k where owner = near.owner and _is_able(k, r.id, p_wish.shape, l.turn_at)),
            _is_lower(p_wish, static, tenant), admitted_at)::_victim
        from (
            select *, true as here from (select * from _running where resource_id = r.id and host = p_host.host offset 0) own
            where preemptible and _may_stop(p_wish, static, tenant)
            union all (
                select *, false from _stoppable(r.id, p_wish)
                where (v_short.of_tenant > 0 or v_short.of_total > 0) and (v_short.of_total > 0 or tenant = p_wish.tenant)
                    and stopped_for is null
                order by admitted_at desc limit 50 + p_member * p_wish.weight)) near
        where stopped_for is null and job <> all(v_jobs) order by job, here desc);

    for v_order in
        select 0 union all select -1 where r.slots_per_device is not null
        union all (select distinct weight from unnest(v_candidates)
            where (select min(weight) < max(weight) from unnest(v_candidates)) order by 1 limit 8)
    loop
        v := _fewest_of(r, v_needs, array(
            select candidate from unnest(v_candidates) candidate where v_order <= 0 or weight <= v_order
            order by v_short.of_tenant > 0 and tenant = p_wish.tenant desc, candidate.slots <> '{}' or frees_worker desc,
                case when v_order > 0 then weight end desc,
                case when v_order < 0 then (
                    select array[-count, device] from _by_device(v_free + candidate.slots, r.slots_per_device)
                    where device = lower(candidate.slots) / r.slots_per_device) end,
                admitted_at desc, job desc), v_free, v_places, v_short.of_tenant, v_short.of_total);
        continue when v.victims is null;
        select array[coalesce(sum(weight), 0), coalesce(sum(weight * extract(epoch from l.turn_at - admitted_at)), 0)]
        into v_cost from unnest(v.victims);
        if (v_cost >= cost) is not true then
            cost := v_cost;
            victims := v.victims;
            slots := _pick_slots(v.free, p_wish.weight, r.slots_per_device, v.free * p_host.held);
        end if;
    end loop;
end $$;

-- The hosts on which preemption might make room, the most promising first.
create or replace function _hosts_to_preempt(r _resource, l _ledger, p_wish _wish) returns setof _host
language plpgsql stable set enable_sort = off set jit = off as $$
begin
    if r.per_host is null or not p_wish.shape ? 'task' then
        return query select * from _hosts_to_plan(r, l, p_wish);
        return;
    end if;
    return query (
        select * from _host
        where resource_id = r.id and room >= p_wish.weight and _has_tags(tags, p_wish.tags)
            and _has_taker(r, l, p_wish.shape, host)
        order by busy = 0, room, host limit p_wish.members + 2);
    return query
    select known.* from (
        select host, sum(weight) as freed, min(weight * members) as lightest, max(admitted_at) as youngest
        from _stoppable(r.id, p_wish) group by host) stoppable,
        lateral (select * from _host where resource_id = r.id and host = stoppable.host offset 0) known
    where size >= p_wish.weight and _has_tags(tags, p_wish.tags) and upper(usable) - busy + freed >= p_wish.weight
    order by greatest(p_wish.weight - room, lightest), youngest desc, known.host;
end $$;

-- Whether the resources in a request's `also` have room for it, once these victims have left them too.
create or replace function _frees_the_rest(l _ledger, w _waiting, p_host text, p_victims _victim[]) returns boolean
language plpgsql stable as $$
declare
    v_host text := coalesce(nullif(p_host, ''), w.options ->> 'host');
    v_refusal _refusal := (_also_refusal(w, v_host, l.turn_at, false)).refusal;
begin
    return v_refusal.gate is null or (v_refusal.gate in ('slots', 'host_slots') and not exists (
        select from _also(w.options) part, _ledger_of((part.resource).id) other, lateral (
            select coalesce(sum(_hold.weight), 0) as total, coalesce(sum(_hold.weight) filter (where s.host = v_host), 0) as here
            from unnest(p_victims) victim, lateral (select * from _lease where id = victim.job offset 0) s, _hold
            where _hold.id = victim.job and _hold.resource_id = (part.resource).id) freed
        where part.weight > (part.resource).capacity - other.busy + freed.total
            or ((part.resource).per_host is not null and part.weight > _host_room(part.resource, v_host) + freed.here)));
end $$;

-- Tells the holders of these leases to stop, and why.
create or replace function _give_way(r _resource, p_ids bigint[], p_cause text, p_error text) returns void
language plpgsql as $$
begin
    insert into _mark (id, kind, data)
    select unnest(p_ids), 'give_way', jsonb_build_object('cause', p_cause, 'error', p_error) on conflict do nothing;
    perform _notify((select owner from _lease where id = told), jsonb_build_object('cancel', told))
    from unnest(p_ids) told where r.notify;
end $$;

-- The promises that bind a request that preempts: those to lower priority do not.
create or replace function _promises_to_equals(p_wish _wish) returns _promise[]
language sql immutable as $$
    select array(select promised from unnest(p_wish.promises) promised where stops or static >= p_wish.static)
$$;

-- A gang's victims are chosen host by host, so a later one may free what an earlier was chosen for. Lets those off.
create or replace function _let_off(r _resource, l _ledger, p_wish _wish, inout victims _victim[], inout promises _promise[])
language plpgsql stable as $$
declare
    v_rest _victim[];
    v_trial _promise[];
    v_promise _promise;
    v_victim _victim;
    v record;
begin
    foreach v_victim in array victims loop
        v_rest := array(select other from unnest(victims) other where job <> v_victim.job);
        v_trial := '{}';
        foreach v_promise in array promises loop
            v := _victims_on(r, l, p_wish, _host_of(r, v_promise.host), p_wish.members, v_rest);
            exit when v.victims is distinct from '{}';
            v_promise.slots := v.slots;
            v_trial := array_append(v_trial, v_promise);
        end loop;
        if cardinality(v_trial) = p_wish.members then
            victims := v_rest;
            promises := v_trial;
        end if;
    end loop;
end $$;

-- Stops work so that a request can start, and promises it the slots. Returns whether it could.
create or replace function _preempt(r _resource, l _ledger, w _waiting, p_wish _wish) returns boolean
language plpgsql as $$
declare
    v_bold _wish := p_wish;
begin
    v_bold.promises := _promises_to_equals(p_wish);
    -- Free slots that are promised to lower priority look cheapest, but are not to be had without a victim.
    return case when _preempt_beside(r, l, w, v_bold) then true
        when cardinality(v_bold.promises) < cardinality(p_wish.promises) then _preempt_beside(r, l, w, p_wish) else false end;
end $$;

-- The same, leaving alone what the wish's promises hold back.
create or replace function _preempt_beside(r _resource, l _ledger, w _waiting, p_wish _wish) returns boolean
language plpgsql as $$
declare
    v_tried text[] := '{}';
    v_chosen _victim[] := '{}';
    v_promises _promise[] := '{}';
    v_hosts _host[] := '{}';
    v_costs numeric[] := '{}';
    v_ids bigint[];
    v_host _host;
    v record;
begin
    p_wish.any_tenant := not r.fair_share;
    if r.fair_share then
        p_wish := _with_fair_rights(r, l, p_wish, w.attempt > 1 and (_last_attempt(w.id)).cause = 'preempted');
    end if;
    if p_wish.spare is null and not _is_lower(p_wish, _lowest_preemptible(r), p_wish.tenant) then
        return false;
    end if;

    for v_host in select * from _hosts_to_preempt(r, l, p_wish) loop
        continue when v_host.host = any(v_tried) or not _has_taker(r, l, p_wish.shape, v_host.host);
        v_tried := array_append(v_tried, v_host.host);
        v := _victims_on(r, l, p_wish, v_host, 1, '{}');
        continue when v.victims is null or (w.options ? 'also' and not _frees_the_rest(l, w, v_host.host, v.victims));
        v_hosts := array_append(v_hosts, v_host);
        v_costs := v_costs || array[v.cost || (v.victims[1]).job::numeric];
        exit when cardinality(v_hosts) >= 2 * p_wish.members + 8;
    end loop;
    for v_host in
        select (v_hosts[i]).* from generate_series(1, cardinality(v_hosts)) i
        order by v_costs[i][1], v_costs[i][2], v_costs[i][3] desc, i
    loop
        v := _victims_on(r, l, p_wish, v_host, cardinality(v_promises) + 1, v_chosen);
        continue when v.victims is null;
        v_chosen := v_chosen || v.victims;
        p_wish.spare := p_wish.spare || coalesce((
            select jsonb_object_agg(tenant, (p_wish.spare -> tenant)::numeric - weight)
            from (select tenant, sum(weight) as weight from unnest(v.victims) group by tenant) taken
            where p_wish.spare ? tenant), '{}');
        v_promises := array_append(v_promises, _promise_of(r, p_wish, v_host.host, v.slots, p_wish.weight, null));
        exit when cardinality(v_promises) = p_wish.members;
    end loop;
    -- With no victim of its own it takes what another's leave over, and must not just jump the queue.
    if cardinality(v_promises) < p_wish.members or (v_chosen = '{}' and not exists (
        select from _leaving(r.id) leaving, unnest(v_promises) promised
        where _may_stop(p_wish, leaving.static, leaving.tenant) and leaving.host = promised.host and leaving.slots && promised.slots))
    then
        return false;
    elsif p_wish.members > 1 and cardinality(v_chosen) between 2 and 256 / p_wish.members then
        v := _let_off(r, l, p_wish, v_chosen, v_promises);
        v_chosen := v.victims;
        v_promises := v.promises;
    end if;

    with told as (
        update _running set stopped_for = w.id
        where job = any(array(select job from unnest(v_chosen))) and preemptible returning id)
    select array_agg(id) into v_ids from told;
    perform _give_way(r, v_ids, 'preempted', format('it was preempted for request %s', w.id)),
        _make_promise(r, v_promises, false, true);
    return true;
end $$;

-- The leases that must end before a request can have what was preempted for it.
create or replace function _awaited_victims(p_resource_id bigint, p_id bigint) returns bigint[]
language plpgsql stable as $$
begin
    return array(
        select distinct job from _leaving(p_resource_id) leaving
        where (stopped_for = p_id or exists (
            select from _promise
            where resource_id = p_resource_id and id = p_id and host = leaving.host and slots && leaving.slots))
        order by job);
end $$;
