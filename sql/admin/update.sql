-- Changing the priority, time limit or start time of requests that wait.

-- The changes, checked: any of priority, time_limit and run_at.
create or replace function _checked_changes(p_given jsonb, p_named jsonb) returns jsonb
language plpgsql as $$
declare
    v_changes jsonb := '{}';
    v_fault text;
    v record;
begin
    if jsonb_typeof(p_given) <> 'object' then
        perform _refuse('changes must be a JSON object');
    end if;
    for v in select * from jsonb_each(_with_named(p_given, p_named)) where value <> 'null' loop
        if v.key not in ('priority', 'timeout', 'time_limit', 'run_at', 'delay') then
            perform _refuse(format(
                'update changes priority, timeout, time_limit, run_at or delay, and not %s', _quoted(v.key)));
        elsif v.key in ('timeout', 'time_limit', 'delay') and jsonb_typeof(v.value) = 'string' then
            v.value := _in_seconds(v.value);
        end if;
        v_fault := _option_fault(_option_specs() -> v.key, v.value);
        perform _refuse(format('%s %s, not %s', v.key, v_fault, left(v.value::text, 80))) where v_fault is not null;
        v_changes := v_changes || jsonb_build_object(v.key, v.value);
    end loop;
    if v_changes = '{}' then
        perform _refuse('there is nothing to update: give a priority, a time limit or a start time');
    elsif v_changes -> 'timeout' <> v_changes -> 'time_limit' then
        perform _refuse('timeout and time_limit are the same limit: give one');
    elsif v_changes ?& '{run_at,delay}' then
        perform _refuse('give run_at or delay, not both');
    end if;
    return jsonb_strip_nulls(jsonb_build_object(
        'priority', (v_changes -> 'priority')::integer,
        'time_limit', coalesce(v_changes -> 'timeout', v_changes -> 'time_limit'),
        'run_at', coalesce((v_changes ->> 'run_at')::timestamptz, _now() + _span(v_changes -> 'delay'))));
end $$;

-- A workspace is held to the request's ceiling. For anybody else the ceiling rises with the priority.
create or replace function _with_priority(w _waiting, p_priority integer, p_by_workspace boolean) returns jsonb
language plpgsql as $$
begin
    if p_by_workspace then
        w.options := w.options || _within_workspace(
            _only(w.options, '{tenant,priority_ceiling}') || jsonb_build_object('priority', p_priority));
    end if;
    if p_priority > (w.options -> 'priority_ceiling')::integer then
        perform _refuse(format('a priority of %s is above the ceiling of request %s, which is %s',
            p_priority, w.id, w.options -> 'priority_ceiling'), 'CO051') where p_by_workspace;
        w.options := w.options || jsonb_build_object('priority_ceiling', p_priority);
    end if;
    return w.options - 'priority' || jsonb_strip_nulls(jsonb_build_object('priority', nullif(p_priority, 0)));
end $$;

-- Why a request cannot be given this start time, or null. A job that woke early would only sleep again.
create or replace function _start_fault(w _waiting, p_start timestamptz) returns text
language plpgsql stable as $$
begin
    if p_start is null then
        return null;
    elsif w.task is null then
        return 'is a ticket, and only a job has a start time';
    end if;
    return (
        select format('has asked to sleep until %s, and cannot start before', date_trunc('second', wake_at))
        from _mark, cast(data ->> 'until' as timestamptz) wake_at
        where id = w.id and kind = 'pause' and not data ? 'signal' and wake_at > greatest(p_start, _now())
            and (_last_attempt(w.id)).state = 'suspended');
end $$;

-- A job that is put off queues as of its new start. One that is brought forward loses no place, and gains
-- none from a time in the past. Whatever else it is parked for still holds.
create or replace function _with_start(inout w _waiting, p_start timestamptz, p_now timestamptz)
language plpgsql as $$
declare
    v_ready_at timestamptz := case when p_start > p_now then p_start else least(w.ready_at, p_now) end;
begin
    if v_ready_at > w.ready_at or v_ready_at < w.queued_at then
        w.queued_at := v_ready_at;
        w.options := w.options || jsonb_build_object('run_at', v_ready_at);  -- its place after a retry
    end if;
    w.deadline := w.deadline + (v_ready_at - w.ready_at);
    w.ready_at := v_ready_at;
    if w.parked is null or w.parked = 'time' then
        w.parked := case when w.ready_at > p_now then 'time' end;
        w.due_at := case when w.ready_at > p_now then w.ready_at else w.deadline end;
    elsif w.line is not null then
        w.due_at := w.deadline;
    end if;
end $$;

-- The caller holds the ledger and has locked the row.
create or replace function _change_waiting(r _resource, l _ledger, inout w _waiting, p_changes jsonb, p_by_workspace boolean)
language plpgsql as $$
declare
    v_old constant _waiting := w;
