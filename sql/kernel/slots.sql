-- The resource's own slots, and their numbers.

create or replace function _as_ranges(p_slots integer[]) returns int4multirange
language plpgsql immutable as $$
begin
    if cardinality(p_slots) = 1 then
        return int4multirange(int4range(p_slots[1], p_slots[1], '[]'));
    end if;
    return (select coalesce(range_agg(int4range(one_slot, one_slot, '[]')), '{}') from unnest(p_slots) one_slot);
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
        select one_slot from unnest(v_free) gap,
            generate_series(lower(gap), least(upper(gap), lower(gap) + p_count) - 1) one_slot
        limit p_count);
end $$;

create or replace function _has_room(r _resource, p_busy bigint) returns boolean
language sql immutable
as $$ select r.state <> 'paused' and (r.capacity is null or p_busy < r.capacity) $$;

create or replace function _slot_refusal(r _resource, p_busy bigint, p_weight integer, p_held bigint default 0)
returns _refusal language sql stable as $$
    select row('slots', 'resource', format(
        'it needs %s of the %s slots of %s; %s in use%s', p_weight, r.capacity, _quoted(r.name),
        p_busy, ', ' || nullif(p_held, 0) || ' held back for an older request'), null)::_refusal
$$;

-- Raises if the request could never be admitted. It runs in the caller's transaction: no locks.
create or replace function _check_request(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
declare
    v_largest integer;
begin
    if p_options ? 'weight' then
        v_largest := _largest_weight(r, p_options ->> 'host', p_options ->> 'tenant');
    end if;
    if _weight(p_options) > greatest(v_largest, 1) and v_largest is not null then
        perform _refuse(format(
            'weight %s can never be admitted: the capacity of %s for this request is %s%s',
            _weight(p_options), _quoted(r.name), v_largest,
            _bound_note(r, p_options ->> 'host', p_options ->> 'tenant', v_largest)));
    end if;
    perform _check(r, p_kind, p_options);
end $$;

-- The mean run time, as the best guess at how much longer a running request will take.
create or replace function _typical_run(l _ledger) returns double precision
language sql immutable
as $$ select case when l.total_run > 0 then l.total_run / l.runs else 1 end $$;
