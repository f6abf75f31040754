-- Declaring rates: their text, and the settings of an adaptive one.

create or replace function _scaled(p_number text, p_suffix text) returns numeric
language sql immutable
return p_number::numeric * case p_suffix when 'k' then 1000 when 'm' then 1000000 else 1 end;

create or replace function _period_seconds(p_name text) returns numeric
language sql immutable
return case when _time_unit(p_name) between '1 ms' and '7 days' then extract(epoch from _time_unit(p_name)) end;

-- One rule, in lower case: AMOUNT [UNIT] / [COUNT] PERIOD [burst N]. Its burst is null unless given.
create or replace function _parse_rule(p_text text) returns _rule
language plpgsql as $$
declare
    v_number constant text := '([0-9]{1,16}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})';
    v_text text := regexp_replace(p_text, ' (per|every) ', '/');
    v_parts text[];
    v_amount numeric;
    v_seconds numeric;
    v_rule _rule;
begin
    v_text := regexp_replace(v_text, '(?<![a-z_])[rq]p([smhd])\M', ' requests/\1');
    v_text := regexp_replace(v_text, '(?<![a-z_])tp([smhd])\M', ' tokens/\1');
    v_parts := regexp_match(v_text, format(
        '^%1$s(?:([km])(?![a-z0-9_]))? *((?<= )[a-z][a-z0-9_]{0,62}|[a-z]{2,63})? */ *%1$s? *([a-z]+)'
        '(?: burst[ =:]*%1$s([km])?)?$', v_number));
    if v_parts is null then
        perform _refuse(format(
            'cannot read the rate %s: write it like "60/min", "90000 tokens/min" or "10/5s burst 2"',
            _quoted(p_text)));
    elsif _period_seconds(v_parts[5]) is null then
        perform _refuse(format(
            'the rate %s has the unknown period %s: use ms, s, min, hour, day or week',
            _quoted(p_text), _quoted(v_parts[5])));
    end if;
    perform _refuse(format('%s in the rate %s %s', number, _quoted(p_text), _point_fault(number)))
    from unnest(array[v_parts[1], v_parts[4], v_parts[6]]) number where _point_fault(number) is not null;
    v_amount := _scaled(v_parts[1], v_parts[2]);
    v_seconds := trim_scale(coalesce(v_parts[4]::numeric, 1) * _period_seconds(v_parts[5]));
    if v_amount not between 0.000001 and 1e15 then
        perform _refuse(format(
            'the amount of the rate %s must be from 0.000001 to 1e15; to admit nothing, pause the resource',
            _quoted(p_text)));
    elsif v_seconds not between 0.001 and 366 * 86400 then
        perform _refuse(format('the period of the rate %s must be from 1 ms to 366 days', _quoted(p_text)));
    end if;
    v_rule.unit := case
        when coalesce(v_parts[3], 'r') ~ '^(r|reqs?|requests?|calls?|jobs?)$' then 'requests'
        when v_parts[3] = 'token' then 'tokens' else v_parts[3] end;
    v_rule.key := v_rule.unit || '/' || v_seconds;
    v_rule.label := regexp_replace(p_text, ' burst[ =:]*[0-9.]+[km]?$', '');
    v_rule.amount := v_amount;
    v_rule.seconds := v_seconds;
    v_rule.burst := _scaled(v_parts[6], v_parts[7]);
    return v_rule;
end $$;

-- Rules are separated by commas, semicolons or lines. They come back with requests before other
-- units and short periods first. p_burst goes to the first alone: on a daily rule it would make
-- the day's allowance an even trickle.
create or replace function _parse_rate(p_rate text, p_burst numeric) returns _rule[]
language plpgsql as $$
declare
    v_rules _rule[];
    v_rule _rule;
    -- The bytes of a BOM and of a no-break space, which pasted text may hold.
    v_text text := convert_from(decode(regexp_replace(
        encode(convert_to(p_rate, 'UTF8'), 'escape'), '\\357\\273\\277|\\302\\240', ' ', 'g'), 'escape'), 'UTF8');
