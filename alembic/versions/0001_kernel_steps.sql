-- Steps, shared receipts and progress reports. Results are json and not jsonb, so that a replay
-- sees the keys in the order, and the numbers in the form, that the first run saw.

create table _step (
    id bigint not null,
    attempt bigint not null,
    token bigint not null,
    recorded_at timestamptz not null,
    checked_at timestamptz not null,  -- pruning looks at it one retention time after this
    name text not null,
    receipt text not null,            -- '': the job's own step
    result json,
    primary key (id, receipt, name)
);
create index _step_age on _step (checked_at);

create sequence _receipt_lease as bigint;

create table _receipt (
    receipt text primary key,  -- a hash of tenant, scope, operation and key
    tenant text,
    operation text not null,
    key text not null,         -- its beginning, for people
    state text not null,
    id bigint not null,        -- this and the next five describe the last claim
    attempt bigint not null,
    token bigint not null,
    lease bigint not null,
    call_id uuid,
    remember boolean not null,
    ttl interval not null,
    claimed_at timestamptz not null,
    expires_at timestamptz not null,
    finished_at timestamptz,
    waiters text[] not null,
    output json,
    error text,
    kind text,
    retryable boolean
) with (fillfactor = 70);
create index _receipt_age on _receipt (claimed_at);

create table _progress (
    id bigint primary key,
    attempt bigint not null,
    done double precision,
    total double precision,
    message text,
    reported_at timestamptz not null
) with (fillfactor = 50);
