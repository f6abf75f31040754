-- The gate of slots per host. Each host numbers its own from 0.
--
-- A host has a row while it is declared, holds slots or has a worker, so that an index finds those with room.
-- Functions that read it in order switch sorting off, or a plan made for three hosts would read a thousand.

create or replace function _hosts_settings(r _resource) returns text[]
language sql immutable as $$ select case when r.per_host is not null then array['hosts'] end $$;

create or replace function _unknown_hosts_slots(r _resource) returns integer
language sql immutable as $$ select case when r.declared_hosts_only then 0 else r.per_host end $$;

-- Brings a host's usable slots, size and room up to date.
create or replace function _measured(r _resource, inout p_host _host)
language plpgsql immutable as $$
declare
    v_count integer := case when r.declared_hosts_only and not p_host.declared then 0
        else coalesce(p_host.capacity, r.per_host, 0) end;
begin
    p_host.usable := _slots_below(v_count) - p_host.disabled;
    p_host.size := _largest_fit(p_host.usable, r.slots_per_device);
    p_host.room := least(v_count - p_host.busy, _largest_fit(p_host.usable - p_host.held, r.slots_per_device));
end $$;

-- A host's row, or what that would be.
create or replace function _host_of(r _resource, p_host text) returns _host
language plpgsql stable as $$
declare
    v_host _host;
begin
    select * into v_host from _host where resource_id = r.id and host = p_host;
    return case when found then v_host
        else _measured(r, row(r.id, p_host, null, 0, '{}', false, false, '{}', '{}', null, null, null, '{}')::_host) end;
end $$;

-- Stores what is held of a host.
create or replace function _store_host(r _resource, p_host _host) returns void
language plpgsql as $$
begin
    p_host := _measured(r, p_host);
    insert into _host select p_host.* on conflict (resource_id, host) do update
    set busy = p_host.busy, held = p_host.held, usable = p_host.usable, size = p_host.size, room = p_host.room;
end $$;

-- So many more slots are held of a host. Without devices or disabled slots, its room is a mere count.
create or replace function _count_on_host(
    r _resource, p_host text, p_count bigint, p_taken int4multirange, p_freed int4multirange
) returns void language plpgsql as $$
declare
    v_counts boolean;
begin
    update _host set busy = busy + p_count, held = held + p_taken - p_freed, room = room - p_count
    where resource_id = r.id and host = p_host returning disabled = '{}' into v_counts;
    if not v_counts or r.slots_per_device is not null then
        perform _store_host(r, _host_of(r, p_host));
    end if;
end $$;

create or replace function _add_host(r _resource, p_host text) returns void
language plpgsql as $$
begin
    if r.per_host is not null and p_host is not null then
        perform _store_host(r, _host_of(r, p_host))
        where not exists (select from _host where resource_id = r.id and host = p_host);
    end if;
end $$;

-- After a change of settings, or a repair.
create or replace function _measure_hosts(r _resource) returns void
language plpgsql as $$
begin
    perform _store_host(r, _host) from _host where resource_id = r.id;
    perform _add_host(r, host) from (select distinct host from _worker where r.id = any(resources)) working;
end $$;

-- A worker registers without the ledger, so a note tells of its host.
create or replace function _note_host(r _resource, p_host text) returns void
language plpgsql as $$
begin
    insert into _arrival (resource_id, lane, queued, parked, context, announce, shape)
    values (r.id, 0, 0, 0, 0, false, jsonb_build_object('worker_on', p_host));
end $$;

-- The largest weight that this host, or any, could take.
create or replace function _host_capacity(r _resource, p_host text) returns integer
language plpgsql stable as $$
begin
    return case when p_host is not null then (_host_of(r, p_host)).size
        else greatest(_unknown_hosts_slots(r),
            (select max(size) from _host where resource_id = r.id)) end;
end $$;

create or replace function _host_room(r _resource, p_host text) returns bigint
language plpgsql stable as $$
begin
    return case when p_host is null then 0 else (_host_of(r, p_host)).room end;
end $$;

-- The hosts that have room, or null if those are many.
create or replace function _hosts_with_room(r _resource) returns text[]
language plpgsql stable set enable_sort = off set jit = off as $$
declare
    v_hosts text[] := array(select host from _host where resource_id = r.id and room > 0 order by busy = 0, room limit 33);
