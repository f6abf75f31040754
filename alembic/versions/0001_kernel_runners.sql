-- Provisioners, runners and their jobs. sql/81_fleet.sql explains how these work together.

create table _runner_settings (
    only_row boolean primary key default true check (only_row),
    installation_workspaces text[] not null default '{}',  -- names, or '*' for all
    reserved_labels text[] not null default '{}'
);
insert into _runner_settings default values;

create index _lane_labelled on _lane (tenant) where shape ? 'labels';
create index _arrival_labelled on _arrival ((shape ->> 'tenant')) where shape ? 'labels';

-- Resources that have had runner jobs. No worker attends to their alarms, so the service does.
create table _runner_resource (resource_id bigint primary key);

create table _advertisement (
    provisioner_id uuid primary key,
    workspace_id uuid,
    templates jsonb not null,
    advertised_at timestamptz not null
) with (fillfactor = 50);
create index _advertisement_workspace on _advertisement (workspace_id);

create table _runner_reservation (
    id uuid primary key,
    provisioner_id uuid not null,
    workspace_id uuid not null,
    labels text[] not null,
    kind text not null,
    granted integer not null,
    units integer not null,  -- those not yet given back
    created_at timestamptz not null,
    expires_at timestamptz not null,
    ended_at timestamptz,
    ended_as text
);
create index _runner_reservation_open on _runner_reservation (workspace_id, expires_at) where ended_at is null;
create index _runner_reservation_owner on _runner_reservation (provisioner_id) where ended_at is null;
create index _runner_reservation_ended on _runner_reservation (ended_at) where ended_at is not null;

-- Reports rewrite a row every second or so, and change no indexed column.
create table _instance (
    id uuid primary key default gen_random_uuid(),
    number bigint generated always as identity unique,
    provisioner_id uuid not null,
    provider_runner_id text,
    workspace_id uuid,
    reservation_id uuid,
    intended_reservation_id uuid,
    session_id uuid,
    launch_kind text not null,
    state text not null default 'starting',
    labels text[] not null default '{}',
    enrolled_labels text[] not null default '{}',
    template_key text,
    provider_kind text,
    protocol_version text,
    capabilities jsonb,
    reason text,
    first_seen jsonb not null default '{}',  -- the earliest time of each state
    created_at timestamptz not null,
    updated_at timestamptz not null,
    reported_at timestamptz not null,
    booted_at timestamptz,
    control_until timestamptz,               -- null: no control session is open
    enrolled_at timestamptz,
    assigned_at timestamptz,
    told_to_terminate_at timestamptz,
    closed_at timestamptz,                   -- null unless its state is terminal
    released_at timestamptz,
    unique (provisioner_id, provider_runner_id)
) with (fillfactor = 70);
create index _instance_open on _instance (provisioner_id, number) where closed_at is null;
create index _instance_workspace on _instance (workspace_id) where closed_at is null;
create index _instance_unreleased on _instance (provisioner_id)
    where closed_at is not null and released_at is null;
create index _instance_reservation on _instance (reservation_id) where reservation_id is not null;
create index _instance_intent on _instance (intended_reservation_id)
    where intended_reservation_id is not null;
create index _instance_session on _instance (session_id) where session_id is not null;
create index _instance_closed on _instance (closed_at) where closed_at is not null;

create table _session (
    id uuid primary key,
    workspace_id uuid not null,
    token_id uuid not null,  -- the manual token, or the provisioner's
    instance_id uuid,        -- null: manual, and may claim any number of jobs
    labels text[] not null,
    capabilities jsonb,
    capabilities_at timestamptz not null,
    claims bigint not null default 0,
    created_at timestamptz not null,
    first_claimed_at timestamptz,
    seen_at timestamptz not null
) with (fillfactor = 70);
create index _session_age on _session (created_at);

-- One attempt at a runner job. The row of a job that came as an event is made before the claim,
-- or, if its end was announced first, in place of the job.
create table _execution (
    id uuid primary key,
    execution_id uuid not null,  -- its name on the wire, which a producer of events may choose
    ids jsonb not null,          -- as they appear in events
    project_id uuid,
    workspace_id uuid,
    request_id bigint,
    attempt bigint,
    token bigint,
    session_id uuid,
    claim_key text,
    created_at timestamptz not null,
    claimed_at timestamptz,
    heartbeat_at timestamptz,
    cancel_requested_at timestamptz,
    announced_status text,       -- from the "job ended" event
    ended_at timestamptz,
    state text,
    cause text,
    output_bytes bigint not null default 0,
    output_truncated boolean not null default false
) with (fillfactor = 70);
create index _execution_name on _execution (execution_id);
create index _execution_open on _execution (session_id) where ended_at is null;
create index _execution_request on _execution (request_id, attempt);
create index _execution_session on _execution (session_id, token) where session_id is not null;
create index _execution_running on _execution (workspace_id) where ended_at is null and token is not null;
create index _execution_ended on _execution (ended_at) where ended_at is not null;

create table _output (
    execution uuid not null references _execution on delete cascade,
    sequence bigint not null,
    stream text not null,
    text text not null,
    written_at timestamptz not null,
    primary key (execution, sequence)
);

create sequence _event_position as bigint;
create table _event (
    id bigint generated always as identity primary key,
    position bigint,  -- given once the row has committed, so that a cursor cannot pass it by
    type text not null,
    workspace_id uuid,
    created_at timestamptz not null,
    payload jsonb not null
);
create index _event_unplaced on _event (id) where position is null;
create unique index _event_order on _event (position) where position is not null;
create index _event_workspace on _event (workspace_id, position) where position is not null;

-- The last position pruned, per workspace and, under the nil id, overall.
create table _event_horizon (workspace_id uuid primary key, position bigint not null);

create table _admin_call (
    actor uuid not null,
    key text not null,
    request jsonb not null,
    token_id uuid,  -- the one that it made
    salt text,
    correlation_id uuid not null,
    made_at timestamptz not null,
    primary key (actor, key)
);
create index _admin_call_age on _admin_call (made_at);

create type _template as (labels text[], slots bigint);

-- A lane of runner jobs. Each of its limits is {"pool": a name, "room": n, "cost": n for each job}.
create type _demand_lane as (
    workspace text,
    labels text[],
    queued bigint,
    reserved bigint,  -- for its whole label set
    oldest_at timestamptz,
    urgency numeric,  -- lower goes first
    wanted boolean,   -- whether the poll has a machine for it; null: it has no such template
    limits jsonb
);

create type _need as (
    workspace_id uuid,
    labels text[],
    queued bigint,
    admissible bigint,
    reserved bigint,
    oldest_at timestamptz
);

-- A demand poll's progress through the workspaces that it serves.
create type _sweep as (
    templates _template[],
    budget bigint,
    launched uuid[],
    units bigint,
    needs _need[],
    held_back boolean
);
