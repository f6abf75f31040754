-- Rates. Every row here is written only under its resource's ledger lock.

create type _rule as (
    key text,    -- names its level in a bucket: the same unit and period keep their level
    label text,
    unit text,
    amount double precision,
    seconds double precision,
    burst double precision
);

-- What was declared: for the resource, for each of its tenants, or for one tenant.
create table _rate (
    resource_id bigint not null,
    per_tenant boolean not null,
    tenant text not null,  -- '' unless it is one tenant's own
    given jsonb not null,  -- the settings as they were passed
    rules _rule[] not null,
    adaptive boolean not null,
    initial_rate double precision,  -- these four in requests a second
    min_rate double precision,
    max_rate double precision,
    step double precision,
    primary key (resource_id, per_tenant, tenant)
);

-- The state of all the rules of one resource or one tenant. No row means full and untaught.
create table _bucket (
    resource_id bigint not null,
    tenant text not null,  -- '': the whole resource
    levels jsonb not null,
    filled_at timestamptz not null,
    blocked_until timestamptz,  -- Retry-After
    awaited_until timestamptz,  -- no _permit_wait row for it is live after this
    learned double precision,
    latency double precision,
    successes bigint not null,
    backpressures bigint not null,
    successes_at_change bigint not null,
    changed_at timestamptz not null,
    decreased_at timestamptz,
    check_at timestamptz not null,  -- when maintenance next asks whether it can go
    primary key (resource_id, tenant)
) with (fillfactor = 50);
create index _bucket_check on _bucket (check_at) where tenant <> '';

-- What a lease has been charged in cost units, and the state of its latest call.
create table _permit (
    id bigint not null,
    resource_id bigint not null,
    charged jsonb not null,
    permitted_at timestamptz not null,
    reported boolean not null,
    primary key (id, resource_id)
) with (fillfactor = 50);

-- Holders that were refused a further permit, in the order in which they first asked.
create table _permit_wait (
    resource_id bigint not null,
    tenant text not null,  -- the bucket that refused
    place bigint not null,
    id bigint not null,
    call_id uuid,
    options jsonb not null,
    lapses_at timestamptz not null,
    primary key (resource_id, tenant, place)
);
create index _permit_wait_lease on _permit_wait (id);
create sequence _permit_place as bigint;
