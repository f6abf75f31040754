-- The tables of `coordinator batch`. sql/70_batches.sql explains them.

create table _batch (
    id bigint generated always as identity primary key,
    name text not null unique,
    resource text not null,
    directory text not null,  -- where its local workers run, also after a resume
    created_at timestamptz not null
);

create table _batch_line (
    batch_id bigint not null references _batch on delete cascade,
    line bigint not null,
    job_id bigint not null unique,
    reported timestamptz,  -- when the attempt whose outcome was printed had finished
    primary key (batch_id, line)
);
create index _batch_line_unreported on _batch_line (batch_id, line) where reported is null;

-- Output that a result cannot hold: long, or not text.
create table _batch_output (
    job_id bigint not null references _batch_line (job_id) on delete cascade,
    token bigint not null,
    stream text not null,
    part integer not null,
    bytes bytea not null,
    primary key (job_id, token, stream, part)
);
