-- Making leases of locked rows of _waiting. The caller holds the ledger.

-- Tokens follow the clock, so that they keep rising after a restore or a lossy failover.
create or replace function _token_base(l _ledger) returns bigint
language sql stable as $$
    select greatest(l.last_token, (extract(epoch from l.turn_at) * 1000000)::bigint - 1)
$$;

-- p_ready_at and p_ttl are the least among the grants, and p_wait and p_context the sums.
create or replace function _count_grants(
    inout l _ledger, p_count bigint, p_ready_at timestamptz, p_ttl interval, p_wait double precision,
    p_context bigint
) language plpgsql as $$
begin
    l.last_token := _token_base(l) + p_count;
    l.depth := l.depth - p_count;
    l.queued_context := l.queued_context - p_context;
    l.total_wait := l.total_wait + p_wait;
    l.due_at := least(l.due_at, l.turn_at + p_ttl);
    l.expiry_from := least(l.expiry_from, l.turn_at + p_ttl);
    l.avoidable_idle := l.avoidable_idle + greatest(l.turn_at - greatest(p_ready_at, l.idle_from), '0');
    l.idle_from := l.turn_at;
end $$;

-- Tells a ticket's owner of its lease, if that fits a notification.
create or replace function _announce_grant(s _lease) returns void
language plpgsql as $$
declare
    v_hint jsonb := jsonb_strip_nulls(jsonb_build_object(
        'granted', s.id, 'token', s.token, 'slots', coalesce(s.slots, '{}'), 'expires_at', s.expires_at,
        'lease_ttl', _seconds(s.ttl), 'also', s.also_slots, 'tenant', s.options -> 'tenant')
            || _told_with_lease(s.options));
begin
    perform _notify(s.owner,
        case when s.weight > 100 or octet_length(v_hint::text) > 5000 then '{"work": true}' else v_hint end);
end $$;

-- Charges the gates, and grants each choice in order: a ticket to its owner, a job to its worker.
create or replace function _grant(r _resource, inout l _ledger, p_caller _caller, p_choices _choice[], p_switches jsonb)
language plpgsql as $$
declare
    v_last _choice := p_choices[cardinality(p_choices)];
    v_weight integer := v_last.slots_before + v_last.weight;
    v_base bigint;
    v_now timestamptz;
    v_slots integer[];
    v record;
begin
    if r.gates <> '{}' or _has_gates(p_switches) then
        v := _charge(r, l, p_switches, p_choices);
        l := v.l;
        p_choices := v.choices;
    end if;
    if r.capacity is not null and (p_choices[1]).slots is null then
        v_slots := _lowest_free(l.held, v_weight);
        l.held := l.held + _as_ranges(v_slots);
    end if;
    l.busy := l.busy + v_weight;
    v_base := _token_base(l);
    v_now := l.turn_at;

    with removed as (
        delete from _waiting w using unnest(p_choices) with ordinality c where w.ctid = c.waiting_row
        returning c.*, w.enqueued_at, w.ready_at, w.spent, w.task, w.args,
            _lease_ttl(r, c.options, c.worker_ttl) as ttl),
    granted as (
        insert into _lease (
            id, resource_id, token, delivery, enqueued_at, ready_at, admitted_at, expires_at, ttl, attempt, spent,
            weight, slots, owner, host, task, options, declared, also_slots, args)
        select id, r.id, v_base + ordinality, delivery, enqueued_at, ready_at, v_now, v_now + ttl, ttl, attempt,
            spent + 1, weight, coalesce(slots, v_slots[slots_before + 1 : slots_before + weight]),
            coalesce(worker, options ->> 'owner'), host, task, options, declared, also_slots, args
        from removed)
    select min(ready_at) as ready_at, min(ttl) as ttl, sum(_context(options))::bigint as context,
        _seconds(sum(greatest(v_now - ready_at, '0'))) as wait, array_agg(id) filter (where task is null) as tickets
    into v from removed;
    l := _count_grants(l, cardinality(p_choices), v.ready_at, v.ttl, v.wait, v.context);

    if v.tickets is not null then
        l.tickets := l.tickets - cardinality(v.tickets);
        if r.notify and (v.tickets <@ p_caller.tickets) is not true then
            perform _announce_grant((select s from _lease s where id = ticket)) from unnest(v.tickets) ticket
            where (ticket = any(p_caller.tickets)) is not true;
        end if;
    end if;
end $$;
