-- Rates' buckets. Each rule is a token bucket, and one _bucket row holds all the rules of a resource
-- or of a tenant. An adaptive rate is one more rule, whose amount is learned (gates/rates/permits.sql).
-- Here `d` is a declaration and `b` its bucket; a tenant of '' stands for the whole resource.
-- A workspace may also have a copy of the resource's bucket (gates/rates/workspaces.sql).

-- The declaration that a tenant's bucket follows, with the bucket's name as its tenant.
create or replace function _rate_for(p_resource_id bigint, p_tenant text) returns _rate
language plpgsql stable as $$
declare
    d _rate;
begin
    select * into d from _rate
    where resource_id = p_resource_id and per_tenant = (p_tenant <> '') and tenant = p_tenant;
    if not found and p_tenant <> '' then
        select * into d from _rate where resource_id = p_resource_id and per_tenant and tenant = '';
        d.tenant := p_tenant;
    end if;
    return d;
end $$;

create or replace function _rate_of(b _bucket) returns _rate
language plpgsql stable as $$
begin
    return _rate_for(b.resource_id, case when b.per_tenant then b.tenant else '' end);
end $$;

-- The same as _rate_for, for a workspace's copy. Null unless it has one.
create or replace function _copied_rate(p_resource_id bigint, p_tenant text) returns _rate
language plpgsql stable as $$
declare
    d _rate;
begin
    perform from _bucket where resource_id = p_resource_id and tenant = p_tenant and not per_tenant;
    if found then
        d := _rate_for(p_resource_id, '');
        d.tenant := p_tenant;
    end if;
    return d;
end $$;

-- The rates of all the buckets that these tenants' requests draw on, the narrow ones first.
create or replace function _rates_for(r _resource, p_tenants text[]) returns _rate[]
language plpgsql stable as $$
declare
    v_rates _rate[] := '{}';
    v_common _rate;
    v_tenant text;
    d _rate;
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
        d := v_common;
        for v_tenant in
            select named from (select distinct unnest(p_tenants)) tenants (named)
            where named <> '' and exists (select from _bucket
                where resource_id = r.id and tenant = named and not per_tenant offset 0)
        loop
            d.tenant := v_tenant;
            v_rates := array_append(v_rates, d);
        end loop;
        v_rates := array_append(v_rates, v_common);
    end if;
    return v_rates;
end $$;

create or replace function _rates_of(r _resource, p_options jsonb) returns _rate[]
language sql stable as $$ select _rates_for(r, array[p_options ->> 'tenant']) $$;

-- Which of these tenants' requests draw on a bucket.
create or replace function _drawing_on(d _rate, p_tenants text[]) returns integer[]
language plpgsql immutable as $$
begin
    return array_positions(case when d.tenant = '' then array_fill(d.tenant, array[cardinality(p_tenants)])
        else p_tenants end, d.tenant);
end $$;

-- The declared buckets that a request may draw on, the narrow one first.
create or replace function _bucket_names(r _resource, p_options jsonb) returns text[]
language sql immutable
return array_remove(array[
    case when 'tenant_rate' = any(r.gates) then p_options ->> 'tenant' end,
    case when 'rate' = any(r.gates) then '' end], null);

create or replace function _learned(d _rate, b _bucket) returns double precision
language sql immutable
return case when d.adaptive then least(greatest(coalesce(b.learned, d.initial_rate), d.min_rate), d.max_rate) end;

-- The adaptive rule paces evenly, with 50 ms of slack so that a late wake-up costs no throughput.
create or replace function _rules(d _rate, b _bucket) returns _rule[]
language sql immutable
return case when not d.adaptive then d.rules else array_append(d.rules,
    row('adaptive', 'adaptive', 'requests', _learned(d, b), 1, 1 + _learned(d, b) / 20)::_rule) end;

create or replace function _level(p_rule _rule, b _bucket, p_now timestamptz) returns double precision
language sql immutable
return least(p_rule.burst, (b.levels -> p_rule.key)::double precision
    + greatest(date_part('epoch', p_now - b.filled_at), 0) * p_rule.amount / p_rule.seconds);

create or replace function _bucket_now(d _rate, p_tenant text, p_now timestamptz) returns _bucket
language plpgsql stable as $$
declare
    b _bucket;
    v_rule _rule;
    v_levels jsonb := '{}';
begin
    select * into b from _bucket where resource_id = d.resource_id and tenant = p_tenant and per_tenant = d.per_tenant;
    if not found then
        b := row(d.resource_id, p_tenant, '{}', p_now, null, null, null, null, 0, 0, 0, p_now, null,
            p_now + interval '10 minutes', d.per_tenant, null, null);
    end if;
    b.learned := _learned(d, b);
    foreach v_rule in array _rules(d, b) loop
        v_levels := v_levels || jsonb_build_object(v_rule.key, _level(v_rule, b, p_now));
    end loop;
    b.levels := v_levels;
    b.filled_at := p_now;
    return b;
end $$;

