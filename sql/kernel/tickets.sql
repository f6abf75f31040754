-- Tickets: asking for a slot, and waiting for it.

-- Keeps tickets alive, except those that had lapsed before the caller came.
create or replace function _keep_waiting(p_resource_id bigint, p_ids bigint[], p_asked_at timestamptz)
returns _caller language plpgsql as $$
declare
    v_restarting boolean := _is_restarting();
    v_now timestamptz := _now();
    v_owners text[];
    v_lines bigint[];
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
        returning options ->> 'owner' as owner, line)
    select array_agg(distinct owner), array_agg(line) filter (where line is not null) into v_owners, v_lines from kept;
    if v_lines is not null then  -- they may have been passed over while their owner was gone
        perform _note_line(r.id, line, false) from (select distinct unnest(v_lines) as line) lines;
    end if;
    return row(null, p_ids, v_owners)::_caller;
end $$;

-- What a ticket's owner is told after a turn. A position costs a probe for each lane ahead, so a
-- caller that only means to wait asks for a brief answer, with the option `brief`.
create or replace function _answer(r _resource, l _ledger, p_id bigint, p_new boolean, p_brief boolean)
returns admission language plpgsql as $$
declare
    v_answer admission;
    s _lease;
begin
    if p_new then  -- nobody else has seen it, and so nobody has asked it to stop
        select * into s from _lease where id = p_id;
        if found then
            return _admitted(s, r.name, false, null);
        end if;
    end if;
    if p_brief then
        select 'queued', id, null, null, null, due_at, jsonb_strip_nulls(jsonb_build_object(
            'owner', options -> 'owner', 'lease_ttl', _seconds(_lease_ttl(r, options))))
        into v_answer from _waiting where id = p_id;
    end if;
    if v_answer.id is null then
        v_answer := _describe(p_id, true);
    end if;
    if v_answer.status = 'queued' then
        v_answer.details := v_answer.details
            || jsonb_strip_nulls(jsonb_build_object(
                'wake_in', _seconds_until(_due_for(l, v_answer.details ->> 'owner'))));
    end if;
    return v_answer;
end $$;

create or replace function _ask(p_id bigint, p_asked_at timestamptz, p_brief boolean) returns admission
language plpgsql as $$
declare
    v_resource_id bigint := _live_resource(p_id);
    v record;
    r _resource;
    l _ledger;
begin
    if v_resource_id is not null and not exists (select from _lease where id = p_id) then
        v := _open(v_resource_id);
        r := v.r;
        l := _advance(r, v.l, _keep_waiting(v_resource_id, array[p_id], p_asked_at));
    else
        perform _await_standby();
    end if;
    return _answer(r, l, p_id, false, p_brief);
end $$;

create or replace function _without_brief(p_options jsonb) returns jsonb
language sql immutable
return case when p_options -> 'brief' = 'true' then p_options - 'brief' else p_options end;

create or replace function admission_status(id bigint) returns admission
language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
begin
    return _ask(id, _now(), false);
end $$;

create or replace function _acquire(r _resource, w _waiting, p_key text, p_call_id uuid, p_brief boolean)
returns admission language plpgsql as $$
declare
    v_id bigint := _submit_one(r, w, p_key, p_call_id);
    v record;
    l _ledger;
    v_answer admission;
begin
    if v_id <> currval('_request_id') then  -- the key or the call id has found an earlier request
        return _ask(v_id, w.enqueued_at, p_brief);
    end if;
    v := _open(r.id);
    -- A new ticket needs keeping alive only if the wait for the ledger took some of its time.
    l := _advance(v.r, v.l, case when (v.l).turn_at < w.enqueued_at + (w.due_at - w.enqueued_at) / 100
        then row(null, array[v_id], array[w.options ->> 'owner'])::_caller
        else _keep_waiting(r.id, array[v_id], w.enqueued_at) end);
    v_answer := _answer(v.r, l, v_id, true, p_brief);
    if v_answer.status = 'queued' and l.depth + l.parked * num_nonnulls(w.line) > r.max_depth then
        perform _refuse_full(r);
    end if;
    return v_answer;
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
    r _resource := _resource_to_acquire(resource);
    w _waiting := _new_request(r, null, _with_named(_without_brief(options), jsonb_build_object(
        'priority', priority, 'interactive', interactive, 'verification', verification,
        'unblocks', unblocks, 'tenant', tenant, 'weight', weight, 'owner', owner, 'host', host,
        'attached', attached, 'lease_ttl', _seconds(lease_ttl), 'agent', agent, 'mission', mission,
        'assignment', assignment, 'execution', execution,
        'estimated_input_tokens', estimated_input_tokens, 'max_output_tokens', max_output_tokens)));
begin
    return _acquire(r, w, idempotency_key, call_id, options ? 'brief');
end $$;

-- Moves tickets to the lane of an owner that is, or is no longer, attached.
create or replace function _set_attached(p_resource_id bigint, p_ids bigint[], p_attached boolean)
returns void language plpgsql as $$
declare
    w _waiting;
begin
    for w in
        select asked_for.* from unnest(p_ids) asked, lateral (select * from _waiting where id = asked offset 0) asked_for
        where asked_for.resource_id = p_resource_id and asked_for.task is null
            and (asked_for.options ? 'attached') <> p_attached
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
    select (answer).* from (
        select coalesce((
            select row('queued', id, null, null, null, due_at, jsonb_strip_nulls(
                jsonb_build_object('wake_in', v_wake -> resource_id::text)))::admission
            from _waiting where id = asked), _describe(asked, false)) as answer
        from unnest(ids) asked offset 0) described;
end $$;
