-- Rates' buckets. Each rule is a token bucket, and one _bucket row holds all the rules of a resource
-- or of a tenant. An adaptive rate is one more rule, whose amount is learned (gates/rates/permits.sql).
-- A _rate is a declaration, and a _bucket what is left of it. A tenant of '' stands for the whole resource.
-- A workspace may also have a copy of the resource's bucket (gates/rates/workspaces.sql).

-- The declaration that a tenant's bucket follows, with the bucket's name as its tenant.
create or replace function _rate_for(p_resource_id bigint, p_tenant text) returns _rate
language plpgsql stable as $$
declare
    v_rate _rate;
begin
    select * into v_rate from _rate
    where resource_id = p_resource_id and per_tenant = (p_tenant <> '') and tenant = p_tenant;
    if not found and p_tenant <> '' then
        select * into v_rate from _rate where resource_id = p_resource_id and per_tenant and tenant = '';
        v_rate.tenant := p_tenant;
    end if;
    return v_rate;
end $$;

create or replace function _rate_of(p_bucket _bucket) returns _rate
language plpgsql stable as $$
begin
    return _rate_for(p_bucket.resource_id, case when p_bucket.per_tenant then p_bucket.tenant else '' end);
end $$;

-- The same as _rate_for, for a workspace's copy. Null unless it has one.
create or replace function _copied_rate(p_resource_id bigint, p_tenant text) returns _rate
language plpgsql stable as $$
declare
    v_rate _rate;
begin
    perform from _bucket where resource_id = p_resource_id and tenant = p_tenant and not per_tenant;
    if found then
        v_rate := _rate_for(p_resource_id, '');
        v_rate.tenant := p_tenant;
    end if;
    return v_rate;
end $$;

-- The rates of all the buckets that these tenants' requests draw on, the narrow ones first.
create or replace function _rates_for(r _resource, p_tenants text[]) returns _rate[]
language plpgsql stable as $$
declare
    v_rates _rate[] := '{}';
    v_common _rate;
    v_tenant text;
    v_rate _rate;
begin
    if 'tenant_rate' = any(r.gates) then
        v_rates := array(
            select rate from (
                select _rate_for(r.id, tenant) from (select distinct unnest(p_tenants)) named (tenant)
                where tenant <> '' offset 0
            ) declared (rate) where (rate).resource_id is not null);
    end if;
    if 'rate' = any(r.gates) then
        v_common := _rate_for(r.id, '');
        v_rate := v_common;
        for v_tenant in
            select named from (select distinct unnest(p_tenants)) tenants (named)
            where named <> '' and exists (select from _bucket
                where resource_id = r.id and tenant = named and not per_tenant offset 0)
        loop
            v_rate.tenant := v_tenant;
            v_rates := array_append(v_rates, v_rate);
        end loop;
        v_rates := array_append(v_rates, v_common);
    end if;
    return v_rates;
end $$;

create or replace function _rates_of(r _resource, p_options jsonb) returns _rate[]
language plpgsql stable as $$
declare
    v_rate _rate;
begin
    if 'rate' = any(r.gates) and 'tenant_rate' <> all(r.gates) then  -- the usual case, in a third of the time
        select * into v_rate from _rate where resource_id = r.id and not per_tenant and tenant = ''
            and not exists (select from _bucket where resource_id = r.id and tenant = p_options ->> 'tenant' and not per_tenant);
    end if;
    return case when found then array[v_rate] else _rates_for(r, array[p_options ->> 'tenant']) end;
end $$;

-- Which of these tenants' requests draw on a bucket.
create or replace function _drawing_on(p_rate _rate, p_tenants text[]) returns integer[]
language plpgsql immutable as $$
begin
    return array_positions(case when p_rate.tenant = '' then array_fill(p_rate.tenant, array[cardinality(p_tenants)])
        else p_tenants end, p_rate.tenant);
end $$;

-- The declared buckets that a request may draw on, the narrow one first.
create or replace function _bucket_names(r _resource, p_options jsonb) returns text[]
language sql immutable
return array_remove(array[
    case when 'tenant_rate' = any(r.gates) then p_options ->> 'tenant' end,
    case when 'rate' = any(r.gates) then '' end], null);

create or replace function _learned(p_rate _rate, p_bucket _bucket) returns double precision
language sql immutable
return case when p_rate.adaptive
    then least(greatest(coalesce(p_bucket.learned, p_rate.initial_rate), p_rate.min_rate), p_rate.max_rate) end;

-- The adaptive rule paces evenly, with 50 ms of slack so that a late wake-up costs no throughput.
create or replace function _rules(p_rate _rate, p_bucket _bucket) returns _rule[]
language sql immutable
return case when not p_rate.adaptive then p_rate.rules else array_append(p_rate.rules,
    row('adaptive', 'adaptive', 'requests', _learned(p_rate, p_bucket), 1, 1 + _learned(p_rate, p_bucket) / 20)::_rule) end;

