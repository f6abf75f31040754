-- Workers: what they run, their standing offers, and the exchange of finished jobs for new ones.

create or replace function register_worker(
    owner text, resources text[], tasks jsonb, host text default null, lease_ttl interval default null,
    seen bigint default 0, options jsonb default null
) returns void language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    v_ttl interval := coalesce(lease_ttl, '10 minutes');
    v_resources bigint[] := '{}';
    v_tasks jsonb := '{}';
    v_name text;
    v_declared jsonb;
    r _resource;
begin
    perform _check_name('owner', owner), _check_name('host', coalesce(host, 'none'));
    if jsonb_typeof(tasks) is distinct from 'object' then
        perform _refuse('tasks must be a JSON object: each task''s name, and an object of its defaults');
    elsif coalesce(cardinality(resources), 0) = 0 then
        perform _refuse('a worker must serve at least one resource');
    elsif v_ttl < '1 millisecond' then
        perform _refuse('lease_ttl must be at least 1 millisecond');
    elsif jsonb_typeof(options) <> 'object' then
        perform _refuse('options must be a JSON object');
    end if;
    for v_name in select distinct name from unnest(resources) name loop
        r := _find_resource(v_name);
        perform _on_working(r, host);
        v_resources := array_append(v_resources, r.id);
    end loop;
    for v_name, v_declared in select * from jsonb_each(tasks) loop
        perform _check_name('task', v_name);
        v_tasks := v_tasks || jsonb_build_object(v_name, _checked_options('job', v_declared));
    end loop;
    options := _on_worker(coalesce(options, '{}'), tasks);
    perform pg_advisory_xact_lock(_lock_key('worker/' || (hashtext(owner) & 255)::text));  -- its key has a version
    update _worker k set
        expires_at = _now() + v_ttl, lease_ttl = v_ttl, host = host, resources = v_resources,
        task_names = array(select jsonb_object_keys(v_tasks)), tasks = v_tasks, options = options,
        kept_for = null, kept_on = null
    where k.owner = owner;
    if not found then
        insert into _worker (
            owner, granted, delivered, allowance, expires_at, started_at, lease_ttl, host, resources,
            task_names, tasks, options)
        values (
            owner, seen, seen, seen, _now() + v_ttl, _now(), v_ttl, host, v_resources,
            array(select jsonb_object_keys(v_tasks)), v_tasks, options);
    end if;
    perform _join_crew(owner);
end $$;

create or replace function _refuse_unknown_worker(p_owner text) returns void
language plpgsql as $$
begin
    perform _refuse(format('unknown worker %s: call register_worker first', _quoted(p_owner)), 'CO006');
end $$;

create or replace function _read_ending(p_ending _ending) returns _ending
language sql volatile as $$
    select case
        when num_nonnulls(p_ending.state, p_ending.result, p_ending.usage, p_ending.error, p_ending.cause, p_ending.spend) > 0
        then _checked_ending(p_ending)
        else row(p_ending.id, p_ending.token, 'completed',
            null, null, null, null, null, null, null, null, null, null)::_ending end
$$;

-- Sorted, which is the order in which their leases are locked.
create or replace function _parse_finished(p_finished jsonb) returns _ending[]
language plpgsql as $$
declare
    v_only _ending;
begin
    if jsonb_typeof(p_finished) <> 'array' then
        perform _refuse('finished must be a JSON array');
    elsif jsonb_array_length(p_finished) > 10000 then
        perform _refuse('more than the limit of 10000 finished jobs in one call', 'CO009');
    elsif jsonb_array_length(p_finished) = 1 then
        v_only := jsonb_populate_record(v_only, p_finished -> 0);
        return array[_read_ending(v_only)];
    end if;
    return array(
        select _read_ending(ending) from jsonb_populate_recordset(null::_ending, p_finished) ending
        order by ending.id);
end $$;

-- Which of these resources need a turn, the one served longest ago first, and when the first of the rest
-- is due. `for_offer` are those that need it only for this worker's offer.
create or replace function _survey(
    k _worker, p_resource_ids bigint[], p_skipped bigint[],
    out visit bigint[], out for_offer bigint[], out due_at timestamptz
) language plpgsql as $$
declare
    v_now timestamptz := _now();
    v record;
