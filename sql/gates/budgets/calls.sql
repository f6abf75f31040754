-- Budgets for calls through the gateway, which have the option `metered`. Somebody waits for the answer, so
-- a call that cannot fit fails at once. But the estimates of running calls are mostly given back, so it
-- waits for those. The option `least_cost` is what it surely needs, where its cost is only a guess.

-- What stays of an account if its running calls use nothing. One statement, so that each is seen exactly once.
create or replace function _without_calls(b _budget, p_account text, p_now timestamptz, out a _account, out any_running boolean)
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
                and exists (select from _lease where id = request_id and options ? 'metered' offset 0)
            group by key) sums) as running
    into v;
    a := v.account;
    a.used := _add_amounts(a.used, v.running);
    any_running := coalesce(v.running @? '$.* ? (@ < 0)', false);
end $$;

-- A free model is not held back by a debt of money.
create or replace function _above_zero(p_amounts jsonb) returns jsonb
language sql immutable
as $$ select coalesce(jsonb_object_agg(key, value), '{}') from jsonb_each(p_amounts) where value::numeric > 0 $$;

-- Why a call cannot go now. If it can, `amounts` is its charge to the account `a`.
create or replace function _judge_call(
    b _budget, p_options jsonb, p_now timestamptz, p_locked boolean, out refusal _refusal, out a _account, out amounts jsonb
) language plpgsql as $$
declare
    v_tenant text := p_options ->> 'tenant';
    v_waiting _refusal;
    v record;
begin
    a := _balance(b, _account_name(b, v_tenant), p_now, p_locked);
    amounts := _estimates(p_options, _kinds(b));
    v_waiting := _tenant_shortfall(b, a, v_tenant, _above_zero(amounts), p_now, p_locked);
    if v_waiting.gate is null then
        return;
    end if;
    v := _without_calls(b, a.tenant, p_now);
    refusal := _tenant_shortfall(b, v.a, v_tenant, _above_zero(case when p_options ? 'least_cost'
        then _estimates(jsonb_build_object('cost', p_options -> 'least_cost'), _kinds(b)) else amounts end), p_now, p_locked);
    if refusal.gate is not null then
        refusal := row('budget_exhausted', 'request',
            concat(refusal.reason, '; it has room again at ' || refusal.retry_at), null);
    elsif v.any_running or (v.a).used <> a.used then
        refusal := row('budget', 'lane', v_waiting.reason || '; running calls may use less than their estimates',
            p_now + interval '200 milliseconds');
    else  -- only the guess is too large, so it gets what is left
        select jsonb_object_agg(key,
            greatest(least(value::numeric, _amount(_limits(b, a), key) - coalesce((a.used -> key)::numeric, 0)), 0))
        into amounts from jsonb_each(amounts);
    end if;
end $$;

-- The caller holds the budget.
create or replace function _charge_call(
    b _budget, a _account, p_amounts jsonb, p_id bigint, p_tenant text, p_now timestamptz
) returns void language plpgsql as $$
begin
    with charged as (
        insert into _running_charge
        values (p_id, b.id, nextval('_reservation_id_seq'), a.tenant, 1, p_tenant, p_amounts, a.period_start, p_now))
    insert into _account values (b.id, a.tenant, a.limits, a.period_start, _add_amounts(a.used, p_amounts))
    on conflict (budget_id, tenant) do update set period_start = excluded.period_start, used = excluded.used;
end $$;
