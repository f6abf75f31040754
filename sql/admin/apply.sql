-- Declared settings. This calls the functions that set them, so it adds no rule of its own, and the
-- difference that it reports is what those calls recorded as changes.

create or replace function _key_path(p_path text, p_key text) returns text
language sql stable as $$
    select concat_ws('.', p_path, case when p_key ~ '^[A-Za-z0-9_-]{1,80}$' then p_key else _quoted(p_key) end)
$$;

-- The entries of a table whose keys are names.
create or replace function _named(p_path text, p_value jsonb) returns table (name text, path text, value jsonb)
language plpgsql as $$
begin
    if jsonb_typeof(p_value) <> 'object' then
        perform _refuse(format('%s must be a table, not %s', coalesce(p_path, 'the settings'), left(p_value::text, 80)));
    end if;
    return query select key, _key_path(p_path, key), entry.value from jsonb_each(p_value) entry;
end $$;

-- A table whose keys are settings, in whatever case they were typed.
create or replace function _settings(p_path text, p_value jsonb, p_allowed text[]) returns jsonb
language plpgsql as $$
declare
    v_settings jsonb := '{}';
    v_key text;
    v record;
begin
    for v in select * from _named(p_path, p_value) loop
        v_key := replace(lower(v.name collate "C"), '-', '_');
        if v_key <> all(p_allowed) then
            perform _refuse(format('%s is not a setting; these are: %s%s', v.path, array_to_string(p_allowed, ', '),
                case when p_path like '%.%' and jsonb_typeof(v.value) = 'object'
                    then '. A name with a dot in it needs quotes, as in [models."llama3.2"]' end));
        elsif v_settings ? v_key then
            perform _refuse(format('%s is given twice', v.path));
        end if;
        v_settings := v_settings || jsonb_build_object(v_key, v.value);
    end loop;
    return v_settings;
end $$;

-- Calls a function with arguments by name. An error says where in the settings it arose.
create or replace function _apply_call(p_path text, p_function regproc, p_arguments jsonb) returns void
language plpgsql as $$
declare
    v_arguments text[] := '{}';
    v_where text;
    v_text text;
    v_fault text;
    v record;
begin
    for v in
        select key, value, pg_proc.proargtypes[array_position(pg_proc.proargnames, key) - 1]::regtype as type
        from jsonb_each(p_arguments), pg_proc where pg_proc.oid = p_function and value <> 'null'
    loop
        v_where := _key_path(p_path, v.key);
        v_text := case when v.type = 'jsonb'::regtype then v.value::text
            when v.type in ('text[]'::regtype, 'integer[]'::regtype) then array(select jsonb_array_elements_text(v.value))::text
            when v.type = 'text'::regtype and jsonb_typeof(v.value) <> 'string' then null
            else v.value #>> '{}' end;
        if v_text is null then
            perform _refuse(format('must be text in quotes, not %s', left(v.value::text, 80)));
        elsif v.type in ('interval'::regtype, 'numeric'::regtype) and jsonb_typeof(v.value) <> 'number' then
            v_fault := case when v.type = 'interval'::regtype then _duration_fault(v_text)
                when v_text ~ '[,$€£]' then 'is not a plain number such as 2.5, with no comma or currency sign'
                else _point_fault(v_text) end;
            perform _refuse(format('invalid input: %s %s', _quoted(v_text), v_fault)) where v_fault is not null;
            v_text := case when v.type = 'interval'::regtype then _duration(v_text)::text else v_text end;
        end if;
        execute format('select %L::%s', v_text, v.type);
        v_arguments := v_arguments || format('%I => %L::%s', v.key, v_text, v.type);
    end loop;
    v_where := p_path;
    execute format('select %s(%s)', p_function, array_to_string(v_arguments, ', '));
exception when others then
    if sqlstate !~ '^(22|CO)' or sqlstate = 'CO005' then
        raise;
    end if;
    perform _refuse(format('%s: %s', v_where, sqlerrm));
end $$;

-- The settings that a function takes: the names of its arguments, in order, but for p_others.
create or replace function _settings_of(p_function regproc, p_others text[]) returns text[]
language sql stable as $$
    select array(
        select name from pg_proc, unnest(proargnames[:pronargs]) with ordinality arguments (name, nth)
        where oid = p_function and name <> all(p_others) order by nth)
