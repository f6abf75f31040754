-- Requests for several resources at once (the `also` option).
--
-- Such a request waits in its own resource's queue. At the head it tries the ledgers of the others
-- without waiting, and takes everything or nothing. If it must wait, it leaves a claim on each, which
-- holds slots back from younger requests; and it gives way to older requests in their queues. Since
-- a request only ever waits for older ones across queues, there is no cycle, and no queue starves another.

create or replace function _also_options() returns jsonb
language sql immutable as $$ select '{
    "also": {"type": "object", "lane": true, "default": {}, "gate": "also"}
}'::jsonb $$;

-- A request's options as another of its resources sees them: the gates of the request are its own resource's.
create or replace function _part_options(p_options jsonb, p_weight integer) returns jsonb
language sql stable as $$ select p_options - _switches() || jsonb_build_object('weight', p_weight) $$;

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

create or replace function _also_check(r _resource, p_kind text, p_options jsonb) returns void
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
        perform _check_request(v_other, p_kind, _part_options(p_options, v_weight::integer));
    end loop;
end $$;

create or replace function _lock_also(p_options jsonb) returns boolean
language plpgsql as $$
begin
    return (select bool_and(_try_ledger((resource).id)) from _also(p_options));
end $$;

-- Whether a request that is older than w, and that no limit of its own holds, is first in a resource's queue.
create or replace function _older_waits(r _resource, l _ledger, w _waiting, p_host text) returns boolean
language plpgsql as $$
declare
    v_offers _offer[] := (_offers(r, l, null, '{}', 1)).offers;
    v_head _waiting;
    n _front;
begin
    foreach n in array _next_lanes(r, l, _open_conditions(l, array(
        select name from unnest(l.closed) name where name not like 'host/%')), l.passed, 16)
    loop
        continue when n.weight > r.capacity or (n.task is not null
            and not exists (select from unnest(v_offers) o where _serves(o.task_names, o.options, n.shape)));
        select * into v_head from _waiting where id = n.head_id;
        continue when not found or exists (
            select from unnest(_limits_of(r, l, v_head, n.shape ->> 'host', false)) x
            where x.room < case x.scope when 'resource' then null when 'host' then 1
                else _need(x.unit, v_head.options, n.weight) end);
        return (n.head_at, n.head_id) < (w.queued_at, w.id)
            and (r.per_host is null or coalesce(n.shape ->> 'host', p_host) = p_host);
    end loop;
    return false;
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
    v_request _waiting := w;
begin
    for v_part in select * from _also(w.options) loop
        r := v_part.resource;
        select * into l from _ledger_of(r.id);
        l.turn_at := p_now;
        if r.state = 'paused' or v_part.weight > _largest_weight(r, p_host, w.options ->> 'tenant')
            or (r.per_host is not null and p_host is null)
        then
            v_refusal := row(
                case when r.state = 'paused' then 'paused' else 'weight' end, 'lane',
                format('%s is %s', _quoted(r.name),
                    case when r.state = 'paused' then 'paused' else 'too small for it' end), null);
        else
            v_request.options := _part_options(w.options, v_part.weight);
            v_refusal := _refusal(r, l, v_request, p_host, p_admitting);
            if v_refusal.gate is null and l.placed then
                v_refusal := _promised_to_others(r, l, v_request, p_host);
            end if;
        end if;
        if v_refusal.scope in ('lane', 'group', 'request') then
            v_refusal.scope := replace(v_refusal.scope, 'group', 'lane');
            refusal := v_refusal;
            refused_by := r.id;
            return;
        elsif v_refusal.gate is null and l.depth > 0 and _older_waits(r, l, w, p_host) then
            v_refusal := row('slots', 'resource', format('an older request waits for %s', _quoted(r.name)), null);
        end if;
        if refusal.gate is null and v_refusal.gate is not null then
            refusal := v_refusal;
            refused_by := r.id;
        end if;
    end loop;
end $$;

-- The weight of a claim that holds back the whole resource, however large.
create or replace function _everything() returns integer
language sql immutable return 2147483647;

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
    v_due_at timestamptz := (select due_at from _ledger_of(p_resource_id));
