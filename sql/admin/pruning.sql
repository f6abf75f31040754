-- The end of history. A day goes once it is wholly past the retention, all but the attempts that a job
-- needs (features/trees/needed.sql): those wait in the archive, and are looked at again with each day that goes.

-- Returns whether it is done. A limit would tempt the planner into a nested loop over both lists.
create or replace function _delete_unneeded(p_before timestamptz, p_needed bigint[]) returns boolean
language plpgsql set enable_nestloop = off set enable_mergejoin = off as $$
declare
    v_attempts tid[] := array(
        select ctid from _archive
        where finished_at < p_before and not exists (select from unnest(p_needed) needed where needed = id)
        limit 20000);
    v_jobs tid[] := array(
        select ctid from _retryable
        where ended_at < p_before and not exists (select from unnest(p_needed) needed where needed = id)
        limit 20000 for update of _retryable skip locked);
begin
    perform _note_pruned(max(feed_position), max(finished_at)) from _archive where ctid = any(v_attempts);
    delete from _archive where ctid = any(v_attempts);
    delete from _retryable where ctid = any(v_jobs);
    return greatest(cardinality(v_attempts), cardinality(v_jobs)) < 20000;
end $$;

-- Leaves the needed attempts before p_day in the archive, and no others. Returns whether it is done.
create or replace function _keep_only_needed(p_day date) returns boolean
language plpgsql set plan_cache_mode = force_custom_plan set jit = off as $$
declare
    v_before timestamptz := _midnight(p_day);
    v_left bigint := 20000;
    v_needed bigint[];
    v_ids bigint[];
    v_day date;
begin
    perform pg_advisory_xact_lock(_lock_key('pruning'));
    v_needed := _needed_requests(
        v_before, (select max(coalesce(last_id, 9223372036854775807)) from _history_day where day < p_day));
    for v_day in select day from _history_day where day < p_day and _partition(day) is not null loop
        execute format('select array(select id from %I where id in (select unnest($1)) limit $2)',
            _partition_name(v_day)) into v_ids using v_needed, v_left;
        v_left := v_left - _move_to_archive(v_day, v_ids);
        if v_left <= 0 then
            return false;
        end if;
    end loop;
    return _delete_unneeded(v_before, v_needed);
end $$;

-- A snapshot from before a move finds the attempts in their partition alone.
create or replace function _is_seen_by_all(p_xid xid8) returns boolean
language plpgsql as $$
begin
    return p_xid is null or p_xid > pg_current_xact_id()  -- restored from another cluster
        or p_xid <> pg_current_xact_id() and not exists (
            select from pg_stat_activity
            where datname = current_database() and pid <> pg_backend_pid() and usesysid is not null
                and age(backend_xmin) >= age(p_xid::xid));
end $$;

-- The days before p_day, and later ones whose partition has been emptied.
create or replace function _days_to_drop(p_day date) returns setof _history_day
language sql stable as $$
    select * from _history_day where day < p_day or (quiet and unread is null and _partition(day) is not null)
$$;

-- Call it in a transaction of its own. Admissions queue behind its wait for readers, so it gives up quickly.
create or replace function prune_history() returns integer
language plpgsql security definer set search_path from current set lock_timeout = '50ms' as $$
declare
    v_now timestamptz := _now();
    v_day date := _day(v_now - (select retention from _housekeeping));  -- the first to stay
    v_progress boolean := false;
    v_expired integer := 0;
    v_history_day _history_day;
begin
    perform from _housekeeping where exists (select from _days_to_drop(v_day)) for no key update skip locked;
    if not found then
        return 0;
    end if;
    begin
        v_day := least(v_day, (select day from _history_day order by day offset 100 limit 1));
        if exists (select from _history_day where day < v_day) then
            -- Nothing goes before it is in the totals, nor before it is known what is needed.
            v_progress := true = any(array[_total_up_to(_midnight(v_day)), _search_old_history()]);
            if not v_progress then
                perform _prune_calls(v_now), _close_days(v_now);
                v_progress := not _keep_only_needed(v_day);
            end if;
            v_day := case when not v_progress then v_day else '-infinity' end;
        end if;
    exception when lock_not_available then
        v_day := '-infinity';
    end;
    begin
        for v_history_day in select * from _days_to_drop(v_day) order by day limit 100 loop
            if _partition(v_history_day.day) is not null then
                v_progress := v_progress or v_history_day.moved_by = pg_current_xact_id();
                continue when not _is_seen_by_all(v_history_day.moved_by);
                lock table only _history in access exclusive mode;
                execute format('select _note_pruned(max(feed_position), max(finished_at)) from %s where $1',
                    _partition(v_history_day.day)) using v_history_day.day < v_day;
                execute format('drop table %s', _partition(v_history_day.day));
            end if;
            delete from _history_day where day = v_history_day.day and day < v_day;
            v_expired := v_expired + found::integer;
            v_progress := true;
        end loop;
    exception when lock_not_available then
        return 0;
    end;
    -- The next maintain() then says whether to go on.
    update _housekeeping set next_at = v_now where v_progress;
    return v_expired;
end $$;
