-- What time does to the fleet, and the pruning of its records. Nothing here waits long for a lock.
-- A function that returns a boolean says whether it left work for the next round.

create or replace function _attend_to_runners(p_resource_id bigint) returns void
language plpgsql as $$
begin
    insert into _runner_resource values (p_resource_id) on conflict do nothing;  -- under its ledger
end $$;

create or replace function advance_runner_jobs(out wake_in double precision, out details jsonb)
language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
declare
    v_now timestamptz := _now();
    v_lost_ids uuid[] := array(select id from _instance where closed_at is not null and released_at is null);
    v_due_at timestamptz := case when v_lost_ids <> '{}' then v_now + interval '500 milliseconds' end;
    v_id bigint;
begin
    perform _end_lost_jobs(v_lost_ids) where v_lost_ids <> '{}';
    for v_id in
        select resource_id from _arrival where shape ? 'labels'
        union
        select resource_id from _runner_resource join _ledger using (resource_id) where due_at <= v_now
        order by 1
    loop
        if _try_ledger(v_id) then
            perform _take_turn(v_id);
        else
            v_due_at := v_now + interval '250 milliseconds';
        end if;
    end loop;
    wake_in := _seconds_until(least(
        v_due_at, (select min(due_at) from _runner_resource join _ledger using (resource_id))));
    details := '{}';
end $$;
comment on function advance_runner_jobs is
    'Expires runners'' leases and ends their jobs'' delays on time, and says when to call again.';

create or replace function _sweep_reservations(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_count integer := 0;
    v record;
begin
    for v in
        select id, provisioner_id from _runner_reservation where ended_at is null and expires_at <= p_now limit 1000
    loop
        continue when not _try_provisioner(v.provisioner_id);
        perform _end_reservation(v.id, 'expired', p_now);
        v_count := v_count + 1;
    end loop;
    return v_count = 1000;
end $$;

-- Machines that hold no lease, and of which nobody has spoken since then, or ever will.
create or replace function _stale_instances(p_since timestamptz) returns setof _instance
language sql stable as $$
    select * from _instance
    where closed_at is null
        and not exists (select from _execution where session_id = _instance.session_id and ended_at is null)
        and (exists (select from _token where id = _instance.provisioner_id and revoked_at is not null)
            or (greatest(updated_at, reported_at, case when enrolled_at is null then boot_by end) < p_since
                and not exists (select from _token where id = _instance.provisioner_id and last_seen_at >= p_since)
                and not exists (select from _session where id = _instance.session_id and seen_at >= p_since)))
$$;

create or replace function _fail_stale_instances(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_since timestamptz := p_now - interval '300 seconds';
    v_count integer := 0;
    v record;
begin
    for v in
        select id, provisioner_id, (select revoked_at is not null from _token where id = provisioner_id) as revoked
        from _stale_instances(v_since) limit 100
    loop
        continue when not _try_provisioner(v.provisioner_id);
        -- Asked again, now that no report can be under way.
        perform _close_instance(id, case when v.revoked then 'terminated' else 'failed' end,
            case when v.revoked then 'provisioner-revoked' else 'stale-provisioner' end, p_now)
        from _stale_instances(v_since) where id = v.id;
        v_count := v_count + 1;
    end loop;
    return v_count = 100;
end $$;

create or replace function _release_overlooked(p_now timestamptz) returns void
language plpgsql as $$
declare
    v record;
begin
    for v in select id, provisioner_id from _instance where closed_at is not null and released_at is null loop
        if _try_provisioner(v.provisioner_id) then
            perform _release_unit(v.id, p_now);
        end if;
    end loop;
end $$;

create or replace function _prune_events(p_before timestamptz) returns boolean
language plpgsql as $$
declare
    v_count bigint;
begin
    if exists (select from _event where position is null) and pg_try_advisory_xact_lock(_lock_key('events')) then
        perform _place_events();
    end if;
    if (select created_at >= p_before from _event where position is not null order by position limit 1) is not false then
        return false;
    end if;
    -- Only from the start, so that one position per workspace says what is gone.
    with oldest as (
        select id, position, created_at from _event where position is not null order by position limit 2000),
    pruned as (
        delete from _event where id = any(array(
            select id from oldest where position < coalesce(
                (select min(position) from oldest where created_at >= p_before), 9223372036854775807)))
        returning workspace_id, position),
    marked as (
        insert into _event_horizon
        select scope, max(position)
        from pruned, unnest(array[workspace_id, '00000000-0000-0000-0000-000000000000']) scope
        where scope is not null group by scope
        on conflict (workspace_id) do update set position = excluded.position)
    select count(*) into v_count from pruned;
    return v_count = 2000;
end $$;

-- Records last as long as history does, but a day at least: they are what makes a late event, report
-- or retry harmless.
create or replace function _prune_fleet(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_before timestamptz := p_now - (select greatest(retention, '1 day') from _housekeeping);
    v_most bigint;
begin
    with tokens as (
        delete from _token where id = any(array(
            select id from _token where subject is not null and expires_at < p_now - interval '1 day'
            order by expires_at limit 1000 for update skip locked)) returning 1),
    sessions as (
        delete from _session where id = any(array(
            select id from _session where created_at < v_before
                and not exists (select from _execution where session_id = _session.id and ended_at is null)
            order by created_at limit 1000 for update skip locked)) returning 1),
    executions as (
        delete from _execution where id = any(array(
            select id from _execution where ended_at < v_before
            order by ended_at limit 1000 for update skip locked)) returning 1),
    instances as (
        delete from _instance where id = any(array(
            select id from _instance where closed_at < v_before and released_at < v_before
            order by closed_at limit 1000 for update skip locked)) returning 1),
    reservations as (
        delete from _runner_reservation where id = any(array(
            select id from _runner_reservation where ended_at < v_before
            order by ended_at limit 1000 for update skip locked)) returning 1),
    calls as (
        delete from _admin_call where ctid = any(array(
            select ctid from _admin_call where made_at < v_before
            order by made_at limit 1000 for update skip locked)) returning 1),
    served as (
        delete from _served where ctid = any(array(
            select ctid from _served where served_at < v_before limit 1000 for update skip locked))),
    advertisements as (
        delete from _advertisement where provisioner_id = any(array(
            select provisioner_id from _advertisement where advertised_at < p_now - interval '1 day'
            for update skip locked)))
    select greatest(
        (select count(*) from tokens), (select count(*) from sessions), (select count(*) from executions),
        (select count(*) from instances), (select count(*) from reservations), (select count(*) from calls))
    into v_most;
    return _prune_events(v_before) or v_most = 1000;
end $$;

create or replace function _maintain_fleet(p_now timestamptz) returns boolean
language plpgsql as $$
begin
    perform _release_overlooked(p_now);
    return true = any(array[_sweep_reservations(p_now), _fail_stale_instances(p_now), _prune_fleet(p_now)]);
end $$;
