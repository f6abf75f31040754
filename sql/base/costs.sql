-- Amounts: a JSON object of numbers by unit. Rates and budgets read the same estimates and usage.

create or replace function _amounts_fault(p_value jsonb, p_allow_null boolean default false)
returns text language plpgsql immutable as $$
begin
    if jsonb_typeof(p_value) is distinct from 'object' then
        return 'must be a JSON object of numbers by unit, such as {"tokens": 500}';
    elsif (select count(*) from jsonb_object_keys(p_value)) > 32 then
        return 'must have at most 32 units';
    elsif exists (select from jsonb_object_keys(p_value) unit where unit !~ '^[a-z][a-z0-9_]{0,62}$') then
        return 'must name its units in lower-case letters, digits and underscores';
    elsif exists (
        select from jsonb_each(p_value)
        where case jsonb_typeof(value)
            when 'number' then value::numeric not between 0 and 1e15
            when 'null' then not p_allow_null
            else true end)
    then
        return 'must hold numbers from 0 to 1e15';
    end if;
    return null;
end $$;

create or replace function _check_amounts(p_what text, p_value jsonb, p_allow_null boolean default false)
returns void language plpgsql as $$
declare
    v_fault text := _amounts_fault(p_value, p_allow_null);
begin
    if v_fault is not null then
        perform _refuse(format('%s %s, not %s', p_what, v_fault, coalesce(left(p_value::text, 80), 'null')));
    end if;
end $$;

-- Nine decimals are enough for money, and drop the noise of a client's floating-point sums.
create or replace function _amount(p_amounts jsonb, p_unit text) returns numeric
language sql immutable
return case when jsonb_typeof(p_amounts -> p_unit) = 'number'
    then trim_scale(round(least(greatest((p_amounts -> p_unit)::numeric, 0), 1e15), 9)) end;

-- For a unit that the request's cost does not name.
create or replace function _implied_tokens(p_options jsonb, p_unit text) returns numeric
language plpgsql immutable as $$
begin
    return coalesce(case p_unit
        when 'input_tokens' then (p_options -> 'estimated_input_tokens')::numeric
        when 'output_tokens' then (p_options -> 'max_output_tokens')::numeric
        when 'tokens' then _estimate(p_options, 'input_tokens') + _estimate(p_options, 'output_tokens')
    end, 0);
end $$;

create or replace function _estimate(p_options jsonb, p_unit text) returns numeric
language sql immutable
return coalesce(_amount(p_options -> 'cost', p_unit),
    case p_unit when 'requests' then 1 else _implied_tokens(p_options, p_unit) end);

create or replace function _estimates(p_options jsonb, p_units text[]) returns jsonb
language plpgsql immutable as $$
declare
    v_amounts jsonb := '{}';
    v_unit text;
begin
    foreach v_unit in array p_units loop
        v_amounts := v_amounts || jsonb_build_object(v_unit, _estimate(p_options, v_unit));
    end loop;
    return v_amounts;
end $$;

-- Null if the usage does not mention the unit: then the estimate stands.
create or replace function _actual(p_usage jsonb, p_unit text) returns numeric
language plpgsql immutable as $$
declare
    v_input numeric := _amount(p_usage, 'input_tokens');
    v_output numeric := _amount(p_usage, 'output_tokens');
begin
    return coalesce(_amount(p_usage, p_unit),
        case when p_unit = 'tokens' then coalesce(v_input + v_output, v_input, v_output) end);
end $$;

create or replace function _add_amounts(p_left jsonb, p_right jsonb) returns jsonb
language sql immutable
return p_left || coalesce((
    select jsonb_object_agg(key, trim_scale(coalesce((p_left -> key)::numeric, 0) + value::numeric))
    from jsonb_each(p_right)), '{}');
