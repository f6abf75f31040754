-- History summed by the hour. Maintenance adds ended attempts to _hourly, which outlives them; the
-- views add whatever it has not reached yet, so they are exact at any moment.
--
-- Two more tables let reports/usage.sql sum any window from few rows:
--
--     _total       _hourly again, by the day and by 32 days. And by the minute of their end, for as long as
--                  history lasts, what it has of the attempts that ended within the hour
--     _long_hold   the attempts in history that ran for over a minute, which their end does not help to find

create or replace function _hour(p_time timestamptz) returns timestamptz
language sql immutable return date_bin('1 hour', p_time, timestamptz '2000-01-01Z');

create or replace function _start_of(p_span interval, p_time timestamptz) returns timestamptz
language sql immutable return date_bin(p_span, p_time, timestamptz '2000-01-01Z');

create or replace function _minute(p_time timestamptz) returns timestamptz
language sql immutable return date_bin('1 minute', p_time, timestamptz '2000-01-01Z');

-- These three are strict so that they are not inlined, and `rows` stands. The planner's own guess is
-- 100,000 times too high, and has it spend seconds on compiling a query that takes a millisecond.
create or replace function _hours_of(p_from timestamptz, p_to timestamptz) returns setof timestamptz
language sql immutable strict rows 1
begin atomic select generate_series(_hour(p_from), _hour(p_to), '1 hour') limit 100000; end;

create or replace function _weights_of(p_also jsonb) returns table (resource text, weight integer)
language sql immutable strict rows 1
begin atomic select key, value::integer from jsonb_each(p_also); end;

-- What an attempt reported besides a model's tokens: mostly money.
create or replace function _costs_of(p_usage jsonb) returns table (unit text, amount numeric)
language sql immutable strict rows 1
begin atomic
    select key, _amount(p_usage, key) from jsonb_object_keys(case jsonb_typeof(p_usage) when 'object' then p_usage end) key
    where key <> all('{"", input_tokens, output_tokens, cached_input_tokens, cache_write_tokens, estimated}')
        and _amount(p_usage, key) > 0;
end;

-- What each attempt adds to the totals: a row for itself, one for each other resource that it held, and one for each
-- unit of its cost. One that is running has the last end and position that there are. A gang counts once, and its
-- members add their slot time.
create or replace view _use_parts as
select finished_at, admitted_at, part.resource_id, coalesce(options ->> 'tenant', '') as tenant, coalesce(task, '') as task,
    coalesce(options ->> 'submitted_by', 'token ' || (options ->> 'by_token'), '') as submitted_by, part.unit,
    case when part.counts then state end as state, case when admitted_at is null then 0 else part.weight end as weight,
    case when part.counts then greatest(coalesce(admitted_at, finished_at) - ready_at, '0') else '0' end as wait_time,
    coalesce(case when part.counts then _usage(usage, 'input_tokens') end, 0) as input_tokens,
    coalesce(case when part.counts then _usage(usage, 'output_tokens') end, 0) as output_tokens, part.amount, feed_position
from (
    select finished_at, admitted_at, ready_at, resource_id, task, state, weight, options, usage, feed_position from _attempts
    union all
    select 'infinity', admitted_at, ready_at, resource_id, task, 'running', weight, options, null, 9223372036854775807 from _lease
) attempt, lateral (
    select attempt.resource_id, attempt.weight, not options ? 'part_of', '', 0::numeric
    union all
    select (select id from _resource where name = other.resource), other.weight, false, '', 0
    from _weights_of(options -> 'also') other where options ? 'also' and admitted_at is not null
    union all
    select attempt.resource_id, 0, false, spent.unit, spent.amount from _costs_of(usage) spent where usage is not null
) part (resource_id, weight, counts, unit, amount);

-- An attempt counts in the hour of its end. Its slot time is split between the hours in which it ran.
create or replace view _use as
select finished_at, _hour(ended_at) as hour, resource_id, tenant, task, state,
    greatest(ended_at - greatest(admitted_at, _hour(ended_at)), '0') * weight as slot_time,
    wait_time, input_tokens, output_tokens, submitted_by, unit, amount, feed_position
from _use_parts, lateral (select case when isfinite(finished_at) then finished_at else (select _now()) end as ended_at) ended
union all
select finished_at, hour, resource_id, tenant, task, null,
    (hour + '1 hour' - greatest(admitted_at, hour)) * weight, '0', 0, 0, submitted_by, '', 0, feed_position
from _use_parts, lateral (select case when isfinite(finished_at) then finished_at else (select _now()) end as ended_at) ended,
    _hours_of(admitted_at, ended_at - interval '1 hour') hour
where admitted_at < _hour(ended_at) and weight > 0;

