-- What the dashboard, `top` and the metrics read every few seconds. None of it slows down with the
-- length of the queue or of history, but for a search of delayed requests by tenant.

create or replace view _queued_lanes as
select resource_id, lane, shape, sum(queued)::bigint as queued, min(head_at) as head_at
from (
    select resource_id, id as lane, shape, depth as queued, head_at from _lane
    union all
    select resource_id, lane, shape, queued, first_at from _arrival) folded_or_not
group by resource_id, lane, shape having sum(queued) > 0;

create or replace view backlog as
select r.name as resource, n.shape ->> 'task' as task, n.shape ->> 'tenant' as tenant,
    sum(n.queued)::bigint as queued, min(n.head_at) as oldest_queued_at
from _queued_lanes n
join _resource r on r.id = n.resource_id
group by 1, 2, 3;
comment on view backlog is 'Requests that are ready and waiting, counted without reading them.';
comment on column backlog.resource is 'What they wait for.';
comment on column backlog.task is 'Null for tickets.';
comment on column backlog.tenant is 'Whose they are.';
comment on column backlog.queued is 'How many there are.';
comment on column backlog.oldest_queued_at is 'When the first of them joined the queue.';

create or replace view waiting as
select w.id, r.name as resource, w.task, w.options ->> 'tenant' as tenant, w.attempt,
    _weight(w.options) as weight, coalesce((w.options -> 'priority')::integer, 0) as priority,
    w.enqueued_at, w.ready_at, w.deadline, w.parked as waits_for,
    (w.options -> 'parent')::bigint as parent, coalesce((w.options -> 'root')::bigint, w.id) as root,
    w.options ->> 'release' as release, w.options -> 'metadata' as metadata,
    case when (table _payloads_shown) then _payload(w.args) end as args,
    case when (table _payloads_shown) then w.options ->> 'serial_key' end as serial_key,
    case when (table _payloads_shown) then w.options ->> 'unique_key' end as unique_key,
    coalesce((w.options -> 'merged')::bigint, 0) as merged, (w.options -> 'follows')::bigint as follows,
    (w.options -> 'failure_of')::bigint as failure_of, w.options ->> 'submitted_by' as submitted_by,
    _own_time_limit(w.options) as time_limit, w.options ? 'preemptible' as preemptible, w.options -> 'requires' as requires,
    (w.options -> 'hosts')::integer as hosts,
    (select max(starts_by) from _promise where (resource_id, id) = (w.resource_id, w.id)) as promised_start,
    _command(w.task, case when (table _payloads_shown) then w.args end, w.options) as command, w.options ->> 'model' as model,
    w.options ->> 'agent' as agent, w.options -> 'also' as also
from _waiting w
join _resource r on r.id = w.resource_id;
comment on view waiting is 'The rows of queue without their order, so that finding one by id reads only it.';
select _describe_keys('waiting'), _describe_placement('waiting'), _describe_work('waiting');
comment on column waiting.id is 'The request''s id.';
comment on column waiting.resource is 'What it waits for.';
comment on column waiting.task is 'Null for a ticket.';
comment on column waiting.tenant is 'Whose it is.';
comment on column waiting.attempt is 'The number of the attempt that is to come.';
comment on column waiting.weight is 'How many slots it needs.';
comment on column waiting.priority is 'As it was given.';
comment on column waiting.enqueued_at is 'When it was first asked for.';
comment on column waiting.ready_at is 'When this attempt may start.';
comment on column waiting.deadline is 'When it gives up waiting.';
comment on column waiting.waits_for is 'time, serial_key, signal, children, dependencies or tree_budget. Null: only admission.';
comment on column waiting.parent is 'The job that spawned it.';
comment on column waiting.root is 'The job at the top of its tree, which may be itself.';
comment on column waiting.release is 'The release that it is pinned to.';
comment on column waiting.metadata is 'As it was given.';
comment on column waiting.agent is 'The agent that asked for it.';
comment on column waiting.also is 'How many slots it needs of other resources.';
comment on column waiting.args is 'The job''s arguments. Null for a role that may not see payloads.';

-- The first p_count requests by rank. The lane in place j has j - 1 heads before its own.
create or replace function _first_queued(r _resource, p_task text, p_tenant text, p_count integer)
returns setof bigint language plpgsql stable as $$
begin
    return query
    select w.id
    from (
        select *, row_number() over (order by _rank(static, head_at, r.aging), head_at, head_id) as place
        from (
            select n.lane, _static_priority(r, n.shape) as static, head.*
            from _queued_lanes n, lateral (
                select queued_at as head_at, id as head_id from _waiting
                where lane = n.lane and parked is null and queued_at >= n.head_at
                order by queued_at, id limit 1) head
            where n.resource_id = r.id and (p_task is null or n.shape ->> 'task' = p_task)
                and (p_tenant is null or n.shape ->> 'tenant' = p_tenant)) heads
        order by place limit p_count) n,
    lateral (
        select id, queued_at from _waiting
        where lane = n.lane and parked is null and (queued_at, id) >= (n.head_at, n.head_id)
        order by queued_at, id limit p_count - n.place + 1) w
    order by _rank(n.static, w.queued_at, r.aging), w.queued_at, w.id limit p_count;