$$;

create or replace function _only(p_settings jsonb, p_keys text[]) returns jsonb
language sql immutable as $$
    select coalesce(jsonb_object_agg(key, value), '{}') from jsonb_each(p_settings) where key = any(p_keys)
$$;

create or replace function _left_out(p_settings jsonb, p_keys text[]) returns text[]
language sql immutable as $$
    select array(select key from unnest(p_keys) key where coalesce(p_settings -> key, 'null') = 'null')
$$;

-- A host's entry, which is a table or its number of slots.
create or replace function _host_settings(p_path text, p_value jsonb) returns jsonb
language plpgsql as $$
declare
    v_given constant jsonb := jsonb_strip_nulls(case when jsonb_typeof(p_value) = 'object'
        then _settings(p_path, p_value, _settings_of('set_host', '{resource,host}'))
        else jsonb_build_object('capacity', p_value) end);
begin
    if v_given ->> 'capacity' !~ '^[0-9]{1,9}$' then
        perform _refuse(format('%s must be a number of slots, not %s',
            case when jsonb_typeof(p_value) = 'object' then _key_path(p_path, 'capacity') else p_path end,
            left((v_given -> 'capacity')::text, 80)));
    elsif v_given ->> 'disabled_slots' !~ '^\[([0-9]{1,9}(, [0-9]{1,9})*)?\]$' then
        perform _refuse(format('%s must be a list of slot numbers, not %s',
            _key_path(p_path, 'disabled_slots'), left((v_given -> 'disabled_slots')::text, 80)));
    elsif jsonb_typeof(v_given -> 'tags') <> 'array' then
        return v_given || jsonb_build_object('tags', jsonb_build_array(v_given -> 'tags'));
    end if;
    return v_given;
end $$;

-- Returns what stays as an operator left it: a host that was taken out of service, and slots that were disabled.
-- A null p_value is a host that the settings do not name.
create or replace function _apply_host(r _resource, p_host text, p_path text, p_value jsonb) returns jsonb
language plpgsql as $$
declare
    v_host constant _host := _host_of(r, p_host);
    v_given constant jsonb := _host_settings(p_path, p_value);
    v_is_named constant boolean := p_value is not null and v_given -> 'declared' is distinct from 'false';
    v_is_out constant boolean := v_host.capacity is not distinct from 0 and not v_host.out_by_apply;
    v_capacity constant integer := case when v_is_out then 0 else (v_given ->> 'capacity')::integer end;
    v_listed constant int4multirange := _as_ranges(array(select jsonb_array_elements_text(v_given -> 'disabled_slots')::integer));
    v_by_hand int4multirange := v_host.disabled - v_host.disabled_by_apply;
    v_call jsonb := v_given || jsonb_build_object('resource', r.name, 'host', p_host);
begin
    if v_capacity is distinct from 0 then
        v_by_hand := v_by_hand * _slots_below(coalesce(v_capacity, r.per_host, 0));
    end if;
    -- Under declared_hosts_only, keeping such a host would leave it its other slots.
    if not v_is_named and not v_is_out and (v_by_hand = '{}' or r.declared_hosts_only) then
        perform _apply_call(p_path, 'set_host', v_call || '{"declared": false}');
        return '[]';
    end if;
    -- In one call, since each is a turn that could give out a slot which is about to be disabled.
    update _host set capacity = null where resource_id = r.id and host = p_host and v_capacity is null;
    perform _apply_call(p_path, 'set_host', '{"tags": []}' || v_call || jsonb_build_object(
        'capacity', v_capacity, 'disabled_slots', _slot_list(v_listed + v_by_hand),
        'declared', case when v_is_named then v_given -> 'declared' end));
    update _host set out_by_apply = v_capacity is not distinct from 0 and not v_is_out, disabled_by_apply = v_listed - v_by_hand
    where resource_id = r.id and host = p_host;
    return (
        select coalesce(jsonb_agg(jsonb_build_object('host', p_host, 'setting', setting, 'value', value, 'why', why)), '[]')
        from (values
            (v_is_out and v_is_named and v_given ->> 'capacity' is distinct from '0',
                'capacity', '0'::jsonb, 'an operator took it out of service'),
            (not v_listed @> v_by_hand, 'disabled_slots', to_jsonb(_slot_list(v_listed + v_by_hand)),
                'an operator disabled ' || array_to_string(_slot_list(v_by_hand - v_listed), ', '))
        ) kept (differs, setting, value, why) where differs);
