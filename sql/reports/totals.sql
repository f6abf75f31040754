-- History summed by the hour. Maintenance adds ended attempts to _hourly, which outlives them; the
-- views add whatever it has not reached yet, so they are exact at any moment.

create or replace function _hour(p_time timestamptz) returns timestamptz
language sql immutable return date_bin('1 hour', p_time, timestamptz '2000-01-01Z');

-- These two are strict so that they are not inlined, and `rows` stands. The planner's own guess is
-- 100,000 times too high, and has it spend seconds on compiling a query that takes a millisecond.
create or replace function _hours_of(p_from timestamptz, p_to timestamptz) returns setof timestamptz
language sql immutable strict rows 1
begin atomic select generate_series(_hour(p_from), _hour(p_to), '1 hour') limit 100000; end;

create or replace function _weights_of(p_also jsonb) returns table (resource text, weight integer)
language sql immutable strict rows 1
begin atomic select key, value::integer from jsonb_each(p_also); end;

-- An attempt counts in the hour of its end. Its slot time is split between the hours in which it
-- ran, on its own resource and on those that it also held.
create or replace view _use as
select finished_at, _hour(finished_at) as hour, resource_id, coalesce(options ->> 'tenant', '') as tenant,
    coalesce(task, '') as task, state,
    coalesce(greatest(finished_at - greatest(admitted_at, _hour(finished_at)), '0')
        * case when admitted_at is null then 0 else weight end, '0') as slot_time,
    greatest(coalesce(admitted_at, finished_at) - ready_at, '0') as wait_time,
    coalesce(_usage(usage, 'input_tokens'), 0) as input_tokens,
    coalesce(_usage(usage, 'output_tokens'), 0) as output_tokens
from _attempts
union all
select h.finished_at, hour, held.resource_id, coalesce(h.options ->> 'tenant', ''), coalesce(h.task, ''), null,
    greatest(least(h.finished_at, hour + '1 hour') - greatest(h.admitted_at, hour), '0') * held.weight, '0', 0, 0
from _attempts h,
    lateral (
        select h.resource_id, h.weight
        union all
        select (select id from _resource where name = other.resource), other.weight
        from _weights_of(h.options -> 'also') other
    ) held (resource_id, weight),
    _hours_of(h.admitted_at, h.finished_at) hour
where (h.admitted_at < _hour(h.finished_at) or h.also_slots is not null)
    and (hour < _hour(h.finished_at) or held.resource_id <> h.resource_id);

create or replace function _summed_use(p_from timestamptz, p_to timestamptz) returns setof _hourly
language sql stable as $$
    select hour, resource_id, tenant, task, count(state), count(*) filter (where state = 'completed'),
        count(*) filter (where state = 'failed'), count(*) filter (where state = 'cancelled'),
        count(*) filter (where state = 'interrupted'), sum(slot_time), sum(wait_time), sum(input_tokens),
        sum(output_tokens)
    from _use where finished_at >= p_from and finished_at < p_to
    group by hour, resource_id, tenant, task
$$;

-- Totals about 20,000 more attempts, of those before p_until. Returns whether some are left. The
-- caller holds the housekeeping row.
create or replace function _total_up_to(p_until timestamptz) returns boolean
language plpgsql set enable_hashagg = on set plan_cache_mode = force_custom_plan as $$
declare
    v_from timestamptz := (select totalled_to from _housekeeping);
    v_to timestamptz;
begin
    if v_from >= p_until then
        return false;
    end if;
    v_to := least(p_until, (
        select finished_at from _attempts where finished_at > v_from order by finished_at offset 20000 limit 1));
    insert into _hourly select * from _summed_use(v_from, v_to)
    on conflict (hour, resource_id, tenant, task) do update set
        attempts = _hourly.attempts + excluded.attempts, completed = _hourly.completed + excluded.completed,
        failed = _hourly.failed + excluded.failed, cancelled = _hourly.cancelled + excluded.cancelled,
        interrupted = _hourly.interrupted + excluded.interrupted, slot_time = _hourly.slot_time + excluded.slot_time,
        wait_time = _hourly.wait_time + excluded.wait_time, input_tokens = _hourly.input_tokens + excluded.input_tokens,
        output_tokens = _hourly.output_tokens + excluded.output_tokens;
    update _housekeeping set totalled_to = v_to;
    return v_to < p_until;
