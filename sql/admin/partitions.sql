-- Attempts are written to _history, which has one partition per day (UTC) and no default one, since
-- that would make each attach a scan.
--
-- A query locks every partition that it cannot rule out as it is planned, and an id rules out none.
-- So a day that has ended is closed, and then maintenance does one of two things:
--
--     a quiet day   moves its attempts to _archive, a plain table, and its partition is dropped
--     a busy day    stays, and its ids are listed in _history_block, for base/lookups.sql to go by
--
-- admin/pruning.sql ends both kinds.

create or replace function _day(p_time timestamptz) returns date
language sql immutable as $$ select (p_time at time zone 'UTC')::date $$;

create or replace function _midnight(p_day date) returns timestamptz
language sql immutable return p_day::timestamp at time zone 'UTC';

create or replace function _partition_name(p_day date) returns text
language sql stable return '_history_' || to_char(p_day::timestamp, 'YYYYMMDD');

-- Null if the day has none.
create or replace function _partition(p_day date) returns regclass
language sql stable return to_regclass(format('%I.%I', current_schema(), _partition_name(p_day)));

-- Creates, then attaches: PARTITION OF would wait for every reader, with admissions behind it.
create or replace function _ensure_partition(p_day date) returns date
language plpgsql as $$
declare
    v_name text := _partition_name(p_day);
    v_bound text := to_char(p_day::timestamp, 'YYYY-MM-DD "00:00+00"');
    v_next_bound text := to_char((p_day + 1)::timestamp, 'YYYY-MM-DD "00:00+00"');
begin
    if _partition(p_day) is null then
        lock table only _history in share update exclusive mode;
        if _partition(p_day) is null then
            execute format('create table %I (like _history)', v_name);
            execute format('alter table %I replica identity full', v_name);  -- or a publication refuses deletes
            execute format('alter table _history attach partition %I for values from (%L) to (%L)',
                v_name, v_bound, v_next_bound);
            perform _close_days(_now()) where p_day = _day(_now());  -- maintenance has not been running
        end if;
    end if;
    if not exists (select from _history_day where day = p_day and last_id is null) then
        insert into _history_day (day) values (p_day)  -- a clock that is set back opens a day again
        on conflict (day) do update set unread = default, last_id = default, quiet = default, last_position = default;
    end if;
    return p_day;
end $$;

-- Closes the days to which nothing more is written. The hour is for a clock that is set back.
create or replace function _close_days(p_now timestamptz) returns void
language plpgsql as $$
declare
    v_day date;
    v_ids int8range;
begin
    for v_day in
        select day from _history_day
        where day < _day(p_now - interval '1 hour') and unread is not null and last_id is null
            and _partition(day) is not null
        for no key update skip locked
    loop
        continue when exists (  -- a turn stamps its rows before it commits
            select from pg_locks
            where relation = _partition(v_day) and mode = 'RowExclusiveLock' and pid is distinct from pg_backend_pid()
                and database = (select oid from pg_database where datname = current_database()));
        execute format(
            'select case when min(id) is not null then int8range(min(id), max(id), ''[]'') end from %I',
            _partition_name(v_day)) into v_ids;
        update _history_day set
            unread = v_ids, last_id = greatest(upper(v_ids), (select last_value from _request_id)),
            last_position = (select last_value from _feed_position),
            quiet = pg_total_relation_size(_partition(v_day)) < _quiet_size()
        where day = v_day;
    end loop;
end $$;

-- In bytes, with indexes: about 200,000 small attempts.
create or replace function _quiet_size() returns bigint
language sql immutable return 64 * 1024 * 1024;

-- Moves the requests' attempts of one day. Returns how many.
create or replace function _move_to_archive(p_day date, p_ids bigint[]) returns bigint
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    v_count bigint;
begin
    with moved as (
        delete from _partitioned
        where id = any(p_ids) and finished_at >= _midnight(p_day) and finished_at < _midnight(p_day + 1)
        returning *)
    insert into _archive table moved on conflict do nothing;
    get diagnostics v_count = row_count;
    update _history_day set moved_by = pg_current_xact_id() where day = p_day and v_count > 0;
    return v_count;
end $$;

-- Moves or lists the next attempts of closed days. Returns whether some are left. The caller holds
-- the housekeeping row.
create or replace function _file_days(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_left integer := 20000;
    v_ids bigint[];
    v_day _history_day;
begin
    perform _close_days(p_now);
    for v_day in
        select * from _history_day
        where unread is not null and last_id is not null and _partition(day) is not null
            and day >= _day(p_now - (select retention from _housekeeping))
        order by day desc for no key update skip locked
    loop
        execute format('select array(select id from %I where id >= $1 order by id limit $2)', _partition_name(v_day.day))
        into v_ids using lower(v_day.unread), v_left;
        if v_day.quiet then
            perform _move_to_archive(v_day.day, v_ids);
        else
            insert into _history_block as filed
            select id >> 10, v_day.day, range_agg(int8range(id, id, '[]')) from unnest(v_ids) id group by 1
            on conflict (block, day) do update set ids = filed.ids + excluded.ids;
        end if;
        update _history_day set unread = case when cardinality(v_ids) = v_left
            then nullif(unread * int8range(v_ids[v_left], null, '()'), 'empty') end
        where day = v_day.day;
        v_left := v_left - cardinality(v_ids) - 400;  -- which bounds the partitions that a round locks
        if v_left <= 0 then
            return true;
        end if;
    end loop;
    return false;
end $$;

select _close_days(_now());  -- after an upgrade, look-ups need not wait for maintenance
