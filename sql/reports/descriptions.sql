-- What \d+ and \df+ say of the kernel. The SQL reference is made from these comments.

select _describe_columns(relation, '{
    "id": "The ticket or job.",
    "resource": "The resource in whose queue it came.",
    "task": "The job''s task. Null for a ticket.",
    "tenant": "Whose limits and share it counts against.",
    "attempt": "The attempt''s number, from 1.",
    "token": "The lease''s fencing token.",
    "weight": "How many slots it takes.",
    "slot": "The lowest of its slots.",
    "slots": "The numbers of its slots. Null on an unlimited resource.",
    "owner": "The process that asked for the ticket, or took the job.",
    "host": "The owner''s host.",
    "enqueued_at": "When the request was made.",
    "ready_at": "When this attempt could first start.",
    "admitted_at": "When it got its lease.",
    "priority": "The priority that was asked for.",
    "agent": "A label of the caller''s.",
    "mission": "A label of the caller''s.",
    "assignment": "A label of the caller''s.",
    "execution": "A label of the caller''s.",
    "idempotency_key": "The key under which a repeat finds this request. Null without the right to read payloads.",
    "also": "Further resources: the weight asked of each while it waits, and afterwards the slots.",
    "metadata": "The caller''s own JSON object.",
    "args": "The job''s arguments. Null without the right to read payloads.",
    "result": "What the attempt returned. Null without the right to read payloads.",
    "parent": "The job that spawned it.",
    "root": "The job at the top of its tree, which may be itself.",
    "release": "The release that it is pinned to."
}') from unnest(array['queue', 'leases', 'history', 'payloads']) relation;

create or replace function _describe_keys(p_view text) returns void
language sql as $$ select _describe_columns(p_view, '{
    "serial_key": "The key under which it takes turns, or a lock''s name. Null without the right to read payloads.",
    "unique_key": "The key under which enqueues are merged into it. Null without the right to read payloads.",
    "merged": "How many later enqueues were merged into it.",
    "follows": "The job that its enqueue was merged into, if that started before the enqueue committed.",
    "submitted_by": "Who submitted it, as the submitter said: user@host, or else the role or token.",
    "failure_of": "The job whose on_failure enqueued it."
}') $$;
select _describe_keys(relation) from unnest(array['queue', 'leases', 'history']) relation;

create or replace function _describe_work(p_view text) returns void
language sql as $$ select _describe_columns(p_view, '{
    "command": "A command''s name and, with the right to read payloads, its first 4,096 characters. For a ticket of `run`, the program.",
    "model": "The model that it asked for."
}') $$;
select _describe_work(relation) from unnest(array['leases', 'history']) relation;

create or replace function _describe_placement(p_view text) returns void
language sql as $$ select _describe_columns(p_view, '{
    "time_limit": "How long an attempt may run. A waiting job may yet get its task''s or its resource''s.",
    "preemptible": "Whether more urgent work may stop it.",
    "requires": "The tags that its host must have.",
    "hosts": "For a gang''s job: on how many hosts it runs. Its members hold the slots, and have rows of their own.",
    "promised_start": "When the slots that are held back for it will be free at the latest, if that is known.",
    "devices": "The devices that its slots lie on, under slots_per_device.",
    "members": "For a gang''s job: the ids of its members, by rank.",
    "gang": "For a member of a gang: the job''s id.",
    "rank": "For a member of a gang: its number, from 0."
}') $$;
select _describe_placement(relation) from unnest(array['queue', 'leases', 'history']) relation;

comment on view promises is 'The slots that are held back for a waiting request, with a row for each host.';
select _describe_columns('promises', '{
    "id": "The request that they are for.", "resource": "The resource.", "task": "Its task. Null for a ticket.",
    "tenant": "Its tenant.", "host": "Null without slots per host, or if only its tenant''s slots are held back.",
    "slots": "Their numbers.", "weight": "How many it needs there.",
    "starts_by": "When they will be free at the latest. Null if work without a time limit holds some.",
    "preempts": "Whether work was preempted for it."}');

comment on view queue is 'Each waiting request. Positions are computed over the whole of its resource''s queue.';
select _describe_columns('queue', '{
    "position": "Its place in the order of admission; under fair share, within its tenant. Null while waits_for is set.",
    "effective_priority": "The static priority plus the points earned by waiting.",
    "static_priority": "The priority plus its bonuses.",
    "interactive": "Whether somebody is waiting for it.",
    "verification": "Whether it checks other work.",
    "unblocks": "How many requests wait for it.",
    "deadline": "When it ends unless it has been admitted.",
    "waits_for": "What keeps it outside the order: time, serial_key, signal, children, dependencies or tree_budget.",
    "depends_on": "The ids of the requests that must end before it runs."
}');

