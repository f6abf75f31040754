-- Cron lines and their times. They are read here, so that a bad line is refused whichever language
-- declares it, and so that all hosts go by one time zone database: the server's.

create or replace function _refuse_cron(p_line text, p_fault text) returns void
language sql as $$ select _refuse(format('bad cron line %s: %s', _quoted(p_line), p_fault)) $$;

create or replace function _cron_value(p_line text, p_field text, p_text text, p_min integer, p_max integer)
returns integer language plpgsql as $$
declare
    v_value integer := case when p_text ~ '^\d{1,4}$' then p_text::integer else (
        select nth - 1 + p_min from unnest(case p_field
            when 'month' then '{january,february,march,april,may,june,july,august,september,october,november,december}'
            when 'weekday' then '{sunday,monday,tuesday,wednesday,thursday,friday,saturday}'
            end::text[]) with ordinality names (name, nth)
        where p_text in (name, left(name, 3))) end;
begin
    if (v_value between p_min and p_max) is not true then
        perform _refuse_cron(p_line, format('the %s must be from %s to %s%s, not %s', p_field, p_min, p_max,
            case when p_field in ('month', 'weekday') then ' or a name' end, _quoted(p_text)));
    end if;
    return v_value;
end $$;

create or replace function _cron_field(p_line text, p_field text, p_text text, p_min integer, p_max integer)
returns integer[] language plpgsql as $$
declare
    v_values integer[] := '{}';
    v_term text;
    v_parts text[];
    v_first integer;
    v_last integer;
begin
    foreach v_term in array string_to_array(p_text, ',') loop
        v_parts := regexp_match(v_term, '^(\w+)(?:#([1-5])|(?<=[0-7]|sun|mon|tue|wed|thu|fri|sat|day)l)$');
        if p_field = 'weekday' and v_parts is not null then
            v_values := v_values
                || _cron_value(p_line, p_field, v_parts[1], 0, 7) % 7 + 10 * coalesce(v_parts[2], '6')::integer;
            continue;
        elsif p_field = 'day' and v_term = 'l' then
            v_values := v_values || -1;
            continue;
        end if;
        v_parts := regexp_match(v_term, '^(?:\*|(\w+)(?:-(\w+))?)(?:/(\d{1,4}))?$');
        if v_parts is null then
            perform _refuse_cron(p_line, format(
                'the %s %s is not a value, a range such as 1-5, or a step such as */10', p_field, _quoted(v_term)));
        elsif v_parts[3]::integer not between 1 and p_max + 1 then
            perform _refuse_cron(p_line, format(
                'the step of the %s must be from 1 to %s, not %s', p_field, p_max + 1, v_parts[3]));
        end if;
        v_first := _cron_value(p_line, p_field, coalesce(v_parts[1], p_min::text), p_min, p_max);
        v_last := case
            when p_field = 'weekday' and v_first > 0 and v_parts[2] in ('sun', 'sunday') then 7
            when v_parts[2] is not null then _cron_value(p_line, p_field, v_parts[2], p_min, p_max)
            when v_parts[1] is null or v_parts[3] is not null then p_max else v_first end;
        if v_last < v_first then
            perform _refuse_cron(p_line, format('the %s range %s runs backwards', p_field, _quoted(v_term)));
        end if;
        v_values := v_values || array(
            select case when p_field = 'weekday' then each_value % 7 else each_value end
            from generate_series(v_first, v_last, coalesce(v_parts[3]::integer, 1)) each_value);
    end loop;
    return array(select distinct each_value from unnest(v_values) each_value order by each_value);
end $$;

create or replace function _cron_words(p_line text) returns text[]
language sql immutable
return string_to_array(btrim(regexp_replace(lower(p_line collate "C"), '[\s\u00a0\ufeff]+', ' ', 'g')), ' ');

