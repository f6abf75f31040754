-- The demand poll. One call is one pass; the service does the waiting.

create or replace function _idle_instances(p_provisioner_id uuid, p_now timestamptz) returns setof _instance
language sql stable as $$
    select * from _instance
    where provisioner_id = p_provisioner_id and closed_at is null and state = 'running'
        and provider_runner_id is not null and control_until > p_now and session_id is null
        and released_at is null and (workspace_id is null or reservation_id is not null) and silent_at > p_now
        and not _is_in_force(intended_reservation_id, p_now) and not _is_in_force(reservation_id, p_now)
$$;

create or replace function _idle_supply(p_provisioner_id uuid, p_now timestamptz) returns _template[]
language plpgsql stable as $$
begin
    return array(
        select row(labels, count(*))::_template from _idle_instances(p_provisioner_id, p_now)
        group by labels order by cardinality(labels), min(number));
end $$;

create or replace function _new_reservation(
    p_provisioner_id uuid, p_workspace_id uuid, p_labels text[], p_kind text, p_count bigint,
    p_now timestamptz, p_ttl interval
) returns uuid language sql as $$
    insert into _runner_reservation (id, provisioner_id, workspace_id, labels, kind, granted, units, created_at, expires_at)
    values (
        gen_random_uuid(), p_provisioner_id, p_workspace_id, p_labels, p_kind, p_count, p_count, p_now,
        p_now + p_ttl)
    returning id
$$;

-- Binds up to p_count idle runners, the plainest and then the oldest first, and returns how many.
create or replace function _adopt(
    p_provisioner_id uuid, p_workspace_id uuid, p_labels text[], p_count bigint, p_now timestamptz
) returns bigint language plpgsql as $$
declare
    v_ids uuid[] := array(
        select id from _idle_instances(p_provisioner_id, p_now) where labels @> p_labels
        order by cardinality(labels), number limit p_count);
begin
    if v_ids <> '{}' then
        perform _bind(v_ids, _new_reservation(
            p_provisioner_id, p_workspace_id, p_labels, 'bound', cardinality(v_ids), p_now, '60 seconds'), p_now);
        -- One that is alive is waiting for just this.
        update _instance set silent_at = least(silent_at,
            p_now + case when presence is null then interval '15 seconds' else interval '5 seconds' end)
        where id = any(v_ids);
    end if;
    return cardinality(v_ids);
end $$;

create or replace function _bind(p_instance_ids uuid[], p_reservation_id uuid, p_now timestamptz)
returns void language plpgsql as $$
begin
    update _instance set
        workspace_id = (select workspace_id from _runner_reservation where id = p_reservation_id),
        reservation_id = p_reservation_id, intended_reservation_id = null, assigned_at = p_now,
        updated_at = p_now
    where id = any(p_instance_ids);
    perform _revoke_issued(id, 'activation'), _signal_instance(id) from unnest(p_instance_ids) id;
end $$;

-- For a provisioner that has recorded every machine that it is going to.
create or replace function _drop_vacancies(p_provisioner_id uuid, p_now timestamptz) returns void
language plpgsql as $$
begin
    perform _drop_units(id, vacant, p_now) from (
        select id, _vacancies(id, p_provisioner_id, p_now) as vacant from _runner_reservation
        where provisioner_id = p_provisioner_id and ended_at is null offset 0) unended
    where vacant > 0;
end $$;

-- Those that the provisioner may serve and that have jobs waiting, the longest waiting first.
create or replace function _workspaces_in_need(p_token _token) returns _workspace[]
language plpgsql as $$
declare
    v_allowed text[];
begin
    if p_token.workspace_id is not null then
        return array(
            select _workspace from _workspace where id = p_token.workspace_id and state = 'active'
                and (exists (select from _lane where shape ? 'labels' and tenant = _workspace.name)
                    or exists (select from _arrival where shape ? 'labels' and shape ->> 'tenant' = _workspace.name)));
    end if;
    select installation_workspaces into v_allowed from _runner_settings;
    return array(
        select needy from (
            select coalesce((select _workspace from _workspace where name = workspace),
                _ensure_workspace(workspace)) as needy,
                oldest_at
            from (
                select workspace, min(oldest_at) as oldest_at from _labelled_lanes
                where array[workspace, '*'] && v_allowed group by workspace order by workspace) waiting
            offset 0) named
        where (needy).state = 'active' order by oldest_at, (needy).id);
end $$;

