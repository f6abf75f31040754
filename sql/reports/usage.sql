-- Who used what. A window is its whole hours from the totals (reports/totals.sql), plus the part of its last hour
-- before its end, less the part of its first hour before its start. So its cost does not follow the number of attempts.

-- What _hourly has for the hour of p_time, as far as it lies before that time.
create or replace function _hour_until(p_time timestamptz, p_totalled bigint)
returns table (
    resource_id bigint, tenant text, task text, submitted_by text, unit text, attempts bigint, completed bigint,
    failed bigint, cancelled bigint, interrupted bigint, slot_time interval, wait_time interval, input_tokens numeric,
    output_tokens numeric, amount numeric
) language plpgsql stable rows 100 as $$
#variable_conflict use_column
declare
    v_hour constant timestamptz := _hour(p_time);
    v_minute constant timestamptz := _minute(p_time);
    v_read_to constant timestamptz := p_time + '1 minute';
begin
    return query
    select resource_id, tenant, task, submitted_by, unit, attempts, completed, failed, cancelled, interrupted, slot_time,
        wait_time, input_tokens, output_tokens, amount
    from _total where span = '1 minute' and starts_at >= v_hour and starts_at < v_minute
    union all
    select resource_id, tenant, task, submitted_by, unit, count(state), count(*) filter (where state = 'completed'),
        count(*) filter (where state = 'failed'), count(*) filter (where state = 'cancelled'),
        count(*) filter (where state = 'interrupted'),
        sum(greatest(finished_at - greatest(admitted_at, v_hour), '0') * weight), sum(wait_time), sum(input_tokens),
        sum(output_tokens), sum(amount)
    from _use_parts where finished_at >= v_minute and finished_at < p_time and (feed_position > p_totalled) is not true
    group by 1, 2, 3, 4, 5
    union all
    select resource_id, tenant, task, submitted_by, '', 0, 0, 0, 0, 0,
        sum((p_time - greatest(admitted_at, v_hour)) * weight), '0', 0, 0, 0
    from (
        select resource_id, tenant, task, submitted_by, lower(span) as admitted_at, weight from _long_hold where span @> p_time
        union all
        select resource_id, tenant, task, submitted_by, admitted_at, weight from _use_parts
        where finished_at >= p_time and finished_at < v_read_to and admitted_at < p_time
            and admitted_at >= finished_at - interval '1 minute' and (feed_position > p_totalled) is not true) ran_then
    group by 1, 2, 3, 4;
end $$;

-- The part of a window that is made of whole spans.
create or replace function _whole(p_span interval, p_from timestamptz, p_to timestamptz) returns tstzmultirange
language sql stable
return multirange(tstzrange(
    least(_start_of(p_span, p_from - interval '1 microsecond') + p_span, _start_of(p_span, p_to)), _start_of(p_span, p_to)));

-- The fewest totals that add up to the hours from p_from to p_to.
create or replace function _spans_between(p_from timestamptz, p_to timestamptz, p_days_from timestamptz)
returns table (span interval, since timestamptz, until timestamptz) language sql stable strict rows 3
begin atomic
    select span, lower(part), upper(part)
    from _whole('24 hours', greatest(p_from, p_days_from), p_to) days, _whole('768 hours', greatest(p_from, p_days_from), p_to) months,
        lateral (values (interval '1 hour', _whole('1 hour', p_from, p_to) - days), ('24 hours', days - months), ('768 hours', months))
            spans (span, parts),
        unnest(parts) part;
end;

-- Where the periods of a window start, and where the last ends. Where minutes are no longer known, that is a whole hour:
-- but for the first, the next one, so that a day that starts at half past keeps its date.
create or replace function _period_edges(p_since timestamptz, p_until timestamptz, p_per text, p_time_zone text)
returns timestamptz[] language plpgsql stable as $$
declare
    v_exact_from timestamptz := (
        select greatest(exact_from, _hour(greatest(undetailed_to, (select max(last_at) from _pruned))) + '1 hour') from _housekeeping);
    v_step interval := '1 ' || p_per;
    v_starts timestamptz[];