begin
    if v_due_at <= l.turn_at then
        l.neighbours := array_append(l.neighbours, p_resource_id);
    else
        l.alarm_at := least(l.alarm_at, v_due_at);
    end if;
end $$;

-- Drops the claims that this turn did not renew, and notes who is owed a turn as a result.
create or replace function _settle_claims(r _resource, inout l _ledger, p_changed boolean)
language plpgsql as $$
begin
    with dropped as (
        delete from _claim where claimant_resource_id = r.id and id <> all(l.claiming)
        returning resource_id)
    select l.neighbours || array_agg(distinct resource_id), p_changed or count(*) > 0
    into l.neighbours, p_changed from dropped;
    if p_changed then
        l.neighbours := l.neighbours
            || array(select distinct claimant_resource_id from _claim where resource_id = r.id);
    end if;
    l.claiming := '{}';
    l.linked := exists (select from _claim where resource_id = r.id);
end $$;

-- A lease from another queue is recovered there.
create or replace function _attend_to_holds(inout l _ledger)
language plpgsql as $$
declare
    v_first timestamptz;
begin
    select min(s.expires_at), l.neighbours || array_agg(distinct s.resource_id) filter (where s.expires_at <= l.turn_at)
    into v_first, l.neighbours
    from _hold, lateral (select * from _lease where id = _hold.id offset 0) s where _hold.resource_id = l.resource_id;
    l.due_at := least(l.due_at, case when v_first <= l.turn_at then l.turn_at + interval '250 milliseconds'
        else v_first end);
end $$;

-- The gate of claims is on while a resource has any. Slots that older requests from other queues have
-- claimed count as taken, so the answer depends on each request's age.
create or replace function _claims_allow(r _resource, l _ledger, p_lanes _front[], p_hosts text[], p_admitting boolean)
returns _limit[] language plpgsql as $$
begin
    return array[row('claims', 'lane', array(select generate_subscripts(p_lanes, 1)), null, null, null, null,
        null)::_limit];
end $$;

create or replace function _claims_refuse(
    r _resource, inout l _ledger, w _waiting, p_host text, x _limit, p_admitting boolean, out refusal _refusal
) language plpgsql as $$
declare
    v_weight integer := _weight(w.options);
    v record;
begin
    select coalesce(sum(weight), 0) as claimed, coalesce(sum(weight) filter (where host = p_host), 0) as on_host
    into v from _claim
    where resource_id = r.id and claimant_resource_id <> w.resource_id and (queued_at, id) < (w.queued_at, w.id);
    if l.placed and exists (select from _promise where resource_id = r.id and id = w.id and stops) then
        return;
    elsif v.claimed >= _everything() then
        refusal := row('slots', 'resource', format('%s is held back for an older request', _quoted(r.name)), null);
    elsif r.capacity - l.busy - v.claimed < v_weight then
        refusal := _slot_refusal(r, l.busy, v_weight, v.claimed);
    elsif r.per_host is not null and _host_room(r, p_host) - v.on_host < v_weight then
        refusal := _host_refusal(r, p_host, v_weight, _host_room(r, p_host) - v.on_host);
    end if;
end $$;

-- It cannot count, and its lanes stay awake to renew their claims.
create or replace function _also_allow(r _resource, l _ledger, p_lanes _front[], p_hosts text[], p_admitting boolean)
returns _limit[] language plpgsql as $$
begin
    return array(
        select row('also', 'lane', array_agg(ordinality), null, null, null, null, null)::_limit
        from unnest(p_lanes) with ordinality where shape ? 'also');
end $$;

create or replace function _also_refuse(
    r _resource, inout l _ledger, w _waiting, p_host text, x _limit, p_admitting boolean, out refusal _refusal
) language plpgsql as $$
declare
    v record;