end $$;

create or replace function _apply_hosts(r _resource, p_path text, p_hosts jsonb) returns jsonb
language plpgsql as $$
declare
    v_kept jsonb := '[]';
    v record;
begin
    for v in
        select * from _named(_key_path(p_path, 'hosts'), p_hosts)
        union all
        select host, p_path, null from _host
        where resource_id = r.id and declared and r.per_host is not null and (p_hosts ? host) is not true
    loop
        v_kept := v_kept || _apply_host(r, v.name, v.path, v.value);
    end loop;
    return v_kept;
end $$;

create or replace function _apply_resource(p_name text, p_path text, p_value jsonb) returns jsonb
language plpgsql as $$
declare
    v_rate_keys constant text[] := _settings_of('set_rate', '{resource,tenant,per_tenant}');
    v_tenant_keys constant text[] := _settings_of('set_tenant', '{resource,tenant,reset,declared}');
    v_modes constant text[] := '{capacity,unlimited,strict_priority}';  -- which `reset` does not take
    v_plain constant text[] := _settings_of('register_resource',
        '{name,state,reset,create_only,tenant_rate}' || v_modes || v_rate_keys);
    v_given jsonb := _settings(p_path, p_value, v_modes || v_plain || v_rate_keys || '{tenant_rate,tenants,hosts}');
    v_this constant jsonb := jsonb_build_object('resource', p_name);
    v_id bigint;
    v_own jsonb;
    v record;
begin
    if lower(v_given ->> 'aging') in ('off', 'false') then
        if v_given -> 'strict_priority' = 'false' then
            perform _refuse(format('%s: aging off is strict priority, so strict_priority cannot be false', p_path));
        end if;
        v_given := v_given - 'aging' || '{"strict_priority": true}';
    end if;
    if p_name = 'inference' or p_name in (select _remote_host(name) from _runtime) then  -- they have defaults of their own
        v_given := (_gateway_defaults() -> 'queue') - case when v_given ? 'capacity' then 'unlimited' else '' end
            - case when v_given ? 'aging' then 'strict_priority' else '' end || v_given;
    end if;
    if not v_given ?| '{capacity,unlimited}' then
        v_given := v_given || case
            when p_name = 'default' or v_given ?| '{per_host,tenant_limit,rate,tenant_rate,adaptive,budget}'
            then '{"unlimited": true}' else '{"capacity": 1}' end::jsonb;
    end if;
    perform _apply_call(p_path, 'register_resource',
        jsonb_build_object('name', p_name, 'reset', _left_out(v_given, v_plain))
        || _only(v_given, v_modes || v_plain));
    perform _apply_call(p_path, 'set_rate', v_this || _only(v_given, v_rate_keys));
    perform _apply_call(_key_path(p_path, 'tenant_rate'), 'set_rate', v_this || '{"per_tenant": true}' || case
        when jsonb_typeof(v_given -> 'tenant_rate') = 'object'
            then _settings(_key_path(p_path, 'tenant_rate'), v_given -> 'tenant_rate', v_rate_keys)
        else jsonb_build_object('rate', v_given -> 'tenant_rate') end);

    v_id := (_find_resource(p_name)).id;
    for v in
        select * from _named(_key_path(p_path, 'tenants'), v_given -> 'tenants')
        union all
        select tenant, p_path, '{}' from (
            select tenant from _tenant where resource_id = v_id and declared
            union
            select tenant from _rate where resource_id = v_id and tenant <> '') overridden
        where (v_given -> 'tenants' ? tenant) is not true
    loop
        v_own := _settings(v.path, v.value, v_tenant_keys || v_rate_keys);
        perform _apply_call(v.path, 'set_tenant', v_this || _only(v_own, v_tenant_keys)
            || jsonb_build_object('tenant', v.name, 'reset', _left_out(v_own, v_tenant_keys),
                'declared', (v_given -> 'tenants' ? v.name) is true));
        perform _apply_call(v.path, 'set_rate',
            v_this || _only(v_own, v_rate_keys) || jsonb_build_object('tenant', v.name));
    end loop;
    return _apply_hosts(_find_resource(p_name), p_path, v_given -> 'hosts');
