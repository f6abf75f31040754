-- Machines on their way up, and the reservations that wait for them.

-- Only a provisioner that gives a boot timeout answers for a machine until it is up.
create or replace function _boots(p_provisioner_id uuid) returns setof _instance
language sql stable as $$
    select * from _instance
    where provisioner_id = p_provisioner_id and closed_at is null and released_at is null
        and boot_by is not null and enrolled_at is null
$$;

-- Those that are promised to nobody, and whose template has no problem.
create or replace function _spare_boots(p_provisioner_id uuid, p_templates jsonb, p_now timestamptz)
returns setof _instance language sql stable as $$
    select * from _boots(p_provisioner_id) boot
    where not _is_in_force(intended_reservation_id, p_now) and not _is_silent(boot, p_now) and template_key = any(array(
        select template ->> 'template_key' from jsonb_array_elements(p_templates) template where not template ? 'problem'))
$$;

create or replace function _adopt_boots(
    p_provisioner_id uuid, p_templates jsonb, p_workspace_id uuid, p_labels text[], p_count bigint, p_now timestamptz
) returns bigint language plpgsql as $$
declare
    v_ids uuid[] := array(
        select id from _spare_boots(p_provisioner_id, p_templates, p_now) where labels @> p_labels
        order by cardinality(labels), number limit p_count);
    v_id uuid;
begin
    if v_ids <> '{}' then
        v_id := _new_reservation(
            p_provisioner_id, p_workspace_id, p_labels, 'launch', cardinality(v_ids), p_now, '60 seconds');
        update _instance set intended_reservation_id = v_id, updated_at = p_now where id = any(v_ids);
    end if;
    return cardinality(v_ids);
end $$;

-- Renews reservations whose machines are still on their way. A minute at a time, so that a dead provisioner
-- does not hide demand for the whole boot timeout.
create or replace function _keep_reservations(p_provisioner_id uuid, p_now timestamptz) returns void
language plpgsql as $$
begin
    update _runner_reservation reservation set expires_at = p_now + interval '60 seconds'
    where provisioner_id = p_provisioner_id and ended_at is null and expires_at < p_now + interval '45 seconds'
        and expires_at > p_now and exists (
            select from _instance where id = any(_occupants(reservation.id)) and boot_by is not null
                and not exists (select from _execution where session_id = _instance.session_id));
end $$;

-- Reserved units that no job can use: it has gone, another runner took it, or an operator has since
-- paused its resource, suspended its workspace or lowered the cap.
create or replace function _excess_units(p_provisioner_id uuid, p_workspace_id uuid, p_labels text[]) returns integer
language plpgsql stable as $$
declare
    v_workspace _workspace := (select _workspace from _workspace where id = p_workspace_id);
begin
    return greatest(0,
        (select sum(units) from _reserved where workspace_id = p_workspace_id and labels = p_labels) - (
            select coalesce(sum(queued), 0) from _labelled_lanes n
            where workspace = v_workspace.name and shape -> 'labels' = to_jsonb(p_labels) and v_workspace.state = 'active'
                and (select state from _resource where id = n.resource_id) <> 'paused'),
        case when v_workspace.max_machines is not null and (select workspace_id is null from _token where id = p_provisioner_id)
        then (select sum(count) from _shared_machines where workspace_id = p_workspace_id) - v_workspace.max_machines end);
end $$;

-- Keeps reservations in step with the machines that they wait for.
create or replace function _tend_machines(p_provisioner_id uuid, p_now timestamptz) returns void
language plpgsql as $$
declare
    v record;
begin
    perform _notice_silence(p_provisioner_id, p_now);
    perform _close_instance(id, 'failed',
        format('it did not enrol within its boot_timeout of %s s', round(_seconds(boot_by - created_at)::numeric)), p_now)
    from _boots(p_provisioner_id) where boot_by <= p_now;
    perform _keep_reservations(p_provisioner_id, p_now);
    for v in
        select reservation.workspace_id, reservation.labels, array_agg(boot order by boot.number desc) as boots
        from _boots(p_provisioner_id) boot
        cross join lateral (select * from _runner_reservation where id = boot.intended_reservation_id offset 0) reservation
        group by reservation.workspace_id, reservation.labels
    loop
        perform _detach(boot, p_now)
        from unnest(v.boots[:_excess_units(p_provisioner_id, v.workspace_id, v.labels)]) boot;  -- the latest become spare
    end loop;
end $$;

-- No job waits for a boot beside an idle machine that fits it. The poll then adopts that one.
create or replace function _prefer_idle(p_provisioner_id uuid, p_idle _template[], p_now timestamptz) returns void
language plpgsql as $$
declare
    v record;
begin
    for v in
        select boot, (select labels from _runner_reservation where id = boot.intended_reservation_id) as labels
        from _boots(p_provisioner_id) boot where _is_in_force(boot.intended_reservation_id, p_now)
        order by boot.number desc
    loop
        if _free_slots(p_idle, v.labels) > 0 then
            p_idle := _draw_slots(p_idle, v.labels, 1);
            perform _detach(v.boot, p_now);
        end if;
    end loop;
end $$;