comment on view leases is 'Each request that holds slots now.';
select _describe_columns('leases', '{
    "expires_at": "When the lease can be recovered, unless it is renewed.",
    "cancel_requested": "Whether somebody has cancelled it.",
    "stop_reason": "Why it must stop, if it must: cancelled, preempted, gang or timeout.",
    "stopped_for": "The request that has preempted it.",
    "lease_ttl": "How far each renewal moves the expiry."
}');

comment on view history is
    'Each ended attempt, and each request that left the queue without running. Filter on id or finished_at.';
select _describe_columns('history', '{
    "state": "completed, failed, cancelled, interrupted, or suspended while a job waits for children or a signal, or sleeps.",
    "token": "The lease''s fencing token. Null if it never ran.",
    "admitted_at": "When it got its lease. Null if it never ran.",
    "finished_at": "When it ended.",
    "error": "What went wrong, in at most 16,384 characters. Only its type without the right to read payloads.",
    "cause": "Why it ended so, such as error, timeout, cancelled, deadline, lease_expired, shutdown, preempted, gang or backpressure.",
    "final": "Whether no further attempt followed by itself.",
    "retry_at": "When the next attempt could start.",
    "waited": "From ready_at to its admission, or to its end if it never ran.",
    "ran": "From its admission to its end.",
    "input_tokens": "From usage.",
    "output_tokens": "From usage.",
    "usage": "What it reported having used, by unit.",
    "cost": "Its tokens at its model''s price. Null: no price, or no counts.",
    "currency": "The unit of the cost.",
    "estimated": "The runtime did not give all the counts, so the gateway estimated them.",
    "erased_at": "When its payloads were removed, if they were.",
    "erased_by": "What removed them: retention, or erasure, which also takes metadata."
}');

comment on view payloads is
    'The arguments and result of each attempt. Whoever may read this view also sees payloads in the others.';

select _describe_columns(relation, '{
    "capacity": "Slots in all. Null: unlimited.",
    "busy": "Slots in use.",
    "idle": "Free slots, where there is a capacity.",
    "queued": "Requests in the queue.",
    "delayed": "Requests that wait outside the queue: for a time, their serial key, a signal, children or dependencies.",
    "completed": "Attempts that ever completed.",
    "failed": "Attempts that ever failed.",
    "cancelled": "Requests that were ever cancelled.",
    "interrupted": "Attempts that were ever interrupted.",
    "total_wait": "The sum of all waits for admission.",
    "total_run": "The sum of all run times.",
    "avoidable_idle": "Time for which a slot was free while a request that no gate held back waited.",
    "input_tokens": "Input tokens ever reported.",
    "output_tokens": "Output tokens ever reported.",
    "active_context": "The estimated input tokens of running requests.",
    "queued_context": "The estimated input tokens of waiting requests.",
    "resources": "How many resources there are."
}') from unnest(array['resources', 'totals']) relation;
comment on view totals is 'The counts of all resources, summed. It has one row.';
comment on view resources is 'Each resource, with its settings and counts.';
select _describe_columns('resources', '{
    "name": "Its name.",
    "state": "available, paused or draining.",
    "per_host": "Slots on each host.",
    "max_queued": "The longest that its queue has been.",
    "backend": "Describes it, for resource_for.",
    "model": "Describes it, for resource_for.",
    "location": "Describes it.",
    "metadata": "The operator''s own JSON object.",
    "unlimited": "Whether it has no capacity.",
    "tenant_limit": "The slots that each tenant may hold.",
    "fair_share": "Whether slot time is divided between tenants by their shares.",
    "lease_ttl": "The lease time of requests that give none.",
    "aging": "The wait that earns a point of priority.",
    "strict_priority": "Whether aging is off.",
    "interactive_bonus": "Points for an interactive request.",
    "verification_bonus": "Points for a verification.",
    "unblock_bonus": "Points for each request that one unblocks.",
    "unblock_cap": "The most points that unblocking earns.",
    "max_depth": "The longest queue that it accepts.",
    "queue_timeout": "The queue deadline of requests that give none.",
    "key_ttl": "How long an idempotency key outlasts its request.",
    "notify": "Whether waiters are woken by NOTIFY.",
    "backfill": "Whether held-back slots go meanwhile to work that ends in time.",
    "slots_per_device": "How many slots make one device.",
    "default_time_limit": "The time limit of requests that give none.",
    "max_time_limit": "The longest time limit that it accepts.",
    "declared_hosts_only": "Whether only declared hosts have slots.",
    "declared_tenants_only": "Whether only declared tenants may ask."
}');

