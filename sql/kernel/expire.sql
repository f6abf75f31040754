-- What the passing of time does: leases expire, waiters lapse, deadlines pass and delays end.
-- Any turn does it once the ledger's due_at has come, so recovery needs no leader.

-- After a restart, crash or failover, holders get five seconds of real time to renew or report.
create or replace function _is_restarting() returns boolean
language plpgsql as $$
declare
    v_since timestamptz := (
        select min(since) from _uptime where server_started_at = pg_postmaster_start_time());
begin
    if v_since is null then
        -- Rows of an earlier server survive only a clean stop, after which start-up is quick.
        v_since := case when exists (select from _uptime)
            then pg_postmaster_start_time() else clock_timestamp() end;
        insert into _uptime values (pg_postmaster_start_time(), v_since);
    end if;
    return v_since > clock_timestamp() - interval '5 seconds';
end $$;

create or replace function _expire_leases(r _resource, inout l _ledger, out expired bigint[])
language plpgsql as $$
declare
    v_endings _ending[];
    v_owners text[];
begin
    select array_agg(id), array_agg(owner) filter (where delivery is not null), array_agg(row(
        id, token, 'interrupted', 'lease_expired',
        format('the lease expired: %s stopped renewing it', coalesce(owner, 'its holder')),
        null, null, true,
        -- A job that its worker never fetched has not been tried.
        (delivery > (select delivered from _worker where owner = due.owner)) is not true,
        null, r.id, ctid, also_slots)::_ending)
    into expired, v_owners, v_endings
    from (
        select id, token, owner, delivery, ctid, also_slots, options from _lease
        where resource_id = r.id and expires_at between l.expiry_from and l.turn_at
        order by expires_at limit 1000 for update skip locked) due
    where also_slots is null or _try_other_ledgers(options);
    if v_owners is not null then
        perform _mark_company(r.id, v_owners);
        v_endings := array(select case when ending.spend then _judge_loss(ending) else ending end
            from unnest(v_endings) ending);
    end if;
    if v_endings is not null then
        l := _end_leases(r, l, v_endings);
    end if;
end $$;

-- Queues jobs whose delay has ended. Their rows are locked.
create or replace function _end_delays(l _ledger, p_rows tid[]) returns void
language plpgsql as $$
declare
    v record;
begin
    for v in
        with due as (update _waiting set parked = null, due_at = deadline where ctid = any(p_rows) returning *)
        select lane, min(queued_at) as first_at, min(due_at) as due_at, count(*), min(id) as id from due group by lane
    loop
        insert into _arrival (resource_id, lane, first_at, due_at, queued, parked, context, announce, shape)
        select l.resource_id, v.lane, v.first_at, v.due_at, v.count, -v.count, 0, false, _shape(task, options)
        from _waiting where id = v.id;
        perform _on_queued(w) from _waiting w where id = v.id and _has_gates(options);
    end loop;
end $$;

-- Sets due_at to the present if there is more to do than one turn should take on.
create or replace function _expire(r _resource, inout l _ledger, out expired bigint[])
language plpgsql as $$
declare
    v_restarting boolean := _is_restarting();
    v_count integer := 0;
    v_delayed tid[] := '{}';
    v record;
    w _waiting;
begin
    if not v_restarting then
        v := _expire_leases(r, l);
        l := v.l;
        expired := v.expired;
    end if;
    for v in
        select ctid, parked, deadline, due_at from _waiting
        where resource_id = r.id and due_at <= l.turn_at
            and (not v_restarting or task is not null or deadline <= l.turn_at)
        order by due_at limit 1000 for update skip locked
    loop
        v_count := v_count + 1;
        if v.parked = 'time' and (v.deadline <= l.turn_at) is not true then
            v_delayed := array_append(v_delayed, v.ctid);
            continue;
        end if;
        select * into w from _waiting where ctid = v.ctid;
        continue when not found;
        if w.deadline <= (case when w.parked is null or w.task is null then w.due_at else l.turn_at end) then
            l := _withdraw(r, l, w, 'deadline', format(
                'it was not admitted within its queue timeout of %s s', _seconds(w.deadline - w.ready_at)));
        elsif w.parked is null or w.task is null then
            l := _withdraw(r, l, w, 'waiter_lapsed', 'its owner stopped asking for it');
        else
            l := _on_parked_due(r, l, w);
        end if;
    end loop;
    if v_delayed <> '{}' then
        perform _end_delays(l, v_delayed);
    end if;

    l := _fold(r, _on_due(r, l));
    l.expiry_from := (
        select min(expires_at) from _lease where resource_id = r.id and expires_at >= l.expiry_from);
    l.due_at := least(l.expiry_from,
        (select min(due_at) from _waiting where resource_id = r.id and due_at is not null));
    if v_count = 1000 or cardinality(expired) = 1000 then
        l.due_at := l.turn_at;
    elsif l.due_at <= l.turn_at then  -- locked, or within the grace after a restart
        l.due_at := l.turn_at + interval '250 milliseconds';
    end if;
    l := _on_next_due(l);
end $$;
