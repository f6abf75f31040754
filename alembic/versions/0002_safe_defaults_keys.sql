-- Serial keys, unique keys and signals.

-- Set while a request is parked in a line, which a gate lets it out of in the order of ids.
alter table _waiting add column line bigint;
create index _waiting_line on _waiting (line, id) where line is not null;
alter table _arrival add column line bigint;  -- one that has changed
alter table _arrival add column first_id bigint;  -- the lowest that has joined it

-- The requests whose turn it is under a serial key. Only the ledger's holder writes these.
create table _serial_holder (
    line bigint not null,
    id bigint not null,
    most integer not null,  -- its serial_limit
    primary key (line, id)
);

-- Where the searches of a busy line start. Any row may be deleted: that only costs time.
create table _serial_floor (
    line bigint not null,
    id bigint not null,
    made_at timestamptz not null,
    primary key (line, id)
);
create index _serial_floor_made on _serial_floor (made_at);

-- The last job that was made under a unique key. The row means nothing once that has started.
create table _unique (
    hash bigint primary key,
    id bigint not null,
    check_at timestamptz not null
);
create index _unique_check on _unique (check_at);

-- An enqueue that was given a waiting job, until a turn has seen that it committed in time.
create table _merge (
    resource_id bigint not null,
    id bigint not null,  -- that of the job that it would have made
    hash bigint not null,
    given bigint,        -- the job that it was given
    request jsonb not null,  -- its row of _waiting, but for args
    args jsonb,
    primary key (resource_id, id)
);

create table _signal (
    id bigint not null,  -- the job
    name text not null,
    key bytea not null,  -- a hash of the idempotency key or, without one, of the payload
    number bigint generated always as identity,
    payload jsonb,
    sent_at timestamptz not null,
    check_at timestamptz not null,  -- the job's history cannot have expired before this
    received_at timestamptz,
    primary key (id, name, key)
);
create index _signal_kept on _signal (id, name, number) where received_at is null;
create index _signal_check on _signal (check_at);

-- One call that waits for a signal, and the answer that each replay of it gets.
create table _signal_wait (
    id bigint not null,
    name text not null,
    key text not null,
    started_at timestamptz not null,
    deadline timestamptz,
    attempt bigint,  -- the one that got the answer. Null: none yet
    signal bytea,    -- the signal's key. Null in an answer: it timed out
    primary key (id, name, key)
);

do $$
declare
    v_table text;
begin
    foreach v_table in array array['_serial_holder', '_serial_floor', '_unique', '_merge'] loop
        execute format(
            'alter table %I set (autovacuum_vacuum_scale_factor = 0.01, '
            'autovacuum_vacuum_threshold = 0, autovacuum_vacuum_cost_delay = 0, '
            'vacuum_truncate = false)', v_table);
    end loop;
end $$;
