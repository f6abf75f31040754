-- on_failure: the turn that ends a job in failure enqueues another, which is told of it.

create or replace function _on_failure_options() returns jsonb
language sql immutable as $$ select '{"on_failure": {"type": "handler", "only": "job"}}'::jsonb $$;

create or replace function _handler_of(p_value jsonb) returns jsonb
language sql immutable as $$
    select '{"resource": "default", "options": {}}'
        || case when jsonb_typeof(p_value) = 'object' then jsonb_strip_nulls(p_value) else jsonb_build_object('task', p_value) end
$$;

-- What the handler takes from the failed job, so that failing is no way to more authority.
create or replace function _handed_down() returns text[]
language sql immutable return array['tenant', 'priority_ceiling', 'capabilities', 'secrets', 'enqueued_by', 'by_token', 'with_tokens'];

-- Options that ask nothing of a resource or a workspace.
create or replace function _how_it_runs() returns text[]
language sql immutable as $$ select '{
    max_attempts, backoff, max_backoff, timeout, stop_grace, delay, queue_timeout, deploy_wait, on_failure,
    serial_key, serial_limit, unique_key, debounce, max_debounce, release, tree_budget, max_tree_depth, metadata
}'::text[] $$;

create or replace function _handler_fault(p_value jsonb) returns text
language plpgsql stable as $$
declare
    v_handler jsonb := _handler_of(p_value);
    v_barred text;
    r _resource;
begin
    if _option_fault('{"type": "name"}', coalesce(v_handler -> 'task', 'null')) is not null
        or v_handler - '{task,resource,options}'::text[] <> '{}'
    then
        return 'must be a task''s name, or an object with its task and maybe its resource and options';
    end if;
    r := _find_resource(v_handler ->> 'resource');
    r.gates := '{}';  -- what the resource allows is asked when the job has failed
    perform _check_request(r, 'job', jsonb_object_agg(key, value))
    from jsonb_each(_checked_options('job', v_handler -> 'options')) where key = any(_how_it_runs()) having count(*) > 0;
    select name into v_barred from unnest(_handed_down() || '{budget,depends_on,run_at}') name
    where v_handler -> 'options' ? name;
    return 'must name a task without the option ' || v_barred;
end $$;

-- The options of an attempt that did not complete, with the handler that its worker declares.
create or replace function _with_declared_handler(p_options jsonb, p_declared jsonb) returns jsonb
language sql immutable as $$
    select case when p_declared ? 'on_failure' and not p_options ? 'on_failure' then _by_tokens(
            p_options || jsonb_build_object('on_failure', p_declared -> 'on_failure'),
            _tokens_of(p_options) || _tokens_of(p_declared))
        else p_options end
$$;

-- The failure must be told, whatever has changed since the job was enqueued. If the handler's resource or workspace
-- refuses its options, it goes without those that ask something of them, and keeps those that say how it runs.
create or replace function _handler_request(r _resource, p_handler jsonb, p_inherited jsonb) returns _waiting
language plpgsql as $$
declare
    v_options jsonb := p_handler -> 'options';
    v_tokens uuid[] := _tokens_of(p_inherited);
    w _waiting;
begin
    return _new_request(r, p_handler ->> 'task', v_options || p_inherited || '{"by_workspace": true}');
exception when sqlstate 'CO000' or data_exception then
    r.gates := '{}';
    p_inherited := _by_tokens(p_inherited, '{}');  -- a token's budget may be what refused it
    begin
        w := _new_request(r, p_handler ->> 'task', p_inherited || (
            select coalesce(jsonb_object_agg(key, value), '{}') from jsonb_each(v_options)
            where key = any(_how_it_runs()) or key = 'labels'));
    exception when sqlstate 'CO000' or data_exception then  -- its own handler's resource is gone: the turn must go on
        w := _new_request(r, p_handler ->> 'task', p_inherited);
    end;
    w.options := _with_carried_budgets(_by_tokens(w.options, v_tokens));
    return w;
end $$;

-- A full, draining or dropped resource takes the handler too.
create or replace function _report_failure(inout l _ledger, h _history)
language plpgsql as $$
declare
    v_handler jsonb := _handler_of(h.options -> 'on_failure');
    v_failed_tasks jsonb := coalesce(h.options -> 'failed_tasks', '[]') || to_jsonb(h.task);
    v_inherited jsonb := (
        select coalesce(jsonb_object_agg(key, value), '{}') from jsonb_each(h.options) where key = any(_handed_down()));
    r _resource;
    w _waiting;
begin
    if (h.state = 'cancelled' and h.cause is distinct from 'deadline') or _stop_requested(h.id)
        or (h.options ? 'failed_tasks' and v_failed_tasks ? (v_handler ->> 'task'))  -- handlers in a circle
    then
        return;
    end if;
    select * into r from _resource where name = v_handler ->> 'resource';
    r.queue_timeout := null;  -- or the failure could go untold for the same reason
    w := _handler_request(r, v_handler, v_inherited);
    w.id := nextval('_request_id');
    w.lane := _lane_id(r.id, _shape(w.task, w.options));
    w.options := w.options || jsonb_build_object('failure_of', h.id, 'failed_tasks', v_failed_tasks);
    w.args := jsonb_build_object('failure', jsonb_build_object(
        'id', h.id, 'task', h.task, 'resource', (select name from _resource where id = h.resource_id),
        'tenant', h.options -> 'tenant', 'attempt', h.attempt, 'state', h.state, 'cause', h.cause, 'error', h.error,
        'args', _payload(h.args)));
    if _size_fault(w.args) is not null then
        w.args := jsonb_set(w.args, '{failure,args}', 'null');
    end if;
    if w.options ? 'unique_key' then
        perform _add_merge(w, null, r.id <> l.resource_id and r.notify);
    else
        perform _store(w, r.id <> l.resource_id and r.notify);
    end if;
    -- Erasure goes by this, since the handler's arguments are the job's too.
    execute format('update %I set options = options || $1 where id = $2 and attempt = $3', _partition_name(_day(h.finished_at)))
    using jsonb_build_object('told', w.id), h.id, h.attempt;
    l := _owe_turn(l, r.id);
end $$;