end $$;

create or replace function _apply_budget(p_name text, p_path text, p_value jsonb) returns void
language plpgsql as $$
declare
    v_given jsonb := _settings(p_path, p_value, _settings_of('set_budget', '{name,tenant}') || '{tenants}');
    v_id bigint;
    v record;
begin
    perform _apply_call(p_path, 'set_budget',
        '{"limits": {}, "per_tenant": false}' || (v_given - 'tenants') || jsonb_build_object('name', p_name));
    v_id := (_find_budget(p_name)).id;
    for v in
        select * from _named(_key_path(p_path, 'tenants'), v_given -> 'tenants')
        union all
        select tenant, p_path, '{}' from _account
        where budget_id = v_id and limits is not null and (v_given -> 'tenants' ? tenant) is not true
    loop
        perform _apply_call(v.path, 'set_budget', jsonb_build_object('name', p_name, 'tenant', v.name, 'limits', v.value));
    end loop;
end $$;

-- Its state is no setting: an operator may have suspended it.
create or replace function _apply_workspace(p_name text, p_path text, p_value jsonb) returns void
language plpgsql as $$
declare
    v_given constant jsonb := _settings(p_path, p_value, _settings_of('set_workspace', '{name,state,reset}'));
begin
    perform _apply_call(p_path, 'set_workspace', '{"max_priority": 100, "max_lease_ttl": "1h", "budgets": []}'
        || v_given || jsonb_build_object('name', p_name, 'reset', _left_out(v_given, '{max_machines}')));
end $$;

create or replace function _apply_schedule(p_name text, p_path text, p_value jsonb) returns void
language plpgsql as $$
declare
    v_given jsonb := _settings(p_path, p_value, _settings_of('set_schedule', '{name}'));
begin
    perform _refuse(format('%s is missing', _key_path(p_path, needed)))
    from unnest(array['cron', 'task']) needed where not v_given ? needed;
    perform _apply_call(p_path, 'set_schedule', v_given || jsonb_build_object('name', p_name));
end $$;

create or replace function _apply_model(p_name text, p_path text, p_value jsonb) returns void
language plpgsql as $$
declare
    v_given jsonb := _settings(p_path, p_value, _settings_of('set_model', '{name}'));
begin
    if jsonb_typeof(v_given -> 'fallbacks') not in ('array', 'null') then
        v_given := v_given || jsonb_build_object('fallbacks', jsonb_build_array(v_given -> 'fallbacks'));
    end if;
    perform _apply_call(p_path, 'set_model', v_given || jsonb_build_object('name', p_name));
end $$;

-- A remote runtime, its models' prices and its resource. p_elsewhere has the models that have a table of their own.
create or replace function _apply_runtime(p_name text, p_path text, p_value jsonb, p_elsewhere jsonb) returns void
language plpgsql as $$
declare
    v_own constant text[] := '{kind}' || _settings_of('set_runtime', '{name}');
    v_rate_keys constant text[] := _settings_of('set_rate', '{resource,tenant,per_tenant}');
    v_model_keys constant text[] := _settings_of('set_model', '{name}');
    v_given constant jsonb := _settings(p_path, p_value, v_own || v_rate_keys
        || '{budget,capacity,tenant_limit,tenant_rate,tenants,fair_share,aging,max_depth,queue_timeout}');
    v_rate jsonb := _gateway_defaults() -> 'rate';
    v_models jsonb := '{}';
    v_model jsonb;
    v record;
