-- Recovery on request, and the housekeeping that any live client does. Both skip what is locked.

-- Compares a ledger with the leases, which are the truth, and mends it.
create or replace function _audit(r _resource, inout l _ledger, out fault text)
language plpgsql as $$
declare
    v record;
begin
    select coalesce(sum(weight), 0) as busy,
        coalesce(range_agg(_as_ranges(slots)) filter (where r.per_host is null), '{}') as held
    into v from _holdings(r.id);
    if (v.busy, v.held) <> (l.busy, l.held) then
        fault := format('the ledger had %s slots in use (%s), and the leases hold %s (%s)',
            l.busy, l.held, v.busy, v.held);
        l.busy := v.busy;
        l.held := v.held;
    end if;
    if exists (
        select from _holdings(r.id) holding, unnest(holding.slots) slot
        group by slot, case when r.per_host is not null then holding.host end having count(*) > 1)
    then
        fault := concat_ws('; ', fault, 'two leases hold one slot');
    end if;
    if r.per_host is not null and (
        select coalesce(sum(busy), 0) from _host where resource_id = r.id) <> v.busy
    then
        fault := concat_ws('; ', fault, 'the hosts'' counts differed from the leases');
        update _host set (busy, held) = (
            select coalesce(sum(holding.weight), 0), coalesce(range_agg(_as_ranges(holding.slots)), '{}')
            from _holdings(r.id) holding where holding.host = _host.host)
        where resource_id = r.id;
        perform _measure_hosts(r);
    end if;
    if 'tenants' = any(r.gates) and (
        select coalesce(sum(running), 0) from _tenant where resource_id = r.id and running > 0) <> v.busy
    then
        fault := concat_ws('; ', fault, 'the tenants'' counts differed from the leases');
        perform _recount_tenants(r, l);
    end if;
end $$;

create or replace function _recover_resource(p_resource_id bigint) returns jsonb
language plpgsql as $$
declare
    v record := _open(p_resource_id);
    r _resource := v.r;
    l _ledger := v.l;
    v_actions jsonb := '[]';
begin
    l.fold_from := '0';
    l.fold_open := '{}';
    l.expiry_from := '-infinity';
    v := _audit(r, _fold(r, l));
    l := v.l;
    if v.fault is not null then
        v_actions := jsonb_build_array(
            jsonb_build_object('action', 'inconsistent', 'resource', r.name, 'detail', v.fault));
        l := _wake_all(l);
    end if;
    loop
        v := _expire(r, l);
        l := v.l;
        v_actions := v_actions || coalesce((
            select jsonb_agg(jsonb_build_object('action', 'interrupted', 'resource', r.name, 'id', id))
            from unnest(v.expired) id), '[]');
        exit when (l.due_at <= l.turn_at) is not true;
    end loop;
    v := _check_sleepers(r, l, 1000);
    perform _advance(r, v.l);
    return v_actions || array_to_json(array(
        select jsonb_build_object('action', 'woken', 'resource', r.name, 'detail',
            'requests that could run were asleep on ' || _quoted(name))
        from unnest(v.missed) name))::jsonb;
end $$;

