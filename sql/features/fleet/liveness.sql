-- Which machines are alive. Only a runner's own calls count: a provider lists dead machines too,
-- and now and then leaves out a live one.

create or replace function _is_silent(p_instance _instance, p_now timestamptz) returns boolean
language sql immutable return (p_instance.silent_at <= p_now) is true;

create or replace function _has_job(p_instance _instance) returns boolean
language plpgsql stable as $$
begin
    return p_instance.session_id is not null
        and exists (select from _execution where session_id = p_instance.session_id and ended_at is null);
end $$;

-- Its runner has spoken, and may now miss three heartbeats. Those come every 10 s; from our own
-- runner, while it has a job, every 3 s.
create or replace function _hear(p_instance_id uuid) returns void
language plpgsql as $$
begin
    update _instance set noticed_at = null, silent_at = _now() + case
        when presence is not null and _has_job(_instance) then interval '10 seconds' else interval '35 seconds' end
    where id = p_instance_id and closed_at is null;
end $$;

create or replace function begin_presence(instance uuid) returns uuid
language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_id uuid := gen_random_uuid();
begin
    update _instance set presence = v_id where id = instance and closed_at is null;
    perform _hear(instance);
    update _token set expires_at = _now() + interval '1 day'
    where subject = instance and kind = 'presence' and expires_at < _now() + interval '23 hours';
    return v_id;
end $$;
comment on function begin_presence is
    'Records that a managed runner holds a call open, so that its death will be noticed. Returns the call''s id.';

-- A runner that is alive calls again at once.
create or replace function break_presence(instance uuid, id uuid) returns void
language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_instance _instance;
begin
    update _instance set silent_at = least(_instance.silent_at, _now() + interval '1 second')
    where _instance.id = instance and _instance.presence = id and _instance.closed_at is null returning * into v_instance;
    if found and not exists (select from _execution where _execution.session_id = v_instance.session_id) then
        perform _signal_provisioner(v_instance.provisioner_id);
    end if;
end $$;
comment on function break_presence is 'Records that a runner hung up on that call. A second later it counts as silent.';

-- A silent machine's promise is void at once. It is given up only ten seconds later, because after an
-- outage all seem silent, and need a moment to call again.
create or replace function _notice_silence(p_provisioner_id uuid, p_now timestamptz) returns void
language plpgsql as $$
declare
    v_instance _instance;
begin
    for v_instance in
        update _instance set noticed_at = p_now
        where provisioner_id = p_provisioner_id and closed_at is null and silent_at <= p_now and noticed_at is null
        returning *
    loop
        if v_instance.session_id is null and v_instance.released_at is null then
            perform _detach(v_instance, p_now);
        elsif not exists (select from _execution where session_id = v_instance.session_id) then
            perform _release_unit(v_instance.id, p_now);
        end if;
    end loop;
    perform _release_unit(id, p_now) from _instance
    where provisioner_id = p_provisioner_id and closed_at is null and session_id is null and released_at is null
        and noticed_at <= p_now - interval '10 seconds';
end $$;

-- Why a machine that is still up should be stopped, or null.
create or replace function _reason_to_terminate(p_instance _instance, p_now timestamptz) returns text
language plpgsql stable as $$
declare
    e _execution;
begin
    if p_instance.session_id is not null then
        e := _bound_execution(p_instance.session_id, p_now);
        if e.cancel_requested_at is not null then
            -- A provider's own timeout covers the default grace, but not a longer one.
            return case when not exists (
                select from _lease s where s.id = e.request_id and s.token = e.token
                    and e.cancel_requested_at + _span((coalesce(s.declared, '{}') || s.options) -> 'stop_grace') > p_now
            ) then 'cancelled' end;
        end if;
        return (
            select 'spent' from _session
            where _session.id = p_instance.session_id and _session.instance_id is not null
                and (_session.claims > 0 or _session.created_at < p_now - interval '1 hour'
                    or p_instance.released_at is not null)
                and not _has_job(p_instance));
    end if;
    return case
        when p_instance.released_at is not null then 'given_up'
        when p_instance.boot_by is not null then case when p_instance.control_until <= p_now then 'never_activated' end
        when p_instance.created_at < p_now - interval '300 seconds'
            and (p_instance.launch_kind = 'demand'
                or (p_instance.launch_kind = 'warm' and (p_instance.control_until > p_now) is not true))
            and not _is_in_force(p_instance.reservation_id, p_now)
            and not _is_in_force(p_instance.intended_reservation_id, p_now)
            then 'never_activated' end;
