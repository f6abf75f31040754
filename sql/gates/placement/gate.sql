-- The gate of placement: which slots of which hosts a request gets, where counting is not enough.
--
-- A resource is *placed* if it has backfill or devices, and from its first request that requires tags, is a gang
-- or is preemptible. Its requests are then admitted one at a time, by walk.sql in place of kernel/promote.sql:
--
--     spots.sql       where a request can start now, and its start
--     promises.sql    what is held back for one that cannot, and who may use that meanwhile
--     preemption.sql  whom it may stop
--     keeping.sql     the promises that outlast a turn
--     sifting.sql     which requests of a long queue need not be asked
--     gangs.sql       one job on several hosts
--     reasons.sql     what `why` says
--
-- A resource without slots per host is placed as if it were one host, named ''.

create or replace function _placement_options() returns jsonb
language sql immutable as $$ select '{
    "requires":       {"type": "names", "lane": true, "default": [], "gate": "placement"},
    "hosts":          {"type": "integer", "only": "job", "lane": true, "min": 1, "max": 1000, "gate": "placement"},
    "preemptible":    {"type": "boolean", "lane": true, "default": false, "gate": "placement"},
    "devices":        {"type": "number", "min": 0.001, "max": 100000},
    "device_indexes": {"private": true},
    "members":        {"private": true},
    "gang":           {"private": true}
}'::jsonb $$;

-- Once on, it stays on until _placement_prune finds the resource empty.
create or replace function _placement_settings(r _resource) returns text[]
language plpgsql stable as $$
begin
    return case when r.backfill or r.slots_per_device is not null
        or (select 'placement' = any(gates) from _resource where id = r.id) then array['placement'] end;
end $$;

-- A fold has met the first request that needs it.
create or replace function _start_placing(inout l _ledger)
language plpgsql as $$
begin
    update _resource set gates = array_append(gates, 'placement') where id = l.resource_id and 'placement' <> all(gates);
    l.placed := true;
    l.alarm_at := l.turn_at;  -- in case this turn has promoted already
    l := _wake_all(l);
end $$;

create or replace function _members(p_options jsonb) returns integer
language sql immutable as $$ select coalesce((p_options -> 'hosts')::integer, 1) $$;

-- Why the known hosts could never run a request, or null. One that is out of use counts, since it may come back.
create or replace function _lack_of_hosts(r _resource, p_options jsonb) returns text
language plpgsql stable as $$
declare
    v_tags tsquery := _tag_query(p_options);
    v_weight integer := _weight(p_options);
    v_members integer := _members(p_options);
    v_required text := (select string_agg(choice, ' and ') from jsonb_array_elements_text(p_options -> 'requires') choice);
    v_count bigint;
begin
    if p_options ? 'host' then
        return case when not _has_tags((_host_of(r, p_options ->> 'host')).tags, v_tags)
            then format('it requires %s, which its host %s does not have', v_required, _quoted(p_options ->> 'host')) end;
    elsif v_tags is null and v_members = 1 then
        return null;
    end if;
    select count(*) into v_count from (
        select from _host where resource_id = r.id and (size >= v_weight or capacity = 0) and _has_tags(tags, v_tags)
        limit v_members) able;
    if v_count < v_members and v_tags is null and not r.declared_hosts_only then
        -- Hosts whose workers no turn has heard of yet. Before the first worker, nothing is known of how many there are.
        select v_count + count(distinct host) into v_count from _worker k
        where r.id = any(resources) and r.per_host >= v_weight
            and not exists (select from _host where resource_id = r.id and host = k.host);
        if v_count = 0 and not exists (select from _host where resource_id = r.id) then
            return null;
        end if;
    end if;
    if v_count >= v_members then
        return null;
    elsif v_tags is not null and not exists (select from _host where resource_id = r.id and _has_tags(tags, v_tags)) then
        return format('it requires %s, which no host of %s has; their tags are: %s', v_required, _quoted(r.name), coalesce((
            select left(string_agg(distinct tag, ', ' order by tag), 500) from _host, unnest(tags) tag
            where resource_id = r.id), 'none'));
    end if;
    return format('it needs %s with %s%s, and %s has %s', case v_members when 1 then 'a host' else v_members || ' hosts' end,
        case v_weight when 1 then 'a slot' else v_weight || ' slots' end, ' and ' || v_required, _quoted(r.name), v_count);
