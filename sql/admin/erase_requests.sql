-- What goes of a request that has ended. Its rows of history stay, and get the options `erased_at` and `erased_by`:
--
--     retention   takes its payloads
--     erasure     also takes what the caller said about it: metadata, its agent and mission, and a cause of its own
--
-- tests/erasure/test_decisions.py has what becomes of each column and option that can hold text.

create or replace function _is_erased(p_options jsonb, p_by text) returns boolean
language sql immutable return coalesce(p_options ->> 'erased_by' in (p_by, 'erasure'), false);

create or replace function _erased_options(p_by text) returns text[]
language sql immutable
return '{idempotency_key, serial_key, unique_key, spawn_key, on_failure}'::text[]
    || case when p_by = 'erasure' then '{metadata, agent, mission, assignment, execution, trace, secrets}'::text[] end;

-- A handler may give any text as a cause. These are coordinator's own.
create or replace function _own_causes() returns text[]
language sql immutable as $$ select '{
    error, crash, timeout, cancelled, deadline, lease_expired, waiter_lapsed, shutdown, preempted, gang, backpressure,
    budget, dependency, cancelling, signal_timeout, not_understood, uncommitted, budget_exhausted, unpriced, unknown_model,
    unknown_host, model_too_large, runtime_unavailable, model_load_failed
}'::text[] $$;

create or replace function _erased_cause(p_cause text) returns text
language sql immutable return case when p_cause <> all(_own_causes()) then 'error' else p_cause end;

create or replace function _numbers_only(p_usage jsonb) returns jsonb
language plpgsql immutable strict as $$
begin
    return (
        select jsonb_object_agg(key, value) from jsonb_each(case jsonb_typeof(p_usage) when 'object' then p_usage end)
        where jsonb_typeof(value) = 'number');
end $$;

create or replace function _erase_attempts(p_ids bigint[], p_days date[], p_by text) returns void
language plpgsql as $$
declare
    v_table regclass;
begin
    -- Maintenance then moves none of these days to the archive. Pruning may, so the archive comes last.
    perform from _history_day where day = any(p_days) and quiet and unread is not null for share;
    foreach v_table in array array(select _partition(day) from unnest(p_days) day) || '_archive'::regclass loop
        continue when v_table is null;
        execute format($update$
            update %s set
                args = null, result = null, usage = _numbers_only(usage),
                error = case when $2 = 'retention' then _error_type(error) end,
                cause = case when $2 = 'erasure' then _erased_cause(cause) else cause end,
                options = options - _erased_options($2) || $3
            where id = any($1) and not _is_erased(options, $2)
        $update$, v_table) using p_ids, p_by, jsonb_build_object('erased_at', _now(), 'erased_by', p_by);
    end loop;
end $$;

-- What is kept beside history under the requests' ids.
create or replace function _erase_beside_history(p_ids bigint[]) returns void
language plpgsql as $$
declare
    v_paths text[] := array(select path from _replay where id = any(p_ids));
begin
    delete from _output_stream where id = any(p_ids);  -- first, as a writer locks it
    delete from _output_chunk where id = any(p_ids);
    delete from _step where id = any(p_ids);
    delete from _receipt where id = any(p_ids);
    delete from _progress where id = any(p_ids);
    delete from _signal where id = any(p_ids);
    delete from _signal_wait where id = any(p_ids);
    delete from _timer where id = any(p_ids);
    delete from _retryable where id = any(p_ids);
    -- The tree keeps its shape.
    delete from _spawn where path = any(v_paths) and ids = '{}';
    update _spawn set key = 'erased/' || ids[1], digest = '', fingerprint = null where path = any(v_paths) and digest <> '';
end $$;

-- A host application's ids for a job become the UUIDs that runners know them by, here and in the outbox.
create or replace function _erase_execution(e _execution) returns void
language plpgsql as $$
declare
    v_ids jsonb := (
        select jsonb_object_agg(key, _as_uuid(value)) from jsonb_each_text(e.ids) where not _is_uuid(value));
begin
    if v_ids is not null then
        update _event set payload = payload || v_ids
        where payload ? 'jobExecutionId' and payload ->> 'jobExecutionId' = e.ids ->> 'jobExecutionId'
            and workspace_id is not distinct from e.workspace_id;
    end if;
    update _execution set ids = ids || coalesce(v_ids, '{}'), cause = _erased_cause(cause), claim_key = null
    where id = e.id and (v_ids is not null or cause <> _erased_cause(cause) or claim_key is not null);
end $$;

-- The caller holds _erasure_lock(), and has seen since then that none of the requests is live.
create or replace function _erase_requests(p_ids bigint[], p_by text) returns void
language plpgsql as $$
declare
    v record;
begin
    select array_agg(distinct _day(h.finished_at)) as days, array_agg(h.id) filter (where h.options ? 'labels') as labelled
    into v from unnest(p_ids) asked, _attempts_of(asked) h;
    perform _erase_attempts(p_ids, v.days, p_by), _erase_beside_history(p_ids);
    perform _erase_execution(e) from _execution e where request_id = any(v.labelled) and p_by = 'erasure';
end $$;

-- The first of the requests, up to 64 MiB of output, so that a step stays short. The first always counts.
create or replace function _within_step(p_ids bigint[]) returns bigint[]
language plpgsql stable as $$
begin
    return array(
        select id from (
            select id, nth, sum(bytes) over (order by nth) - bytes as earlier
            from unnest(p_ids) with ordinality asked (id, nth), lateral (
                select coalesce(sum(_output_cost(kept, chunks)), 0) as bytes from _output_stream
                where _output_stream.id = asked.id) printed) summed
        where earlier < 64 << 20 order by nth);
end $$;

-- Whoever erases holds this lock, and whoever retries shares it. So a retry comes wholly before or after.
create or replace function _erasure_lock() returns bigint
language sql stable return _lock_key('erasure');

create or replace function _hold_payloads() returns void
language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared(_erasure_lock());
end $$;

create or replace function _refuse_if_erased(p_id bigint, p_options jsonb, p_consequence text) returns void
language plpgsql stable as $$
begin
    if p_options ? 'erased_at' then
        perform _refuse(format('request %s %s: %s', p_id, p_consequence, _erasure_reason(p_options)), 'CO034');
    end if;
end $$;

-- Null unless it is erased.
create or replace function _erasure_reason(p_options jsonb) returns text
language sql immutable
return case p_options ->> 'erased_by'
    when 'erasure' then 'it has been erased' when 'retention' then 'its payloads are past their retention' end;
