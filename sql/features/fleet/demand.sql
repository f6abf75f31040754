-- Demand for runners. It is counted from lanes and notes, so its cost does not depend on how many
-- jobs wait.

-- A unit stops counting once its runner has claimed: a busy runner must not hide a new job.
create or replace view _reserved as
select reservation.workspace_id, reservation.labels, reservation.expires_at, greatest(reservation.units - (
    select count(*) from _instance join _session on _session.id = _instance.session_id
    where _instance.reservation_id = reservation.id and _instance.released_at is null and _session.claims > 0), 0) as units
from _runner_reservation reservation
where reservation.ended_at is null and reservation.expires_at > (select _now());

create or replace view _labelled_lanes as
select workspace, lane, resource_id, shape, sum(queued)::bigint as queued, min(first_at) as oldest_at
from (
    select tenant as workspace, id as lane, resource_id, shape, depth as queued, head_at as first_at
    from _lane where shape ? 'labels'
    union all
    select shape ->> 'tenant', lane, resource_id, shape, queued, first_at
    from _arrival where shape ? 'labels') folded_or_not
group by workspace, lane, resource_id, shape having sum(queued) > 0;

-- The queue's order, in seconds, so that lanes of different resources can be compared.
create or replace function _urgency(r _resource, p_shape jsonb, p_oldest_at timestamptz) returns numeric
language sql immutable
return _rank(_static_priority(r, p_shape), p_oldest_at, coalesce(r.aging, '1 year'));

-- _estimate for a view, which runs under its reader's path.
create or replace function _lane_cost(p_options jsonb, p_unit text) returns numeric
language sql immutable set search_path from current return _estimate(p_options, p_unit);

-- Larger label sets go first, since fewer machines fit them; but a label is worth only five minutes
-- of waiting, so that small sets cannot starve. Costs differ within a lane: its head's stand for all.
create or replace view _demand_lanes as
select n.workspace, labels, n.queued,
    (select coalesce(sum(_reserved.units), 0)::bigint from _reserved
     where _reserved.workspace_id = (
         select id from _workspace where name = n.workspace) and _reserved.labels = named.labels) as reserved,
    n.oldest_at, _urgency(r, n.shape, n.oldest_at) - 300 * cardinality(labels) as urgency,
    case when r.capacity is not null or r.state = 'paused' or r.gates <> '{}' or n.shape ?| '{also,budget}'
    then (
        with needs as (
            select r as resource, _weight(n.shape) as weight
            union all
            select other, weight::integer from jsonb_each(n.shape -> 'also') also (name, weight)
            join _resource other on other.name = also.name),
        head as (
            select options from _waiting w
            where w.lane = n.lane and w.parked is null and w.queued_at >= n.oldest_at
            order by w.queued_at, w.id limit 1)
        select jsonb_agg(jsonb_build_object('pool', pool, 'cost', greatest(cost, 1e-9), 'room', room)) from (
            select format('slots/%s', (resource).id) as pool, weight::numeric as cost,
                case when (resource).state = 'paused' then 0 else (resource).capacity - l.busy end::numeric as room
            from needs join _ledger l on l.resource_id = (resource).id
            union all  -- elsewhere a new runner may bring a new host, and its slots
            select format('hosts/%s', (resource).id), weight,
                (select coalesce(sum(greatest(_host.room, 0)), 0) from _host where resource_id = (resource).id)
            from needs where (resource).declared_hosts_only
            union all
            select format('tenant/%s/%s', (resource).id, n.workspace), weight,
                case when (resource).declared_tenants_only and _tenant.declared is null then 0
                    else coalesce(_tenant.slot_limit, (resource).tenant_limit) - coalesce(_tenant.running, 0) end
            from needs left join _tenant on _tenant.resource_id = (resource).id and _tenant.tenant = n.workspace
            union all
            select format('rate/%s/%s/%s/%s', (resource).id, rule.key, own, bucket),
                least(_lane_cost((select options from head), rule.unit), rule.burst::numeric),
                case when _bucket.blocked_until > (select _now()) then -1
                    else _level(rule, _bucket, (select _now()))::numeric end
            from needs
            cross join lateral (
                select name, name <> '' from unnest(_bucket_names(resource, n.shape)) name
                union all
                select _bucket.tenant, false from _bucket
                where _bucket.resource_id = (resource).id and _bucket.tenant = n.workspace
                    and not _bucket.per_tenant) drawn (bucket, own)
            cross join lateral (
                select declaration from _rate declaration
                where declaration.resource_id = (resource).id and declaration.per_tenant = own
                    and declaration.tenant in (bucket, '')
                order by declaration.tenant desc limit 1) declared
            left join _bucket on _bucket.resource_id = (resource).id and _bucket.tenant = bucket
                and _bucket.per_tenant = own
            cross join unnest(_rules(declared.declaration, _bucket)) rule
            union all
            select format('budget/%s/%s/%s', to_json(name), to_json(kind), case when per_tenant then n.workspace end),
                _lane_cost((select options from head), kind), "limit" - used
            from (
                select unnest(case when n.shape ? 'budget' then _budget_names(n.shape) end)
                union select (resource).budget from needs) named (name), lateral (
                select distinct on (kind) * from budgets
                where budget = name and (tenant is null or tenant = n.workspace) order by kind, tenant) account
        ) limits
        where room < 0 or (room is not null and cost > 0))
    end as limits