end $$;

-- Ends the attempts on machines that are gone, as the expiry of their leases would. Call it last: it
-- takes ledgers. What it leaves, advance_runner_jobs tries again. A stock runner tells its host
-- application how a job went, and not us, so that gets a moment to pass it on.
create or replace function _end_lost_jobs(p_instance_ids uuid[]) returns void
language plpgsql as $$
declare
    v_endings _ending[] := array(
        select _checked_ending(jsonb_populate_record(null::_ending, jsonb_build_object(
            'id', s.id, 'token', s.token, 'retry', true, 'spend', true, 'cause', 'lease_expired',
            'state', case when exists (select from _mark where id = s.id and kind = 'stop')
                then 'cancelled' else 'interrupted' end,
            'error', concat('its machine ', _instance.provider_runner_id, ' is gone', ': ' || _instance.reason))))
        from unnest(p_instance_ids) given
        cross join lateral (select * from _instance where id = given and closed_at is not null offset 0) _instance
        cross join lateral (select * from _execution where session_id = _instance.session_id and ended_at is null offset 0) e
        cross join lateral (select * from _lease where id = e.request_id and token = e.token offset 0) s
        where not s.options ? 'execution' or e.cancel_requested_at is not null or _now() - _instance.updated_at
            >= case _instance.state when 'stopped' then interval '30 seconds' when 'terminated' then '5 seconds' else '0' end
        order by s.id);
    v_ledger_ids bigint[];
begin
    if v_endings <> '{}' then
        v_endings := _try_leases(v_endings);
        v_ledger_ids := array(
            select id from (select unnest(_resources_of(v_endings)) order by 1 offset 0) sorted (id)
            where _wait_for_ledger(id, '100ms'));
        v_endings := array(select ending from unnest(v_endings) ending where _resources_of(array[ending]) <@ v_ledger_ids);
        perform _end_and_advance(v_endings, _resources_of(v_endings), null);
    end if;
end $$;

-- What a machine is doing: booting, idle, assigned, busy, silent, done or ended.
create or replace view _machines as
select _instance as instance, _instance.id, _instance.provisioner_id, _instance.provider_runner_id,
    case when _instance.closed_at is not null then 'ended'
        when _is_silent(_instance, (select _now())) then 'silent'
        when exists (select from _execution where session_id = _instance.session_id and ended_at is null) then 'busy'
        when exists (
            select from _session where id = _instance.session_id and instance_id is not null and claims > 0) then 'done'
        when _instance.session_id is not null or _instance.assigned_at is not null then 'assigned'
        when _instance.enrolled_at is null and _instance.launch_kind <> 'manual' then 'booting'
        else 'idle' end as activity
from _instance;

-- The installation provisioners' machines that workspaces have or are promised: by their labels or,
-- until they have registered, their jobs'.
create or replace view _shared_machines as
select held.workspace_id, labels, sum(count)::bigint as count from (
    select reservation.provisioner_id, reservation.workspace_id, _instance.labels, 1 as count
    from _instance join _runner_reservation reservation
        on reservation.id = coalesce(_instance.reservation_id, _instance.intended_reservation_id)
    where _instance.closed_at is null and _instance.session_id is not null
        and _instance.released_at is null
    union all
    select provisioner_id, workspace_id, labels, greatest(units - (
        select count(*) from _instance
        where reservation_id = reservation.id and released_at is null and session_id is not null), 0)
    from _runner_reservation reservation where ended_at is null and expires_at > (select _now())) held
join _token t on t.id = held.provisioner_id and t.workspace_id is null
group by held.workspace_id, labels;