end $$;

-- No index orders parked requests, so these are the soonest among the first 10,000 that match.
create or replace function _some_parked(r _resource, p_task text, p_tenant text, p_count integer)
returns setof bigint language plpgsql stable as $$
begin
    return query
    select id from (
        (select id, ready_at from _waiting
         where resource_id = r.id and parked is not null and p_task is null
            and (p_tenant is null or options ->> 'tenant' = p_tenant) limit 10000)
        union all
        (select id, ready_at from _waiting
         where resource_id = r.id and parked is not null and task = p_task
            and (p_tenant is null or options ->> 'tenant' = p_tenant) limit 10000)) found
    order by ready_at, id limit p_count;
end $$;

create or replace function queue_head(
    resource text, task text default null, tenant text default null, max_rows integer default 50,
    delayed boolean default false
) returns table (id bigint, "position" bigint, gate text, reason text, details jsonb)
language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan set datestyle = 'ISO' as $$
#variable_conflict use_variable
declare
    r _resource := _find_resource(resource);
    v_counted boolean := not delayed and task is null and (tenant is null or r.fair_share);
    v_sees_payloads boolean := _caller_sees_payloads();
    v record;
    v_refusal _refusal;
    v_lanes bigint[] := '{}';
    v_outlooks _outlook[] := '{}';
    w _waiting;
begin
    if (max_rows between 1 and 1000) is not true then
        perform _refuse('max_rows must be from 1 to 1000');
    end if;
    for v in
        select _waiting as request, row_number() over (
            partition by case when r.fair_share then _waiting.options ->> 'tenant' end order by chosen.nth) as place
        from unnest(case when delayed then array(select _some_parked(r, task, tenant, max_rows))
            else array(select _first_queued(r, task, tenant, max_rows)) end) with ordinality chosen (id, nth)
        join _waiting on _waiting.id = chosen.id
        order by chosen.nth
    loop
        w := v.request;
        id := w.id;
        "position" := case when v_counted then v.place end;
        if w.options ? 'labels' and not delayed and w.lane <> all(v_lanes) then
            v_lanes := v_lanes || w.lane;
            v_outlooks := v_outlooks || _outlook_of(r, w.options);
        end if;
        v_refusal := _explain(r, w, case when v_counted or delayed or v.place > 1 then v.place
            else _position(r, w, 1) end, v_outlooks[array_position(v_lanes, w.lane)]);
        gate := v_refusal.gate;
        reason := v_refusal.reason;
        details := jsonb_build_object(
            'task', w.task, 'tenant', w.options -> 'tenant', 'attempt', w.attempt, 'weight', _weight(w.options),
            'command', _command(w.task, case when v_sees_payloads then w.args end, w.options),
            'model', w.options -> 'model', 'agent', w.options -> 'agent', 'also', w.options -> 'also',
            'effective_priority', _priority_details(r, w) -> 'effective',
            'waited', greatest(_seconds(_now() - w.ready_at), 0));
        return next;
    end loop;
end $$;
comment on function queue_head is
'The first waiting requests of a resource, each with what holds it back; with delayed, some of those that wait
outside the queue. position is null under a filter that hides requests ahead, and within the tenant under
fair share. details has task, tenant, attempt, weight, command, model, agent, also, effective_priority and waited,
in seconds.';

create or replace function vitals() returns table (
    resource text, admitted bigint, workers bigint, oldest_wait double precision, unserved bigint,
    overdue bigint, wait_p50 double precision, wait_p95 double precision, run_p50 double precision,
    run_p95 double precision, details jsonb
) language plpgsql stable security definer set search_path from current set jit = off as $$
#variable_conflict use_column
declare
    v_now timestamptz := _now();
