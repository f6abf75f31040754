-- The demand poll. One call is one pass; the service does the waiting.

-- In the order in which slots are drawn: the most specialised machines are kept for last.
create or replace function _templates(p_templates jsonb, p_barred text[]) returns _template[]
language plpgsql immutable as $$
begin
    return array(
        select row(labels, slots)::_template from (
            select _label_set(template -> 'labels', p_barred) as labels, (template -> 'available_slots')::bigint as slots,
                template ->> 'template_key' as key, nth
            from jsonb_array_elements(p_templates) with ordinality given (template, nth)) normalised
        where labels <> '{}' order by cardinality(labels), key collate "C", nth);
end $$;

-- Null if no template matches.
create or replace function _free_slots(p_templates _template[], p_labels text[]) returns bigint
language plpgsql immutable as $$
begin
    return (select sum(slots) from unnest(p_templates) where labels @> p_labels);
end $$;

create or replace function _draw_slots(p_templates _template[], p_labels text[], p_count bigint)
returns _template[] language plpgsql immutable as $$
declare
    v_template _template;
    v_taken bigint;
begin
    for i in 1 .. cardinality(p_templates) loop
        exit when p_count <= 0;
        v_template := p_templates[i];
        continue when not v_template.labels @> p_labels;
        v_taken := least(v_template.slots, p_count);
        v_template.slots := v_template.slots - v_taken;
        p_templates[i] := v_template;
        p_count := p_count - v_taken;
    end loop;
    return p_templates;
end $$;

create or replace function _idle_instances(p_provisioner_id uuid, p_now timestamptz) returns setof _instance
language sql stable as $$
    select * from _instance
    where provisioner_id = p_provisioner_id and closed_at is null and state = 'running'
        and provider_runner_id is not null and control_until > p_now and session_id is null
        and released_at is null and (workspace_id is null or reservation_id is not null)
        and not _is_in_force(intended_reservation_id, p_now) and not _is_in_force(reservation_id, p_now)
$$;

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

-- Binds up to p_count idle runners, oldest first, and returns how many.
create or replace function _adopt(
    p_provisioner_id uuid, p_workspace_id uuid, p_labels text[], p_count bigint, p_now timestamptz
) returns bigint language plpgsql as $$
declare
    v_ids uuid[] := array(
        select id from _idle_instances(p_provisioner_id, p_now) where labels @> p_labels
        order by number limit p_count);
begin
    if v_ids <> '{}' then
        perform _bind(v_ids, _new_reservation(
            p_provisioner_id, p_workspace_id, p_labels, 'bound', cardinality(v_ids), p_now, '60 seconds'), p_now);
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

-- What the workspace's own provisioners offer. They go before the installation's.
create or replace function _own_templates(p_workspace_id uuid, p_now timestamptz) returns _template[]
language plpgsql stable as $$
begin
    return array(
        select offered from _advertisement advertised join _token t on t.id = advertised.provisioner_id,
            unnest(_templates(advertised.templates, _barred_labels(t))) offered
        where advertised.workspace_id = p_workspace_id and advertised.advertised_at > p_now - interval '120 seconds'
            and _token_status(t, p_now) = 'active');
end $$;

-- What a provisioner can do something about, workspace by workspace. Room under a limit is not set
-- aside for label sets that it cannot serve, or jobs that nobody serves would starve the rest.
create or replace function _servable_demand(
    p_token _token, p_workspaces _workspace[], p_templates _template[], p_now timestamptz
) returns _need[] language plpgsql stable as $$
declare
    v_supply _template[] := p_templates || array(
        select row(labels, count(*))::_template from _idle_instances(p_token.id, p_now) group by labels);
    v_names text[] := array(select name from unnest(p_workspaces));
    v_lanes _demand_lane[] := array(
        select row(workspace, labels, queued, reserved, oldest_at, urgency,
            case when taken = '{}' or _free_slots(taken, labels) is null then _free_slots(v_supply, labels) > 0 end,
            limits)::_demand_lane
        from (
            select name, case when p_token.workspace_id is null then _own_templates(id, p_now) else '{}' end as taken
            from unnest(p_workspaces) offset 0) served,
            lateral (select * from _demand_lanes where workspace = served.name offset 0) n
        order by urgency);
begin
    if exists (select from unnest(v_lanes) where limits is not null) then
        -- Other workspaces' runners are on their way to the same slots.
        v_lanes := array(
            select row(n.workspace, n.labels, n.queued, n.reserved, n.oldest_at, n.urgency, null, n.limits)
                ::_demand_lane
            from (
                select name from (select distinct workspace_id from _reserved) reserving
                join _workspace on id = reserving.workspace_id where name <> all(v_names) offset 0) other,
                lateral (select * from _demand_lanes where workspace = other.name offset 0) n
            where n.reserved > 0) || v_lanes;
    end if;
    return array(
        select row(p_workspaces[place].id, labels, queued, admissible, reserved, oldest_at)::_need
        from _admissible(v_lanes), array_position(v_names, workspace) place
        where matched order by place, urgency, labels);
end $$;

-- Goes once through the needs, and spends at most p_share of the budget on each workspace.
create or replace function _allocate(
    p_provisioner_id uuid, inout sweep _sweep, p_share bigint, p_ttl interval, p_now timestamptz
) language plpgsql as $$
declare
    v_any_idle boolean := exists (select from _idle_instances(p_provisioner_id, p_now));
    v_needs _need[] := sweep.needs;
    v_share bigint;
    v_slots bigint;
    v_adopted bigint;
    v_launched bigint;
    v_need _need;
