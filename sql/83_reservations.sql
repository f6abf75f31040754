-- The demand poll. One call is one pass; the service does the waiting.

-- In the order in which slots are drawn: the most specialised machines are kept for last.
create or replace function _templates(p_templates jsonb, p_barred text[]) returns _template[]
language plpgsql immutable as $$
begin
    return array(
        select row(labels, slots)::_template from (
            select _label_set(t -> 'labels', p_barred) as labels, (t -> 'available_slots')::bigint as slots,
                t ->> 'template_key' as key, n
            from jsonb_array_elements(p_templates) with ordinality given (t, n)) normalised
        where labels <> '{}' order by cardinality(labels), key collate "C", n);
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
    t _template;
    v_taken bigint;
begin
    for i in 1 .. cardinality(p_templates) loop
        exit when p_count <= 0;
        t := p_templates[i];
        continue when not t.labels @> p_labels;
        v_taken := least(t.slots, p_count);
        t.slots := t.slots - v_taken;
        p_templates[i] := t;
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

-- What a provisioner can do something about, in one workspace. Room under a limit is not set aside
-- for label sets that it cannot serve, or jobs that nobody serves would starve the rest.
create or replace function _servable_demand(p _token, k _workspace, p_templates _template[], p_now timestamptz)
returns table (labels text[], queued bigint, admissible bigint, reserved bigint, oldest_at timestamptz)
language plpgsql stable as $$
#variable_conflict use_column
declare
    v_idle _template[] := array(
        select row(labels, count(*))::_template from _idle_instances(p.id, p_now) group by labels);
    v_taken _template[] := '{}';  -- the workspace's own provisioners go before the installation's
    v_lanes _demand_lane[];
begin
    if p.workspace_id is null then
        v_taken := array(
            select offered from _advertisement a join _token t on t.id = a.provisioner_id,
                unnest(_templates(a.templates, _barred_labels(t))) offered
            where a.workspace_id = k.id and a.advertised_at > p_now - interval '120 seconds'
                and _token_status(t, p_now) = 'active');
    end if;
    v_lanes := array(
        select row(workspace, labels, queued, reserved, oldest_at, urgency,
            _free_slots(v_taken, labels) is null and _free_slots(p_templates || v_idle, labels) > 0,
            limits)::_demand_lane
        from _demand_lanes where workspace = k.name order by urgency);
    if exists (select from unnest(v_lanes) where limits is not null) then
        -- Other workspaces' runners are on their way to the same slots.
        v_lanes := array(
            select row(n.workspace, n.labels, n.queued, n.reserved, n.oldest_at, n.urgency, false, n.limits)
                ::_demand_lane
            from (select distinct workspace_id from _reserved where workspace_id <> k.id) v
            join _workspace other on other.id = v.workspace_id,
            lateral (select * from _demand_lanes where workspace = other.name offset 0) n
            where n.reserved > 0) || v_lanes;
    end if;
    return query
    select labels, queued, admissible, reserved, oldest_at from _admissible(v_lanes)
    where workspace = k.name and _free_slots(p_templates, labels) is not null
        and _free_slots(v_taken, labels) is null
    order by urgency, labels;
end $$;

-- Reserves for one workspace, spending at most p_share of the budget.
create or replace function _allocate(
    p _token, k _workspace, inout s _sweep, p_share bigint, p_ttl interval, p_now timestamptz
) language plpgsql as $$
declare
    v_any_idle boolean := exists (select from _idle_instances(p.id, p_now));
    v_stats jsonb[] := '{}';
    v_slots bigint;
    v_adopted bigint;
    v_launched bigint;
    d record;
begin
    for d in select * from _servable_demand(p, k, s.templates, p_now) loop
        v_slots := _free_slots(s.templates, d.labels);
        v_adopted := 0;
        if v_any_idle and d.admissible > d.reserved then
            -- Whatever the slots and the budget: a pool warmed to its limit has none of either.
            v_adopted := _adopt(p.id, k.id, d.labels, d.admissible - d.reserved, p_now);
        end if;
        v_launched := greatest(least(d.admissible - d.reserved, v_slots, p_share) - v_adopted, 0);
        if v_launched > 0 then
            update _runner_reservation set granted = granted + v_launched, units = units + v_launched
            where id = any(s.launched) and workspace_id = k.id and labels = d.labels;
            if not found then
                s.launched := s.launched
                    || _new_reservation(p.id, k.id, d.labels, 'launch', v_launched, p_now, p_ttl);
            end if;
            s.templates := _draw_slots(s.templates, d.labels, v_launched);
        end if;
        p_share := greatest(p_share - v_adopted - v_launched, 0);
        s.budget := greatest(s.budget - v_adopted - v_launched, 0);
        s.units := s.units + v_adopted + v_launched;
        s.held_back := s.held_back or (d.admissible < d.queued and v_slots > 0);
        v_stats := v_stats || jsonb_strip_nulls(jsonb_build_object(
            'workspace_id', case when p.workspace_id is null then k.id end, 'labels', d.labels,
            'queued', d.queued, 'reserved', d.reserved + v_adopted + v_launched,
            'oldest_queued_at', _wire_time(coalesce(d.oldest_at, p_now))));
    end loop;
    s.stats := s.stats || jsonb_build_object(k.id, v_stats);
end $$;