-- Why a line may not mean what it would be read as, if so. Such a line is refused when it is
-- declared; one that an earlier release took goes on as it was read then.
create or replace function _cron_doubt(p_line text) returns text
language sql immutable return (
    select case
        when field_count not in (5, 6, 7) then null
        when field_count = 7 or (field_count = 6
            and (fields[6] ~ '^[12]\d{3}\M' or fields[5] ~ 'sun|mon|tue|wed|thu|fri|sat'))
            then 'there is no field for the year: write five fields (minute, hour, day, month, weekday), '
                'or six with seconds first'
        when exists (
            select from generate_series(1, field_count) i
            where strpos(fields[i], '?') > 0 and (fields[i] <> '?' or i not in (field_count - 2, field_count)))
            then 'a ? can only stand for the whole of the day or the weekday' || case
                when field_count = 6 and '?' in (fields[3], fields[5])
                then '. Six fields are read with seconds first; if the last is a year, as in EventBridge, '
                    'leave it out and name the weekdays'
                else '' end
        -- Those with a weekday 0 cannot be Quartz's.
        when fields[field_count - 2] = '?' and fields[field_count] ~ '(^|[,-])0*[1-7]'
            and fields[field_count] !~ '(^|,)0+($|\D)'
            then 'with a ?, weekday 1 is Sunday to Quartz and EventBridge, and Monday to others: '
                'name the weekdays, as in mon-fri, fri#2 or friL'
        when exists (
            select from regexp_matches(fields[field_count],
                '(?:^|,)([1-6]|mon|tue|wed|thu|fri|sat)[a-z]*/([1-6])\M', 'g') weekday
            where (7 - strpos('123456', weekday[1]) - (strpos('montuewedthufrisat', weekday[1]) + 2) / 3)
                % weekday[2]::integer = 0)
            then 'schedulers differ on whether a step from a weekday goes on to Sunday: give its end, as in mon-sat/2'
        end
    from _cron_words(p_line) fields, cardinality(fields) field_count);

create or replace function _parse_cron(p_line text) returns _cron
language plpgsql as $$
declare
    v_text text := replace(array_to_string(_cron_words(p_line), ' '), '?', '*');
    v_fields text[];
