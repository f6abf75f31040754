-- Who gets a poll's machines. Nothing here writes.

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

-- The lanes of these workspaces, the most urgent first. `wanted` is null for one that the
-- provisioner does not serve.
create or replace function _servable_lanes(
    p_token _token, p_workspaces _workspace[], p_offered _template[], p_now timestamptz
) returns _demand_lane[] language plpgsql stable as $$
declare
    v_lanes _demand_lane[] := array(
        select row(workspace, labels, queued, reserved, oldest_at, urgency,
            case when taken = '{}' or _free_slots(taken, labels) is null then _free_slots(p_offered, labels) > 0 end,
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
                join _workspace on id = reserving.workspace_id
                where name <> all(array(select name from unnest(p_workspaces))) offset 0) other,
                lateral (select * from _demand_lanes where workspace = other.name offset 0) n
            where n.reserved > 0) || v_lanes;
    end if;
    return v_lanes;
end $$;

-- Whether one kind of machine could serve both label sets.
create or replace function _compete(p_offered _template[], p_labels text[], p_others text[]) returns boolean
language plpgsql immutable as $$
begin
    return p_labels = p_others or _free_slots(p_offered, p_labels || p_others) is not null;
end $$;

-- Puts the lanes in the order in which a shared fleet serves them: first the workspace that holds
-- the fewest machines, then the one that was served longest ago. Only machines that could serve the
-- lane count, or a workspace with many of one kind would never get one of another.
create or replace function _line_up(
    inout lanes _demand_lane[], p_workspaces _workspace[], p_offered _template[], out standings _standing[]
) language plpgsql stable as $$
declare
    v_places jsonb := (select jsonb_object_agg(name, ordinality) from unnest(p_workspaces) with ordinality);
    v_holdings jsonb := (
        select jsonb_object_agg(workspace_id, holdings) from (
            select held.workspace_id, jsonb_agg(jsonb_build_object('labels', labels, 'count', count)) as holdings
            from _machines_held held join _token t on t.id = held.provisioner_id
            where t.workspace_id is null group by held.workspace_id) each_workspace);
begin
    select coalesce(array_agg(lane order by held, served, place, nth), '{}'),
        coalesce(array_agg(row(place, held, room)::_standing order by held, served, place, nth), '{}')
    into lanes, standings
    from (
        select row(workspace, labels, queued, reserved, oldest_at, urgency, wanted, limits)::_demand_lane as lane,
            ordinality as nth, place, counted.held, (p_workspaces[place]).max_machines - counted.total as room, (
                select coalesce(max(number), 0) from _served
                where workspace_id = (p_workspaces[place]).id and wanted
                    and _compete(p_offered, listed.labels, _served.labels)) as served
        from unnest(lanes) with ordinality listed
        cross join lateral (select (v_places -> workspace)::integer as place) placed
        cross join lateral (
            select coalesce(sum(count), 0) as total,
                coalesce(sum(count) filter (where _compete(p_offered, listed.labels, holding.labels)), 0) as held
            from jsonb_to_recordset(v_holdings -> (p_workspaces[place]).id::text) holding (labels text[], count bigint)
        ) counted offset 0) ranked;
end $$;

-- Takes up to p_count machines off the supply: idle ones, then those that are booting, then new ones.
create or replace function _draw(
    inout supply _supply, p_labels text[], p_count bigint, out idle bigint, out boots bigint, out launches bigint
) language plpgsql immutable as $$
begin
    -- Whatever the slots and the budget: a pool warmed to its limit has none of either.
    idle := least(p_count, coalesce(_free_slots(supply.idle, p_labels), 0));
    -- A larger kind of machine may take hours to boot, so no job waits for one while a smaller has room.
    boots := case when supply.boots = '{}' then 0 else least(p_count - idle, (
        select coalesce(sum(boot.slots), 0) from unnest(supply.boots) boot where boot.labels @> p_labels and not exists (
            select from unnest(supply.templates) smaller
            where smaller.labels @> p_labels and smaller.slots > 0
                and cardinality(smaller.labels) < cardinality(boot.labels)))) end;
    launches := greatest(
        least(p_count, coalesce(_free_slots(supply.templates, p_labels), 0), supply.budget) - idle - boots, 0);
    supply := row(_draw_slots(supply.idle, p_labels, idle), _draw_slots(supply.boots, p_labels, boots),
        _draw_slots(supply.templates, p_labels, launches), greatest(supply.budget - idle - boots - launches, 0));
end $$;

-- Hands out the supply, as far as limits and caps allow. Among rivals it goes one machine at a time, to
-- whoever then holds the fewest, and so does the room under the limits that they share.
-- A row is a grant to a lane, or says that a limit or a cap held the lane back.
create or replace function _share_out(p_lanes _demand_lane[], p_standings _standing[], p_supply _supply)
returns table (lane_no integer, idle bigint, boots bigint, launches bigint, held_back boolean)
language plpgsql immutable as $$
declare
    v record := _cover(p_lanes);
    v_covered bigint[] := v.counts;
    v_used jsonb := v.used;
    v_open integer[] := array(
        select ordinality from unnest(p_lanes) with ordinality where wanted and queued > v_covered[ordinality]);
    v_rivals boolean := (select count(distinct (p_standings[place]).workspace_no) > 1 from unnest(v_open) place);
    v_given bigint[] := array_fill(0, array[cardinality(p_lanes)]);  -- to each workspace
    v_still_open integer[];
    v_level bigint;
    v_count bigint;
    v_standing _standing;
    n _demand_lane;
begin
    while v_open <> '{}' loop
        v_level := (
            select min((p_standings[place]).held + coalesce(v_given[(p_standings[place]).workspace_no], 0))
            from unnest(v_open) place);
        v_still_open := '{}';
        foreach lane_no in array v_open loop
            v_standing := coalesce(p_standings[lane_no], row(1, 0, null)::_standing);
            if v_rivals and v_standing.held + coalesce(v_given[v_standing.workspace_no], 0) > v_level then
                v_still_open := v_still_open || lane_no;
                continue;
            end if;
            n := p_lanes[lane_no];
            v_count := least(n.queued - v_covered[lane_no], case when v_rivals then 1 end);
            v := _draw(p_supply, n.labels, _fitting(
                n.limits, v_used, least(v_count, v_standing.room - coalesce(v_given[v_standing.workspace_no], 0))));
            idle := v.idle;
            boots := v.boots;
            launches := v.launches;
            p_supply := v.supply;
            held_back := idle + boots + launches < v_count and (n.limits is not null or v_standing.room is not null);
            v_count := idle + boots + launches;
            if v_count > 0 then
                v_covered[lane_no] := v_covered[lane_no] + v_count;
                v_given[v_standing.workspace_no] := coalesce(v_given[v_standing.workspace_no], 0) + v_count;
                v_used := _with_use(n.limits, v_used, v_count);
                if v_rivals and v_covered[lane_no] < n.queued then
                    v_still_open := v_still_open || lane_no;
                end if;
            end if;
            if v_count > 0 or held_back then
                return next;
            end if;
        end loop;
        v_open := v_still_open;
    end loop;
end $$;
