-- Lanes that sleep. A refused lane is filed under the condition that it waits for (_lane.awaits), and
-- the search for who is next reads only those under the ledger's `awake` and `opened`. A condition is
-- in _wait until it changes, and then in `opened` until it has no lanes. So waking writes no lane.

-- For the lanes that need so much of a limit. These names sort by the amount.
create or replace function _need_condition(p_condition text, p_unit text, p_need numeric) returns text
language sql stable
as $$ select p_condition || coalesce(p_unit, '') || '/' || lpad(trunc(p_need * 1e9)::text, 25, '0') || '/' $$;

create or replace function _open_conditions(l _ledger, p_closed text[]) returns text[]
language plpgsql immutable as $$
begin
    if l.opened = '{}' or p_closed = '{}' then
        return array_append(l.opened, l.awake);
    end if;
    return array_append(array(select unnest(l.opened) except select unnest(p_closed)), l.awake);
end $$;

create or replace function _wake_rows(inout l _ledger, p_rows tid[])
language plpgsql as $$
begin
    if p_rows <> '{}' then
        with woken as (delete from _wait where ctid = any(p_rows) returning condition, terms)
        select l.opened || array_agg(condition), l.sleeping - count(*), l.unserved - count(terms)
        into l.opened, l.sleeping, l.unserved from woken;
        l.wake_at := case when l.sleeping > l.unserved then l.wake_at end;
    end if;
end $$;

-- For the holder of the ledger: the conditions that start with a prefix may have changed. With p_last,
-- only those up to that one.
create or replace function _wake(inout l _ledger, p_prefixes text[], p_last text default null)
language plpgsql as $$
begin
    if l.sleeping > 0 then
        l := _wake_rows(l, array(
            select sleeping.ctid from unnest(p_prefixes) prefix, lateral (
                select ctid from _wait
                where resource_id = l.resource_id and condition >= prefix
                    and condition < _prefix_end(coalesce(p_last, prefix))
                offset 0) sleeping));
    end if;
end $$;

create or replace function _wake_all(inout l _ledger)
language plpgsql as $$
begin
    l := _wake_rows(l, array(select ctid from _wait where resource_id = l.resource_id));
end $$;

-- _wake for anybody else, as a note that the resource's next turn reads.
create or replace function _note_wake(p_resource_ids bigint[], p_prefix text, p_last text default null) returns void
language plpgsql as $$
begin
    insert into _arrival (resource_id, lane, queued, parked, context, announce, shape)
    select id, 0, 0, 0, 0, false, jsonb_build_object('wake', p_prefix, 'last', p_last) from unnest(p_resource_ids) id;
end $$;

-- Leaves such a note wherever the conditions are waited for, or only on the resource given. Returns
-- those resources, which need a turn.
create or replace function _send_wake(p_prefix text, p_resource_id bigint default null, p_last text default null)
returns bigint[] language plpgsql as $$
declare
    v_end text := _prefix_end(coalesce(p_last, p_prefix));
    v_ids bigint[] := case when p_resource_id is null
        then array(select distinct resource_id from _wait where condition >= p_prefix and condition < v_end)
        else array(select resource_id from _wait
            where resource_id = p_resource_id and condition >= p_prefix and condition < v_end limit 1) end;
begin
    if v_ids <> '{}' then
        perform _note_wake(v_ids, p_prefix, p_last);
    end if;
    return v_ids;
end $$;

-- Wakes what waits for a time that has come, or for an owner that is calling.
create or replace function _wake_for_turn(inout l _ledger, p_caller _caller)
language plpgsql as $$
begin
    if p_caller.owners is not null then
        l := _wake(l, array(select _condition('owner', owner) from unnest(p_caller.owners) owner));
    end if;
    if l.wake_at <= l.turn_at then
        l := _wake_rows(l, array(
            select ctid from _wait where resource_id = l.resource_id and wake_at <= l.turn_at
            order by wake_at limit 10000));
        l.wake_at := (select min(wake_at) from _wait where resource_id = l.resource_id and wake_at is not null);
    end if;
