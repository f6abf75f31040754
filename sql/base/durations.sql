-- Numbers and durations as people type them. coordinator/durations.py reads flags and local files
-- by the same rules, and a test holds the two together.

-- In much of the world 1.500 is fifteen hundred. Null unless the text starts with such a number.
create or replace function _point_fault(p_text text) returns text
language sql immutable as $$
    select format('is ambiguous: write %s, or for a fraction %s', replace(number, '.', ''),
        case when number like '%0' then trim_scale(number::numeric)::text else number || '0' end)
    from substring(p_text collate "C" from '^\s*([1-9][0-9]{0,2}\.[0-9]{3})(?![0-9])') number
    where number is not null
$$;

create or replace function _time_unit(p_name text) returns interval
language sql immutable
return case
    when p_name ~ '^(us|microseconds?)$' then interval '1 microsecond'
    when p_name ~ '^(ms|milliseconds?)$' then '1 millisecond'
    when p_name ~ '^(s|secs?|seconds?)$' then '1 second'
    when p_name ~ '^(m|mins?|minutes?)$' then '1 minute'
    when p_name ~ '^(h|hrs?|hours?)$' then '1 hour'
    when p_name ~ '^(d|days?)$' then '1 day'
    when p_name ~ '^(w|weeks?)$' then '7 days'
    when p_name ~ '^(mons?|months?)$' then '1 month'
    when p_name ~ '^(y|yrs?|years?)$' then '1 year'
end;

-- Null if it cannot be read. A cast to interval would guess: 1,5h as 29 hours, 1h30 as 3,630 seconds.
create or replace function _duration(p_text text) returns interval
language plpgsql immutable as $$
declare
    v_number constant text := '([0-9]+(?:\.[0-9]*)?|\.[0-9]+)';
    v_text text := btrim(regexp_replace(lower(replace(p_text, E'\xc2\xa0', ' ') collate "C"), '\s+', ' ', 'g'));
begin
    if length(v_text) > 100 or _point_fault(v_text) is not null then
        return null;
    elsif v_text ~ ('^' || v_number || '$') then
        v_text := v_text || 's';
    elsif v_text ~ '^p([0-9.]+[ymwd])*(t([0-9.]+[hms])+)?$' then  -- ISO 8601
        v_text := replace(split_part(substr(v_text, 2), 't', 1), 'm', 'mon') || split_part(v_text, 't', 2);
    end if;
    v_text := regexp_replace(v_text, '(^| )([0-9]+):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)$', '\1\2h\3m\4s');
    if v_text !~ ('^(' || v_number || ' ?[a-z]+(, ?| )?)+$') then
        return null;
    end if;
    return (
        select sum(amount * unit)
        from regexp_matches(v_text, v_number || ' ?([a-z]+)', 'g') term,
            cast(term[1] as double precision) amount, _time_unit(term[2]) unit
        having count(*) = count(distinct unit) and bool_and(unit < '1 month' or amount = floor(amount)));
exception when data_exception then  -- too long for an interval
    return null;
end $$;

create or replace function _duration_fault(p_text text) returns text
language sql immutable as $$
    select case when _duration(p_text) is null
        then coalesce(_point_fault(p_text), 'is not a duration such as 30, 500ms, 1.5h or 1h30m') end
$$;

-- For an option that is in seconds. Text that is no duration stays, to be refused by name.
create or replace function _in_seconds(p_value jsonb) returns jsonb
language sql immutable as $$
    select coalesce(to_jsonb(trim_scale(extract(epoch from _duration(p_value #>> '{}')))), p_value)
$$;
