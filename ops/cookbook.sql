-- Questions that a DBA is asked, and the queries that answer them. Each runs as coordinator_reader,
-- on a standby too. Replace 'gpu' with your resource.

-- Who used the GPUs last week?
select coalesce(tenant, '(none)') as tenant, attempts, mean_wait,
    round(extract(epoch from coalesce(device_time, slot_time)) / 3600, 1) as gpu_hours
from coordinator.usage(now() - interval '7 days', resources => '{gpu}') order by gpu_hours desc;

-- How full was each resource, day by day? (Against its present capacity.)
select day, resource, round(100 * extract(epoch from sum(slot_time)) / 86400 / r.capacity, 1) as percent_used
from coordinator.daily_use join coordinator.resources r on r.name = resource
where day >= current_date - 30 and r.capacity is not null
group by day, resource, r.capacity order by day, resource;

-- Who holds each slot now, and for how long?
select resource, host, slots, id, coalesce(task, 'ticket') as work, tenant, owner, now() - admitted_at as held_for
from coordinator.leases order by resource, host, slot;

-- Who held slot 0 at a given moment? (If they have finished, and ran for under a day.)
select id, task, tenant, owner, admitted_at, finished_at
from coordinator.history, (select now() - interval '30 minutes') at (moment)
where resource = 'gpu' and 0 = any(slots) and admitted_at <= moment
    and finished_at between moment and moment + interval '1 day';

-- Why are the first in line waiting?
select q.id, q.task, q.tenant, now() - q.enqueued_at as waiting_for, w.gate, w.reason, w.estimated_start
from (select * from coordinator.queue where resource = 'gpu' order by position limit 10) q, coordinator.why(q.id) w;

-- Which tenants are at their limit, with work waiting?
select resource, tenant, busy, slot_limit, queued from coordinator.tenants
where busy >= slot_limit and queued > 0 order by queued desc;

-- Are waits growing?
select hour, task, attempts, wait_p50, wait_p95, run_p50, run_p95 from coordinator.hourly_percentiles
where resource = 'gpu' and hour >= now() - interval '1 day' order by hour, task;

-- What fails, and why?
select resource, task, state, cause, sum(attempts) as attempts, sum(final) as for_good, max(example_id) as example
from coordinator.hourly_failures where hour >= now() - interval '1 day'
group by resource, task, state, cause order by attempts desc;

-- What happened to one job?
select attempt, state, cause, owner, waited, ran, left(error, 200) as error
from coordinator.history where id = 1 order by attempt;

-- Which hosts lose their leases?
select host, count(*) as lost, max(finished_at) as latest from coordinator.history
where cause = 'lease_expired' and finished_at >= now() - interval '7 days' group by host order by lost desc;

-- Did slots stand idle while work waited? Then there were too few workers.
select resource, sum(avoidable_idle) as idle from coordinator.hourly_idle
where hour >= now() - interval '1 day' group by resource order by idle desc;

-- What did each tenant spend this month?
select budget, tenant, kind, sum(used) as used from coordinator.charges
where budget is not null and reserved_at >= date_trunc('month', now())
group by budget, tenant, kind order by budget, kind, used desc;

-- Which rates is a provider pushing back on?
select resource, tenant, rule, amount, backpressures, retry_at from coordinator.rates where backpressures > 0;

-- Who changed what?
select at, coalesce(actor, role) as who, kind, name, part, setting, old, new from coordinator.changes
where at >= now() - interval '30 days' order by id desc limit 100;

-- How many runners does each label set need?
select workspace, labels, queued, admissible, reserved, running from coordinator.demand order by queued desc;

-- How long do runners take to start, and how long do they live?
select template_key, count(*) as runners, avg(enrolled_at - created_at) as to_enrol, avg(closed_at - created_at) as life
from coordinator.runners where created_at >= now() - interval '7 days' and provisioner_id is not null group by template_key;

-- Which models are swapped in and out most?
select host, model, event, count(*) from coordinator.model_events
where at >= now() - interval '1 day' group by host, model, event order by count(*) desc;

-- Is it healthy?
select severity, problem, cure from coordinator.diagnoses order by severity;
