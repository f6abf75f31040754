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
    where also_slots is null or _lock_also(options);
    if v_owners is not null then
        perform _mark_company(r.id, v_owners);
        v_endings := array(select case when e.spend then _judge_loss(e) else e end from unnest(v_endings) e);
    end if;
    if v_endings is not null then
        l := _end_leases(r, l, v_endings);
    end if;
end $$;

-- Sets due_at to the present if there is more to do than one turn should take on.
create or replace function _expire(r _resource, inout l _ledger, out expired bigint[])
language plpgsql as $$
declare
    v_restarting boolean := _is_restarting();
    v_count integer := 0;
    v_hold_expiry timestamptz;
    v record;
    w _waiting;
begin
    if not v_restarting then
        v := _expire_leases(r, l);
        l := v.l;
        expired := v.expired;
    end if;
    for w in
        select * from _waiting
        where resource_id = r.id and due_at <= l.turn_at
            and (not v_restarting or task is not null or deadline <= l.turn_at)
        order by due_at limit 1000 for update skip locked
    loop
        v_count := v_count + 1;
        if w.deadline <= (case when w.parked is null then w.due_at else l.turn_at end) then
            l := _withdraw(r, l, w, 'deadline', format(
                'it was not admitted within its queue timeout of %s s', _seconds(w.deadline - w.ready_at)));
        elsif w.parked is null then
            l := _withdraw(r, l, w, 'waiter_lapsed', 'its owner stopped asking for it');
        elsif w.parked <> 'time' then
            l := _review(r, l, w);
        else
            perform _note(w, -1);
            update _waiting set parked = null, due_at = deadline where id = w.id returning * into w;
            perform _note(w, 1);
        end if;
    end loop;
    l := _read_mail(r, l);

    -- A lease from another queue is recovered there.
    select min(s.expires_at),
        l.neighbours || array_agg(distinct s.resource_id) filter (where s.expires_at <= l.turn_at)
    into v_hold_expiry, l.neighbours
    from _hold h, lateral (select * from _lease where id = h.id offset 0) s where h.resource_id = r.id;

    l := _fold(r, l);
    l.expiry_from := (
        select min(expires_at) from _lease where resource_id = r.id and expires_at >= l.expiry_from);
    l.due_at := least(
        v_hold_expiry, l.expiry_from,
        (select min(due_at) from _waiting where resource_id = r.id and due_at is not null));
    if v_count = 1000 or cardinality(expired) = 1000 then
        l.due_at := l.turn_at;
    elsif l.due_at <= l.turn_at then  -- locked, or within the grace after a restart
        l.due_at := l.turn_at + interval '250 milliseconds';
    end if;
    l := _keep_mail_due(l);
end $$;
