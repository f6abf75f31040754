-- Which machines are alive. Only a runner's own calls count: a provider lists dead machines too,
-- and now and then leaves out a live one.

create or replace function _is_silent(p_instance _instance, p_now timestamptz) returns boolean
language sql immutable return (p_instance.silent_at <= p_now) is true;

-- What a machine is doing: booting, idle, assigned, busy, silent, done or ended.
create or replace view _machines as
select _instance as instance, _instance.id, _instance.provisioner_id,
    case when _instance.closed_at is not null then 'ended'
        when _is_silent(_instance, (select _now())) then 'silent'
        when exists (select from _execution where session_id = _instance.session_id and ended_at is null) then 'busy'
        when exists (
            select from _session where id = _instance.session_id and instance_id is not null and claims > 0) then 'done'
        when _instance.session_id is not null or _instance.assigned_at is not null then 'assigned'
        when _instance.enrolled_at is null and _instance.launch_kind <> 'manual' then 'booting'
        else 'idle' end as activity
from _instance;

-- The machines that workspaces have or are promised, by the labels that they were reserved for.
create or replace view _machines_held as
select provisioner_id, workspace_id, labels, sum(count)::bigint as count from (
    select reservation.provisioner_id, reservation.workspace_id, reservation.labels, 1 as count
    from _instance join _runner_reservation reservation
        on reservation.id = coalesce(_instance.reservation_id, _instance.intended_reservation_id)
    where _instance.closed_at is null and _instance.session_id is not null
        and _instance.released_at is null
    union all
    select provisioner_id, workspace_id, labels, greatest(units - (
        select count(*) from _instance
        where reservation_id = reservation.id and released_at is null and session_id is not null), 0)
    from _runner_reservation reservation where ended_at is null and expires_at > (select _now())) held
group by provisioner_id, workspace_id, labels;
