-- Slots on which job after job fails at once, while the same work succeeds elsewhere. Such a slot is always
-- the free one, so it takes most of a sweep. A device is a slot, or all that slots_per_device puts together.

-- What counts as the same work. A submitted command goes by its program and the first file or module that it names.
create or replace function _work_of(p_task text, p_options jsonb, p_args jsonb) returns text
language sql immutable
return coalesce(p_options ->> 'tenant', '') || '/' || case
    when p_task is null then '/' || coalesce(p_options #>> '{metadata,program}', '')
    when p_task = 'shell' then coalesce(substring(p_args ->> 'command' from '[^]["\s,]+'), '') || ' '
        || coalesce(substring(p_args ->> 'command' from '[\w-]+\.[a-z]\w*'), '')
    else p_task end;

create or replace function _shell_word(p_text text) returns text
language sql immutable
return case when p_text ~ '^[A-Za-z0-9_.:/@-]+$' then p_text else '''' || replace(p_text, '''', '''\''''') || '''' end;

-- Recent attempts on each device that is in use, for resources that have had failures. What has run for
-- ten minutes counts as a success. A failure is `in_streak` if nothing else has followed it there.
create or replace view _device_runs as
with latest as materialized (
    select id, resource_id, token, host, slots, also_slots, enqueued_at, admitted_at, finished_at, state, cause,
        task, options, args
    from _attempts where finished_at > (select _now()) - interval '7 days' order by finished_at desc limit 50000),
runs as materialized (
    select part.resource_id, part.slots, id, token, host, enqueued_at, admitted_at, finished_at, task, options, args,
        state = 'completed' as succeeded, state = 'failed' and finished_at < admitted_at + interval '1 minute' as failed
    from (
        select * from latest where token is not null and (state = 'completed'
            or (state = 'failed' and cause not in ('timeout', 'backpressure', 'budget', 'not_understood')))
        union all
        select id, resource_id, token, host, slots, also_slots, enqueued_at, admitted_at, (select _now()), 'completed', null,
            task, options, args
        from _lease where admitted_at < (select _now()) - interval '10 minutes') run,
    lateral (
        select run.resource_id, run.slots
        union all
        select r.id, translate(value::text, '[]', '{}')::integer[]
        from jsonb_each(also_slots) join _resource r on r.name = key where also_slots is not null) part
    where cardinality(part.slots) between 1 and 64),
placed as (
    select distinct r.id as resource_id, case when r.per_host is null then '' else runs.host end as host, runs.host as ran_on,
        slot / coalesce(r.slots_per_device, 1) as device, runs.id, token, enqueued_at, admitted_at, finished_at,
        succeeded, failed, _work_of(task, options, args) as work
    from runs
    join _resource r on r.id = runs.resource_id and not r.dropped
    left join _host on _host.resource_id = r.id and _host.host = runs.host and r.per_host is not null
    cross join unnest(slots) slot
    where r.id in (select resource_id from runs where failed group by 1 having count(*) >= 5)
        and slot < coalesce(_host.capacity, r.per_host, r.capacity) and (_host.disabled @> slot) is not true
        and (r.per_host is null or not r.declared_hosts_only or _host.declared))
select *, bool_and(failed) over since as in_streak, not first_value(failed) over since as is_sound
from placed window since as (partition by resource_id, host, device order by finished_at desc, token desc);

-- The device is null for a host on which all fail.
create or replace view _failing_devices as
with runs as materialized (table _device_runs),
elsewhere as materialized (
    select resource_id, work, greatest(avg(failed::integer), 0.25) as failure_rate,
        max(least(finished_at, admitted_at + interval '1 minute')) filter (where succeeded) as worked_at
    from runs where is_sound group by resource_id, work),
streaks as (
    select resource_id, host, device, work, count(distinct id) as jobs, min(enqueued_at) as since, max(id) as last_id,
        max(ran_on) as ran_on
    from runs where in_streak group by resource_id, host, work, rollup (device)),
devices as materialized (
    select resource_id, host, device, array_agg(token) filter (where in_streak) as failures
    from runs group by resource_id, host, device),
-- A success that began well before the jobs were enqueued says nothing: their code may have broken since.
unlikely as materialized (
    select resource_id, host, device, sum(jobs) as jobs, max(last_id) as last_id, max(ran_on) as ran_on
    from streaks join elsewhere using (resource_id, work)
    where worked_at >= since
    group by resource_id, host, device having sum(jobs * ln(failure_rate)) < ln(0.001)),
hosts as materialized (
    select resource_id, host, count(failures) as failing, count(*) - count(failures) as sound from devices group by 1, 2),
whole_hosts as materialized (
    select unlikely.* from unlikely
    join hosts using (resource_id, host)
    join _resource r on r.id = resource_id and r.per_host is not null
    left join _host using (resource_id, host)
    where device is null and failing = (
        select count(distinct slot / coalesce(r.slots_per_device, 1))
        from generate_series(0, coalesce(_host.capacity, r.per_host) - 1) slot where (_host.disabled @> slot) is not true)),
suspects as materialized (
    select resource_id, host, device, jobs, last_id, ran_on, failures
    from unlikely join devices using (resource_id, host, device)
    where (resource_id, host) not in (select resource_id, host from whole_hosts)),
-- A device that failed only in the company of one that failed more is not to blame.
blamed as materialized (
    select resource_id, host, device, jobs, last_id, ran_on from suspects
    where not exists (
        select from suspects other where (other.resource_id, other.host) = (suspects.resource_id, suspects.host)
            and other.failures @> suspects.failures and cardinality(other.failures) > cardinality(suspects.failures))
    union all
    table whole_hosts)
-- If most fail, it is the work that has broken.
select * from blamed where resource_id in (
    select resource_id
    from hosts left join (select resource_id, host, count(*) as named from blamed group by 1, 2) counted using (resource_id, host)
    group by resource_id having sum(case when sound = 0 and named > 0 then 1 else named end) <= sum(sound));

create or replace view _slot_diagnoses (code, severity, subject, problem, cure) as
select case when whole then 'failing_host' else 'failing_slot' end, 'warning', r.name,
    format('%s of %s%s: the last %s jobs there failed at once, such as %s, while the same work succeeded elsewhere',
        case when whole then 'every slot'
            else concat('slot', case when cardinality(bad.slots) > 1 then 's' end, ' ', array_to_string(bad.slots, ', ')) end,
        to_json(r.name), ' on host ' || to_json(nullif(bad.host, '')), jobs, last_id),
    case when whole then format('run: coordinator resource host %s %s --capacity 0', _shell_word(r.name), _shell_word(bad.host))
        else format('%srun: %scoordinator resource host %s %s --disabled-slots %s',
            case when r.per_host is null then 'only a host''s slots can be disabled, so once nothing runs, ' end,
            case when r.per_host is null
                then format('coordinator resource update %s --per-host %s && ', _shell_word(r.name), r.capacity) end,
            _shell_word(r.name), _shell_word(coalesce(ran_on, 'HOST')),
            array_to_string(array(
                select unnest(bad.slots) union
                select generate_series(lower(span), upper(span) - 1) from unnest(_host.disabled) span order by 1), ',')) end
from (
    select resource_id, host, bool_or(device is null) as whole, max(jobs) as jobs, max(last_id) as last_id,
        max(ran_on) as ran_on, array_agg(slot order by slot) as slots
    from _failing_devices join _resource r on r.id = resource_id
    left join generate_series(device * coalesce(r.slots_per_device, 1), (device + 1) * coalesce(r.slots_per_device, 1) - 1) slot
        on true
    group by resource_id, host) bad
join _resource r on r.id = bad.resource_id
left join _host on (_host.resource_id, _host.host) = (r.id, bad.host);
