-- The causes of reports/runner_causes.sql, for one waiting job and for all.

create or replace function _awaited(r _resource, p_shape jsonb, p_runner _coming_runner) returns _shortage
language plpgsql stable as $$
begin
    if p_runner.cause in ('host_full', 'wrong_host') then
        return _host_shortage(r, p_shape, p_runner.host);
    end if;
    return row(p_runner.cause, case p_runner.cause
        when 'claiming' then coalesce('runner ' || to_json(p_runner.name), 'a runner') || ' is up, and about to claim it'
        when 'booting' then concat(coalesce('machine ' || to_json(p_runner.name), 'a machine'), ' has been booting for ',
            greatest(floor(_seconds(_now() - p_runner.since)), 0), ' s',
            ', and may take until ' || date_trunc('second', p_runner.boot_by))
        else 'a provisioner has promised a machine, and is about to start it' end, null)::_shortage;
end $$;

-- These hold up only the jobs that the limits would let start, and pass by themselves.
create or replace function _is_crowding(p_cause text) returns boolean
language sql immutable return p_cause in ('starting', 'maximum', 'workspace_cap', 'runners_busy', 'host_full');

-- Its place among the jobs of its workspace and label set, from 1. Counting stops past p_most.
create or replace function _place_in_label_set(r _resource, w _waiting, p_most bigint) returns bigint
language plpgsql stable as $$
begin
    return 1 + (
        select count(*) from (
            select from _labelled_lanes n,
                -- When a job of that lane must have come to be as urgent.
                lateral (
                    select w.queued_at + interval '1 second' * greatest(-1e10, least(1e10,
                        _urgency(r, w.options, w.queued_at) - _urgency(other, n.shape, w.queued_at)))
                    from _resource other where id = n.resource_id offset 0) even (at),
                lateral (
                    select from _waiting
                    where lane = n.lane and parked is null and queued_at >= n.oldest_at and (queued_at, id) < (even.at, w.id)
                    offset 0) earlier
            where n.workspace = w.options ->> 'tenant' and n.shape -> 'labels' = w.options -> 'labels'
            limit p_most) ahead);
end $$;

-- How many jobs of its label set the limits would let start, if only reserved runners went first. Null: all.
create or replace function _admissible_like(w _waiting) returns bigint
language plpgsql stable as $$
declare
    v_workspace text := w.options ->> 'tenant';
    v_labels text[] := _label_set(w.options -> 'labels');
begin
    if not exists (select from _demand_lanes where workspace = v_workspace and labels = v_labels and limits is not null) then
        return null;
    end if;
    return (
        select admissible from _admissible(array(
            select row(workspace, labels, queued, reserved, oldest_at, urgency, true, limits)::_demand_lane
            from (
                select name from _workspace where id in (select workspace_id from _reserved)
                union select v_workspace) concerned,
                lateral (select * from _demand_lanes where workspace = concerned.name offset 0) n
            order by (workspace, labels) <> (v_workspace, v_labels), urgency))
        where (workspace, labels) = (v_workspace, v_labels));
end $$;

-- For a runner job that no gate refuses. The refusal's scope carries the cause.
create or replace function _runner_refusal(r _resource, w _waiting, p_outlook _outlook) returns _refusal
language plpgsql stable as $$
declare
    v_place bigint := _place_in_label_set(r, w, p_outlook.count);
    v_shortage _shortage := p_outlook.shortage;
    v_runner _coming_runner;
    v_needed bigint := least(v_place, p_outlook.count + 1);
    v_note text;
