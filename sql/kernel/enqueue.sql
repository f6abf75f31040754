-- How requests come in. None of this locks or writes a shared row, so it may run inside a long
-- transaction of the caller's.

create or replace function _check_accepts(r _resource) returns void
language plpgsql as $$
begin
    if r.state = 'draining' then
        perform _refuse(format('resource %s is draining and takes no new requests', _quoted(r.name)), 'CO003');
    end if;
end $$;

create or replace function _refuse_full(r _resource) returns void
language plpgsql as $$
begin
    perform _refuse(format(
        'the queue of %s is full: its maximum depth is %s', _quoted(r.name), r.max_depth), 'CO004');
end $$;

-- When a key is free again: some time after its request ended. Null while the request is live.
create or replace function _key_expiry(p_id bigint, p_ttl interval) returns timestamptz
language plpgsql stable as $$
begin
    if exists (select from _waiting where id = p_id) or exists (select from _lease where id = p_id) then
        return null;
    end if;
    return coalesce((select max(finished_at) from _attempts_of(p_id)) + p_ttl, '-infinity');
end $$;

-- A task is the same under an alias. A holder that is not found is being added by this very call.
create or replace function _check_same_task(p_key text, p_holder bigint, w _waiting) returns void
language plpgsql stable as $$
begin
    perform _refuse(format('the idempotency key %s belongs to request %s, which is %s: give %s a key of its own',
        _quoted(p_key), p_holder, _kind_of_request(task), _kind_of_request(w.task)), 'CO014')
    from (
        select task, options from _waiting where id = p_holder
        union all select task, options from _lease where id = p_holder
        union all (select task, options from _attempts_of(p_holder) order by attempt desc) limit 1) holder
    where task is distinct from w.task and (w.options -> 'aliases' ? task or options -> 'aliases' ? w.task) is not true;
end $$;

create or replace function _kind_of_request(p_task text) returns text
language sql stable as $$
    select case when p_task is null then 'a ticket' else 'a job of task ' || _quoted(p_task) end
$$;

-- The id that holds the key: p_id, unless an earlier request does.
create or replace function _claim_key(r _resource, w _waiting, p_key text, p_id bigint)
returns bigint language plpgsql as $$
declare
    v_tenant text := coalesce(w.options ->> 'tenant', '');
    v_key _key;
begin
    perform _check_name('idempotency_key', p_key);
    loop
        insert into _key values (r.id, v_tenant, p_key, p_id, w.enqueued_at + r.key_ttl) on conflict do nothing;
        if found then
            return p_id;
        end if;
        select * into v_key from _key where resource_id = r.id and tenant = v_tenant and key = p_key;
        -- A key that this very call claimed has no request yet. Any other's may have left history.
        if v_key.check_at = w.enqueued_at + r.key_ttl
            or (found and (_key_expiry(v_key.id, r.key_ttl) <= w.enqueued_at) is not true)
        then
            perform _check_same_task(p_key, v_key.id, w), _await_standby();
            return v_key.id;
        end if;
        delete from _key where resource_id = r.id and tenant = v_tenant and key = p_key and id = v_key.id;
    end loop;
end $$;

-- Null if the call id is new, or else the ids that its first call got.
create or replace function _claim_call(p_call_id uuid, w _waiting, p_args jsonb, p_ids bigint[])
returns bigint[] language plpgsql as $$
declare
    v_digest bigint := jsonb_hash_extended(coalesce(p_args, '{}'), hashtextextended(coalesce(w.task, ''), w.resource_id));
    v_call _call;
begin
    insert into _call (id, made_at, ids, digest) values (p_call_id, w.enqueued_at, p_ids, v_digest)
    on conflict do nothing;
    if found then
        return null;
    end if;
    select * into v_call from _call where id = p_call_id;
    if v_call.digest <> v_digest then
        perform _refuse(
            'the call id, or Idempotency-Key, was already used for another task, resource or arguments', 'CO014');
    end if;
    perform _await_standby();
    return v_call.ids;
end $$;

create or replace function _is_name(p_name text) returns boolean
language sql immutable as $$ select length(p_name) between 1 and 255 $$;

create or replace function _check_args(p_args jsonb) returns void
language plpgsql as $$
declare
    v_place bigint;
    v_fault text;
    v_code text;
