-- The gate of tenants' limits. It counts what each tenant holds, on resources that have a limit or fair
-- share, and keeps the virtual times that gates/fair_share.sql explains. Under declared_tenants_only it refuses
-- other tenants' requests, and gives no slot to those that wait already or that a turn makes.

create or replace function _tenants_settings(r _resource) returns text[]
language plpgsql stable as $$
begin
    return case when r.tenant_limit is not null or r.fair_share or r.declared_tenants_only
        or exists (select from _tenant where resource_id = r.id and slot_limit is not null) then array['tenants'] end;
end $$;

-- A declared name that differs in case and punctuation, or within two neighbouring letters.
create or replace function _near_tenant(r _resource, p_tenant text) returns text
language plpgsql stable as $$
declare
    v_typed constant text := regexp_replace(lower(p_tenant), '[-_. ]', '', 'g');
begin
    return (
        select tenant from (select tenant from _tenant where resource_id = r.id and declared limit 10000) known,
            regexp_replace(lower(tenant), '[-_. ]', '', 'g') name, lateral (
                select greatest(length(name), length(v_typed)) - least(length(name), length(v_typed),
                    count(*) filter (where left(name, i) = left(v_typed, i))
                        + count(*) filter (where right(name, i) = right(v_typed, i))) as differing
                from generate_series(1, least(length(name), length(v_typed))) i) compared
        where abs(length(name) - length(v_typed)) <= 2 and differing <= least(2, length(name) / 2)
        order by differing, tenant limit 1);
end $$;

create or replace function _undeclared_reason(r _resource, p_tenant text) returns text
language sql stable as $$
    select format('%s is only for declared tenants, and %s', _quoted(r.name), case when p_tenant is null
        then 'the request names no tenant' else format('tenant %s is not declared', _quoted(p_tenant)) end)
$$;

create or replace function _tenants_check(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
declare
    v_tenant constant text := p_options ->> 'tenant';
begin
    if r.declared_tenants_only
        and not exists (select from _tenant where resource_id = r.id and tenant = v_tenant and declared)
    then  -- a workspace must not learn the names of others
        perform _refuse(concat(_undeclared_reason(r, v_tenant), case when not _is_workspace(v_tenant)
            then ': did you mean ' || to_json(_near_tenant(r, v_tenant))::text || '?' end));
    end if;
end $$;

-- For a job that is retried by hand.
create or replace function _check_still_declared(h _history) returns void
language plpgsql as $$
begin
    perform _tenants_check(r, 'job', h.options) from _resource r
    where r.declared_tenants_only and (r.id = h.resource_id or h.options -> 'also' ? r.name);
end $$;

-- Null: no limit, as for requests without a tenant.
create or replace function _tenant_limit(r _resource, p_tenant text) returns integer
language plpgsql stable as $$
begin
    return case when p_tenant <> '' then coalesce(
        (select slot_limit from _tenant where resource_id = r.id and tenant = p_tenant), r.tenant_limit) end;
end $$;

-- An undeclared tenant's room is below its size of 0, since any request may pass a limit that has all its room.
create or replace function _tenants_allow(r _resource, l _ledger, p_lanes _front[], p_hosts text[], p_admitting boolean)
returns _limit[] language plpgsql as $$
begin
    return array(
        select row('tenants', 'group', places, null, null, most - coalesce(known.running, 0) - (most = 0)::integer, most,
            _condition('tenant', n.tenant))::_limit
        from (select tenant, array_agg(ordinality) as places from unnest(p_lanes) with ordinality group by 1) n
        left join lateral (select * from _tenant where resource_id = r.id and tenant = n.tenant offset 0) known on true
        cross join lateral (select case when r.declared_tenants_only and known.declared is null then 0
            when n.tenant <> '' then coalesce(known.slot_limit, r.tenant_limit) end) allowed (most)
        where most is not null);
end $$;

create or replace function _tenants_refuse(
    r _resource, inout l _ledger, w _waiting, p_host text, x _limit, p_admitting boolean, out refusal _refusal
) language plpgsql as $$
begin
    if x.size = 0 then
        refusal := row('tenant', 'group', _undeclared_reason(r, w.options ->> 'tenant'), null);
        return;
    end if;
    refusal := row('tenant_limit', 'group', format('tenant %s holds %s of the %s slots of %s that it may use',
        _quoted(w.options ->> 'tenant'), x.size - x.room, x.size, _quoted(r.name)), null);
end $$;

create or replace function _tenants_charge(r _resource, inout l _ledger, inout choices _choice[])
language plpgsql as $$
declare
    v_floor double precision := l.virtual_time;
    v_lag double precision := _greatest_lag(r, l);
    v_now timestamptz := l.turn_at;
begin
    with counted as (
        insert into _tenant (resource_id, tenant, running, virtual_time, accrued_at)
        select r.id, coalesce(options ->> 'tenant', ''), sum(weight), v_floor, v_now from unnest(choices) group by 2
        on conflict (resource_id, tenant) do update set
            running = _tenant.running + excluded.running, accrued_at = v_now,
            virtual_time = case when r.fair_share then _fair_standing(_tenant, v_now, v_floor, v_lag) else 0 end
        returning virtual_time)
    select greatest(v_floor, max(virtual_time)) into l.virtual_time from counted;
end $$;

create or replace function _tenants_settle(r _resource, inout l _ledger, p_ended _ended[])
language plpgsql as $$
declare
    v_now timestamptz := l.turn_at;
    v record;
begin
    with counted as (
        update _tenant set running = _tenant.running - ended.weight, accrued_at = v_now,
            virtual_time = case when r.fair_share then _virtual_time(_tenant, v_now) else 0 end
        from (
            select coalesce(options ->> 'tenant', '') as tenant, sum(weight) as weight
            from unnest(p_ended) where token is not null group by 1) ended
        where _tenant.ctid = (select ctid from _tenant where resource_id = r.id and tenant = ended.tenant)
        returning _tenant.tenant, _tenant.running)
    select array_agg(_condition('tenant', tenant)) as conditions, array_agg(tenant) filter (where running = 0) as idle
    into v from counted;
    l := _wake(l, v.conditions);
    if r.fair_share and v.idle is not null then
        l := _after_service(r, l, v.idle);
    end if;
end $$;

-- Makes the counts agree with the leases, when counting starts or a ledger is repaired.
create or replace function _recount_tenants(r _resource, l _ledger) returns void
language plpgsql as $$
begin
    update _tenant set running = 0, virtual_time = _virtual_time(_tenant, l.turn_at), accrued_at = l.turn_at
    where resource_id = r.id;
    insert into _tenant (resource_id, tenant, running, virtual_time, accrued_at)
    select r.id, coalesce(tenant, ''), sum(weight), l.virtual_time, l.turn_at from _holdings(r.id) group by 2
    on conflict (resource_id, tenant) do update set running = excluded.running;
    perform _line_up_again(r, l);
end $$;

-- A tenant that is idle, is not declared and owes nothing is the same as one never seen.
create or replace function _forget_idle_tenants(r _resource, l _ledger) returns void
language plpgsql as $$
begin
    delete from _tenant
    where resource_id = r.id and running = 0 and declared is null
        and (virtual_time <= l.virtual_time or accrued_at < l.turn_at - interval '1 day')
        and not exists (select from _tenant_queue where resource_id = r.id and tenant = _tenant.tenant);
end $$;
