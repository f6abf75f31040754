-- Remote runtimes: hosted providers. Each has a host of its own, with no agent and no memory, on which its
-- models are always ready, and a resource of the same name on which its calls wait.

create or replace function _remote_host(p_runtime text) returns text
language sql immutable return 'runtime:' || p_runtime;

create or replace function _is_remote(p_model_host _model_host) returns boolean
language sql immutable return p_model_host.expires_at = 'infinity';

create or replace function _check_not_remote(p_model_host _model_host) returns void
language plpgsql as $$
begin
    if _is_remote(p_model_host) then
        perform _refuse(format('%s is a remote runtime, which only set_runtime and drop_runtime change',
            _quoted(p_model_host.host)), 'CO065');
    end if;
end $$;

-- The end of the name of the variable in which the gateway finds a runtime's key.
create or replace function _key_variable(p_runtime text) returns text
language sql immutable as $$ select regexp_replace(upper(p_runtime), '[^A-Z0-9]', '_', 'g') collate "C" $$;

-- The queue of `inference` and of a provider, and a provider's rate. That starts high, and follows what the provider says.
-- One caller can provoke refusals, so it stays at a call a second, and holds see to anything slower.
create or replace function _gateway_defaults() returns jsonb
language sql immutable as $$ select '{
    "queue": {"unlimited": true, "strict_priority": true, "max_depth": 512},
    "rate": {"adaptive": true, "initial_rate": 1000, "min_rate": 1, "max_rate": 10000}
}'::jsonb $$;

-- A model's entry, as an agent would declare it.
create or replace function _remote_model(p_name text, p_path text, p_value jsonb, p_url text, p_key_header text)
returns jsonb language plpgsql as $$
declare
    v_given jsonb := jsonb_strip_nulls(_settings(p_path, p_value, '{runtime_model,aliases,parallel}'));
    v_fault text := coalesce(
        'runtime_model ' || _option_fault('{"type": "name"}', coalesce(v_given -> 'runtime_model', '"-"')),
        'aliases ' || _residency_option_fault('models', coalesce(v_given -> 'aliases', '[]')),
        'parallel ' || _option_fault('{"type": "integer", "min": 1, "max": 100000}', coalesce(v_given -> 'parallel', '1')));
begin
    perform _refuse(format('%s: %s', p_path, v_fault)) where v_fault is not null;
    return (
        select jsonb_build_object(
            'name', p_name, 'memory', 0, 'url', p_url, 'parallel', coalesce((v_given -> 'parallel')::integer, 100000),
            'names', jsonb_object_agg(name, coalesce(v_given ->> 'runtime_model', p_name)),
            'details', jsonb_object_agg(name, jsonb_strip_nulls(jsonb_build_object('key_header', p_key_header))))
        from jsonb_array_elements_text(coalesce(v_given -> 'aliases', '[]') || to_jsonb(p_name)) name);
end $$;

create or replace function set_runtime(name text, url text, models jsonb, key_header text default null)
returns void language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    v_host constant text := _remote_host(name);
    v_now timestamptz;
    v_kept bigint[];
begin
    url := rtrim(btrim(url), '/');
    if (name ~ '^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$') is not true then
        perform _refuse(format('a runtime''s name must be up to 63 letters, digits, dots, - and _, not %s', _quoted(name)));
    elsif (url ~* '^https?://(\[[0-9a-f:.]+\]|[a-z0-9._-]+)(:[0-9]{1,5})?(/[^?#\s]*)?$') is not true then
        -- It is not repeated, since it may hold a key.
        perform _refuse(format('url must be a base URL such as https://api.example.com/v1, with no user, password or query. '
            'The key goes in $COORDINATOR_UPSTREAM_KEY_%s, where `coordinator serve` runs', _key_variable(name)));
    elsif url ~* '://.+/(completions|responses|messages|embeddings)$' then
        perform _refuse('url must be a base URL such as https://api.example.com/v1: the gateway adds each call''s route, '
            'such as /chat/completions');
    elsif key_header !~ '^[A-Za-z][A-Za-z0-9-]{0,30}$' then
        perform _refuse('key_header must be the name of a header, such as api-key');
    elsif jsonb_typeof(models) is distinct from 'object' or models = '{}' then
        perform _refuse('models must be a table with an entry for each model');
    elsif (select count(*) from jsonb_object_keys(models)) > 1000 then
        perform _refuse('models are over the limit of 1000 for one runtime', 'CO009');
    end if;
    insert into _model_host (host, budget, max_wait, token, ttl, expires_at)
    values (v_host, 0, '0', 0, '0', 'infinity') on conflict do nothing;
    if not _is_remote(_lock_model_host(v_host)) then
        perform _refuse(format('an agent has taken the host name %s', _quoted(v_host)), 'CO065');
    end if;
    perform _refuse(format('runtime %s on host %s would be sent the same key: choose another name',
        _quoted(m.runtime), _quoted(m.host)))
    from _model m where m.host <> v_host and _key_variable(m.runtime) = _key_variable(name);

    v_now := _now();
    v_kept := array(
        select _declare_model(v_host, jsonb_build_object('name', name, 'kind', 'remote', 'control', 'advisory'),
            _remote_model(each_model.name, each_model.path, each_model.value, url, key_header), v_now)
        from _named('models', models) each_model);
    delete from _model m where m.host = v_host and m.id <> all(v_kept);
    update _model m set state = 'ready', ready_at = v_now where m.host = v_host and m.state <> 'ready';
    -- Otherwise a prompt could leave the premises, or stay, by chance.
    perform _refuse(format('the name %s is taken by model %s on host %s: choose another, and say what the provider '
        'calls it with runtime_model', _quoted(own.name), _quoted(m.model), _quoted(m.host)))
    from _model_name own join _model_name other on other.key = own.key and other.model_id <> own.model_id
    join _model m on m.id = other.model_id where own.model_id = any(v_kept);
    insert into _runtime values (name, url, key_header, models) on conflict on constraint _runtime_pkey do update
        set url = excluded.url, key_header = excluded.key_header, models = excluded.models;

    if not exists (select from _resource r where r.name = v_host and not r.dropped) then
        perform _apply_call(name, 'register_resource', _gateway_defaults() -> 'queue' || jsonb_build_object('name', v_host));
        perform _apply_call(name, 'set_rate', _gateway_defaults() -> 'rate' || jsonb_build_object('resource', v_host));
    end if;
    perform _inference_resource(), _serve_waiting(v_host);
end $$;
comment on function set_runtime is
    'Declares a hosted provider for the gateway, or replaces its declaration. `models` has an object for each, '
    'with any of runtime_model, aliases and parallel. Its calls wait on the resource runtime:NAME.';

create or replace function drop_runtime(name text) returns void
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    v_host constant text := _remote_host(name);
begin
    if _is_remote(_lock_model_host(v_host)) is not true then
        perform _refuse(format('unknown remote runtime %s', _quoted(name)), 'CO064');
    elsif exists (select from _memory_use where host = v_host) then
        perform _refuse(format('runtime %s has running calls: drain the resource %s first', _quoted(name), _quoted(v_host)),
            'CO065');
    end if;
    delete from _model where host = v_host;
    perform _serve_waiting(v_host), drop_resource(v_host) from _resource r where r.name = v_host and not r.dropped;
    delete from _model_host where host = v_host;
    delete from _runtime where _runtime.name = name;
end $$;
comment on function drop_runtime is 'Removes a hosted provider that has no calls, with its resource. Prices and history stay.';
