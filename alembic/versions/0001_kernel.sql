-- The kernel's tables. sql/00_tour.sql explains how they work together.
-- No hot table has a foreign key: checking one would lock a shared row inside users' transactions.

create sequence _request_id as bigint;
create sequence _resource_id as bigint;

-- Settings. Written rarely, and only under the resource's ledger lock.
create table _resource (
    id bigint primary key,
    name text not null unique,
    state text not null,
    dropped boolean not null,  -- the row stays, because history refers to it
    capacity integer,          -- null: unlimited
    per_host integer,
    tenant_limit integer,
    fair_share boolean not null,
    gates text[] not null,     -- empty: requests can be admitted in batches
    lease_ttl interval,
    aging interval,            -- null: strict priority
    interactive_bonus integer not null,
    verification_bonus integer not null,
    unblock_bonus integer not null,
    unblock_cap integer not null,
    max_depth bigint,
    queue_timeout interval,
    key_ttl interval not null,
    notify boolean not null,
    backend text,
    model text,
    location text,
    metadata jsonb not null
);

-- One hot row per resource; its lock serialises admission. Only the key is indexed, so that
-- every update stays on its page.
create table _ledger (
    resource_id bigint primary key,
    turn_at timestamptz,                           -- the clock, read once after the lock
    busy bigint not null default 0,
    held int4multirange not null default '{}',     -- slot numbers in use
    last_token bigint not null default 0,
    fold_from xid8 not null default '0',           -- no unfolded note has a lower xid
    expiry_from timestamptz,                       -- no lease expires before this
    generation bigint not null default 0,          -- that of all its lanes
    generation_turns integer not null default 0,   -- turns until the next
    depth bigint not null default 0,
    tickets bigint not null default 0,             -- how much of the depth is tickets
    parked bigint not null default 0,
    queued_context bigint not null default 0,
    due_at timestamptz,                            -- no lease, waiter or delay ends before this
    announced_at timestamptz,                      -- the due_at that waiters were last told
    alarm_at timestamptz,                          -- when a gate may open by itself
    alarm_owner text,                              -- who calls in at alarm_at
    was_full boolean default false,                -- null: no longer, but an arrival may think so
    linked boolean not null default false,         -- has claims on it, or made by it
    neighbours bigint[] not null default '{}',     -- resources that are owed a turn
    passed bigint[] not null default '{}',         -- lanes that the last turn passed over
    virtual_time double precision not null default 0,
    history_day date,                              -- a day whose partition is known to exist
    idle_from timestamptz,
    avoidable_idle interval not null default '0',
    max_depth bigint not null default 0,
    completed bigint not null default 0,
    failed bigint not null default 0,
    cancelled bigint not null default 0,
    interrupted bigint not null default 0,
    runs bigint not null default 0,
    total_wait double precision not null default 0,  -- seconds
    total_run double precision not null default 0,
    input_tokens numeric not null default 0,
    output_tokens numeric not null default 0
) with (fillfactor = 20);

create table _waiting (
    id bigint primary key,
    resource_id bigint not null,
    lane bigint not null,
    enqueued_at timestamptz not null,
    queued_at timestamptz not null,  -- its place in the lane, kept through retries
    ready_at timestamptz not null,   -- when this attempt may start
    due_at timestamptz,              -- when it lapses, meets its deadline or is unparked
    deadline timestamptz,
    attempt bigint not null,
    spent bigint not null,           -- earlier attempts that count against max_attempts
    parked text,                     -- what it waits for outside the queue, such as 'time'
    task text,                       -- null: a ticket
    options jsonb not null,
    args jsonb
);
create index _waiting_queue on _waiting (lane, queued_at, id) where parked is null;
create index _waiting_due on _waiting (resource_id, due_at) where due_at is not null;
create index _waiting_parked on _waiting (resource_id, task) where parked is not null;

-- Appended by whoever changes _waiting, and folded into lanes under the ledger lock.
create table _arrival (
    resource_id bigint not null,
    xid xid8 not null default pg_current_xact_id(),
    lane bigint not null,
    first_at timestamptz,
    due_at timestamptz,
    queued bigint not null,  -- negative for departures
    parked bigint not null,
    context bigint not null,
    announce boolean not null,
    shape jsonb not null
);
create index _arrival_unfolded on _arrival (resource_id, xid);

create table _lane (
    id bigint not null,     -- a hash of resource and shape, so enqueue needs no shared row
    resource_id bigint not null,
    generation bigint not null,
    depth bigint not null,
    static bigint not null,
    head_at timestamptz,    -- the first request, which is also the low-water mark
    head_id bigint,
    weight integer not null,
    plain boolean not null,
    fair boolean not null,
    rank numeric,
    task text,
    tenant text not null,
    shape jsonb not null,
    primary key (id, generation)
) with (fillfactor = 50);
create index _lane_order on _lane (resource_id, generation, rank, head_at, head_id);
create index _lane_fair_order on _lane (resource_id, generation, tenant, rank, head_at, head_id) where fair;

