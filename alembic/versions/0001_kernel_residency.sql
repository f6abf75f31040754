-- Model residency. sql/92_residency_plans.sql explains how these work together.

-- A machine's memory. Its row lock guards its models, uses and claims.
create table _model_host (
    host text primary key,
    budget bigint not null,
    max_loaded integer,
    min_dwell interval,
    anti_thrash interval,
    max_wait interval not null,
    owner text,                             -- the agent; null once it has left
    token bigint not null,
    ttl interval not null,
    expires_at timestamptz not null,
    closing boolean not null default false,
    waiting bigint[] not null default '{}'  -- resources that are owed a turn when memory changes
) with (fillfactor = 20);

-- One copy of a model: what one runtime of one host could load.
create table _model (
    id bigint generated always as identity primary key,
    host text not null,
    runtime text not null,
    model text not null,
    kind text not null,
    control text not null,  -- full, keep-alive or advisory
    url text,
    bytes bigint not null,
    parallel integer not null,
    priority integer not null,
    reserved boolean not null,
    default_keep_alive double precision not null,  -- seconds, or infinity
    declared_pinned boolean not null,
    pinned boolean not null,
    declared boolean not null default true,  -- false: it goes once it is unloaded
    down text,                               -- why its runtime does not answer
    -- unloaded, loading, ready, checking, draining or unloading. All but the first take memory.
    state text not null default 'unloaded',
    serial bigint not null default 0,        -- counts changes of state, so a stale report is ignored
    changed_at timestamptz not null,
    reason text,                             -- why it is leaving
    request_id bigint,                       -- for whom it is coming or leaving
    held_for bigint,                         -- the last request that a `held` event was written for
    ready_at timestamptz,
    load_time interval not null default '0',
    run_time interval not null default '0',  -- the longest of its latest calls
    last_used_at timestamptz,
    keep_alive double precision,
    extended_until timestamptz,
    expires_at timestamptz,
    evicted_at timestamptz,
    failures integer not null default 0,
    failed_at timestamptz,
    retry_at timestamptz,
    error text,
    unique (host, runtime, model)
) with (fillfactor = 50);

create table _model_name (
    name text not null,
    model_id bigint not null references _model on delete cascade,
    runtime_model text not null,
    primary key (name, model_id)
);
create index _model_name_model on _model_name (model_id);

-- What a lease holds: a call on a model, plain bytes, or both. Release only sets ended_at, so that it
-- needs no lock on the host; the next holder of that lock folds the row away.
create table _memory_use (
    id bigint not null,
    attempt bigint not null,
    host text not null,
    model_id bigint,
    bytes bigint not null,
    static bigint not null,
    queued_at timestamptz not null,
    admitted_at timestamptz not null,
    ended_at timestamptz,
    primary key (id, attempt)
);
create index _memory_use_model on _memory_use (model_id) where ended_at is null;
create index _memory_use_host on _memory_use (host);

-- The request that a host's memory goes to next. A firm claim is making room, and stops new calls on
-- the models that it drains. The other kind waits for plain bytes, and holds back only plain bytes.
create table _memory_claim (
    host text not null,
    firm boolean not null,
    request_id bigint not null,
    static bigint not null,
    queued_at timestamptz not null,
    draining bigint[] not null,
    expires_at timestamptz not null,
    primary key (host, firm)
) with (fillfactor = 20);

create table _model_event (
    id bigint generated always as identity primary key,
    at timestamptz not null,
    host text not null,
    runtime text,
    model text,
    event text not null,
    reason text,
    bytes bigint,
    request_id bigint,
    details jsonb not null
);
create index _model_event_time on _model_event (at);

create index _lane_model on _lane ((shape ->> 'model')) where shape ->> 'model' is not null;

-- What a request that cannot be admitted yet needs of one host.
create type _memory_step as (
    action text,  -- admit, load, evict, drain, queue or wait
    host text,
    model_id bigint,
    victims bigint[],
    gate text,
    reason text,
    retry_at timestamptz
);
