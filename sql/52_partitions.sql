-- History has one partition per day (UTC) and no default one, which would make each attach a scan.

create or replace function _day(p_time timestamptz) returns date
language sql immutable as $$ select (p_time at time zone 'UTC')::date $$;

-- Creates, then attaches: PARTITION OF would wait for every reader, with admissions behind it.
create or replace function _ensure_partition(p_day date) returns date
language plpgsql as $$
declare
    v_name text := '_history_' || to_char(p_day::timestamp, 'YYYYMMDD');
    v_bound text := to_char(p_day::timestamp, 'YYYY-MM-DD "00:00+00"');
    v_next_bound text := to_char((p_day + 1)::timestamp, 'YYYY-MM-DD "00:00+00"');
begin
    if to_regclass(format('%I.%I', current_schema(), v_name)) is null then
        lock table only _history in share update exclusive mode;
        if to_regclass(format('%I.%I', current_schema(), v_name)) is null then
            execute format('create table %I (like _history)', v_name);
            execute format('alter table _history attach partition %I for values from (%L) to (%L)',
                v_name, v_bound, v_next_bound);
        end if;
    end if;
    return p_day;
end $$;

create or replace function _partitions_before(p_before timestamptz) returns setof regclass
language sql stable as $$
    select c.oid::regclass from pg_inherits i join pg_class c on c.oid = i.inhrelid
    where i.inhparent = '_history'::regclass
        and right(c.relname, 8) < to_char(_day(p_before)::timestamp, 'YYYYMMDD')
    order by c.relname
$$;

-- Drops the partitions that are past the retention time, and returns how many. Call it in a
-- transaction of its own. Admissions queue behind its wait for readers, so it gives up quickly.
create or replace function prune_history() returns integer
language plpgsql security definer set search_path from current set lock_timeout = '50ms' as $$
declare
    v_before timestamptz := _now() - (select retention from _housekeeping);
    v_partition regclass;
    v_dropped integer := 0;
begin
    perform from _housekeeping where exists (select from _partitions_before(v_before)) for no key update skip locked;
    if not found then
        return 0;
    end if;
    perform _total_up_to(v_before);  -- nothing goes before it is in the totals
    v_before := least(v_before, (select totalled_to from _housekeeping));
    begin
        for v_partition in select * from _partitions_before(v_before) limit 100 loop
            lock table only _history in access exclusive mode;
            execute format('drop table %s', v_partition);
            v_dropped := v_dropped + 1;
        end loop;
    exception when lock_not_available then
        return 0;
    end;
    return v_dropped;
end $$;