-- Shares the provisioner's machines among the workspaces, and records that as reservations.
create or replace function _reserve(
    t _token, p_workspaces _workspace[], p_templates jsonb, p_budget integer, p_ttl interval, p_now timestamptz,
    out lanes _demand_lane[], out launched uuid[], out granted jsonb, out units bigint, out held_back boolean
) language plpgsql as $$
declare
    v_supply _supply := row(_idle_supply(t.id, p_now), '{}', _templates(p_templates, _barred_labels(t)), p_budget);
    v_count bigint;
    v record;
begin
    if v_supply.idle <> '{}' then
        perform _prefer_idle(t.id, v_supply.idle, p_now);
    end if;
    v_supply.boots := array(
        select row(labels, count(*))::_template from _spare_boots(t.id, p_templates, p_now)
        group by labels order by cardinality(labels), min(number));
    for v in
        select labels, reservation.units - cardinality(_occupants(id)) as unfilled from _runner_reservation reservation
        where provisioner_id = t.id and ended_at is null and expires_at > p_now
        order by cardinality(labels) desc, created_at
    loop
        v_supply.templates := _draw_slots(v_supply.templates, v.labels, v.unfilled);
    end loop;
    lanes := _servable_lanes(t, p_workspaces, v_supply.templates || v_supply.idle || v_supply.boots, p_now);

    launched := '{}';
    granted := '{}';
    units := 0;
    held_back := false;
    for v in
        select (select id from _workspace where name = (lanes[lane_no]).workspace) as workspace_id,
            (lanes[lane_no]).workspace, (lanes[lane_no]).labels, sum(idle)::bigint as idle, sum(boots)::bigint as boots,
            sum(launches)::bigint as launches, bool_or(shared.held_back) as held_back
        from unnest(_share_out(_without_slow_boots(lanes, p_now),
            case when t.workspace_id is null then _standings(p_workspaces, v_supply.templates) end, v_supply))
            with ordinality shared
        group by 1, 2, 3 order by max(ordinality) filter (where idle + boots + launches > 0)
    loop
        held_back := held_back or v.held_back;
        v_count := v.launches
            + case when v.idle = 0 then 0 else _adopt(t.id, v.workspace_id, v.labels, v.idle, p_now) end
            + case when v.boots = 0 then 0 else _adopt_boots(t.id, p_templates, v.workspace_id, v.labels, v.boots, p_now) end;
        continue when v_count = 0;
        if v.launches > 0 then
            launched := launched || _new_reservation(t.id, v.workspace_id, v.labels, 'launch', v.launches, p_now, p_ttl);
        end if;
        units := units + v_count;
        granted := granted || jsonb_build_object(format('%s/%s', v.labels, v.workspace), v_count);
        if t.workspace_id is null then
            insert into _served
            values (v.workspace_id, _as_uuid(_kind_for(v_supply, v.labels)::text), nextval('_served_number'), p_now)
            on conflict (workspace_id, kind) do update set number = excluded.number, served_at = p_now;
        end if;
    end loop;
end $$;

-- The machines to stop. `urgent` says that the poll should not go on waiting.
create or replace function _terminations(p_provisioner_id uuid, p_now timestamptz, out ids text[], out urgent boolean)
language plpgsql as $$
declare
    v record;
begin
    ids := '{}';
    urgent := false;
    for v in
        select * from (
            select id, provider_runner_id, told_to_terminate_at, _reason_to_terminate(_instance, p_now) as reason
            from _instance
            where provisioner_id = p_provisioner_id and closed_at is null and provider_runner_id is not null
            offset 0) judged
        where reason is not null order by provider_runner_id collate "C" limit 1000
    loop
        ids := ids || v.provider_runner_id;
        urgent := urgent or v.reason = 'cancelled' or v.told_to_terminate_at is null;
        if v.told_to_terminate_at is null then
            update _instance set told_to_terminate_at = p_now where id = v.id;
            if v.reason = 'never_activated' then
                perform _release_unit(v.id, p_now);  -- so that it cannot be adopted on its way out
            end if;
        end if;
    end loop;
end $$;

create or replace function poll_demand(
    provisioner uuid, templates jsonb, max_reservations integer, reservation_ttl_seconds bigint default 60,
    release_unfilled boolean default false
) returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_token _token := _lock_provisioner(provisioner);
    v_now timestamptz := _now();
    v_answer jsonb := '{"stats": [], "reservations": [], "held_back": false}';
    v_workspaces _workspace[];
    v_wake_at timestamptz;
    v record;
