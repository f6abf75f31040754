-- How arguments and results are stored.
--
-- jsonb sorts keys and respells numbers. A caller who minds sends the JSON text in an envelope,
-- {"coordinator:json": TEXT}, which is stored as it came. Read a payload with _payload or
-- _payload_text, never directly. An envelope of arguments may also hold `notes` for the worker.

create or replace function _in_envelope(p_stored jsonb) returns boolean
language sql immutable return p_stored -> 'coordinator:json' is not null;

create or replace function _payload(p_stored jsonb) returns jsonb
language sql immutable return coalesce((p_stored ->> 'coordinator:json')::jsonb, p_stored);

create or replace function _payload_text(p_stored jsonb) returns text
language sql immutable return coalesce(p_stored ->> 'coordinator:json', p_stored::text);

create or replace function _payload_type(p_stored jsonb) returns text
language sql immutable
return coalesce(json_typeof((p_stored ->> 'coordinator:json')::json), jsonb_typeof(p_stored));

create or replace function _payload_notes(p_stored jsonb) returns jsonb
language sql immutable return case when _in_envelope(p_stored) then p_stored -> 'notes' end;

-- For a reply that is jsonb itself: {NAME_text: the text}, if the payload came as text.
create or replace function _as_written(p_name text, p_stored jsonb) returns jsonb
language sql immutable
return jsonb_strip_nulls(jsonb_build_object(p_name || '_text', p_stored -> 'coordinator:json'));

-- Which limit a JSON value is over, if any.
create or replace function _size_fault(p_value jsonb) returns text
language sql immutable as $$
    select case
        when octet_length(p_value::text) > 1048576
            then octet_length(p_value::text)::text || ' bytes of JSON; the limit is 1048576'
        when p_value @? 'strict $.**{101}' then 'nested too deeply; the limit is 100 levels'
    end
$$;

-- Twice the number of strings in a JSON text, keys included.
create or replace function _count_quotes(p_text text) returns integer
language sql immutable as $$
    select octet_length(replace(replace(p_text, '\\', ''), '\"', ''))
        - octet_length(replace(replace(replace(p_text, '\\', ''), '\"', ''), '"', ''))
$$;

create or replace function _envelope_fault(p_stored jsonb) returns text
language plpgsql immutable as $$
declare
    v_text text := p_stored ->> 'coordinator:json';
    v_value jsonb;
    v_printed text;
begin
    if octet_length(v_text) > 1048576 then
        return octet_length(v_text)::text || ' bytes of JSON; the limit is 1048576';
    elsif jsonb_typeof(p_stored -> 'coordinator:json') <> 'string' or p_stored - 'coordinator:json' - 'notes' <> '{}' then
        perform _refuse('the key "coordinator:json" is reserved: it holds JSON text, and stands alone');
    end if;
    v_value := v_text::jsonb;
    v_printed := v_value::text;
    -- jsonb drops a repeated key's first value, which would reach the worker unmeasured.
    if _count_quotes(v_text) <> _count_quotes(v_printed) then
        perform _refuse('the JSON text has the same key twice in one object');
    end if;
    return coalesce(_size_fault(v_value), _size_fault(p_stored -> 'notes'));
end $$;

-- What is wrong with arguments or a result that are to be stored, if anything.
create or replace function _payload_fault(p_stored jsonb) returns text
language sql immutable as $$
    select case when _in_envelope(p_stored) then _envelope_fault(p_stored) else _size_fault(p_stored) end
$$;