begin
    if p_admitting and not _lock_also(w.options) then
        refusal := row('slots', 'resource', 'another transaction is using one of its resources',
            l.turn_at + interval '5 milliseconds');
    else
        l.turn_at := greatest(l.turn_at, _now());
        v := _also_refusal(w, p_host, l.turn_at, p_admitting);
        refusal := v.refusal;
        if refusal.scope = 'request' then
            return;
        elsif p_admitting and refusal.gate is not null then
            perform _claim_also(w, p_host, refusal, v.refused_by);
            l := _attend_to(l, v.refused_by);
        end if;
    end if;
    if refusal.gate is not null then
        l.claiming := array_append(l.claiming, w.id);
        refusal.scope := case refusal.scope when 'lane' then 'lane' else 'needs' end;
    end if;
end $$;

create or replace function _also_charge(r _resource, inout l _ledger, inout choices _choice[])
language plpgsql as $$
declare
    v_part record;
    v_other _ledger;
    v_share _choice;
    v record;
    c _choice;
begin
    for i in 1 .. cardinality(choices) loop
        c := choices[i];
        continue when not c.options ? 'also';
        c.also_slots := '{}';
        l.last_token := greatest(_token_base(l), (
            select max(last_token) from _also(c.options), _ledger_of((resource).id)));
        for v_part in select * from _also(c.options) loop
            select * into v_other from _ledger_of((v_part.resource).id);
            v_other.turn_at := l.turn_at;
            v_share := c;
            v_share.options := _part_options(c.options, v_part.weight);
            v_share.weight := v_part.weight;
            v_share.slots := null;
            v := _charge(v_part.resource, v_other, '{}', array[v_share]);
            v_other := v.l;
            v_share := v.choices[1];
            if v_share.slots is null and (v_part.resource).capacity is not null then
                v_share.slots := _lowest_free(v_other.held, v_share.weight);
                v_other.held := v_other.held + _as_ranges(v_share.slots);
            end if;
            if _is_reordered(v_part.resource) then
                perform _on_filed(v_part.resource, v_other, array[coalesce(c.options ->> 'tenant', '')]);
            end if;
            v_other.busy := v_other.busy + v_share.weight;
            v_other.last_token := l.last_token + i;
            v_other.due_at := least(v_other.due_at, l.turn_at + _lease_ttl(r, c.options, '1 second'));
            perform _save(v_other);
            insert into _hold values (c.id, v_other.resource_id, v_share.weight, v_share.slots);
            c.also_slots := c.also_slots || jsonb_build_object((v_part.resource).name, coalesce(v_share.slots, '{}'));
            l.neighbours := array_append(l.neighbours, v_other.resource_id);
        end loop;
        choices[i] := c;
    end loop;
end $$;

-- The caller holds the ledgers of all the resources concerned.
create or replace function _also_settle(r _resource, inout l _ledger, p_ended _ended[])
language plpgsql as $$
declare
    v_hold _hold;
    v_other _ledger;
    v_ended _ended;
begin
    foreach v_ended in array p_ended loop
        continue when not v_ended.options ? 'also';
        for v_hold in delete from _hold where id = v_ended.id returning * loop
            select * into v_other from _ledger_of(v_hold.resource_id);
            v_other.turn_at := l.turn_at;
            v_other.busy := v_other.busy - v_hold.weight;
            v_other.held := v_other.held - _as_ranges(v_hold.slots);
            v_ended.options := _part_options(v_ended.options, v_hold.weight);
            v_ended.weight := v_hold.weight;
            v_ended.slots := v_hold.slots;
            perform _save(_settle(_resource, v_other, '{}', array[v_ended])) from _resource where id = v_hold.resource_id;
            l.neighbours := array_append(l.neighbours, v_hold.resource_id);
        end loop;
    end loop;
end $$;

-- Everything that holds slots of a resource, from whichever queue it came.
create or replace function _holdings(p_resource_id bigint)
returns table (id bigint, tenant text, host text, weight integer, slots integer[], expires_at timestamptz)
language sql stable as $$
    select id, options ->> 'tenant', host, weight, slots, expires_at from _lease
    where resource_id = p_resource_id
    union all
    select _hold.id, s.options ->> 'tenant', s.host, _hold.weight, _hold.slots, s.expires_at
    from _hold, lateral (select * from _lease where id = _hold.id offset 0) s
    where _hold.resource_id = p_resource_id
$$;
