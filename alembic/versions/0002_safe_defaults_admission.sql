-- Admission by counts, and lanes that sleep. sql/README.md explains how these work together.
-- Defaults are set apart: PostgreSQL refuses to add one to a row type that a RETURN function takes.

-- `version` rises every 64 writes. While an old snapshot keeps every earlier state of a hot row, a
-- reader that asks for the highest version meets few of them.
alter table _ledger
    add turns bigint,
    add version bigint,
    add fold_open xid8[],     -- transactions below fold_from that may still add notes
    add awake text,           -- what lanes that wait for no condition are filed under
    add sleeping bigint,      -- rows of _wait
    add unserved bigint,      -- those of them that wait for a worker
    add wake_at timestamptz,  -- none of them ends by time before this
    add opened text[],        -- conditions that are no longer waited for, and may still have lanes
    add closed text[],        -- those of them that the last turn held back for a request
    add holding boolean,      -- the last turn held something back
    add claiming bigint[],    -- requests whose claims this turn has renewed
    add resting text[],       -- tenants that have ceased to hold slots, and have yet to get their place in line
    add last_grants integer,  -- about how many a turn grants, and from how many lanes
    add last_lanes integer,
    add newcomers_start double precision,  -- under fair share, if it is past virtual_time
    add missed_wakeups bigint;
update _ledger set
    turns = 0, version = 0, fold_open = '{}', awake = '', sleeping = 0, unserved = 0, opened = '{}', closed = '{}',
    holding = true, claiming = '{}', resting = '{}', last_grants = 0, last_lanes = 0, missed_wakeups = 0;
alter table _ledger
    alter turns set default 0, alter version set default 0, alter fold_open set default '{}',
    alter awake set default '', alter sleeping set default 0, alter unserved set default 0,
    alter opened set default '{}', alter closed set default '{}', alter holding set default false,
    alter claiming set default '{}', alter resting set default '{}', alter last_grants set default 0,
    alter last_lanes set default 0, alter missed_wakeups set default 0, drop constraint _ledger_pkey,
    add primary key (resource_id, version);

update _resource set gates = array_append(gates, 'rates') where gates && '{rate,tenant_rate}';

alter table _lane
    add awaits text,      -- the condition under which it is filed, or the ledger's `awake`
    add met text[],       -- the kinds of condition that have refused its head, in order
    add starved boolean;  -- one of them has done so again
update _lane set awaits = '', met = '{}', starved = false;
alter table _lane alter met set default '{}', alter starved set default false;
drop index _lane_order, _lane_fair_order;
create index _lane_order on _lane (resource_id, generation, awaits, rank, head_at, head_id);
create index _lane_fair_order on _lane (resource_id, generation, tenant, awaits, rank, head_at, head_id) where fair;
create index _lane_tickets on _lane (resource_id, generation, rank, head_at, head_id)
    where task is null and awaits not like 'owner/%';

-- A condition that does not hold. The lanes that are filed under it sleep.
create table _wait (
    resource_id bigint not null,
    condition text collate "C" not null,
    wake_at timestamptz,
    terms jsonb,                      -- what a worker must serve, if it waits for one
    checked_at timestamptz not null,  -- when it was last seen not to hold
    primary key (condition, resource_id)
);
create index _wait_resource on _wait (resource_id, condition);
create index _wait_time on _wait (resource_id, wake_at) where wake_at is not null;
create index _wait_check on _wait (checked_at);

-- The job that was last passed over, of those that need the same kind of worker.
create table _passed_over (
    resource_id bigint not null,
    condition text collate "C" not null,
    id bigint not null,
    passed_at timestamptz not null,
    primary key (resource_id, condition)
);
create index _passed_over_job on _passed_over (id);

-- Workers that declare the same are one crew, so that a turn asks each crew for a few idle ones.
create table _crew (
    resource_id bigint not null,
    crew bigint not null,
    primary key (resource_id, crew)
);
alter table _worker
    add calls bigint,
    add version bigint,
    add crew bigint,
    add idle boolean,     -- its offer is not used up
    add kept_for bigint,  -- the job for which it keeps one place, and that job's resource
    add kept_on bigint,
    add surveyed_at timestamptz;
update _worker set calls = 0, version = 0, idle = granted < allowance,
    crew = hashtextextended(row(resources, task_names, options)::text, 0);
insert into _crew select distinct unnest(resources), crew from _worker;
alter table _worker
    alter calls set default 0, alter version set default 0, alter idle set default false,
    drop constraint _worker_pkey, add primary key (owner, version);
create index _worker_idle on _worker (crew) where idle;
create index _worker_keeping on _worker (kept_for) where kept_for is not null;

-- Under fair share: a tenant has lanes that are filed under a condition.
create table _tenant_queue (
    resource_id bigint not null,
    tenant text not null,
    awaits text not null,
    virtual_time double precision not null,  -- -infinity while the tenant holds slots, since it then changes
    head_at timestamptz not null,
    head_id bigint not null,
    primary key (resource_id, tenant, awaits)
);
-- Partial only so that a plan made for an empty table cannot use it to find one tenant.
create index _tenant_queue_order on _tenant_queue (resource_id, awaits, virtual_time, head_at, head_id)
    where virtual_time is not null;