begin
    if _seconds(p_until - p_since) > 10000 * _seconds(v_step) then
        perform _refuse(format('that is over the limit of 10000 periods: take a shorter window, or a longer period than %s',
            p_per), 'CO009');
    elsif p_per = 'hour' then  -- a local hour can come twice
        v_starts := array(select generate_series(date_trunc(p_per, p_since, p_time_zone), p_until, v_step));
    else
        v_starts := array(
            select generate_series(date_trunc(p_per, p_since at time zone p_time_zone), p_until at time zone p_time_zone, v_step)
                at time zone p_time_zone);
    end if;
    return array(
        select distinct case when edge >= v_exact_from or v_exact_from is null then edge
            when edge = p_since then _hour(edge) else _hour(edge - interval '1 microsecond') + '1 hour' end
        from unnest(p_since || v_starts || p_until) edge where edge between p_since and p_until order by 1);
end $$;

create or replace function _check_usage(
    p_since timestamptz, p_until timestamptz, p_group_by text[], p_per text, p_time_zone text
) returns void language plpgsql stable as $$
begin
    perform _refuse(format('usage is by tenant, task, user or resource, not by %s', _quoted(name)))
    from unnest(p_group_by) name where (name = any('{tenant,task,user,resource}')) is not true;
    if p_per <> all('{hour,day,week,month}') then
        perform _refuse(format('per must be hour, day, week or month, not %s', _quoted(p_per)));
    elsif p_since < '0001-01-02Z' or p_until > '9999-12-30Z' then
        perform _refuse('since and until must be within the years 1 to 9999');
    elsif p_since >= p_until then
        perform _refuse(format('since must be before until, and %s is not before %s', p_since, p_until));
    elsif p_time_zone is not null and p_per is null then
        perform _refuse('time_zone says where periods start, and so needs per');
    end if;
end $$;

-- 36:00:00, and not 1 day 12:00:00 or 2 days -12:00:00.
create or replace function _in_hours(p_span interval) returns interval
language sql immutable
return p_span - date_trunc('day', p_span) + extract(day from p_span)::double precision * interval '24 hours';

-- The tokens' names are looked up as they are read, since one may be changed.
create or replace view _token_users as
select 'token ' || id as submitted_by, format('%s (token %s)', name, id) as shown, name from _token where name is not null;

create or replace function usage(
    since timestamptz default null, until timestamptz default null, group_by text[] default '{tenant}', per text default null,
    resources text[] default null, tenants text[] default null, tasks text[] default null, users text[] default null,
    time_zone text default null
) returns table (
    period_start timestamptz, period_end timestamptz, resource text, tenant text, task text, submitted_by text,
    attempts bigint, completed bigint, failed bigint, cancelled bigint, interrupted bigint, suspended bigint, running bigint,
    slot_time interval, device_time interval, wait_time interval, mean_wait interval, input_tokens numeric,
    output_tokens numeric, cost jsonb
) language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_custom_plan set jit = off set enable_seqscan = off set timezone = 'UTC' as $$
#variable_conflict use_column
declare
    v_now constant timestamptz := _now();
    v_until constant timestamptz := coalesce(until, v_now + '1 microsecond');  -- with what has ended at this moment
    v_since constant timestamptz := coalesce(since, coalesce(until, v_now) - interval '7 days');
    v_totalled constant bigint := (select totalled_position from _housekeeping);
    v_untotalled_from constant timestamptz := _earliest_end_after(v_totalled);
    v_days_from constant timestamptz := (select coalesce(days_from, '-infinity') from _housekeeping);
    v_resource_ids bigint[];
    v_users text[];
    v_edges timestamptz[];
    v_hours timestamptz[];
    v_last integer;