begin
    perform _refuse(format('%s is missing', _key_path(p_path, needed)))
    from unnest('{kind,url,models}'::text[]) needed where not v_given ? needed;
    if lower(v_given ->> 'kind') is distinct from 'remote' then
        perform _refuse(format('%s must be "remote": the other kinds go in the file of `coordinator host`', _key_path(p_path, 'kind')));
    end if;
    for v in select * from _named(_key_path(p_path, 'models'), v_given -> 'models') loop
        v_model := _settings(v.path, v.value, '{runtime_model,aliases,parallel}' || v_model_keys);
        v_models := v_models || jsonb_build_object(v.name, v_model - v_model_keys);
        if not exists (select from _named('models', p_elsewhere) other where _model_key(other.name) = _model_key(v.name)) then
            perform _apply_model(v.name, v.path, _only(v_model, v_model_keys));
        elsif v_model ?| v_model_keys then
            perform _refuse(format('%s and %s both have a price or fallbacks: keep them together',
                v.path, _key_path('models', v.name)));
        end if;
    end loop;
    perform _apply_call(p_path, 'set_runtime',
        _only(v_given, '{url,key_header}') || jsonb_build_object('name', p_name, 'models', v_models));
    if v_given ? 'rate' or v_given -> 'adaptive' = 'false' then
        v_rate := '{}';
    elsif v_given ?| '{initial_rate,min_rate,max_rate}' then  -- the others follow from those, as on any resource
        v_rate := '{"adaptive": true}';
    end if;
    perform _apply_resource(_remote_host(p_name), p_path, v_rate || (v_given - v_own));
end $$;

create or replace function apply(settings jsonb, dry_run boolean default false)
returns table (kind text, name text, part text, setting text, old jsonb, new jsonb, details jsonb)
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_column
declare
    v_given jsonb := _settings(null, settings, '{resources,budgets,runtimes,models,workspaces,schedules,retention}');
    v_last_change bigint := coalesce((select max(id) from _change), 0);
    v_remote text[] := array(select _remote_host(name) from _named('runtimes', v_given -> 'runtimes') order by 1);
    v_changes _change[];
    v_kept jsonb;
begin
    perform _refuse(format('%s belongs to a runtime: give its settings there', _key_path('resources', host)))
    from unnest(v_remote) host where v_given -> 'resources' ? host;
    perform _refuse(format('%s and %s are one model: keep its settings together', min(path), max(path)))
    from _named('models', v_given -> 'models') group by _model_key(name) having count(*) > 1;
    begin
        -- All at once and in the lock order, since they are held until the end.
        perform _lock_model_host(host) from unnest(v_remote) host;
        perform from _budget where v_given -> 'budgets' ? name order by id for no key update;
        perform _lock_ledgers(array(select id from _resource where v_given -> 'resources' ? name or name = any(v_remote)));
        perform _apply_budget(name, path, value) from _named('budgets', v_given -> 'budgets');
        select jsonb_object_agg(name, _apply_resource(name, path, value)) into v_kept
        from _named('resources', v_given -> 'resources');
        perform _apply_runtime(name, path, value, v_given -> 'models') from _named('runtimes', v_given -> 'runtimes');
        perform _apply_model(name, path, value) from _named('models', v_given -> 'models');
        perform _apply_workspace(name, path, value) from _named('workspaces', v_given -> 'workspaces');
        perform _apply_schedule(name, path, value) from _named('schedules', v_given -> 'schedules');
        perform _apply_call('retention', 'set_retention',
            _settings('retention', v_given -> 'retention', _settings_of('set_retention', '{}')))
        where v_given ? 'retention';
        v_changes := array(select _change from _change where id > v_last_change and xid = pg_current_xact_id());
        if dry_run then
            raise sqlstate 'UNDO1';
        end if;
    exception when sqlstate 'UNDO1' then
        null;
    end;
    return query
    select kind, name, part, setting, before, after, '{}'::jsonb from (
        select kind, name, part, setting, min(id) as id,
            (array_agg(made.old order by id))[1] as before, (array_agg(made.new order by id desc))[1] as after
        from unnest(v_changes) made group by kind, name, part, setting) net
    where before is distinct from after order by id;
    return query
    select 'host', key, kept ->> 'host', kept ->> 'setting', kept -> 'value', kept -> 'value',
        jsonb_build_object('kept', kept -> 'why')
    from jsonb_each(v_kept), jsonb_array_elements(value) kept;
end $$;

comment on function apply is
    'Makes the resources, budgets, remote runtimes, models'' prices, workspaces and schedules in `settings` as declared, '
    'all or none, and returns what changed. '
    'What is not named is left alone. So are a host that an operator took out and a slot that one disabled: '
    'their rows have `kept` in details. '
    'With dry_run it returns the same and changes nothing.';