insert into _tenant_queue
select distinct on (n.resource_id, n.tenant) n.resource_id, n.tenant, '',
    case when t.running > 0 then '-infinity' else coalesce(t.virtual_time, 0) end, n.head_at, n.head_id
from _lane n left join _tenant t on (t.resource_id, t.tenant) = (n.resource_id, n.tenant)
where n.fair and n.rank is not null order by n.resource_id, n.tenant, n.rank, n.head_at, n.head_id;
alter table _tenant drop waiting, drop blocked_until;

drop table _budget_waiter;
alter table _budget add resources bigint[];  -- those whose turns have asked it

-- What admission has charged an attempt that is running. It moves to _reservation once it is settled,
-- which costs less than changing it there.
create table _running_charge (
    request_id bigint not null,
    budget_id bigint not null,
    id bigint not null,
    account text not null,
    attempt bigint not null,
    tenant text,
    granted jsonb not null,
    period_start timestamptz,
    made_at timestamptz not null,
    primary key (request_id, budget_id)
);
with running as (delete from _reservation where reservation is null and settled_at is null returning *)
insert into _running_charge
select request_id, budget_id, id, account, attempt, tenant, granted, period_start, made_at from running;
drop index _reservation_running, _reservation_key;
create unique index _reservation_key on _reservation (budget_id, account, reservation) where reservation is not null;

-- As for the other hot tables.
do $$
declare
    v_table text;
begin
    foreach v_table in array array['_wait', '_passed_over', '_tenant_queue', '_running_charge'] loop
        execute format(
            'alter table %I set (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 0, '
            'autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false)', v_table);
    end loop;
end $$;

-- The last three are filled in once its worker is locked.
alter type _offer add attribute version bigint, add attribute crew bigint,
    add attribute granted bigint, add attribute tasks jsonb, add attribute lease_ttl interval;

-- A lane as a round of promotion sees it.
create type _front as (
    id bigint,
    awaits text,
    depth bigint,
    static bigint,
    head_at timestamptz,
    head_id bigint,
    weight integer,
    plain boolean,
    task text,
    tenant text,
    shape jsonb,
    met text[],
    starved boolean,
    is_last boolean,         -- lanes that were not read may go right after its head
    party integer,           -- for an order other than by rank:
    base double precision,   -- the party with the lowest base + slots * step goes first
    slots bigint,
    step double precision,
    quota integer,           -- the round fills in the rest. How many of its requests are read
    limits integer[],        -- the places of its own limits
    offer integer,           -- the place of the offer that takes its next job; 0 for a ticket
    host text,
    host_limit integer,
    drawn integer[],         -- all the limits that its next request meets, in order
    declared jsonb
);

-- A gate's answer to "how many".
create type _limit as (
    gate text,
    scope text,       -- who waits with a request that it refuses: lane, group, host or resource
    lanes integer[],  -- places in the round's list. Null for the scopes host and resource
    host text,
    unit text,        -- null: slots
    room numeric,     -- null: the gate cannot count, and is asked about each request
    size numeric,     -- the most that room can be
    condition text    -- what refused lanes sleep on. Null: they stay awake
);

-- A request that is about to be granted.
create type _choice as (
    waiting_row tid,
    id bigint,
    attempt bigint,
    options jsonb,
    weight integer,
    slots_before integer,  -- the weight of the choices before it
    host text,
    worker text,           -- null for a ticket, as are the next three
    delivery bigint,
    declared jsonb,
    worker_ttl interval,
    slots integer[],       -- gates may fill these in
    also_slots jsonb
);

-- A lane that a round has refused.
create type _stop as (
    lane bigint,
    tenant text,
    id bigint,         -- its first request
    host text,
    refused_by _limit,
    condition text,    -- where it is filed now
    sleeps boolean,    -- whether all that are filed there must wait for a change
    starved boolean,
    kind text,         -- of condition, if it counts as another than its own
    retry_at timestamptz,
    terms jsonb
);

-- What the rounds of one turn pass on.
create type _promotion as (
    size integer,         -- how many lanes, offers of a crew and requests to read
    skipped bigint[],     -- lanes that stay awake, and are done with
    closed text[],        -- conditions under which everybody waits behind a request
    held jsonb,           -- what is held back of each limit and each offer
    held_slots bigint,
    more_offers boolean,  -- there may be idle workers that were not read
    more boolean          -- another round may find more
);

-- An attempt, or a request that never ran, as the gates settle it.
create type _ended as (
    id bigint,
    attempt bigint,
    token bigint,  -- null: it never ran
    state text,
    cause text,
    admitted_at timestamptz,
    options jsonb,
    weight integer,
    host text,
    slots integer[],
    usage jsonb,
    result jsonb,  -- null if it completed
    is_final boolean  -- no further attempt follows by itself
);