begin
    if length(p_rate) > 1000 then
        perform _refuse('a rate is over the limit of 1000 characters', 'CO009');
    end if;
    v_text := regexp_replace(lower(v_text collate "C"), '(?<=[0-9])(?<!\m0|\.[0-9]+|[0-9]{4})[,_](?=[0-9]{3}(?![0-9]))', '', 'g');
    if v_text ~ '(?<!burst[ =:]*[0-9.]*)[0-9],[0-9]' then
        perform _refuse(format('the comma in the rate %s is ambiguous: write a decimal point as "."', _quoted(p_rate)));
    end if;
    v_rules := array(
        select parsed from (
            select _parse_rule(btrim(regexp_replace(piece, '\s+', ' ', 'g'))) as parsed
            from regexp_split_to_table(v_text, '[,;\r\n]| and ') piece where piece ~ '\S' offset 0) pieces
        order by (parsed).unit <> 'requests', (parsed).seconds, (parsed).unit);
    if v_rules = '{}' and p_rate is not null then
        perform _refuse('a rate must not be empty: write it like "60/min"');
    elsif v_rules = '{}' and p_burst is not null then
        perform _refuse('a burst needs a rate');
    elsif cardinality(v_rules) > 16 then
        perform _refuse('a rate has more than the limit of 16 rules', 'CO009');
    end if;
    for i in 1 .. cardinality(v_rules) loop
        v_rule := v_rules[i];
        if i = 1 and p_burst not between 0.000001 and 1e15 then
            perform _refuse(format('burst must be above 0 and at most 1e15, not %s', p_burst));
        end if;
        v_rule.burst := coalesce(case when i = 1 then p_burst end, v_rule.burst, greatest(v_rule.amount, 1));
        if v_rule.key = (v_rules[i - 1]).key then
            perform _refuse(format('the rules %s and %s limit the same unit over the same period',
                _quoted((v_rules[i - 1]).label), _quoted(v_rule.label)));
        elsif v_rule.burst <= 0 or (v_rule.unit = 'requests' and v_rule.burst < 1) then
            perform _refuse(format('the burst of %s is %s, so nothing could be admitted',
                _quoted(v_rule.label), v_rule.burst));
        end if;
        v_rules[i] := v_rule;
    end loop;
    return v_rules;
end $$;

-- A declaration from its settings. The bounds of an adaptive rate follow the declared rate, if any.
create or replace function _checked_rate(p_given jsonb) returns _rate
language plpgsql as $$
declare
    v_rate _rate;
    v_declared double precision;
    v_name text;
begin
    v_rate.given := p_given;
    v_rate.rules := _parse_rate(p_given ->> 'rate', (p_given ->> 'burst')::numeric);
    v_rate.adaptive := coalesce((p_given -> 'adaptive')::boolean, false);
    foreach v_name in array array['initial_rate', 'min_rate', 'max_rate', 'step'] loop
        if p_given ? v_name and not v_rate.adaptive then
            perform _refuse(format('%s is only for an adaptive rate', v_name));
        elsif (p_given ->> v_name)::numeric not between 0.000001 and 1e9 then
            perform _refuse(format(
                '%s must be from 0.000001 to 1e9 requests a second, not %s', v_name, p_given ->> v_name));
        end if;
    end loop;
    if not v_rate.adaptive then
        return v_rate;
    end if;
    if (v_rate.rules[1]).unit = 'requests' then
        v_declared := (v_rate.rules[1]).amount / (v_rate.rules[1]).seconds;
    end if;
    v_rate.initial_rate := p_given -> 'initial_rate';
    v_rate.min_rate := p_given -> 'min_rate';
    v_rate.max_rate := coalesce(
        least((p_given -> 'max_rate')::double precision, v_declared), greatest(100, v_rate.initial_rate, v_rate.min_rate));
    v_rate.min_rate := coalesce(v_rate.min_rate,
        least(coalesce(v_declared / 1000, 0.1), v_rate.max_rate, v_rate.initial_rate));
    v_rate.initial_rate := coalesce(v_rate.initial_rate,
        least(greatest(coalesce(v_declared / 2, 5), v_rate.min_rate), v_rate.max_rate));
    v_rate.step := coalesce((p_given -> 'step')::double precision, v_declared / 100, 1);
    if v_rate.initial_rate not between v_rate.min_rate and v_rate.max_rate then
        perform _refuse(format(
            'an adaptive rate needs min_rate <= initial_rate <= max_rate, and these are %s, %s and %s a second',
            v_rate.min_rate, v_rate.initial_rate, v_rate.max_rate));
    end if;
    return v_rate;
end $$;

