-- Tenant limits and weighted fair share. Tenants are counted only on resources that use either.
--
-- Under fair share each tenant has a virtual time: the slot-seconds it has used, divided by its
-- share. The next slot goes to the lowest. Time is charged as it passes, so long jobs cost more
-- than short ones without anyone having to estimate them.

create or replace function _tenant_limit(r _resource, t _tenant) returns integer
language sql immutable
return case when t.tenant <> '' then coalesce(t.slot_limit, r.tenant_limit) end;

create or replace function _virtual_time(t _tenant, p_now timestamptz) returns double precision
language sql immutable as $$
    select t.virtual_time + t.running * _seconds(p_now - t.accrued_at) / coalesce(t.share, 1)
$$;

create or replace function _tenant_is_open(
    r _resource, t _tenant, p_weight integer, p_now timestamptz, p_closed text[]
) returns boolean language sql immutable as $$
    select t.tenant <> all(p_closed) and (t.blocked_until is null or t.blocked_until <= p_now)
        and (_tenant_limit(r, t) >= greatest(t.running + 1, p_weight)) is not false
$$;

-- The mean run time, as the best guess at how much longer a running request will take.
create or replace function _typical_run(l _ledger) returns double precision
language sql immutable
as $$ select case when l.total_run > 0 then l.total_run / l.runs else 1 end $$;

create or replace function _count_tenant(
    r _resource, inout l _ledger, p_tenant text, p_waiting bigint, p_running bigint
) language plpgsql as $$
declare
    v_tenant text := coalesce(p_tenant, '');
    v_floor double precision := '-infinity';
    v_lag double precision := 0;
    v_time double precision;
begin
    if r.fair_share and p_waiting > 0 then
        perform from _tenant where resource_id = r.id and tenant = v_tenant and waiting > 0;
        if not found then
            -- A returning tenant starts level with the active ones: being away earns no credit.
            l.virtual_time := greatest(l.virtual_time, least(
                (select min(_virtual_time(a, l.turn_at)) from _tenant a
                 where resource_id = r.id and running > 0),
                (select min(virtual_time) from _tenant
                 where resource_id = r.id and waiting > 0 and running = 0)));
            v_floor := l.virtual_time;
        end if;
    elsif r.fair_share and p_running > 0 then
        -- Nor does being held by another gate. A tenant that could run never lags this far.
        v_floor := l.virtual_time;
        v_lag := coalesce(r.capacity, l.busy) * _typical_run(l);
    end if;
    update _tenant a set
        waiting = waiting + p_waiting,
        running = running + p_running,
        virtual_time = case when r.fair_share
            then greatest(_virtual_time(a, l.turn_at), v_floor - v_lag / coalesce(share, 1)) else 0 end,
        accrued_at = l.turn_at,
        blocked_until = null
    where resource_id = r.id and tenant = v_tenant
    returning virtual_time into v_time;
    if not found then
        insert into _tenant (resource_id, tenant, waiting, running, virtual_time, accrued_at)
        values (r.id, v_tenant, p_waiting, p_running, l.virtual_time, l.turn_at);
    elsif p_waiting < 0 and p_running > 0 then
        l.virtual_time := greatest(l.virtual_time, v_time);
    end if;
end $$;

-- Makes the counts agree with lanes and leases, when counting starts or a ledger is repaired.
create or replace function _recount_tenants(r _resource, l _ledger) returns void
language plpgsql as $$
begin
    update _tenant a
    set waiting = 0, running = 0, virtual_time = _virtual_time(a, l.turn_at), accrued_at = l.turn_at
    where resource_id = r.id;
    insert into _tenant (resource_id, tenant, waiting, running, virtual_time, accrued_at)
    select r.id, tenant, sum(waiting), sum(running), l.virtual_time, l.turn_at from (
        select tenant, depth as waiting, 0 as running from _lane where resource_id = r.id
        union all
        select coalesce(tenant, ''), 0, weight from _holdings(r.id)) counts
    group by tenant
    on conflict (resource_id, tenant) do update
        set waiting = excluded.waiting, running = excluded.running;
