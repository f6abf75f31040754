-- What an admin has declared of models and remote runtimes, and what is wrong with it.

create or replace view model_settings as
select name as model, input_price, output_price, cached_input_price, cache_write_price, currency,
    coalesce(fallbacks, '{}') as fallbacks, exists (select from _model_name where key = setting.key) as served
from _model_setting setting;
comment on view model_settings is 'The prices and fallbacks that set_model has given to a name, served or not.';
select _describe_columns('model_settings', '{
    "model": "The name, as it was first given.",
    "input_price": "For a million tokens. Null: it has no price of its own.",
    "output_price": "For a million tokens.",
    "cached_input_price": "For a million input tokens read from the provider''s cache. Null: input_price.",
    "cache_write_price": "For a million input tokens written to that cache. Null: input_price.",
    "currency": "The kind of charge that its prices are in.",
    "fallbacks": "The models that the gateway tries in its place, in order.",
    "served": "A host or a remote runtime has a model of this name."
}');

create or replace function settings_of_model(model text) returns setof model_settings
language sql stable security definer set search_path from current
as $$ select * from model_settings where _model_key(model_settings.model) = _model_key($1) $$;
comment on function settings_of_model is 'The row of model_settings for any spelling of a name, if there is one.';

create or replace view runtimes as
select name, url, key_header, 'COORDINATOR_UPSTREAM_KEY_' || _key_variable(name) collate "default" as key_variable,
    _remote_host(name) as resource, models,
    (select max(held_until) from _model where host = _remote_host(name) and held_until > (select _now())) as held_until
from _runtime;
comment on view runtimes is 'Remote runtimes: the hosted providers that the gateway calls.';
select _describe_columns('runtimes', '{
    "name": "Its name.",
    "url": "Its base URL.",
    "key_header": "The header that carries its key. Null: the usual one of the call''s format.",
    "key_variable": "The environment variable in which `coordinator serve` finds its key.",
    "resource": "The resource on which its calls wait, which has its rate and budget.",
    "models": "Its models, as they were declared.",
    "held_until": "It gets no calls until then: it refused one, has no quota left or was out of reach."
}');

create or replace view _spending_diagnoses (code, severity, subject, problem, cure) as
select 'no_price', 'warning', model,
    format('model %s of the remote runtime %s has no price, so its cost is not recorded, and a budget of money refuses its calls',
        to_json(model), to_json(runtime)),
    format('run: coordinator models set %s --input-price N --output-price N', _shell_word(model))
from models where kind = 'remote' and currency is null
union all
select 'unserved_model', 'warning', model, format('model %s has a price, and nobody serves it', to_json(model)),
    format('check its spelling, or run: coordinator models set %s --no-price', _shell_word(model))
from model_settings where currency is not null and not served
union all
select 'unserved_model', 'warning', model,
    format('model %s falls back to %s, which nobody serves', to_json(model), to_json(fallback)),
    format('declare that model, or name others: coordinator models set %s --fallback NAME', _shell_word(model))
from model_settings, unnest(fallbacks) fallback where not exists (select from _model_name where key = _model_key(fallback))
union all
select 'misspelled', 'warning', b.name,
    format('budget %s counts %s, and calls to models are charged in %s', to_json(b.name), kind, kind || 's'),
    format('if it is meant for them, give it a limit of %s', kind || 's')
from _budget b, jsonb_object_keys(b.limits) kind
where b.name is not null and b.retired_at is null and kind in ('token', 'input_token', 'output_token', 'request')
    and not b.limits ? (kind || 's') and exists (select from _model_name)
union all
select 'misspelled', 'warning', name,
    format('resource %s binds no call of the gateway, since those wait on "inference"', to_json(name)),
    format('give its settings to "inference", and run: coordinator resource drop %s', _shell_word(name))
from _resource where lower(name) = 'inference' and name <> 'inference' and not dropped and exists (select from _model_name)
union all
select 'no_budget', 'error', t.id::text,
    format('token %s carries the budget %s, which has been dropped, so its requests are refused',
        coalesce(to_json(t.name)::text, t.id::text), to_json(budget)),
    format('set that budget again, or replace it: coordinator token set %s --budget NAME', t.id)
from _token t, jsonb_array_elements_text(t.settings -> 'budget') budget
where t.subject is null and _token_status(t, (select _now())) = 'active'
    and not exists (select from _budget where name = budget and retired_at is null)
union all
select 'no_budget', 'error', r.name,
    format('resource %s has the budget %s, which has been dropped, so its requests are refused', to_json(r.name), to_json(r.budget)),
    format('set that budget again, or run: coordinator resource update %s --reset budget', _shell_word(r.name))
from _resource r
where r.budget is not null and not r.dropped and not exists (select from _budget where name = r.budget and retired_at is null);
