-- Declaring budgets, reserving from them directly, and their record.

create or replace function _lock_budget(b _budget) returns _budget
language plpgsql set lock_timeout = '5s' as $$
declare
    v_locked _budget;
begin
    select * into v_locked from _budget where id = b.id for no key update;
    if not found then
        perform _refuse(format('%s no longer exists', _budget_title(b, '')), 'CO011');
    end if;
    return v_locked;
exception when lock_not_available then
    perform _refuse(format('%s has been locked for 5 s by an open transaction', _budget_title(b, '')), 'CO005');
end $$;

-- Lets in what a budget, or one of its accounts, held back. The caller holds the budget.
create or replace function _reopen_budget(p_budget_id bigint, p_account text default '') returns void
language plpgsql as $$
begin
    perform _give_turn(id) from (
        select distinct unnest(_send_wake(_account_condition(p_budget_id, p_account))
            || _send_wake(_asking_condition(p_budget_id, p_account)))
    ) woken (id);
end $$;

create or replace function _check_kinds(b _budget, p_what text, p_amounts jsonb) returns void
language plpgsql as $$
begin
    perform _refuse(format('%s names the kind %s, and %s has only: %s', p_what, _quoted(kind),
        _budget_title(b, ''), (select string_agg(cost_kind, ', ' order by cost_kind)
            from jsonb_object_keys(b.limits) cost_kind)))
    from jsonb_object_keys(p_amounts) kind where not b.limits ? kind;
end $$;

create or replace function _checked_amounts(b _budget, p_what text, p_amounts jsonb) returns jsonb
language plpgsql as $$
begin
    perform _check_amounts(p_what, p_amounts);
    perform _check_kinds(b, p_what, p_amounts);
    return coalesce(
        (select jsonb_object_agg(kind, _amount(p_amounts, kind)) from jsonb_object_keys(p_amounts) kind), '{}');
end $$;

create or replace function _check_limits(p_limits jsonb) returns void
language plpgsql as $$
begin
    perform _check_amounts('limits', p_limits, true);
    if p_limits = '{}' then
        perform _refuse('limits must name at least one kind of charge');
    end if;
end $$;

-- Grants p_up_to if that fits, else exactly p_charges, else raises. It waits for the budget.
create or replace function _reserve(
    b _budget, p_tenant text, p_reservation text, p_charges jsonb, p_up_to jsonb default null,
    p_request bigint default null
) returns jsonb language plpgsql as $$
declare
    v_account text;
    v_asked jsonb;
    v_now timestamptz;
    v_refusal _refusal;
    a _account;
    v_reservation _reservation;
begin
    perform _check_name('the reservation id', p_reservation);
    b := _lock_budget(b);
    v_account := _checked_account(b, p_tenant);
    p_charges := _checked_amounts(b, 'charges', p_charges);
    p_up_to := p_charges || _checked_amounts(b, 'up_to', coalesce(p_up_to, '{}'));
    if p_charges = '{}' or p_charges @? '$.* ? (@ == 0)' then
        perform _refuse(format('charges must be one or more amounts above 0, not %s', p_charges));
    elsif exists (select from jsonb_each(p_charges) where value > p_up_to -> key) then
        perform _refuse(format('up_to must be at least the charges %s, not %s', p_charges, p_up_to));
    end if;
    v_asked := case when p_up_to = p_charges then jsonb_build_array(p_charges)
        else jsonb_build_array(p_charges, p_up_to) end;

    select * into v_reservation from _reservation
    where budget_id = b.id and account = v_account and reservation = p_reservation;
    if found and v_reservation.asked <> v_asked then
        perform _refuse(format('reservation %s of %s was made with other charges: %s%s', _quoted(p_reservation),
            _budget_title(b, v_account), v_reservation.asked -> 0, ' up to ' || (v_reservation.asked ->> 1)), 'CO012');
    elsif found then
        return v_reservation.granted;
    end if;

    v_now := _now();
    a := _balance(b, v_account, v_now, true);
    v_refusal := _tenant_shortfall(b, a, p_tenant, p_up_to, v_now, true);
    if v_refusal.gate is not null then
        p_up_to := p_charges;
        v_refusal := _tenant_shortfall(b, a, p_tenant, p_charges, v_now, true);
    end if;
    if v_refusal.gate is not null then
        perform _refuse(concat(v_refusal.reason, '; it has room again at ' || v_refusal.retry_at), 'CO010');
    end if;
    a.used := _add_amounts(a.used, p_up_to);
    perform _save_account(a);
    insert into _reservation (
        budget_id, account, reservation, request_id, tenant, asked, granted, period_start, made_at, of_tree)
    values (
        b.id, v_account, p_reservation, p_request, p_tenant, v_asked, p_up_to, a.period_start, v_now,
        b.root_id is not null);
    return p_up_to;
