-- Budgets' accounts. An estimate counts as used from the moment it is granted, and settlement corrects it.
-- Here `b` is a budget and `a` one of its accounts: the only one, or a tenant's.
-- In a budget that is not per tenant, an account with a tenant holds that workspace's own debt.
--
-- A budget may serve several resources, so it has a lock of its own, which comes just before the
-- ledgers in the lock order. A turn only tries it.

create or replace function _period_start(b _budget, p_time timestamptz) returns timestamptz
language sql stable return date_trunc(b.period, p_time, b.time_zone);

create or replace function _period_end(b _budget, p_time timestamptz, p_periods integer default 1)
returns timestamptz language sql stable
return date_trunc(b.period, (
    date_trunc(b.period, p_time at time zone b.time_zone) + interval '12 hours'
    + p_periods * case b.period when 'day' then interval '1 day' else interval '1 month' end
) at time zone b.time_zone, b.time_zone);

create or replace function _limits(b _budget, a _account) returns jsonb
language sql immutable return b.limits || coalesce(a.limits, '{}');

create or replace function _periods_between(b _budget, p_from timestamptz, p_to timestamptz) returns numeric
language sql stable
return case b.period
    when 'day' then (p_to at time zone b.time_zone)::date - (p_from at time zone b.time_zone)::date
    when 'month' then
        12 * (extract(year from p_to at time zone b.time_zone) - extract(year from p_from at time zone b.time_zone))
        + extract(month from p_to at time zone b.time_zone) - extract(month from p_from at time zone b.time_zone)
end;

-- What counts as used after some periods have passed. Each pays off one limit's worth, so debt carries.
create or replace function _carried(p_used numeric, p_limit numeric, p_periods numeric) returns numeric
language sql immutable
return case when p_periods > 0 then greatest(p_used - p_limit * p_periods, 0) else p_used end;

create or replace function _paid_off(b _budget, a _account, p_time timestamptz) returns jsonb
language sql stable
return coalesce((
    select jsonb_object_agg(key,
        _carried(value::numeric, _amount(_limits(b, a), key), _periods_between(b, a.period_start, p_time)))
    from jsonb_each(a.used)), '{}');

create or replace function _rolled(b _budget, a _account, p_time timestamptz) returns _account
language sql stable
return case when (a.period_start < _period_start(b, p_time)) is not true then a
    else row(a.budget_id, a.tenant, a.limits, _period_start(b, p_time), _paid_off(b, a, p_time))::_account end;

-- For an account that is rolled to the correction's time. A refund counts only in the period that was
-- charged. Use above the estimate always counts.
create or replace function _corrected(a _account, p_correction _correction) returns _account
language sql stable
return row(a.budget_id, a.tenant, a.limits, a.period_start, a.used || coalesce((
    select jsonb_object_agg(key, greatest(coalesce((a.used -> key)::numeric, 0) + value::numeric, 0))
    from jsonb_each(p_correction.amounts)
    where value::numeric > 0 or p_correction.reserved_in is not distinct from a.period_start), '{}'))::_account;

-- For the view. _balance loops by itself, since this plans its calls again each time.
create or replace function _account_at(b _budget, a _account, p_corrections _correction[], p_now timestamptz)
returns _account language sql stable
return (
    with recursive applied (nth, account) as (
        select 0, a
        union all
        select nth + 1, _corrected(_rolled(b, account, (p_corrections[nth + 1]).made_at), p_corrections[nth + 1])
        from applied
        where nth < cardinality(p_corrections))
    select _rolled(b, account, p_now) from applied order by nth desc limit 1);

create or replace function _account_name(b _budget, p_tenant text) returns text
language sql immutable return case when b.per_tenant then coalesce(p_tenant, '') else '' end;

create or replace function _budget_title(b _budget, p_account text) returns text
language sql stable as $$
    select case when b.root_id is null then 'budget ' || _quoted(b.name)
        else 'the budget of job ' || b.root_id::text end
        || case when p_account <> '' then ' of tenant ' || _quoted(p_account) else '' end
