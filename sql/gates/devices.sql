-- Sets of slot numbers, and devices: runs of slots_per_device slots. A request takes as many whole devices
-- as its weight fills, and the rest within one more.

create or replace function _count_slots(p_slots int4multirange) returns integer
language plpgsql immutable as $$
begin
    if p_slots = '{}' then
        return 0;
    elsif p_slots @> range_merge(p_slots) then
        return upper(p_slots) - lower(p_slots);
    end if;
    return (select sum(upper(run) - lower(run)) from unnest(p_slots) run);
end $$;

create or replace function _first_slots(p_slots int4multirange, p_count integer) returns integer[]
language sql immutable as $$ select _lowest_free('{[0,2147483647)}' - p_slots, p_count) $$;

create or replace function _slots_below(p_count integer) returns int4multirange
language sql immutable as $$ select int4multirange(int4range(0, p_count)) $$;

create or replace function _by_device(p_slots int4multirange, p_per_device integer)
returns table (device integer, slots int4multirange, count integer) language sql immutable as $$
    select device, part, _count_slots(part)
    from generate_series(lower(p_slots) / p_per_device, (upper(p_slots) - 1) / p_per_device) device, lateral (
        select p_slots * int4multirange(int4range(device * p_per_device, (device + 1) * p_per_device)) as part) own
$$;

-- The largest weight that these slots take. Every smaller one fits too.
create or replace function _largest_fit(p_slots int4multirange, p_per_device integer) returns integer
language plpgsql immutable as $$
begin
    if p_per_device is null or p_slots = '{}' then
        return _count_slots(p_slots);
    end if;
    return (
        select coalesce(sum(count) filter (where count = p_per_device), 0)
            + coalesce(max(count) filter (where count < p_per_device), 0)
        from _by_device(p_slots, p_per_device));
end $$;

-- Slots for a weight that fits, with as many of p_preferred as can be. A part of a device goes to the fullest one.
create or replace function _pick_slots(
    p_slots int4multirange, p_weight integer, p_per_device integer, p_preferred int4multirange default '{}'
) returns int4multirange language plpgsql immutable as $$
declare
    v_first integer;
    v_whole int4multirange;
    v_rest integer := p_weight % p_per_device;
begin
    if p_per_device is null then
        v_first := least(_count_slots(p_slots * p_preferred), p_weight);
        return _as_ranges(case when v_first > 0 then _first_slots(p_slots * p_preferred, v_first) end
            || _first_slots(p_slots - p_preferred, p_weight - v_first));
    end if;
    select coalesce(range_agg(slots), '{}') into v_whole from (
        select slots from _by_device(p_slots, p_per_device) where count = p_per_device
        order by _count_slots(slots * p_preferred) desc, device limit p_weight / p_per_device) whole;
    return v_whole + case when v_rest = 0 then '{}' else _pick_slots((
        select slots from _by_device(p_slots - v_whole, p_per_device) where count >= v_rest
        order by least(_count_slots(slots * p_preferred), v_rest) desc, count, device limit 1),
        v_rest, null, p_preferred) end;
end $$;

create or replace function _device_indexes(p_slots integer[], p_per_device integer) returns jsonb
language sql immutable as $$
    select jsonb_agg(distinct slot / p_per_device order by slot / p_per_device) from unnest(p_slots) slot
$$;

-- Turns the option `devices` into a weight, rounding up to whole slots.
create or replace function _with_weight_of_devices(r _resource, p_options jsonb) returns jsonb
language plpgsql as $$
declare
    v_devices numeric := p_options -> 'devices';
    v_weight numeric := greatest(ceil(round(v_devices * coalesce(r.slots_per_device, 1), 2)), 1);
begin
    if p_options ? 'weight' then
        perform _refuse('a request has a weight or devices, not both');
    elsif r.slots_per_device is null and v_devices % 1 <> 0 then
        perform _refuse(format('devices %s is a part of a device, and %s has no slots_per_device',
            v_devices, _quoted(r.name)));
    end if;
    return p_options - 'devices' || _checked_options('job', jsonb_build_object('weight', v_weight));
end $$;

create or replace function _check_whole_devices(r _resource, p_what text, p_slots integer) returns void
language plpgsql as $$
begin
    if p_slots % r.slots_per_device <> 0 then
        perform _refuse(format('%s counts slots, and %s is no whole number of devices with slots_per_device %s',
            p_what, p_slots, r.slots_per_device));
    elsif p_slots / r.slots_per_device > 1024 then
        perform _refuse(format('%s makes more than the limit of 1024 devices', p_what), 'CO009');
    end if;
end $$;
