-- Promotion: the choice of who is granted a lease. The caller holds the ledger.

create or replace function _owner_is_gone(p_shape jsonb, p_caller _caller) returns boolean
language sql volatile as $$
    select p_shape ? 'attached' and (p_shape ->> 'owner' = any(p_caller.owners)) is not true
        and _is_gone(p_shape ->> 'owner', true)
$$;

-- The index of the offer that should get a lane's next job: one on a host where it fits, or comes
-- closest to fitting; then an empty one, if the job runs alone; then the caller's, which needs no
-- notification; then the least busy.
create or replace function _best_offer(
    r _resource, n _lane, p_offers _offer[], p_caller _caller, p_closed_hosts text[]
) returns integer language plpgsql stable as $$
begin
    if cardinality(p_offers) = 1 then
        return 1;
    elsif r.per_host is null and not n.shape ?| array['also', 'memory', 'alone'] then
        for i in 1 .. cardinality(p_offers) loop
            if p_offers[i].owner = p_caller.worker
                and _serves(p_offers[i].task_names, p_offers[i].options, n.shape)
            then
                return i;
            end if;
        end loop;
    end if;
    return (
        select o.ordinality from unnest(p_offers) with ordinality o
        where _serves(o.task_names, o.options, n.shape)
            and (r.per_host is null or _host_is_open(r, o.host, n.weight, p_closed_hosts))
        order by
            case when n.shape ? 'memory' then _memory_distance(n.shape, o.host) end,
            least(0, case when r.per_host is not null then _host_room(r, o.host) - n.weight end,
                case when n.shape ? 'also' then (
                    select min(case when weight > _largest_weight(resource, o.host, null) then -_everything()
                        else _host_room(resource, o.host) - weight end)
                    from _also(n.shape) where (resource).per_host is not null) end) desc,
            case when n.shape ? 'alone' then exists (select from _lease where owner = o.owner and delivery is not null) end,
            o.owner is not distinct from p_caller.worker desc, o.room desc, o.owner
        limit 1);
end $$;

-- Up to p_count jobs for one worker, from the leading lanes that it can run and that have no gate.
create or replace function _pick_batch(
    r _resource, p_lanes _lane[], p_offer _offer, p_count bigint, out rows tid[], out lanes bigint[]
) language plpgsql as $$
declare
    v_usable integer := 0;
    n _lane;
begin
    foreach n in array p_lanes loop
        exit when v_usable = p_count
            or (n.plain and _serves(p_offer.task_names, p_offer.options, n.shape)) is not true;
        v_usable := v_usable + 1;
    end loop;
    select * into rows, lanes from _pick(r, p_lanes[:v_usable], p_lanes[v_usable + 1], p_count);
end $$;

-- Puts one request to every gate of every resource that it names, and charges all or none.
create or replace function _pass_gates(
    r _resource, inout l _ledger, w _waiting, p_host text, p_reserved bigint,
    out refusal _refusal, out claimed boolean, out also_slots jsonb
) language plpgsql as $$
declare
    v_with_reserved _ledger := l;
    v record;
begin
    v_with_reserved.busy := l.busy + p_reserved;
    refusal := _refusal(r, v_with_reserved, w, p_host, _weight(w.options), true);
    claimed := false;
    if refusal.gate is null and w.options ? 'also' then
        if _lock_also(w.options) then
            l.turn_at := greatest(l.turn_at, _now());
            v := _also_refusal(w, p_host, l.turn_at, true);
            refusal := v.refusal;
            if refusal.gate is not null then
                perform _claim_also(w, p_host, refusal, v.refused_by);
                l := _attend_to(l, v.refused_by);
            end if;
        else
            refusal := row('slots', 'resource', 'another transaction is using one of its resources',
                l.turn_at + interval '5 milliseconds');
        end if;
        claimed := refusal.gate is not null;
        if not claimed then
            v := _take_also(r, l, w, p_host, _lease_ttl(r, w.options, '1 second'));
            l := v.l;
            also_slots := v.also_slots;
        end if;
    elsif refusal.scope in ('resource', 'host') and w.options ? 'also' then
        -- Holding slots back is of no use while another of its resources is closed to it.
        if ((_also_refusal(w, p_host, l.turn_at, false)).refusal).scope = 'lane' then
            refusal.scope := 'lane';
        end if;
    end if;
    if refusal.gate is null then
        l := _charge(r, l, w, p_host, _weight(w.options));
    end if;
end $$;

-- Grants until nothing more can run. Each round either grants, or rules out a lane or an offer.
create or replace function _promote(
    r _resource, inout l _ledger, p_caller _caller, p_closed_lanes bigint[], out claiming bigint[]
) language plpgsql as $$
declare
    v_offers _offer[];
    v_passed bigint[] := p_closed_lanes;
    v_alike bigint[];
    v_closed_hosts text[] := '{}';
    v_closed_tenants text[] := '{}';
    v_reserved bigint := 0;  -- slots held back for requests that were passed over
    v_gated boolean := r.gates <> '{}' or l.linked;
    v_blocked boolean := false;
    v_count bigint;
    v_granted bigint;
    v_index integer;
    v_offer _offer;
    v_host text;
    v_also_slots jsonb;
    v_refusal _refusal;
    v_lanes _lane[];
    v_picked record;
    v_outcome record;
    n _lane;
    w _waiting;
