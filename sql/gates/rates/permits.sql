-- What a holder tells and asks of its resources' rates: further permits, successes and backpressure.

-- An attempt that ends in backpressure is not spent. Without a Retry-After it pauses briefly.
create or replace function _backpressure_ending(p_ending _ending) returns _ending
language plpgsql as $$
declare
    v_now timestamptz := _now();
begin
    p_ending.state := 'interrupted';
    p_ending.spend := false;
    p_ending.delay := coalesce(p_ending.delay, _seconds(_retry_after(p_ending.result ->> 'retry_after', v_now) - v_now),
        0.5 + random() / 2);
    return p_ending;
end $$;

-- The buckets that stand for the provider's key, and so take the feedback: the tenant's if that
-- is adaptive or the only one, else the resource's and the workspace's copy of it.
create or replace function _learners(r _resource, p_options jsonb) returns _rate[]
language plpgsql stable as $$
declare
    v_rates _rate[] := _rates_of(r, p_options);
begin
    return case when (v_rates[1]).per_tenant is not true or cardinality(v_rates) = 1 then v_rates
        when (v_rates[1]).adaptive then v_rates[:1] else v_rates[2:] end;
end $$;

create or replace function _after_success(
    p_rate _rate, inout bucket _bucket, p_latency double precision, p_now timestamptz
) language plpgsql stable as $$
begin
    bucket.successes := bucket.successes + 1;
    bucket.latency := round((0.8 * coalesce(bucket.latency, p_latency) + 0.2 * p_latency)::numeric, 9);
    if p_now >= bucket.changed_at + interval '1 second' and (bucket.blocked_until > p_now) is not true
        and bucket.successes - bucket.successes_at_change >= bucket.learned and bucket.learned < p_rate.max_rate
    then
        bucket.learned := least(p_rate.max_rate,
            bucket.learned + case when bucket.decreased_at is null then bucket.learned else p_rate.step end);
        bucket.changed_at := p_now;
        bucket.successes_at_change := bucket.successes;
    end if;
end $$;

-- Only a call permitted after the last decrease halves the rate again. The others belong to the
-- burst that caused it, and with many hosts would drive the rate to its minimum.
create or replace function _after_backpressure(
    p_rate _rate, inout bucket _bucket, p_permitted_at timestamptz, p_retry_at timestamptz, p_now timestamptz,
    p_may_halve boolean default true
) language plpgsql stable as $$
begin
    bucket.backpressures := bucket.backpressures + 1;
    bucket.blocked_until := greatest(bucket.blocked_until, p_retry_at);
    if p_rate.adaptive and p_may_halve and (p_permitted_at <= bucket.decreased_at) is not true then
        bucket.learned := greatest(p_rate.min_rate, bucket.learned / 2);
        bucket.levels := bucket.levels || jsonb_build_object('adaptive', least((bucket.levels -> 'adaptive')::numeric, 0));
        bucket.decreased_at := p_now;
        bucket.changed_at := p_now;
        bucket.successes_at_change := bucket.successes;
    end if;
end $$;

-- For calls of these tenants, with these latencies. Returns whether a rate rose.
create or replace function _learn_success(
    r _resource, p_tenants text[], p_latencies double precision[], p_now timestamptz
) returns boolean language plpgsql as $$
declare
    v_rose boolean := false;
    v_before double precision;
    v_latency double precision;
    v record;
    v_rate _rate;
    v_bucket _bucket;
begin
    for v in
        select tenant, array_agg(latency) as latencies from unnest(p_tenants, p_latencies) calls (tenant, latency)
        group by tenant
    loop
        foreach v_rate in array _learners(r, jsonb_build_object('tenant', v.tenant)) loop
            exit when not v_rate.adaptive;
            v_bucket := _bucket_now(v_rate, v_rate.tenant, p_now);
            v_before := v_bucket.learned;
            foreach v_latency in array v.latencies loop
                v_bucket := _after_success(v_rate, v_bucket, v_latency, p_now);
            end loop;
            v_rose := v_rose or v_bucket.learned > v_before;
            perform _save_bucket(v_bucket);
        end loop;
    end loop;
    return v_rose;
end $$;

create or replace function _learn_backpressure(
    r _resource, p_options jsonb, p_permitted_at timestamptz, p_retry_at timestamptz, p_now timestamptz
) returns void language plpgsql as $$
declare
    v_rate _rate := (_learners(r, p_options))[1];