begin
    perform _check_active(w.options ->> 'tenant') where p_by_workspace;
    if p_changes ? 'priority' then
        w.options := _with_priority(w, (p_changes -> 'priority')::integer, p_by_workspace);
    end if;
    if p_changes ? 'time_limit' then
        w.options := _with_time_limit(r, case when w.task is null then 'ticket' else 'job' end,
            w.options || jsonb_build_object(case when w.task is null then 'time_limit' else 'timeout' end, p_changes -> 'time_limit'));
    end if;
    if p_changes ? 'run_at' then
        w := _with_start(w, (p_changes ->> 'run_at')::timestamptz, l.turn_at);
    end if;
    if (w.options, w.ready_at) = (v_old.options, v_old.ready_at) then
        return;
    end if;
    w.lane := _lane_id(r.id, _shape(w.task, w.options));
    update _waiting set
        lane = w.lane, options = w.options, ready_at = w.ready_at, queued_at = w.queued_at, deadline = w.deadline,
        parked = w.parked, due_at = w.due_at
    where id = w.id;
    perform _note(v_old, -1), _note(w, 1);
    -- Slots that are being taken from others for it stay its own, unless it has stepped back.
    delete from _promise where resource_id = r.id and id = w.id and (stops is not true or w.ready_at <> v_old.ready_at
        or _static_priority(r, w.options) < _static_priority(r, v_old.options));
end $$;

-- Opens a turn in which earlier enqueues have been merged and what is due has happened, so that a change
-- comes after those whether or not another turn has seen them.
create or replace function _open_caught_up(p_resource_id bigint, out r _resource, out l _ledger)
language plpgsql as $$
declare
    v record := _open(p_resource_id);
begin
    r := v.r;
    l := _fold(r, v.l);
    if l.due_at <= l.turn_at then
        l := (_expire(r, l)).l;
    end if;
end $$;

create or replace function update(
    id bigint, priority integer default null, timeout interval default null, time_limit interval default null,
    run_at timestamptz default null, delay interval default null, changes jsonb default null,
    by_workspace boolean default false, out status text, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_changes constant jsonb := _checked_changes(changes, jsonb_build_object('priority', priority,
        'timeout', _seconds(timeout), 'time_limit', _seconds(time_limit), 'run_at', run_at, 'delay', _seconds(delay)));
    v_resource_id constant bigint := _live_resource(id);
    v record;
    w _waiting;
begin
    details := '{}';
    if v_resource_id is not null then
        v := _open_caught_up(v_resource_id);
        select * into w from _waiting where _waiting.id = id for update;
        if found then
            perform _refuse(format('request %s %s', id, fault))
            from _start_fault(w, (v_changes ->> 'run_at')::timestamptz) fault where fault is not null;
            w := _change_waiting(v.r, v.l, w, v_changes, by_workspace);
            status := 'updated';
        elsif exists (select from _lease where _lease.id = id) then
            status := 'running';
        end if;
        perform _advance(v.r, v.l);
    end if;
    if status = 'updated' then
        details := jsonb_build_object('started', exists (select from _lease where _lease.id = id));
    elsif status is null then
        details := jsonb_strip_nulls(jsonb_build_object('state', (_last_attempt(id)).state));
        status := case when details ? 'state' then 'ended' else 'not_found' end;
    end if;
end $$;
comment on function update is
    'Changes the priority, time limit (timeout or time_limit) or start time (run_at or delay) of a request that waits. '
    '`changes` may give the same as JSON. by_workspace holds it to its workspace''s ceiling. The status is updated, '
    'with `started`; running; ended, with `state`; or not_found.';

-- Goes from old to new, so that those which it lets start do so in their order.
create or replace function update_where(
    filter jsonb, priority integer default null, timeout interval default null, time_limit interval default null,
    run_at timestamptz default null, delay interval default null, changes jsonb default null,
    by_workspace boolean default false, from_id bigint default null, dry_run boolean default false,
    out changed bigint, out next_id bigint, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_filter constant jsonb := _checked_filter(filter, '{waiting}');
    v_changes constant jsonb := _checked_changes(changes, jsonb_build_object('priority', priority,
        'timeout', _seconds(timeout), 'time_limit', _seconds(time_limit), 'run_at', run_at, 'delay', _seconds(delay)));
    v_start constant timestamptz := v_changes ->> 'run_at';
    v_since constant timestamptz := coalesce(v_filter ->> 'since', '-infinity');
    v_until constant timestamptz := coalesce(v_filter ->> 'until', 'infinity');
    v_ids bigint[] := '{}';
    v_resource_ids bigint[] := '{}';
    v_resource_id bigint;
    v_seen integer := 0;
    v record;
    w _waiting;
begin
    for w in select * from _waiting where id >= coalesce(from_id, 0) order by id loop
        v_seen := v_seen + 1;
        if v_seen > 20000 or cardinality(v_ids) = 200 then
            next_id := w.id;
            exit;
        end if;
        continue when w.enqueued_at < v_since or w.enqueued_at >= v_until
            or not _matches(v_filter, w.resource_id, w.task, 'waiting', w.options) or _start_fault(w, v_start) is not null;
        v_ids := v_ids || w.id;
        v_resource_ids := v_resource_ids || w.resource_id;
    end loop;
    details := '{}';
    if dry_run then
        changed := cardinality(v_ids);
        return;
    end if;
    changed := 0;
    perform _lock_ledgers(v_resource_ids);
    for v_resource_id in select distinct unnest(v_resource_ids) loop
        v := _open_caught_up(v_resource_id);
        for w in
            select asked_for.* from unnest(v_ids, v_resource_ids) asked (id, resource_id), lateral (
                select * from _waiting where id = asked.id and asked.resource_id = v_resource_id for update) asked_for
            where _start_fault(asked_for, v_start) is null
        loop
            perform _change_waiting(v.r, v.l, w, v_changes, by_workspace);
            changed := changed + 1;
        end loop;
        perform _advance(v.r, v.l);
    end loop;
end $$;
comment on function update_where is
    'Updates up to 200 waiting requests that match the filter, and is called again like cancel_where. A start time '
    'passes over tickets, and over jobs that sleep past it.';