-- Ends expired leases as interrupted, checks each ledger against its leases, and promotes.
create or replace function recover(
    resource text default null, out resources_scanned bigint, out requests_reconciled bigint,
    out requests_running bigint, out inconsistent text[], out actions jsonb, out details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
declare
    v_only bigint := case when resource is not null then (_find_resource(resource)).id end;
    v_actions jsonb[] := '{}';
    v_running bigint;
    r _resource;
begin
    resources_scanned := 0;
    requests_running := 0;
    for r in select * from _resource where not dropped and (v_only is null or id = v_only) order by id loop
        -- A short wait gets past a busy ledger, without holding the earlier ones for long.
        if not (_try_ledger(r.id) or _wait_for_ledger(r.id, '100ms')) then
            v_actions := array_append(v_actions, jsonb_build_array(jsonb_build_object(
                'action', 'skipped', 'resource', r.name, 'detail', 'another transaction has it locked')));
            continue;
        end if;
        begin
            select count(*) into v_running from _lease where resource_id = r.id;
            v_actions := array_append(v_actions, _recover_resource(r.id));
            requests_running := requests_running + v_running;
        exception when data_exception or integrity_constraint_violation then
            v_actions := array_append(v_actions, jsonb_build_array(jsonb_build_object(
                'action', 'inconsistent', 'resource', r.name, 'detail', sqlerrm)));
        end;
        resources_scanned := resources_scanned + 1;
    end loop;
    select coalesce(jsonb_agg(action), '[]'),
        count(*) filter (where action ->> 'action' = 'interrupted'),
        coalesce(array_agg(action ->> 'resource') filter (where action ->> 'action' = 'inconsistent'), '{}')
    into actions, requests_reconciled, inconsistent
    from unnest(v_actions) of_resource, jsonb_array_elements(of_resource) action;
    requests_running := requests_running - requests_reconciled;
    details := '{}';
end $$;

-- Each of these returns whether it left work for the next round.

create or replace function _prune_keys(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_count integer := 0;
    v record;
begin
    for v in
        select due.ctid as row, r.key_ttl, _key_expiry(due.id, r.key_ttl) as expiry
        from (
            select ctid, id, resource_id from _key where check_at <= p_now
            order by check_at limit 2000 for update skip locked) due,
            lateral (select key_ttl from _resource where id = due.resource_id offset 0) r
    loop
        v_count := v_count + 1;
        if v.expiry <= p_now then
            delete from _key where ctid = v.row;
        else
            update _key set check_at = coalesce(v.expiry, p_now + v.key_ttl) where ctid = v.row;
        end if;
    end loop;
    return v_count = 2000;
end $$;

create or replace function _prune_calls(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_count integer;
begin
    delete from _call where ctid = any(array(
        select ctid from _call where made_at < p_now - interval '10 minutes'
        order by made_at limit 20000 for update skip locked));
    get diagnostics v_count = row_count;
    return v_count = 20000;
end $$;

create or replace function _prune_workers(p_now timestamptz) returns boolean
language plpgsql as $$
begin
    delete from _worker where ctid = any(array(
        select ctid from _worker k
        where expires_at < p_now - interval '1 minute'
            and not exists (select from _lease where owner = k.owner and delivery is not null)
        for update skip locked));
    if exists (select from _crew where crew not in (select crew from _worker where crew is not null))
        and pg_try_advisory_xact_lock(_lock_key('crews'))
    then
        delete from _crew where crew not in (select crew from _worker where crew is not null);
    end if;
    delete from _uptime where ctid = any(array(
        select ctid from _uptime where server_started_at <> pg_postmaster_start_time()
        for update skip locked));
    return false;
end $$;

-- Looks for lost wake-ups on a few resources, among conditions that have been waited for over ten seconds.
create or replace function _check_old_sleepers(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_id bigint;
    v_turn record;
    v record;
begin
    for v_id in
        select distinct resource_id from (
            select resource_id from _wait where checked_at < p_now - interval '10 seconds'
            order by checked_at limit 20) oldest
    loop
        continue when not _try_ledger(v_id);
        v_turn := _open(v_id);
        v := _check_sleepers(v_turn.r, _fold(v_turn.r, v_turn.l), 20);
        perform _advance(v_turn.r, v.l);
    end loop;
    return false;
end $$;

-- Gives a turn to resources that nobody is attending to. It goes last, since it takes ledgers.
create or replace function _visit_idle_resources(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_count integer := 0;
    v_id bigint;
    v record;
    l _ledger;
begin
    for v_id in
        select resource_id from _ledger
        where least(due_at, alarm_at) <= p_now or neighbours <> '{}'
            or exists (select from _arrival where resource_id = _ledger.resource_id)
        order by turn_at nulls first limit 20
    loop
        continue when not _try_ledger(v_id);
        v_count := v_count + 1;
        v := _open(v_id);
        l := v.l;
        l.fold_from := '0';  -- a restore can leave notes behind the cursor
        l.fold_open := '{}';
        l := _advance(v.r, l);
        perform _forget_idle_tenants(v.r, l);
        delete from _passed_over where resource_id = v_id and not exists (select from _waiting where id = _passed_over.id);
    end loop;
    return v_count = 20 or coalesce(l.due_at <= l.turn_at, false);
end $$;

-- Does the housekeeping that is due, and says when to call again. However many clients call it, the
-- work is done once in five seconds. Schedules fire at any call; details.schedule_in says when one is due.
create or replace function maintain(out wake_in double precision, out details jsonb)
language plpgsql security definer set search_path from current set lock_timeout = '100ms'
set plan_cache_mode = force_generic_plan as $$
declare
    v_now timestamptz := _now();
    v_more boolean;
begin
    wake_in := 10;
    details := jsonb_strip_nulls(jsonb_build_object('schedule_in', _fire_schedules(v_now)));
    perform from _housekeeping where next_at <= v_now or next_at > v_now + interval '1 minute'
    for no key update skip locked;
    if not found then
        return;
    end if;
    perform _is_restarting();
    begin
        perform _ensure_partition(_day(v_now) + ahead) from generate_series(0, 1) ahead;
    exception when lock_not_available then
        null;  -- the next round tries again, and a turn that needs one makes it
    end;
    v_more := true = any(array[
        _keep_totals(v_now),
        _search_old_history(),
        _file_days(v_now),
        _finish_erasures(v_now),
        _erase_old_payloads(v_now),
        _prune_keys(v_now),
        _prune_calls(v_now),
        _prune_workers(v_now),
        _prune_features(v_now),
        _prune_gates(v_now),
        _check_old_sleepers(v_now),
        _visit_idle_resources(v_now)
    ]);
    details := details || jsonb_build_object('prune_history', exists (
        select from _days_to_drop(_day(v_now - (select retention from _housekeeping)))));
    update _housekeeping set next_at = v_now + case when v_more then '0' else interval '5 seconds' end;
    if v_more then
        wake_in := 0.05;
    end if;
end $$;