end $$;

-- A tenant that is idle, has no settings and owes nothing is the same as one never seen.
create or replace function _forget_idle_tenants(r _resource, l _ledger) returns void
language plpgsql as $$
begin
    delete from _tenant
    where resource_id = r.id and waiting = 0 and running = 0 and slot_limit is null and share is null
        and (virtual_time <= l.virtual_time or accrued_at < l.turn_at - interval '1 day');
end $$;

create or replace function _tenant_refusal(r _resource, p_tenant text, p_weight integer)
returns _refusal language plpgsql stable as $$
declare
    t _tenant;
begin
    select * into t from _tenant where resource_id = r.id and tenant = p_tenant;
    t.tenant := p_tenant;
    if coalesce(t.running, 0) + p_weight > _tenant_limit(r, t) then
        return row('tenant_limit', 'tenant', format(
            'tenant %s holds %s of the %s slots of %s that it may use', _quoted(p_tenant),
            coalesce(t.running, 0), _tenant_limit(r, t), _quoted(r.name)), null)::_refusal;
    end if;
    return null;
end $$;

-- The best lane of the tenant whose turn it is. Idle tenants come off an index in order; those
-- with running requests, at most one per slot, are brought up to date here. Each running request is
-- charged one typical run in advance, or one tenant would take every slot that came free at once.
create or replace function _fair_lane(
    r _resource, l _ledger, p_offers _offer[], p_passed bigint[], p_closed_hosts text[],
    p_closed_tenants text[]
) returns _lane[] language plpgsql stable as $$
declare
    v_best _lane;
    v_time double precision := '-infinity';
    v_tenant text := '';
    t _tenant;
    n _lane;
begin
    loop  -- one at a time: the first nearly always has a lane
        select * into t from _tenant
        where resource_id = r.id and waiting > 0 and running = 0 and (virtual_time, tenant) > (v_time, v_tenant)
        order by virtual_time, tenant limit 1;
        v_time := coalesce(t.virtual_time, 'infinity');
        exit when not found;
        v_best := _tenant_lane(r, l, t, p_offers, p_passed, p_closed_hosts, p_closed_tenants);
        exit when v_best.id is not null;
        v_tenant := t.tenant;
    end loop;
    foreach t in array array(
        select a from (
            select a, tenant, _virtual_time(a, l.turn_at) + running * _typical_run(l) / coalesce(share, 1) as time
            from _tenant a where resource_id = r.id and running > 0 and waiting > 0 offset 0) busy
        where time < v_time order by time, tenant)
    loop
        n := _tenant_lane(r, l, t, p_offers, p_passed, p_closed_hosts, p_closed_tenants);
        if n.id is not null then
            return array[n];
        end if;
    end loop;
    return case when v_best.id is null then '{}' else array[v_best] end;
end $$;

create or replace function _tenant_lane(
    r _resource, l _ledger, t _tenant, p_offers _offer[], p_passed bigint[], p_closed_hosts text[],
    p_closed_tenants text[]
) returns _lane language plpgsql stable as $$
begin
    if not _tenant_is_open(r, t, 1, l.turn_at, p_closed_tenants) then
        return null;
    elsif p_offers is null then  -- a plan without the search for a taker starts in half the time
        return (
            select n from _open_lanes(r, l.generation, null, '{}', '{}') n
            where n.fair and n.tenant = t.tenant and (n.weight <= _tenant_limit(r, t)) is not false
            order by n.rank, n.head_at, n.head_id limit 1);
    end if;
    return (
        select n from _open_lanes(r, l.generation, p_offers, p_passed, p_closed_hosts) n
        where n.fair and n.tenant = t.tenant and (n.weight <= _tenant_limit(r, t)) is not false
        order by n.rank, n.head_at, n.head_id limit 1);
end $$;