begin
    visit := '{}';
    for_offer := '{}';
    for v in
        -- Slots may be held back for an offer that it no longer makes.
        select l.resource_id, least(l.due_at, l.alarm_at) <= v_now or (l.holding and l.depth > l.tickets)
                or exists (select from _unfolded(l.resource_id, l.fold_from, l.fold_open)) as needs_turn,
            l.depth > l.tickets and l.was_full is not true as has_jobs, _due_for(l, k.owner) as due_at
        from unnest(p_resource_ids) id, _ledger_of(id) l where id <> all(p_skipped)
        order by id is not distinct from k.kept_on desc, l.last_token
    loop
        if v.needs_turn or (v.has_jobs and k.granted < k.allowance) then
            visit := array_append(visit, v.resource_id);
        end if;
        if v.needs_turn is not true then
            due_at := least(due_at, case when v.due_at > v_now then v.due_at end);
            for_offer := array_append(for_offer, v.resource_id);
        end if;
    end loop;
end $$;

-- A call looks at 16 of its worker's resources, and the next call at the next 16.
create or replace function _resources_to_survey(k _worker) returns bigint[]
language plpgsql immutable as $$
declare
    v_first integer := k.calls * 16 % cardinality(k.resources) + 1;
begin
    if cardinality(k.resources) <= 16 then
        return k.resources;
    end if;
    return array_remove(k.resources[v_first : v_first + 15] || k.resources[:v_first + 15 - cardinality(k.resources)],
        k.kept_on)
        || array_remove(array[k.kept_on], null);
end $$;

-- Looks at the rest, for a worker that has room left. It may hold ledgers, so it only tries these. One
-- that reports jobs does so once in 50 ms, which keeps it out of most hand-offs. `visit` is null if not.
create or replace function _survey_the_rest(
    k _worker, p_seen bigint[], p_reports boolean, out visit bigint[], out due_at timestamptz
) language plpgsql as $$
declare
    v_now timestamptz := _now();
    v_id bigint;
    v record;
begin
    if p_reports and v_now between k.surveyed_at and k.surveyed_at + interval '50 milliseconds' then
        due_at := k.surveyed_at + interval '50 milliseconds';
        return;
    end if;
    update _worker set surveyed_at = v_now where owner = k.owner and version = k.version;
    v := _survey(k, k.resources, p_seen);
    visit := v.visit;
    due_at := v.due_at;
    foreach v_id in array visit loop
        if _try_ledger(v_id) then
            due_at := least(due_at, _end_and_advance('{}', array[v_id], row(k.owner, null, null)::_caller));
        else
            due_at := v_now + interval '2 milliseconds';
        end if;
        exit when (select granted >= allowance from _worker where owner = k.owner and version = k.version);
    end loop;
end $$;

-- Renews the grants that a worker has not acknowledged. Those that it has not even been sent, and
-- that were told to stop meanwhile, are returned as endings, so that they never start.
create or replace function _keep_unacknowledged(k _worker, p_seen bigint) returns _ending[]
language plpgsql as $$
declare
    v_cancelled _ending[];
begin
    with renewed as (
        update _lease s set expires_at = _renewed_until(s.expires_at, s.ttl, s.admitted_at, s.options)
        where s.owner = k.owner and s.delivery > p_seen returning id, token, delivery)
    select array_agg(row(id, token, 'cancelled', 'cancelled', 'it was cancelled before its worker fetched it',
        null, null, false, false, null, null, null, null)::_ending order by id)
    into v_cancelled from renewed where delivery > k.delivered and _stop_cause(id) is not null;
    return case when v_cancelled is null then '{}' else _try_leases(v_cancelled) end;
end $$;

-- A worker's grants after p_seen, in order, up to about 8 MiB. `sent` is the number of the last,
-- and again_at is when to ask for the rest.
create or replace function _deliver(k _worker, p_seen bigint, out jobs json, out sent bigint, out again_at timestamptz)
language plpgsql as $$
declare
    v_jobs text[] := '{}';
    v_bytes bigint := 0;
    v_resource_id bigint;
    v_resource text;
    v record;
