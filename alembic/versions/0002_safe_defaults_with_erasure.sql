-- Erasure, and the retention of payloads. sql/admin/erasure.sql explains how these work together.

create table _erasure (
    id bigint generated always as identity primary key,
    tenant text,                    -- one of these three says what it is for
    batch text,
    ids bigint[],                   -- the first hundred, for the record
    within text,                    -- the tenant that its caller is confined to
    dry_run boolean not null,
    started_at timestamptz not null,
    last_id bigint not null,        -- later requests are left alone
    stage text,                     -- where it looks next; null once it has looked everywhere
    from_id bigint,                 -- how far it has got there
    from_time timestamptz not null default '-infinity',
    known boolean not null default false,  -- it has met the tenant in history
    acted boolean not null default false,  -- it has come to a request or a schedule
    done boolean not null default false,   -- nothing is left but what has yet to stop
    requests bigint not null default 0,
    cancelled bigint not null default 0,
    schedules bigint not null default 0,
    change_id bigint,
    worked_at timestamptz not null,
    worked_by xid8 not null default pg_current_xact_id()  -- the last transaction that erased
);

-- The requests that an erasure has found.
create table _erasing (
    erasure_id bigint not null,
    id bigint not null,
    state text not null default 'found',  -- found, running or erased
    primary key (erasure_id, id)
);
create index _erasing_open on _erasing (erasure_id, state, id) where state <> 'erased';

alter table _housekeeping
    add payload_retention interval,  -- null: as long as history
    add payloads_erased_to timestamptz not null default '-infinity',
    add payloads_pass_to timestamptz not null default '-infinity';  -- where the pass under way ends

-- Requests whose payloads a job needed at the start of the last pass, or needs no longer.
create table _kept_payload (
    id bigint primary key,
    needed boolean not null
);
create index _kept_payload_free on _kept_payload (id) where not needed;

alter table _batch alter directory drop not null;  -- null: erased

create index _receipt_job on _receipt (id);
create index _event_execution on _event ((payload ->> 'jobExecutionId')) where payload ? 'jobExecutionId';
create index _reservation_named on _reservation (tenant) where reservation <> 'erased/' || id::text;
