-- Resources and their settings. Each change is a turn, so it takes effect at once.

create or replace function _check_at_least(p_name text, p_value anyelement, p_least anyelement)
returns void language plpgsql as $$
begin
    if p_value < p_least then
        perform _refuse(format('%s must be at least %s, not %s', p_name, p_least, p_value));
    end if;
end $$;

-- p_given has each setting that can be reset, null unless the same call sets it.
create or replace function _check_reset(p_reset text[], p_given jsonb) returns void
language plpgsql as $$
begin
    if exists (select from unnest(p_reset) name where (p_given ? name) is not true) then
        perform _refuse(format('reset takes only these names: %s',
            (select string_agg(name, ', ' order by name) from jsonb_object_keys(p_given) name)));
    end if;
    perform _refuse(format('%s is both given and reset', name)) from unnest(p_reset) name where p_given -> name <> 'null';
end $$;

-- Settings that depend on each other.
create or replace function _check_together(r _resource) returns void
language plpgsql as $$
begin
    if r.default_time_limit > r.max_time_limit then
        perform _refuse(format('default_time_limit is %s s, which is above the max_time_limit of %s s',
            _seconds(r.default_time_limit), _seconds(r.max_time_limit)));
    elsif r.declared_hosts_only and r.per_host is null then
        perform _refuse('declared_hosts_only is for a resource with slots per host: set per_host too');
    elsif r.slots_per_device is not null and coalesce(r.per_host, r.capacity) is null then
        perform _refuse('slots_per_device is for a resource with a capacity or with slots per host');
    end if;
    perform _check_whole_devices(r, case when r.per_host is null then 'capacity' else 'per_host' end,
        coalesce(r.per_host, r.capacity));
    perform _check_whole_devices(r, 'the capacity of host ' || _quoted(host), capacity) from _host
    where resource_id = r.id and r.per_host is not null and r.slots_per_device is not null;
end $$;

-- Stores new settings and brings the queue in line with them. The caller has opened the turn.
create or replace function _configure(p_old _resource, r _resource, l _ledger) returns void
language plpgsql as $$
begin
    if (p_old.per_host is null) <> (r.per_host is null) and l.busy > 0 then
        perform _refuse(format(
            'slots of %s are in use, so it cannot change between shared and per-host slots: pause it '
            'and let them finish', _quoted(r.name)));
    end if;
    l := _fold(p_old, l);
    if r.slots_per_device is distinct from p_old.slots_per_device and l.busy + l.depth + l.parked > 0 then
        perform _refuse(format('requests hold or wait for slots of %s, so its slots_per_device cannot change: drain it first',
            _quoted(r.name)));
    end if;
    r.gates := _gates_of(r);
    l.placed := 'placement' = any(r.gates);
    update _resource set
        state = r.state, dropped = r.dropped, capacity = r.capacity, per_host = r.per_host,
        tenant_limit = r.tenant_limit, fair_share = r.fair_share, gates = r.gates,
        lease_ttl = r.lease_ttl, aging = r.aging, interactive_bonus = r.interactive_bonus,
        verification_bonus = r.verification_bonus, unblock_bonus = r.unblock_bonus,
        unblock_cap = r.unblock_cap, max_depth = r.max_depth, queue_timeout = r.queue_timeout,
        key_ttl = r.key_ttl, notify = r.notify, backend = r.backend, model = r.model,
        location = r.location, metadata = r.metadata, backfill = r.backfill, slots_per_device = r.slots_per_device,
        default_time_limit = r.default_time_limit, max_time_limit = r.max_time_limit,
        declared_hosts_only = r.declared_hosts_only, declared_tenants_only = r.declared_tenants_only, budget = r.budget
    where id = r.id and r is distinct from p_old;
    if (r.per_host, r.slots_per_device, r.declared_hosts_only)
        is distinct from (p_old.per_host, p_old.slots_per_device, p_old.declared_hosts_only)
    then
        perform _measure_hosts(r);
    end if;
    if r.budget is distinct from p_old.budget then  -- a lane that names it no longer speaks for those that do not
        update _lane set awaits = l.awake where resource_id = r.id and awaits like 'budget/%';
    end if;
    if (r.aging, r.interactive_bonus, r.verification_bonus, r.unblock_bonus, r.unblock_cap, r.fair_share, r.budget)
        is distinct from (p_old.aging, p_old.interactive_bonus, p_old.verification_bonus,
            p_old.unblock_bonus, p_old.unblock_cap, p_old.fair_share, p_old.budget)
    then
        perform _rerank(r), _line_up_again(r, l);
    end if;
    if 'tenants' = any(r.gates) and 'tenants' <> all(p_old.gates) then
        perform _recount_tenants(r, l);
    elsif 'tenants' = any(p_old.gates) and 'tenants' <> all(r.gates) then
        update _tenant set running = 0, virtual_time = 0 where resource_id = r.id;
    end if;
    perform _advance(r, case when r is distinct from p_old then _wake_all(l) else l end);
