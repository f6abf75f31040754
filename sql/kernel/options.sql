-- A request's options, and the lane and priority that follow from them.

-- Every option. `type` is checked by _option_fault; `only` limits it to tickets or jobs; `lane`
-- means that requests which differ in it wait in different lanes; a value equal to `default` is
-- dropped, so that it makes no lane of its own; no caller can set one that is `private`.
create or replace function _option_specs() returns jsonb
language sql immutable as $$ select '{
    "priority":               {"type": "integer", "lane": true, "default": 0},
    "interactive":            {"type": "boolean", "lane": true, "default": false},
    "verification":           {"type": "boolean", "lane": true, "default": false},
    "unblocks":               {"type": "integer", "lane": true, "default": 0, "min": 0},
    "priority_ceiling":       {"type": "integer", "lane": true},
    "by_workspace":           {"type": "boolean", "default": false},
    "tenant":                 {"type": "name", "lane": true},
    "weight":                 {"type": "integer", "lane": true, "default": 1, "min": 1, "max": 100000},
    "also":                   {"type": "object", "lane": true, "default": {}},
    "cost":                   {"type": "amounts", "default": {}},
    "budget":                 {"type": "budgets", "lane": true, "default": []},
    "model":                  {"type": "name", "lane": true},
    "model_host":             {"type": "name", "lane": true},
    "reserve_models":         {"type": "models", "lane": true, "default": []},
    "keep_alive":             {"type": "keep_alive"},
    "memory":                 {"type": "size", "lane": true, "default": 0},
    "owner":                  {"type": "name", "lane": true, "only": "ticket"},
    "host":                   {"type": "name", "lane": true, "only": "ticket"},
    "attached":               {"type": "boolean", "lane": true, "only": "ticket", "default": false},
    "agent":                  {"type": "name"},
    "mission":                {"type": "name"},
    "assignment":             {"type": "name"},
    "execution":              {"type": "name"},
    "metadata":               {"type": "object", "default": {}},
    "estimated_input_tokens": {"type": "integer", "min": 0},
    "max_output_tokens":      {"type": "integer", "min": 0},
    "lease_ttl":              {"type": "seconds", "min": 0.001},
    "default_lease_ttl":      {"type": "seconds", "min": 0.001},
    "queue_timeout":          {"type": "seconds", "min": 0.001},
    "notify":                 {"type": "boolean", "default": true},
    "capabilities":           {"type": "names", "only": "job", "min": 1},
    "secrets":                {"type": "names", "only": "job", "default": []},
    "labels":                 {"type": "array", "only": "job", "lane": true},
    "batch":                  {"private": true, "lane": true},
    "enqueued_by":            {"type": "name", "only": "job"},
    "max_attempts":           {"type": "integer", "only": "job", "min": 1},
    "timeout":                {"type": "seconds", "only": "job", "min": 0.001},
    "stop_grace":             {"type": "seconds", "only": "job", "min": 0, "max": 86400},
    "backoff":                {"type": "seconds", "only": "job", "min": 0},
    "max_backoff":            {"type": "seconds", "only": "job", "min": 0},
    "delay":                  {"type": "seconds", "only": "job", "min": 0},
    "depends_on":             {"type": "array", "only": "job", "default": []},
    "on_dependency_failure":  {"type": "name", "only": "job", "default": "cancel"},
    "release":                {"type": "name", "only": "job", "lane": true},
    "recursive":              {"type": "boolean", "only": "job", "default": false},
    "max_tree_depth":         {"type": "integer", "only": "job", "min": 0, "max": 100},
    "tree_budget":            {"type": "object", "only": "job"},
    "trace":                  {"type": "object", "only": "job", "default": {}},
    "run_at":                 {"type": "time", "only": "job"},
    "alone":                  {"private": true, "lane": true}
}'::jsonb $$;

-- Requests with one of these options meet the gates one at a time, and are settled one at a time.
create or replace function _has_gates(p_options jsonb) returns boolean
language sql immutable as $$
    select p_options ?| array[
        'model',
        'memory',
        'weight',
        'budget',
        'labels',
        'alone',
        'also'
    ]
$$;

create or replace function _option_fault(p_spec jsonb, p_value jsonb) returns text
language plpgsql stable as $$
declare
    v_type text := p_spec ->> 'type';
    v_json_type text := jsonb_typeof(p_value);
    v_min numeric;
    v_max numeric;
