-- The public views of the kernel. A view only ever gains columns, at its end.

create or replace function _own_time_limit(p_options jsonb) returns interval
language sql immutable
return coalesce(p_options -> 'timeout', p_options -> 'time_limit')::double precision * interval '1 second';

create or replace function _slot_list(p_slots int4multirange) returns integer[]
language sql immutable
return array(select generate_series(lower(run), upper(run) - 1) from unnest(p_slots) run);

create or replace view resources as
select r.name, r.state, r.capacity, r.per_host, l.busy,
    case when r.per_host is null and r.capacity is not null then greatest(r.capacity - l.busy, 0) end as idle,
    l.depth + notes.queued as queued, l.parked + notes.parked as delayed,
    greatest(l.max_depth, l.depth + notes.queued) as max_queued,
    l.completed, l.failed, l.cancelled, l.interrupted,
    l.total_wait * interval '1 second' as total_wait, l.total_run * interval '1 second' as total_run,
    l.avoidable_idle, l.input_tokens, l.output_tokens,
    (select coalesce(sum(_context(options)), 0)::bigint from _lease where resource_id = r.id)
        as active_context,
    l.queued_context + notes.context as queued_context,
    r.backend, r.model, r.location, r.metadata, r.capacity is null as unlimited, r.tenant_limit,
    r.fair_share, r.lease_ttl, r.aging, r.aging is null as strict_priority, r.interactive_bonus,
    r.verification_bonus, r.unblock_bonus, r.unblock_cap, r.max_depth, r.queue_timeout, r.key_ttl, r.notify,
    l.missed_wakeups,
    r.backfill, r.slots_per_device, r.default_time_limit, r.max_time_limit, r.declared_hosts_only,
    r.declared_tenants_only, r.budget
from _resource r
join _ledger l on l.resource_id = r.id
cross join lateral (
    select coalesce(sum(queued), 0)::bigint as queued, coalesce(sum(parked), 0)::bigint as parked,
        coalesce(sum(context), 0)::bigint as context
    from _arrival where resource_id = r.id) notes
where not r.dropped or l.busy + l.depth + l.parked + notes.queued + notes.parked > 0
order by r.name;
comment on column resources.budget is 'The budget that every request on it is charged to.';
comment on column resources.missed_wakeups is
    'How often maintenance or recover() found requests asleep that could run, and woke them.';

create or replace view totals as
select count(*) as resources, sum(capacity)::bigint as capacity, sum(busy)::bigint as busy,
    sum(idle)::bigint as idle, sum(queued)::bigint as queued, sum(delayed)::bigint as delayed,
    sum(completed)::bigint as completed, sum(failed)::bigint as failed,
    sum(cancelled)::bigint as cancelled, sum(interrupted)::bigint as interrupted,
    sum(total_wait) as total_wait, sum(total_run) as total_run, sum(avoidable_idle) as avoidable_idle,
    sum(input_tokens) as input_tokens, sum(output_tokens) as output_tokens,
    sum(active_context)::bigint as active_context, sum(queued_context)::bigint as queued_context
from resources;

create or replace view queue as
select w.id, r.name as resource, w.task, w.options ->> 'tenant' as tenant,
    case when w.parked is null then row_number() over (
        partition by r.name, w.parked is null, case when r.fair_share then w.options ->> 'tenant' end
        order by _rank(ranked.static, w.queued_at, r.aging), w.queued_at, w.id) end as "position",
    (ranked.static + _aging_points(w.queued_at, (select _now()), r.aging))::bigint as effective_priority,
    ranked.static as static_priority, coalesce((w.options -> 'priority')::integer, 0) as priority,
    w.options ? 'interactive' as interactive, w.options ? 'verification' as verification,
    coalesce((w.options -> 'unblocks')::integer, 0) as unblocks, _weight(w.options) as weight,
    w.attempt, w.options ->> 'owner' as owner, w.options ->> 'host' as host, w.enqueued_at, w.ready_at,
    w.deadline, w.parked as waits_for, w.options ->> 'agent' as agent, w.options ->> 'mission' as mission,
    w.options ->> 'assignment' as assignment, w.options ->> 'execution' as execution,
    case when (table _payloads_shown) then w.options ->> 'idempotency_key' end as idempotency_key,
    w.options -> 'also' as also,
    w.options -> 'metadata' as metadata, case when (table _payloads_shown) then _payload(w.args) end as args,
    (w.options -> 'parent')::bigint as parent, coalesce((w.options -> 'root')::bigint, w.id) as root,
    w.options ->> 'release' as release, w.options -> 'depends_on' as depends_on, w.options -> 'labels' as labels,
    case when (table _payloads_shown) then w.options ->> 'serial_key' end as serial_key,
    case when (table _payloads_shown) then w.options ->> 'unique_key' end as unique_key,
    coalesce((w.options -> 'merged')::bigint, 0) as merged, (w.options -> 'follows')::bigint as follows,
    (w.options -> 'failure_of')::bigint as failure_of, w.options ->> 'submitted_by' as submitted_by,
    _own_time_limit(w.options) as time_limit, w.options ? 'preemptible' as preemptible, w.options -> 'requires' as requires,
    (w.options -> 'hosts')::integer as hosts,
    (select max(starts_by) from _promise where (resource_id, id) = (w.resource_id, w.id)) as promised_start