-- Adds the attempts of this span of time and of positions. Of those without a position, _hourly has all but the costs already.
create or replace function _add_to_totals(p_from timestamptz, p_to timestamptz, p_after bigint, p_last bigint) returns void
language plpgsql set enable_hashagg = on set plan_cache_mode = force_custom_plan set jit = off set enable_seqscan = off as $$
begin
    with summed as (
        select case when hour = _hour(finished_at) then _minute(finished_at) end as minute, hour, resource_id, tenant, task,
            count(state) as attempts, count(*) filter (where state = 'completed') as completed,
            count(*) filter (where state = 'failed') as failed, count(*) filter (where state = 'cancelled') as cancelled,
            count(*) filter (where state = 'interrupted') as interrupted, sum(slot_time) as slot_time,
            sum(wait_time) as wait_time, sum(input_tokens) as input_tokens, sum(output_tokens) as output_tokens,
            submitted_by, unit, sum(amount) as amount,
            case when submitted_by || unit = '' then 0 else hashtextextended(unit || ' ' || submitted_by, 0) end as variant
        from _use where finished_at >= p_from and finished_at < p_to
            and case when p_last is null then (feed_position > 0) is not true else feed_position > p_after and feed_position <= p_last end
        group by 1, hour, resource_id, tenant, task, submitted_by, unit),
    in_other_spans as (
        insert into _total as kept
        select span, starts_at, resource_id, tenant, task, sum(attempts), sum(completed), sum(failed), sum(cancelled),
            sum(interrupted), sum(slot_time), sum(wait_time), sum(input_tokens), sum(output_tokens), submitted_by, unit,
            sum(amount), variant
        from summed, lateral (
            select interval '1 minute', minute where minute is not null
            union all
            select span, _start_of(span, hour) from unnest('{24 hours, 768 hours}'::interval[]) span
            where unit <> '' or p_last is not null) spans (span, starts_at)
        group by span, starts_at, resource_id, tenant, task, submitted_by, unit, variant
        on conflict (span, starts_at, resource_id, tenant, task, variant) do update set
            attempts = kept.attempts + excluded.attempts, completed = kept.completed + excluded.completed,
            failed = kept.failed + excluded.failed, cancelled = kept.cancelled + excluded.cancelled,
            interrupted = kept.interrupted + excluded.interrupted, slot_time = kept.slot_time + excluded.slot_time,
            wait_time = kept.wait_time + excluded.wait_time, input_tokens = kept.input_tokens + excluded.input_tokens,
            output_tokens = kept.output_tokens + excluded.output_tokens, amount = kept.amount + excluded.amount)
    insert into _hourly as kept
    select hour, resource_id, tenant, task, sum(attempts), sum(completed), sum(failed), sum(cancelled), sum(interrupted),
        sum(slot_time), sum(wait_time), sum(input_tokens), sum(output_tokens), submitted_by, unit, sum(amount), variant
    from summed where unit <> '' or p_last is not null
    group by hour, resource_id, tenant, task, submitted_by, unit, variant
    on conflict (hour, resource_id, tenant, task, variant) do update set
        attempts = kept.attempts + excluded.attempts, completed = kept.completed + excluded.completed,
        failed = kept.failed + excluded.failed, cancelled = kept.cancelled + excluded.cancelled,
        interrupted = kept.interrupted + excluded.interrupted, slot_time = kept.slot_time + excluded.slot_time,
        wait_time = kept.wait_time + excluded.wait_time, input_tokens = kept.input_tokens + excluded.input_tokens,
        output_tokens = kept.output_tokens + excluded.output_tokens, amount = kept.amount + excluded.amount;

    insert into _long_hold
    select tstzrange(admitted_at, finished_at, '(]'), resource_id, tenant, task, submitted_by, weight from _use_parts
    where finished_at >= p_from and finished_at < p_to and admitted_at < finished_at - interval '1 minute' and weight > 0
        and case when p_last is null then (feed_position > 0) is not true else feed_position > p_after and feed_position <= p_last end;
end $$;

-- Totals about 20,000 more attempts. Returns whether it could go on at once. The caller holds the housekeeping row.
create or replace function _total_more() returns boolean
language plpgsql set plan_cache_mode = force_custom_plan set enable_seqscan = off set jit = off as $$
declare
    v_before constant _housekeeping := (select _housekeeping from _housekeeping);
    v_after constant bigint := v_before.totalled_position;
    v_settled bigint := _settled_position();
    v_from timestamptz;
    v_last bigint;
begin
    perform _settle_positions();
    v_settled := greatest(v_settled, _settled_position(), v_after);
    v_from := _earliest_end_after(v_after);
    v_last := coalesce((
        select feed_position from _attempts where feed_position > v_after and feed_position <= v_settled and finished_at >= v_from
        order by feed_position offset 20000 limit 1), v_settled);
    perform _add_to_totals(v_from, 'infinity', v_after, v_last) where v_last > v_after;
    update _housekeeping set totalled_position = v_last, totalled_to = case
        when v_last = settled_position then settled_at when v_last = v_before.settled_position then v_before.settled_at
        else totalled_to end;
    if v_last < v_settled or v_before.undetailed_to is null then
        return v_last < v_settled;
    end if;
    -- After an upgrade, from the latest backwards.
    v_from := (
        select finished_at from _attempts where finished_at < v_before.undetailed_to order by finished_at desc offset 20000 limit 1);
    perform _add_to_totals(coalesce(v_from, '-infinity'), v_before.undetailed_to, null, null);
    update _housekeeping set undetailed_to = v_from;
    return v_from is not null;