end $$;

-- Returns what the reservation used: its estimate, for the kinds that p_used leaves out.
create or replace function _settle_reservation(b _budget, p_tenant text, p_reservation text, p_used jsonb)
returns jsonb language plpgsql as $$
declare
    v_account text;
    v_refunded boolean;
    v_reservation _reservation;
begin
    b := _lock_budget(b);
    v_account := _checked_account(b, p_tenant);
    select * into v_reservation from _reservation
    where budget_id = b.id and account = v_account and reservation = p_reservation;
    if not found then
        perform _refuse(format(
            '%s has no reservation %s', _budget_title(b, v_account), _quoted(p_reservation)), 'CO013');
    end if;
    b.limits := v_reservation.granted || b.limits;  -- a kind may have been removed since
    p_used := v_reservation.granted || _checked_amounts(b, 'used', p_used);
    if v_reservation.used <> p_used then
        perform _refuse(format('reservation %s of %s was settled with other amounts: %s',
            _quoted(p_reservation), _budget_title(b, v_account), v_reservation.used), 'CO012');
    elsif v_reservation.used is null then
        update _reservation set used = p_used, settled_at = _now() where id = v_reservation.id;
        v_refunded := _correct(v_reservation, (
            select jsonb_object_agg(key, change)
            from jsonb_each(p_used),
                lateral (select value::numeric - coalesce((v_reservation.granted -> key)::numeric, 0)) difference (change)
            where change <> 0), _now());
        perform _balance(_budget, v_account, _now(), true) from _budget where id = b.id;
        perform _reopen_budget(b.id, v_account) where v_refunded;
    end if;
    return p_used;
end $$;

-- The budget of a tree of jobs, made on first use.
create or replace function _root_budget(p_root bigint, p_limits jsonb) returns _budget
language plpgsql as $$
declare
    b _budget;
begin
    select * into b from _budget where root_id = p_root and retired_at is null;
    if not found then
        perform _check_limits(p_limits);
        insert into _budget (root_id, limits) values (p_root, p_limits)
        on conflict (root_id) do update set retired_at = null returning * into b;
    end if;
    return b;
end $$;

-- Does not wait. Returns false if the budget is in use, and so was not retired.
create or replace function _retire_root_budget(p_root bigint) returns boolean
language plpgsql as $$
begin
    update _budget set retired_at = coalesce(retired_at, _now())
    where id = (select id from _budget where root_id = p_root for no key update skip locked);
    return found or not exists (select from _budget where root_id = p_root);
end $$;

create or replace function _set_tenant_limits(b _budget, p_tenant text, p_limits jsonb) returns void
language plpgsql as $$
declare
    a _account;
begin
    if not b.per_tenant then
        perform _refuse(format('%s is not per tenant', _budget_title(b, '')));
    end if;
    perform _check_amounts('limits', p_limits, true);
    perform _check_kinds(b, 'limits', p_limits);
    a := _balance(b, _checked_account(b, p_tenant), _now(), true);
    a.limits := nullif(p_limits, '{}');
    perform _save_account(a);
end $$;