comment on view agents is 'Live requests, by their label `agent`.';
select _describe_columns('agents', '{
    "agent": "The label.", "running": "Requests that hold slots.", "waiting": "Requests that wait."}');

comment on view hosts is 'Each host of a resource with slots per host that is declared, holds slots or has a worker.';
select _describe_columns('hosts', '{
    "resource": "The resource.", "host": "The host.", "capacity": "Its slots.", "busy": "Slots in use.",
    "idle": "Free slots, without the disabled ones.", "declared": "Whether set_host has named it.",
    "tags": "What requests can require.", "disabled_slots": "The slots that nobody gets.",
    "workers": "Its live workers that serve the resource."}');

comment on view tenants is 'Each tenant that has requests or is declared on a resource.';
select _describe_columns('tenants', '{
    "declared": "Whether set_tenant has named it.",
    "resource": "The resource.", "tenant": "The tenant.", "slot_limit": "The slots that it may hold.",
    "share": "Its fair share.", "busy": "Slots that it holds.", "queued": "Its requests in the queue."}');

comment on view workers is 'Each live worker.';
select _describe_columns('workers', '{
    "owner": "Its name.", "host": "Its host.", "resources": "The resources that it serves.",
    "tasks": "The tasks that it runs.", "running": "Jobs that it holds.", "idle": "Jobs that it has offered to take.",
    "started_at": "When it registered.", "seen_at": "When it last called.",
    "expires_at": "When its offer lapses unless it calls.", "attached": "Whether its death would be seen at once.",
    "release": "The release that it declares."}');

comment on function acquire is
    'Asks for slots, without waiting for them. The status is admitted or queued; terminal for a key whose request has ended.';
comment on function admission_status is 'Where a request stands. It keeps a waiting ticket alive, and admits what can run.';
comment on function inspect is 'Where a request stands. It only reads.';
comment on function poll_tickets is 'admission_status for many tickets, without their positions.';
comment on function why is 'The gate that holds a request back, its position, its priority terms and an estimated start.';
comment on function watch is 'Has the owner notified when requests end for good, and returns those that already have.';
comment on function renew is 'Extends a lease. The status is renewed or lease_lost.';
comment on function renew_many is 'Extends many leases without waiting. The status of one that is locked is busy.';
comment on function release is
    'Ends a lease and frees its slots. The status is released, lease_lost, or busy while a fenced transaction is open.';
comment on function assert_fence is
    'Raises CO002 unless the token holds the lease, and keeps it held until this transaction ends.';
comment on function cancel is
    'Ends a waiting request or tells a running one to stop, with its descendants. The status is cancelled, running or not_found.';
comment on function retry is
    'Runs an ended job again under its id. The status is queued, not_ended, not_retryable or not_found.';
comment on function enqueue is 'Adds a job and returns its id. It commits or rolls back with the caller''s transaction.';
comment on function enqueue_many is 'Adds a job for each object of a JSON array, and returns their ids in order.';
comment on function register_worker is 'Declares a worker''s resources, and its tasks with their default options.';
comment on function exchange is
    'Stores a worker''s finished jobs, frees their slots, admits, and returns its next jobs, in one transaction.';
comment on function unregister_worker is 'Withdraws a worker''s offer, and puts back the jobs that it had not fetched.';
comment on function unfinished is 'Whether any job that the worker could run is waiting or running.';
comment on function listen is 'Subscribes this connection to an owner''s notifications.';
comment on function channel is 'The name of an owner''s notification channel.';
comment on function ping is 'Sends an owner a notification, to test that they arrive.';
comment on function attach is 'Ties an owner to this connection, so that it is passed over as soon as the connection goes.';
comment on function register_resource is
    'Creates a resource, or changes the settings given. `reset` names settings to put back to their defaults.';
comment on function pause is 'Stops admission. Requests still queue, and running ones go on.';
comment on function resume is 'Makes a paused or draining resource available.';
comment on function drain is 'Refuses new requests, and goes on serving those that wait.';
comment on function drop_resource is 'Removes a resource on which nothing waits or runs. Its history stays.';
comment on function resource_for is 'The name of the resource with this backend and model.';
comment on function set_tenant is
    'Declares a tenant, and gives it its own slot limit or fair share. declared => false forgets all three.';
comment on function recover is 'Ends expired leases, mends each ledger from its leases, admits, and reports what it did.';
comment on function maintain is 'Does the housekeeping that is due and fires schedules. Call it again after wake_in seconds.';
comment on function prune_history is
    'Drops the days of history that are past the retention, and returns how many. Call it in a transaction of its own.';
