-- The residency planner: a pure function from one host's memory and one request to what must go.
-- Also the spellings of sizes and keep-alives.

-- What the request and its reservations need. No adapter means any.
create or replace function _residency_needs(p_request jsonb)
returns table (adapter_id text, model text, bytes numeric) language sql immutable as $$
    select coalesce(need ->> 'adapter_id',
            case when need ->> 'model' = p_request ->> 'model' then p_request ->> 'adapter_id' end),
        need ->> 'model', max((need ->> 'bytes')::numeric)
    from jsonb_array_elements(
        jsonb_build_array(p_request) || coalesce(nullif(p_request -> 'reservations', 'null'), '[]')) need
    group by 1, 2
$$;

-- The residents in order of eviction, each with the reason why it cannot go, if there is one.
create or replace function _judged_residents(p_residents jsonb, p_request jsonb)
returns table (place bigint, resident jsonb, bytes numeric, kept text) language sql immutable as $$
    with needs as materialized (select * from _residency_needs(p_request))
    select row_number() over (order by fields.priority, fields.last_used_at_ms, nth), resident, fields.bytes,
        case
            when exists (
                select from needs
                where needs.model = fields.model and (needs.adapter_id is null or needs.adapter_id = fields.adapter_id))
                then 'needed'
            when fields.pinned or (fields.model = p_request ->> 'pin_active_model'
                and (fields.adapter_id = p_request ->> 'pin_active_adapter_id') is not false) then 'pinned'
            when fields.residency_control = 'advisory' then 'advisory'
            when (p_request ->> 'now_ms')::numeric - fields.last_used_at_ms
                < (p_request ->> 'min_dwell_ms')::numeric then 'dwell'
        end
    from jsonb_array_elements(p_residents) with ordinality given (resident, nth),
        jsonb_to_record(resident) fields (
            adapter_id text, model text, bytes numeric, last_used_at_ms numeric, priority numeric,
            residency_control text, pinned boolean)
$$;

-- The decision, with each victim as it was given.
create or replace function _plan_residency(p_budget numeric, p_residents jsonb, p_request jsonb)
returns jsonb language plpgsql immutable as $$
declare
    v_required numeric;
    v_freed numeric;
    v_evict jsonb := '[]';
    v_reason text;
begin
    with residents as materialized (
        select * from jsonb_to_recordset(p_residents) given (adapter_id text, model text, bytes numeric))
    select (select coalesce(sum(bytes), 0) from residents) + coalesce(sum(need.bytes), 0) into v_required
    from _residency_needs(p_request) need
    where not exists (
        select from residents
        where residents.model = need.model and (need.adapter_id is null or need.adapter_id = residents.adapter_id));

    if v_required <= p_budget then
        null;
    elsif exists (
        select from jsonb_to_recordset(nullif(p_request -> 'recent_evictions', 'null'))
            eviction (evicted text, evicted_adapter_id text, at_ms numeric)
        where eviction.evicted = p_request ->> 'model'
            and (eviction.evicted_adapter_id = p_request ->> 'adapter_id') is not false
            and (p_request ->> 'now_ms')::numeric - eviction.at_ms
                <= coalesce(p_request ->> 'anti_thrash_window_ms', p_request ->> 'min_dwell_ms', '0')::numeric)
    then
        v_reason := 'anti-thrash';
    else
        select coalesce(jsonb_agg(resident order by place), '[]'), coalesce(sum(bytes), 0)
        into v_evict, v_freed from (
            select *, sum(bytes) over (order by place) - bytes as freed_before
            from _judged_residents(p_residents, p_request) where kept is null) candidates
        where v_required - freed_before > p_budget;
        if v_required - v_freed > p_budget then
            v_reason := 'insufficient-evictable-memory';
        end if;
    end if;
    return jsonb_build_object(
        'status', case when v_reason is null then 'fits' else 'refuse' end, 'reason', v_reason,
        'evict', v_evict, 'required_bytes', v_required, 'budget_bytes', p_budget);
end $$;

create or replace function _check_fields(p_what text, p_object jsonb, p_types jsonb) returns void
language plpgsql as $$
begin
    perform _refuse(format('%s needs %s, a JSON %s', p_what, key, value))
    from jsonb_each_text(p_types) where jsonb_typeof(p_object -> key) is distinct from value;
end $$;

create or replace function plan_residency(input jsonb) returns jsonb
language plpgsql immutable security definer set search_path from current as $$
declare
    v_residents jsonb := coalesce(nullif(input -> 'residents', 'null'), '[]');
    v_plan jsonb;
