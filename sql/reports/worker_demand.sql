-- What an autoscaler of workers needs. It is counted from lanes, so its cost does not depend on how many jobs wait.

create or replace view worker_demand as
select r.name as resource, counted.queued, counted.running,
    -- Unless a worker asks, tickets take each slot that comes free, and nothing is preempted.
    greatest(counted.running + counted.admissible, counted.members) as wanted,
    case when r.per_host is not null then least(
        greatest(counted.hosts, counted.members, case when counted.requires then known.declared end),
        case when r.declared_hosts_only then greatest(known.declared, counted.busy_hosts) end) end as hosts
from _resource r
join _ledger l on l.resource_id = r.id
cross join lateral (
    select count(*) filter (where declared and size > 0) as declared,
        -- Elsewhere a new worker may bring a new host, and its slots.
        case when r.declared_hosts_only then coalesce(sum(greatest(room, 0)), 0) end as room,
        case when r.per_host is not null
            then greatest(max(size), case when r.declared_hosts_only then 0 else r.per_host end) end as size
    from _host where resource_id = r.id) known
cross join lateral (
    with lanes as (
        select n.queued, n.shape, weight, members,
            _rank(_static_priority(r, n.shape), n.head_at, r.aging) as rank, n.lane,
            r.state <> 'paused' and (weight > known.size or weight * members > r.capacity) is not true as could_run
        from _queued_lanes n, _weight(n.shape) weight, coalesce((n.shape -> 'hosts')::integer, 1) members
        where n.resource_id = r.id and n.shape ? 'task' and not n.shape ? 'labels'),
    -- The free slots go to lanes in their order. Without a limit, `least` leaves the whole lane.
    admitted as (
        select *, members * greatest(least(queued, floor((least(r.capacity - l.busy, known.room) + queued * weight * members
            - sum(queued * weight * members) over (order by rank, lane)) / (weight * members))), 0) as count
        from lanes where could_run),
    held as (
        select weight, host from _lease where resource_id = r.id and task is not null and weight > 0 and not options ? 'labels')
    select (select coalesce(sum(queued), 0)::bigint from lanes) as queued,
        (select count(*) from held) as running, (select count(distinct host) from held) as busy_hosts,
        coalesce(sum(count), 0)::bigint as admissible,
        coalesce(max(members), 0) as members, bool_or(shape ? 'requires') as requires,
        (select coalesce(ceil(round(sum(count / greatest(r.per_host / weight, 1)), 6)), 0)::bigint
            from (select count, weight from admitted union all select 1, weight from held) jobs) as hosts
    from admitted) counted
where not r.dropped or counted.queued + counted.running > 0
order by r.name;
comment on view worker_demand is 'Workers'' jobs, by resource. Tickets and runners'' jobs are left out.';
select _describe_columns('worker_demand', '{
    "resource": "The resource.", "queued": "Jobs that are ready and waiting.", "running": "Jobs that workers hold.",
    "wanted": "Jobs that run or have a slot to go to, and at least one if any waits that could. Other limits are not counted.",
    "hosts": "About how many hosts those need. Null without slots per host."}');