end $$;

-- A lane that sleeps on a group's limit goes before later ones, even if they need less of it.
create or replace function _wake_those_ahead(inout l _ledger, p_limits _limit[], p_closed text[])
language plpgsql as $$
begin
    l := _wake_rows(l, array(
        select sleeping.ctid from (
            select condition from unnest(p_limits) where scope = 'group' and condition <> all(p_closed)
            group by condition having min(room) >= 1) x,
            lateral (select ctid from _wait
                where resource_id = l.resource_id and condition = x.condition offset 0) sleeping));
end $$;

-- Whether a lane that goes before this one sleeps on the condition.
create or replace function _sleeps_ahead(l _ledger, n _front, p_condition text) returns boolean
language plpgsql stable as $$
begin
    return exists (
        select from _lane own, lateral (
            select rank, head_at, head_id from _lane
            where resource_id = l.resource_id and generation = l.generation and awaits = p_condition
                and rank is not null
            order by rank, head_at, head_id limit 1) first_asleep
        where own.id = n.id and own.generation = l.generation
            and (first_asleep.rank, first_asleep.head_at, first_asleep.head_id) < (own.rank, own.head_at, own.head_id));
end $$;

-- What a worker must serve to run a lane's jobs. The tenant is part of it only if that is why an idle
-- worker cannot, so that the lanes of many tenants sleep and wake as one.
create or replace function _terms_of(p_shape jsonb, p_offers _offer[]) returns jsonb
language plpgsql stable as $$
declare
    o _offer;
begin
    foreach o in array p_offers loop
        if o.options ? 'tenant' and _serves(o.task_names, o.options - 'tenant', p_shape) then
            return _served_terms(p_shape) || jsonb_build_object('tenant', p_shape -> 'tenant');
        end if;
    end loop;
    return _served_terms(p_shape);
end $$;

create or replace function _worker_condition(p_terms jsonb) returns text
language sql stable as $$
    select _condition('worker', coalesce(p_terms ->> 'task', '')) || coalesce(p_terms ->> 'tenant', '') || '/'
        || to_hex(_lane_id(0, p_terms))
$$;

-- A worker goes idle without any ledger, so each turn looks for what its offers could take.
create or replace function _wake_for_offers(inout l _ledger, p_offers _offer[])
language plpgsql as $$
begin
    l := _wake_rows(l, array(
        select sleeping.ctid
        from (select distinct on (crew) task_names, options from unnest(p_offers)) o,
            _prefixes_served(task_names, options) prefix,
            lateral (
                select ctid, terms from _wait
                where resource_id = l.resource_id and condition >= prefix
                    and condition < _prefix_end(prefix) offset 0) sleeping
        where _serves(task_names, case when terms ? 'tenant' then options else options - 'tenant' end, terms)));
end $$;

-- When time alone will let a limit take a request that it has refused. The round's grants are charged.
create or replace function _retry_time_of(r _resource, l _ledger, p_stop _stop) returns timestamptz
language plpgsql as $$
declare
    v_refusal _refusal := (_refuse_at(r, l, (select w from _waiting w where id = p_stop.id), p_stop.host, p_stop.refused_by,
        false)).refusal;
begin
    -- No refusal: there is room, and it is held back for another.
    return case when v_refusal.gate is null then l.turn_at + interval '1 second' else v_refusal.retry_at end;
end $$;

-- Files the lanes that a round has refused, and notes what they wait for.
create or replace function _file_lanes(r _resource, inout l _ledger, p_stops _stop[])
language plpgsql as $$
declare
    v_asleep text[] := '{}';
    v_awake text[] := '{}';
    v_open text[] := l.opened;
    v_stop _stop;
