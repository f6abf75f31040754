-- What outlives history, who changed which setting, and who may do what.

create table _hourly (
    hour timestamptz not null,
    resource_id bigint not null,
    tenant text not null,  -- '' stands for none, as does a ticket's task
    task text not null,
    attempts bigint not null,
    completed bigint not null,
    failed bigint not null,
    cancelled bigint not null,
    interrupted bigint not null,
    slot_time interval not null,
    wait_time interval not null,
    input_tokens numeric not null,
    output_tokens numeric not null,
    primary key (hour, resource_id, tenant, task)
) with (fillfactor = 80);

create table _hourly_idle (
    resource_id bigint not null,
    hour timestamptz not null,
    idle interval not null,
    counted interval not null,  -- the ledger's total at this hour's last reading
    primary key (resource_id, hour)
);
create index _hourly_idle_hour on _hourly_idle (hour);

alter table _housekeeping
    add totals_retention interval not null default '5 years',
    add totalled_to timestamptz not null default '-infinity',  -- earlier history is in _hourly
    -- History before sealed_at is whole once no transaction below sealed_xid is open.
    add sealed_at timestamptz not null default '-infinity',
    add sealed_xid xid8 not null default '0';

create table _change (
    id bigint generated always as identity primary key,
    at timestamptz not null,
    xid xid8 not null default pg_current_xact_id(),
    role text not null,
    actor text,
    application text,
    kind text not null,
    name text,
    part text,
    setting text not null,
    old jsonb,
    new jsonb
);
create index _change_time on _change (at);

create table _access (
    role name not null,
    level text not null,
    primary key (role, level)
);