begin
    if not v_rate.per_tenant and _is_workspace(p_options ->> 'tenant') then
        perform _backpressure_for_workspace(v_rate, p_options ->> 'tenant', p_permitted_at, p_retry_at, p_now);
    elsif v_rate.resource_id is not null then
        perform _save_bucket(_after_backpressure(v_rate, _bucket_now(v_rate, v_rate.tenant, p_now), p_permitted_at,
            p_retry_at, p_now));
    end if;
end $$;

-- Locks the ledgers of a lease's resources that have a rate, or of the one named. The lease cannot
-- end while one of them is held. `s` is null if the token does not hold it.
create or replace function _open_paced(
    p_id bigint, p_token bigint, p_resource text, out s _lease, out paced _resource[]
) language plpgsql as $$
declare
    v_held _resource[];
begin
    select * into s from _lease where id = p_id and token = p_token;
    if not found then
        return;
    end if;
    perform _require_capability(s.options, 'rate.acquire');
    v_held := array(
        select r from _resource r
        where r.id = any(s.resource_id || array(select resource_id from _hold where id = p_id))
            and (r.name <> p_resource) is not true);
    if v_held = '{}' then
        perform _refuse(format('request %s does not hold the resource %s', p_id, _quoted(p_resource)));
    end if;
    perform _lock_ledgers(array(
        select held.id from unnest(v_held) held where _bucket_names(held, s.options) <> '{}'));
    paced := array(
        select r from _resource r
        where r.id = any(array(select id from unnest(v_held))) and _bucket_names(r, s.options) <> '{}'
            and _try_ledger(r.id)
        order by r.id);
    select * into s from _lease where id = p_id and token = p_token;
end $$;

-- Notes a lease's permit or report. Returns the time of its latest permit.
create or replace function _note_permit(
    s _lease, r _resource, p_charged jsonb, p_permitted_at timestamptz, p_reported boolean
) returns timestamptz language plpgsql as $$
begin
    insert into _permit
    values (s.id, r.id, p_charged, coalesce(p_permitted_at, s.admitted_at), coalesce(p_reported, false), true)
    on conflict (id, resource_id) do update set
        charged = _add_amounts(_permit.charged, p_charged), permitted_at = coalesce(p_permitted_at, _permit.permitted_at),
        reported = coalesce(p_reported, _permit.reported), further = true
    returning permitted_at into p_permitted_at;
    return p_permitted_at;
end $$;

-- Keeps a refused holder's place until a second after its permit is due, so that neither admissions
-- nor cheaper permits can starve it. A workspace keeps the others waiting only within its minute.
create or replace function _await_permit(
    s _lease, r _resource, p_rate _rate, p_place bigint, p_call_id uuid, p_options jsonb,
    p_due timestamptz, p_now timestamptz
) returns void language plpgsql as $$
declare
    v_until timestamptz := p_due + interval '1 second';
    v_bucket _bucket;
begin
    if p_rate.tenant = '' and _is_workspace(s.options ->> 'tenant') then
        v_bucket := _with_minute(_workspace_copy(p_rate, s.options ->> 'tenant', p_now), p_now);
        perform _save_bucket(v_bucket);
        v_until := least(v_until, v_bucket.minute_ends_at);
    end if;
    delete from _permit_wait where id = s.id and lapses_at <= p_now;
    insert into _permit_wait values (
        r.id, p_rate.tenant, coalesce(p_place, nextval('_permit_place')), s.id, p_call_id, p_options, v_until);
    v_bucket := _bucket_now(p_rate, p_rate.tenant, p_now);
    v_bucket.awaited_until := greatest(v_bucket.awaited_until, v_until);
    perform _save_bucket(v_bucket), _note_permit(s, r, '{}', null, null);
end $$;

