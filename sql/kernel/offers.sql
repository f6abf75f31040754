-- Offers: which worker gets a job. An offer is a worker's row as a round has read it.

create or replace function _owner_is_gone(p_shape jsonb, p_caller _caller) returns boolean
language sql volatile as $$
    select p_shape ? 'attached' and (p_shape ->> 'owner' = any(p_caller.owners)) is not true
        and _is_gone(p_shape ->> 'owner', true)
$$;

create or replace function _declared(p_tasks jsonb, p_task text) returns jsonb
language sql immutable as $$ select coalesce(p_tasks -> p_task, p_tasks -> _task_family(p_task)) $$;

-- How many more jobs a worker takes from a resource.
create or replace function _room(k _worker, p_resource_id bigint) returns bigint
language sql immutable
as $$ select k.allowance - k.granted - ((k.kept_on <> p_resource_id) is true)::integer $$;

-- Makes a worker one of the crew that declares what it does. The caller has locked its row.
create or replace function _join_crew(p_owner text) returns void
language plpgsql as $$
declare
    k _worker;
begin
    update _worker set crew = hashtextextended(row(resources, task_names, options)::text, 0)
    where owner = p_owner returning crew, resources into k.crew, k.resources;
    perform pg_advisory_xact_lock_shared(_lock_key('crews'));  -- ordered against _prune_workers
    insert into _crew select id, k.crew from unnest(k.resources) id order by id on conflict do nothing;
end $$;

-- The caller's offer, and up to p_count from each crew: the caller's first, since it needs no
-- notification, and then the least busy.
create or replace function _offers(
    r _resource, l _ledger, p_caller _caller, p_held jsonb, p_count integer,
    out offers _offer[], out room bigint, out more boolean
) language plpgsql as $$
#variable_conflict use_column
declare
    v_hosts text[] := case when r.gates <> '{}' then _few_open_hosts(r) end;
begin
    select coalesce(array_agg(
            row(owner, host, places, attached, task_names, options, version, crew, null, null, null)::_offer
            order by number <> 0, places desc, owner), '{}'),
        coalesce(sum(places), 0), coalesce(max(number) = p_count, false)
    into offers, room, more from (
        select k.*, _room(k, r.id) - coalesce((p_held -> ('offer/' || owner))::bigint, 0) as places, 0 as number
        from (select * from _worker where owner = p_caller.worker order by version desc limit 1) k
        where r.id = any(resources) and _has_room_on(r, host)
        union all
        -- With few hosts open, most workers may be idle on hosts that are full. So go by host, and take all.
        select k.*, _room(k, r.id) - coalesce((p_held -> ('offer/' || owner))::bigint, 0), -1 from _worker k
        where v_hosts is not null and host = any(v_hosts) and owner is distinct from p_caller.worker and r.id = any(resources)
            and expires_at > l.turn_at and granted < allowance and not _is_gone(owner, attached)
        union all
        select idle.* from _crew, lateral (
            select *, row_number() over () from (
                select k.*, _room(k, r.id) - coalesce((p_held -> ('offer/' || owner))::bigint, 0) from _worker k
                where crew = _crew.crew and idle and owner is distinct from p_caller.worker and expires_at > l.turn_at
                    and _room(k, r.id) > coalesce((p_held -> ('offer/' || owner))::bigint, 0)
                    and _has_room_on(r, host) and not _is_gone(owner, attached)
                limit p_count) found) idle
        where v_hosts is null and _crew.resource_id = r.id) workers
    where places > 0;
end $$;

create or replace function _any_room(p_offers _offer[], p_used integer[]) returns boolean
language plpgsql immutable as $$
begin
    for v_offer_no in reverse cardinality(p_offers) .. 1 loop
        if p_used[v_offer_no] < (p_offers[v_offer_no]).room then
            return true;
        end if;
    end loop;
    return false;
end $$;

-- Whether it matters which of the able workers gets the job, so that all of them must be read.
create or replace function _needs_best_offer(p_shape jsonb) returns boolean
language plpgsql immutable as $$
begin
    return p_shape ? 'task' and (p_shape ? 'alone' or _minds_host(p_shape));
end $$;

-- The place of the offer that should get a lane's next job: the first on a host where it fits, or else
-- comes closest to fitting; and an empty worker, if the job runs alone.
create or replace function _best_offer(
    r _resource, n _front, p_offers _offer[], p_used integer[], p_limits _limit[], p_rooms numeric[], p_hosts text[]
) returns integer language plpgsql stable as $$
declare
    v_best integer;
    v_best_distance numeric[];
    v_distance numeric[];
    v_limit_no integer;
    o _offer;