begin
    return query
    select r.name, l.runs + coalesce(held.leases, 0),
        (select count(*) from _worker k where r.id = any(k.resources) and k.expires_at > v_now),
        greatest(_seconds(v_now - queued.head_at), 0), coalesce(queued.unserved, 0)::bigint,
        coalesce(held.overdue, 0), recent.waits[1], recent.waits[2], recent.runs[1], recent.runs[2], jsonb '{}'
    from _resource r
    join _ledger l on l.resource_id = r.id
    left join (
        select resource_id, count(*) as leases, count(*) filter (where expires_at < v_now) as overdue
        from _lease group by resource_id) held on held.resource_id = r.id
    left join (
        select n.resource_id, min(n.head_at) as head_at,
            sum(n.queued) filter (where n.shape ? 'task' and not n.shape ? 'labels' and not exists (
                select from _worker k
                where n.resource_id = any(k.resources) and k.expires_at > v_now
                    and _serves(k.task_names, k.options, n.shape))) as unserved
        from _queued_lanes n group by n.resource_id) queued on queued.resource_id = r.id
    left join (
        select resource_id,
            percentile_cont(array[0.5, 0.95]) within group (
                order by greatest(_seconds(admitted_at - ready_at), 0)) as waits,
            percentile_cont(array[0.5, 0.95]) within group (order by _seconds(finished_at - admitted_at)) as runs
        from (
            select resource_id, ready_at, admitted_at, finished_at from _history
            where finished_at between v_now - interval '5 minutes' and v_now
                and finished_at >= _midnight(_first_planned_day())  -- so that the plan locks no other day
            order by finished_at desc limit 5000) latest
        where admitted_at is not null group by resource_id) recent on recent.resource_id = r.id
    where not r.dropped or l.busy > 0 or queued.head_at is not null
    order by r.name;
end $$;
comment on function vitals is
'For each resource: attempts ever admitted, live workers, the longest present wait, waiting jobs that no live
worker runs, leases that have expired and are not yet taken back, and percentiles over the attempts that ended
in the last five minutes (the latest 5,000 of the installation). Times are in seconds.';

create or replace function record_load() returns boolean
language plpgsql security definer set search_path from current set jit = off as $$
declare
    v_now timestamptz := _now();
    v_at timestamptz := date_bin('10 seconds', v_now, '2000-01-01Z');
    v_unbroken boolean := exists (
        select from _sample where resource_id = 0 and at >= v_at - interval '30 seconds' and at < v_at);
begin
    insert into _sample (resource_id, at, queued, busy) values (0, v_at, 0, 0) on conflict do nothing;
    if not found then
        return false;
    end if;
    with added as (
        insert into _sample
        select l.resource_id, v_at, coalesce(n.queued, 0), l.busy, greatest(_seconds(v_now - n.head_at), 0),
            case when v_unbroken then total.admitted - last.total_admitted end,
            case when v_unbroken then l.total_wait - last.total_waited end, total.admitted, l.total_wait
        from _ledger l
        cross join lateral (
            select l.runs + count(*) as admitted from _lease where resource_id = l.resource_id) total
        left join (
            select resource_id, sum(queued) as queued, min(head_at) as head_at from _queued_lanes
            group by resource_id) n on n.resource_id = l.resource_id
        left join lateral (
            select * from _sample where resource_id = l.resource_id order by at desc limit 1) last on true
        where n.queued > 0 or l.busy > 0 or total.admitted is distinct from last.total_admitted
        returning *)
    update _sample set (queued, busy, oldest_wait, admitted, waited) = (
        select coalesce(sum(queued), 0), coalesce(sum(busy), 0), max(oldest_wait), sum(admitted), sum(waited)
        from added)
    where resource_id = 0 and at = v_at;
    delete from _sample
    where resource_id = any(array(select id from _resource) || 0::bigint) and at < v_at - interval '25 hours';
    return true;
end $$;
comment on function record_load is
'Notes each resource''s load for load_over_time, and forgets what is over a day old. False if these 10 seconds
have their sample already. `coordinator serve` calls it.';

create or replace function load_over_time(
    resource text default null, span interval default '1 hour', step interval default '1 minute'
) returns table (
    at timestamptz, queued bigint, busy double precision, oldest_wait double precision, admitted bigint,
    mean_wait double precision, details jsonb
) language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_column
declare
    v_id bigint := 0;
    v_from timestamptz := _now() - span;
begin
    if resource is not null then
        v_id := (_find_resource(resource)).id;
    end if;
    perform _check_at_least('step', step, '10 seconds');
    return query
    select date_bin(step, tick.at, '2000-01-01Z'), max(coalesce(sample.queued, 0)),
        avg(coalesce(sample.busy, 0))::double precision, max(coalesce(sample.oldest_wait, 0)),
        coalesce(sum(sample.admitted), 0)::bigint, sum(sample.waited) / nullif(sum(sample.admitted), 0), jsonb '{}'
    from _sample tick
    left join _sample sample on sample.resource_id = v_id and sample.at = tick.at
    where tick.resource_id = 0 and tick.at >= v_from
    group by 1 order by 1;
end $$;
comment on function load_over_time is
'The load of a resource, or of all, for up to a day back. For each step in which record_load ran: the deepest
queue, the mean of busy slots, the longest wait of a request still waiting, and how many were admitted after
what mean wait. Times are in seconds.';