create or replace function set_budget(
    name text, limits jsonb, per_tenant boolean default null, period text default null,
    time_zone text default null, tenant text default null
) returns void language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    b _budget;
begin
    perform _check_name('the budget''s name', name);
    period := lower(btrim(period));
    if period not in ('day', 'month') then
        perform _refuse(format('period must be day or month, not %s', _quoted(period)));
    elsif time_zone is not null and not exists (select from pg_timezone_names zones where zones.name = time_zone) then
        perform _refuse(format('unknown time zone %s: use a name such as Europe/Paris', _quoted(time_zone)));
    end if;
    if tenant is null then
        perform _check_limits(limits);
        insert into _budget (name, limits, per_tenant, period, time_zone)
        values (name, limits, coalesce(per_tenant, false), period, coalesce(time_zone, 'UTC'))
        on conflict do nothing;
    end if;
    b := _lock_budget(_find_budget(name));
    if per_tenant <> b.per_tenant or (period is not null and period is distinct from b.period)
        or time_zone <> b.time_zone
    then
        perform _refuse(format(
            '%s exists with per_tenant %s, period %s and time zone %s: drop it to change these',
            _budget_title(b, ''), b.per_tenant::text, coalesce(b.period, 'none'), b.time_zone));
    elsif time_zone is not null and time_zone <> 'UTC' and b.period is null then
        perform _refuse('time_zone says when a period begins: give a period too');
    elsif tenant is not null then
        perform _set_tenant_limits(b, tenant, limits);
    elsif limits <> b.limits then
        -- Periods that have passed are paid off at the old limits.
        perform _save_account(_balance(b, a.tenant, _now(), true)) from _account a
        where a.budget_id = b.id and a.period_start < _period_start(b, _now());
        update _budget set limits = limits where _budget.id = b.id;
    end if;
    perform _reopen_budget(b.id, coalesce(tenant, ''));
end $$;

create or replace function drop_budget(name text) returns void
language plpgsql security definer set search_path from current as $$
declare
    b _budget := _lock_budget(_find_budget(name));
begin
    perform _refuse(format('resource %s has the %s: reset that first', _quoted(r.name), _budget_title(b, '')))
    from _resource r where r.budget = b.name and not r.dropped;
    update _budget set retired_at = _now() where id = b.id;
    perform _reopen_budget(b.id);
end $$;

