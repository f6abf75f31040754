-- Turning locked rows of _waiting into leases. The caller holds the ledger.
--
-- A lone hand-off is bound by the number of statements and expressions that it runs, since
-- PostgreSQL sets each up again in every transaction. A batch is bound by the work for each row.
-- So there is a form for each: the general one, and one for many jobs that meet no gate.

-- Tokens follow the clock, so that they keep rising after a restore or a lossy failover.
create or replace function _token_base(l _ledger) returns bigint
language sql stable as $$
    select greatest(l.last_token, (extract(epoch from l.turn_at) * 1000000)::bigint - 1)
$$;

-- Counts grants against a worker's offer, and returns the worker as it was before them.
create or replace function _use_offer(r _resource, p_caller _caller, p_worker text, p_count bigint)
returns _worker language plpgsql as $$
declare
    k _worker;
begin
    update _worker set
        granted = granted + p_count,
        delivered = case when owner = p_caller.worker then granted + p_count else delivered end
    where owner = p_worker
    returning granted - p_count, tasks, lease_ttl, host into k.granted, k.tasks, k.lease_ttl, k.host;
    if r.notify and p_worker is distinct from p_caller.worker then
        perform _notify(p_worker, '{"work": true}');
    end if;
    return k;
end $$;

create or replace function _declared(k _worker, p_task text) returns jsonb
language sql immutable as $$ select coalesce(k.tasks -> p_task, k.tasks -> _task_family(p_task)) $$;

-- p_ready_at and p_ttl are the least among the grants, and p_wait and p_context the sums.
create or replace function _count_grants(
    inout l _ledger, p_count bigint, p_ready_at timestamptz, p_ttl interval, p_wait double precision,
    p_context bigint
) language plpgsql as $$
begin
    l.depth := l.depth - p_count;
    l.queued_context := l.queued_context - p_context;
    l.total_wait := l.total_wait + p_wait;
    l.due_at := least(l.due_at, l.turn_at + p_ttl);
    l.expiry_from := least(l.expiry_from, l.turn_at + p_ttl);
    l.avoidable_idle := l.avoidable_idle + greatest(l.turn_at - greatest(p_ready_at, l.idle_from), '0');
    l.idle_from := l.turn_at;
end $$;

-- Grants a ticket to its owner, or a job to p_worker.
create or replace function _grant(
    r _resource, inout l _ledger, p_caller _caller, w _waiting, p_worker text, p_also_slots jsonb
) language plpgsql as $$
declare
    v_weight integer := _weight(w.options);
    v_taken record;
    v_slots integer[];
    v_ttl interval;
    k _worker;
begin
    if p_worker is null then
        k.host := w.options ->> 'host';
        l.tickets := l.tickets - 1;
    else
        k := _use_offer(r, p_caller, p_worker, 1);
        if w.options ? 'alone' then
            update _worker set alone = true, allowance = granted where owner = p_worker;
        end if;
    end if;
    v_ttl := _lease_ttl(r, w.options, k.lease_ttl);
    v_taken := _take_slots(r, l, k.host, v_weight);
    v_slots := v_taken.slots;
    l := _count_grants(
        v_taken.l, 1, w.ready_at, v_ttl, greatest(_seconds(l.turn_at - w.ready_at), 0), _context(w.options));
    l.last_token := 1 + case when p_also_slots is null then _token_base(l) else l.last_token end;
    if w.options ? 'model' then
        w.options := w.options || _placement(w.id, w.attempt, w.options ->> 'model');
    end if;

    with removed as (delete from _waiting where id = w.id)
    insert into _lease (
        id, resource_id, token, delivery, enqueued_at, ready_at, admitted_at, expires_at, ttl, attempt,
        spent, weight, slots, owner, host, task, options, declared, also_slots, args)
    values (
        w.id, r.id, l.last_token, k.granted + 1, w.enqueued_at, w.ready_at, l.turn_at, l.turn_at + v_ttl,
        v_ttl, w.attempt, w.spent + 1, v_weight, v_slots, coalesce(p_worker, w.options ->> 'owner'),
        k.host, w.task, w.options, _declared(k, w.task), p_also_slots, w.args);

    if p_worker is null and r.notify and (w.id = any(p_caller.tickets)) is not true then
        perform _notify(w.options ->> 'owner', case
            when v_weight > 100 or octet_length(concat(p_also_slots, w.options -> 'placement')) > 4000
                then '{"work": true}'  -- too large for a notification
            else jsonb_strip_nulls(jsonb_build_object(
                'granted', w.id, 'token', l.last_token, 'slots', coalesce(v_slots, '{}'),
                'expires_at', l.turn_at + v_ttl, 'lease_ttl', _seconds(v_ttl), 'also', p_also_slots,
                'tenant', w.options -> 'tenant', 'placement', w.options -> 'placement')) end);
    end if;
end $$;

create or replace function _grant_batch(
    r _resource, inout l _ledger, p_caller _caller, p_rows tid[], p_worker text
) language plpgsql as $$
declare
    v_count integer := cardinality(p_rows);
    v_base bigint := _token_base(l);
    v_now timestamptz := l.turn_at;
    v_taken record := _take_slots(r, l, null, v_count);
    v_slots integer[] := v_taken.slots;
    k _worker := _use_offer(r, p_caller, p_worker, v_count);
    v_usual_ttl interval := _lease_ttl(r, '{}', k.lease_ttl);
    v record;
begin
    with removed as (
        delete from _waiting w using unnest(p_rows) with ordinality picked (tid, n) where w.ctid = picked.tid
        returning n, id, enqueued_at, ready_at, attempt, spent, task, options, args,
            case when options = '{}' then v_usual_ttl else _lease_ttl(r, options, k.lease_ttl) end as ttl),
    granted as (
        insert into _lease (
            id, resource_id, token, delivery, enqueued_at, ready_at, admitted_at, expires_at, ttl,
            attempt, spent, weight, slots, owner, host, task, options, declared, args)
        select id, r.id, v_base + n, k.granted + n, enqueued_at, ready_at, v_now, v_now + ttl, ttl,
            attempt, spent + 1, 1, v_slots[n : n], p_worker, k.host, task, options, _declared(k, task), args
        from removed)
    select min(ready_at) as ready_at, min(ttl) as ttl, sum(_context(options))::bigint as context,
        _seconds(sum(greatest(v_now - ready_at, '0'))) as wait
    into v from removed;
    l := _count_grants(v_taken.l, v_count, v.ready_at, v.ttl, v.wait, v.context);
    l.last_token := v_base + v_count;
end $$;