-- Replaces one declaration. The caller has opened the turn, and calls _configure afterwards.
create or replace function _declare_rate(l _ledger, p_per_tenant boolean, p_tenant text, p_given jsonb)
returns void language plpgsql as $$
declare
    v_rate _rate;
    v_bucket _bucket;
begin
    -- Before it is checked: what is in force may be in a spelling that is now refused.
    if p_given = _given_rate(l.resource_id, p_per_tenant, p_tenant) then
        return;
    end if;
    v_rate := _checked_rate(p_given);
    v_rate.resource_id := l.resource_id;
    v_rate.per_tenant := p_per_tenant;
    v_rate.tenant := p_tenant;
    -- Time that has passed refills at the old rate.
    for v_bucket in
        select * from _bucket
        where resource_id = l.resource_id and per_tenant = p_per_tenant and p_tenant in ('', tenant)
    loop
        perform _save_bucket(_bucket_now(_rate_of(v_bucket), v_bucket.tenant, l.turn_at));
    end loop;
    perform _send_wake('rate/', l.resource_id);
    delete from _rate where resource_id = l.resource_id and per_tenant = p_per_tenant and tenant = p_tenant;
    if v_rate.rules <> '{}' or v_rate.adaptive then
        insert into _rate select v_rate.*;
    else
        delete from _bucket where resource_id = l.resource_id and (_rate_of(_bucket)).resource_id is null;
        if not exists (select from _rate where resource_id = l.resource_id) then
            perform _drop_rates(l.resource_id);
        end if;
    end if;
end $$;

create or replace function _given_rate(p_resource_id bigint, p_per_tenant boolean, p_tenant text)
returns jsonb language plpgsql stable as $$
begin
    return coalesce((
        select given from _rate
        where resource_id = p_resource_id and per_tenant = p_per_tenant and tenant = p_tenant), '{}');
end $$;

-- register_resource's share: what is given changes, and the rest of a declaration stays.
create or replace function _register_rates(
    l _ledger, p_rate text, p_burst numeric, p_adaptive boolean, p_tenant_rate text, p_reset text[]
) returns void language plpgsql as $$
declare
    v_given jsonb := _given_rate(l.resource_id, false, '') - coalesce(p_reset, '{}');
begin
    if 'rate' = any(p_reset) then
        v_given := v_given - 'burst';
    end if;
    if 'adaptive' = any(p_reset) or not p_adaptive then
        v_given := v_given - array['initial_rate', 'min_rate', 'max_rate', 'step'];
    end if;
    perform _declare_rate(l, false, '', _with_named(
        v_given, jsonb_build_object('rate', p_rate, 'burst', p_burst, 'adaptive', p_adaptive)));
    perform _declare_rate(l, true, '', _with_named(
        case when 'tenant_rate' = any(p_reset) then '{}' else _given_rate(l.resource_id, true, '') end,
        jsonb_build_object('rate', p_tenant_rate)));
end $$;

create or replace function _drop_rates(p_resource_id bigint) returns void
language plpgsql as $$
begin
    delete from _rate where resource_id = p_resource_id;
    delete from _bucket where resource_id = p_resource_id;
    delete from _permit where resource_id = p_resource_id;
    delete from _permit_wait where resource_id = p_resource_id;
end $$;

create or replace function set_rate(
    resource text, rate text default null, burst numeric default null, tenant text default null,
    per_tenant boolean default null, adaptive boolean default null, initial_rate numeric default null,
    min_rate numeric default null, max_rate numeric default null, step numeric default null
) returns void language plpgsql security definer set search_path from current as $$
declare
    v record := _open((_find_resource(resource)).id);
begin
    perform _check_name('tenant', coalesce(tenant, '-'));
    if tenant is not null and per_tenant then
        perform _refuse('a rate is one tenant''s own or that of each tenant: give tenant or per_tenant, not both');
    end if;
    perform _declare_rate(
        v.l, tenant is not null or per_tenant is true, coalesce(tenant, ''),
        jsonb_strip_nulls(jsonb_build_object(
            'rate', rate, 'burst', burst, 'adaptive', adaptive, 'initial_rate', initial_rate,
            'min_rate', min_rate, 'max_rate', max_rate, 'step', step)));
    perform _configure(v.r, v.r, v.l);
end $$;

comment on function set_rate is
    'Replaces one rate: the resource''s, with per_tenant the one that each tenant has by default, or '
    'with tenant that tenant''s own. With no rate and not adaptive, it is removed. initial_rate, '
    'min_rate, max_rate and step are in requests a second.';
