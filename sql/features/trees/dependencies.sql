-- Dependencies: a job stays parked until the requests in its depends_on have ended.

-- A request's resource and options, wherever it is. Nulls if it is unknown.
create or replace function _whereabouts(p_id bigint, out resource_id bigint, out options jsonb)
language plpgsql stable as $$
begin
    select located.resource_id, located.options into resource_id, options from (
        select w.resource_id, w.options from _waiting w where w.id = p_id
        union all select s.resource_id, s.options from _lease s where s.id = p_id
        union all select h.resource_id, h.options from _attempts_of(p_id) h) located
    limit 1;
end $$;

-- Checks the options that tie a new job to others, and parks it if it has dependencies.
create or replace function _check_ties(inout w _waiting)
language plpgsql as $$
declare
    v_target jsonb;
    v record;
begin
    perform _check_tree_budget(w.options -> 'tree_budget');
    if w.options ->> 'on_dependency_failure' not in ('fail', 'run') then
        perform _refuse(format('on_dependency_failure must be cancel, fail or run, not %s',
            _quoted(w.options ->> 'on_dependency_failure')));
    elsif jsonb_array_length(w.options -> 'depends_on') > 3000 then
        perform _refuse(format('%s dependencies; the limit is 3000: wait for more as children',
            jsonb_array_length(w.options -> 'depends_on')), 'CO009');
    end if;
    for v_target in select jsonb_array_elements(w.options -> 'depends_on') loop
        if _option_fault('{"type": "integer", "max": 9223372036854775807}', v_target) is not null then
            perform _refuse(format('depends_on must hold ids, not %s', left(v_target::text, 80)));
        end if;
        perform _hold_history(v_target::bigint);
        v := _whereabouts(v_target::bigint);
        -- To a tenant, the requests of others do not exist.
        if v.resource_id is null
            or (w.options ? 'tenant' and w.options -> 'tenant' is distinct from v.options -> 'tenant')
        then
            perform _refuse(format('depends_on names the unknown request %s%s', v_target,
                ': tenant ' || (w.options -> 'tenant')::text || ' has none with that id'), 'CO008');
        end if;
    end loop;
    if w.options ? 'depends_on' then
        w.parked := 'dependencies';
        w.due_at := w.enqueued_at;
        w.deadline := null;  -- its queue_timeout starts once it is free to run
    end if;
end $$;

-- Only appends, since it runs in the enqueuing transaction. Nobody sees the letters before that
-- commits, so a target may end at any time meanwhile.
create or replace function _link_dependencies(w _waiting, p_ids bigint[]) returns void
language plpgsql as $$
begin
    if cardinality(p_ids)::bigint * jsonb_array_length(w.options -> 'depends_on') > 100000 then
        perform _refuse('more than the limit of 100000 dependencies in one call, over all of its jobs', 'CO009');
    end if;
    with linked as (
        insert into _dependency (id, target, target_resource_id, path, target_path)
        -- The job's own resource answers for a target whose history is gone.
        select waiter, needed.target, coalesce(needed.resource_id, w.resource_id), _path(waiter, w.options),
            _path(needed.target, needed.options)
        from (
            select * from (select distinct unnest(_dependencies(w.options)) as target) ids, _whereabouts(target)
            offset 0) needed, unnest(p_ids) waiter
        returning *),
    sent as (
        insert into _mail (resource_id, kind, id, about, reply_to)
        select target_resource_id, 'await', target, id, w.resource_id from linked)
    insert into _arrival (resource_id, lane, due_at, queued, parked, context, announce, shape)
    select distinct target_resource_id, 0, timestamptz 'epoch', 0, 0, 0, false, jsonb '{}' from linked;
end $$;

create or replace function _unlink_dependencies(inout l _ledger, p_id bigint)
language plpgsql as $$
declare
    v_dependency _dependency;
begin
    for v_dependency in delete from _dependency where id = p_id returning * loop
        l := _send(l, v_dependency.target_resource_id, 'recount', v_dependency.target);
    end loop;
end $$;

-- Looks at one of a parked job's dependencies, or with null at all of them.
create or replace function _review_dependencies(r _resource, inout l _ledger, w _waiting, p_target bigint)
language plpgsql as $$
declare
    v_policy text := coalesce(w.options ->> 'on_dependency_failure', 'cancel');
    v_dependency _dependency;
    h _history;