begin
    if jsonb_typeof(p_args) is distinct from 'array' then
        perform _refuse('args must be a JSON array with one object for each job');
    elsif jsonb_array_length(p_args) > 10000 then
        perform _refuse(format(
            '%s jobs in one call; the limit is 10000', jsonb_array_length(p_args)), 'CO009');
    elsif p_args @? 'strict $[*] ? (@.type() != "object" || exists (@."coordinator:json"))'
        or _size_fault(p_args) is not null
    then
        select nth, fault, code into v_place, v_fault, v_code from (
            select nth, coalesce(too_large, 'a JSON ' || nullif(type, 'object') || ', and must be an object') as fault,
                case when too_large is null then '22023' else 'CO009' end as code
            from (
                select nth, _payload_fault(args) as too_large, _payload_type(args) as type
                from jsonb_array_elements(p_args) with ordinality each_job (args, nth) offset 0) measured) checked
        where fault is not null limit 1;
        if found then
            perform _refuse(format('the arguments%s are %s',
                case when jsonb_array_length(p_args) > 1 then ' of job ' || v_place end, v_fault), v_code);
        end if;
    end if;
end $$;

-- The row that each request of a call starts from: everything but its id and arguments. p_checked: the options
-- have been through _on_request.
create or replace function _new_request(r _resource, p_task text, p_options jsonb, p_checked boolean default false)
returns _waiting language plpgsql as $$
declare
    v_kind text := case when p_task is null then 'ticket' else 'job' end;
    w _waiting;
begin
    w.resource_id := r.id;
    w.task := p_task;
    w.attempt := 1;
    w.spent := 0;
    w.enqueued_at := _now();
    if p_options is null and r.gates = '{}' and r.queue_timeout is null and p_task is not null then
        w.options := '{}';  -- and nothing below applies
        w.ready_at := w.enqueued_at;
        w.queued_at := w.enqueued_at;
        return w;
    end if;
    w.options := case when p_checked then p_options else _on_request(r, v_kind, p_options) end;
    if r.gates <> '{}' or not _is_plain_shape(w.options) then
        perform _check_request(r, v_kind, w.options);
    end if;
    w.ready_at := greatest(
        w.enqueued_at, (w.options ->> 'run_at')::timestamptz, w.enqueued_at + _span(w.options -> 'delay'));
    w.queued_at := w.ready_at;
    w.deadline := w.ready_at + coalesce(_span(w.options -> 'queue_timeout'), r.queue_timeout);
    if w.ready_at > w.enqueued_at then
        w.options := w.options - 'delay' || jsonb_build_object('run_at', w.ready_at);
        w.parked := 'time';
        w.due_at := w.ready_at;
    else
        w.due_at := least(
            w.deadline, case when p_task is null then w.enqueued_at + _lease_ttl(r, w.options) end);
    end if;
    return _on_arriving(w);
end $$;

create or replace function _announces(r _resource, w _waiting) returns boolean
language sql immutable as $$ select w.task is not null and r.notify and not w.options ? 'notify' $$;

-- Whether the notes that no turn has folded add more than p_room requests. Counting them for each enqueue
-- would be quadratic, so past 100 the session remembers its last count: the ids given out since then
-- bound what has been added. p_parked is 1 if parked requests count, and otherwise 0.
create or replace function _unfolded_exceed(l _ledger, p_room bigint, p_last_id bigint, p_parked integer) returns boolean
language plpgsql as $$
declare
    v_setting text := 'coordinator.depth_' || to_hex(_lock_key(l.resource_id::text)) || '_' || p_parked;
    v_counted bigint[];  -- the count, and the last id then
    v record;
begin
    select count(*), coalesce(sum((note).queued + (note).parked * p_parked), 0) as queued into v
    from (select note from _unfolded(l.resource_id, l.fold_from, l.fold_open) limit 101) notes;
    if v.count > 100 then
        v_counted := nullif(current_setting(v_setting, true), '');
        if p_last_id > v_counted[2] and v_counted[1] + p_last_id - v_counted[2] <= p_room then
            return false;
        end if;
        select coalesce(sum((note).queued + (note).parked * p_parked), 0) as queued into v
        from _unfolded(l.resource_id, l.fold_from, l.fold_open);
        perform set_config(v_setting, array[v.queued, p_last_id]::text, false);
    end if;
    return v.queued > p_room;
end $$;