begin
    l.opened := '{}';  -- it can be long, and asking a gate copies the ledger
    update _lane n set
        awaits = coalesce(stopped.condition, l.awake),
        starved = n.starved or (stopped.kind = any(n.met[:cardinality(n.met) - 1])) is true,
        met = case when n.starved or stopped.kind is null or stopped.kind = n.met[cardinality(n.met)]
            then n.met else n.met || stopped.kind end
    from (
        select lane, condition, refused_by,
            coalesce(kind, split_part(coalesce(condition, (refused_by).condition), '/', 1)) as kind
        from unnest(p_stops)) stopped
    where n.ctid = (select ctid from _lane where id = stopped.lane and generation = l.generation)
        and (stopped.refused_by).scope is distinct from 'resource'
        and (n.awaits <> coalesce(stopped.condition, l.awake)
            or not (n.starved or stopped.kind is null or stopped.kind is not distinct from n.met[cardinality(n.met)]));

    for v_stop in  -- of those under one condition, the first to sleep speaks for all
        select distinct on (condition, case when condition is null then lane end) *
        from unnest(p_stops) with ordinality
        order by condition, case when condition is null then lane end, sleeps desc nulls last, ordinality
    loop
        if (v_stop.refused_by).unit is not null and v_stop.id is not null and v_stop.retry_at is null then
            v_stop.retry_at := _retry_time_of(r, l, v_stop);
        end if;
        if not v_stop.sleeps and (v_stop.refused_by).scope = 'group' and (v_stop.refused_by).unit is null
            and v_stop.condition is not null
        then
            -- The slots are held back from nobody if none of its few lanes fits them.
            v_stop.sleeps := (
                select count(*) < 50 and min(weight) > (v_stop.refused_by).room from (
                    select weight from _lane where resource_id = r.id and generation = l.generation
                        and awaits = v_stop.condition order by rank limit 50) filed);
            if not v_stop.sleeps then
                l := _wake_rows(l, array(select ctid from _wait where resource_id = r.id and condition = v_stop.condition));
            end if;
        end if;
        if v_stop.condition is null or v_stop.sleeps is not true then
            l.alarm_at := least(l.alarm_at, v_stop.retry_at);
            v_awake := array_append(v_awake, v_stop.condition);
            continue;
        end if;
        v_asleep := array_append(v_asleep, v_stop.condition);
        l.wake_at := least(l.wake_at, v_stop.retry_at);
        insert into _wait values (r.id, v_stop.condition, v_stop.retry_at, v_stop.terms, l.turn_at) on conflict do nothing;
        if found then
            l.sleeping := l.sleeping + 1;
            l.unserved := l.unserved + num_nonnulls(v_stop.terms);
        elsif v_stop.retry_at is not null then
            update _wait set wake_at = v_stop.retry_at
            where resource_id = r.id and condition = v_stop.condition and (wake_at <= v_stop.retry_at) is not true;
        end if;
        if v_stop.terms ? 'task' and v_stop.id is not null and (r.capacity is not null or r.gates <> '{}') then
            insert into _passed_over values (r.id, v_stop.condition, v_stop.id, l.turn_at)
            on conflict (resource_id, condition) do update set id = v_stop.id, passed_at = l.turn_at
                where _passed_over.id <> v_stop.id;
        end if;
    end loop;
    l.opened := array(
        (select unnest(v_open || l.opened)
         union
         select name from unnest(v_awake) name
         where name is not null and not exists (select from _wait
             where resource_id = r.id and condition = name offset 0))
        except select unnest(v_asleep));
    -- A worker keeps no place for a job that waits for more than other work to end.
    delete from _passed_over where id = any(array(
        select id from unnest(p_stops) where terms is null
            and ((refused_by).unit is not null or retry_at is not null or condition like 'size/%'
                or lane = any(l.passed))));
end $$;

-- Forgets the open conditions that have no lanes. Each of the others costs every search a probe, so when
-- there are many, their lanes are filed as awake again: 1,000 in a turn.
create or replace function _tidy_conditions(r _resource, inout l _ledger, p_closed text[])
language plpgsql as $$
declare
    v_tenants text[];