begin
    if length(p_line) > 1000 then
        perform _refuse('the cron line is over the limit of 1000 characters', 'CO009');
    end if;
    v_fields := string_to_array(coalesce('{
        "@hourly": "0 * * * *", "@daily": "0 0 * * *", "@midnight": "0 0 * * *", "@weekly": "0 0 * * 0",
        "@monthly": "0 0 1 * *", "@yearly": "0 0 1 1 *", "@annually": "0 0 1 1 *"
    }'::jsonb ->> v_text, v_text, ''), ' ');
    if cardinality(v_fields) = 5 then
        v_fields := array_prepend('0', v_fields);
    elsif cardinality(v_fields) <> 6 then
        perform _refuse_cron(p_line, 'write five fields (minute, hour, day, month, weekday), six with '
            'seconds first, or one of @hourly, @daily, @weekly, @monthly and @yearly');
    end if;
    return row(
        _cron_field(p_line, 'hour', v_fields[3], 0, 23), _cron_field(p_line, 'minute', v_fields[2], 0, 59),
        _cron_field(p_line, 'second', v_fields[1], 0, 59), _cron_field(p_line, 'day', v_fields[4], 1, 31),
        _cron_field(p_line, 'month', v_fields[5], 1, 12), _cron_field(p_line, 'weekday', v_fields[6], 0, 7),
        v_fields[4] not like '*%' and v_fields[6] not like '*%', v_fields[2] not like '*%'
            and v_fields[3] not like '*%')::_cron;
end $$;

create or replace function _checked_cron(p_line text) returns _cron
language plpgsql as $$
begin
    if length(p_line) <= 1000 and _cron_doubt(p_line) is not null then
        perform _refuse_cron(p_line, _cron_doubt(p_line));
    end if;
    return _parse_cron(p_line);
end $$;

create or replace function _cron_has_day(p_cron _cron, p_day date) returns boolean
language sql immutable as $$
    select case when p_cron.either_day then by_day or by_weekday else by_day and by_weekday end
    from (select date_part('day', p_day)::integer as day, date_part('dow', p_day)::integer as weekday) parts,
        lateral (select
            day = any(p_cron.days) or (-1 = any(p_cron.days) and date_part('day', p_day + 1) = 1) as by_day,
            p_cron.weekdays && array[weekday, weekday + 10 * ((day + 6) / 7),
                case when date_part('day', p_day + 7) < day then weekday + 60 else weekday end] as by_weekday) matches
$$;

-- The first match at or after a time on the wall clock. Null if there is none in 50 years.
create or replace function _cron_on_wall(p_cron _cron, p_from timestamp) returns timestamp
language plpgsql immutable as $$
declare
    v_day date := p_from::date;
    v_from integer := extract(epoch from p_from::time);
    v_hour integer;
    v_minute integer;
    v_second integer;
begin
    while v_day < p_from::date + 50 * 366 loop
        if date_part('month', v_day)::integer <> all(p_cron.months) then
            v_day := date_trunc('month', v_day::timestamp) + interval '1 month - 1 day';
        elsif _cron_has_day(p_cron, v_day) then
            foreach v_hour in array p_cron.hours loop
                continue when v_hour < v_from / 3600;
                foreach v_minute in array p_cron.minutes loop
                    continue when v_hour * 60 + v_minute < v_from / 60;
                    foreach v_second in array p_cron.seconds loop
                        continue when v_hour * 3600 + v_minute * 60 + v_second < v_from;
                        return v_day + make_time(v_hour, v_minute, v_second);
                    end loop;
                end loop;
            end loop;
        end if;
        v_day := v_day + 1;
        v_from := 0;
    end loop;
    return null;
end $$;

create or replace function _utc_offset(p_zone text, p_time timestamptz) returns interval
language sql immutable as $$ select (p_time at time zone p_zone) - (p_time at time zone 'UTC') $$;

-- The first time after p_after. A fixed time that the clocks jump over runs as they jump, and one
-- that comes twice runs the first time. Other lines follow real time, and so keep their pace.
create or replace function _cron_next(p_cron _cron, p_zone text, p_after timestamptz) returns timestamptz
language plpgsql immutable as $$
declare
    v_second constant interval := '1 second';
    v_day constant interval := '24 hours';
    v_after timestamptz := date_trunc('second', p_after);
    v_offset interval := _utc_offset(p_zone, v_after);
    v_match timestamptz;
    v_probe timestamptz;
    v_middle timestamptz;
    v_shift interval;
begin
    loop
        v_match := (_cron_on_wall(p_cron, (v_after at time zone 'UTC') + v_offset + v_second) - v_offset)
            at time zone 'UTC';
        if v_match is null then
            return null;
        end if;
        -- No zone changes its offset twice in a day, so a day at a time misses no change.
        v_probe := least(v_match, v_after + v_day);
        if _utc_offset(p_zone, v_probe) <> v_offset then
            while v_probe - v_after > v_second loop
                v_middle := date_trunc('second', v_after + (v_probe - v_after) / 2);
                if _utc_offset(p_zone, v_middle) = v_offset then
                    v_after := v_middle;
                else
                    v_probe := v_middle;
                end if;
            end loop;
            v_shift := _utc_offset(p_zone, v_probe) - v_offset;
            if p_cron.fixed and v_match - v_probe < v_shift then
                return v_probe;
            end if;
            v_offset := v_offset + v_shift;
        elsif v_probe < v_match then
            v_after := greatest(v_probe, v_match - 2 * v_day);
            v_offset := _utc_offset(p_zone, v_after);
        else
            v_shift := _utc_offset(p_zone, v_match - v_day) - v_offset;
            if not (p_cron.fixed and v_shift > '0' and _utc_offset(p_zone, v_match - v_shift) <> v_offset) then
                return v_match;
            end if;
            v_after := v_match;
        end if;
    end loop;
end $$;

-- The last time from p_first, which is one, up to p_until. Halving finds it however many there are.
create or replace function _cron_latest(p_cron _cron, p_zone text, p_first timestamptz, p_until timestamptz)
returns timestamptz language plpgsql immutable as $$
declare
    v_next timestamptz;
    v_middle timestamptz;
begin
    loop
        v_next := _cron_next(p_cron, p_zone, p_first);
        if (v_next <= p_until) is not true then
            return p_first;
        end if;
        p_first := v_next;
        v_middle := p_first + interval '1 second' * (_seconds(p_until - p_first) / 2);
        v_next := _cron_next(p_cron, p_zone, v_middle);
        if v_next <= p_until then
            p_first := v_next;
        else
            p_until := v_middle;
        end if;
    end loop;
end $$;

-- PostgreSQL would also take "CET", which has no summer time, and "UTC+3", which is three hours behind.
create or replace function _checked_zone(p_zone text) returns text
language plpgsql as $$
declare
    v_wanted text := replace(lower(btrim(p_zone) collate "C"), ' ', '_');
    v_name text := case when v_wanted in ('utc', 'gmt', 'z') then 'UTC' else (
        select min(name) from pg_timezone_names where lower(name collate "C") = v_wanted and name like '%/%') end;
begin
    if v_name is null then
        perform _refuse(format(
            'unknown time zone %s: write UTC, or a region and city such as Europe/Berlin', _quoted(p_zone)));
    end if;
    return v_name;
end $$;

create or replace function cron_times(
    cron text, timezone text default 'UTC', after timestamptz default null, count integer default 5
) returns table (at timestamptz, details jsonb)
language plpgsql security definer set search_path from current as $$
declare
    v_cron _cron := _checked_cron(cron);
    v_zone text := _checked_zone(timezone);
begin
    if (count between 1 and 1000) is not true or not isfinite(after) then
        perform _refuse('count must be from 1 to 1000, and after must be a finite time');
    end if;
    at := coalesce(after, _now());
    for i in 1 .. count loop
        at := _cron_next(v_cron, v_zone, at);
        if at is null then
            perform _refuse_cron(cron, 'no such day ever comes');
        end if;
        details := jsonb_build_object('timezone', v_zone, 'local', at at time zone v_zone);
        return next;
    end loop;
end $$;
comment on function cron_times is 'The next times of a cron line, to check it before a schedule uses it.';