-- What is checked only for requests that are really new, since a repeat must get its first answer.
create or replace function _accept(r _resource, w _waiting, p_ids bigint[]) returns void
language plpgsql as $$
begin
    perform _check_accepts(r) where r.state = 'draining';
    if w.parked <> 'time' then
        perform _on_parked(w, p_ids);
    end if;
    if r.max_depth is not null and w.task is not null and (w.parked is null or w.line is not null) then
        -- Approximate: other open transactions' jobs are not seen, and free slots count as room. Lines are not
        -- counted apart, so for a job that joins one, all that is parked counts.
        perform _refuse_full(r) from _ledger_of(r.id) l, num_nonnulls(w.line) in_line where _unfolded_exceed(l,
            r.max_depth - l.depth - l.parked * in_line
                + case when r.state = 'paused' then 0 else greatest(r.capacity - l.busy, 0) end,
            p_ids[cardinality(p_ids)], in_line);
    end if;
end $$;

-- Adds one job for each element of p_args, and returns their ids in order. A key or a call id
-- that has been seen before gives the earlier id and adds nothing.
create or replace function _submit(r _resource, w _waiting, p_args jsonb, p_keys text[], p_call_id uuid)
returns bigint[] language plpgsql as $$
declare
    v_shape jsonb := _shape(w.task, w.options);
    v_count integer := jsonb_array_length(p_args);
    v_ids bigint[];
    v_new_ids bigint[];
    v_first_ids bigint[];
    v_place integer;
    v_added bigint;
begin
    perform _on_submitting_many(w) where _has_gates(w.options);
    v_new_ids := array(select nextval('_request_id') from generate_series(1, v_count));
    v_ids := v_new_ids;
    if p_keys is not null then
        for v_place in
            select nth from unnest(p_keys) with ordinality keys (key, nth) where key is not null order by key, nth
        loop
            v_ids[v_place] := _claim_key(r, w, p_keys[v_place], v_ids[v_place]);
        end loop;
    end if;
    if p_call_id is not null then
        v_first_ids := _claim_call(p_call_id, w, p_args, v_ids);
        if v_first_ids is not null then
            return v_first_ids;
        end if;
    end if;

    w.id := v_new_ids[1];
    w.lane := _lane_id(r.id, v_shape);
    insert into _waiting (
        id, resource_id, lane, enqueued_at, queued_at, ready_at, due_at, deadline, attempt, spent, parked,
        line, task, options, args)
    select id, r.id, w.lane, w.enqueued_at, w.queued_at, w.ready_at, w.due_at, w.deadline, 1, 0, w.parked,
        w.line, w.task, case when key is null then w.options else w.options || jsonb_build_object('idempotency_key', key) end,
        args
    from rows from (unnest(v_new_ids), unnest(v_ids), unnest(p_keys), jsonb_array_elements(p_args))
        each_job (id, holder, key, args)
    where id = holder;
    get diagnostics v_added = row_count;
    if v_added > 0 then
        perform _note(w, v_added, _announces(r, w), v_shape), _accept(r, w, case when v_added = v_count
            then v_ids else array(select id from unnest(v_ids, v_new_ids) ids (id, new_id) where id = new_id) end);
    end if;
    return v_ids;
end $$;

-- Adds a request that has its id and lane.
create or replace function _store(w _waiting, p_announce boolean, p_shape jsonb default null) returns void
language plpgsql as $$
begin
    -- Not w.*: an upgrade may add a column while this waits for the table.
    insert into _waiting (
        id, resource_id, lane, enqueued_at, queued_at, ready_at, due_at, deadline, attempt, spent, parked,
        line, task, options, args)
    values (
        w.id, w.resource_id, w.lane, w.enqueued_at, w.queued_at, w.ready_at, w.due_at, w.deadline, 1, 0, w.parked,
        w.line, w.task, w.options, w.args);
    perform _note(w, 1, p_announce, p_shape);
end $$;

-- _submit for one request, in a third of the time.
create or replace function _submit_one(r _resource, w _waiting, p_key text, p_call_id uuid) returns bigint
language plpgsql as $$
declare
    v_shape jsonb := _shape(w.task, w.options);
    v_id bigint := nextval('_request_id');
    v_first_ids bigint[];
begin
    w.id := v_id;
    w.lane := _lane_id(r.id, v_shape);
    if p_key is not null then
        v_id := _claim_key(r, w, p_key, w.id);
        w.options := w.options || jsonb_build_object('idempotency_key', p_key);
    end if;
    if p_call_id is not null then
        v_first_ids := _claim_call(p_call_id, w, w.args, array[v_id]);
        if v_first_ids is not null then
            return v_first_ids[1];
        end if;
    end if;
    if v_id = w.id and _has_gates(w.options) then
        v_id := _stand_in(r, w);
        if v_id <> w.id then  -- which a repeat must find too
            update _key set id = v_id where resource_id = r.id and tenant = coalesce(w.options ->> 'tenant', '') and key = p_key;
            update _call set ids = array[v_id] where id = p_call_id;
        end if;
    end if;
    if v_id = w.id then
        perform _store(w, _announces(r, w), v_shape);
        if r.state = 'draining' or r.max_depth is not null or w.parked is not null then
            perform _accept(r, w, array[v_id]);
        end if;
    end if;
    return v_id;
