-- Which machines are alive, where runners are, and how workspaces share a fleet.

alter table _instance
    add boot_by timestamptz,        -- null: its provisioner gave no boot timeout
    add silent_at timestamptz,      -- unless its runner speaks first; null until it has spoken
    add noticed_at timestamptz,     -- when its provisioner's call first found it silent
    add presence uuid;              -- its runner's latest presence call; null if it makes none
update _instance set silent_at = now() + interval '35 seconds' where closed_at is null and booted_at is not null;

alter table _session add host text;  -- null: its runner did not say

alter table _workspace add max_machines integer;  -- of installation provisioners; null: no cap

-- When a workspace last got a shared machine of one kind.
create sequence _served_number as bigint;
create table _served (
    workspace_id uuid,
    kind uuid,  -- a digest of the machine's labels, which can be too long for an index
    number bigint not null,
    served_at timestamptz not null,
    primary key (workspace_id, kind)
);

drop type _sweep, _need cascade;

-- What a poll can hand out.
create type _supply as (
    idle _template[],
    boots _template[],      -- machines that are booting, and are promised to nobody
    templates _template[],
    budget bigint
);

-- What a lane of runner jobs gets of a poll.
create type _share as (
    lane_no integer,
    idle bigint,
    boots bigint,
    launches bigint,
    held_back boolean  -- by a limit or a cap, maybe
);
