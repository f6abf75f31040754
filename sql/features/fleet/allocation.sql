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
        v_lanes := array(select n from unnest(v_lanes) n order by urgency);
    end if;
    return v_lanes;
end $$;

-- A boot can take days, so after two minutes it holds room only against less urgent jobs. This takes
-- the jobs of such boots out of their lanes, and what they need out of the room of the lanes from there on.
create or replace function _without_slow_boots(inout lanes _demand_lane[], p_now timestamptz)
language plpgsql stable as $$
declare
    v_boots jsonb := (
        select jsonb_object_agg(format('%s/%s', labels, name), count) from (
            select reservation.labels, _workspace.name, count(*) from _runner_reservation reservation
            join _workspace on _workspace.id = reservation.workspace_id
            cross join lateral (select * from _instance where intended_reservation_id = reservation.id offset 0) boot
            where reservation.ended_at is null and reservation.expires_at > p_now and boot.released_at is null
                and boot.boot_by is not null and boot.created_at <= p_now - interval '2 minutes'
                and exists (select from unnest(lanes) where limits is not null)
            group by 1, 2) slow);
    v_left jsonb := v_boots;
    v_used jsonb := '{}';
    v_set text;
    v_count bigint;
    n _demand_lane;
begin
    for i in 1 .. case when v_boots is null then 0 else cardinality(lanes) end loop
        n := lanes[i];
        v_set := format('%s/%s', n.labels, n.workspace);
        v_count := least(n.queued, coalesce((v_left -> v_set)::bigint, 0));
        if v_count > 0 then
            v_left := v_left || jsonb_build_object(v_set, (v_left -> v_set)::bigint - v_count);
            v_used := _with_use(n.limits, v_used, v_count);
        end if;
        n.queued := n.queued - v_count;
        n.reserved := n.reserved - coalesce((v_boots -> v_set)::bigint, 0);
        n.limits := (
            select jsonb_agg(jsonb_build_object('pool', pool, 'cost', cost, 'room', room - coalesce((v_used -> pool)::numeric, 0)))
            from jsonb_to_recordset(n.limits) pools (pool text, room numeric, cost numeric));
        lanes[i] := n;
    end loop;
end $$;

-- A kind of machine is its labels. This is the kind that a job with these labels would get first.
create or replace function _kind_for(p_supply _supply, p_labels text[]) returns text[]
language plpgsql immutable as $$
begin
    return (
        select labels from unnest(p_supply.idle || p_supply.boots || p_supply.templates) with ordinality
        where labels @> p_labels and slots > 0 order by ordinality limit 1);
end $$;

-- For each workspace's name: its id, the room under its cap, and how many shared machines of each kind it holds.
create or replace function _standings(p_workspaces _workspace[], p_templates _template[]) returns jsonb
language plpgsql stable as $$
declare
    v_holdings jsonb := (
        select jsonb_object_agg(workspace_id, jsonb_build_object('total', total, 'held', kinds)) from (
            select workspace_id, sum(count) as total, jsonb_object_agg(kind, count) as kinds from (
                select held.workspace_id, sum(held.count) as count, coalesce(
                    (select labels from unnest(p_templates) where labels @> held.labels limit 1), held.labels)::text as kind
                from _shared_machines held group by 1, 3) each_kind
            group by workspace_id) each_workspace);
begin
    return (
        select jsonb_object_agg(name, jsonb_build_object('id', id, 'place', ordinality, 'held', v_holdings -> id::text -> 'held',
            'room', max_machines - coalesce((v_holdings -> id::text -> 'total')::bigint, 0)))
        from unnest(p_workspaces) with ordinality);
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

-- What each workspace would get if it were alone: its lanes in order, as far as limits and its cap allow.
create or replace function _shares_alone(
    p_lanes _demand_lane[], p_covered bigint[], p_used jsonb, p_standings jsonb, p_supply _supply
) returns _share[] language plpgsql immutable as $$
declare
    v_shares _share[] := '{}';
    v_supply _supply;
    v_used jsonb;
    v_room bigint;
    v_count bigint;
    v record;
    i integer;
    n _demand_lane;