end $$;

-- A resource's settings before any are given.
create or replace function _default_settings(p_id bigint, p_name text) returns _resource
language sql immutable as $$
    select jsonb_populate_record(null::_resource, jsonb_build_object('id', p_id, 'name', p_name) || '{
        "state": "available", "dropped": false, "fair_share": false, "gates": [], "aging": "1 second",
        "interactive_bonus": 100, "verification_bonus": 200, "unblock_bonus": 50, "unblock_cap": 500,
        "key_ttl": "7 days", "notify": true, "metadata": {}, "backfill": false, "declared_hosts_only": false,
        "declared_tenants_only": false}')
$$;

-- Creates the resource, or updates the settings that are given. `reset` names settings to put back
-- to their defaults.
create or replace function register_resource(
    name text, capacity integer default null, unlimited boolean default null,
    per_host integer default null, tenant_limit integer default null, fair_share boolean default null,
    lease_ttl interval default null, aging interval default null, strict_priority boolean default null,
    interactive_bonus integer default null, verification_bonus integer default null,
    unblock_bonus integer default null, unblock_cap integer default null, max_depth bigint default null,
    queue_timeout interval default null, key_ttl interval default null, notify boolean default null,
    backend text default null, model text default null, location text default null,
    metadata jsonb default null, state text default null, reset text[] default null,
    create_only boolean default false, rate text default null, burst numeric default null,
    adaptive boolean default null, tenant_rate text default null, backfill boolean default null,
    slots_per_device integer default null, default_time_limit interval default null, max_time_limit interval default null,
    declared_hosts_only boolean default null, declared_tenants_only boolean default null, budget text default null
) returns void language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    v_is_new boolean;
    v_given constant jsonb := jsonb_build_object(
        'per_host', per_host, 'tenant_limit', tenant_limit, 'fair_share', fair_share,
        'lease_ttl', lease_ttl, 'aging', aging, 'interactive_bonus', interactive_bonus,
        'verification_bonus', verification_bonus, 'unblock_bonus', unblock_bonus,
        'unblock_cap', unblock_cap, 'max_depth', max_depth, 'queue_timeout', queue_timeout,
        'key_ttl', key_ttl, 'notify', notify, 'backend', backend, 'model', model, 'location', location,
        'backfill', backfill, 'slots_per_device', slots_per_device, 'default_time_limit', default_time_limit,
        'max_time_limit', max_time_limit, 'declared_hosts_only', declared_hosts_only,
        'declared_tenants_only', declared_tenants_only, 'budget', budget);
    v record;
    r _resource;
begin
    perform _check_name('the resource''s name', name),
        _check_at_least('capacity', capacity, 1),
        _check_at_least('per_host', per_host, 1),
        _check_at_least('tenant_limit', tenant_limit, 1),
        _check_at_least('unblock_cap', unblock_cap, 0),
        _check_at_least('max_depth', max_depth, 0::bigint),
        _check_at_least('lease_ttl', lease_ttl, '1 millisecond'),
        _check_at_least('aging', aging, '1 microsecond'),
        _check_at_least('queue_timeout', queue_timeout, '1 millisecond'),
        _check_at_least('key_ttl', key_ttl, '1 millisecond'),
        _check_at_least('slots_per_device', slots_per_device, 1),
        _check_at_least('default_time_limit', default_time_limit, '1 millisecond'),
        _check_at_least('max_time_limit', max_time_limit, '1 millisecond'),
        _check_name('backend', coalesce(backend, '-')),
        _check_name('model', coalesce(model, '-')),
        _check_name('location', coalesce(location, '-')),
        _checked_options('job', jsonb_build_object('metadata', metadata)),
        _check_reset(reset, v_given || jsonb_build_object(
            'metadata', metadata, 'rate', rate, 'burst', burst, 'adaptive', adaptive, 'tenant_rate', tenant_rate));
    if unlimited and capacity is not null then
        perform _refuse('a resource has a capacity or is unlimited, not both');
    elsif strict_priority and aging is not null then
        perform _refuse('a resource has aging or strict priority, not both');
    elsif state not in ('available', 'paused', 'draining') then
        perform _refuse(format('state must be available, paused or draining, not %s', _quoted(state)));
    elsif greatest(lease_ttl, aging, queue_timeout, key_ttl) > '100 years' then
        perform _refuse('lease_ttl, aging, queue_timeout and key_ttl must be at most 100 years');
    elsif greatest(default_time_limit, max_time_limit) > '50 years' then
        perform _refuse('default_time_limit and max_time_limit must be at most 50 years');
    elsif budget is not null then
        perform _find_budget(budget);
    end if;

    select * into r from _resource where _resource.name = name;
    if not found then
        insert into _resource select * from _default_settings(nextval('_resource_id'), name)
        on conflict do nothing returning * into r;
        if found then
            insert into _ledger (resource_id) values (r.id);
            v_is_new := true;
        end if;
    end if;
    v := _open((select _resource.id from _resource where _resource.name = name));
    r := v.r;
    if v_is_new or r.dropped then
        r := _default_settings(r.id, name);
        r.capacity := case when num_nonnulls(per_host, tenant_limit, rate, tenant_rate, budget) = 0
            and adaptive is not true then 1 end;
    elsif create_only then
        if capacity is distinct from r.capacity and capacity is not null then
            perform _refuse(format('resource %s already exists with capacity %s, not %s',
                _quoted(name), coalesce(r.capacity::text, 'unlimited'), capacity), 'CO007');
        end if;
        return;
    end if;

    r := jsonb_populate_record(r, coalesce((
        select jsonb_object_agg(key, to_jsonb(_default_settings(r.id, name)) -> key)
        from unnest(reset) key), '{}') || jsonb_strip_nulls(v_given));
    r.state := coalesce(state, r.state);
    r.metadata := coalesce(nullif(metadata, 'null'), r.metadata);
    r.capacity := case when unlimited then null
        else coalesce(capacity, r.capacity, case when not unlimited then 1 end) end;
    r.aging := case when strict_priority then null when not strict_priority
        then coalesce(r.aging, (_default_settings(r.id, name)).aging) else r.aging end;
    perform _check_together(r), _register_rates(v.l, rate, burst, adaptive, tenant_rate, reset);
    perform _configure(v.r, r, v.l);