begin
    perform _check_usage(v_since, v_until, group_by, per, time_zone);
    perform _find_resource(asked) from unnest(resources) asked where not exists (select from _resource where name = asked);
    v_resource_ids := array(select id from _resource where name = any(resources));
    v_users := users || array(
        select submitted_by from _token_users where users && array[name, shown] and users is not null);
    v_edges := _period_edges(v_since, v_until, per, case when time_zone is null then 'UTC' else _checked_zone(time_zone) end);
    v_hours := array(select _hour(edge) from unnest(v_edges) edge);
    v_last := cardinality(v_edges);
    return query
    with parts as (
        select period, resource_id, tenant, task, submitted_by, unit, attempts, completed, failed, cancelled, interrupted,
            0 as running, slot_time, wait_time, input_tokens, output_tokens, amount
        from generate_series(1, v_last - 1) period, _spans_between(v_hours[period], v_hours[period + 1], v_days_from) wanted,
            lateral (
                select wanted.span, * from _hourly where wanted.span = '1 hour' and hour >= wanted.since and hour < wanted.until
                union all
                select * from _total where span = wanted.span and starts_at >= wanted.since and starts_at < wanted.until
                offset 0) totals
        union all
        select period, resource_id, tenant, task, submitted_by, unit, sign * attempts, sign * completed, sign * failed,
            sign * cancelled, sign * interrupted, 0, case sign when 1 then slot_time else -slot_time end,
            case sign when 1 then wait_time else -wait_time end, sign * input_tokens, sign * output_tokens, sign * amount
        from (select * from unnest(v_edges) with ordinality edges (edge, nth) where edge > _hour(edge)) within_hours,
            _hour_until(edge, v_totalled), lateral (values (nth::integer - 1, 1), (nth::integer, -1)) sides (period, sign)
        where period between 1 and v_last - 1
        union all
        -- What is not in the totals yet, and what runs.
        select period, resource_id, tenant, task, submitted_by, unit, num_nonnulls(nullif(outcome, 'running')),
            (outcome is not distinct from 'completed')::integer, (outcome is not distinct from 'failed')::integer,
            (outcome is not distinct from 'cancelled')::integer, (outcome is not distinct from 'interrupted')::integer,
            (outcome is not distinct from 'running')::integer,
            greatest(least(ended_at, v_edges[period + 1]) - greatest(admitted_at, v_edges[period]), '0') * weight,
            case when ends then wait_time else '0' end, ends::integer * input_tokens, ends::integer * output_tokens,
            ends::integer * amount
        from _use_parts,
            lateral (select case when isfinite(finished_at) then finished_at else v_now end as ended_at) ended,
            generate_series(greatest(width_bucket(least(admitted_at, ended_at), v_edges), 1),
                least(width_bucket(ended_at, v_edges), v_last - 1)) period,
            lateral (select ended_at < v_edges[period + 1] as ends) here,
            lateral (select case when ends then state end as outcome) counted
        where feed_position > v_totalled and feed_position <= (select 9223372036854775807) and finished_at >= v_untotalled_from),
    by_unit as (
        select period, resource_id, case when 'tenant' = any(group_by) then nullif(tenant, '') end as tenant,
            case when 'task' = any(group_by) then nullif(task, '') end as task,
            case when 'user' = any(group_by) then nullif(submitted_by, '') end as submitted_by, unit,
            sum(attempts) as attempts, sum(completed) as completed, sum(failed) as failed, sum(cancelled) as cancelled,
            sum(interrupted) as interrupted, sum(running) as running, sum(slot_time) as slot_time, sum(wait_time) as wait_time,
            sum(input_tokens) as input_tokens, sum(output_tokens) as output_tokens, sum(amount) as amount
        from parts
        where (resources is null or resource_id = any(v_resource_ids)) and (tenants is null or tenant = any(tenants))
            and (tasks is null or task = any(tasks))
            and (users is null or submitted_by = any(v_users) or split_part(submitted_by, '@', 1) = any(users))
        group by 1, 2, 3, 4, 5, 6)
    select v_edges[period], case when period = v_last - 1 and until is null then v_now else v_edges[period + 1] end,
        r.name, tenant, task, coalesce(shown, submitted_by), sum(attempts)::bigint, sum(completed)::bigint,
        sum(failed)::bigint, sum(cancelled)::bigint, sum(interrupted)::bigint,
        sum(attempts - completed - failed - cancelled - interrupted)::bigint, sum(running)::bigint,
        _in_hours(sum(slot_time)), _in_hours(sum(slot_time)) / r.slots_per_device, _in_hours(sum(wait_time)),
        _in_hours(sum(wait_time)) / nullif(sum(attempts + running), 0),
        trim_scale(sum(input_tokens)), trim_scale(sum(output_tokens)),
        coalesce(jsonb_object_agg(unit, trim_scale(amount)) filter (where amount > 0), '{}')
    from by_unit
    join _resource r on r.id = resource_id
    left join _token_users using (submitted_by)
    group by period, r.id, tenant, task, submitted_by, shown
    having sum(attempts + running) > 0 or sum(slot_time) > '0'
    order by period, r.name, sum(slot_time) desc, tenant, task, submitted_by;