-- Those that the provisioner may serve and that have jobs waiting, the longest waiting first.
create or replace function _workspaces_in_need(p _token) returns _workspace[]
language plpgsql as $$
declare
    v_allowed text[];
begin
    if p.workspace_id is not null then
        return array(
            select k from _workspace k where id = p.workspace_id and state = 'active'
                and (exists (select from _lane where shape ? 'labels' and tenant = k.name)
                    or exists (select from _arrival where shape ? 'labels' and shape ->> 'tenant' = k.name)));
    end if;
    select installation_workspaces into v_allowed from _runner_settings;
    return array(
        select k from (
            select coalesce((select k from _workspace k where name = workspace), _ensure_workspace(workspace)) as k,
                oldest_at
            from (
                select workspace, min(oldest_at) as oldest_at from _labelled_lanes
                where array[workspace, '*'] && v_allowed group by workspace order by workspace) waiting
            offset 0) named
        where (k).state = 'active' order by oldest_at, (k).id);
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
            select id, provider_runner_id, told_to_terminate_at, _reason_to_terminate(i, p_now) as reason
            from _instance i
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
    p _token := _lock_provisioner(provisioner);
    v_now timestamptz := _now();
    v_ttl interval := least(reservation_ttl_seconds, 600) * interval '1 second';
    s _sweep := row(_templates(templates, _barred_labels(p)), max_reservations, '{}', 0, '{}', false);
    v_can_launch boolean := max_reservations > 0 and coalesce(_free_slots(s.templates, '{}'), 0) > 0;
    v_workspaces _workspace[];
    v_wake_at timestamptz;
    v_share bigint;
    v record;
    k _workspace;
begin
    if _token_status(p, v_now) <> 'active' then
        return _refused('provisioner-token-' || _token_status(p, v_now));
    elsif p.workspace_id is null and (select installation_workspaces = '{}' from _runner_settings) then
        return _refused('forbidden');
    end if;
    if not exists (
        select from _advertisement a where a.provisioner_id = p.id and a.templates = templates
            and a.advertised_at > v_now - interval '10 seconds')
    then
        insert into _advertisement values (p.id, p.workspace_id, templates, v_now)
        on conflict (provisioner_id) do update set templates = excluded.templates, advertised_at = v_now;
    end if;

    v_workspaces := _workspaces_in_need(p);
    if v_workspaces <> '{}' then
        -- One lock for all workspaces, because they share resources' slots.
        perform pg_advisory_xact_lock(_lock_key('allocation'));
        v_now := _now();
        for v in
            select x.labels, x.units - cardinality(_occupants(x.id)) as unfilled from _runner_reservation x
            where x.provisioner_id = p.id and x.ended_at is null and x.expires_at > v_now
            order by cardinality(x.labels) desc, x.created_at
        loop
            s.templates := _draw_slots(s.templates, v.labels, v.unfilled);
        end loop;
        -- Each workspace is offered an equal share before any may take what is left.
        v_share := ceil(least(s.budget, _free_slots(s.templates, '{}'))::numeric / cardinality(v_workspaces));
        for round in 1 .. least(cardinality(v_workspaces), 2) loop
            foreach k in array v_workspaces loop
                exit when p.workspace_id is null and s.budget = 0
                    and (round = 2 or not exists (select from _idle_instances(p.id, v_now)));
                s := _allocate(p, k, s, least(s.budget, case
                    when round = 1 and cardinality(v_workspaces) > 1 then v_share end), v_ttl, v_now);
            end loop;
            exit when s.units = 0;
        end loop;
        v_wake_at := least(case when s.held_back then v_now + interval '1 second' end, (
            select min(x.expires_at) from unnest(v_workspaces) w join _runner_reservation x on x.workspace_id = w.id
            where x.ended_at is null and x.expires_at > v_now));
    end if;

    v := _terminations(p.id, v_now);
    return jsonb_strip_nulls(jsonb_build_object(
        'stats', array(
            select stat from unnest(v_workspaces) w, jsonb_array_elements(s.stats -> w.id::text) stat),
        'reservations', array(
            select jsonb_build_object(
                'reservation_id', x.id, 'workspace_id', case when p.workspace_id is null then x.workspace_id end,
                'labels', x.labels, 'count', x.units, 'expires_at', _wire_time(x.expires_at))
            from unnest(s.launched) with ordinality made (id, n) join _runner_reservation x using (id) order by n),
        'newly_reserved_count', nullif(s.units, 0),
        'terminate_provider_runner_ids', v.ids,
        'ready', not v_can_launch or s.units > 0 or v.urgent,
        'held_back', s.held_back,
        'wake_in', _seconds_until(v_wake_at)));
end $$;
comment on function poll_demand is
    'One pass of a provisioner''s demand poll: adopts idle runners and reserves launches. Besides the '
    'protocol''s answer it has `ready`, false if the poll should wait, `held_back` and `wake_in`.';

create or replace function withdraw_reservations(provisioner uuid, ids uuid[]) returns void
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
begin
    perform _lock_provisioner(provisioner);
    perform _end_reservation(v.id, 'withdrawn', _now()), _signal_demand(k.name, to_jsonb(v.labels))
    from _runner_reservation v join _workspace k on k.id = v.workspace_id
    where v.id = any(ids) and v.provisioner_id = provisioner and v.kind = 'launch' and v.ended_at is null;
end $$;
comment on function withdraw_reservations is 'Takes back launch reservations that never reached their provisioner.';
