-- What shapes the queue itself: its order, who can take a request, and the locking of several resources.

-- Whether all requests can be granted without asking a gate, unless their own options name one.
create or replace function _is_plain(r _resource, l _ledger) returns boolean
language sql immutable as $$ select r.gates = '{}' and not l.linked and l.claiming = '{}' and not l.placed $$;

-- In place of _promote, while l.placed.
create or replace function _promote_placed(r _resource, inout l _ledger, p_caller _caller, p_skipped bigint[])
language plpgsql as $$
begin
    l := _place(r, l, p_caller, p_skipped);
end $$;

-- Whether a turn has just found no place for many kinds of request, or on many hosts. Each idle worker's poll would
-- try again, and all of them together would keep the resource locked.
create or replace function _had_long_turn(p_resource_id bigint) returns boolean
language plpgsql stable as $$
begin
    return exists (
        select from _ledger_of(p_resource_id)
        where placed and (cardinality(opened) >= 10 or busy >= 200) and turn_at > _now() - interval '5 seconds');
end $$;

create or replace function _resource_to_acquire(p_name text) returns _resource
language plpgsql as $$
begin
    return case when p_name = _locks_resource() then _open_locks() else _find_resource(p_name) end;
end $$;

-- The order.

-- Whether tenants are served by their shares. Otherwise the order is by rank alone.
create or replace function _is_reordered(r _resource) returns boolean
language sql immutable as $$ select r.fair_share $$;

create or replace function _next_lanes(r _resource, l _ledger, p_conditions text[], p_skipped bigint[], p_count integer)
returns _front[] language plpgsql stable as $$
begin
    return case when r.fair_share then _fair_lanes(r, l, p_conditions, p_skipped, p_count)
        else _lanes_by_rank(l, p_conditions, p_skipped, p_count) end;
end $$;

create or replace function _next_requests(r _resource, p_lanes _front[], p_count integer) returns record
language plpgsql stable as $$
begin
    if r.fair_share and cardinality(p_lanes) > 1 then
        return _fair_requests(r, p_lanes, p_count);
    end if;
    return _requests_by_rank(r, p_lanes, p_count);
end $$;

-- If _is_reordered: a fold has changed which requests these tenants have first.
create or replace function _on_new_heads(r _resource, inout l _ledger, p_tenants text[])
language plpgsql as $$
begin
    l := _join_line(r, l, p_tenants);
end $$;

-- If _is_reordered: requests of these tenants have been granted, or refused and filed under these conditions.
create or replace function _on_served(r _resource, inout l _ledger, p_tenants text[], p_conditions text[] default null)
language plpgsql as $$
begin
    l := _line_up_resting(r, l, p_tenants, p_conditions);
end $$;

-- If _is_reordered: lanes of these tenants have been filed as awake.
create or replace function _on_filed(r _resource, l _ledger, p_tenants text[]) returns void
language plpgsql as $$
begin
    perform _line_up(r, l, p_tenants);
end $$;

-- The lanes that a turn in which something was due must pass over.
create or replace function _lanes_to_skip(r _resource, l _ledger) returns bigint[]
language plpgsql stable as $$
begin
    return _closed_lanes(r, l);
end $$;

-- Takers.

-- Whether a worker could run the jobs of a lane. Labels alone decide for a runner job, and a worker
-- with a tenant or a batch runs only that one's.
create or replace function _serves(p_task_names text[], p_worker_options jsonb, p_shape jsonb)
returns boolean language sql immutable
return case when p_shape ? 'labels' then ((p_worker_options -> 'labels') @> (p_shape -> 'labels')) is true
        else (p_shape ->> 'task' = any(p_task_names) or _task_family(p_shape ->> 'task') = any(p_task_names))
            and coalesce(p_shape -> 'release' = p_worker_options -> 'release',
                not (p_shape ? 'release' or p_worker_options ? 'pinned_only')) end
        and (not p_worker_options ? 'tenant' or (p_shape -> 'tenant' = p_worker_options -> 'tenant') is true)
        and (not p_worker_options ? 'batch' or (p_shape -> 'batch' = p_worker_options -> 'batch') is true);

-- The part of a lane's shape that decides which workers can run it, but for the tenant.
create or replace function _served_terms(p_shape jsonb) returns jsonb
language sql stable as $$
    select jsonb_strip_nulls(jsonb_build_object(
        'task', case when not p_shape ? 'labels' then p_shape -> 'task' end, 'weight', p_shape -> 'weight',
        'labels', p_shape -> 'labels', 'release', p_shape -> 'release', 'batch', p_shape -> 'batch',
        'requires', p_shape -> 'requires', 'hosts', p_shape -> 'hosts'))
$$;

create or replace function _has_room_on(r _resource, p_host text) returns boolean
language sql stable as $$ select r.per_host is null or _host_room(r, p_host) > 0 $$;