create or replace function _level(p_rule _rule, p_bucket _bucket, p_now timestamptz) returns double precision
language sql immutable
return least(p_rule.burst, (p_bucket.levels -> p_rule.key)::double precision
    + greatest(date_part('epoch', p_now - p_bucket.filled_at), 0) * p_rule.amount / p_rule.seconds);

create or replace function _bucket_now(p_rate _rate, p_tenant text, p_now timestamptz) returns _bucket
language plpgsql stable as $$
declare
    v_bucket _bucket;
    v_rule _rule;
    v_levels jsonb := '{}';
begin
    select * into v_bucket from _bucket
    where resource_id = p_rate.resource_id and tenant = p_tenant and per_tenant = p_rate.per_tenant;
    if not found then
        v_bucket := row(p_rate.resource_id, p_tenant, '{}', p_now, null, null, null, null, 0, 0, 0, p_now, null,
            p_now + interval '10 minutes', p_rate.per_tenant, null, null);
    end if;
    v_bucket.learned := _learned(p_rate, v_bucket);
    foreach v_rule in array _rules(p_rate, v_bucket) loop
        v_levels := v_levels || jsonb_build_object(v_rule.key, _level(v_rule, v_bucket, p_now));
    end loop;
    v_bucket.levels := v_levels;
    v_bucket.filled_at := p_now;
    return v_bucket;
end $$;

create or replace function _save_bucket(p_bucket _bucket) returns void
language plpgsql as $$
begin
    update _bucket set
        levels = p_bucket.levels, filled_at = p_bucket.filled_at, blocked_until = p_bucket.blocked_until,
        awaited_until = p_bucket.awaited_until, learned = p_bucket.learned, latency = p_bucket.latency,
        successes = p_bucket.successes, backpressures = p_bucket.backpressures,
        successes_at_change = p_bucket.successes_at_change, changed_at = p_bucket.changed_at,
        decreased_at = p_bucket.decreased_at, minute_ends_at = p_bucket.minute_ends_at,
        heard_until = p_bucket.heard_until
    where resource_id = p_bucket.resource_id and tenant = p_bucket.tenant and per_tenant = p_bucket.per_tenant;
    if not found then
        insert into _bucket select p_bucket.*;
    end if;
end $$;

-- When a rule will have gained an amount, rounded up so that whoever comes then is not too early.
create or replace function _refilled_at(p_rule _rule, p_missing double precision, p_now timestamptz)
returns timestamptz language sql stable as $$
    select p_now + interval '1 microsecond'
        * greatest(ceil(least(p_missing * p_rule.seconds / p_rule.amount, 3e9) * 1e6 - 1e-4), 1)
$$;

-- Holders that wait for a permit go first: all of them, or those before p_place.
create or replace function _promised(
    p_bucket _bucket, p_unit text, p_now timestamptz, p_place bigint, out amount double precision, out until timestamptz
) language plpgsql stable as $$
begin
    select coalesce(sum(_estimate(options, p_unit)), 0), max(lapses_at) into amount, until from _permit_wait
    where resource_id = p_bucket.resource_id and tenant = p_bucket.tenant and lapses_at > p_now
        and (place < p_place) is not false;
end $$;

-- Two decimals, or three digits of a small amount. It rounds down, so that too little never reads as enough.
create or replace function _short_amount(p_amount numeric) returns numeric
language sql immutable
return trim_scale(trunc(p_amount, greatest(2, 2 - floor(log(greatest(p_amount, 1e-9)))::integer)));

-- Why a bucket refuses a cost, if it does, and until when. p_ahead counts further requests like this one, for
-- an estimate.
create or replace function _bucket_refusal(
    r _resource, p_rate _rate, p_options jsonb, p_now timestamptz, p_place bigint default null,
    p_ahead bigint default 0
) returns _refusal language plpgsql stable as $$
declare
    v_bucket _bucket;
    v_rule _rule;
    v_worst _rule;
    v_missing double precision;
    v_promised double precision := 0;
    v_promised_until timestamptz;
    v_rule_due timestamptz;
    v_due timestamptz;
    v_whose text;