begin
    if v_type in ('integer', 'seconds', 'number') then
        v_min := coalesce((p_spec -> 'min')::numeric, -2147483648);
        v_max := coalesce((p_spec -> 'max')::numeric, 2147483647);
        if v_json_type = 'number' then
            if p_value::numeric between v_min and v_max
                and (v_type <> 'integer' or p_value::numeric % 1 = 0)
            then
                return null;
            end if;
        end if;
        return format('must be a %s from %s to %s', case v_type
            when 'integer' then 'whole number' when 'seconds' then 'number of seconds'
            else 'number' end, v_min, v_max);
    elsif v_type = 'name' then
        if v_json_type <> 'string' or length(p_value #>> '{}') not between 1 and 255 then
            return 'must be text of 1 to 255 characters';
        end if;
    elsif v_type = 'amounts' then
        return _amounts_fault(p_value);
    elsif v_type = 'budgets' then
        if v_json_type <> 'string' and (v_json_type <> 'array' or p_value -> 8 is not null
            or p_value @? 'strict $[*] ? (@.type() != "string")')
        then
            return 'must be a name, or a list of at most 8';
        end if;
    elsif v_type = 'names' then
        return _names_fault(p_spec, p_value);
    elsif v_type in ('size', 'keep_alive', 'models') then
        return _residency_option_fault(v_type, p_value);
    elsif v_type = 'time' then
        -- Without an offset, the meaning would depend on the session's time zone.
        if p_value #>> '{}' !~ '^\d{4}-\d\d-\d\d[T ]\d\d:\d\d[0-9:.]*(Z|[-+]\d\d[0-9:]*)$' then
            return 'must be an ISO 8601 time with an offset, such as 2030-01-31T09:00:00Z';
        end if;
    elsif v_json_type <> v_type then
        return 'must be a JSON ' || v_type;
    end if;
    return null;
end $$;

-- The options in canonical form, or an error that names the first bad one.
create or replace function _checked_options(p_kind text, p_options jsonb) returns jsonb
language plpgsql as $$
declare
    v_checked jsonb := '{}';
    v_name text;
    v_value jsonb;
    v_spec jsonb;
    v_fault text;
begin
    if p_options is null or p_options = '{}' then
        return v_checked;
    elsif jsonb_typeof(p_options) <> 'object' then
        perform _refuse('options must be a JSON object');
    elsif octet_length(p_options::text) > 65536 or p_options @? 'strict $.**{101}' then
        perform _refuse('options are over the limit of 65536 bytes or 100 levels', 'CO009');
    end if;
    for v_name, v_value in select * from jsonb_each(p_options) loop
        v_spec := _option_specs() -> v_name;
        if v_spec is null or v_spec ? 'private' then
            perform _refuse(format('unknown option %s', _quoted(v_name)));
        end if;
        continue when v_value = 'null' or v_value = v_spec -> 'default';
        if v_spec ->> 'only' <> p_kind then
            perform _refuse(format('option %s is only for a %s', v_name, v_spec ->> 'only'));
        end if;
        if v_spec ->> 'type' = 'seconds' and jsonb_typeof(v_value) = 'string' then
            v_value := _in_seconds(v_value);
        end if;
        v_fault := _option_fault(v_spec, v_value);
        if v_fault is not null then
            perform _refuse(format('%s %s, not %s', v_name, v_fault, left(v_value::text, 80)));
        end if;
        if v_spec ->> 'type' = 'integer' then
            v_value := to_jsonb(v_value::bigint);
        elsif v_spec ->> 'type' = 'names' then
            v_value := to_jsonb(_sorted_names(v_value));
        elsif v_name = 'labels' then  -- a runner job always belongs to a workspace
            v_value := _checked_labels(v_value);
            v_checked := '{"tenant": "default"}' || v_checked;
        end if;
        v_checked := jsonb_set(v_checked, array[v_name], v_value);
    end loop;
    return v_checked;
end $$;

create or replace function _shape(p_task text, p_options jsonb) returns jsonb
language plpgsql immutable as $$
declare
    v_shape jsonb := case when p_task is null then '{}' else jsonb_build_object('task', p_task) end;
begin
    if p_options = '{}' then
        return v_shape;
    end if;
    return v_shape || coalesce((
        select jsonb_object_agg(key, value) from jsonb_each(p_options)
        where _option_specs() -> key ? 'lane'), '{}');
end $$;

-- A cryptographic hash, so that no tenant can choose a name that lands in another's lane.
create or replace function _lane_id(p_resource_id bigint, p_shape jsonb) returns bigint
language sql stable as $$
    select ('x' || encode(substr(
        sha256(convert_to(p_resource_id::text || p_shape::text, 'UTF8')), 1, 8), 'hex'))::bit(64)::bigint
$$;

create or replace function _weight(p_options jsonb) returns integer
language sql immutable return coalesce((p_options -> 'weight')::integer, 1);

create or replace function _context(p_options jsonb) returns bigint
language sql immutable return coalesce((p_options -> 'estimated_input_tokens')::bigint, 0);

create or replace function _lease_ttl(r _resource, p_options jsonb, p_fallback interval default null)
returns interval language sql immutable as $$
    select coalesce(
        _span(p_options -> 'lease_ttl'), r.lease_ttl, _span(p_options -> 'default_lease_ttl'),
        p_fallback, interval '10 minutes')
$$;

create or replace function _static_priority(r _resource, p_options jsonb) returns bigint
language sql immutable
return least((p_options -> 'priority_ceiling')::bigint, coalesce((p_options -> 'priority')::bigint, 0)
    + case when p_options ? 'interactive' then r.interactive_bonus else 0 end
    + case when p_options ? 'verification' then r.verification_bonus else 0 end
    + least(coalesce((p_options -> 'unblocks')::bigint, 0) * r.unblock_bonus, r.unblock_cap));

-- Lower goes first, then the earlier, then the lower id. Effective priority rises at the same pace
-- for everyone, so this order does not depend on the time.
create or replace function _rank(p_static bigint, p_queued_at timestamptz, p_aging interval)
returns numeric language sql immutable
return case
    when p_aging is null then -p_static::numeric
    else extract(epoch from p_queued_at - timestamptz '1970-01-01Z')
        - p_static * extract(epoch from p_aging)
end;
