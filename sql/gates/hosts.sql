-- The gate of slots per host. Each host numbers its own from 0.

create or replace function _hosts_settings(r _resource) returns text[]
language sql immutable as $$ select case when r.per_host is not null then array['hosts'] end $$;

create or replace function _host_capacity(r _resource, p_host text) returns integer
language plpgsql stable as $$
begin
    return case when p_host is null
        then greatest(r.per_host, (select max(capacity) from _host where resource_id = r.id))
        else coalesce((select capacity from _host where resource_id = r.id and host = p_host), r.per_host) end;
end $$;

create or replace function _host_room(r _resource, p_host text) returns bigint
language plpgsql stable as $$
begin
    return case when p_host is null then 0 else coalesce((
        select coalesce(capacity, r.per_host) - busy from _host
        where resource_id = r.id and host = p_host), r.per_host) end;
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

create or replace function _free_host_slots(p_resource_id bigint, p_host text, p_count bigint, p_slots int4multirange)
returns void language plpgsql as $$
begin
    delete from _host where resource_id = p_resource_id and host = p_host and busy = p_count and capacity is null;
    if not found then
        update _host set busy = busy - p_count, held = held - p_slots
        where resource_id = p_resource_id and host = p_host;
    end if;
end $$;

create or replace function _hosts_check(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
begin
    perform _require_host(r, p_options ->> 'host', 'asks') where p_kind = 'ticket';
end $$;

create or replace function _hosts_allow(r _resource, l _ledger, p_lanes _front[], p_hosts text[], p_admitting boolean)
returns _limit[] language plpgsql as $$
begin
    return array(
        select row('hosts', 'host', null, named, null, coalesce(known.capacity, r.per_host) - coalesce(known.busy, 0),
            coalesce(known.capacity, r.per_host), _condition('host', named))::_limit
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

create or replace function _hosts_charge(r _resource, inout l _ledger, inout choices _choice[])
language plpgsql as $$
declare
    v_slots integer[];
    v_before integer;
    v record;
    i integer;
    c _choice;
begin
    for v in
        select host, sum(weight)::integer as weight, array_agg(ordinality order by ordinality) as places
        from unnest(choices) with ordinality group by host
    loop
        v_slots := _lowest_free(coalesce((select held from _host where resource_id = r.id and host = v.host), '{}'),
            v.weight);
        insert into _host (resource_id, host, busy, held) values (r.id, v.host, v.weight, _as_ranges(v_slots))
        on conflict (resource_id, host) do update set busy = _host.busy + excluded.busy, held = _host.held + excluded.held;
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
        perform _free_host_slots(r.id, v.host, v.count, v.slots);
        l := _wake(l, array[_condition('host', v.host)]);
    end loop;
end $$;
