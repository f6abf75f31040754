-- What a holder does with a lease, and cancellation.

create or replace function _stop_requested(p_id bigint) returns boolean
language plpgsql stable as $$
begin
    return exists (select from _mark where id = p_id and kind = 'stop');
end $$;

-- Why the holder of a lease should stop, if it should: 'cancelled', 'timeout', or the cause for which it gives way.
create or replace function _stop_cause(p_id bigint) returns text
language plpgsql as $$
begin
    return (
        select case kind when 'stop' then 'cancelled' when 'time_up' then 'timeout' else data ->> 'cause' end
        from _mark where id = p_id and kind in ('stop', 'time_up', 'give_way')
            and case when kind = 'time_up' then (data #>> '{}')::timestamptz <= _now() else true end
        order by kind = 'stop' desc, kind desc limit 1);
end $$;

create or replace function _renewed_until(p_expires_at timestamptz, p_ttl interval, p_admitted_at timestamptz, p_options jsonb)
returns timestamptz language sql volatile as $$
    select least(greatest(p_expires_at, _now() + p_ttl), p_admitted_at + _span(p_options -> 'lasts'))
$$;

-- Takes no ledger, so it works however long that is held. A lease that has expired but has not
-- been recovered is saved.
create or replace function renew(
    id bigint, token bigint,
    out status text, out expires_at timestamptz, out cancel_requested boolean, out details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_left interval;
    v_cause text;
begin
    update _lease s set expires_at = _renewed_until(s.expires_at, s.ttl, s.admitted_at, s.options)
    where s.id = id and s.token = token
    returning s.expires_at, least(s.ttl, s.admitted_at + _span(s.options -> 'lasts') - _now()) into expires_at, v_left;
    if v_left > '0' then
        status := 'renewed';
        v_cause := _stop_cause(id);
        details := jsonb_strip_nulls(jsonb_build_object('lease_ttl', _seconds(v_left), 'stop', nullif(v_cause, 'cancelled')));
    else
        status := 'lease_lost';
        expires_at := null;
        details := '{}';
    end if;
    cancel_requested := v_cause is not null;
end $$;

-- Never waits, so one lease in the middle of being released cannot delay the others.
create or replace function renew_many(ids bigint[], tokens bigint[]) returns table (
    id bigint, token bigint, status text, expires_at timestamptz, cancel_requested boolean, details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
begin
    for id, token in select * from unnest(ids, tokens) loop
        perform from _lease s where s.id = id and s.token = token for no key update skip locked;
        if found then
            select * into status, expires_at, cancel_requested, details from renew(id, token);
        else
            status := case when exists (select from _lease s where s.id = id and s.token = token)
                then 'busy' else 'lease_lost' end;
            expires_at := null;
            cancel_requested := false;
            details := '{}';
        end if;
        return next;
    end loop;
end $$;

-- The lock lets renewal through, and keeps release and recovery out until the transaction ends.
create or replace function assert_fence(id bigint, token bigint) returns void
language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
begin
    perform from _lease s where s.id = id and s.token = token for key share;
    if not found then
        perform from _lease s where s.id = _part_with_token(id, token) and s.token = token for key share;
    end if;
    if not found then
        perform _refuse(format('lease lost: token %s does not hold request %s', token, id), 'CO002');
    end if;
end $$;

-- Gives each resource a turn, in which it ends its share of the locked leases. The list must cover
-- _resources_of them. Those in p_for_offer get one only while the calling worker has room.
-- Returns when the caller should next call in.
create or replace function _end_and_advance(
    p_endings _ending[], p_resource_ids bigint[], p_caller _caller, p_for_offer bigint[] default '{}'
) returns timestamptz language plpgsql as $$
declare
    v_due_at timestamptz;
    v_owing bigint[] := '{}';
    v_has_room boolean := true;
    v_id bigint;
    v record;
    l _ledger;
begin
    if cardinality(p_resource_ids) > 1 then  -- _open locks a lone one
        perform _lock_ledgers(p_resource_ids);
    end if;
    foreach v_id in array p_resource_ids loop
        if v_id = any(p_for_offer) and v_id <> p_resource_ids[1] then
            v_has_room := v_has_room and (
                select granted < allowance from _worker where owner = p_caller.worker order by version desc limit 1);
            continue when not v_has_room;
        end if;
        v := _open(v_id);
        l := _finish_turn(v.r, _end_leases(v.r, v.l, p_endings), p_caller, true);
        if l.neighbours = '{}' then
            v_due_at := least(v_due_at, _due_for(l, p_caller.worker));
        else
            v_owing := array_append(v_owing, v_id);
        end if;
    end loop;
    -- Only now: a neighbour's turn could recover an expired lease that this call was about to end.
    foreach v_id in array v_owing loop
        v := _open(v_id);
        l := _visit_neighbours(v.r, (v.l).neighbours, p_caller);
        v_due_at := least(v_due_at, _due_for(l, p_caller.worker));
    end loop;
    return v_due_at;
end $$;

create or replace function release(
    id bigint, token bigint, state text default 'completed', input_tokens bigint default null,
    output_tokens bigint default null, error text default null, result jsonb default null,
    usage jsonb default null, out status text, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_ending _ending;
    v_locked _ending[];
begin
    if input_tokens < 0 or output_tokens < 0 then
        perform _refuse('input_tokens and output_tokens must not be negative');
    elsif jsonb_typeof(usage) <> 'object' then
        perform _refuse('usage must be a JSON object of numbers');
    end if;
    v_ending.id := id;
    v_ending.token := token;
    v_ending.state := state;
    v_ending.error := error;
    v_ending.result := result;
    v_ending.usage := nullif(_with_named(
        usage, jsonb_build_object('input_tokens', input_tokens, 'output_tokens', output_tokens)), '{}');
    v_locked := _lock_leases(array[_checked_ending(v_ending)]);
    details := '{}';
    if v_locked = '{}' then
        status := _why_not_locked(id, token);
        perform _await_standby();
    else
        perform _end_and_advance(v_locked, _resources_of(v_locked), null);
        status := 'released';
    end if;
end $$;

-- The caller holds the ledger of the request's resource.
create or replace function _cancel(
    r _resource, inout l _ledger, p_id bigint, p_reason text, out status text, out details jsonb
) language plpgsql as $$
declare
    w _waiting;
    s _lease;
begin
    details := '{}';
    select * into w from _waiting where id = p_id for update;
    if found then
        l := _withdraw(r, l, w, 'cancelled', p_reason);
        status := 'cancelled';
        return;
    end if;
    select * into s from _lease where id = p_id;
    if found then
        insert into _mark (id, kind) values (p_id, 'stop') on conflict do nothing;
        delete from _mark where id = p_id and kind = 'retry';
        perform _notify(s.owner, jsonb_build_object('cancel', p_id)) where r.notify;
        l := _on_stopping(l, s);
        status := 'running';
        details := jsonb_build_object('token', s.token);
    end if;
end $$;

create or replace function cancel(id bigint, out status text, out details jsonb)
language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_resource_id bigint;
    v record;
    v_outcome record;
    v_found boolean;
    h _history;
begin
    perform _on_cancelling(id);
    v_resource_id := _live_resource(id);
    if v_resource_id is not null then
        v := _open(v_resource_id);
        v_outcome := _cancel(v.r, v.l, id, null);
        status := v_outcome.status;
        details := v_outcome.details;
        perform _advance(v.r, v_outcome.l);
    end if;
    if status is null then
        h := _last_attempt(id);
        details := jsonb_strip_nulls(jsonb_build_object('state', h.state));
    end if;
    v_found := _on_cancelled(id, h);
    status := coalesce(status, case when v_found then 'cancelled' else 'not_found' end);
end $$;
