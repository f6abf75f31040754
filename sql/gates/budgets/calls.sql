-- Budgets for calls through the gateway, which have the option `metered`. Somebody waits for the answer, so
-- a call that cannot fit fails at once. But the estimates of running calls are mostly given back, so it
-- waits for those. The option `least_cost` is what it surely needs, where its cost is only a guess,
-- and `billed` says that it goes to a provider.

-- What stays of an account if its running calls use nothing. One statement, so that each is seen exactly once.
create or replace function _without_calls(b _budget, p_account text, p_now timestamptz, out a _account)
language plpgsql as $$
declare
    v record;
begin
    select _account_at(b,
            coalesce((select _account from _account where budget_id = b.id and tenant = p_account),
                row(b.id, p_account, null, _period_start(b, p_now), '{}')::_account),
            array(select _correction from _correction where budget_id = b.id and account = p_account order by made_at),
            p_now) as account,
        (select jsonb_object_agg(key, -amount) from (
            select key, sum(value::numeric) as amount from _running_charge, jsonb_each(granted)
            where budget_id = b.id and account = p_account and period_start is not distinct from _period_start(b, p_now)
                and key <> 'requests'  -- which no call gives back
                and exists (select from _lease where id = request_id and options ? 'metered' offset 0)
            group by key) sums) as running
    into v;
    a := v.account;
    a.used := _add_amounts(a.used, v.running);
end $$;

-- A free model is not held back by a debt of money.
create or replace function _above_zero(p_amounts jsonb) returns jsonb
language sql immutable
as $$ select coalesce(jsonb_object_agg(key, value), '{}') from jsonb_each(p_amounts) where value::numeric > 0 $$;

-- A provider bills whether or not we count, so a budget of money takes no call that it cannot put a price on.
-- Money may have any name, so that is each kind that no call counts by itself.
create or replace function _unpriced_refusal(b _budget, p_options jsonb) returns _refusal
language plpgsql stable as $$
begin
    return (
        select row('unpriced', 'request', format('model %s has no price in %s, which %s counts: an admin must give it one, if only 0%s',
            _quoted(p_options ->> 'model'), kind, _budget_title(b, ''),
            ', or have that budget count ' || (p_options #>> '{price,currency}') || ' too'), null)::_refusal
        from jsonb_object_keys(b.limits) kind where kind !~ '^requests$|tokens$' limit 1);
end $$;

-- For a call whose estimate does not fit, or whose account is not up to date.
create or replace function _judge_closely(
    b _budget, p_options jsonb, p_now timestamptz, p_locked boolean, out refusal _refusal, out a _account, out amounts jsonb
) language plpgsql as $$
declare
    v_tenant text := p_options ->> 'tenant';
    v_waiting _refusal;
    v_settled _account;
    v_least jsonb;
begin
    a := _balance(b, _account_name(b, v_tenant), p_now, p_locked);
    amounts := _estimates(p_options, _kinds(b));
    v_waiting := _tenant_shortfall(b, a, v_tenant, _above_zero(amounts), p_now, p_locked);
    if v_waiting.gate is not null then
        v_settled := _without_calls(b, a.tenant, p_now);
        v_least := _above_zero(case when p_options ? 'least_cost'
            then _estimates(jsonb_build_object('cost', p_options -> 'least_cost'), _kinds(b)) else amounts end);
        refusal := _tenant_shortfall(b, v_settled, v_tenant, v_least, p_now, p_locked);
        if refusal.gate is not null then
            refusal := row('budget_exhausted', 'request',
                concat(refusal.reason, '; it has room again at ' || refusal.retry_at), null);
        elsif (_tenant_shortfall(b, a, v_tenant, v_least, p_now, p_locked)).gate is not null
            -- Calls that hold none of what it lacks are not worth waiting for.
            or _tenant_shortfall(b, v_settled, v_tenant, _above_zero(amounts), p_now, p_locked) is distinct from v_waiting
        then
            refusal := row('budget', 'lane', v_waiting.reason || '; running calls may use less than their estimates',
                p_now + interval '2 seconds');  -- one on another resource wakes it only if it gives something back
        else  -- only the guess is too large, so it gets what is left
            select jsonb_object_agg(key,
                greatest(least(value::numeric, _amount(_limits(b, a), key) - coalesce((a.used -> key)::numeric, 0)), 0))
            into amounts from jsonb_each(amounts);
        end if;
    end if;
    a.used := _add_amounts(a.used, amounts);
end $$;

-- Why a call cannot go now. If it can, `amounts` is its charge, and `a` the account with that. The usual case comes
-- first, in a quarter of the time.
create or replace function _judge_call(
    b _budget, p_options jsonb, p_now timestamptz, p_locked boolean, out refusal _refusal, out a _account, out amounts jsonb
) language plpgsql as $$
declare
    v_account text := _account_name(b, p_options ->> 'tenant');
    v_own text := nullif(p_options ->> 'tenant', v_account);
    v_kinds jsonb := jsonb_path_query_array(b.limits, '$.keyvalue().key');
    v_kind text;
    v_amount numeric;
    v record;
begin
    if p_options ? 'billed' and (b.limits ? (p_options #>> '{price,currency}')) is not true then
        refusal := _unpriced_refusal(b, p_options);
        if refusal.gate is not null then
            return;
        end if;
    end if;
    select * into a from _account
    where budget_id = b.id and tenant = v_account and period_start is not distinct from _period_start(b, p_now)
        and not exists (select from _correction where budget_id = b.id and account = any(array[v_account, v_own]))
        and not exists (select from _account where budget_id = b.id and tenant = v_own);
    amounts := '{}';
    for i in 0 .. jsonb_array_length(v_kinds) - 1 loop
        v_kind := v_kinds ->> i;
        v_amount := _estimate(p_options, v_kind);
        amounts := amounts || jsonb_build_object(v_kind, v_amount);
        v_amount := v_amount + coalesce((a.used -> v_kind)::numeric, 0);
        a.used := a.used || jsonb_build_object(v_kind, trim_scale(v_amount));
        if a.budget_id is null or v_amount > _amount(_limits(b, a), v_kind) then
            v := _judge_closely(b, p_options, p_now, p_locked);
            refusal := v.refusal;
            a := v.a;
            amounts := v.amounts;
            return;
        end if;
    end loop;
end $$;

-- The caller holds the budget.
create or replace function _charge_call(a _account, p_amounts jsonb, p_id bigint, p_tenant text, p_now timestamptz)
returns void language plpgsql as $$
begin
    with charged as (
        insert into _running_charge
        values (p_id, a.budget_id, nextval('_reservation_id_seq'), a.tenant, 1, p_tenant, p_amounts, a.period_start, p_now))
    insert into _account select a.*
    on conflict (budget_id, tenant) do update set period_start = a.period_start, used = a.used;
end $$;

-- Folds what a call has given back, so that the next caller does not wait for that.
create or replace function _fold_call(r _resource, p_options jsonb, p_now timestamptz) returns void
language plpgsql as $$
declare
    v_name text;
    b _budget;
begin
    foreach v_name in array _budgets_named(r, p_options) loop
        select * into b from _budget where name = v_name and retired_at is null for no key update skip locked;
        if found then
            perform _balance(b, _account_name(b, p_options ->> 'tenant'), p_now, true);
        end if;
    end loop;
end $$;
