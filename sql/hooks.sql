-- The list of gates. A gate takes part in up to five steps, each run once for every resource that
-- a request names: it checks the request on arrival; may refuse it at the head of the queue; charges
-- it once no gate refuses; and settles when it ends. All but the first run under the ledger lock.
-- A resource with no gate and a request with none of _has_gates' options skip all of this.

create or replace function _gates_of(r _resource) returns text[]
language plpgsql stable as $$
begin
    return array_remove(array[
        case when r.per_host is not null then 'hosts' end,
        case when r.tenant_limit is not null or r.fair_share
            or exists (select from _tenant where resource_id = r.id and slot_limit is not null)
            or exists (select from _rate where resource_id = r.id and per_tenant)
            then 'tenants' end,
        (select min('tenant_rate') from _rate where resource_id = r.id and per_tenant),
        (select 'rate' from _rate where resource_id = r.id and not per_tenant),
        (select min('adaptive') from _rate where resource_id = r.id and adaptive)
    ], null);
end $$;

-- Raises if the request could never be admitted. It runs in the caller's transaction: no locks.
create or replace function _check_request(r _resource, p_kind text, p_options jsonb, p_weight integer)
returns void language plpgsql as $$
begin
    perform _check_fits(r, p_kind, p_options, p_weight);
    if r.gates && '{rate,tenant_rate}' then
        perform _check_cost(r, p_options);
    end if;
    if p_options ? 'budget' then
        perform _check_budgets(p_options);
    end if;
    if _needs_memory(p_options) then
        perform _check_residency(p_kind, p_options);
    end if;
    if p_options ? 'labels' then
        perform _announce_demand(r.id, p_options);
    end if;
end $$;

-- The first gate that refuses, or null. Narrow scopes go first: a request that its own tenant's
-- limit blocks must not hold slots back from others. Unless p_admitting, nothing is locked or written.
create or replace function _refusal(
    r _resource, l _ledger, w _waiting, p_host text, p_weight integer, p_admitting boolean
) returns _refusal language plpgsql as $$
declare
    v_refusal _refusal;
begin
    if 'tenants' = any(r.gates) and w.options ? 'tenant' then
        v_refusal := _tenant_refusal(r, w.options ->> 'tenant', p_weight);
    end if;
    if v_refusal.gate is null and 'tenant_rate' = any(r.gates) and w.options ? 'tenant' then
        v_refusal := _bucket_refusal(r, _rate_for(r.id, w.options ->> 'tenant'), w.options, l.turn_at);
    end if;
    if v_refusal.gate is null and 'rate' = any(r.gates) and w.options ? 'tenant' then
        v_refusal := _bucket_refusal(r, _copied_rate(r.id, w.options ->> 'tenant'), w.options, l.turn_at);
    end if;
    if v_refusal.gate is null and w.options ? 'budget' and r.id = w.resource_id then
        v_refusal := _budget_refusal(w, l.turn_at, p_admitting);
    end if;
    if v_refusal.gate is null then
        v_refusal := _slot_refusal(r, l, w, p_host, p_weight);
    end if;
    if v_refusal.gate is null and 'rate' = any(r.gates) then
        v_refusal := _bucket_refusal(r, _rate_for(r.id, ''), w.options, l.turn_at);
    end if;
    -- Last, since it starts loads and evictions, and only once however many resources are named.
    if v_refusal.gate is null and _needs_memory(w.options) and r.id = w.resource_id then
        v_refusal := _residency_refusal(r, l, w, p_host, p_admitting);
    end if;
    return v_refusal;
end $$;

create or replace function _charge(
    r _resource, inout l _ledger, w _waiting, p_host text, p_weight integer
) language plpgsql as $$
begin
    if 'tenants' = any(r.gates) then
        l := _count_tenant(
            r, l, w.options ->> 'tenant', case when r.id = w.resource_id then -1 else 0 end, p_weight);
    end if;
    if r.gates && '{rate,tenant_rate}' then
        perform _charge_rates(r, w, l.turn_at);
    end if;
    if w.options ? 'budget' and r.id = w.resource_id then
        perform _charge_budgets(w, l.turn_at);
    end if;
    if _needs_memory(w.options) and r.id = w.resource_id then
        perform _charge_residency(r, l, w, p_host);
    end if;
end $$;

-- Whether an attempt only replayed earlier ones, and was suspended again: it reported no usage,
-- recorded no step and took no permit. Admission cannot know that, so the estimate is given back.
create or replace function _only_replayed(h _history) returns boolean
language plpgsql stable as $$
begin
    if h.state <> 'suspended' or h.attempt = 1 or h.usage <> '{}' then
        return false;
    end if;
    return not exists (select from _step where id = h.id and attempt = h.attempt)
        and not exists (select from _permit where id = h.id and further)
        and (exists (select from _step where id = h.id) or exists (
            select from _attempts_of(h.id) where attempt < h.attempt and state = 'suspended'));
end $$;

-- Also runs for a request that ends without having been admitted: then h.token is null.
create or replace function _settle(
    r _resource, inout l _ledger, h _history, p_weight integer, p_slots integer[]
) language plpgsql as $$
declare
    v_replayed boolean := h.state = 'suspended' and (r.gates && '{rate,tenant_rate}' or h.options ? 'budget')
        and _only_replayed(h);
begin
    if h.token is not null and r.per_host is not null then
        perform _free_host_slots(r.id, h.host, p_slots);
    end if;
    if h.token is not null and 'tenants' = any(r.gates) then
        l := _count_tenant(r, l, h.options ->> 'tenant', 0, -p_weight);
    end if;
    if h.token is not null and r.gates && '{rate,tenant_rate}' then
        perform _settle_rates(r, h, v_replayed, l.turn_at);
    end if;
    if h.token is not null and h.options ? 'budget' and r.id = h.resource_id then
        l := _settle_budgets(l, h, v_replayed);
    end if;
    if _needs_memory(h.options) and r.id = h.resource_id then
        l := _settle_residency(l, h);
    end if;
    if h.options ? 'labels' and r.id = h.resource_id then
        perform _settle_runner(r, h);
    end if;
end $$;