$$;

-- What an account's lanes sleep on. Those of '' cover the whole budget.
create or replace function _account_condition(p_budget_id bigint, p_account text) returns text
language sql immutable
as $$ select _condition('budget', p_budget_id::text) || coalesce(nullif(p_account, '') || '/', '') $$;

-- The same for lanes whose requests are asked about one at a time.
create or replace function _asking_condition(p_budget_id bigint, p_account text) returns text
language sql immutable
as $$ select _condition('debt', p_budget_id::text) || coalesce(nullif(p_account, '') || '/', '') $$;

create or replace function _save_account(a _account) returns void
language plpgsql as $$
begin
    insert into _account select a.* on conflict (budget_id, tenant) do update
        set limits = a.limits, period_start = a.period_start, used = a.used;
end $$;

-- Wakes the lanes that an account has room for, and on p_also even those that a turn is filing just now.
-- Returns the resources that need a turn.
create or replace function _wake_account(b _budget, a _account, p_also bigint[] default null) returns bigint[]
language plpgsql as $$
declare
    v_condition text := _account_condition(b.id, a.tenant);
    v_asking text := _asking_condition(b.id, _account_name(b, a.tenant));
    v_ids bigint[] := _send_wake(v_asking) || p_also;
    v_last text;
    v_kind text;
begin
    perform _note_wake(p_also, v_asking) where p_also <> '{}';
    for v_kind in select jsonb_object_keys(b.limits) loop
        v_last := _need_condition(v_condition, v_kind,
            _amount(_limits(b, a), v_kind) - coalesce((a.used -> v_kind)::numeric, 0));
        continue when v_last is null or (a.used -> v_kind)::numeric > _amount(_limits(b, a), v_kind);
        v_ids := v_ids || _send_wake(v_condition || v_kind || '/', null, v_last);
        perform _note_wake(p_also, v_condition || v_kind || '/', v_last) where p_also <> '{}';
    end loop;
    return v_ids;
end $$;

-- An account as it stands now. With the budget locked, this also folds the corrections into it.
create or replace function _balance(b _budget, p_account text, p_now timestamptz, p_locked boolean)
returns _account language plpgsql as $$
declare
    v_correction _correction;
    v_refunds boolean := false;
    v record;
    a _account;
begin
    -- One statement, so that a correction being folded is seen exactly once.
    select (select _account from _account where budget_id = b.id and tenant = p_account) as account,
        array_agg(_correction order by made_at) as corrections, array_agg(_correction.ctid) as rows
    into v from _correction where budget_id = b.id and account = p_account;
    a := v.account;
    if a.budget_id is null then
        a := row(b.id, p_account, null, _period_start(b, coalesce((v.corrections[1]).made_at, p_now)), '{}');
    end if;
    if v.corrections is null then
        return _rolled(b, a, p_now);
    end if;
    foreach v_correction in array v.corrections loop
        a := _corrected(_rolled(b, a, v_correction.made_at), v_correction);
        v_refunds := v_refunds or v_correction.amounts @? '$.* ? (@ < 0)';
    end loop;
    a := _rolled(b, a, p_now);
    if p_locked then
        delete from _correction where ctid = any(v.rows);
        perform _save_account(a);
        if v_refunds then  -- each was made without seeing the others
            perform _wake_account(b, a);
        end if;
    end if;
    return a;
end $$;

-- _balance within a statement, which calls it only for an account that is not up to date.
create or replace function _balance_now(
    b _budget, p_account text, p_period timestamptz, p_now timestamptz, p_locked boolean
) returns setof _account language sql stable as $$
    select (account).* from (
        select coalesce((
            select a from _account a
            where budget_id = b.id and tenant = p_account and period_start is not distinct from p_period
                and not exists (select from _correction where budget_id = b.id and account = p_account offset 0)),
            _balance(b, p_account, p_now, p_locked)) offset 0) present (account)
