-- What retention must leave alone. A job that is live or can be retried needs its own attempts, its
-- tree, its dependencies and its batch. Steps, timers and the like stay for as long as their job is known.

create or replace function _dependencies(p_options jsonb) returns bigint[]
language sql immutable
return array(select value::bigint from jsonb_array_elements(p_options -> 'depends_on'));

-- The requests that a job cannot do without: first its root, which stands for the whole tree, then
-- its dependencies.
create or replace function _ties(p_id bigint, p_options jsonb) returns bigint[]
language sql immutable
return array[_root(p_id, p_options)] || case when p_options ? 'depends_on' then _dependencies(p_options) end;

-- Whether a job may have ties, or is a line of a batch, as far as its own row tells.
create or replace function _is_tied(p_task text, p_options jsonb) returns boolean
language sql immutable return p_options ?| array['root', 'depends_on'] or starts_with(p_task, 'shell:');

create or replace function _note_retryable(
    p_id bigint, p_resource_id bigint, p_task text, p_options jsonb, p_ended_at timestamptz, p_cancelled_by bigint
) returns void language plpgsql as $$
begin
    if _is_tied(p_task, p_options) or exists (select from _replay where id = p_id) then
        insert into _retryable values (
            p_id, p_resource_id, p_ended_at, p_cancelled_by, p_task, _ties(p_id, p_options), p_options ->> 'path',
            p_options ->> 'spawn_key')
        on conflict (id) do update set ended_at = excluded.ended_at, cancelled_by = excluded.cancelled_by
        where _retryable.ended_at <= excluded.ended_at;
    end if;
end $$;

-- Notes the retryable jobs among the next attempts that an earlier release wrote. Returns whether
-- some are left. The caller holds the housekeeping row.
create or replace function _search_old_history() returns boolean
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    v_to timestamptz := (select unsearched_to from _housekeeping);
    v_from timestamptz;
begin
    if v_to is null then
        return false;
    end if;
    select finished_at into v_from from _attempts where finished_at < v_to
    order by finished_at desc offset 20000 limit 1;
    perform _note_retryable(id, resource_id, task, options, finished_at, case when cause = 'cancelled' then
        substring(error from '^job (\d{1,18}), which it descends from')::bigint end)
    from _attempts h
    where finished_at >= coalesce(v_from, '-infinity') and finished_at < v_to
        and state <> 'completed' and retry_at is null and task is not null
        and not exists (select from _retryable where _retryable.id = h.id offset 0);
    update _housekeeping set unsearched_to = v_from;
    return v_from is not null;
end $$;

-- The requests up to p_last_id whose history must stay when that before p_before goes. What stays
-- can be retried, and so keeps what it needs itself.
create or replace function _needed_requests(p_before timestamptz, p_last_id bigint) returns bigint[]
language plpgsql stable set enable_seqscan = off as $$
begin
    return array(
        with recursive needing as (
            select task, _ties(id, options) as ties from _waiting where attempt > 1 or _is_tied(task, options)
            union
            select task, _ties(id, options) from _lease where task is not null
            union
            select task, _dependencies(options) from _schedule
            union
            select task, ties from _retryable where ended_at >= p_before),
        reached (id) as (
            select tie from needing, unnest(ties) tie where tie <= p_last_id
            union
            select unnest(tied.ties) from reached, lateral (
                select ties from _retryable where id = reached.id
                union all
                select ties from _retryable where ties[1] = reached.id offset 0) tied)
        select id from reached
        union
        select unnest(spawn.ids) from reached, lateral (
            select ids from _spawn
            where path >= _path(reached.id, '{}') and path < _path_end(_path(reached.id, '{}'))
                and ids[1] <= p_last_id offset 0) spawn
        union
        select job_id from _batch join _batch_line on batch_id = _batch.id
        where 'shell:' || _batch.name in (select task from needing) and job_id <= p_last_id);
end $$;

-- For whoever is about to come to need an ended request. If that may be about to go, this waits for
-- the pruning under way, and keeps the next out until the need has been committed.
create or replace function _hold_history(p_id bigint) returns void
language plpgsql as $$
begin
    if _live_resource(p_id) is null
        and (_last_attempt(p_id)).finished_at < _now() + interval '1 hour' - (select retention from _housekeeping)
    then
        perform pg_advisory_xact_lock_shared(_lock_key('pruning'));
    end if;
end $$;
