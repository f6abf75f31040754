-- A long queue has hundreds of kinds of request, and asking each costs a millisecond. This rules out most of them
-- in one statement. It may leave in a kind that can do nothing.

-- The tenants below their fair share, if one that is above its own has preemptible work.
create or replace function _tenants_owed_slots(r _resource, l _ledger) returns text[]
language plpgsql stable as $$
begin
    return array(
        with shares as (select * from _fair_shares(r, l))
        select tenant from shares where holds < fair and exists (
            select from _running where resource_id = r.id and preemptible
                and tenant = any(array(select tenant from shares where holds > fair))));
end $$;

-- For each set of tags, the most that one host has of room, of free slots that are promised to nobody, and of slots
-- that are free or preemptible; and the lowest priority of that work.
create or replace function _prospects(r _resource, l _ledger, p_promises _promise[])
returns table (tags text[], room bigint, unpromised integer, reach bigint, lowest bigint) language sql stable as $$
    select tags, max(room), max(case when room > 0 then _count_slots(_open_slots(known, p_promises) - held) end),
        max(upper(usable) - busy + preemptible), min(lowest)
    from (
        select host, sum(weight) as preemptible, min(static) as lowest from (
            select host, weight, static from _running where resource_id = r.id and preemptible
            union all
            select host, 0, null from _host where resource_id = r.id and room > 0 and r.per_host is not null
            union all
            select '', 0, null where r.per_host is null) parts
        group by host) counted, _place_named(r, l, counted.host) known
    where r.per_host is null or exists (select from _worker where host = known.host and expires_at > l.turn_at offset 0)
    group by tags
$$;

-- The open conditions whose jobs can neither start, nor be backfilled, nor hold anything back, nor preempt.
-- The firm promise has been given by now, if it is to be.
create or replace function _hopeless_conditions(r _resource, l _ledger, p_promotion _promotion, p_offers _offer[])
returns text[] language plpgsql stable as $$
declare
    v_promises _promise[] := array(select _promise from _promise where resource_id = r.id);
    v_firm bigint := (select min(static) from unnest(v_promises) where firm);
    v_gap double precision := (select _seconds(max(starts_by) - l.turn_at) from unnest(v_promises));
    v_lowest bigint := _lowest_preemptible(r);
    v_owed text[] := case when r.fair_share and v_lowest is not null then _tenants_owed_slots(r, l) end;
    -- A job's limit is not known until then, if only its task declares one.
    v_timed jsonb := (
        select jsonb_object_agg(key, true) from (select distinct on (crew) owner from unnest(p_offers)) one_each,
            lateral (select tasks from _worker where owner = one_each.owner offset 0) k, jsonb_each(tasks)
        where value ? 'timeout');
begin
    return array(
        with prospects as materialized (select * from _prospects(r, l, v_promises))
        select condition from unnest(_open_conditions(l, p_promotion.closed)) condition, lateral (
            select count(*) as lanes, bool_or(n.task is null or exists (
                select from prospects where _has_tags(tags, n.required) and (
                    unpromised > 0
                    or (reach >= n.weight and (n.static > lowest or n.tenant = any(v_owed)))
                    or (room >= n.weight and (
                        n.static > least(v_firm, v_lowest) or n.tenant = any(v_owed) or _declared(v_timed, n.task) is not null
                        or exists (
                            select from _waiting where lane = n.id and parked is null and options ? 'planned_limit'
                                and (options -> 'planned_limit')::double precision <= v_gap offset 0)))))) as may_act
            from (
                select *, case when shape ? 'requires' then _tag_query(shape) end as required from _lane
                where resource_id = r.id and generation = l.generation and awaits = condition and rank is not null
                order by rank limit 21) n) asked
        where condition like 'place/%' and lanes <= 20 and may_act is not true);
end $$;