create or replace function reserve(
    budget text, reservation text, charges jsonb, tenant text default null, up_to jsonb default null,
    by_workspace boolean default false, out granted jsonb, out details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
begin
    perform _check_budget_given(_workspace, budget) from _workspace where by_workspace and _workspace.name = tenant;
    granted := _reserve(_find_budget(budget), tenant, reservation, charges, up_to);
    details := '{}';
end $$;

create or replace function settle(
    budget text, reservation text, inout used jsonb, tenant text default null, out details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
begin
    used := _settle_reservation(_find_budget(budget), tenant, reservation, used);
    details := '{}';
end $$;

create or replace view budgets as
select b.name as budget, b.root_id, nullif(a.tenant, '') as tenant, kinds.kind, amounts."limit", amounts.used,
    case when amounts."limit" is not null then greatest(amounts."limit" - amounts.used, 0) end as remaining,
    greatest(amounts.used - amounts."limit", 0) as debt, b.per_tenant, b.period, b.time_zone, a.period_start,
    _period_end(b, a.period_start) as period_end
from _budget b
cross join lateral (
    select folded::_account as account, first_value(folded.used) over (order by folded.tenant) as common
    from (
        select _account from _account where _account.budget_id = b.id
        union all
        select row(b.id, unsaved, null, _period_start(b, coalesce((select min(_correction.made_at) from _correction
            where _correction.budget_id = b.id and _correction.account = unsaved), (select _now()))), '{}')::_account
        from (select '' union select _correction.account from _correction
            where _correction.budget_id = b.id) named (unsaved)
        where not exists (select from _account
            where _account.budget_id = b.id and _account.tenant = unsaved)) stored (account)
    cross join lateral _account_at(b, stored.account, array(
        select _correction from _correction
        where _correction.budget_id = b.id and _correction.account = (stored.account).tenant
        order by _correction.made_at), (select _now())) folded) present
cross join lateral unnest(array[present.account]::_account[]) a
cross join lateral jsonb_object_keys(b.limits) kinds (kind)
cross join lateral (select a.tenant <> '' and not b.per_tenant as is_own_debt) whose
cross join lateral (
    select _amount(_limits(b, a), kinds.kind) as "limit",
        trim_scale(coalesce((a.used -> kinds.kind)::numeric, 0)
            + coalesce(case when whose.is_own_debt then (present.common -> kinds.kind)::numeric end, 0)) as used) amounts
where (b.retired_at is null or b.root_id is not null) and (not whose.is_own_debt or (a.used -> kinds.kind)::numeric > 0);

create or replace view charges as
select charge.id, b.name as budget, b.root_id, charge.tenant,
    case when (table _payloads_shown) then charge.reservation end as reservation, charge.request_id,
        charge.attempt, kinds.kind,
    coalesce((charge.granted -> kinds.kind)::numeric, 0) as reserved,
    (coalesce(charge.used, charge.granted) -> kinds.kind)::numeric as used, charge.period_start,
    charge.made_at as reserved_at,
    charge.settled_at
from (
    select id, budget_id, tenant, reservation, request_id, attempt, granted, used, period_start, made_at, settled_at
    from _reservation
    union all
    select id, budget_id, tenant, null, request_id, attempt, granted, null, period_start, made_at, null
    from _running_charge) charge
join _budget b on b.id = charge.budget_id
cross join lateral jsonb_object_keys(coalesce(charge.used, charge.granted)) kinds (kind);

comment on function set_budget is
    'Creates a budget, or replaces its limits: a number for each kind of charge, or null to count it '
    'without a limit. period is day or month. With tenant, sets that tenant''s own limits; {} clears them.';
comment on function drop_budget is
    'Removes a budget that no resource has. Requests that wait for it go ahead, and its charges stay in the record.';
comment on function reserve is
    'Charges a budget all of the amounts or none (CO010). Grants the larger block up_to if that fits. '
    'A repeat of the reservation id returns the first grant; with other charges it raises CO012. '
    'With by_workspace, which the HTTP service sets, the tenant must be allowed to use the budget.';
comment on function settle is
    'Replaces a reservation''s estimate by what was used, even past the limit. A repeat changes nothing.';
comment on view budgets is 'What each budget has left: a row for each kind of charge, and for each tenant.';
comment on column budgets.budget is 'The budget''s name. Null for that of a tree of jobs.';
comment on column budgets.root_id is 'The root job, for the budget of a tree.';
comment on column budgets.tenant is
    'The tenant. In a per-tenant budget, the row with none shows the default. In any other, a workspace '
    'has a row while it has a debt of its own, which that row adds to the common use.';
comment on column budgets.kind is 'The kind of charge.';
comment on column budgets."limit" is 'The limit. Null: none.';
comment on column budgets.used is 'Settled use, open estimates, and debt from earlier periods.';
comment on column budgets.remaining is 'What can still be granted.';
comment on column budgets.debt is 'Use above the limit, which holds back later grants.';
comment on column budgets.per_tenant is 'Whether each tenant has the limits to itself.';
comment on column budgets.period is 'day or month. Null: the budget never renews.';
comment on column budgets.time_zone is 'Where periods begin at midnight.';
comment on column budgets.period_start is 'When the present period began.';
comment on column budgets.period_end is 'When it ends.';
comment on view charges is 'The record of charges: a row for each kind of each reservation or admitted attempt.';
comment on column charges.id is 'The charge''s number, shared by its kinds.';
comment on column charges.budget is 'The budget''s name. Null for that of a tree of jobs.';
comment on column charges.root_id is 'The root job, for the budget of a tree.';
comment on column charges.tenant is 'The tenant that was named.';
comment on column charges.reservation is 'The reservation id. Null for a charge made at admission.';
comment on column charges.request_id is 'The ticket or job that was charged.';
comment on column charges.attempt is 'Its attempt, for a charge made at admission.';
comment on column charges.kind is 'The kind of charge.';
comment on column charges.reserved is 'The estimate.';
comment on column charges.used is 'What counts: the settled amount, or until then the estimate.';
comment on column charges.period_start is 'The start of the period in which it was reserved.';
comment on column charges.reserved_at is 'When it was reserved.';
comment on column charges.settled_at is 'When it was settled.';
