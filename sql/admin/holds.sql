-- Holds and debts: what reports have left in the way of admission, and how an operator clears it.

create or replace view holds as
select r.name as resource, null::text as budget, nullif(b.tenant, '') as tenant, h.kind, h.unit,
    trim_scale(round(h.amount::numeric, 6)) as amount, h.until
from _bucket b
join _resource r on r.id = b.resource_id
cross join lateral (
    select d from _rate d
    where d.resource_id = b.resource_id and d.per_tenant = b.per_tenant and d.tenant in (b.tenant, '')
    order by d.tenant desc limit 1) declared
cross join lateral (
    select 'backpressure', null, null, b.blocked_until where b.blocked_until > (select _now())
    union all
    select 'debt', u.unit, -level, _refilled_at(u, -level, (select _now()))
    from unnest((declared.d).rules) u, _level(u, b, (select _now())) level where level < 0
    union all
    select 'slowed', 'requests', _learned(declared.d, b), null from _bucket common
    where (common.resource_id, common.tenant) = (b.resource_id, '') and not b.per_tenant
        and _learned(declared.d, b) < _learned(declared.d, common)) h (kind, unit, amount, until)
union all
select null, v.budget, v.tenant, 'debt', v.kind, v.debt,
    case when v."limit" > 0 and v.debt <= 10000 * v."limit"
        then _period_end(b, v.period_start, ceil(v.debt / v."limit")::integer) end
from budgets v join _budget b on b.name = v.budget and b.retired_at is null
where v.debt > 0;
comment on view holds is 'What reports of backpressure and use have left in the way of admission.';
select _describe_columns('holds', '{
    "resource": "The resource, for a hold on a rate.",
    "budget": "The budget, for a debt to one.",
    "tenant": "Who is held back. Null: everybody.",
    "kind": "backpressure, debt, or slowed: a workspace has learned a lower rate than the resource has.",
    "unit": "The unit of the amount.",
    "amount": "What is owed; for slowed, the requests allowed a second.",
    "until": "When it ends by itself. Null: not by time alone."}');

create or replace function clear_hold(
    resource text, tenant text default null, out cleared integer, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    v record := _open((_find_resource(resource)).id);
    l _ledger := v.l;
    v_old jsonb;
    d _rate;
    b _bucket;
begin
    perform _check_name('tenant', coalesce(tenant, '-'));
    select count(*), jsonb_agg(jsonb_strip_nulls(to_jsonb(h) - 'resource')) into cleared, v_old
    from holds h where h.resource = resource and (tenant is null or h.tenant = tenant);
    -- Clearing changes no setting, so no trigger records it.
    perform _note_change('rate', resource, tenant, 'hold', v_old, null) where v_old is not null;
    for b in select * from _bucket t where t.resource_id = l.resource_id and t.tenant = coalesce(tenant, t.tenant) loop
        d := _rate_of(b);
        b := _bucket_now(d, b.tenant, l.turn_at);
        b.blocked_until := null;
        b.levels := (select jsonb_object_agg(key, greatest(value::numeric, 0)) from jsonb_each(b.levels));
        perform _save_bucket(b);
    end loop;
    delete from _bucket t
    where t.resource_id = l.resource_id and t.tenant = coalesce(tenant, t.tenant) and t.tenant <> '' and not t.per_tenant;
    delete from _permit_wait t where t.resource_id = l.resource_id and t.tenant = coalesce(tenant, t.tenant);
    perform _advance(v.r, _wake(l, '{rate/}'));
    details := '{}';
end $$;
comment on function clear_hold is
    'Lifts the Retry-After and forgives the debts on a resource''s rates: one tenant''s, or else all. '
    'Returns how many rows of `holds` that was.';

create or replace function clear_debt(
    budget text, tenant text default null, used jsonb default null, out cleared integer, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    b _budget := _lock_budget(_find_budget(budget));
    v_now timestamptz := _now();
    v_account text;
    v_left jsonb;
    a _account;
begin
    perform _check_name('tenant', coalesce(tenant, '-'));
    if used is not null and b.per_tenant <> (tenant is not null) then
        perform _refuse(format('%s is %sper tenant, so `used` goes %s a tenant', _budget_title(b, ''),
            case when not b.per_tenant then 'not ' end, case when b.per_tenant then 'with' else 'without' end));
    end if;
    used := _checked_amounts(b, 'used', coalesce(used, '{}'));
    cleared := 0;
    for v_account in
        select t.tenant from _account t where t.budget_id = b.id and tenant is null
        union
        select c.account from _correction c where c.budget_id = b.id and tenant is null
        union
        select coalesce(tenant, '')
    loop
        a := _balance(b, v_account, v_now, true);
        v_left := case when v_account <> '' and not b.per_tenant then '{}' else coalesce((
            select jsonb_object_agg(key, least(value::numeric, _amount(_limits(b, a), key)))
            from jsonb_each(a.used)), '{}') || used end;
        continue when v_left = a.used;
        perform _note_change('budget', budget, nullif(v_account, ''), 'used', a.used, null);
        cleared := cleared + 1;
        a.used := v_left;
        perform _save_account(a);
    end loop;
    perform _reopen_budget(b.id);
    details := '{}';
end $$;
comment on function clear_debt is
    'Forgives use above a budget''s limits: one tenant''s, or else all. `used` also says what the account has '
    'really used, by kind. Returns how many accounts changed. The record of charges stays as it is.';