begin
    if _token_status(v_token, v_now) <> 'active' then
        return _refused('provisioner-token-' || _token_status(v_token, v_now));
    elsif v_token.workspace_id is null and (select installation_workspaces = '{}' from _runner_settings) then
        return _refused('forbidden');
    end if;
    if not exists (
        select from _advertisement advertised
        where advertised.provisioner_id = v_token.id and advertised.templates = templates
            and advertised.advertised_at > v_now - interval '10 seconds')
    then
        insert into _advertisement values (v_token.id, v_token.workspace_id, templates, v_now)
        on conflict (provisioner_id) do update set templates = excluded.templates, advertised_at = v_now;
    end if;
    if release_unfilled then
        perform _drop_vacancies(v_token.id, v_now);
    end if;
    perform _tend_machines(v_token.id, v_now);

    v_workspaces := _workspaces_in_need(v_token);
    if v_workspaces <> '{}' then
        -- One lock for all workspaces, because they share resources' slots.
        perform pg_advisory_xact_lock(_lock_key('allocation'));
        v_now := _now();
        v := _reserve(v_token, v_workspaces, templates, max_reservations,
            least(reservation_ttl_seconds, 600) * interval '1 second', v_now);
        v_answer := jsonb_build_object(
            'stats', array(
                select jsonb_build_object(
                    'workspace_id', case when v_token.workspace_id is null then needy.id end, 'labels', labels,
                    'queued', sum(queued), 'oldest_queued_at', _wire_time(coalesce(min(oldest_at), v_now)),
                    'reserved', max(reserved) + coalesce((v.granted -> format('%s/%s', labels, workspace))::bigint, 0))
                from unnest(v.lanes) join unnest(v_workspaces) with ordinality needy on needy.name = workspace
                where wanted is not null and (v_token.workspace_id is not null or max_reservations > 0)
                group by needy.ordinality, needy.id, workspace, labels order by needy.ordinality, min(urgency), labels),
            'reservations', array(
                select jsonb_build_object(
                    'reservation_id', reservation.id,
                    'workspace_id', case when v_token.workspace_id is null then reservation.workspace_id end,
                    'labels', reservation.labels, 'count', reservation.units, 'expires_at', _wire_time(reservation.expires_at))
                from unnest(v.launched) with ordinality made (id, nth) join _runner_reservation reservation using (id)
                order by nth),
            'newly_reserved_count', nullif(v.units, 0), 'held_back', v.held_back);
        v_wake_at := least(case when v.held_back then v_now + interval '1 second' end, (
            select min(reservation.expires_at) from unnest(v_workspaces) needy
            join _runner_reservation reservation on reservation.workspace_id = needy.id
            where reservation.ended_at is null and reservation.expires_at > v_now));
    end if;

    v := _terminations(v_token.id, v_now);
    return jsonb_strip_nulls(v_answer || jsonb_build_object(
        'terminate_provider_runner_ids', v.ids,
        'ready', v.urgent or v_answer ->> 'newly_reserved_count' is not null or max_reservations = 0
            or coalesce(_free_slots(_templates(templates, _barred_labels(v_token)), '{}'), 0) = 0,
        'wake_in', _seconds_until(least(v_wake_at, (
            select min(due_at) from _instance,
                lateral (select coalesce(noticed_at + interval '10 seconds', silent_at) as due_at) next
            where provisioner_id = v_token.id and closed_at is null and due_at > v_now)))));
end $$;
comment on function poll_demand is
    'One pass of a provisioner''s demand poll: adopts idle runners and reserves launches. Besides the '
    'protocol''s answer it has `ready`, false if the poll should wait, `held_back` and `wake_in`. '
    '`release_unfilled` first gives back the units for which no machine has been recorded.';

create or replace function withdraw_reservations(provisioner uuid, ids uuid[]) returns void
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
begin
    perform _lock_provisioner(provisioner);
    perform _end_reservation(reservation.id, 'withdrawn', _now()),
        _signal_demand(_workspace.name, to_jsonb(reservation.labels))
    from _runner_reservation reservation join _workspace on _workspace.id = reservation.workspace_id
    where reservation.id = any(ids) and reservation.provisioner_id = provisioner and reservation.kind = 'launch'
        and reservation.ended_at is null;
end $$;
comment on function withdraw_reservations is 'Takes back launch reservations that never reached their provisioner.';