begin
    for v_dependency in
        select * from _dependency where id = w.id
            and target between coalesce(p_target, 0) and coalesce(p_target, 9223372036854775807)
    loop
        h := _final_attempt(v_dependency.target);
        if h.id is null then
            -- Either its first letter is on the way, or somebody has retried it since it ended.
            l := case when p_target is null then _owe_turn(l, v_dependency.target_resource_id)
                else _send(l, v_dependency.target_resource_id, 'await', v_dependency.target, w.id) end;
            continue;
        end if;
        delete from _dependency where id = w.id and target = v_dependency.target;
        if h.state is distinct from 'completed' and v_policy <> 'run' then
            l := _withdraw(r, l, w, 'dependency', format('it depends on %s, %s', v_dependency.target,
                    coalesce('which ended as ' || h.state, 'whose history is gone, so it may not have completed')),
                case v_policy when 'fail' then 'failed' else 'cancelled' end);
            return;
        end if;
    end loop;
    if not exists (select from _dependency where id = w.id) then
        perform _unpark(w, l.turn_at, coalesce(_span(w.options -> 'queue_timeout'), r.queue_timeout));
    end if;
end $$;

-- Null while the request is live. One whose history is gone has only an id.
create or replace function _final_attempt(p_id bigint) returns _history
language plpgsql stable as $$
declare
    h _history;
begin
    if not _is_pending(p_id) then
        h := _last_attempt(p_id);
        h.id := p_id;
    end if;
    return h;
end $$;

-- Adds the number of jobs that depend on a waiting job to its unblocks, which moves it to another
-- lane. Counting stops where the resource's unblock_cap makes more pointless.
create or replace function _count_unblocked(r _resource, p_id bigint) returns void
language plpgsql as $$
declare
    v_count bigint := (select count(*) from (
        select from _dependency where target = p_id
        limit least(ceil(greatest(r.unblock_cap, 0)::numeric / greatest(r.unblock_bonus, 1)), 1000)) counted);
    v_unblocks bigint;
    w _waiting;
begin
    select * into w from _waiting
    where id = p_id and task is not null and coalesce((options -> 'dependents')::bigint, 0) <> v_count for update;
    if found then
        v_unblocks := least(coalesce((w.options -> 'unblocks')::bigint, 0)
            - coalesce((w.options -> 'dependents')::bigint, 0) + v_count, 2147483647);
        perform _note(w, -1);
        w.options := w.options - 'unblocks' - 'dependents' || jsonb_strip_nulls(jsonb_build_object(
            'unblocks', nullif(v_unblocks, 0), 'dependents', nullif(v_count, 0)));
        w.lane := _lane_id(r.id, _shape(w.task, w.options));
        update _waiting set options = w.options, lane = w.lane where id = p_id;
        perform _note(w, 1);
    end if;
end $$;

-- A job can depend only on requests that exist, so dependencies alone form no cycle. But a job may
-- wait for its descendants, so a new child must not depend, by any route, on one of its ancestors.
create or replace function _check_no_cycle(p_parent_path text, p_targets jsonb) returns void
language plpgsql as $$
declare
    v_ancestors bigint[] := string_to_array(rtrim(p_parent_path, '/'), '/');
    v_ancestor bigint;
    v_through bigint;
begin
    -- Two spawns could each add half of a cycle.
    perform pg_advisory_xact_lock(_lock_key('dependency cycles'));
    select target, first into v_ancestor, v_through from (
        with recursive reached (first, target, path) as (
            select value::bigint, value::bigint, _path(value::bigint, located.options) collate "C"
            from jsonb_array_elements(p_targets), _whereabouts(value::bigint) located
            union
            select reached.first, needed.target, needed.target_path from reached, lateral (
                select * from _dependency
                where path >= reached.path and path < _path_end(reached.path) offset 0) needed
            -- No route is worth following unless something depends on an ancestor.
            where exists (select from _dependency where target = any(v_ancestors)))
        select * from reached where target = any(v_ancestors) limit 1) closing;
    if found then
        perform _refuse(format('dependency cycle: the child would wait for %s%s, which is its own ancestor',
            v_through, case when v_through <> v_ancestor then ', and that for ' || v_ancestor end), 'CO020');
    end if;
end $$;