begin
    for i in 1 .. cardinality(v_needs) loop
        if v_need.workspace_id is distinct from v_needs[i].workspace_id then
            v_share := least(p_share, sweep.budget);
        end if;
        v_need := v_needs[i];
        v_adopted := 0;
        if v_any_idle and v_need.admissible > v_need.reserved then
            -- Whatever the slots and the budget: a pool warmed to its limit has none of either.
            v_adopted := _adopt(p_provisioner_id, v_need.workspace_id, v_need.labels,
                v_need.admissible - v_need.reserved, p_now);
        end if;
        v_slots := case when v_share > 0 then coalesce(_free_slots(sweep.templates, v_need.labels), 0) else 0 end;
        v_launched := greatest(least(v_need.admissible - v_need.reserved, v_slots, v_share) - v_adopted, 0);
        if v_launched > 0 then
            update _runner_reservation set granted = granted + v_launched, units = units + v_launched
            where id = (
                select id from _runner_reservation
                where workspace_id = v_need.workspace_id and ended_at is null and expires_at = p_now + p_ttl
                    and labels = v_need.labels and id = any(sweep.launched));
            if not found then
                sweep.launched := sweep.launched || _new_reservation(
                    p_provisioner_id, v_need.workspace_id, v_need.labels, 'launch', v_launched, p_now, p_ttl);
            end if;
            sweep.templates := _draw_slots(sweep.templates, v_need.labels, v_launched);
        end if;
        v_share := greatest(v_share - v_adopted - v_launched, 0);
        sweep.budget := greatest(sweep.budget - v_adopted - v_launched, 0);
        sweep.units := sweep.units + v_adopted + v_launched;
        sweep.held_back := sweep.held_back or (v_need.admissible < v_need.queued and v_slots > 0);
        v_need.reserved := v_need.reserved + v_adopted + v_launched;
        v_needs[i] := v_need;
    end loop;
    sweep.needs := v_needs;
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
    provisioner uuid, templates jsonb, max_reservations integer, reservation_ttl_seconds bigint default 60
) returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_token _token := _lock_provisioner(provisioner);
    v_now timestamptz := _now();
    v_ttl interval := least(reservation_ttl_seconds, 600) * interval '1 second';
    v_sweep _sweep := row(_templates(templates, _barred_labels(v_token)), max_reservations, '{}', 0, '{}', false);
    v_can_launch boolean := max_reservations > 0 and coalesce(_free_slots(v_sweep.templates, '{}'), 0) > 0;
    v_workspaces _workspace[];
    v_wake_at timestamptz;
    v_rivals bigint;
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

    v_workspaces := _workspaces_in_need(v_token);
    if v_workspaces <> '{}' then
        -- One lock for all workspaces, because they share resources' slots.
        perform pg_advisory_xact_lock(_lock_key('allocation'));
        v_now := _now();
        for v in
            select reservation.labels, reservation.units - cardinality(_occupants(reservation.id)) as unfilled
            from _runner_reservation reservation
            where reservation.provisioner_id = v_token.id and reservation.ended_at is null
                and reservation.expires_at > v_now
            order by cardinality(reservation.labels) desc, reservation.created_at
        loop
            v_sweep.templates := _draw_slots(v_sweep.templates, v.labels, v.unfilled);
        end loop;
        v_sweep.needs := _servable_demand(v_token, v_workspaces, v_sweep.templates, v_now);
        -- Each workspace is offered an equal share before any may take what is left.
        select count(distinct workspace_id) into v_rivals from unnest(v_sweep.needs) where admissible > reserved;
        if v_rivals > 1 then
            v_sweep := _allocate(v_token.id, v_sweep, ceil(
                least(v_sweep.budget, _free_slots(v_sweep.templates, '{}'))::numeric / v_rivals)::bigint, v_ttl, v_now);
        end if;
        v_sweep := _allocate(v_token.id, v_sweep, v_sweep.budget, v_ttl, v_now);
        v_wake_at := least(case when v_sweep.held_back then v_now + interval '1 second' end, (
            select min(reservation.expires_at) from unnest(v_workspaces) needy
            join _runner_reservation reservation on reservation.workspace_id = needy.id
            where reservation.ended_at is null and reservation.expires_at > v_now));
    end if;

    v := _terminations(v_token.id, v_now);
    return jsonb_strip_nulls(jsonb_build_object(
        'stats', array(
            select jsonb_build_object(
                'workspace_id', case when v_token.workspace_id is null then workspace_id end, 'labels', labels,
                'queued', queued, 'reserved', reserved, 'oldest_queued_at', _wire_time(coalesce(oldest_at, v_now)))
            from unnest(v_sweep.needs) where v_token.workspace_id is not null or max_reservations > 0),
        'reservations', array(
            select jsonb_build_object(
                'reservation_id', reservation.id,
                'workspace_id', case when v_token.workspace_id is null then reservation.workspace_id end,
                'labels', reservation.labels, 'count', reservation.units, 'expires_at', _wire_time(reservation.expires_at))
            from unnest(v_sweep.launched) with ordinality made (id, nth) join _runner_reservation reservation using (id)
            order by nth),
        'newly_reserved_count', nullif(v_sweep.units, 0),
        'terminate_provider_runner_ids', v.ids,
        'ready', not v_can_launch or v_sweep.units > 0 or v.urgent,
        'held_back', v_sweep.held_back,
        'wake_in', _seconds_until(v_wake_at)));
end $$;
comment on function poll_demand is
    'One pass of a provisioner''s demand poll: adopts idle runners and reserves launches. Besides the '
    'protocol''s answer it has `ready`, false if the poll should wait, `held_back` and `wake_in`.';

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
