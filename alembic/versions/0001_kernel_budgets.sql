-- Budgets. The lock on a _budget row guards its accounts.

create table _budget (
    id bigint generated always as identity primary key,
    name text,
    root_id bigint unique,  -- set instead of the name: it belongs to a tree of jobs
    limits jsonb not null,
    per_tenant boolean not null default false,
    period text,
    time_zone text not null default 'UTC',
    retired_at timestamptz  -- dropped, or its tree has ended
);
create unique index _budget_name on _budget (name) where retired_at is null;
create index _budget_retired on _budget (retired_at) where retired_at is not null;

create table _account (
    budget_id bigint not null,
    tenant text not null,  -- '' unless the budget is per tenant
    limits jsonb,          -- this tenant's own, over the budget's
    period_start timestamptz,
    used jsonb not null,
    primary key (budget_id, tenant)
) with (fillfactor = 50);

-- The record of charges: one row for each reservation, and for each attempt that was admitted.
create table _reservation (
    id bigint generated always as identity primary key,
    budget_id bigint not null,
    account text not null,
    reservation text,  -- null: made by admission
    request_id bigint,
    attempt bigint,
    tenant text,
    asked jsonb,
    granted jsonb not null,
    used jsonb,        -- null until it is settled
    period_start timestamptz,
    made_at timestamptz not null,
    settled_at timestamptz,
    of_tree boolean not null  -- kept for as long as its budget
);
create unique index _reservation_key on _reservation (budget_id, account, reservation);
create index _reservation_running on _reservation (request_id)
    where reservation is null and settled_at is null;
create index _reservation_age on _reservation (made_at) where not of_tree;

-- An attempt ends under a ledger lock, and so cannot wait for its budget. It leaves the difference
-- between use and estimate here, for whoever next locks the budget.
create table _correction (
    budget_id bigint not null,
    account text not null,
    reserved_in timestamptz,  -- the period of the estimate
    made_at timestamptz not null,
    amounts jsonb not null
);
create index _correction_account on _correction (budget_id, account);

-- Resources on which a budget has held a request back, and that need a turn when it has room.
create table _budget_waiter (
    budget_id bigint not null,
    resource_id bigint not null,
    primary key (budget_id, resource_id)
);