$$;

-- Why the amounts do not fit, and the first new period in which they will.
create or replace function _shortfall(b _budget, a _account, p_amounts jsonb) returns _refusal
language plpgsql stable as $$
declare
    v record;
begin
    select *, case when amount <= cap and cap > 0 then ceil((used + amount - cap) / cap) end as periods
    into v from (
        select key as kind, value::numeric as amount, _amount(_limits(b, a), key) as cap,
            trim_scale(coalesce((a.used -> key)::numeric, 0)) as used
        from jsonb_each(p_amounts)) kinds
    where used + amount > cap order by periods desc nulls first, kind limit 1;
    if not found then
        return null;
    end if;
    return row('budget', 'lane',
        format('%s has too little %s left: %s of %s used, and %s more asked for',
            _budget_title(b, a.tenant), v.kind, v.used, v.cap, v.amount),
        case when v.periods <= 10000 then _period_end(b, a.period_start, v.periods::integer) end)::_refusal;
end $$;

-- _shortfall, with the debt that counts against this tenant alone.
create or replace function _tenant_shortfall(
    b _budget, a _account, p_tenant text, p_amounts jsonb, p_now timestamptz, p_locked boolean
) returns _refusal language plpgsql as $$
declare
    v_refusal _refusal := _shortfall(b, a, p_amounts);
    v_own _account;
    v_alone _refusal;
begin
    if p_tenant is null or b.per_tenant or b.root_id is not null then
        return v_refusal;
    end if;
    v_own := _balance(b, p_tenant, p_now, p_locked);
    if not v_own.used @? '$.* ? (@ > 0)' then
        return v_refusal;
    end if;
    a.tenant := p_tenant;
    a.used := _add_amounts(a.used, v_own.used);
    v_refusal := _shortfall(b, a, p_amounts);
    if v_refusal.gate is not null then  -- a new period pays off both accounts at once
        v_alone := _shortfall(b, v_own, p_amounts);
        v_refusal.retry_at := case when v_alone.gate is null then _period_end(b, a.period_start)
            else v_alone.retry_at end;
        v_refusal.reason := format('%s; that includes its own debt of %s', v_refusal.reason, v_own.used);
    end if;
    return v_refusal;
end $$;

create or replace function _find_budget(p_name text) returns _budget
language plpgsql stable as $$
declare
    b _budget;
begin
    select * into b from _budget where name = p_name and retired_at is null;
    if not found then
        perform _refuse(format('unknown budget %s: set it first', _quoted(p_name)), 'CO011');
    end if;
    return b;
end $$;

create or replace function _checked_account(b _budget, p_tenant text) returns text
language plpgsql as $$
begin
    if b.per_tenant and p_tenant is null then
        perform _refuse(format('%s is per tenant: say which tenant is charged', _budget_title(b, '')));
    end if;
    perform _check_name('tenant', coalesce(p_tenant, '-'));
    return _account_name(b, p_tenant);
end $$;

-- Counts the difference between what a reservation used and what it was granted. Returns whether that
-- gives anything back.
create or replace function _correct(p_reservation _reservation, p_change jsonb, p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_debt jsonb;
begin
    if p_reservation.account = '' and not p_reservation.of_tree and p_change @? '$.* ? (@ > 0)'
        and _is_workspace(p_reservation.tenant)
    then
        v_debt := _past_limits(p_reservation.budget_id, p_change, p_now);
    end if;
    if v_debt is not null then
        insert into _correction values (p_reservation.budget_id, p_reservation.tenant, p_reservation.period_start,
            p_now, v_debt);
        p_change := p_change - array(select jsonb_object_keys(v_debt));
    end if;
    if p_change <> '{}' then
        insert into _correction values (p_reservation.budget_id, p_reservation.account, p_reservation.period_start,
            p_now, p_change);
    end if;
    return coalesce(p_change @? '$.* ? (@ < 0)', false);
end $$;