create table _lease (
    id bigint primary key,
    resource_id bigint not null,
    token bigint not null,
    delivery bigint,  -- its number among the grants to one worker
    enqueued_at timestamptz not null,
    ready_at timestamptz not null,
    admitted_at timestamptz not null,
    expires_at timestamptz not null,
    ttl interval not null,
    attempt bigint not null,
    spent bigint not null,
    weight integer not null,
    slots integer[],
    owner text,
    host text,
    task text,
    options jsonb not null,
    declared jsonb,  -- the worker's defaults for the task
    also_slots jsonb,
    args jsonb
);
create index _lease_expiry on _lease (resource_id, expires_at);
create index _lease_delivery on _lease (owner, delivery) where delivery is not null;

-- What others want from a request, kept beside it so that they need not lock its row.
create table _mark (
    id bigint not null,
    kind text not null,  -- stop, watch or outcome
    owner text not null default '',
    data jsonb,
    primary key (id, kind, owner)
);

create table _worker (
    owner text primary key,
    granted bigint not null,    -- grants made so far
    delivered bigint not null,  -- of those, how many exchange has returned
    allowance bigint not null,  -- the standing offer: grants may go on up to this number
    expires_at timestamptz not null,
    started_at timestamptz not null,
    lease_ttl interval not null,
    attached boolean not null default false,
    was_idle boolean default false,  -- before its last call; null: an arrival may have missed that
    host text,
    resources bigint[] not null,
    task_names text[] not null,
    tasks jsonb not null,
    options jsonb not null
) with (fillfactor = 20);

create table _host (
    resource_id bigint not null,
    host text not null,
    capacity integer,  -- null: the resource's per_host
    busy bigint not null default 0,
    held int4multirange not null default '{}',
    primary key (resource_id, host)
) with (fillfactor = 50);

create table _tenant (
    resource_id bigint not null,
    tenant text not null,  -- '' stands for requests without one
    slot_limit integer,
    share double precision,
    waiting bigint not null default 0,
    running bigint not null default 0,
    virtual_time double precision not null default 0,  -- slot-seconds per share, at accrued_at
    accrued_at timestamptz not null,
    blocked_until timestamptz,
    primary key (resource_id, tenant)
) with (fillfactor = 50);
create index _tenant_next on _tenant (resource_id, virtual_time, tenant)
    where waiting > 0 and running = 0;
create index _tenant_running on _tenant (resource_id) where running > 0;
create index _tenant_blocked on _tenant (resource_id, blocked_until)
    where blocked_until is not null;

-- Slots that a lease holds on resources other than its own.
create table _hold (
    id bigint not null,
    resource_id bigint not null,
    weight integer not null,
    slots integer[],
    primary key (id, resource_id)
);
create index _hold_resource on _hold (resource_id);

-- Slots held back for a request that needs several resources.
create table _claim (
    resource_id bigint not null,
    id bigint not null,
    claimant_resource_id bigint not null,
    queued_at timestamptz not null,
    weight integer not null,
    host text,
    primary key (resource_id, id)
);
create index _claim_claimant on _claim (claimant_resource_id);

create table _key (
    resource_id bigint not null,
    tenant text not null,
    key text not null,
    id bigint not null,
    check_at timestamptz not null,  -- it cannot have expired before this
    primary key (resource_id, tenant, key)
);
create index _key_check on _key (check_at);

create table _call (
    id uuid primary key,
    made_at timestamptz not null,
    ids bigint[] not null
);
alter table _call alter ids set storage external;  -- compressing them took a tenth of a bulk enqueue
create index _call_age on _call (made_at);

create table _history (
    id bigint not null,
    resource_id bigint not null,
    attempt bigint not null,
    spent bigint not null,
    token bigint,  -- null: it never ran
    enqueued_at timestamptz not null,
    ready_at timestamptz not null,
    admitted_at timestamptz,
    finished_at timestamptz not null,
    retry_at timestamptz,  -- null: the last attempt
    weight integer not null,
    state text not null,
    cause text,
    task text,
    owner text,
    host text,
    slots integer[],
    also_slots jsonb,
    options jsonb not null,
    usage jsonb,
    error text,
    args jsonb,
    result jsonb
) partition by range (finished_at);
create index _history_id on _history (id);
create index _history_time on _history (finished_at);

create table _housekeeping (
    only_row boolean primary key default true check (only_row),
    retention interval not null default '30 days',
    next_at timestamptz not null default '-infinity'
);
insert into _housekeeping default values;

-- Unlogged, so a crash or a failover empties it: that is how recovery learns of one.
create unlogged table _uptime (
    server_started_at timestamptz not null,
    since timestamptz not null
);
insert into _uptime values (pg_postmaster_start_time(), '-infinity');

create type admission as (
    status text,
    id bigint,
    "position" bigint,
    slot integer,
    token bigint,
    expires_at timestamptz,
    details jsonb
);

-- How an attempt ended, on its way to history.
create type _ending as (
    id bigint,
    token bigint,
    state text,
    cause text,
    error text,
    result jsonb,
    usage jsonb,
    retry boolean,
    spend boolean,
    delay double precision,
    resource_id bigint,  -- the rest is filled in once the lease row is locked
    lease_row tid,
    also_slots jsonb
);

create type _offer as (
    owner text,
    host text,
    room bigint,
    attached boolean,
    task_names text[],
    options jsonb
);

-- Who is calling, and so needs no notification and is known to be alive.
create type _caller as (
    worker text,
    tickets bigint[],
    owners text[]
);

-- A gate's no. The scope says who else must wait: lane, tenant, host or resource.
create type _refusal as (
    gate text,
    scope text,
    reason text,
    retry_at timestamptz
);