end $$;

create or replace function enqueue_many(
    task text, args jsonb, resource text default 'default', idempotency_keys text[] default null,
    options jsonb default null, call_id uuid default null
) returns bigint[] language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
declare
    r _resource := _find_resource(resource);
begin
    perform _check_name('task', task), _check_args(args);
    if cardinality(idempotency_keys) <> jsonb_array_length(args) then
        perform _refuse(format(
            '%s idempotency keys for %s jobs', cardinality(idempotency_keys), jsonb_array_length(args)));
    end if;
    return _submit(r, _new_request(r, task, options), args, idempotency_keys[:], call_id);
end $$;

-- Named arguments that were given, over `options`.
create or replace function _with_named(p_options jsonb, p_named jsonb) returns jsonb
language sql immutable as $$ select coalesce(p_options, '{}') || jsonb_strip_nulls(p_named) $$;

create or replace function enqueue(
    task text, args jsonb default '{}', resource text default 'default',
    priority integer default null, interactive boolean default null, verification boolean default null,
    unblocks integer default null, tenant text default null, weight integer default null,
    idempotency_key text default null, max_attempts integer default null, timeout interval default null,
    run_at timestamptz default null, lease_ttl interval default null, agent text default null,
    mission text default null, assignment text default null, execution text default null,
    estimated_input_tokens integer default null, max_output_tokens integer default null,
    options jsonb default null, call_id uuid default null, serial_key text default null, unique_key text default null
) returns bigint language plpgsql security definer set search_path from current as $$
declare
    r _resource := _find_resource(resource);
    w _waiting;
begin
    args := coalesce(args, '{}');
    if (_is_name(task) and _payload_fault(args) is null and _payload_type(args) = 'object') is not true then
        perform _check_name('task', task), _check_args(jsonb_build_array(args));
    end if;
    if num_nonnulls(
        priority, interactive, verification, unblocks, tenant, weight, max_attempts, timeout, run_at, lease_ttl,
        agent, mission, assignment, execution, estimated_input_tokens, max_output_tokens, serial_key, unique_key) > 0
    then
        options := _with_named(options, jsonb_build_object(
            'priority', priority, 'interactive', interactive, 'verification', verification,
            'unblocks', unblocks, 'tenant', tenant, 'weight', weight, 'max_attempts', max_attempts,
            'timeout', _seconds(timeout), 'run_at', run_at, 'lease_ttl', _seconds(lease_ttl),
            'agent', agent, 'mission', mission, 'assignment', assignment, 'execution', execution,
            'estimated_input_tokens', estimated_input_tokens, 'max_output_tokens', max_output_tokens,
            'serial_key', serial_key, 'unique_key', unique_key));
    end if;
    w := _new_request(r, task, options);
    w.args := args;
    return _submit_one(r, w, idempotency_key, call_id);
end $$;

-- Runs a job that ended without completing again, under its id, with all its attempts, from the
-- back of the queue.
create or replace function retry(id bigint, out status text, out details jsonb)
language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
declare
    h _history := _last_attempt(id);
    v record;
begin
    details := '{}';
    perform _on_retrying(id);
    if h.id is not null then
        v := _open(h.resource_id);
        h := _last_attempt(id);
    end if;
    if _live_resource(id) is not null then
        status := 'not_ended';
    elsif h.id is null then
        status := 'not_found';
    elsif h.task is null or h.state = 'completed' or h.options ? 'part_of' then
        status := 'not_retryable';
        details := jsonb_strip_nulls(jsonb_build_object(
            'state', h.state, 'ticket', h.task is null, 'part_of', h.options -> 'part_of'));
    else
        perform _check_accepts(_find_resource((v.r).name));
        h.spent := 0;
        h.cause := null;
        h.options := _without_reruns(h.options) || jsonb_build_object('run_at', (v.l).turn_at);
        perform _requeue(h, (v.l).turn_at, (v.l).turn_at);
        perform _advance(v.r, _on_retried(v.l, h));
        status := 'queued';
        details := jsonb_build_object('attempt', h.attempt + 1);
    end if;
end $$;