begin
    sent := k.granted;
    for v in
        select s.delivery, s.resource_id, s.args, s.admitted_at, s.ttl, s.options ? 'alone' as alone,
            -- By hand, since to_json of a row takes twice as long, and empty keys cost both sides.
            '{"id":' || s.id::text || ',"token":' || s.token::text || ',"attempt":' || s.attempt::text
            || ',"task":' || to_json(s.task)::text
            || ',"lease_ttl":' || extract(epoch from s.ttl)::text
            || coalesce(',"slots":' || to_json(s.slots)::text, '')
            || coalesce(',"options":' || nullif(s.declared || s.options, '{}')::text, '')
            || coalesce(',"tenant":' || (s.options -> 'tenant')::text, '')
            || coalesce(',"also":' || s.also_slots::text, '') as facts
        from _lease s where s.owner = k.owner and s.delivery > p_seen order by s.delivery
    loop
        if v_bytes > 8388608 or (v.alone and _awaits_empty_worker(k.owner, v.delivery, v.admitted_at)) then
            sent := v.delivery - 1;
            again_at := _now() + case when v_bytes > 8388608 then '0' else v.ttl / 3 end;  -- asking renews it
            exit;
        end if;
        if v.resource_id is distinct from v_resource_id then
            v_resource_id := v.resource_id;
            v_resource := ',"resource":' || (select to_json(name)::text from _resource where id = v_resource_id);
        end if;
        v_jobs := array_append(v_jobs, v.facts || v_resource || ',"args":' || _payload_text(v.args)
            || coalesce(',"notes":' || _payload_notes(v.args)::text, '') || '}');
        v_bytes := v_bytes + octet_length(v_jobs[cardinality(v_jobs)]);
    end loop;
    jobs := ('[' || array_to_string(v_jobs, ',') || ']')::json;
end $$;