begin
    for v_offer_no in 1 .. cardinality(p_offers) loop
        continue when p_used[v_offer_no] >= (p_offers[v_offer_no]).room;
        o := p_offers[v_offer_no];
        v_limit_no := case when o.host is not null then array_position(p_hosts, o.host) end;
        continue when _serves(o.task_names, o.options, n.shape) is not true or p_rooms[v_limit_no] < 1
            or n.weight > (p_limits[v_limit_no]).size;
        v_distance := array[0, greatest(n.weight - p_rooms[v_limit_no], 0), 0];
        if not n.plain and _needs_best_offer(n.shape) then
            v_distance := _distance(n.shape, o.host, v_distance[2]) || (n.shape ? 'alone' and (p_used[v_offer_no] > 0
                or exists (select from _lease where owner = o.owner and delivery is not null)))::integer::numeric;
        end if;
        if v_distance = '{0,0,0}' then
            return v_offer_no;
        elsif (v_distance >= v_best_distance) is not true then
            v_best := v_offer_no;
            v_best_distance := v_distance;
        end if;
    end loop;
    return v_best;
end $$;

-- Locks an offer's worker, and fills in what a grant needs. If that fails, o.granted stays null.
create or replace function _lock_offer(r _resource, inout o _offer, p_caller _caller)
language plpgsql as $$
declare
    v record;
begin
    select granted, tasks, lease_ttl, _room(k, r.id) as room into v from _worker k
    where owner = o.owner and version >= o.version for no key update skip locked;
    if found then
        o.granted := v.granted;
        o.tasks := v.tasks;
        o.lease_ttl := v.lease_ttl;
        o.room := greatest(least(o.room, v.room), 0);
    elsif r.notify then
        perform _notify(o.owner, '{"work": true}');
    end if;
end $$;

-- Counts grants against the workers' offers. One that gets a job that runs alone takes no other.
create or replace function _use_offers(
    r _resource, p_caller _caller, p_offers _offer[], p_used integer[], p_last _choice
) returns void language plpgsql as $$
declare
    v_alone boolean;
    o _offer;
begin
    for v_offer_no in 1 .. cardinality(p_offers) loop
        continue when p_used[v_offer_no] = 0;
        o := p_offers[v_offer_no];
        o.granted := o.granted + p_used[v_offer_no];
        v_alone := o.owner is not distinct from p_last.worker and p_last.options ? 'alone';
        update _worker set
            granted = o.granted, delivered = case when owner = p_caller.worker then o.granted else delivered end,
            alone = v_alone, allowance = case when v_alone then o.granted else allowance end,
            idle = idle and o.granted < allowance and not v_alone,
            kept_for = case when kept_on <> r.id then kept_for end, kept_on = nullif(kept_on, r.id)
        where owner = o.owner and version >= o.version;
        if r.notify and o.owner is distinct from p_caller.worker then
            perform _notify(o.owner, '{"work": true}');
        end if;
    end loop;
end $$;

-- How the conditions start that a worker might serve: see _worker_condition.
create or replace function _prefixes_served(p_task_names text[], p_options jsonb) returns setof text
language sql stable as $$
    select case when task = _task_family(task) then 'worker/' || left(task, -1)
        else _condition('worker', task) || tenant end
    from unnest(case when p_task_names = '{}' then '{""}' else p_task_names end) task,
        unnest(case when p_options ? 'tenant' then array['/', (p_options ->> 'tenant') || '/'] else '{""}' end) tenant
$$;

-- Has the worker keep a place for a job that was passed over while all who can run it were busy.
-- Otherwise it would take other work each time, just before the job's resource has room.
--
-- That resource's holder may be waiting for this very worker. So the place is kept only for a while after
-- the resource's last grant: five seconds, and twice as long as others have been going ahead of the job.
create or replace function _keep_place(inout k _worker, p_resource_ids bigint[])
language plpgsql as $$
declare
    v_now timestamptz := _now();
    v record;
begin
    select w.id, w.resource_id into v
    from (
        select named as id from unnest(p_resource_ids) named
        where k.granted < k.allowance
            and exists (select from _passed_over where resource_id = named offset 0) offset 0) some_passed,
        _prefixes_served(k.task_names, k.options) prefix,
        lateral (
            select * from _passed_over
            where resource_id = some_passed.id and condition >= prefix and condition < _prefix_end(prefix) offset 0) passed,
        lateral (select * from _waiting where id = passed.id and parked is null offset 0) w,
        lateral (select _resource as resource from _resource
            where id = passed.resource_id and state <> 'paused' offset 0) r,
        lateral (select greatest(to_timestamp(last_token / 1e6), passed_at) as granted_at
            from _ledger_of(passed.resource_id)) last_grant
    where v_now < granted_at + 2 * (granted_at - passed_at) + interval '5 seconds'
        and _serves(k.task_names, k.options, _shape(w.task, w.options))
        and _could_run_on(resource, k.host, w.options)
        and not exists (
            select from _worker where kept_for = passed.id and owner <> k.owner and expires_at > v_now
                and granted < allowance and not _is_gone(owner, attached) offset 0)
    order by w.id is not distinct from k.kept_for desc, w.queued_at, w.id limit 1;
    if k.granted < k.allowance then
        v := _owed_place(k, p_resource_ids, v.id, v.resource_id);
    end if;
    if v.id is distinct from k.kept_for then
        k.kept_for := v.id;
        k.kept_on := v.resource_id;
        update _worker set kept_for = k.kept_for, kept_on = k.kept_on where owner = k.owner and version = k.version;
    end if;
end $$;
