-- Erasing a tenant, a batch or chosen requests, in steps that are each a short transaction.
--
-- An erasure lists the requests that it finds in _erasing. A step does one of three things:
--
--     cancels    a few of those that are live. It takes ledgers as cancel() does, and does nothing else
--     erases     some that have ended (erase_requests.sql), and lists their children and other relatives
--     searches   further, if none is left (erase_tenant.sql)
--
-- Maintenance erases those that were still running when the erasure was done, and then what open
-- transactions have added to the others.

create or replace function _list_for_erasure(p_erasure_id bigint, p_ids bigint[]) returns void
language plpgsql as $$
begin
    insert into _erasing (erasure_id, id) select p_erasure_id, id from unnest(p_ids) id on conflict do nothing;
end $$;

-- The requests' live rows and attempts.
create or replace function _rows_of(p_ids bigint[]) returns table (id bigint, options jsonb, is_live boolean)
language sql stable as $$
    select id, options, true from _waiting where id = any(p_ids)
    union all
    select id, options, true from _lease where id = any(p_ids)
    union all
    select id, options, false from _attempts where id = any(p_ids)
$$;

-- The requests that were given some of a request's text: its children, its gang, and who was told of its failure.
create or replace function _relatives(p_ids bigint[]) returns bigint[]
language plpgsql stable as $$
begin
    return array(
        select unnest(spawn.ids) from _replay, lateral (select ids from _spawn where path = _replay.path offset 0) spawn
        where _replay.id = any(p_ids)
        union all
        select relative::bigint from _rows_of(p_ids) request,
            jsonb_array_elements_text(coalesce(request.options -> 'members', '[]')
                || jsonb_build_array(request.options -> 'told', request.options #> '{gang,id}')) relative
        where request.options ?| '{members,gang,told}' and relative is not null);
end $$;

create or replace function _next_found(p_erasure_id bigint, p_limit integer default 500) returns bigint[]
language plpgsql stable as $$
begin
    -- Downwards, so that a slot which is freed does not start a request that is yet to be cancelled.
    return array(select id from _erasing where erasure_id = p_erasure_id and state = 'found' order by id desc limit p_limit);
end $$;

create or replace function _needs_cancelling(p_id bigint) returns boolean
language plpgsql stable as $$
begin
    return _is_pending(p_id) and not (_stop_requested(p_id) and exists (select from _lease where id = p_id));
end $$;

-- The requests' ancestors that the erasure has yet to cancel, from the top.
create or replace function _ancestors_to_cancel(p_erasure _erasure, p_ids bigint[]) returns bigint[]
language plpgsql stable as $$
begin
    return array(
        select distinct ancestor from (
            select ancestor, bool_or((_whereabouts(ancestor)).options ->> 'tenant' = p_erasure.tenant
                    or exists (select from _erasing where erasure_id = p_erasure.id and id = ancestor offset 0))
                over (partition by path order by ancestor) as goes
            from (select distinct options ->> 'path' as path from unnest(p_ids) asked, _whereabouts(asked)) paths,
                unnest(string_to_array(rtrim(path, '/'), '/')::bigint[]) ancestor) above
        where goes and _needs_cancelling(ancestor) order by ancestor);
end $$;

-- Cancels a few of the requests that are live, since admission waits meanwhile. Returns whether there were any.
create or replace function _cancel_for_erasure(p_erasure _erasure, p_ids bigint[]) returns boolean
language plpgsql as $$
declare
    v_live bigint[] := array(select asked from unnest(p_ids) asked where _needs_cancelling(asked) limit 50);
    v_withdrawn bigint[] := '{}';
    v_turn record;
    v record;
    l _ledger;
begin
    -- A parent goes first, or it would wake to find its children cancelled, and fail.
    v_live := coalesce(nullif(_ancestors_to_cancel(p_erasure, v_live), '{}'), v_live);
    perform _lock_for_cancelling(v_live) where v_live <> '{}';
    -- Those that wait and have no descendants share one turn.
    for v in
        select resource_id, array_agg(id order by id desc) as ids from _waiting
        where id = any(v_live) and not exists (select from _replay where _replay.id = _waiting.id offset 0)
        group by resource_id
    loop
        v_turn := _open(v.resource_id);
        l := v_turn.l;
        for i in 1 .. cardinality(v.ids) loop
            l := (_cancel(v_turn.r, l, v.ids[i], null)).l;
        end loop;
        perform _advance(v_turn.r, l);
        v_withdrawn := v_withdrawn || v.ids;
    end loop;
    perform cancel(id) from (select id from unnest(v_live) id where id <> all(v_withdrawn) limit 10) others;
    return v_live <> '{}';
end $$;

-- Erases those of the requests that have ended.
create or replace function _erase_found(inout erasure _erasure, p_ids bigint[])
language plpgsql as $$
declare
    v record;
begin
    select coalesce(array_agg(asked) filter (where not is_live), '{}') as ended,
        array_agg(asked) filter (where is_live) as running,
        count(*) filter (where counts) as requests,
        count(*) filter (where counts and latest.finished_at > erasure.started_at) as cancelled
    into v
    from unnest(p_ids) asked, _is_pending(asked) is_live, _last_attempt(asked) latest, lateral (
        select not is_live and latest.id is not null and not _is_erased(latest.options, 'erasure') as counts) judged;
    perform _list_for_erasure(erasure.id, _relatives(p_ids));
    perform _erase_keys(v.ended) where erasure.tenant is null;
    perform _erase_requests(v.ended, 'erasure');
    update _erasing set state = case when id = any(v.running) then 'running' else 'erased' end
    where erasure_id = erasure.id and id = any(p_ids);
    erasure.worked_by := pg_current_xact_id();
    erasure.requests := erasure.requests + v.requests;
    erasure.cancelled := erasure.cancelled + v.cancelled;
end $$;

-- What a dry run does in its place.
create or replace function _count_found(inout erasure _erasure)
language plpgsql as $$
declare
    v_ids bigint[] := _next_found(erasure.id, 10000);
begin
    select erasure.requests + count(distinct id), erasure.cancelled + count(*) filter (where is_live)
    into erasure.requests, erasure.cancelled
    from _rows_of(v_ids) where not _is_erased(options, 'erasure');
    perform _list_for_erasure(erasure.id, _relatives(v_ids));
    update _erasing set state = 'erased' where erasure_id = erasure.id and id = any(v_ids);
end $$;

-- The idempotency keys that lead to the requests. A tenant's go all at once.
create or replace function _erase_keys(p_ids bigint[]) returns void
language plpgsql as $$
declare
    v record;
begin
    for v in
        select latest.resource_id, coalesce(latest.options ->> 'tenant', '') as tenant,
            array_agg(latest.options ->> 'idempotency_key') filter (where latest.options ? 'idempotency_key') as keys,
            -- History lacks the keys of merged enqueues, and those that retention has taken from it.
            bool_or(latest.options ? 'unique_key' or latest.options ->> 'erased_by' = 'retention') as has_others
        from unnest(p_ids) asked, _last_attempt(asked) latest group by 1, 2
    loop
        if v.has_others then
            delete from _key where resource_id = v.resource_id and tenant = v.tenant and id = any(p_ids);
        else
            delete from _key where resource_id = v.resource_id and tenant = v.tenant and key = any(v.keys) and id = any(p_ids);
        end if;
    end loop;
end $$;

-- Has the next step look again at those that were running and have ended. Returns whether there are any.
create or replace function _relist_ended(p_erasure_id bigint) returns boolean
language plpgsql as $$
begin
    update _erasing set state = 'found' where erasure_id = p_erasure_id and state = 'running' and not _is_pending(id);
    return found;
end $$;

create or replace function _search_batch(inout erasure _erasure)
language plpgsql as $$
declare
    v_batch_id bigint := (select id from _batch where name = erasure.batch);
    v record;
begin
    select max(line) as last_line, array_agg(job_id) filter (where erasure.within is null
        or (_whereabouts(job_id)).options ->> 'tenant' = erasure.within) as ids
    into v from (
        select line, job_id from _batch_line
        where batch_id = v_batch_id and line > coalesce(erasure.from_id, -9223372036854775807)
        order by line limit 5000) lines;
    perform _list_for_erasure(erasure.id, v.ids);
    erasure.from_id := v.last_line;
    if v.last_line is null then
        update _batch set directory = null where id = v_batch_id and not erasure.dry_run;
        erasure.stage := null;
    end if;
end $$;

create or replace function _start_erasure(p_tenant text, p_ids bigint[], p_batch text, p_within text, p_dry_run boolean)
returns _erasure language plpgsql as $$
declare
    v_erasure _erasure;
begin
    if num_nonnulls(p_tenant, p_ids, p_batch) <> 1 then
        perform _refuse('say what to erase: either a tenant, or ids, or a batch');
    elsif p_tenant <> p_within then
        perform _refuse(format('this caller is confined to its own tenant, and cannot erase %s', _quoted(p_tenant)), 'CO051');
    elsif cardinality(p_ids) = 0 then
        perform _refuse('ids must not be empty');
    elsif cardinality(p_ids) > 100000 then
        perform _refuse(format('%s ids in one erasure; the limit is 100000', cardinality(p_ids)), 'CO009');
    end if;
    perform _check_name('tenant', p_tenant) where p_tenant is not null;
    perform _refuse(format('unknown request %s: nothing was erased', coalesce(asked::text, 'null')), 'CO008')
    from unnest(p_ids) asked, _whereabouts(asked) request
    where request.options is null or (p_within is not null and request.options ->> 'tenant' is distinct from p_within);
    perform _refuse(format('unknown batch %s: `coordinator batch --list` shows them', _quoted(p_batch)))
    where p_batch is not null and not exists (
        select from _batch where name = p_batch and (p_within is null or _batch_tenants(id) = array[p_within]));
    insert into _erasure (tenant, batch, ids, within, dry_run, started_at, worked_at, last_id, stage)
    values (
        p_tenant, p_batch, nullif(array(select unnest(p_ids) limit 100), '{}'), p_within, p_dry_run, _now(), _now(),
        (select last_value from _request_id),
        case when p_tenant is not null then 'schedules' when p_batch is not null then 'batch' end)
    returning * into v_erasure;
    perform _list_for_erasure(v_erasure.id, p_ids);
    return v_erasure;
end $$;

create or replace function _still_running(p_erasure_id bigint) returns bigint[]
language plpgsql stable as $$
begin
    return array(select id from _erasing where erasure_id = p_erasure_id and state = 'running' order by id);
end $$;

-- Its one row in `changes` is kept up to date, so that one which was stopped has its record too.
create or replace function _save_erasure(p_erasure _erasure) returns void
language plpgsql as $$
declare
    v_record jsonb := jsonb_strip_nulls(jsonb_build_object(
        'ids', p_erasure.ids, 'requests', p_erasure.requests, 'cancelled', p_erasure.cancelled,
        'schedules', p_erasure.schedules,
        'finished', p_erasure.done and _next_found(p_erasure.id) = '{}' and _still_running(p_erasure.id) = '{}'));
begin
    if p_erasure.change_id is null and not p_erasure.dry_run and (p_erasure.acted or p_erasure.done) then
        perform _note_change('erasure', coalesce(p_erasure.tenant, p_erasure.batch), p_erasure.within,
            case when p_erasure.tenant is not null then 'tenant' when p_erasure.batch is not null then 'batch' else 'ids' end,
            null, v_record);
        p_erasure.change_id := currval(pg_get_serial_sequence('_change', 'id'));
    end if;
    update _change set new = v_record where id = p_erasure.change_id and new <> v_record;
    update _erasure set
        stage = p_erasure.stage, from_id = p_erasure.from_id, from_time = p_erasure.from_time,
        known = p_erasure.known, acted = p_erasure.acted, done = p_erasure.done, requests = p_erasure.requests,
        cancelled = p_erasure.cancelled, schedules = p_erasure.schedules, change_id = p_erasure.change_id,
        worked_at = _now(), worked_by = p_erasure.worked_by
    where id = p_erasure.id;
end $$;

create or replace function _erasure_step(inout erasure _erasure)
language plpgsql as $$
declare
    v_ids bigint[] := _next_found(erasure.id);
begin
    erasure.acted := erasure.acted or v_ids <> '{}';
    if v_ids <> '{}' and erasure.dry_run then
        erasure := _count_found(erasure);
    elsif v_ids <> '{}' then
        if not _cancel_for_erasure(erasure, v_ids) then
            perform pg_advisory_xact_lock(_erasure_lock());
            erasure := _erase_found(erasure, _within_step(v_ids));
        end if;
    elsif erasure.stage = 'batch' then
        erasure := _search_batch(erasure);
    elsif erasure.stage is not null then
        erasure := _search_tenant(erasure);
    elsif not _relist_ended(erasure.id) then
        -- A job that was retried meanwhile has not been told to stop.
        erasure.done := not _cancel_for_erasure(erasure, _still_running(erasure.id)) or erasure.done;
    end if;
end $$;

create or replace function erase(
    tenant text default null, ids bigint[] default null, batch text default null, dry_run boolean default false,
    within text default null, inout erasure bigint default null,
    out done boolean, out requests bigint, out cancelled bigint, out schedules bigint, out running bigint[],
    out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_erasure _erasure;
begin
    if current_setting('transaction_isolation') <> 'read committed' then
        perform _refuse('erase needs the isolation level read committed, since an older snapshot would miss rows');
    elsif erasure is null then
        v_erasure := _start_erasure(tenant, ids, batch, within, dry_run is true);
    elsif num_nonnulls(tenant, ids, batch) > 0 or dry_run then
        perform _refuse('give `erasure` alone to go on with one, or leave it out to start another');
    else
        select * into v_erasure from _erasure
        where _erasure.id = erasure and (within is null or _erasure.within = within) for no key update;
        if not found then
            perform _refuse(format('there is no erasure %s, or it was left for a day: start another', erasure));
        end if;
        v_erasure := _erasure_step(v_erasure);
    end if;
    perform _save_erasure(v_erasure);
    erasure := v_erasure.id;
    done := v_erasure.done and _next_found(erasure) = '{}';
    requests := v_erasure.requests;
    cancelled := v_erasure.cancelled;
    schedules := v_erasure.schedules;
    running := _still_running(erasure);
    details := '{}';
end $$;
comment on function erase is
    'Starts to erase a tenant, a batch, or the requests with these ids and their descendants. Call it again with only '
    '`erasure`, each time in a new transaction, until `done`. What is live is cancelled first; the ids in `running` have '
    'yet to stop, and maintenance erases them when they have. `dry_run` only counts. `within` confines it to one tenant.';

-- A procedure that commits can have neither its owner's rights nor a search path of its own.
do $$
begin
    execute format($procedure$
        create or replace procedure run_erasure(
            tenant text default null, ids bigint[] default null, batch text default null, dry_run boolean default false,
            inout requests bigint default null, inout cancelled bigint default null, inout schedules bigint default null,
            inout running bigint[] default null
        ) language plpgsql as $body$
        declare
            v record;
        begin
            v := %1$I.erase(tenant, ids, batch, dry_run);
            while not v.done loop
                commit;
                v := %1$I.erase(erasure => v.erasure);
            end loop;
            select v.requests, v.cancelled, v.schedules, v.running into requests, cancelled, schedules, running;
        end $body$
    $procedure$, current_schema());
end $$;
comment on procedure run_erasure is 'Calls erase until it is done. Call it outside a transaction.';

-- Maintenance's part, for one erasure at a time. Returns whether work is left.
create or replace function _finish_erasures(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_erasure _erasure;
    v_is_left boolean;
    v_ids bigint[];
begin
    for v_erasure in select * from _erasure order by id for no key update skip locked loop
        v_is_left := v_erasure.worked_at < p_now - interval '1 day';
        continue when not (v_erasure.done or v_is_left);
        if v_erasure.done and not v_erasure.dry_run then
            perform _relist_ended(v_erasure.id);
            v_ids := _within_step(_next_found(v_erasure.id));
            if v_ids <> '{}' then
                continue when not pg_try_advisory_xact_lock(_erasure_lock());
                perform _save_erasure(_erase_found(v_erasure, v_ids));
                return true;
            end if;
            -- Signals and output take no lock, so a transaction that was open then may have added some.
            continue when _still_running(v_erasure.id) <> '{}'
                or v_erasure.worked_by between pg_snapshot_xmin(pg_current_snapshot()) and pg_current_xact_id();
        end if;
        with forgotten as (
            delete from _erasing where ctid = any(array(
                select ctid from _erasing where erasure_id = v_erasure.id order by id limit 5000))
            returning *)
        select array_agg(id) filter (where state = 'erased') into v_ids from forgotten;
        if v_ids is not null or exists (select from _erasing where erasure_id = v_erasure.id) then
            perform _erase_beside_history(v_ids) where not v_erasure.dry_run;
            return true;
        end if;
        delete from _erasure where id = v_erasure.id and v_is_left;
    end loop;
    return false;
exception when lock_not_available then
    return false;
end $$;
