-- Tickets: asking for a slot, and waiting for it.

-- Keeps tickets alive, except those that had lapsed before the caller came.
create or replace function _keep_waiting(p_resource_id bigint, p_ids bigint[], p_asked_at timestamptz)
returns _caller language plpgsql as $$
declare
    v_restarting boolean := _is_restarting();
    v_now timestamptz := _now();
    v_owners text[];
    r _resource;
begin
    select * into r from _resource where id = p_resource_id;
    with kept as (
        update _waiting set due_at = least(deadline, greatest(due_at, v_now + _lease_ttl(r, options)))
        where ctid = any(array(
            select w.ctid from unnest(p_ids) asked, lateral (
                select ctid, resource_id, task, due_at from _waiting
                where id = asked for no key update skip locked) w
            where w.resource_id = r.id and w.task is null and (w.due_at > p_asked_at or v_restarting)))
        returning options ->> 'owner' as owner)
    select array_agg(distinct owner) into v_owners from kept;
    return row(null, p_ids, v_owners)::_caller;
end $$;

create or replace function _with_wake(a admission, l _ledger) returns admission
language plpgsql as $$
begin
    if a.status = 'queued' then
        a.details := a.details
            || jsonb_strip_nulls(jsonb_build_object(
                'wake_in', _seconds_until(_due_for(l, a.details ->> 'owner'))));
    end if;
    return a;
end $$;

create or replace function _ask(p_id bigint, p_asked_at timestamptz) returns admission
language plpgsql as $$
declare
    v_resource_id bigint := _live_resource(p_id);
    v record;
    l _ledger;
begin
    if v_resource_id is not null and not exists (select from _lease where id = p_id) then
        v := _open(v_resource_id);
        l := _advance(v.r, v.l, _keep_waiting(v_resource_id, array[p_id], p_asked_at));
    else
        perform _await_standby();
    end if;
    return _with_wake(_describe(p_id, true), l);
end $$;

create or replace function admission_status(id bigint) returns admission
language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
begin
    return _ask(id, _now());
end $$;

create or replace function acquire(
    resource text,
    priority integer default null, interactive boolean default null, verification boolean default null,
    unblocks integer default null, tenant text default null, weight integer default null,
    idempotency_key text default null, owner text default null, host text default null,
    attached boolean default null, lease_ttl interval default null, agent text default null,
    mission text default null, assignment text default null, execution text default null,
    estimated_input_tokens integer default null, max_output_tokens integer default null,
    options jsonb default null, call_id uuid default null
) returns admission language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
declare
    r _resource := _find_resource(resource);
    w _waiting := _new_request(r, null, _with_named(options, jsonb_build_object(
        'priority', priority, 'interactive', interactive, 'verification', verification,
        'unblocks', unblocks, 'tenant', tenant, 'weight', weight, 'owner', owner, 'host', host,
        'attached', attached, 'lease_ttl', _seconds(lease_ttl), 'agent', agent, 'mission', mission,
        'assignment', assignment, 'execution', execution,
        'estimated_input_tokens', estimated_input_tokens, 'max_output_tokens', max_output_tokens)));
    v_id bigint := _submit_one(r, w, idempotency_key, call_id);
    a admission := _ask(v_id, w.enqueued_at);
begin
    if a.status = 'queued' and r.max_depth is not null and v_id = currval('_request_id')
        and (select l.depth from _ledger l where l.resource_id = r.id) > r.max_depth
    then
        perform _refuse_full(r);
    end if;
    return a;
end $$;

-- Moves tickets to the lane of an owner that is, or is no longer, attached.
create or replace function _set_attached(p_resource_id bigint, p_ids bigint[], p_attached boolean)
returns void language plpgsql as $$
declare
    w _waiting;
begin
    for w in
        select t.* from unnest(p_ids) asked, lateral (select * from _waiting where id = asked offset 0) t
        where t.resource_id = p_resource_id and t.task is null and (t.options ? 'attached') <> p_attached
    loop
        perform _note(w, -1);
        w.options := case when p_attached then w.options || '{"attached": true}' else w.options - 'attached' end;
        w.lane := _lane_id(p_resource_id, _shape(null, w.options));
        update _waiting set options = w.options, lane = w.lane where id = w.id;
        perform _note(w, 1);
    end loop;
end $$;

-- admission_status for all of a process's tickets, without positions. It shares a connection with
-- renewal, so it gives up on a resource that stays locked, and says to ask again.
create or replace function poll_tickets(ids bigint[], attached boolean default null)
returns setof admission language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
declare
    v_asked_at timestamptz := _now();
    v_wake jsonb := '{}';
    v_resource_id bigint;
    v_caller _caller;
    v record;
    l _ledger;
begin
    for v_resource_id in
        select distinct (select resource_id from _waiting where id = asked) from unnest(ids) asked order by 1
    loop
        if v_resource_id is null then
            perform _await_standby();
        elsif _try_ledger(v_resource_id) or _wait_for_ledger(v_resource_id, '100ms') then
            v := _open(v_resource_id);
            if attached is not null then
                perform _set_attached(v_resource_id, ids, attached);
            end if;
            v_caller := _keep_waiting(v_resource_id, ids, v_asked_at);
            l := _advance(v.r, v.l, v_caller);
            v_wake := v_wake || jsonb_build_object(
                v_resource_id, _seconds_until(_due_for(l, v_caller.owners[1])));
        else
            perform _keep_waiting(v_resource_id, ids, v_asked_at);
            v_wake := v_wake || jsonb_build_object(v_resource_id, 0.1);
        end if;
    end loop;
    return query
    select (a).* from (
        select coalesce((
            select row('queued', id, null, null, null, due_at, jsonb_strip_nulls(
                jsonb_build_object('wake_in', v_wake -> resource_id::text)))::admission
            from _waiting where id = asked), _describe(asked, false)) as a
        from unnest(ids) asked offset 0) described;
end $$;