begin
    if cardinality(l.opened) - cardinality(p_closed) > 8 then
        with moved as (
            update _lane set awaits = l.awake where ctid = any(array(
                select n.ctid from unnest(array_remove(_open_conditions(l, p_closed), l.awake)) condition, lateral (
                    select ctid from _lane where resource_id = r.id and generation = l.generation
                        and awaits = condition order by rank limit 1000) n
                limit 1000))
            returning tenant)
        select array_agg(tenant) into v_tenants from moved;
        if _is_reordered(r) then
            perform _on_filed(r, l, v_tenants);
        end if;
    end if;
    l.opened := array(
        -- The order rules out the other indexes, which look as good if all lanes were awake at the last ANALYZE.
        select distinct condition from unnest(l.opened) condition, lateral (
            select from _lane where resource_id = r.id and generation = l.generation and awaits = condition
            order by rank limit 1) first_lane);
end $$;

-- Lanes that go to sleep leave dead entries at the head of the index, which every search would walk until
-- the next vacuum. So after many have, the rest are filed under a new name, if they are few.
create or replace function _rename_awake(r _resource, inout l _ledger)
language plpgsql as $$
declare
    v_tenants text[];
    v_lanes tid[] := array(
        select ctid from _lane where resource_id = r.id and generation = l.generation and awaits = l.awake limit 1001);
begin
    if cardinality(v_lanes) <= 1000 then
        l.awake := l.turns::text;
        with moved as (update _lane set awaits = l.awake where ctid = any(v_lanes) returning tenant)
        select array_agg(tenant) into v_tenants from moved;
        if _is_reordered(r) then
            perform _on_filed(r, l, v_tenants);
        end if;
    end if;
end $$;

-- Whether a sleeping lane's first request would be refused for the condition that it is filed under.
create or replace function _is_still_refused(r _resource, l _ledger, n _lane) returns boolean
language plpgsql as $$
declare
    w _waiting := (select _waiting from _waiting where id = n.head_id);
begin
    if n.awaits like 'owner/%' then
        return _is_gone(n.shape ->> 'owner', true);
    end if;
    return w.id is null or exists (
        select from unnest(_limits_of(r, l, w, w.options ->> 'host', false)) x
        where case when n.awaits like 'size/%' then x.unit is null and substring(n.awaits from '\d+$')::bigint > x.size
            when x.room is null and not starts_with(n.awaits, x.condition)  -- its gate may have stopped counting since
                then ((_refuse_at(r, l, w, w.options ->> 'host', x, false)).refusal).gate is not null
            else starts_with(n.awaits, x.condition)
                and (x.room >= least(_need(x.unit, w.options, n.weight), x.size)) is not true end);
end $$;

-- The net under all wake-ups: looks at the conditions that were checked longest ago, and wakes and
-- returns those that no longer hold anything. Only a turn can judge those for a worker: it wakes them all.
create or replace function _check_sleepers(r _resource, inout l _ledger, p_count integer, out missed text[])
language plpgsql as $$
declare
    v_unjudged text[] := '{}';
    v_wait _wait;
    n _lane;
begin
    missed := '{}';
    for v_wait in select * from _wait where resource_id = r.id order by checked_at limit p_count loop
        update _wait set checked_at = l.turn_at where resource_id = r.id and condition = v_wait.condition;
        v_unjudged := case when v_wait.terms is null then v_unjudged else v_unjudged || v_wait.condition end;
        continue when v_wait.terms is not null or v_wait.wake_at <= l.turn_at;
        select * into n from _lane
        where resource_id = r.id and generation = l.generation and awaits = v_wait.condition collate "default"
            and rank is not null
        order by rank, head_at, head_id limit 1;
        if found and not _is_still_refused(r, l, n) then
            missed := array_append(missed, v_wait.condition);
        end if;
    end loop;
    l := _wake_rows(l, array(select ctid from _wait
        where resource_id = r.id and condition = any(missed || v_unjudged)));
    l.missed_wakeups := l.missed_wakeups + cardinality(missed);
end $$;