begin
    claiming := '{}';
    while l.depth > 0 and _has_room(r, l.busy + v_reserved) loop
        if v_offers is null then
            v_offers := case when l.depth > l.tickets then _offers(r.id, l.turn_at) else '{}' end;
        end if;
        exit when l.tickets = 0 and v_offers = '{}';
        -- Two, to learn whether a batch has other lanes to consider.
        v_lanes := _next_lanes(r, l, v_offers, v_passed, v_closed_hosts, v_closed_tenants,
            case when v_gated then 1 else 2 end);
        n := v_lanes[1];
        exit when n.id is null;

        if n.task is null then
            v_offer := null;
            v_host := n.shape ->> 'host';
            if _owner_is_gone(n.shape, p_caller) then
                v_passed := array_append(v_passed, n.id);
                l.passed := array_append(l.passed, n.id);
                continue;
            end if;
        else
            v_index := _best_offer(r, n, v_offers, p_caller, v_closed_hosts);
            v_offer := v_offers[v_index];
            v_host := v_offer.host;
            if v_offer.owner is distinct from p_caller.worker then
                if _is_gone(v_offer.owner, v_offer.attached) then
                    v_offer.room := 0;
                else
                    select allowance - granted into v_count from _worker
                    where owner = v_offer.owner for no key update skip locked;
                    if not found then
                        -- It is in a call of its own. Keep its place, and have it come for the job.
                        v_reserved := v_reserved + least(v_offer.room, n.depth) * n.weight;
                        perform _notify(v_offer.owner, '{"work": true}') where r.notify;
                    end if;
                    v_offer.room := coalesce(v_count, 0);
                end if;
                if v_offer.room <= 0 then
                    v_offers := v_offers[:v_index - 1] || v_offers[v_index + 1:];
                    continue;
                end if;
            end if;
        end if;

        v_count := case when n.plain and not v_gated and n.task is not null
            then least(v_offer.room, l.depth, r.capacity - l.busy - v_reserved) else 1 end;
        if v_count = 1 then
            w := _lock_head(n);
            v_granted := num_nonnulls(w.id);
        else
            v_picked := _pick_batch(r, case when cardinality(v_lanes) = 1 then v_lanes
                else _next_lanes(r, l, v_offers, v_passed, '{}', '{}', v_count + 1) end, v_offer, v_count);
            v_granted := cardinality(v_picked.rows);
        end if;
        if v_granted = 0 then  -- someone else has locked the rows at its head
            v_passed := array_append(v_passed, n.id);
            continue;
        end if;

        v_also_slots := null;
        if v_gated or not n.plain then
            v_outcome := _pass_gates(r, l, w, v_host, v_reserved);
            l := v_outcome.l;
            v_refusal := v_outcome.refusal;
            v_also_slots := v_outcome.also_slots;
            if v_refusal.scope = 'request' then
                l := _fold(r, _withdraw(r, l, w, v_refusal.gate, v_refusal.reason, 'failed'));
                continue;
            elsif v_refusal.gate is not null then
                v_blocked := true;
                v_passed := array_append(v_passed, n.id);
                l.alarm_at := least(l.alarm_at, v_refusal.retry_at);
                if v_outcome.claimed then
                    claiming := array_append(claiming, w.id);
                end if;
                if v_refusal.scope in ('lane', 'tenant') then
                    l.passed := array_append(l.passed, n.id);
                end if;
                if v_refusal.gate in ('model_busy', 'model_loading', 'memory') and v_refusal.scope = 'lane' then
                    v_alike := _lanes_alike(n);
                    v_passed := v_passed || v_alike;
                    l.passed := l.passed || v_alike;
                end if;
                if v_refusal.scope = 'tenant' then
                    v_closed_tenants := array_append(v_closed_tenants, n.tenant);
                    update _tenant set blocked_until = v_refusal.retry_at
                    where resource_id = r.id and tenant = n.tenant and v_refusal.retry_at is not null;
                elsif v_refusal.scope = 'lane' then
                    null;
                elsif v_outcome.claimed and r.per_host is null then
                    v_reserved := v_reserved + n.weight;
                elsif v_outcome.claimed or v_refusal.scope = 'host' then
                    v_closed_hosts := array_append(v_closed_hosts, v_host);
                else
                    exit;
                end if;
                continue;
            end if;
        end if;

        if v_count = 1 then
            l := _grant(r, l, p_caller, w, v_offer.owner, v_also_slots);
            perform _move_head(r, l.generation, n.id, 1);
        else
            l := _grant_batch(r, l, p_caller, v_picked.rows, v_offer.owner);
            perform _move_head(r, l.generation, lane, count(*)) from unnest(v_picked.lanes) lane group by lane;
        end if;
        if n.task is not null then
            v_offer.room := case when n.shape ? 'alone' then 0 else v_offer.room - v_granted end;
            if v_offer.room > 0 then
                v_offers[v_index] := v_offer;
            else
                v_offers := v_offers[:v_index - 1] || v_offers[v_index + 1:];
            end if;
        end if;
    end loop;
    if v_blocked or (v_gated and l.depth > 0) then
        l.idle_from := null;  -- whatever waits until the next turn cannot help it
    end if;
end $$;
