-- Child jobs, waits and releases. sql/62_mail.sql explains how a wait crosses resources.
-- A job's path is the ids from its root down to itself, as '12/57/'. A child's options hold its
-- parent's, so one index range is a job's children, and a wider one all of its descendants.

-- Messages to a resource, read by the next holder of its ledger.
create table _mail (
    resource_id bigint not null,
    number bigint generated always as identity,
    kind text not null,  -- await, ended, recount or cancel
    id bigint,           -- the request that it is for
    about bigint,        -- the request that it is from
    reply_to bigint,     -- that request's resource
    path text collate "C",
    primary key (resource_id, number)
);

-- A job that has something to find again when it is replayed.
create table _replay (
    id bigint primary key,
    path text collate "C" not null,
    check_at timestamptz not null  -- its history cannot have expired before this
);
create index _replay_check on _replay (check_at);

-- One page of the children that a job spawned under one key.
create table _spawn (
    path text collate "C" not null,
    key text collate "C" not null,
    first_index bigint not null,
    resource_id bigint not null,
    is_last boolean not null,
    task text not null,
    digest bytea not null,  -- of the arguments
    ids bigint[] not null,
    primary key (path, key, first_index)
);

create index _waiting_children on _waiting (
    resource_id, ((options ->> 'path') collate "C"), ((options ->> 'spawn_key') collate "C"), id)
    where options ? 'path';
create index _lease_children on _lease (
    resource_id, ((options ->> 'path') collate "C"), ((options ->> 'spawn_key') collate "C"), id)
    where options ? 'path';

create table _timer (
    id bigint not null,
    key text not null,
    wake_at timestamptz not null,
    primary key (id, key)
);

-- What a parked job still waits for. Only the holder of that job's ledger deletes these.
create table _dependency (
    id bigint not null,
    target bigint not null,
    target_resource_id bigint not null,
    path text collate "C" not null,
    target_path text collate "C" not null,
    primary key (id, target)
);
create index _dependency_target on _dependency (target);
create index _dependency_path on _dependency (path);

-- Releases whose workers take no job but those pinned to them.
create table _draining_release (
    name text primary key,
    since timestamptz not null
);