end $$;

create or replace view usage as
select hour, r.name as resource, nullif(tenant, '') as tenant, nullif(task, '') as task,
    coalesce(shown, nullif(submitted_by, '')) as submitted_by, sum(attempts)::bigint as attempts,
    sum(completed)::bigint as completed, sum(failed)::bigint as failed, sum(cancelled)::bigint as cancelled,
    sum(interrupted)::bigint as interrupted, sum(attempts - completed - failed - cancelled - interrupted)::bigint as suspended,
    sum(running)::bigint as running, _in_hours(sum(slot_time)) as slot_time,
    _in_hours(sum(slot_time)) / max(r.slots_per_device) as device_time, _in_hours(sum(wait_time)) as wait_time,
    sum(input_tokens) as input_tokens, sum(output_tokens) as output_tokens,
    coalesce(jsonb_object_agg(unit, trim_scale(amount)) filter (where amount > 0), '{}') as cost
from (
    select hour, resource_id, tenant, task, submitted_by, unit, sum(attempts) as attempts, sum(completed) as completed,
        sum(failed) as failed, sum(cancelled) as cancelled, sum(interrupted) as interrupted, sum(running) as running,
        sum(slot_time) as slot_time, sum(wait_time) as wait_time, sum(input_tokens) as input_tokens,
        sum(output_tokens) as output_tokens, sum(amount) as amount
    from _hours group by 1, 2, 3, 4, 5, 6) by_unit
join _resource r on r.id = resource_id
left join _token_users using (submitted_by)
group by hour, r.name, tenant, task, submitted_by, shown;

comment on function usage is
    'Use from since (by default 7 days back) to until (now), running work included. A row is one resource, and one value of '
    'each of group_by: tenant, task and user. per splits it by hour, day, week or month, in time_zone (UTC). '
    'The other arguments filter. The columns are those of the view usage.';
comment on view usage is 'Use by hour, resource, tenant, task and user, running work included. It outlives history. Filter on hour.';
select _describe_columns('usage', '{
    "hour": "The start of the hour.",
    "resource": "The resource.",
    "tenant": "The tenant or workspace, if there was one.",
    "task": "The task. Null for tickets.",
    "submitted_by": "The user: who submitted it, or else the token that called a model or carried a budget.",
    "attempts": "Attempts that ended, with requests that left the queue without running. A gang counts once.",
    "completed": "Of those, how many completed.",
    "failed": "How many failed.",
    "cancelled": "How many were cancelled.",
    "interrupted": "How many were interrupted.",
    "suspended": "How many were suspended, to go on later.",
    "running": "Attempts that run now. They count in the present hour.",
    "slot_time": "Slots held, times the time held within the hour. Slots held through also count on their own resource.",
    "device_time": "slot_time over the present slots_per_device, if the resource has that.",
    "wait_time": "The total wait of the attempts that ended or run.",
    "input_tokens": "Input tokens that they reported.",
    "output_tokens": "Output tokens that they reported.",
    "cost": "Money by currency, and any other unit that they reported."}');
