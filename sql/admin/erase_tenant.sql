-- Where the erasure of a tenant looks. Each stage does a bounded part, and names the next stage once it is through.

-- Schedules go first, so that they make no more jobs.
create or replace function _erase_schedules(inout erasure _erasure)
language plpgsql set enable_seqscan = on set enable_hashjoin = on as $$
begin
    erasure.stage := 'merges';
    if erasure.dry_run then
        erasure.schedules := (select count(*) from _schedule where options ->> 'tenant' = erasure.tenant);
        return;
    end if;
    with dropped as (delete from _schedule where options ->> 'tenant' = erasure.tenant returning name)
    select count(*) into erasure.schedules from dropped;
    -- `changes` has their names and arguments, from when each became the tenant's until it ceased to be.
    with turns as (
        select name, id, xid, old ->> 'tenant' as before, new ->> 'tenant' as after,
            lag(id, 1, 0) over same as earlier, lead(id, 1, 9223372036854775807) over same as later
        from _change where kind = 'schedule' and setting = 'options' and name is not null
        window same as (partition by name order by id))
    update _change set
        name = null, old = case when setting not in ('args', 'options') then old end,
        new = case when setting not in ('args', 'options') then new end
    from turns
    where _change.kind = 'schedule' and _change.name = turns.name and erasure.tenant in (before, after)
        and (_change.xid = turns.xid
            or (before = erasure.tenant and _change.id > earlier and _change.id < turns.id)
            or (after = erasure.tenant and _change.id > turns.id and _change.id < later));
    erasure.acted := found or erasure.schedules > 0;
end $$;