begin
    for i in select ordinality from unnest(p_lanes) with ordinality where wanted order by workspace, ordinality loop
        if n.workspace is distinct from (p_lanes[i]).workspace then
            v_supply := p_supply;
            v_used := p_used;
            v_room := p_standings -> (p_lanes[i]).workspace ->> 'room';
        end if;
        n := p_lanes[i];
        v := _draw(v_supply, n.labels, _fitting(n.limits, v_used, least(n.queued - p_covered[i], v_room)));
        v_count := v.idle + v.boots + v.launches;
        v_shares := v_shares || row(i, v.idle, v.boots, v.launches,
            v_count < n.queued - p_covered[i] and (n.limits is not null or v_room is not null))::_share;
        v_supply := v.supply;
        v_room := v_room - v_count;
        v_used := case when v_count = 0 then v_used else _with_use(n.limits, v_used, v_count) end;
    end loop;
    return v_shares;
end $$;

-- Rivals get their shares one machine at a time, and so the room under the limits that they have in
-- common. Each goes to the workspace that holds the fewest of its kind, and among those to the one
-- that was given that kind longest ago. Kinds count apart, or many of one would cost it all of another.
create or replace function _shares_in_turns(
    p_lanes _demand_lane[], p_alone _share[], p_used jsonb, p_standings jsonb, p_supply _supply
) returns _share[] language plpgsql stable as $$
declare
    v_shares _share[] := array(select row(lane_no, 0, 0, 0, true)::_share from unnest(p_alone) where held_back);
    v_lane_nos integer[];
    v_wanted bigint[];
    v_held bigint[];  -- at the place of the first lane with the same workspace and kind
    v_first_nos integer[];
    v_open integer[];
    v_still_open integer[];
    v_level bigint;
    v record;
    i integer;
    n _demand_lane;
begin
    select array_agg(lane_no order by nth), array_agg(count order by nth), array_agg(held order by nth),
        array_agg(first_no order by nth), array_agg(nth order by nth)
    into v_lane_nos, v_wanted, v_held, v_first_nos, v_open
    from (
        select *, min(nth) over (partition by id, kind) as first_no from (
            select *, row_number() over (order by held, served, place, lane_no) as nth from (
                select lane_no, idle + boots + launches as count, kind, standing -> 'id' as id, standing -> 'place' as place,
                    coalesce((standing -> 'held' -> found.kind)::bigint, 0) as held, coalesce((
                        select number from _served
                        where workspace_id = (standing ->> 'id')::uuid and _served.kind = _as_uuid(found.kind)), 0) as served
                from unnest(p_alone), lateral (
                    select _kind_for(p_supply, (p_lanes[lane_no]).labels)::text as kind,
                        p_standings -> (p_lanes[lane_no]).workspace as standing offset 0) found
                where idle + boots + launches > 0) standing) ordered) grouped;
    while v_open <> '{}' loop
        v_level := (select min(v_held[v_first_nos[place]]) from unnest(v_open) place);
        v_still_open := '{}';
        foreach i in array v_open loop
            if v_held[v_first_nos[i]] = v_level then
                n := p_lanes[v_lane_nos[i]];
                v := _draw(p_supply, n.labels, _fitting(n.limits, p_used, 1));
                continue when v.idle + v.boots + v.launches = 0;
                v_shares := v_shares || row(v_lane_nos[i], v.idle, v.boots, v.launches, false)::_share;
                p_supply := v.supply;
                p_used := _with_use(n.limits, p_used, 1);
                v_held[v_first_nos[i]] := v_level + 1;
                v_wanted[i] := v_wanted[i] - 1;
            end if;
            if v_wanted[i] > 0 then
                v_still_open := v_still_open || i;
            end if;
        end loop;
        v_open := v_still_open;
    end loop;
    return v_shares;
end $$;

create or replace function _share_out(p_lanes _demand_lane[], p_standings jsonb, p_supply _supply)
returns _share[] language plpgsql stable as $$
declare
    v record := _cover(p_lanes);
    v_alone _share[] := _shares_alone(p_lanes, v.counts, v.used, p_standings, p_supply);
begin
    return case when 1 < (
        select count(distinct (p_lanes[lane_no]).workspace) from unnest(v_alone) where idle + boots + launches > 0)
    then _shares_in_turns(p_lanes, v_alone, v.used, p_standings, p_supply) else v_alone end;
end $$;
