-- Slot numbers, for the whole resource or per host.

create or replace function _as_ranges(p_slots integer[]) returns int4multirange
language plpgsql immutable as $$
begin
    if cardinality(p_slots) = 1 then
        return int4multirange(int4range(p_slots[1], p_slots[1], '[]'));
    end if;
    return (select coalesce(range_agg(int4range(s, s, '[]')), '{}') from unnest(p_slots) s);
end $$;

-- The lowest numbers not held. They are below the capacity whenever there is room for that many.
create or replace function _lowest_free(p_held int4multirange, p_count integer) returns integer[]
language plpgsql immutable as $$
declare
    v_free int4multirange := '{[0,2147483647)}' - p_held;
begin
    if p_count = 1 then
        return array[lower(v_free)];
    end if;
    return array(
        select s from unnest(v_free) gap,
            generate_series(lower(gap), least(upper(gap), lower(gap) + p_count) - 1) s
        limit p_count);
end $$;

create or replace function _take_slots(
    r _resource, inout l _ledger, p_host text, p_count integer, out slots integer[]
) language plpgsql as $$
begin
    l.busy := l.busy + p_count;
    if r.per_host is not null then
        slots := _lowest_free(
            coalesce((select held from _host where resource_id = r.id and host = p_host), '{}'), p_count);
        insert into _host as h (resource_id, host, busy, held)
        values (r.id, p_host, p_count, _as_ranges(slots))
        on conflict (resource_id, host) do update
            set busy = h.busy + excluded.busy, held = h.held + excluded.held;
    elsif r.capacity is not null then
        slots := _lowest_free(l.held, p_count);
        l.held := l.held + _as_ranges(slots);
    end if;
end $$;

create or replace function _free_host_slots(p_resource_id bigint, p_host text, p_slots integer[])
returns void language plpgsql as $$
begin
    update _host set busy = busy - cardinality(p_slots), held = held - _as_ranges(p_slots)
    where resource_id = p_resource_id and host = p_host;
    delete from _host
    where resource_id = p_resource_id and host = p_host and busy = 0 and capacity is null;
end $$;

create or replace function _host_room(r _resource, p_host text) returns bigint
language plpgsql stable as $$
begin
    return case when p_host is null then 0 else coalesce((
        select coalesce(capacity, r.per_host) - busy from _host
        where resource_id = r.id and host = p_host), r.per_host) end;
end $$;

-- The weight of a claim that holds back the whole resource, however large.
create or replace function _everything() returns integer
language sql immutable return 2147483647;

-- Slots that older requests from other resources' queues have claimed count as taken.
create or replace function _slot_refusal(
    r _resource, l _ledger, w _waiting, p_host text, p_weight integer
) returns _refusal language plpgsql stable as $$
declare
    v_claimed bigint := 0;
    v_claimed_on_host bigint := 0;
begin
    if l.linked then
        select coalesce(sum(weight), 0), coalesce(sum(weight) filter (where host = p_host), 0)
        into v_claimed, v_claimed_on_host from _claim
        where resource_id = r.id and claimant_resource_id <> w.resource_id
            and (queued_at, id) < (w.queued_at, w.id);
    end if;
    if v_claimed >= _everything() then
        return row('slots', 'resource', format(
            '%s is held back for an older request', _quoted(r.name)), null)::_refusal;
    elsif r.capacity - l.busy - v_claimed < p_weight then
        return row('slots', 'resource', format(
            'it needs %s of the %s slots of %s; %s in use%s', p_weight, r.capacity, _quoted(r.name),
            l.busy, ', ' || nullif(v_claimed, 0) || ' held back for an older request'), null)::_refusal;
    end if;
    if r.per_host is not null then
        if _host_room(r, p_host) - v_claimed_on_host < p_weight then
            return row('host_slots', 'host', format(
                'it needs %s of the slots of %s on host %s; %s free', p_weight, _quoted(r.name),
                _quoted(p_host), greatest(_host_room(r, p_host) - v_claimed_on_host, 0)), null)::_refusal;
        end if;
    end if;
    return null;
end $$;

-- The most slots that one request could ever get. Null: no limit.
create or replace function _largest_weight(r _resource, p_host text, p_tenant text) returns integer
language plpgsql stable as $$
begin
    return least(
        r.capacity,
        case when r.per_host is null then null
            when p_host is null then greatest(
                r.per_host, (select max(capacity) from _host where resource_id = r.id))
            else coalesce(
                (select capacity from _host where resource_id = r.id and host = p_host), r.per_host)
        end,
        case when p_tenant is not null then coalesce(
            (select slot_limit from _tenant where resource_id = r.id and tenant = p_tenant),
            r.tenant_limit) end);
end $$;

create or replace function _check_fits(r _resource, p_kind text, p_options jsonb, p_weight integer)
returns void language plpgsql as $$
declare
    v_largest integer;
begin
    if r.per_host is not null and p_kind = 'ticket' and not p_options ? 'host' then
        perform _refuse(format('resource %s has slots per host: say which host asks', _quoted(r.name)));
    end if;
    if p_weight > 1 then
        v_largest := _largest_weight(r, p_options ->> 'host', p_options ->> 'tenant');
        if p_weight > v_largest then
            perform _refuse(format(
                'weight %s can never be admitted: the capacity of %s for this request is %s',
                p_weight, _quoted(r.name), v_largest));
        end if;
    end if;
end $$;
