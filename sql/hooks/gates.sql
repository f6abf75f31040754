-- The kernel's only way to a gate: each step of the interface, and the gates that take part in it, in order.
-- sql/README.md describes the steps. p_options holds the options that switch gates on.

create or replace function _option_specs() returns jsonb
language plpgsql immutable as $$
begin
    return _kernel_options() || _also_options() || _budgets_options() || _residency_options() || _runners_options()
        || _serial_options() || _unique_options() || _time_limits_options() || _placement_options() || _feature_options();
end $$;

-- The gates that a resource's settings switch on for all of its requests.
create or replace function _gates_of(r _resource) returns text[]
language plpgsql stable as $$
begin
    return '{}'::text[] || _hosts_settings(r) || _tenants_settings(r) || _rates_settings(r) || _time_limits_settings(r)
        || _budgets_settings(r) || _placement_settings(r);
end $$;

create or replace function _check(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
begin
    if _is_on('hosts', r, p_options) then
        perform _hosts_check(r, p_kind, p_options);
    end if;
    if _is_on('tenants', r, p_options) then
        perform _tenants_check(r, p_kind, p_options);
    end if;
    if _is_on('placement', r, p_options) then
        perform _placement_check(r, p_kind, p_options);
    end if;
    if _is_on('rates', r, p_options) then
        perform _rates_check(r, p_kind, p_options);
    end if;
    if _is_on('budgets', r, p_options) then
        perform _budgets_check(r, p_kind, p_options);
    end if;
    if _is_on('residency', r, p_options) then
        perform _residency_check(r, p_kind, p_options);
    end if;
    if _is_on('runners', r, p_options) then
        perform _runners_check(r, p_kind, p_options);
    end if;
    if _is_on('also', r, p_options) then
        perform _also_check(r, p_kind, p_options);
    end if;
    if _is_on('serial', r, p_options) then
        perform _serial_check(r, p_kind, p_options);
    end if;
    if _is_on('unique', r, p_options) then
        perform _unique_check(r, p_kind, p_options);
    end if;
end $$;

-- Merges go first, since they may add to a line.
create or replace function _release(r _resource, inout l _ledger, p_lines bigint[], p_first_id bigint, p_caller _caller)
language plpgsql as $$
begin
    if 0 = any(p_lines) then
        l := _unique_release(r, l, p_lines, p_first_id, p_caller);
    end if;
    l := _serial_release(r, l, array_remove(p_lines, 0), p_first_id, p_caller);
end $$;

-- Narrow limits go first: a request that its own tenant's limit stops must not hold slots back from others.
-- Residency starts loads and `also` leaves claims, so they are asked last.
create or replace function _allow(
    r _resource, l _ledger, p_options jsonb, p_lanes _front[], p_hosts text[], p_admitting boolean
) returns _limit[]
language plpgsql as $$
declare
    v_limits _limit[] := '{}';
begin
    if l.linked then
        v_limits := v_limits || _claims_allow(r, l, p_lanes, p_hosts, p_admitting);
    end if;
    if _is_on('tenants', r, p_options) then
        v_limits := v_limits || _tenants_allow(r, l, p_lanes, p_hosts, p_admitting);
    end if;
    if _is_on('rates', r, p_options) then
        v_limits := v_limits || _rates_allow(r, l, p_lanes, p_hosts, p_admitting);
    end if;
    if _is_on('budgets', r, p_options) then
        v_limits := v_limits || _budgets_allow(r, l, p_lanes, p_hosts, p_admitting);
    end if;
    if _is_on('hosts', r, p_options) then
        v_limits := v_limits || _hosts_allow(r, l, p_lanes, p_hosts, p_admitting);
    end if;
    if _is_on('residency', r, p_options) then
        v_limits := v_limits || _residency_allow(r, l, p_lanes, p_hosts, p_admitting);
    end if;
    if _is_on('also', r, p_options) then
        v_limits := v_limits || _also_allow(r, l, p_lanes, p_hosts, p_admitting);
    end if;
    return v_limits;
end $$;

create or replace function _refuse_at(
    r _resource, inout l _ledger, w _waiting, p_host text, x _limit, p_admitting boolean, out refusal _refusal
)
language plpgsql as $$
declare
    v record;
begin
    if x.gate = 'slots' then
        refusal := _slot_refusal(r, l.busy, _weight(w.options));
        return;
    end if;
    case x.gate
        when 'claims' then v := _claims_refuse(r, l, w, p_host, x, p_admitting);
        when 'tenants' then v := _tenants_refuse(r, l, w, p_host, x, p_admitting);
        when 'rates' then v := _rates_refuse(r, l, w, p_host, x, p_admitting);
        when 'budgets' then v := _budgets_refuse(r, l, w, p_host, x, p_admitting);
        when 'hosts' then v := _hosts_refuse(r, l, w, p_host, x, p_admitting);
        when 'residency' then v := _residency_refuse(r, l, w, p_host, x, p_admitting);
        when 'also' then v := _also_refuse(r, l, w, p_host, x, p_admitting);
    end case;
    l := v.l;
    refusal := v.refusal;
end $$;

create or replace function _charge(r _resource, inout l _ledger, p_options jsonb, inout choices _choice[])
language plpgsql as $$
declare
    v record;
begin
    select l as l, choices as choices into v;
    if _is_on('tenants', r, p_options) then
        v := _tenants_charge(r, v.l, v.choices);
    end if;
    if _is_on('rates', r, p_options) then
        v := _rates_charge(r, v.l, v.choices);
    end if;
    if _is_on('budgets', r, p_options) then
        v := _budgets_charge(r, v.l, v.choices);
    end if;
    if _is_on('time_limits', r, p_options) then
        v := _time_limits_charge(r, v.l, v.choices);
    end if;
    if _is_on('placement', r, p_options) then
        v := _placement_charge(r, v.l, v.choices);
    end if;
    if _is_on('hosts', r, p_options) then
        v := _hosts_charge(r, v.l, v.choices);
    end if;
    if _is_on('residency', r, p_options) then
        v := _residency_charge(r, v.l, v.choices);
    end if;
    if _is_on('also', r, p_options) then
        v := _also_charge(r, v.l, v.choices);
    end if;
    l := v.l;
    choices := v.choices;
end $$;

-- What an attempt that ends has used, as history keeps it and the gates settle it.
create or replace function _usage_to_keep(p_options jsonb, p_usage jsonb, p_cause text) returns jsonb
language sql immutable as $$
    select case when p_options ?| '{price,metered}' then _priced_usage(p_options, p_usage, p_cause) else p_usage end
$$;

-- Rates come after budgets and `also`, which read the permits that rates delete.
create or replace function _settle(r _resource, inout l _ledger, p_options jsonb, p_ended _ended[])
language plpgsql as $$
begin
    if _is_on('hosts', r, p_options) then
        l := _hosts_settle(r, l, p_ended);
    end if;
    if _is_on('placement', r, p_options) then
        l := _placement_settle(r, l, p_ended);
    end if;
    if _is_on('tenants', r, p_options) then
        l := _tenants_settle(r, l, p_ended);
    end if;
    if _is_on('budgets', r, p_options) then
        l := _budgets_settle(r, l, p_ended);
    end if;
    if _is_on('also', r, p_options) then
        l := _also_settle(r, l, p_ended);
    end if;
    if _is_on('rates', r, p_options) then
        l := _rates_settle(r, l, p_ended);
    end if;
    if _is_on('residency', r, p_options) then
        l := _residency_settle(r, l, p_ended);
    end if;
    if _is_on('runners', r, p_options) then
        l := _runners_settle(r, l, p_ended);
    end if;
    if _is_on('serial', r, p_options) then
        l := _serial_settle(r, l, p_ended);
    end if;
    if _is_on('unique', r, p_options) then
        l := _unique_settle(r, l, p_ended);
    end if;
end $$;

create or replace function _prune_gates(p_now timestamptz) returns boolean
language plpgsql as $$
begin
    return true = any(array[
        _budgets_prune(p_now), _rates_prune(p_now), _residency_prune(p_now), _serial_prune(p_now), _unique_prune(p_now),
        _hosts_prune(p_now), _placement_prune(p_now)]);
end $$;

-- What is wrong with an option whose type the kernel does not know.
create or replace function _other_option_fault(p_type text, p_value jsonb) returns text
language plpgsql stable as $$
begin
    return case p_type when 'budgets' then _budgets_option_fault(p_value) when 'handler' then _handler_fault(p_value)
        when 'token' then _tokens_option_fault(p_type, p_value) when 'tokens' then _tokens_option_fault(p_type, p_value)
        else _residency_option_fault(p_type, p_value) end;
end $$;