end $$;

create or replace view _uncounted_idle as
select l.resource_id, _hour(l.turn_at) as hour, l.avoidable_idle - coalesce(last.counted, '0') as idle,
    l.avoidable_idle as counted
from _ledger l
left join lateral (
    select counted from _hourly_idle where resource_id = l.resource_id order by hour desc limit 1) last on true
where l.avoidable_idle > coalesce(last.counted, '0');

-- A turn stamps its rows before it commits, so a time is totalled only once every transaction that
-- was open at that time has ended. The margin is for a clock that is set back.
create or replace function _keep_totals(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_housekeeping _housekeeping := (select _housekeeping from _housekeeping);
    v_snapshot pg_snapshot := pg_current_snapshot();
    v_restored boolean := v_housekeeping.sealed_xid > pg_current_xact_id();
begin
    if not v_restored then
        if v_housekeeping.sealed_xid >= pg_snapshot_xmin(v_snapshot) then
            return false;
        elsif _total_up_to(v_housekeeping.sealed_at) then
            return true;
        end if;
    end if;
    update _housekeeping set sealed_at = p_now - interval '10 seconds', sealed_xid = pg_current_xact_id();
    insert into _hourly_idle select * from _uncounted_idle
    on conflict (resource_id, hour) do update set idle = _hourly_idle.idle + excluded.idle, counted = excluded.counted;

    p_now := p_now - v_housekeeping.totals_retention;
    delete from _hourly where ctid = any(array(select ctid from _hourly where hour < p_now limit 5000));
    delete from _change where ctid = any(array(select ctid from _change where at < p_now limit 5000));
    delete from _hourly_idle where ctid = any(array(
        select ctid from _hourly_idle idle_hour
        where hour < p_now and exists (
            select from _hourly_idle where resource_id = idle_hour.resource_id and hour > idle_hour.hour)
        limit 5000));
    return false;
end $$;

create or replace view hourly_use as
select hour, r.name as resource, nullif(tenant, '') as tenant, nullif(task, '') as task,
    sum(attempts)::bigint as attempts, sum(completed)::bigint as completed, sum(failed)::bigint as failed,
    sum(cancelled)::bigint as cancelled, sum(interrupted)::bigint as interrupted, sum(slot_time) as slot_time,
    sum(wait_time) as wait_time, sum(input_tokens) as input_tokens, sum(output_tokens) as output_tokens
from (
    table _hourly
    union all
    select hour, resource_id, tenant, task, num_nonnulls(state), (state is not distinct from 'completed')::integer,
        (state is not distinct from 'failed')::integer, (state is not distinct from 'cancelled')::integer,
        (state is not distinct from 'interrupted')::integer, slot_time, wait_time, input_tokens, output_tokens
    -- The second bound changes nothing, and tells the planner that few rows match.
    from _use where finished_at >= (select totalled_to from _housekeeping)
        and finished_at < (select timestamptz 'infinity')) parts
join _resource r on r.id = resource_id
group by hour, r.name, tenant, task;

create or replace view daily_use as
select (hour at time zone 'UTC')::date as day, resource, tenant, task, sum(attempts)::bigint as attempts,
    sum(completed)::bigint as completed, sum(failed)::bigint as failed, sum(cancelled)::bigint as cancelled,
    sum(interrupted)::bigint as interrupted, sum(slot_time) as slot_time, sum(wait_time) as wait_time,
    sum(input_tokens) as input_tokens, sum(output_tokens) as output_tokens
from hourly_use
group by 1, resource, tenant, task;

create or replace view hourly_idle as
select hour, r.name as resource, sum(idle) as avoidable_idle
from (table _hourly_idle union all table _uncounted_idle) parts
join _resource r on r.id = resource_id
group by hour, r.name;

-- The next two views read history an hour at a time, so a filter on `hour` spares the other hours.
create or replace view _history_hours as
select generate_series(_hour(oldest_at), (select max(finished_at) from _attempts), '1 hour') as hour from retention;

create or replace view hourly_percentiles as
select hour, (select name from _resource where id = resource_id) as resource, task, attempts,
    waits[1] as wait_p50, waits[2] as wait_p95, waits[3] as wait_p99, waits[4] as wait_max,
    runs[1] as run_p50, runs[2] as run_p95, runs[3] as run_p99, runs[4] as run_max
from _history_hours, lateral (
    select resource_id, task, count(*) as attempts,
        percentile_disc('{0.5,0.95,0.99,1}'::float8[]) within group (order by greatest(admitted_at - ready_at, '0')) as waits,
        percentile_disc('{0.5,0.95,0.99,1}'::float8[]) within group (order by finished_at - admitted_at) as runs
    from _attempts
    where finished_at >= hour and finished_at < hour + '1 hour' and admitted_at is not null
    group by resource_id, task) of_hour;

create or replace view hourly_failures as
select hour, (select name from _resource where id = resource_id) as resource, tenant, task, state, cause,
    attempts, final, example_id
from _history_hours, lateral (
    select resource_id, options ->> 'tenant' as tenant, task, state, cause, count(*) as attempts,
        count(*) filter (where retry_at is null) as final, max(id) as example_id
    from _attempts
    where finished_at >= hour and finished_at < hour + '1 hour' and state not in ('completed', 'suspended')
    group by 1, 2, 3, 4, 5) of_hour;

do $$
declare
    v_view text;
begin
    foreach v_view in array array['hourly_use', 'daily_use'] loop
        perform _describe_columns(v_view, '{
            "resource": "The resource.",
            "tenant": "The tenant, if there was one.",
            "task": "The task. Null for tickets.",
            "attempts": "Attempts that ended, with requests that left the queue without running.",
            "completed": "Of those, how many completed.",
            "failed": "How many failed.",
            "cancelled": "How many were cancelled.",
            "interrupted": "How many were interrupted.",
            "slot_time": "Slots held, times the time held within the period, by attempts that have ended.",
            "wait_time": "The total wait of the attempts.",
            "input_tokens": "Input tokens that they reported.",
            "output_tokens": "Output tokens that they reported."}');
    end loop;
end $$;
comment on view hourly_use is 'Use of each resource by hour, tenant and task. It outlives history.';
comment on column hourly_use.hour is 'The start of the hour.';
comment on view daily_use is 'hourly_use, summed by day.';
comment on column daily_use.day is 'The day, in UTC.';
comment on view hourly_idle is 'Time for which a slot was free while a request that no gate held back waited. It outlives history.';
comment on column hourly_idle.hour is 'The hour in which such waits ended.';
comment on column hourly_idle.resource is 'The resource.';
comment on column hourly_idle.avoidable_idle is 'The time, which is mostly for want of a worker.';
comment on view hourly_percentiles is 'Waits and run times of the attempts that ended in each hour. Filter on hour.';
comment on column hourly_percentiles.hour is 'The start of the hour.';
comment on column hourly_percentiles.resource is 'The resource.';
comment on column hourly_percentiles.task is 'The task. Null for tickets.';
comment on column hourly_percentiles.attempts is 'Attempts that ran.';
comment on column hourly_percentiles.wait_p50 is 'The median wait.';
comment on column hourly_percentiles.wait_p95 is 'The 95th percentile of the waits.';
comment on column hourly_percentiles.wait_p99 is 'The 99th percentile of the waits.';
comment on column hourly_percentiles.wait_max is 'The longest wait.';
comment on column hourly_percentiles.run_p50 is 'The median run time.';
comment on column hourly_percentiles.run_p95 is 'The 95th percentile of the run times.';
comment on column hourly_percentiles.run_p99 is 'The 99th percentile of the run times.';
comment on column hourly_percentiles.run_max is 'The longest run time.';
comment on view hourly_failures is 'Attempts that failed, were cancelled or were interrupted, by hour and cause. Filter on hour.';
comment on column hourly_failures.hour is 'The start of the hour.';
comment on column hourly_failures.resource is 'The resource.';
comment on column hourly_failures.tenant is 'The tenant, if there was one.';
comment on column hourly_failures.task is 'The task. Null for tickets.';
comment on column hourly_failures.state is 'failed, cancelled or interrupted.';
comment on column hourly_failures.cause is 'As in history.';
comment on column hourly_failures.attempts is 'How many attempts ended so.';
comment on column hourly_failures.final is 'How many of them were not retried.';
comment on column hourly_failures.example_id is 'One of the requests, to look up in history.';