-- The only hosts whose workers could take a job, if those are few. Otherwise null.
create or replace function _few_open_hosts(r _resource) returns text[]
language sql stable as $$ select case when r.per_host is not null then _hosts_with_room(r) end $$;

-- A worker registers for this resource.
create or replace function _on_working(r _resource, p_host text) returns void
language plpgsql as $$
begin
    perform _require_host(r, p_host, 'works'), _note_host(r, p_host) where r.per_host is not null;
end $$;

-- The most slots that one request could ever get, on that host or on any. Null: no limit.
create or replace function _largest_weight(r _resource, p_host text, p_tenant text) returns integer
language plpgsql stable as $$
begin
    return least(r.capacity, case when r.per_host is not null then _host_capacity(r, p_host) end,
        _tenant_limit(r, p_tenant));
end $$;

-- What a refusal adds to say where that largest weight comes from.
create or replace function _bound_note(r _resource, p_host text, p_tenant text, p_largest integer) returns text
language plpgsql stable as $$
begin
    return concat(
        case when p_largest = _tenant_limit(r, p_tenant) then ', the limit of tenant ' || _quoted(p_tenant)
            when p_largest is distinct from r.capacity
                then ', the most that ' || coalesce('host ' || to_json(p_host), 'one host') || ' can give' end,
        '; a device is ' || r.slots_per_device || ' slots');
end $$;

create or replace function _could_run_on(r _resource, p_host text, p_options jsonb) returns boolean
language plpgsql stable as $$
begin
    return (r.per_host is null or p_host is not null)
        and (not p_options ? 'requires' or _has_tags((_host_of(r, p_host)).tags, _tag_query(p_options)))
        and (_weight(p_options) > _largest_weight(r, p_host, p_options ->> 'tenant')) is not true;
end $$;

-- The job for which a worker of several resources keeps a place: the one given, unless another has a better right.
create or replace function _owed_place(k _worker, p_resource_ids bigint[], inout id bigint, inout resource_id bigint)
language plpgsql as $$
declare
    v_promise _promise;
begin
    perform from _promise where _promise.resource_id = any(p_resource_ids) limit 1;
    if found then
        v_promise := _promise_for_worker(k, p_resource_ids);
        id := coalesce(v_promise.id, id);
        resource_id := coalesce(v_promise.resource_id, resource_id);
    end if;
end $$;

-- Whether some hosts that have a free slot suit a job better than others.
create or replace function _minds_host(p_shape jsonb) returns boolean
language sql immutable as $$ select p_shape ?| '{also,memory}' $$;

-- How far such a job is from fitting a host, as two numbers that are 0 if it does.
create or replace function _distance(p_shape jsonb, p_host text, p_missing_slots numeric) returns numeric[]
language plpgsql stable as $$
begin
    return array[
        case when p_shape ? 'memory' then _memory_distance(p_shape, p_host) else 0 end,
        greatest(p_missing_slots, (
            select max(case when weight > _largest_weight(resource, p_host, null) then _everything()
                else weight - _host_room(resource, p_host) end)
            from _also(p_shape) where p_shape ? 'also' and (resource).per_host is not null))];
end $$;

-- What a ticket's owner is told of its lease, besides the kernel's facts.
create or replace function _told_with_lease(p_options jsonb) returns jsonb
language sql stable as $$
    select jsonb_build_object('placement', p_options -> 'placement', 'time_limit', p_options -> 'time_limit',
        'stop_grace', p_options -> 'stop_grace', 'device_indexes', p_options -> 'device_indexes')
$$;

-- Several resources.

-- Those whose ledgers must be locked to end a lease that has also_slots.
create or replace function _other_resources(p_id bigint) returns bigint[]
language plpgsql stable as $$
begin
    return array(select resource_id from _hold where id = p_id);
end $$;

create or replace function _try_other_ledgers(p_options jsonb) returns boolean
language plpgsql as $$
begin
    return _lock_also(p_options);
end $$;

-- Whether holding slots back for a request is of no use, since another of its resources is closed to it.
create or replace function _is_barred(p_shape jsonb, p_id bigint, p_host text, p_now timestamptz) returns boolean
language plpgsql as $$
begin
    return p_shape ? 'also' and exists (
        select from _waiting w where id = p_id and ((_also_refusal(w, p_host, p_now, false)).refusal).scope = 'lane');
end $$;

-- Unless _is_plain. p_changed: whether the turn changed something that other queues may wait for.
create or replace function _on_promoted(r _resource, inout l _ledger, p_changed boolean)
language plpgsql as $$
begin
    if l.linked or l.claiming <> '{}' then
        l := _settle_claims(r, l, p_changed);
    end if;
    if l.resting <> '{}' then
        l := _line_up_resting(r, l, '{}', null);
    end if;
end $$;
