-- Each attempt in history draws a position from one sequence, and keeps it when it is moved, erased, dumped or
-- replicated. The totals and the feed go by that, and so depend neither on the clock nor on transaction ids.
--
-- Attempts do not commit in the order of their positions, and some never do. A position is *settled* once all who
-- may have drawn it, or an earlier one, have ended: what is missing up to there will never come.
--
-- What revision 0001 had totalled has no position.

-- The caller holds the housekeeping row. Whoever draws from a sequence keeps a lock on it until the transaction ends.
create or replace function _settle_positions() returns void
language plpgsql as $$
declare
    v_at constant timestamptz := _now() - interval '10 seconds';  -- a turn reads the clock before it draws
    v_drawn constant bigint := (select last_value - (not is_called)::integer from _feed_position);
    v_writers constant text[] := array(
        select case when pid is null then 'prepared' else virtualtransaction end from pg_locks
        where relation = '_feed_position'::regclass and mode = 'RowExclusiveLock' and pid is distinct from pg_backend_pid()
            and database = (select oid from pg_database where datname = current_database()));
begin
    update _housekeeping set
        settled_position = case when v_writers = '{}' then v_drawn else sealed_position end,
        settled_at = case when v_writers = '{}' then v_at else sealed_at end,
        sealed_position = v_drawn, sealed_at = v_at, sealed_writers = v_writers, sealed_xid = pg_current_xact_id()
    where not (sealed_writers || '{prepared}') && v_writers;
end $$;

-- A snapshot that is older than the settling may lack rows.
create or replace function _settled_position() returns bigint
language sql stable as $$
    select case when current_setting('transaction_isolation') <> 'read committed'
        and sealed_xid = pg_current_xact_id_if_assigned() then 0 else settled_position end
    from _housekeeping
$$;

-- No attempt beyond this position ended earlier. It spares a query the older partitions.
create or replace function _earliest_end_after(p_position bigint) returns timestamptz
language sql stable as $$
    select case when min(day) < min(day) filter (where (last_position <= p_position) is not true)
        then _midnight(min(day) filter (where (last_position <= p_position) is not true)) else '-infinity' end
    from _history_day
$$;

-- Pruning calls it in the transaction that removes attempts, with the greatest position and end among them.
create or replace function _note_pruned(p_position bigint, p_finished_at timestamptz) returns void
language plpgsql as $$
declare
    v_serial constant bigint := (select coalesce(max(serial), 0) + 1 from _pruned);
begin
    if p_finished_at is not null then
        delete from _pruned where last_position <= coalesce(p_position, 0) and last_at <= p_finished_at;
        insert into _pruned values (v_serial, coalesce(p_position, 0), p_finished_at);
    end if;
end $$;
