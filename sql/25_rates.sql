-- The rate gate. Each rule is a token bucket, and one _bucket row holds all the rules of a resource
-- or of a tenant. An adaptive rate is one more rule, whose amount is learned (29_permits.sql).
-- Here `d` is a declaration and `b` its bucket; a tenant of '' stands for the whole resource.

create or replace function _rate_for(p_resource_id bigint, p_tenant text) returns _rate
language plpgsql stable as $$
declare
    d _rate;
begin
    select * into d from _rate
    where resource_id = p_resource_id and per_tenant = (p_tenant <> '') and tenant = p_tenant;
    if not found and p_tenant <> '' then
        select * into d from _rate where resource_id = p_resource_id and per_tenant and tenant = '';
    end if;
    return d;
end $$;

-- The buckets that a request may draw on, the narrow one first.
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
    select * into b from _bucket where resource_id = d.resource_id and tenant = p_tenant;
    if not found then
        b := row(d.resource_id, p_tenant, '{}', p_now, null, null, null, null, 0, 0, 0, p_now, null,
            p_now + interval '10 minutes');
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
        successes_at_change = b.successes_at_change, changed_at = b.changed_at, decreased_at = b.decreased_at
    where resource_id = b.resource_id and tenant = b.tenant;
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

-- Whether a bucket refuses a cost. Holders that wait for a permit go first: all of them, or those
-- before p_place. p_ahead counts further requests like this one, for an estimate.
create or replace function _bucket_refusal(
    r _resource, p_tenant text, p_options jsonb, p_now timestamptz, p_place bigint default null,
    p_ahead bigint default 0
) returns _refusal language plpgsql stable as $$
declare
    d _rate := _rate_for(r.id, p_tenant);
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
    b := _bucket_now(d, p_tenant, p_now);
    foreach v_rule in array _rules(d, b) loop
        -- A cost above a burst that has since been lowered goes when the bucket is full.
        v_missing := least(_estimate(p_options, v_rule.unit), v_rule.burst) * (1 + p_ahead)
            - (b.levels -> v_rule.key)::double precision;
        if b.awaited_until > p_now then
            select coalesce(sum(_estimate(options, v_rule.unit)), 0), max(lapses_at)
            into v_promised, v_promised_until from _permit_wait
            where resource_id = r.id and tenant = p_tenant and lapses_at > p_now
                and (place < p_place) is not false;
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

    v_whose := case when p_tenant = '' then _quoted(r.name)
        else format('tenant %s on %s', _quoted(p_tenant), _quoted(r.name)) end;
    return row(
        case when b.blocked_until > p_now then 'backpressure' when p_tenant = '' then 'rate' else 'tenant_rate' end,
        case when p_tenant = '' then 'resource' else 'tenant' end,
        case when b.blocked_until > p_now then format('the provider asked %s to wait until %s',
                v_whose, date_trunc('second', b.blocked_until))
            when v_worst.key = 'adaptive' then format('%s is at its learned rate of %s a second',
                v_whose, trim_scale(round(v_worst.amount::numeric, 6)))
            else format('%s is at its rate of %s: this request needs %s, and %s are available',
                v_whose, v_worst.label, _estimate(p_options, v_worst.unit),
                trim_scale(trunc((b.levels -> v_worst.key)::numeric, 2))) end,
        greatest(v_due, b.blocked_until))::_refusal;
end $$;

create or replace function _check_cost(r _resource, p_options jsonb) returns void
language plpgsql as $$
declare
    v_tenant text;
    v_rule _rule;
begin
    if not p_options ?| array['cost', 'estimated_input_tokens', 'max_output_tokens'] then
        return;
    end if;
    foreach v_tenant in array _bucket_names(r, p_options) loop
        foreach v_rule in array coalesce((_rate_for(r.id, v_tenant)).rules, '{}') loop
            if _estimate(p_options, v_rule.unit) > v_rule.burst then
                perform _refuse(format(
                    'a cost of %s %s can never be admitted: the rate %s of %s has a burst of %s',
                    _estimate(p_options, v_rule.unit), v_rule.unit, v_rule.label, _quoted(r.name),
                    v_rule.burst::numeric));
            end if;
        end loop;
    end loop;
end $$;

-- Takes a cost from a request's buckets. Returns the part in units that are settled later.
create or replace function _draw(r _resource, p_options jsonb, p_now timestamptz) returns jsonb
language plpgsql as $$
declare
    v_charged jsonb := '{}';
    v_tenant text;
    v_rule _rule;
    v_cost numeric;
    d _rate;
    b _bucket;
