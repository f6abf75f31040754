-- A request's options, and the lane and priority that follow from them.

-- The kernel's own options; _option_specs() adds those of gates and features. `type` is checked by _option_fault;
-- `only` limits it to tickets or jobs, and `instead` names the other kind's; `lane` means that requests which differ
-- in it wait in different lanes; a value equal to `default` is dropped, so that it makes no lane of its own; no caller
-- can set one that is `private`; and one with a `gate` switches that gate on for the request.
-- A gate may set `lasts`, the seconds past which a lease is not renewed, and `part_of`, the job with which alone it runs.
create or replace function _kernel_options() returns jsonb
language sql immutable as $$ select '{
    "priority":               {"type": "integer", "lane": true, "default": 0},
    "interactive":            {"type": "boolean", "lane": true, "default": false},
    "verification":           {"type": "boolean", "lane": true, "default": false},
    "unblocks":               {"type": "integer", "lane": true, "default": 0, "min": 0},
    "priority_ceiling":       {"type": "integer", "lane": true},
    "tenant":                 {"type": "name", "lane": true},
    "weight":                 {"type": "integer", "lane": true, "default": 1, "min": 1, "max": 100000},
    "cost":                   {"type": "amounts", "default": {}},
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
    "enqueued_by":            {"type": "name", "only": "job"},
    "max_attempts":           {"type": "integer", "only": "job", "min": 1},
    "timeout":                {"type": "seconds", "only": "job", "min": 0.001, "instead": "time_limit"},
    "stop_grace":             {"type": "seconds", "min": 0, "max": 86400},
    "backoff":                {"type": "seconds", "only": "job", "min": 0},
    "max_backoff":            {"type": "seconds", "only": "job", "min": 0},
    "delay":                  {"type": "seconds", "only": "job", "min": 0},
    "trace":                  {"type": "object", "only": "job", "default": {}},
    "aliases":                {"type": "array", "only": "job", "default": []},
    "deploy_wait":            {"type": "seconds", "only": "job", "min": 0},
    "run_at":                 {"type": "time", "only": "job"},
    "alone":                  {"private": true, "lane": true},
    "lasts":                  {"private": true},
    "part_of":                {"private": true}
}'::jsonb $$;

-- The options that switch a gate on, or any gate. The planner works this out once.
create or replace function _switches(p_gate text default null) returns text[]
language plpgsql immutable as $$
begin
    return array(select key from jsonb_each(_option_specs())
        where value ->> 'gate' = coalesce(p_gate, value ->> 'gate'));
end $$;

create or replace function _has_gates(p_options jsonb) returns boolean
language sql immutable as $$ select p_options ?| _switches() $$;

-- Whether a gate takes part: for all requests of the resource, or for those with these options.
create or replace function _is_on(p_gate text, r _resource, p_options jsonb) returns boolean
language sql immutable as $$ select p_gate = any(r.gates) or p_options ?| _switches(p_gate) $$;

-- Whether requests of this shape take one slot, any worker, and no gate of their own.
create or replace function _is_plain_shape(p_shape jsonb) returns boolean
language sql immutable as $$ select not p_shape ?| (_switches() || '{weight,alone}') $$;

create or replace function _names_fault(p_spec jsonb, p_value jsonb) returns text
language sql immutable as $$
    select case when case when jsonb_typeof(p_value) <> 'array' then true else
        jsonb_array_length(p_value) not between coalesce((p_spec -> 'min')::integer, 0) and 256
        or exists (
            select from jsonb_array_elements(p_value) name
            where jsonb_typeof(name) <> 'string' or name #>> '{}' !~ '^\S{1,255}$') end
    then 'must be a list of ' || coalesce(p_spec ->> 'min', '0') || ' to 256 names without spaces' end
$$;

create or replace function _sorted_names(p_names jsonb) returns text[]
language sql immutable as $$
    select array(select distinct name collate "C" from jsonb_array_elements_text(p_names) name order by 1)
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
    elsif v_type = 'names' then
        return _names_fault(p_spec, p_value);
    elsif v_type = 'time' then
        -- Without an offset, the meaning would depend on the session's time zone.
        if p_value #>> '{}' !~ '^\d{4}-\d\d-\d\d[T ]\d\d:\d\d[0-9:.]*(Z|[-+]\d\d[0-9:]*)$' then
            return 'must be an ISO 8601 time with an offset, such as 2030-01-31T09:00:00Z';
        end if;
    elsif v_type not in ('boolean', 'object', 'array') then
        return _other_option_fault(v_type, p_value);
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
            perform _refuse(format('option %s is only for a %s%s', v_name, v_spec ->> 'only',
                '; a ' || p_kind || ' has ' || (v_spec ->> 'instead')));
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
        end if;
        v_checked := jsonb_set(v_checked, array[v_name], v_value);
    end loop;
    return case when _has_gates(v_checked) then _on_options(v_checked) else v_checked end;
end $$;

create or replace function _lane_options() returns text[]
language plpgsql immutable as $$
begin
    return array(select key from jsonb_each(_option_specs()) where value ? 'lane');
end $$;

create or replace function _shape(p_task text, p_options jsonb) returns jsonb
language plpgsql immutable as $$
declare
    v_shape jsonb := case when p_task is null then '{}' else jsonb_build_object('task', p_task) end;
begin
    if not p_options ?| _lane_options() then
        return v_shape;
    end if;
    return v_shape || coalesce((
        select jsonb_object_agg(key, value) from jsonb_each(p_options)
        where key = any(_lane_options())), '{}');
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
    select least(_span(p_options -> 'lasts'), coalesce(
        _span(p_options -> 'lease_ttl'), r.lease_ttl, _span(p_options -> 'default_lease_ttl'),
        p_fallback, interval '10 minutes'))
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
