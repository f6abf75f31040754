-- The retention of payloads. Maintenance goes through history once, by the time at which attempts ended.
--
-- It does so in passes. Each starts by listing the requests that a job needs (features/trees/needed.sql) in
-- _kept_payload. Those are passed over, and erased by the first pass that finds them needed no longer.

create or replace function _list_needed_payloads(p_before timestamptz) returns void
language plpgsql set enable_hashjoin = on set enable_hashagg = on set enable_nestloop = off as $$
declare
    v_needed bigint[] := _needed_payloads(p_before);
begin
    update _kept_payload set needed = false
    where needed and not exists (select from unnest(v_needed) still where still = id);
    insert into _kept_payload
    select still, true from unnest(v_needed) still
    where not exists (select from _kept_payload where id = still and needed)
    on conflict (id) do update set needed = true;
end $$;

create or replace function _needed_payloads(p_before timestamptz) returns bigint[]
language plpgsql stable set enable_nestloop = on as $$
begin
    return _needed_requests(p_before, (select last_value from _request_id));
end $$;

create or replace function _ended_between(p_from timestamptz, p_to timestamptz) returns bigint[]
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
begin
    return array(
        select distinct id from _attempts
        where finished_at >= p_from and finished_at < p_to and not options ? 'erased_at');
end $$;

-- Erases those of the requests that ended for good before p_before, and are not needed. Any other
-- comes round again with its last attempt, or when it is let go. Returns whether the step held them all.
create or replace function _erase_expired(p_ids bigint[], p_before timestamptz) returns boolean
language plpgsql as $$
declare
    v_due bigint[] := array(
        select asked from unnest(p_ids) asked, _last_attempt(asked) latest
        where latest.finished_at < p_before and not latest.options ? 'erased_at' and not _is_pending(asked)
            and not exists (select from _kept_payload where id = asked and needed offset 0));
    v_ids bigint[] := _within_step(v_due);
begin
    perform _erase_requests(v_ids, 'retention') where v_ids <> '{}';
    return v_ids = v_due;
end $$;

-- Returns whether work is left. The caller holds the housekeeping row.
create or replace function _erase_old_payloads(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_housekeeping _housekeeping := (select _housekeeping from _housekeeping);
    -- History is whole as far as it is totalled.
    v_before timestamptz := least(p_now - v_housekeeping.payload_retention, v_housekeeping.totalled_to);
    v_from timestamptz := v_housekeeping.payloads_erased_to;
    v_to timestamptz := least(v_housekeeping.payloads_pass_to, v_before);
    v_ids bigint[];
begin
    if (v_housekeeping.payload_retention < v_housekeeping.retention) is not true or v_before < v_from then
        return false;
    end if;
    v_ids := array(select id from _kept_payload where not needed order by id limit 1000);
    if v_ids = '{}' and v_from >= v_to then
        if v_before < v_from + least(v_housekeeping.payload_retention / 10, '10 minutes') then
            return false;
        end if;
        perform _list_needed_payloads(v_before);
        update _housekeeping set payloads_pass_to = v_before;
    elsif not pg_try_advisory_xact_lock(_erasure_lock()) then
        return false;
    elsif v_from < v_to then
        v_to := least(v_to, _stretch_end(v_from, 2000));
        if _erase_expired(_ended_between(v_from, v_to), v_to) then
            update _housekeeping set payloads_erased_to = v_to;
        end if;
    elsif _erase_expired(v_ids, v_from) then
        delete from _kept_payload where id = any(v_ids);
    end if;
    return true;
exception when lock_not_available then
    return false;
end $$;