create or replace function take_permit(
    id bigint, token bigint, cost jsonb default null, resource text default null, call_id uuid default null,
    out status text, out wait double precision, out permitted_at timestamptz, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v record;
    s _lease;
    r _resource;
    v_options jsonb;
    v_now timestamptz;
    v_place bigint;
    v_refusal _refusal;
    v_rate _rate;
begin
    perform _check_amounts('cost', coalesce(cost, '{}'));
    v := _open_paced(id, token, resource);
    s := v.s;
    details := '{}';
    if s.options ? 'tenant' then
        -- Once its workspace's minute is over, what waits for admission goes first.
        perform _take_turn(_bucket.resource_id) from unnest(v.paced) paced_resource
        join _bucket on _bucket.resource_id = paced_resource.id and _bucket.tenant = s.options ->> 'tenant'
            and _bucket.minute_ends_at <= _now();
        if found then
            select * into s from _lease where _lease.id = id and _lease.token = token;
        end if;
    end if;
    if s.id is null then
        status := 'lease_lost';
        return;
    end if;
    v_now := _now();
    v_options := jsonb_strip_nulls(jsonb_build_object('cost', cost, 'tenant', s.options -> 'tenant'));
    perform _rates_check(paced_resource, null, v_options) from unnest(v.paced) paced_resource;
    with left_line as (
        delete from _permit_wait where _permit_wait.id = id and _permit_wait.call_id is not distinct from call_id
        returning _permit_wait.*)
    select min(place) into v_place from left_line where lapses_at > v_now;

    foreach r in array v.paced loop
        foreach v_rate in array _rates_of(r, v_options) loop
            v_refusal := _bucket_refusal(r, v_rate, v_options, v_now, v_place);
            continue when v_refusal.gate is null;
            perform _await_permit(s, r, v_rate, v_place, call_id, v_options, v_refusal.retry_at, v_now);
            status := 'wait';
            wait := _seconds(v_refusal.retry_at - v_now);
            details := jsonb_build_object('gate', v_refusal.gate, 'reason', v_refusal.reason);
            return;
        end loop;
    end loop;
    perform _note_permit(s, paced_resource,
        _estimates(v_options, _draw(paced_resource, array[v_options], v_now, false)), v_now, false)
    from unnest(v.paced) paced_resource;
    if v_place is not null then  -- what was promised to it may have been more
        perform _send_wake(_condition('rate', s.options ->> 'tenant'), paced_resource.id) from unnest(v.paced) paced_resource;
    end if;
    status := 'granted';
    wait := 0;
    permitted_at := v_now;
end $$;

create or replace function report_success(
    id bigint, token bigint, latency interval default null, resource text default null,
    out status text, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v record;
    s _lease;
    r _resource;
    v_permitted_at timestamptz;
begin
    perform _check_at_least('latency', latency, '0');
    v := _open_paced(id, token, resource);
    s := v.s;
    details := '{}';
    status := case when s.id is null then 'lease_lost' else 'recorded' end;
    foreach r in array case when s.id is null then '{}' else v.paced end loop
        v_permitted_at := _note_permit(s, r, '{}', null, true);
        if _learn_success(r, array[s.options ->> 'tenant'], array[_seconds(coalesce(latency, _now() - v_permitted_at))],
            _now())
        then
            perform _send_wake(_condition('rate', s.options ->> 'tenant'), r.id);
            perform _take_turn(r.id);  -- the next permit is due sooner than its waiters were told
        end if;
    end loop;
end $$;

create or replace function report_backpressure(
    id bigint, token bigint, retry_after text default null, resource text default null,
    permitted_at timestamptz default null,
    out status text, out rate double precision, out retry_at timestamptz, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v record := _open_paced(id, token, resource);
    s _lease := v.s;
    v_now timestamptz := _now();
    v_asked timestamptz := _retry_after(retry_after, v_now);
    v_latest timestamptz;
    r _resource;
    v_rate _rate;
    v_bucket _bucket;
begin
    details := case when v_asked is null and retry_after ~ '\S' then jsonb_build_object('warning', format(
        'Retry-After %s is neither a duration nor a time, and was left out', _quoted(retry_after))) else '{}' end;
    if s.id is null then
        status := 'lease_lost';
        return;
    end if;
    status := 'no_rate';
    retry_at := v_asked;
    details := _with_named(details, jsonb_build_object('wait', _seconds(v_asked - v_now)));
    foreach r in array v.paced loop
        continue when _learners(r, s.options) = '{}';
        v_latest := _note_permit(s, r, '{}', null, true);
        perform _learn_backpressure(r, s.options, least(permitted_at, v_latest), v_asked, v_now);
        status := 'recorded';
        foreach v_rate in array _learners(r, s.options) loop
            v_bucket := _bucket_now(v_rate, v_rate.tenant, v_now);
            rate := least(rate, v_bucket.learned);
            retry_at := greatest(retry_at, case when v_bucket.blocked_until > v_now then v_bucket.blocked_until end);
        end loop;
    end loop;
end $$;

create or replace function suggested_parallelism(resource text, tenant text default null) returns integer
language plpgsql stable security definer set search_path from current as $$
declare
    r _resource := _find_resource(resource);
    v_now timestamptz := _now();
begin
    -- A rule's burst is no pace, so it is the shortest rule and the learned rate that count.
    return greatest(1, least(64, _largest_weight(r, null, tenant), (
        select ceil(min(least(
            (_bucket_now(each_rate, each_rate.tenant, v_now)).learned,
            case when (each_rate.rules[1]).unit = 'requests'
                then (each_rate.rules[1]).amount / (each_rate.rules[1]).seconds end)))
        from unnest(_rates_of(r, jsonb_build_object('tenant', tenant))) each_rate)));
end $$;

create or replace view rates as
select r.name as resource, nullif(named.tenant, '') as tenant, _rate.per_tenant, each_rule.label as rule,
    each_rule.unit, each_rule.amount,
    each_rule.seconds * interval '1 second' as period, each_rule.burst,
    case when named.tenant <> '' or not _rate.per_tenant then _level(each_rule, _bucket, (select _now())) end as available,
    case when _bucket.blocked_until > (select _now()) then _bucket.blocked_until end as retry_at,
    _bucket.latency * interval '1 second' as latency, coalesce(_bucket.successes, 0) as successes,
    coalesce(_bucket.backpressures, 0) as backpressures,
    case when each_rule.key = 'adaptive' then _rate.min_rate end as min_rate,
    case when each_rule.key = 'adaptive' then _rate.max_rate end as max_rate
from (
    select resource_id, per_tenant, tenant from _rate
    union
    select resource_id, per_tenant, tenant from _bucket where per_tenant) named
join _resource r on r.id = named.resource_id
join _rate on (_rate.resource_id, _rate.per_tenant) = (named.resource_id, named.per_tenant) and _rate.tenant = coalesce((
    select _rate.tenant from _rate
    where (_rate.resource_id, _rate.per_tenant, _rate.tenant) = (named.resource_id, named.per_tenant, named.tenant)), '')
left join _bucket on (_bucket.resource_id, _bucket.per_tenant, _bucket.tenant)
    = (named.resource_id, named.per_tenant, named.tenant)
cross join lateral unnest(_rules(_rate, _bucket)) each_rule;

comment on function take_permit is
    'Takes one more permit, with an optional cost, from the rates of the resources that a lease holds, '
    'or of the one named. It does not wait. The status is granted, lease_lost, or wait: then ask again '
    'after that many seconds, with the same call_id if the lease waits for several permits at once.';
comment on function report_success is
    'Tells an adaptive rate that a call succeeded. The latency defaults to the time since the lease''s '
    'last permit. The status is recorded or lease_lost.';
comment on function report_backpressure is
    'Reports a refusal by the provider, such as HTTP 429. An adaptive rate halves, once for each burst, '
    'and nothing is permitted until retry_after, which is a duration or a time. permitted_at is that of '
    'the refused call''s permit, by default the latest. The status is recorded, no_rate or lease_lost.';
comment on function suggested_parallelism is
    'How many calls to start at once: the smallest of the requests allowed a second, the slots and 64.';
comment on view rates is 'Each rule of each rate, with its present level.';
comment on column rates.resource is 'The resource.';
comment on column rates.tenant is 'The tenant. Null for the resource''s own rate and for the tenants'' default.';
comment on column rates.per_tenant is 'Whether the rule limits a tenant, and not the whole resource.';
comment on column rates.rule is 'The rule as it was written, or "adaptive" for the learned one.';
comment on column rates.unit is 'What it counts: requests, or a unit of cost.';
comment on column rates.amount is 'How much it allows in a period.';
comment on column rates.period is 'The period.';
comment on column rates.burst is 'The most that can be saved up.';
comment on column rates.available is 'What could be taken now; negative after use above an estimate.';
comment on column rates.retry_at is 'The end of a Retry-After that is in force.';
comment on column rates.latency is 'The moving average of calls'' latency, under an adaptive rate.';
comment on column rates.successes is 'Calls that succeeded, under an adaptive rate.';
comment on column rates.backpressures is 'Calls that the provider refused.';
comment on column rates.min_rate is 'The lowest that the learned rate can go, in requests a second.';
comment on column rates.max_rate is 'The highest that the learned rate can go, in requests a second.';