-- Records finished jobs, frees their slots, promotes, and returns this worker's next jobs, in one
-- transaction. Grants after number `seen` are returned until a later call acknowledges them.
create or replace function exchange(
    owner text, finished jsonb default '[]', want integer default 0, inout seen bigint default 0,
    attached boolean default false,
    out jobs json, out refused jsonb, out wake_in double precision, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_reported _ending[] := '{}';
    v_locked _ending[] := '{}';
    v_cancelled _ending[];
    v_visit bigint[] := '{}';
    v_due_at timestamptz;
    v_for_offer bigint[] := '{}';
    v_sent_before bigint;
    v_delivered bigint;
    v record;
    k _worker;
begin
    if (want between 0 and 10000) is not true or seen is null then
        perform _refuse('want must be from 0 to 10000, and seen must be given');
    end if;
    -- A restore can leave the count of grants behind what the worker has seen.
    update _worker set
        granted = greatest(_worker.granted, seen), delivered = greatest(_worker.delivered, seen),
        allowance = case when _worker.alone then 0 else seen + want end,
        expires_at = _now() + _worker.lease_ttl, attached = coalesce(attached, false),
        was_idle = _worker.was_idle is not null and _worker.granted < _worker.allowance and _worker.expires_at > _now(),
        calls = _worker.calls + 1, version = _worker.calls / 64
    where _worker.owner = owner and _worker.version >= (
        select max(_worker.version) from _worker where _worker.owner = owner)
    returning _worker.* into k;
    if not found then
        perform _refuse_unknown_worker(owner);
    end if;
    v_sent_before := k.delivered;
    if k.granted > seen then
        v_cancelled := _keep_unacknowledged(k, seen);
    end if;

    refused := '[]';
    if finished <> '[]' then
        v_reported := _parse_finished(finished);
        v_locked := _lock_leases(v_reported);
        if cardinality(v_locked) < cardinality(v_reported) then
            select coalesce(jsonb_agg(to_jsonb(answers)), '[]') into refused from (
                select ending.id, ending.token, _why_not_locked(ending.id, ending.token) as status from (
                    select ending.id, ending.token from unnest(v_reported) ending
                    except select ending.id, ending.token from unnest(v_locked) ending) ending) answers
            where answers.status <> 'released';
        end if;
    end if;
    v_locked := v_locked || v_cancelled;
    if k.alone then  -- its offer stands again once that job has ended
        update _worker set alone = false, allowance = seen + want where _worker.owner = owner and not exists (
            select from _lease s
            where s.owner = owner and s.delivery = k.granted and s.id not in (
                select ending.id from unnest(v_locked) ending));
        k.allowance := case when found then seen + want else k.allowance end;
    end if;
    v_visit := _resources_of(v_locked);
    if cardinality(k.resources) > 1 then
        k := _keep_place(k, _resources_to_survey(k));
        v_due_at := case when k.kept_for is not null then _now() + interval '1 second' end;  -- the job may leave
    end if;
    if k.was_idle and cardinality(k.resources) = 1 and v_visit = '{}' then
        v_visit := k.resources;  -- it was most likely woken for a job, so a survey would only delay it
        if _had_long_turn(k.resources[1]) then  -- which saw this offer, so only news is worth another
            v := _survey(k, k.resources, '{}');
            v_visit := case when v.for_offer = '{}' then v.visit else '{}' end;
            v_due_at := least(v_due_at, v.due_at);
        end if;
    elsif not k.resources <@ v_visit then
        -- Those where it has just finished go last, or a busy resource would starve the others.
        v := _survey(k, _resources_to_survey(k), v_visit);
        v_for_offer := v.for_offer;
        v_visit := v.visit || v_visit;
        v_due_at := least(v_due_at, v.due_at);
    end if;
    v_due_at := least(v_due_at, _end_and_advance(v_locked, v_visit, row(owner, null, null)::_caller, v_for_offer));
    if cardinality(k.resources) > 16
        and (select _worker.granted < _worker.allowance from _worker
            where _worker.owner = owner and _worker.version = k.version)
    then
        v := _survey_the_rest(k, v_visit, v_locked <> '{}');
        v_visit := case when v.visit is not null then v_visit || v.visit end;
        v_due_at := least(v_due_at, v.due_at);
    end if;

    select _worker.granted, _worker.allowance, _worker.delivered, _worker.idle
    into k.granted, k.allowance, k.delivered, k.idle
    from _worker where _worker.owner = owner and _worker.version = k.version;
    jobs := '[]';
    if k.granted > seen then
        v := _deliver(k, seen);
        jobs := v.jobs;
        seen := v.sent;
        v_due_at := least(v_due_at, v.again_at);
        v_delivered := case when k.delivered <> seen then greatest(seen, v_sent_before) end;
    end if;

    -- An enqueue or a release that is committing now may not have seen that this worker is idle.
    if k.granted < k.allowance and not k.was_idle then
        if v_visit is null then  -- it has yet to look everywhere
            k.was_idle := null;
        elsif exists (
            select from unnest(k.resources) id, _ledger_of(id) l
            where case when l.was_full is not true then _arrival_missed(l, id = any(v_visit))
                else l.depth > l.tickets and id <> all(v_visit) and _room_missed(id) end)
        then
            v_due_at := _now() + interval '2 milliseconds';
            k.was_idle := null;  -- so it looks again
        end if;
    end if;
    if v_delivered is not null or k.was_idle is null or k.idle <> (k.granted < k.allowance) then
        update _worker set delivered = coalesce(v_delivered, _worker.delivered), was_idle = k.was_idle,
            idle = k.granted < k.allowance
        where _worker.owner = owner and _worker.version = k.version;
    end if;
    wake_in := _seconds_until(v_due_at);
    details := '{}';
end $$;

create or replace function unregister_worker(owner text) returns void
language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    k _worker;
    v_locked _ending[];
    v_visit bigint[];
begin
    delete from _worker where _worker.owner = owner returning * into k;
    v_locked := _lock_leases(array(
        select row(s.id, s.token, 'interrupted', 'shutdown', 'its worker left before fetching it', null,
            null, true, false, null, null, null, null)::_ending
        from _lease s where s.owner = owner and s.delivery > k.delivered));
    v_visit := _resources_of(v_locked);
    perform _end_and_advance(v_locked, v_visit || (_survey(k, k.resources, v_visit)).visit, null);
end $$;

create or replace function unfinished(owner text) returns boolean
language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    k _worker;
begin
    select * into k from _worker where _worker.owner = owner;
    if not found then
        perform _refuse_unknown_worker(owner);
    end if;
    return exists (
            select from _lane n
            where n.resource_id = any(k.resources) and n.head_id is not null
                and _serves(k.task_names, k.options, n.shape))
        or exists (
            select from _lease s
            where s.resource_id = any(k.resources)
                and _serves(k.task_names, k.options, _shape(s.task, s.options)))
        or exists (
            select from _arrival
            where _arrival.resource_id = any(k.resources) and _serves(k.task_names, k.options, _arrival.shape))
        or exists (
            select from _waiting w
            where w.resource_id = any(k.resources) and w.parked is not null
                and _serves(k.task_names, k.options, _shape(w.task, w.options)));
end $$;