begin
    if v_place <= p_outlook.count then
        foreach v_runner in array p_outlook.coming[:v_place] loop
            v_place := v_place - v_runner.count;
            exit when v_place <= 0;
        end loop;
        if v_shortage.cause = 'starts_failing' and v_runner.cause in ('booting', 'starting') then
            v_note := 'but so far, ' || v_shortage.reason;
        end if;
        v_shortage := _awaited(r, w.options, v_runner);
    elsif v_shortage.cause in ('no_provisioner', 'no_template') and r.per_host is not null
        and (r.declared_hosts_only or w.options ? 'requires')
    then
        v_note := 'it needs a declared host, and COORDINATOR_HOST names a runner''s host';
    end if;
    if (v_shortage.cause = 'claiming' or _is_crowding(v_shortage.cause)) and v_shortage.cause <> 'host_full'
        and _admissible_like(w) < v_needed
    then
        return case when r.declared_hosts_only and _hosts_with_room(r) = '{}'
            then row('host_slots', 'lane', format('no declared host of %s has a slot free', _quoted(r.name)), null)::_refusal
            else row('order', 'lane',
                'what the limits would let start now is held back for jobs whose runners are on their way', null)::_refusal end;
    end if;
    return row(case v_shortage.cause when 'host_full' then 'host_slots' else 'no_runner' end, v_shortage.cause,
        concat_ws('; ', v_shortage.reason, v_shortage.cure, v_note), null)::_refusal;
end $$;

create or replace function _runner_details(p_refusal _refusal) returns jsonb
language sql immutable
return case when p_refusal.gate = 'no_runner' then jsonb_build_object('runner_cause', p_refusal.scope) else '{}' end;

-- When the job after the first p_skipped of a label set was queued.
create or replace function _queued_after(p_workspace text, p_labels text[], p_skipped bigint) returns timestamptz
language plpgsql stable as $$
begin
    return (
        select w.queued_at from _labelled_lanes n, lateral (
            select queued_at from _waiting where lane = n.lane and parked is null and queued_at >= n.oldest_at
            order by queued_at limit p_skipped + 1) w
        where n.workspace = p_workspace and n.shape -> 'labels' = to_jsonb(p_labels)
        order by w.queued_at offset p_skipped limit 1);
end $$;

create or replace function runner_waits() returns table (
    workspace text, labels text[], cause text, jobs bigint, oldest_queued_at timestamptz, stuck boolean, reason text,
    cure text, details jsonb
) language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan set datestyle = 'ISO' as $$
#variable_conflict use_column
declare
    v record;
    v_outlook _outlook;
    v_covered bigint;
    v_wanting bigint;
begin
    for v in
        select demand.*, head.* from demand, lateral (  -- the most urgent lane stands for its label set
            select r as resource, shape from _labelled_lanes n join _resource r on r.id = n.resource_id
            where n.workspace = demand.workspace and n.shape -> 'labels' = to_jsonb(demand.labels)
            order by _urgency(r, shape, oldest_at), lane limit 1) head
    loop
        v_outlook := _outlook_of(v.resource, v.shape);
        v_covered := least(v_outlook.count, v.admissible);
        v_wanting := case when _is_crowding((v_outlook.shortage).cause) then v.admissible else v.queued end;
        return query
        with stages as (
            select min(ordinality) as first, sum(count) as count, sum(sum(count)) over (order by min(ordinality)) as through
            from unnest(v_outlook.coming) with ordinality group by cause),
        parts (shortage, after, through) as (
            select _awaited(v.resource, v.shape, v_outlook.coming[first]), through - count, least(through, v_covered) from stages
            union all
            values (v_outlook.shortage, v_covered, v_wanting),
                (row('limits', 'slots, rates or budgets would not let them start now', null)::_shortage, v_wanting, v.queued)),
        merged as (
            select distinct on ((shortage).cause) (shortage).*, after,
                sum(through - after) over (partition by (shortage).cause) as jobs,
                _queued_after(v.workspace, v.labels, after::bigint) as queued_at
            from parts where through > after order by (shortage).cause, after)
        select v.workspace, v.labels, cause, jobs::bigint, queued_at,
            case when cause in ('claiming', 'booting', 'starting', 'limits') then false
                when _is_crowding(cause) or cause = 'suspended' then queued_at < _now() - interval '15 minutes'
                else true end,
            reason, cure, jsonb '{}'
        from merged order by after;
    end loop;
end $$;
comment on function runner_waits is
'Why runner jobs wait: a row for each workspace, label set and cause, with the reason of the first such job. They
are stuck if the cause is a fault, or if one has waited for 15 minutes and still lacks room.';