begin
    foreach v_tenant in array _bucket_names(r, p_options) loop
        d := _rate_for(r.id, v_tenant);
        continue when d.resource_id is null;
        b := _bucket_now(d, v_tenant, p_now);
        foreach v_rule in array _rules(d, b) loop
            v_cost := _estimate(p_options, v_rule.unit);
            b.levels := b.levels || jsonb_build_object(v_rule.key, (b.levels -> v_rule.key)::numeric - v_cost);
            if v_rule.unit <> 'requests' then
                v_charged := v_charged || jsonb_build_object(v_rule.unit, v_cost);
            end if;
        end loop;
        perform _save_bucket(b);
    end loop;
    return v_charged;
end $$;

create or replace function _charge_rates(r _resource, w _waiting, p_now timestamptz) returns void
language plpgsql as $$
declare
    v_charged jsonb := _draw(r, w.options, p_now);
begin
    if v_charged <> '{}' then
        insert into _permit values (w.id, r.id, v_charged, p_now, false);
    end if;
end $$;

-- Corrects the estimates by what was used, and learns from how the attempt ended.
create or replace function _settle_rates(r _resource, h _history, p_now timestamptz) returns void
language plpgsql as $$
declare
    v_permit _permit;
    v_tenant text;
    v_rule _rule;
    v_unused numeric;
    d _rate;
    b _bucket;
begin
    delete from _permit where id = h.id and resource_id = r.id returning * into v_permit;
    if found then
        delete from _permit_wait where id = h.id and resource_id = r.id;
    end if;
    if v_permit.charged <> '{}' and h.usage is not null then
        foreach v_tenant in array _bucket_names(r, h.options) loop
            d := _rate_for(r.id, v_tenant);
            continue when d.resource_id is null;
            b := _bucket_now(d, v_tenant, p_now);
            foreach v_rule in array d.rules loop
                v_unused := (v_permit.charged -> v_rule.unit)::numeric - _actual(h.usage, v_rule.unit);
                continue when v_unused is null;
                b.levels := b.levels || jsonb_build_object(
                    v_rule.key, least((b.levels -> v_rule.key)::numeric + v_unused, v_rule.burst::numeric));
            end loop;
            perform _save_bucket(b);
        end loop;
    end if;

    v_permit.permitted_at := coalesce(v_permit.permitted_at, h.admitted_at);
    if h.cause = 'backpressure' and (h.result ->> 'resource' <> r.name) is not true then
        perform _learn_backpressure(
            r, h.options, v_permit.permitted_at, _retry_after(h.result ->> 'retry_after', p_now), p_now);
    elsif h.state = 'completed' and v_permit.reported is not true and 'adaptive' = any(r.gates) then
        perform _learn_success(r, h.options, _seconds(p_now - v_permit.permitted_at), p_now);
    end if;
end $$;

-- When the rates of all its resources will let a request through, if those ahead cost the same.
create or replace function _paced_start(r _resource, w _waiting, p_position bigint) returns timestamptz
language plpgsql stable as $$
declare
    v_by_tenant _resource := r;
begin
    v_by_tenant.fair_share := true;
    return (
        select max((_bucket_refusal(part, bucket, w.options, _now(), null,
            case when bucket = '' then p_position else _position(v_by_tenant, w, null) end - 1)).retry_at)
        from (select r union all select resource from _also(w.options)) parts (part),
            unnest(_bucket_names(part, w.options)) bucket);
end $$;

-- A tenant's bucket that is full and has learned nothing lately is the same as none.
create or replace function _prune_rates(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_count integer := 0;
    d _rate;
    b _bucket;
begin
    for b in select * from _bucket where tenant <> '' and check_at <= p_now order by check_at limit 200 loop
        continue when not _try_ledger(b.resource_id);
        v_count := v_count + 1;
        d := _rate_for(b.resource_id, b.tenant);
        delete from _bucket t
        where t.resource_id = b.resource_id and t.tenant = b.tenant
            and (greatest(t.blocked_until, t.awaited_until) > p_now) is not true
            and (d.adaptive is not true or t.filled_at < p_now - interval '7 days')
            and not exists (select from unnest(d.rules) u where _level(u, t, p_now) < u.burst);
        update _bucket set check_at = p_now + interval '1 hour'
        where resource_id = b.resource_id and tenant = b.tenant;
    end loop;
    return v_count = 200;
end $$;