end $$;

-- As that, but returns whether attempts that ended before p_until are left.
create or replace function _total_up_to(p_until timestamptz) returns boolean
language plpgsql set plan_cache_mode = force_custom_plan set enable_seqscan = off set jit = off as $$
declare
    v_more constant boolean := _total_more();
    v_after constant bigint := (select totalled_position from _housekeeping);
    v_from constant timestamptz := _earliest_end_after(v_after);
begin
    return v_more or exists (
        select from _attempts where feed_position > v_after and finished_at >= v_from and finished_at < p_until);
end $$;

-- Removes the totals before p_before, and the minutes of history that has gone. Returns whether some are left.
create or replace function _prune_totals(p_before timestamptz) returns boolean
language plpgsql set plan_cache_mode = force_custom_plan set enable_seqscan = off set jit = off as $$
declare
    v_exact_from timestamptz;
    v_totals tid[];
    v_holds tid[];
begin
    update _housekeeping set days_from = greatest(days_from, p_before),
        exact_from = greatest(exact_from, _hour(greatest(p_before, (select max(last_at) from _pruned))) + '1 hour')
    returning exact_from into v_exact_from;
    v_totals := array(
        select old.ctid
        from (values (interval '1 minute', v_exact_from), ('24 hours', p_before), ('768 hours', p_before)) kept (span, since),
            lateral (select ctid from _total where span = kept.span and starts_at < since order by starts_at limit 5000) old);
    v_holds := array(select ctid from _long_hold where span << tstzrange(v_exact_from, null) limit 5000);
    delete from _hourly where ctid = any(array(select ctid from _hourly where hour < p_before limit 5000));
    delete from _total where ctid = any(v_totals);
    delete from _long_hold where ctid = any(v_holds);
    return greatest(cardinality(v_totals), cardinality(v_holds)) >= 5000;
end $$;

create or replace view _uncounted_idle as
select l.resource_id, _hour(l.turn_at) as hour, l.avoidable_idle - coalesce(last.counted, '0') as idle,
    l.avoidable_idle as counted
from _ledger l
left join lateral (
    select counted from _hourly_idle where resource_id = l.resource_id order by hour desc limit 1) last on true
where l.avoidable_idle > coalesce(last.counted, '0');

create or replace function _keep_totals(p_now timestamptz) returns boolean
language plpgsql as $$
begin
    if _total_more() then
        return true;
    end if;
    insert into _hourly_idle select * from _uncounted_idle
    on conflict (resource_id, hour) do update set idle = _hourly_idle.idle + excluded.idle, counted = excluded.counted;

    p_now := p_now - (select totals_retention from _housekeeping);
    delete from _change where ctid = any(array(select ctid from _change where at < p_now limit 5000));
    delete from _hourly_idle where ctid = any(array(
        select ctid from _hourly_idle idle_hour
        where hour < p_now and exists (
            select from _hourly_idle where resource_id = idle_hour.resource_id and hour > idle_hour.hour)
        limit 5000));
    return _prune_totals(p_now);
end $$;

-- The totals, and the attempts that are not in them yet.
create or replace view _hours as
select hour, resource_id, tenant, task, submitted_by, unit, attempts, completed, failed, cancelled, interrupted,
    0 as running, slot_time, wait_time, input_tokens, output_tokens, amount, true as has_ended
from _hourly
union all
select hour, resource_id, tenant, task, submitted_by, unit, num_nonnulls(nullif(state, 'running')),
    (state is not distinct from 'completed')::integer, (state is not distinct from 'failed')::integer,
    (state is not distinct from 'cancelled')::integer, (state is not distinct from 'interrupted')::integer,
    (state is not distinct from 'running')::integer, slot_time, wait_time, input_tokens, output_tokens, amount,
    isfinite(finished_at)
-- The second bound changes nothing, and tells the planner that few rows match.
from _use
where feed_position > (select totalled_position from _housekeeping) and feed_position <= (select 9223372036854775807);

create or replace view hourly_use as
select hour, r.name as resource, nullif(tenant, '') as tenant, nullif(task, '') as task,
    sum(attempts)::bigint as attempts, sum(completed)::bigint as completed, sum(failed)::bigint as failed,
    sum(cancelled)::bigint as cancelled, sum(interrupted)::bigint as interrupted, sum(slot_time) as slot_time,
    sum(wait_time) as wait_time, sum(input_tokens) as input_tokens, sum(output_tokens) as output_tokens
from _hours
join _resource r on r.id = resource_id
where has_ended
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