begin
    return case when cardinality(v_hosts) <= 32 then v_hosts end;
end $$;

-- `requires` as a query, which checks a host's tags in one step. Null: any host will do.
create or replace function _tag_query(p_options jsonb) returns tsquery
language sql stable as $$
    select string_agg('(''' || replace(choice, '|', '''|''') || ''')', '&')::tsquery
    from jsonb_array_elements_text(p_options -> 'requires') choice
$$;

create or replace function _has_tags(p_tags text[], p_query tsquery) returns boolean
language sql immutable as $$ select p_query is null or array_to_tsvector(p_tags) @@ p_query $$;

create or replace function _check_tags(p_what text, p_tags text[]) returns void
language plpgsql as $$
begin
    if cardinality(p_tags) > 256 then
        perform _refuse(format('%s names more than the limit of 256 tags', p_what), 'CO009');
    end if;
    perform _refuse(format('%s has the tag %s: a tag is 1 to 100 letters, digits and any of _ . : = + / -',
        p_what, _quoted(tag)))
    from unnest(p_tags) tag where (tag ~ '^[\w.:=+/-]{1,100}$') is not true;
end $$;

create or replace function _require_host(r _resource, p_host text, p_verb text) returns void
language plpgsql as $$
begin
    if p_host is null then
        perform _refuse(format('resource %s has slots per host: say which host %s', _quoted(r.name), p_verb));
    end if;
end $$;

create or replace function _host_refusal(r _resource, p_host text, p_weight integer, p_free numeric) returns _refusal
language sql stable as $$
    select row('host_slots', 'host', format('it needs %s of the slots of %s on host %s; %s free',
        p_weight, _quoted(r.name), _quoted(p_host), greatest(p_free, 0)), null)::_refusal
$$;

create or replace function _hosts_check(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
begin
    if p_kind = 'ticket' then
        perform _require_host(r, p_options ->> 'host', 'asks');
        if r.declared_hosts_only and not (_host_of(r, p_options ->> 'host')).declared then
            perform _refuse(format(
                'host %s has no slots of %s, which has them on declared hosts only: ask from one of those, or submit a job',
                _quoted(p_options ->> 'host'), _quoted(r.name)));
        end if;
    end if;
end $$;

create or replace function _hosts_allow(r _resource, l _ledger, p_lanes _front[], p_hosts text[], p_admitting boolean)
returns _limit[] language plpgsql as $$
begin
    return array(
        select row('hosts', 'host', null, named, null, coalesce(known.room, _unknown_hosts_slots(r)),
            coalesce(known.size, _unknown_hosts_slots(r)), _condition('host', named))::_limit
        from (select distinct unnest(p_hosts)) hosts (named)
        left join lateral (select * from _host where resource_id = r.id and host = named offset 0) known on true
        where named is not null
        union all  -- tickets from before it had slots per host
        select row('hosts', 'lane', array[ordinality], null, null, 0, 0, 'host/')::_limit
        from unnest(p_lanes) with ordinality where task is null and not shape ? 'host');
end $$;

create or replace function _hosts_refuse(
    r _resource, inout l _ledger, w _waiting, p_host text, x _limit, p_admitting boolean, out refusal _refusal
) language plpgsql as $$
begin
    refusal := _host_refusal(r, p_host, _weight(w.options), x.room);
end $$;

-- On a placed resource a host has one choice at a time, whose slots are numbered already.
create or replace function _hosts_charge(r _resource, inout l _ledger, inout choices _choice[])
language plpgsql as $$
declare
    v_closed int4multirange;
    v_slots integer[];
    v_before integer;
    v record;
    i integer;
    c _choice;
begin
    for v in
        select host, sum(weight)::integer as weight, array_agg(ordinality order by ordinality) as places
        from unnest(choices) with ordinality where weight > 0 group by host
    loop
        select held + disabled into v_closed from _host where resource_id = r.id and host = v.host;
        if not found then
            perform _add_host(r, v.host);
        end if;
        v_slots := coalesce((choices[v.places[1]]).slots, _lowest_free(coalesce(v_closed, '{}'), v.weight));
        perform _count_on_host(r, v.host, v.weight, _as_ranges(v_slots), '{}');
        v_before := 0;
        foreach i in array v.places loop
            c := choices[i];
            c.slots := v_slots[v_before + 1 : v_before + c.weight];
            v_before := v_before + c.weight;
            choices[i] := c;
        end loop;
    end loop;
end $$;

create or replace function _hosts_settle(r _resource, inout l _ledger, p_ended _ended[])
language plpgsql as $$
declare
    v record;
begin
    for v in
        select host, count(*), range_agg(int4range(slot, slot, '[]')) as slots
        from unnest(p_ended) ended, unnest(ended.slots) slot group by host
    loop
        perform _count_on_host(r, v.host, -v.count, '{}', v.slots);
        l := _wake(l, array[_condition('host', v.host)]);
    end loop;
end $$;

create or replace view _forgotten_hosts as
select resource_id, host from _host
where not declared and busy = 0
    and not exists (select from _worker where host = _host.host and _host.resource_id = any(resources) offset 0);

create or replace function _hosts_prune(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_id bigint;
begin
    for v_id in select distinct resource_id from _forgotten_hosts loop
        continue when not _try_ledger(v_id);
        delete from _host
        where resource_id = v_id and host = any(array(select host from _forgotten_hosts where resource_id = v_id));
    end loop;
    return false;
end $$;

-- Declares a host, and changes what is given of it.
create or replace function set_host(
    resource text, host text, capacity integer default null, tags text[] default null,
    disabled_slots integer[] default null, declared boolean default null
) returns void language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    v record := _open((_find_resource(resource)).id);
    r _resource := v.r;
    v_host _host := _host_of(r, host);
begin
    perform _check_name('host', host), _check_at_least('capacity', capacity, 0), _check_tags('tags', tags),
        _check_whole_devices(r, 'capacity', capacity);
    if r.per_host is null then
        perform _refuse(format('resource %s has no slots per host: set per_host first', _quoted(resource)));
    elsif not declared and num_nonnulls(capacity, tags, disabled_slots) > 0 then
        perform _refuse('a host that is not declared has no capacity, tags or disabled slots');
    elsif not declared then
        tags := '{}';
        disabled_slots := '{}';
    elsif capacity is null and num_nonnulls(tags, disabled_slots, declared) > 0 then
        capacity := v_host.capacity;
    end if;
    -- A host that is out of use keeps its disabled slots.
    perform _refuse(format('host %s has the slots 0 to %s, so slot %s cannot be disabled',
        _quoted(host), most - 1, coalesce(slot::text, 'null')))
    from unnest(disabled_slots) slot, coalesce(nullif(coalesce(capacity, r.per_host), 0), 2147483647) most
    where (slot between 0 and most - 1) is not true;

    v_host.out_by_apply := v_host.out_by_apply and capacity is not distinct from 0 and num_nonnulls(tags, disabled_slots) > 0;
    v_host.capacity := capacity;
    v_host.declared := declared is not false;
    v_host.tags := case when tags is null then v_host.tags else _sorted_names(to_jsonb(tags)) end;
    v_host.disabled := case when disabled_slots is null then v_host.disabled else _as_ranges(disabled_slots) end;
    v_host := _measured(r, v_host);
    insert into _host select v_host.* on conflict on constraint _host_pkey do update set
        capacity = v_host.capacity, out_by_apply = v_host.out_by_apply, declared = v_host.declared, tags = v_host.tags,
        disabled = v_host.disabled, usable = v_host.usable, size = v_host.size, room = v_host.room;
    perform _advance(r, _wake(v.l, array[_condition('host', host), 'size/' || _condition('host', host)]));
end $$;
comment on function set_host is
    'Declares a host, with its own number of slots, its tags and its disabled slots. What is not given stays, except '
    'that a call with none of them goes back to the resource''s per_host. declared => false forgets all of it.';

create or replace function slots_on_host(resources text[], host text) returns jsonb
language plpgsql stable security definer set search_path from current as $$
begin
    return coalesce((
        select jsonb_object_agg(r.name, case when known.declared or not r.declared_hosts_only then _count_slots(known.usable) end)
        from _resource r, _host_of(r, slots_on_host.host) known where r.name = any(resources) and r.per_host is not null), '{}');
end $$;
comment on function slots_on_host is
    'How many slots a host has of each of these resources that has slots per host. Null: none, since it is not declared.';