from _labelled_lanes n
join _resource r on r.id = n.resource_id
cross join lateral (select array(select jsonb_array_elements_text(n.shape -> 'labels')) as labels offset 0) named;

-- How many of p_count jobs the limits have room for, once p_used is taken off their pools.
create or replace function _fitting(p_limits jsonb, p_used jsonb, p_count bigint) returns bigint
language plpgsql immutable as $$
begin
    if p_limits is null or p_count <= 0 then
        return greatest(p_count, 0);
    end if;
    return (
        select greatest(least(p_count, min(floor((room - coalesce((p_used -> pool)::numeric, 0)) / cost))), 0)
        from jsonb_to_recordset(p_limits) pools (pool text, room numeric, cost numeric));
end $$;

create or replace function _with_use(p_limits jsonb, p_used jsonb, p_count bigint) returns jsonb
language plpgsql immutable as $$
declare
    v record;
begin
    for v in select * from jsonb_to_recordset(p_limits) pools (pool text, cost numeric) loop
        p_used := p_used || jsonb_build_object(v.pool, coalesce((p_used -> v.pool)::numeric, 0) + p_count * v.cost);
    end loop;
    return p_used;
end $$;

-- Units that are already reserved have the first claim on room: how many of each lane's jobs they cover.
create or replace function _cover(p_lanes _demand_lane[], out counts bigint[], out used jsonb)
language plpgsql immutable as $$
declare
    v_sets jsonb := '{}';  -- how many of each label set's units are spoken for
    v_set text;
    n _demand_lane;
begin
    counts := array_fill(0, array[cardinality(p_lanes)]);
    used := '{}';
    for i in 1 .. cardinality(p_lanes) loop
        n := p_lanes[i];
        continue when n.reserved = 0;
        v_set := format('%s/%s', n.labels, n.workspace);
        counts[i] := _fitting(n.limits, used, least(n.queued, n.reserved - coalesce((v_sets -> v_set)::bigint, 0)));
        v_sets := v_sets || jsonb_build_object(v_set, coalesce((v_sets -> v_set)::bigint, 0) + counts[i]);
        used := _with_use(n.limits, used, counts[i]);
    end loop;
end $$;

-- How many of each label set's jobs could start now. Room goes to the lanes in order.
create or replace function _admissible(p_lanes _demand_lane[]) returns table (
    workspace text, labels text[], queued bigint, admissible bigint, oldest_at timestamptz
) language plpgsql immutable set search_path from current as $$
declare
    v record := _cover(p_lanes);
    v_given bigint[] := v.counts;
    v_used jsonb := v.used;
    v_count bigint;
    n _demand_lane;
begin
    for i in 1 .. cardinality(p_lanes) loop
        n := p_lanes[i];
        v_count := _fitting(n.limits, v_used, n.queued - v_given[i]);
        v_given[i] := v_given[i] + v_count;
        if v_count > 0 and n.limits is not null then
            v_used := _with_use(n.limits, v_used, v_count);
        end if;
    end loop;
    return query
    select each_lane.workspace, each_lane.labels, sum(each_lane.queued)::bigint,
        sum(v_given[each_lane.ordinality])::bigint, min(each_lane.oldest_at)
    from unnest(p_lanes) with ordinality each_lane group by each_lane.workspace, each_lane.labels;
end $$;

create or replace view demand as
select workspace, (select id from _workspace where _workspace.name = workspace) as workspace_id, labels,
    sum(queued)::bigint as queued, sum(admissible)::bigint as admissible, sum(reserved)::bigint as reserved,
    sum(running)::bigint as running, min(oldest_at) as oldest_queued_at
from (
    select workspace, labels, queued, admissible, 0 as reserved, 0 as running, oldest_at
    from _admissible(array(
        select row(workspace, labels, queued, reserved, oldest_at, urgency, true, limits)::_demand_lane
        from _demand_lanes order by urgency))
    union all
    select _workspace.name, _reserved.labels, 0, 0, _reserved.units, 0, null
    from _reserved join _workspace on _workspace.id = _reserved.workspace_id where _reserved.units > 0
    union all
    select options ->> 'tenant', _label_set(options -> 'labels'), 0, 0, 0, 1, null
    from _lease where options ? 'labels') parts
group by workspace, labels
order by workspace, labels;
comment on view demand is 'Runner jobs, by workspace and label set.';
comment on column demand.workspace is 'The jobs'' tenant.';
comment on column demand.workspace_id is 'Null until the workspace has been created.';
comment on column demand.labels is 'In lower case, sorted.';
comment on column demand.queued is 'Jobs that are ready and waiting.';
comment on column demand.admissible is 'Of those, how many the limits would let start now.';
comment on column demand.reserved is 'Runners that provisioners have promised, and that have not yet claimed.';
comment on column demand.running is 'Jobs that runners hold.';
comment on column demand.oldest_queued_at is 'When the first of the waiting jobs was queued.';