create or replace function _save_bucket(b _bucket) returns void
language plpgsql as $$
begin
    update _bucket set
        levels = b.levels, filled_at = b.filled_at, blocked_until = b.blocked_until,
        awaited_until = b.awaited_until, learned = b.learned, latency = b.latency,
        successes = b.successes, backpressures = b.backpressures,
        successes_at_change = b.successes_at_change, changed_at = b.changed_at, decreased_at = b.decreased_at,
        minute_ends_at = b.minute_ends_at, heard_until = b.heard_until
    where resource_id = b.resource_id and tenant = b.tenant and per_tenant = b.per_tenant;
    if not found then
        insert into _bucket select b.*;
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
    b _bucket, p_unit text, p_now timestamptz, p_place bigint, out amount double precision, out until timestamptz
) language plpgsql stable as $$
begin
    select coalesce(sum(_estimate(options, p_unit)), 0), max(lapses_at) into amount, until from _permit_wait
    where resource_id = b.resource_id and tenant = b.tenant and lapses_at > p_now and (place < p_place) is not false;
end $$;

-- Why a bucket refuses a cost, if it does, and until when. p_ahead counts further requests like this one, for
-- an estimate.
create or replace function _bucket_refusal(
    r _resource, d _rate, p_options jsonb, p_now timestamptz, p_place bigint default null,
    p_ahead bigint default 0
) returns _refusal language plpgsql stable as $$
declare
    b _bucket;
    v_rule _rule;
    v_worst _rule;
    v_missing double precision;
    v_promised double precision := 0;
    v_promised_until timestamptz;
    v_rule_due timestamptz;
    v_due timestamptz;
    v_whose text;
begin
    if d.resource_id is null then
        return null;
    end if;
    b := _bucket_now(d, d.tenant, p_now);
    foreach v_rule in array _rules(d, b) loop
        -- A cost above a burst that has since been lowered goes when the bucket is full.
        v_missing := least(_estimate(p_options, v_rule.unit), v_rule.burst) * (1 + p_ahead)
            - (b.levels -> v_rule.key)::double precision;
        if b.awaited_until > p_now then
            select * into v_promised, v_promised_until from _promised(b, v_rule.unit, p_now, p_place);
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
    if v_due is null and (b.blocked_until > p_now) is not true then
        return null;
    end if;

    v_whose := case when d.tenant = '' then _quoted(r.name)
        else format('%s %s on %s',
            case when d.per_tenant then 'tenant' else 'workspace' end, _quoted(d.tenant), _quoted(r.name)) end;
    return row(
        case when b.blocked_until > p_now then 'backpressure' when d.per_tenant then 'tenant_rate' else 'rate' end,
        case when d.tenant = '' then 'resource' else 'group' end,
        case when b.blocked_until > p_now then format('the provider asked %s to wait until %s',
                v_whose, date_trunc('second', b.blocked_until))
            when v_worst.key = 'adaptive' then format('%s is at its learned rate of %s a second',
                v_whose, trim_scale(round(v_worst.amount::numeric, 6)))
            when (b.levels -> v_worst.key)::numeric < 0 then format(
                '%s has a debt of %s %s at its rate of %s, from use above the estimates', v_whose,
                trim_scale(round(-(b.levels -> v_worst.key)::numeric, 2)), v_worst.unit, v_worst.label)
            else format('%s is at its rate of %s: this request needs %s, and %s are available',
                v_whose, v_worst.label, _estimate(p_options, v_worst.unit),
                trim_scale(trunc((b.levels -> v_worst.key)::numeric, 2))) end,
        greatest(v_due, b.blocked_until))::_refusal;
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
    d _rate;
    b _bucket;
begin
    foreach d in array _rates_for(r, v_tenants) loop
        b := _bucket_now(d, d.tenant, p_now);
        v_places := _drawing_on(d, v_tenants);
        foreach v_rule in array _rules(d, b) loop
            v_cost := 0;
            foreach i in array v_places loop
                v_cost := v_cost + _estimate(p_options[i], v_rule.unit);
            end loop;
            b.levels := b.levels || jsonb_build_object(v_rule.key, (b.levels -> v_rule.key)::numeric - v_cost);
            if v_rule.unit <> 'requests' and v_rule.unit <> all(v_units) then
                v_units := array_append(v_units, v_rule.unit);
            end if;
        end loop;
        if p_admitting then  -- it has queued with the others, and so earns a new minute
            b.minute_ends_at := null;
        end if;
        perform _save_bucket(b);
    end loop;
    return v_units;
end $$;

-- Gives a bucket back what was charged and not used, by unit. An amount below zero takes more.
create or replace function _refunded(d _rate, inout b _bucket, p_unused jsonb)
language plpgsql immutable as $$
declare
    v_rule _rule;
begin
    foreach v_rule in array _rules(d, b) loop
        continue when not p_unused ? v_rule.unit;
        b.levels := b.levels || jsonb_build_object(v_rule.key,
            least((b.levels -> v_rule.key)::numeric + (p_unused -> v_rule.unit)::numeric, v_rule.burst::numeric));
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
        select max((_bucket_refusal(part, d, w.options, _now(), null,
            case when d.tenant = '' then p_position else _position(v_by_tenant, w, null) end - 1)).retry_at)
        from (select r union all select resource from _also(w.options)) parts (part),
            unnest(_rates_of(part, w.options)) d);
end $$;