begin
    if p_rate.resource_id is null then
        return null;
    end if;
    v_bucket := _bucket_now(p_rate, p_rate.tenant, p_now);
    foreach v_rule in array _rules(p_rate, v_bucket) loop
        -- A cost above a burst that has since been lowered goes when the bucket is full.
        v_missing := least(_estimate(p_options, v_rule.unit), v_rule.burst) * (1 + p_ahead)
            - (v_bucket.levels -> v_rule.key)::double precision;
        if v_bucket.awaited_until > p_now then
            select * into v_promised, v_promised_until from _promised(v_bucket, v_rule.unit, p_now, p_place);
        end if;
        continue when v_missing + v_promised <= 1e-9;
        v_rule_due := least(
            _refilled_at(v_rule, v_missing + v_promised, p_now),
            greatest(_refilled_at(v_rule, v_missing, p_now), v_promised_until));
        if (v_rule_due <= v_due) is not true then
            v_due := v_rule_due;
            v_worst := v_rule;
        end if;
    end loop;
    if v_due is null and (v_bucket.blocked_until > p_now) is not true then
        return null;
    end if;

    v_whose := case when p_rate.tenant = '' then _quoted(r.name)
        else format('%s %s on %s',
            case when p_rate.per_tenant then 'tenant' else 'workspace' end, _quoted(p_rate.tenant), _quoted(r.name)) end;
    return row(
        case when v_bucket.blocked_until > p_now then 'backpressure'
            when p_rate.per_tenant then 'tenant_rate' else 'rate' end,
        case when p_rate.tenant = '' then 'resource' else 'group' end,
        case when v_bucket.blocked_until > p_now then format('the provider asked %s to wait until %s',
                v_whose, date_trunc('second', v_bucket.blocked_until))
            when v_worst.key = 'adaptive' then format('%s is at its learned rate of %s a second',
                v_whose, trim_scale(round(v_worst.amount::numeric, 6)))
            when (v_bucket.levels -> v_worst.key)::numeric < 0 then format(
                '%s has a debt of %s %s at its rate of %s, from use above the estimates', v_whose,
                _short_amount(-(v_bucket.levels -> v_worst.key)::numeric), v_worst.unit, v_worst.label)
            else format('%s is at its rate of %s: this request needs %s, and %s are available',
                v_whose, v_worst.label, _estimate(p_options, v_worst.unit),
                _short_amount((v_bucket.levels -> v_worst.key)::numeric)) end,
        greatest(v_due, v_bucket.blocked_until))::_refusal;
end $$;

-- Takes the costs of requests from their buckets. Returns the units that are settled later.
create or replace function _draw(r _resource, p_options jsonb[], p_now timestamptz, p_admitting boolean)
returns text[] language plpgsql as $$
declare
    v_tenants text[] := array(select options ->> 'tenant' from unnest(p_options) options);
    v_units text[] := '{}';
    v_places integer[];
    v_rule _rule;
    v_cost numeric;
    i integer;
    v_rate _rate;
    v_bucket _bucket;
begin
    foreach v_rate in array _rates_for(r, v_tenants) loop
        v_bucket := _bucket_now(v_rate, v_rate.tenant, p_now);
        v_places := _drawing_on(v_rate, v_tenants);
        foreach v_rule in array _rules(v_rate, v_bucket) loop
            v_cost := 0;
            foreach i in array v_places loop
                v_cost := v_cost + _estimate(p_options[i], v_rule.unit);
            end loop;
            v_bucket.levels := v_bucket.levels
                || jsonb_build_object(v_rule.key, (v_bucket.levels -> v_rule.key)::numeric - v_cost);
            if v_rule.unit <> 'requests' and v_rule.unit <> all(v_units) then
                v_units := array_append(v_units, v_rule.unit);
            end if;
        end loop;
        if p_admitting then  -- it has queued with the others, and so earns a new minute
            v_bucket.minute_ends_at := null;
        end if;
        perform _save_bucket(v_bucket);
    end loop;
    return v_units;
end $$;

-- Gives a bucket back what was charged and not used, by unit. An amount below zero takes more.
create or replace function _refunded(p_rate _rate, inout bucket _bucket, p_unused jsonb)
language plpgsql immutable as $$
declare
    v_rule _rule;
begin
    foreach v_rule in array _rules(p_rate, bucket) loop
        continue when not p_unused ? v_rule.unit;
        bucket.levels := bucket.levels || jsonb_build_object(v_rule.key,
            least((bucket.levels -> v_rule.key)::numeric + (p_unused -> v_rule.unit)::numeric, v_rule.burst::numeric));
    end loop;
end $$;

-- When the rates of all its resources will let a request through, if those ahead cost the same.
create or replace function _paced_start(r _resource, w _waiting, p_position bigint) returns timestamptz
language plpgsql stable as $$
declare
    v_by_tenant _resource := r;
begin
    v_by_tenant.fair_share := true;
    return (
        select max((_bucket_refusal(part, each_rate, w.options, _now(), null,
            case when each_rate.tenant = '' then p_position else _position(v_by_tenant, w, null) end - 1)).retry_at)
        from (select r union all select resource from _also(w.options)) parts (part),
            unnest(_rates_of(part, w.options)) each_rate);
end $$;
