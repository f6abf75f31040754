-- Models' names, prices and fallbacks. A request carries its model's price from the moment it arrives.

-- Ollama takes all of Llama3, library/llama3 and llama3:latest for one name.
create or replace function _model_key(p_name text) returns text
language sql immutable
return regexp_replace(lower(p_name collate "C"), '^(registry\.ollama\.ai/)?(library/)?|:latest$', '', 'g') collate "default";

-- The name as a host spells it. One that nobody serves stays as it is.
create or replace function _served_name(p_name text) returns text
language plpgsql stable as $$
begin
    return coalesce(
        (select name from _model_name where key = _model_key(p_name) order by name <> p_name, name collate "C" limit 1), p_name);
end $$;

create or replace function _price_of(p_setting _model_setting) returns jsonb
language sql stable
return case when p_setting.currency is not null then jsonb_strip_nulls(jsonb_build_object(
    'currency', p_setting.currency, 'input', p_setting.input_price, 'output', p_setting.output_price,
    'cached_input', p_setting.cached_input_price, 'cache_write', p_setting.cache_write_price)) end;

-- The keys of all names of the model that has this one.
create or replace function _keys_of_model(p_name text) returns text[]
language plpgsql stable as $$
begin
    return array(select sibling.key from _model_name own join _model_name sibling using (model_id) where own.name = p_name);
end $$;

-- A name's own price and fallbacks, or else those of another name of the same model.
create or replace function _model_terms(p_name text, out price jsonb, out fallbacks text[])
language plpgsql stable as $$
declare
    v_setting _model_setting;
begin
    for v_setting in
        select * from _model_setting where key = any(_model_key(p_name) || _keys_of_model(p_name))
        order by key <> _model_key(p_name), key
    loop
        price := coalesce(price, _price_of(v_setting));
        fallbacks := coalesce(fallbacks, v_setting.fallbacks);
    end loop;
end $$;

-- Amounts of tokens, with the money that they cost unless that is given. Cached tokens are part of the input.
create or replace function _with_money(p_amounts jsonb, p_price jsonb) returns jsonb
language plpgsql immutable as $$
declare
    v_input numeric := coalesce(_amount(p_amounts, 'input_tokens'), 0);
    v_cached numeric := least(coalesce(_amount(p_amounts, 'cached_input_tokens'), 0), v_input);
    v_written numeric := least(coalesce(_amount(p_amounts, 'cache_write_tokens'), 0), v_input - v_cached);
begin
    if p_price is null or not p_amounts ?| '{input_tokens,output_tokens}' then
        return p_amounts;
    end if;
    return jsonb_build_object(p_price ->> 'currency', trim_scale(round((
        (v_input - v_cached - v_written) * (p_price -> 'input')::numeric
        + v_cached * coalesce(p_price -> 'cached_input', p_price -> 'input')::numeric
        + v_written * coalesce(p_price -> 'cache_write', p_price -> 'input')::numeric
        + coalesce(_amount(p_amounts, 'output_tokens'), 0) * (p_price -> 'output')::numeric) / 1000000, 9))) || p_amounts;
end $$;

create or replace function _estimated_tokens(p_options jsonb) returns jsonb
language sql stable as $$
    select jsonb_strip_nulls(jsonb_build_object(
        'input_tokens', p_options -> 'estimated_input_tokens', 'output_tokens', p_options -> 'max_output_tokens'))
$$;

-- A request's options with a price. If it says how much output it may use, its cost gains the money for its tokens.
create or replace function _with_price(p_options jsonb, p_price jsonb) returns jsonb
language plpgsql immutable as $$
declare
    v_tokens jsonb := _estimated_tokens(p_options) || coalesce(p_options -> 'cost', '{}');
begin
    return case when p_price is null then p_options
        when not v_tokens ? 'output_tokens' then p_options || jsonb_build_object('price', p_price)
        else p_options || jsonb_build_object('price', p_price, 'cost', _with_money(v_tokens, p_price)) end;
end $$;

create or replace function _with_model(p_options jsonb) returns jsonb
language plpgsql stable as $$
declare
    v_name text := _served_name(p_options ->> 'model');
begin
    return _with_price(p_options || jsonb_build_object('model', v_name), (_model_terms(v_name)).price);
end $$;

-- The gateway reports all that it sends on. If it died first, the call may have run to its end.
-- A lease that expires after it was told to stop has that as its cause.
create or replace function _priced_usage(p_options jsonb, p_usage jsonb, p_cause text) returns jsonb
language plpgsql immutable as $$
begin
    if p_usage is null and p_options ? 'metered' then
        p_usage := case when p_cause in ('lease_expired', 'timeout', 'preempted')
            then _estimated_tokens(p_options) || '{"estimated": 1}'
            else '{"input_tokens": 0, "output_tokens": 0}' end;
    end if;
    return case when p_usage is not null then _with_money(p_usage, p_options -> 'price') end;
end $$;

create or replace function set_model(
    name text, input_price numeric default null, output_price numeric default null, cached_input_price numeric default null,
    cache_write_price numeric default null, currency text default null, fallbacks text[] default null
) returns void language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
begin
    perform _check_name('the model''s name', name);
    perform _check_name('a fallback''s name', fallback) from unnest(fallbacks) fallback;
    perform _refuse(format('%s must be from 0 to 1000000000 for a million tokens, not %s', setting, price))
    from unnest('{input_price,output_price,cached_input_price,cache_write_price}'::text[],
        array[input_price, output_price, cached_input_price, cache_write_price]) given (setting, price)
    where price not between 0 and 1e9;
    currency := lower(btrim(currency));
    if num_nonnulls(input_price, output_price, cached_input_price, cache_write_price, currency) > 0
        and num_nulls(input_price, output_price) > 0
    then
        perform _refuse('a price needs both input_price and output_price: 0 is free');
    elsif currency !~ '^[a-z][a-z0-9_]{0,62}$' or currency ~ 'tokens$' or currency in ('requests', 'estimated') then
        perform _refuse(format('currency must be a budget''s kind of money, such as usd, not %s', _quoted(currency)));
    elsif cardinality(fallbacks) > 8 then
        perform _refuse(format('%s fallbacks are over the limit of 8', cardinality(fallbacks)), 'CO009');
    elsif (select count(distinct _model_key(each_name)) <> count(*) from unnest(fallbacks || name) each_name) then
        perform _refuse('fallbacks must name other models, and each of them once');
    elsif input_price is null and coalesce(fallbacks, '{}') = '{}' then
        delete from _model_setting where key = _model_key(name);
        return;
    end if;
    insert into _model_setting values (
        _model_key(name), name, input_price, output_price, cached_input_price, cache_write_price,
        case when input_price is not null then coalesce(currency, 'usd') end, nullif(fallbacks, '{}'))
    on conflict (key) do update set
        input_price = excluded.input_price, output_price = excluded.output_price,
        cached_input_price = excluded.cached_input_price, cache_write_price = excluded.cache_write_price,
        currency = excluded.currency, fallbacks = excluded.fallbacks;
end $$;
comment on function set_model is
    'Replaces a model''s prices, each for a million tokens, and the models that the gateway falls back to. '
    'currency is the kind that budgets count, by default usd. With only the name, it removes them.';