end $$;

create or replace function _placement_check(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
declare
    v_fault text;
begin
    if p_options ?| '{requires,hosts}' then
        perform _check_tags('requires', array_agg(tag))
        from jsonb_array_elements_text(p_options -> 'requires') choice, string_to_table(choice, '|') tag;
        if r.per_host is null then
            perform _refuse(format('the options requires and hosts are for a resource with slots per host, and %s has none',
                _quoted(r.name)));
        end if;
        v_fault := coalesce(_gang_fault(r, p_options), _lack_of_hosts(r, p_options));
        perform _refuse('the request can never be admitted: ' || v_fault) where v_fault is not null;
    end if;
    -- An enqueue tells only idle workers, and there may be none.
    if p_kind = 'job' and r.notify and not p_options ? 'notify' then
        perform _notify(owner, '{"work": true}') from _running
        where resource_id = r.id and preemptible and owner is not null and stopped_for is null
            and static < case when r.fair_share then 9223372036854775807 else _static_priority(r, p_options) end
        order by static limit 1;
    end if;
end $$;

-- A resource's own slots, as a host.
create or replace function _only_host(r _resource, l _ledger) returns _host
language sql immutable as $$
    select _measured(r, row(r.id, '', coalesce(r.capacity, 2147483647), l.busy, l.held, false, true, '{}', '{}',
        null, null, null, '{}')::_host)
$$;

create or replace function _place_named(r _resource, l _ledger, p_host text) returns _host
language plpgsql stable as $$
begin
    return case when r.per_host is null then _only_host(r, l) else _host_of(r, p_host) end;
end $$;

-- The walk has chosen the slots, unless this is a share for a request of another resource.
create or replace function _placement_charge(r _resource, inout l _ledger, inout choices _choice[])
language plpgsql as $$
declare
    v_host _host;
    w _waiting;
    c _choice;
begin
    for i in 1 .. cardinality(choices) loop
        c := choices[i];
        continue when c.weight = 0;
        if c.slots is null and coalesce(r.per_host, r.capacity) is not null then
            select * into w from _waiting where id = c.id;
            v_host := _place_named(r, l, c.host);
            c.slots := _first_slots(_pick_slots(
                _open_slots(v_host, _promises_before(r, w)) - v_host.held, c.weight, r.slots_per_device), c.weight);
        end if;
        if r.per_host is null then
            l.held := l.held + _as_ranges(c.slots);
        end if;
        if r.slots_per_device is not null then
            c.options := c.options || jsonb_build_object('device_indexes', _device_indexes(c.slots, r.slots_per_device));
        end if;
        insert into _running values (
            r.id, c.id, coalesce((c.options -> 'part_of')::bigint, c.id),
            case when r.per_host is null then '' else c.host end, _as_ranges(c.slots), c.weight,
            coalesce(jsonb_array_length(c.options #> '{gang,peers}'), 1), coalesce(c.options ->> 'tenant', ''),
            _static_priority(r, c.options), c.worker, l.turn_at, l.turn_at + _span(c.options -> 'lasts'),
            c.options ? 'preemptible', null);
        choices[i] := c;
    end loop;
end $$;

create or replace function _placement_settle(r _resource, inout l _ledger, p_ended _ended[])
language plpgsql as $$
begin
    delete from _running where ctid = any(array(
        select (select ctid from _running where id = ended.id and resource_id = r.id) from unnest(p_ended) ended));
end $$;

-- Goes back to admission by counts where only requests had asked for placement, and none is left.
create or replace function _placement_prune(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_id bigint;
    l _ledger;
begin
    for v_id in
        select id from _resource, _ledger_of(id)
        where 'placement' = any(gates) and not backfill and slots_per_device is null and busy + depth + parked = 0
    loop
        continue when not _try_ledger(v_id);
        l := (_open(v_id)).l;
        update _resource set gates = array_remove(gates, 'placement')
        where id = v_id and not backfill and slots_per_device is null and l.busy + l.depth + l.parked = 0;
        l.placed := l.placed and not found;
        perform _save(l);
    end loop;
    return false;
end $$;
