-- What `why` looks up for a runner job, however long the record of machines is.

-- The outcomes of a template's starts.
create index _instance_start on _instance (provisioner_id, template_key, coalesce(enrolled_at, closed_at), number)
    where enrolled_at is not null or state = 'failed';
create index _instance_spare on _instance (provisioner_id, template_key)
    where closed_at is null and session_id is null and reservation_id is null and intended_reservation_id is null;
create index _session_manual on _session (workspace_id, created_at) where instance_id is null;

-- A runner that is on its way to a job; or `count` of them, that are only promised.
create type _coming_runner as (cause text, count bigint, name text, since timestamptz, boot_by timestamptz, host text);

-- Why no more runners are on their way.
create type _shortage as (cause text, reason text, cure text);

-- Both, for a lane.
create type _outlook as (coming _coming_runner[], count bigint, shortage _shortage);