end $$;

create or replace function pause(resource text) returns void
language plpgsql security definer set search_path from current as $$
begin
    perform register_resource((_find_resource(resource)).name, state => 'paused');
end $$;

create or replace function resume(resource text) returns void
language plpgsql security definer set search_path from current as $$
begin
    perform register_resource((_find_resource(resource)).name, state => 'available');
end $$;

create or replace function drain(resource text) returns void
language plpgsql security definer set search_path from current as $$
begin
    perform register_resource((_find_resource(resource)).name, state => 'draining');
end $$;

-- A job from a transaction that is still open is not lost: it is served, and the resource stays
-- in the views until then.
create or replace function drop_resource(resource text) returns void
language plpgsql security definer set search_path from current as $$
declare
    v record := _open((_find_resource(resource)).id);
    r _resource := v.r;
    l _ledger := _fold(r, v.l);
begin
    if resource = 'default' then
        perform _refuse('the resource "default" cannot be dropped');
    elsif l.busy + l.depth + l.parked > 0 or l.linked then
        perform _refuse(format('resource %s is in use (%s slots held, %s requests waiting): drain it first',
            _quoted(resource), l.busy, l.depth + l.parked));
    end if;
    delete from _host where resource_id = r.id;
    delete from _tenant where resource_id = r.id;
    delete from _passed_over where resource_id = r.id;
    perform _drop_rates(r.id);
    r.dropped := true;
    r.state := 'available';
    perform _configure(v.r, r, l);
end $$;

create or replace function resource_for(backend text, model text) returns text
language sql stable security definer set search_path from current as $$
    select r.name from _resource r
    where r.backend = resource_for.backend and r.model = resource_for.model and not r.dropped
    order by r.name limit 1
$$;

-- Any call declares the tenant, unless `declared` is false: that forgets its limit and share too.
create or replace function set_tenant(
    resource text, tenant text, slot_limit integer default null, share numeric default null,
    reset text[] default null, declared boolean default null
) returns void language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    v record := _open((_find_resource(resource)).id);
    l _ledger := v.l;
begin
    perform _check_name('tenant', tenant), _check_at_least('slot_limit', slot_limit, 1),
        _check_reset(reset, jsonb_build_object('slot_limit', slot_limit, 'share', share));
    if share not between 0.000001 and 1000000000 then
        perform _refuse(format('share must be from 0.000001 to 1000000000, not %s', share));
    elsif not declared then
        perform _refuse('a tenant that is not declared has no slot_limit or share') where num_nonnulls(slot_limit, share) > 0;
        reset := '{slot_limit,share}';
    end if;
    insert into _tenant (resource_id, tenant, slot_limit, share, declared, virtual_time, accrued_at)
    values (l.resource_id, tenant, slot_limit, share, nullif(declared is not false, false), l.virtual_time, l.turn_at)
    on conflict on constraint _tenant_pkey do update set
        declared = excluded.declared,
        slot_limit = coalesce(slot_limit, case when 'slot_limit' = any(reset) then null else _tenant.slot_limit end),
        share = coalesce(share, case when 'share' = any(reset) then null else _tenant.share end),
        virtual_time = _virtual_time(_tenant, l.turn_at), accrued_at = l.turn_at;
    perform _configure(v.r, v.r,
        _wake(l, array[_condition('tenant', tenant), 'size/' || _condition('tenant', tenant)]));
end $$;

do $$
begin
    if not exists (select from _resource where name = 'default') then
        insert into _resource select * from _default_settings(nextval('_resource_id'), 'default');
        insert into _ledger (resource_id) values (currval('_resource_id'));
    end if;
end $$;
