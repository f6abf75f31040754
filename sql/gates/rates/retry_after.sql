-- Reading Retry-After. coordinator/retry_after.py knows the same forms, in order to log any other.

-- One value as a time: a duration, seconds or milliseconds since 1970, or a date.
create or replace function _retry_time(p_text text, p_now timestamptz) returns timestamptz
language plpgsql stable as $$
declare
    v_now numeric := extract(epoch from p_now);
    v_seconds numeric;
begin
    if p_text ~ ':' then
        return regexp_replace(p_text, '([0-9]{2})-([a-z]{3})-([0-9]{2}) ', '\1 \2 20\3 ')::timestamptz;
    elsif p_text ~ '^[0-9.]+(e[-+]?[0-9]+)?$' then
        v_seconds := p_text;
        -- No provider means a wait of decades, so a number that is within a year of now is a time.
        v_seconds := case when abs(v_seconds - v_now) < 3.2e7 then v_seconds - v_now
            when abs(v_seconds / 1000 - v_now) < 3.2e7 then v_seconds / 1000 - v_now else v_seconds end;
    else
        select sum(part[1]::numeric * _period_seconds(part[2]))
        into v_seconds from regexp_matches(p_text, '([0-9.]+) ?([a-z]+)', 'g') part;
    end if;
    return p_now + least(v_seconds, 86400)::double precision * interval '1 second';
end $$;

-- The latest of a header's values, at most a day ahead. A header that was sent twice arrives as a
-- list. It comes from the provider, so one that cannot be read is null and no error.
create or replace function _retry_after(p_value text, p_now timestamptz) returns timestamptz
language plpgsql stable set timezone = 'UTC' set datestyle = 'ISO, DMY' as $$
declare
    v_number constant text := '(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)';
    v_clock constant text := '[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?';
    v_zone constant text := '(?: ?(?:z|gmt|utc?|[ecmp][sd]t|[-+][0-9]{2}(?::?[0-9]{2})?))?';
    v_one constant text := concat_ws('|',
        '(?:[a-z]{3,9},? )?[0-9]{1,2}[ -][a-z]{3}[ -][0-9]{2,4} ' || v_clock || v_zone,
        '[a-z]{3} [a-z]{3} [0-9]{1,2} ' || v_clock || ' [0-9]{4}',
        '[0-9]{4}-[0-9]{2}-[0-9]{2}[t ]' || v_clock || v_zone,
        '(?:' || v_number || ' ?(?:ms|milliseconds?|s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?) ?)+',
        v_number || '(?:e[-+]?[0-9]{1,2})?');
    v_text text := btrim(regexp_replace(lower(left(p_value, 1001)), '\s+', ' ', 'g'), ' "');
begin
    -- "1,000" is no list.
    if v_text is null or length(p_value) > 1000 or v_text ~ '[0-9],0[0-9]'
        or v_text !~ format('^(?:%1$s)(?: ?, ?(?:%1$s))*$', v_one)
    then
        return null;
    end if;
    return (
        select least(greatest(max(_retry_time(btrim(each_value[1]), p_now)), p_now), p_now + interval '24 hours')
        from regexp_matches(v_text, v_one, 'g') each_value);
exception when data_exception or feature_not_supported then
    return null;
end $$;