-- A turn makes a job of an enqueue that is still to be merged, or gives its arguments to one.
create or replace function _fold_merges(inout erasure _erasure)
language plpgsql as $$
declare
    v_resource_id bigint := (
        select resource_id from _merge where id <= erasure.last_id and request #>> '{options,tenant}' = erasure.tenant limit 1);
    v record;
begin
    if v_resource_id is null or erasure.dry_run then
        erasure.stage := 'live';
    else
        v := _open(v_resource_id);
        perform _note_line(v_resource_id, 0, false), _advance(v.r, v.l);
    end if;
end $$;

-- A dry run only counts them, each once. It need not look for their relatives, which are the tenant's too.
create or replace function _list_of_tenant(inout erasure _erasure, p_ids bigint[])
language plpgsql as $$
declare
    v_count bigint;
begin
    if not erasure.dry_run then
        perform _list_for_erasure(erasure.id, p_ids);
        return;
    end if;
    insert into _erasing select erasure.id, asked, 'erased' from unnest(p_ids) asked on conflict do nothing;
    get diagnostics v_count = row_count;
    erasure.acted := erasure.acted or v_count > 0;
    erasure.requests := erasure.requests + v_count;
    erasure.cancelled := erasure.cancelled + case erasure.stage when 'live' then v_count else 0 end;
end $$;

-- Before history, so that a request which ends meanwhile is found in one or the other.
create or replace function _search_live(inout erasure _erasure)
language plpgsql as $$
declare
    v_from bigint := coalesce(erasure.from_id, erasure.last_id);
    v record;
begin
    select count(*), min(id) as last_id, array_agg(id) filter (where options ->> 'tenant' = erasure.tenant) as ids
    into v from (
        (select id, options from _waiting where id <= v_from order by id desc limit 10000)
        union all
        (select id, options from _lease where id <= v_from order by id desc limit 10000)
        order by id desc limit 10000) live;
    erasure := _list_of_tenant(erasure, v.ids);
    erasure.from_id := case when v.count = 10000 then v.last_id - 1 end;
    erasure.stage := case when v.count = 10000 then 'live' else 'history' end;
end $$;

-- The end of a stretch of history that starts at p_from and has about p_attempts. Null: it has fewer.
create or replace function _stretch_end(p_from timestamptz, p_attempts integer) returns timestamptz
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
begin
    return (select finished_at from _attempts where finished_at > p_from order by finished_at offset p_attempts limit 1);
end $$;

create or replace function _search_history(inout erasure _erasure)
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    v_from timestamptz := erasure.from_time;
    v_to timestamptz := coalesce(_stretch_end(v_from, 20000), 'infinity');
    v record;
begin
    select count(*), array_agg(id) filter (where id <= erasure.last_id and not _is_erased(options, 'erasure')) as ids
    into v from _attempts where finished_at >= v_from and finished_at < v_to and options ->> 'tenant' = erasure.tenant;
    erasure := _list_of_tenant(erasure, v.ids);
    erasure.known := erasure.known or v.count > 0;
    erasure.from_time := v_to;
    erasure.stage := case when v_to = 'infinity' then 'names' else 'history' end;
end $$;

-- Those of the first and the last line of a batch that are live or in history.
create or replace function _batch_tenants(p_batch_id bigint) returns text[]
language plpgsql stable as $$
begin
    return array(
        select distinct request.options ->> 'tenant' from (
                (select job_id from _batch_line where batch_id = p_batch_id and _is_known(job_id) order by line limit 1)
                union all
                (select job_id from _batch_line where batch_id = p_batch_id and _is_known(job_id) order by line desc limit 1)) ends,
            _whereabouts(job_id) request);
end $$;

create or replace function _refuse_unknown_tenant(p_erasure _erasure) returns void
language plpgsql stable set enable_seqscan = on as $$
begin
    if not (p_erasure.known or p_erasure.acted or p_erasure.schedules > 0
        or exists (select from _tenant where tenant = p_erasure.tenant)
        or exists (select from _workspace where name = p_erasure.tenant)
        or exists (select from _change where kind = 'erasure' and setting = 'tenant' and name = p_erasure.tenant)
        or exists (select from _change where kind = 'schedule' and setting = 'options' and old ->> 'tenant' = p_erasure.tenant)
        or exists (select from _hourly where tenant = p_erasure.tenant)
        or exists (select from _key where tenant = p_erasure.tenant)
        or exists (select from _reservation where tenant = p_erasure.tenant))
    then
        perform _refuse(format(
            'nothing is known of a tenant %s, so nothing was erased: check its spelling', _quoted(p_erasure.tenant)));
    end if;
end $$;

-- The names that the tenant gave to keys and reservations, and the like, which need belong to no request.
create or replace function _erase_names(inout erasure _erasure)
language plpgsql as $$
declare
    v_workspace_id uuid := (select id from _workspace where name = erasure.tenant);
begin
    perform _refuse_unknown_tenant(erasure);
    if erasure.dry_run then
        erasure.stage := null;
        return;
    end if;
    erasure.known := true;
    delete from _key where ctid = any(array(
        select keys.ctid from _resource r, lateral (
            select ctid from _key where resource_id = r.id and tenant = erasure.tenant and id <= erasure.last_id
            offset 0) keys
        limit 5000));
    if found then
        return;
    end if;
    update _reservation set reservation = 'erased/' || id::text where ctid = any(array(
        select ctid from _reservation
        where tenant = erasure.tenant and reservation <> 'erased/' || id::text and made_at <= erasure.started_at
        limit 1000));
    if found then
        return;
    end if;
    perform _erase_execution(e) from _execution e where request_id is null and workspace_id = v_workspace_id;
    update _batch set directory = null
    where directory is not null and created_at <= erasure.started_at and _batch_tenants(id) <@ array[erasure.tenant]
        and exists (select from _batch_line where batch_id = _batch.id);
    erasure.stage := 'strays';
end $$;

-- Steps, output and the like outlast their job's history by up to a day, and then nothing says whose they are.
-- So all of these go. Their ids are below that of any request which came within the retention.
create or replace function _erase_strays(inout erasure _erasure)
language plpgsql as $$
declare
    v_from bigint := coalesce(erasure.from_id, 0);
    v_to bigint := coalesce(_first_id_since(greatest(
        _now() - (select retention from _housekeeping), (select _midnight(min(day)) from _history_day))), erasure.last_id);
    v_ids bigint[] := _within_step(array(
        select id from (
            (select distinct id from _step where id > v_from and id <= v_to order by id limit 1000)
            union (select distinct id from _output_stream where id > v_from and id <= v_to order by id limit 1000)
            union (select distinct id from _signal where id > v_from and id <= v_to order by id limit 1000)
            union (select distinct id from _receipt where id > v_from and id <= v_to order by id limit 1000)
            union (select id from _replay where id > v_from and id <= v_to order by id limit 1000)) kept
        order by id limit 1000));
begin
    perform _erase_beside_history(array(select id from unnest(v_ids) id where not _is_known(id)));
    erasure.from_id := v_ids[cardinality(v_ids)];
    erasure.stage := case when v_ids <> '{}' then 'strays' end;
end $$;

-- The id of an early request that was made after p_time. Null if none is among the first attempts since then.
create or replace function _first_id_since(p_time timestamptz) returns bigint
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
begin
    return (
        select id from (
            select id, enqueued_at from _attempts where finished_at >= p_time order by finished_at limit 20000) earliest
        where enqueued_at >= p_time limit 1);
end $$;

create or replace function _search_tenant(inout erasure _erasure)
language plpgsql as $$
begin
    erasure := case erasure.stage
        when 'schedules' then _erase_schedules(erasure)
        when 'merges' then _fold_merges(erasure)
        when 'live' then _search_live(erasure)
        when 'history' then _search_history(erasure)
        when 'names' then _erase_names(erasure)
        when 'strays' then _erase_strays(erasure) end;
end $$;