begin
    perform _check_fields('the input', input || jsonb_build_object('residents', v_residents),
        '{"budget_bytes": "number", "residents": "array", "request": "object"}');
    perform _check_fields('the request', input -> 'request', '{"model": "string", "bytes": "number"}');
    perform _check_fields('each resident and reservation', item, '{"model": "string", "bytes": "number"}')
    from jsonb_array_elements(
        v_residents || coalesce(nullif(input #> '{request,reservations}', 'null'), '[]')) item;
    v_plan := _plan_residency((input -> 'budget_bytes')::numeric, v_residents, input -> 'request');
    return v_plan || jsonb_build_object('evict', (
        select coalesce(jsonb_agg(
            jsonb_build_object('adapter_id', victim -> 'adapter_id', 'model', victim -> 'model') order by nth), '[]')
        from jsonb_array_elements(v_plan -> 'evict') with ordinality victims (victim, nth)));
end $$;
comment on function plan_residency is
    'Decides what a host must evict to fit a request. Reads and writes nothing. Takes budget_bytes, residents and '
    'request. A resident has adapter_id, model, bytes, residency_control (full, keep-alive or advisory), priority, '
    'last_used_at_ms and pinned. The request has model and bytes, and may have adapter_id, now_ms, min_dwell_ms, '
    'anti_thrash_window_ms, pin_active_model, pin_active_adapter_id, reservations (model, bytes, adapter_id) and '
    'recent_evictions (evicted, at_ms, evicted_adapter_id). Returns status (fits or refuse), reason (anti-thrash or '
    'insufficient-evictable-memory), evict, required_bytes (before evictions) and budget_bytes.';

-- A plan with every resident's verdict: evict, spare, or what keeps it.
create or replace function _explained(p_plan jsonb, p_residents jsonb, p_request jsonb) returns jsonb
language sql immutable as $$
    select p_plan || jsonb_build_object('residents', coalesce(jsonb_agg(
        resident || jsonb_build_object('verdict', case
            when p_plan ->> 'status' = 'fits' and p_plan -> 'evict' @> jsonb_build_array(jsonb_build_object(
                'adapter_id', resident -> 'adapter_id', 'model', resident -> 'model')) then 'evict'
            when kept = 'pinned' then coalesce(resident ->> 'standing', kept)
            else coalesce(kept, 'spare') end) order by place), '[]'))
    from _judged_residents(coalesce(nullif(p_residents, 'null'), '[]'), p_request)
$$;

create or replace function explain_residency(input jsonb) returns jsonb
language sql immutable security definer set search_path from current
as $$ select _explained(plan_residency(input), input -> 'residents', input -> 'request') $$;
comment on function explain_residency is
    'As plan_residency, and lists the residents in order of eviction, each with its verdict.';

-- A number of bytes, or text such as "20GB" or "1.5 GiB". Null if it is neither, or above a petabyte.
create or replace function _bytes(p_size jsonb) returns bigint
language plpgsql immutable as $$
declare
    v_parts text[];
    v_bytes numeric;
begin
    if p_size is null then
        return null;
    end if;
    v_parts := regexp_match(lower(p_size #>> '{}'), '^\s*(\d{1,18}(?:\.\d{0,18})?)\s*(?:([kmgt])(i?))?b?\s*$');
    v_bytes := ceil(v_parts[1]::numeric * (case when v_parts[3] = 'i' then 1024 else 1000 end)::numeric
        ^ coalesce(strpos('kmgt', v_parts[2]), 0));
    return case when v_bytes <= 1e15 then v_bytes end;
end $$;

create or replace function _size_text(p_bytes numeric) returns text
language sql immutable as $$
    select case
        when p_bytes >= 1e9 then trim_scale(round(p_bytes / 1e9, 2))::text || ' GB'
        when p_bytes >= 1e6 then trim_scale(round(p_bytes / 1e6, 1))::text || ' MB'
        else p_bytes::text || ' bytes' end
$$;

-- Seconds, from a number or from text such as "300" or "1h30m". Negative means for ever, which is
-- infinity here. Null if it cannot be read.
create or replace function _keep_alive(p_value jsonb) returns double precision
language plpgsql immutable as $$
declare
    v_text text := btrim(p_value #>> '{}');
    v_amount text := '(\d{1,30}\.?\d{0,30}|\.\d{1,30})';
    v_seconds numeric;
begin
    if jsonb_typeof(p_value) = 'number' or v_text ~ ('^[-+]?' || v_amount || '$') then
        v_seconds := v_text::numeric;
    elsif v_text ~ ('^[-+]?(' || v_amount || '(ns|us|µs|μs|ms|s|m|h))+$') then
        select sum(part[1]::numeric * case part[2]
            when 'h' then 3600 when 'm' then 60 when 's' then 1 when 'ms' then 1e-3 when 'ns' then 1e-9
            else 1e-6 end) * case when v_text like '-%' then -1 else 1 end
        into v_seconds from regexp_matches(v_text, v_amount || '(ns|us|µs|μs|ms|s|m|h)', 'g') part;
    end if;
    return case when v_seconds < 0 or v_seconds > 3e9 then 'infinity' else round(v_seconds, 9) end;
end $$;

-- For _option_fault.
create or replace function _residency_option_fault(p_type text, p_value jsonb) returns text
language sql immutable as $$
    select case
        -- Not in the readers themselves, which also meet values that are stored already.
        when p_type <> 'models' and jsonb_typeof(p_value) = 'string' and _point_fault(p_value #>> '{}') is not null
            then _point_fault(p_value #>> '{}')
        when p_type = 'size' and _bytes(p_value) is null
            then 'must be a number of bytes or a size such as "20GB" or "1.5GiB"'
        when p_type = 'keep_alive' and _keep_alive(p_value) is null
            then 'must be seconds or a duration such as "5m" or "1h30m", and negative for ever'
        when p_type = 'models' and (jsonb_typeof(p_value) <> 'array' or p_value -> 64 is not null
            or p_value @? 'strict $[*] ? (@.type() != "string")') then 'must be a list of at most 64 names'
    end
$$;