from _waiting w
join _resource r on r.id = w.resource_id
cross join lateral (select _static_priority(r, w.options) as static) ranked;
comment on column queue.labels is 'What a runner must have to claim it. Null: not a runner job.';

create or replace view leases as
select s.id, r.name as resource, s.task, s.options ->> 'tenant' as tenant, s.attempt, s.token,
    s.slots[1] as slot, s.slots, s.weight, s.owner, s.host, s.enqueued_at, s.admitted_at, s.expires_at,
    -- Not _stop_requested(), which would read _mark with the rights of the view's reader.
    exists (select from _mark where _mark.id = s.id and _mark.kind = 'stop') as cancel_requested,
    s.ttl as lease_ttl,
    coalesce((s.options -> 'priority')::integer, 0) as priority, s.options ->> 'agent' as agent,
    s.options ->> 'mission' as mission, s.options ->> 'assignment' as assignment,
    s.options ->> 'execution' as execution,
    case when (table _payloads_shown) then s.options ->> 'idempotency_key' end as idempotency_key,
    s.also_slots as also, s.options -> 'metadata' as metadata, case when (table _payloads_shown) then _payload(s.args) end as args,
    (s.options -> 'parent')::bigint as parent, coalesce((s.options -> 'root')::bigint, s.id) as root,
    s.options ->> 'release' as release, s.options -> 'labels' as labels,
    case when (table _payloads_shown) then s.options ->> 'serial_key' end as serial_key,
    case when (table _payloads_shown) then s.options ->> 'unique_key' end as unique_key,
    coalesce((s.options -> 'merged')::bigint, 0) as merged, (s.options -> 'follows')::bigint as follows,
    (s.options -> 'failure_of')::bigint as failure_of, s.options ->> 'submitted_by' as submitted_by,
    _command(s.task, case when (table _payloads_shown) then s.args end, s.options) as command, s.options ->> 'model' as model,
    _own_time_limit(coalesce(s.declared, '{}') || s.options) as time_limit, s.options ? 'preemptible' as preemptible,
    s.options -> 'device_indexes' as devices, (s.options -> 'hosts')::integer as hosts,
    s.options -> 'members' as members,
    (s.options #> '{gang,id}')::bigint as gang, (s.options #> '{gang,rank}')::integer as rank,
    (select case kind when 'stop' then 'cancelled' when 'time_up' then 'timeout' else data ->> 'cause' end
        from _mark where _mark.id = s.id and kind in ('stop', 'time_up', 'give_way')
            and case when kind = 'time_up' then (data #>> '{}')::timestamptz <= (select _now()) else true end
        order by kind = 'stop' desc, kind desc limit 1) as stop_reason,
    (select stopped_for from _running where (id, resource_id) = (s.id, s.resource_id)) as stopped_for
from _lease s
join _resource r on r.id = s.resource_id;
comment on column leases.labels is 'What a runner must have to claim it. Null: not a runner job.';

create or replace view history as
select h.id, r.name as resource, h.task, h.options ->> 'tenant' as tenant, h.state, h.attempt, h.token,
    h.enqueued_at, h.admitted_at, h.finished_at,
    case when (table _payloads_shown) then h.error else _error_type(h.error) end as error,
    h.cause, h.retry_at is null as final, h.slots,
    h.weight, h.owner, h.host, h.ready_at, h.retry_at,
    greatest(coalesce(h.admitted_at, h.finished_at) - h.ready_at, '0') as waited,
    h.finished_at - h.admitted_at as ran,
    _usage(h.usage, 'input_tokens')::bigint as input_tokens,
    _usage(h.usage, 'output_tokens')::bigint as output_tokens, h.usage,
    h.options ->> 'agent' as agent, h.options ->> 'mission' as mission,
    h.options ->> 'assignment' as assignment, h.options ->> 'execution' as execution,
    coalesce((h.options -> 'priority')::integer, 0) as priority,
    case when (table _payloads_shown) then h.options ->> 'idempotency_key' end as idempotency_key,
    h.also_slots as also,
    h.options -> 'metadata' as metadata, case when (table _payloads_shown) then _payload(h.args) end as args,
    case when (table _payloads_shown) then _payload(h.result) end as result,
    (h.options -> 'parent')::bigint as parent, coalesce((h.options -> 'root')::bigint, h.id) as root,
    h.options ->> 'release' as release, h.options -> 'labels' as labels,
    case when (table _payloads_shown) then h.options ->> 'serial_key' end as serial_key,
    case when (table _payloads_shown) then h.options ->> 'unique_key' end as unique_key,
    coalesce((h.options -> 'merged')::bigint, 0) as merged, (h.options -> 'follows')::bigint as follows,
    (h.options -> 'failure_of')::bigint as failure_of, h.options ->> 'submitted_by' as submitted_by,
    _command(h.task, case when (table _payloads_shown) then h.args end, h.options) as command, h.options ->> 'model' as model,
    _own_time_limit(h.options) as time_limit, h.options ? 'preemptible' as preemptible,
    h.options -> 'device_indexes' as devices, (h.options -> 'hosts')::integer as hosts,
    h.options -> 'members' as members,
    (h.options #> '{gang,id}')::bigint as gang, (h.options #> '{gang,rank}')::integer as rank,
    _usage(h.usage, h.options #>> '{price,currency}') as cost, h.options #>> '{price,currency}' as currency,
    coalesce(_usage(h.usage, 'estimated') > 0, false) as estimated,
    (h.options ->> 'erased_at')::timestamptz as erased_at, h.options ->> 'erased_by' as erased_by, h.feed_position
from _attempts h
join _resource r on r.id = h.resource_id;
comment on column history.labels is 'What a runner must have to claim it. Null: not a runner job.';

create or replace view agents as
select agent, count(*) filter (where is_running) as running, count(*) filter (where not is_running) as waiting
from (
    select options ->> 'agent' as agent, true as is_running from _lease
    union all
    select options ->> 'agent', false from _waiting) requests
where agent is not null
group by agent;

create or replace view hosts as
select r.name as resource, _host.host, own.capacity, _host.busy,
    greatest(least(own.capacity - _host.busy, _count_slots(_host.usable - _host.held)), 0) as idle,
    _host.declared, _host.tags, _slot_list(_host.disabled) as disabled_slots,
    (select count(*) from _worker k
        where k.host = _host.host and r.id = any(k.resources) and k.expires_at > (select _now())) as workers
from _host
join _resource r on r.id = _host.resource_id
cross join lateral (
    select case when r.declared_hosts_only and not _host.declared then 0
        else coalesce(_host.capacity, r.per_host) end as capacity) own
where r.per_host is not null;

create or replace view promises as
select w.id, r.name as resource, w.task, w.options ->> 'tenant' as tenant, nullif(_promise.host, '') as host,
    _slot_list(_promise.slots) as slots, _promise.weight, _promise.starts_by, _promise.stops as preempts
from _promise
join _waiting w on w.id = _promise.id
join _resource r on r.id = _promise.resource_id;

-- Counted from lanes and leases, so that it also covers resources that set no tenant limit.
create or replace view tenants as
select r.name as resource, counted.tenant, coalesce(max(counted.slot_limit), r.tenant_limit) as slot_limit,
    coalesce(max(counted.share), 1) as share, sum(counted.busy)::bigint as busy, sum(counted.queued)::bigint as queued,
    exists (select from _tenant where (resource_id, tenant) = (r.id, counted.tenant) and declared) as declared
from (
    select resource_id, tenant, slot_limit, share, 0 as busy, 0 as queued from _tenant where declared
    union all
    select resource_id, tenant, null, null, 0, depth from _lane
    union all
    select resource_id, shape ->> 'tenant', null, null, 0, queued from _arrival
    union all
    select resource_id, options ->> 'tenant', null, null, weight, 0 from _lease
    union all
    select _hold.resource_id, s.options ->> 'tenant', null, null, _hold.weight, 0 from _hold join _lease s using (id)
) counted
join _resource r on r.id = counted.resource_id
where counted.tenant <> ''
group by r.id, counted.tenant;

create or replace view workers as
select k.owner, k.host, array(select name from _resource where id = any(k.resources) order by name) as resources,
    k.task_names as tasks,
    (select count(*) from _lease where owner = k.owner and delivery is not null) as running,
    greatest(k.allowance - k.granted, 0) as idle, k.started_at, k.expires_at - k.lease_ttl as seen_at,
    k.expires_at, k.attached, k.options ->> 'release' as release
from _worker k
where k.expires_at > (select _now());
