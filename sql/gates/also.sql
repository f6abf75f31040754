-- Requests for several resources at once (the `also` option).
--
-- Such a request waits in its own resource's queue. At the head it tries the ledgers of the others
-- without waiting, and takes everything or nothing. If it must wait, it leaves a claim on each, which
-- holds slots back from younger requests; and it gives way to older requests in their queues. Since
-- a request only ever waits for older ones across queues, there is no cycle and nobody starves.

create or replace function _also(p_options jsonb)
returns table (resource _resource, weight integer) language plpgsql stable as $$
begin
    return query
    select found_resource, part.value::integer
    from jsonb_each(p_options -> 'also') part,
        lateral (select * from _resource where name = part.key offset 0) r,
        lateral (select r::_resource) as typed (found_resource)
    order by r.id;
end $$;

create or replace function _check_also(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
declare
    v_name text;
    v_weight jsonb;
    v_fault text;
    v_other _resource;
begin
    if (select count(*) from jsonb_object_keys(p_options -> 'also')) > 16 then
        perform _refuse('also names more than the limit of 16 resources', 'CO009');
    end if;
    for v_name, v_weight in select * from jsonb_each(p_options -> 'also') loop
        v_other := _find_resource(v_name);
        v_fault := _option_fault(_option_specs() -> 'weight', v_weight);
        if v_other.id = r.id then
            perform _refuse(format('also names %s, which is the resource asked for', _quoted(v_name)));
        elsif v_fault is not null then
            perform _refuse(format('the weight of %s in also %s', _quoted(v_name), v_fault));
        end if;
        perform _check_accepts(v_other);
        perform _check_request(v_other, p_kind, p_options, v_weight::integer);
    end loop;
end $$;

create or replace function _lock_also(p_options jsonb) returns boolean
language plpgsql as $$
begin
    return (select bool_and(_try_ledger((resource).id)) from _also(p_options));
end $$;

-- Why one of the other resources cannot be had now. A scope of `lane` holds nothing back.
create or replace function _also_refusal(
    w _waiting, p_host text, p_now timestamptz, p_admitting boolean,
    out refusal _refusal, out refused_by bigint
) language plpgsql as $$
declare
    r _resource;
    l _ledger;
    v_part record;
    v_refusal _refusal;
    v_head _lane;
begin
    for v_part in select * from _also(w.options) loop
        r := v_part.resource;
        select * into l from _ledger where resource_id = r.id;
        l.turn_at := p_now;
        if r.state = 'paused' or v_part.weight > _largest_weight(r, p_host, w.options ->> 'tenant')
            or (r.per_host is not null and p_host is null)
        then
            v_refusal := row(
                case when r.state = 'paused' then 'paused' else 'weight' end, 'lane',
                format('%s is %s', _quoted(r.name),
                    case when r.state = 'paused' then 'paused' else 'too small for it' end), null);
        else
            v_refusal := _refusal(r, l, w, p_host, v_part.weight, p_admitting);
        end if;
        if v_refusal.scope in ('lane', 'tenant') then
            v_refusal.scope := 'lane';
            refusal := v_refusal;
            refused_by := r.id;
            return;
        elsif v_refusal.gate is null and l.depth > 0 then
            v_head := (_next_lanes(r, l, _offers(r.id, p_now), l.passed, '{}', '{}', 1))[1];
            if (v_head.head_at, v_head.head_id) < (w.queued_at, w.id)
                and (r.per_host is null or coalesce(v_head.shape ->> 'host', p_host) = p_host)
            then
                v_refusal := row('slots', 'resource', format(
                    'an older request waits for %s', _quoted(r.name)), null);
            end if;
        end if;
        if refusal.gate is null and v_refusal.gate is not null then
            refusal := v_refusal;
            refused_by := r.id;
        end if;
    end loop;
end $$;

-- Leaves claims for a refused request. Those of weight 0 hold nothing back: they only see to it
-- that this resource gets a turn after the other one has.
create or replace function _claim_also(
    w _waiting, p_host text, p_refusal _refusal, p_refused_by bigint
) returns void language plpgsql as $$
begin
    insert into _claim (resource_id, id, claimant_resource_id, queued_at, weight, host)
    select resource_id, w.id, w.resource_id, w.queued_at,
        case when p_refusal.scope = 'lane' then 0
            when resource_id = p_refused_by and p_refusal.retry_at is not null then _everything()
            else weight end,
        p_host
    from (
        select (resource).id, weight from _also(w.options)
        union all
        select w.resource_id, _weight(w.options)) parts (resource_id, weight)
    on conflict (resource_id, id) do update set weight = excluded.weight, host = excluded.host;
    update _ledger set linked = true
    where resource_id = any(array(select (resource).id from _also(w.options))) and not linked;
end $$;

-- A resource that is only asked for through `also` has no callers of its own to recover it, so
-- those who wait for it come back when something is due there, and give it a turn.
create or replace function _attend_to(inout l _ledger, p_resource_id bigint)
language plpgsql as $$
declare
    v_due_at timestamptz := (select due_at from _ledger where resource_id = p_resource_id);
begin
    if v_due_at <= l.turn_at then
        l.neighbours := array_append(l.neighbours, p_resource_id);
    else
        l.alarm_at := least(l.alarm_at, v_due_at);
    end if;
end $$;

-- Drops the claims that this turn did not renew, and notes who is owed a turn as a result.
create or replace function _settle_claims(r _resource, inout l _ledger, p_kept bigint[], p_changed boolean)
language plpgsql as $$
begin
    with dropped as (
        delete from _claim where claimant_resource_id = r.id and id <> all(p_kept)
        returning resource_id)
    select l.neighbours || array_agg(distinct resource_id), p_changed or count(*) > 0
    into l.neighbours, p_changed from dropped;
    if p_changed then
        l.neighbours := l.neighbours
            || array(select distinct claimant_resource_id from _claim where resource_id = r.id);
    end if;
    l.linked := exists (select from _claim where resource_id = r.id);
end $$;

create or replace function _take_also(
    r _resource, inout l _ledger, w _waiting, p_host text, p_ttl interval, out also_slots jsonb
) language plpgsql as $$
declare
    v_part record;
    v_other _ledger;
    v_taken record;
begin
    also_slots := '{}';
    l.last_token := greatest(_token_base(l), (
        select max(last_token) from _ledger
        where resource_id = any(array(select (resource).id from _also(w.options)))));
    for v_part in select * from _also(w.options) loop
        select * into v_other from _ledger where resource_id = (v_part.resource).id;
        v_other.turn_at := l.turn_at;
        v_other := _charge(v_part.resource, v_other, w, p_host, v_part.weight);
        v_taken := _take_slots(v_part.resource, v_other, p_host, v_part.weight);
        v_other := v_taken.l;
        v_other.last_token := l.last_token + 1;
        v_other.due_at := least(v_other.due_at, l.turn_at + p_ttl);
        perform _save(v_other);
        insert into _hold values (w.id, v_other.resource_id, v_part.weight, v_taken.slots);
        also_slots := also_slots
            || jsonb_build_object((v_part.resource).name, coalesce(v_taken.slots, '{}'));
        l.neighbours := array_append(l.neighbours, v_other.resource_id);
    end loop;
end $$;

-- The caller holds the ledgers of all the resources concerned.
create or replace function _free_also(inout l _ledger, h _history)
language plpgsql as $$
declare
    v_hold _hold;
    v_resource _resource;
    v_other _ledger;
begin
    for v_hold in delete from _hold where id = h.id returning * loop
        select * into v_resource from _resource where id = v_hold.resource_id;
        select * into v_other from _ledger where resource_id = v_hold.resource_id;
        v_other.turn_at := l.turn_at;
        v_other.busy := v_other.busy - v_hold.weight;
        if v_resource.per_host is null then
            v_other.held := v_other.held - _as_ranges(v_hold.slots);
        end if;
        perform _save(_settle(v_resource, v_other, h, v_hold.weight, v_hold.slots));
        l.neighbours := array_append(l.neighbours, v_hold.resource_id);
    end loop;
end $$;

-- Everything that holds slots of a resource, from whichever queue it came.
create or replace function _holdings(p_resource_id bigint)
returns table (id bigint, tenant text, host text, weight integer, slots integer[], expires_at timestamptz)
language sql stable as $$
    select id, options ->> 'tenant', host, weight, slots, expires_at from _lease
    where resource_id = p_resource_id
    union all
    select h.id, s.options ->> 'tenant', s.host, h.weight, h.slots, s.expires_at
    from _hold h, lateral (select * from _lease where id = h.id offset 0) s
    where h.resource_id = p_resource_id
$$;
