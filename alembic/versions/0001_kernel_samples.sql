-- The last day's load, every 10 seconds. Resource 0 is the sum of all, and has a row for each
-- sampling; an idle resource has none.
create table _sample (
    resource_id bigint not null,
    at timestamptz not null,
    queued bigint not null,
    busy bigint not null,
    oldest_wait double precision,  -- seconds
    admitted bigint,               -- since the sampling before; null if there was none
    waited double precision,
    total_admitted bigint,
    total_waited double precision,
    primary key (resource_id, at)
);
