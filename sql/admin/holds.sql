-- Holds and debts: what reports have left in the way of admission, and how an operator clears it.

-- The resource under which a hold on a model's runtime is listed and cleared.
create or replace function _resource_of_runtime(m _model) returns text
language sql immutable return case when m.kind = 'remote' then m.host else 'inference' end;

create or replace view holds as
select r.name as resource, null::text as budget, nullif(bucket.tenant, '') as tenant, held.kind, held.unit,
    trim_scale(round(held.amount::numeric, 6)) as amount, held.until
from _bucket bucket
join _resource r on r.id = bucket.resource_id
cross join lateral (
    select declaration from _rate declaration
    where declaration.resource_id = bucket.resource_id and declaration.per_tenant = bucket.per_tenant
        and declaration.tenant in (bucket.tenant, '')
    order by declaration.tenant desc limit 1) declared
cross join lateral (
    select 'backpressure', null, null, bucket.blocked_until where bucket.blocked_until > (select _now())
    union all
    select 'debt', each_rule.unit, -level, _refilled_at(each_rule, -level, (select _now()))
    from unnest((declared.declaration).rules) each_rule, _level(each_rule, bucket, (select _now())) level where level < 0
    union all
    select 'slowed', 'requests', _learned(declared.declaration, bucket), null from _bucket common
    where (common.resource_id, common.tenant) = (bucket.resource_id, '') and not bucket.per_tenant
        and _learned(declared.declaration, bucket) < _learned(declared.declaration, common)
) held (kind, unit, amount, until)
union all
select _resource_of_runtime(m), null, null, 'backpressure', null, null, max(m.held_until)
from _model m where m.held_until > (select _now()) group by 1
union all
select null, budgets.budget, budgets.tenant, 'debt', budgets.kind, budgets.debt,
    case when budgets."limit" > 0 and budgets.debt <= 10000 * budgets."limit"
        then _period_end(b, budgets.period_start, ceil(budgets.debt / budgets."limit")::integer) end
from budgets join _budget b on b.name = budgets.budget and b.retired_at is null
where budgets.debt > 0;
comment on view holds is 'What reports of backpressure and use have left in the way of admission.';
select _describe_columns('holds', '{
    "resource": "The resource, for a hold on a rate or on a model''s runtime.",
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
    v_hosts text[] := array(
        select distinct m.host from _model m
        where _resource_of_runtime(m) = resource and m.held_until > _now() and tenant is null order by 1);
    v record;
    l _ledger;
    v_old jsonb;
    v_rate _rate;
    v_bucket _bucket;
begin
    perform _check_name('tenant', coalesce(tenant, '-'));
    perform _lock_model_host(host) from unnest(v_hosts) host;
    v := _open((_find_resource(resource)).id);
    l := v.l;
    select count(*), jsonb_agg(jsonb_strip_nulls(to_jsonb(holds) - 'resource')) into cleared, v_old
    from holds where holds.resource = resource and (tenant is null or holds.tenant = tenant);
    -- Clearing changes no setting, so no trigger records it.
    perform _note_change('rate', resource, tenant, 'hold', v_old, null) where v_old is not null;
    for v_bucket in select * from _bucket
        where _bucket.resource_id = l.resource_id and _bucket.tenant = coalesce(tenant, _bucket.tenant) loop
        v_rate := _rate_of(v_bucket);
        v_bucket := _bucket_now(v_rate, v_bucket.tenant, l.turn_at);
        v_bucket.blocked_until := null;
        v_bucket.levels := (select jsonb_object_agg(key, greatest(value::numeric, 0)) from jsonb_each(v_bucket.levels));
        perform _save_bucket(v_bucket);
    end loop;
    delete from _bucket
    where _bucket.resource_id = l.resource_id and _bucket.tenant = coalesce(tenant, _bucket.tenant)
        and _bucket.tenant <> '' and not _bucket.per_tenant;
    delete from _permit_wait
    where _permit_wait.resource_id = l.resource_id and _permit_wait.tenant = coalesce(tenant, _permit_wait.tenant);
    update _model m set held_until = null where m.host = any(v_hosts) and m.held_until is not null;
    perform _advance(v.r, _wake(l, '{rate/,model/}'));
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
    b _budget := _find_budget(budget);
    v_now timestamptz;
    v_account text;
    v_left jsonb;
    a _account;
begin
    perform _check_name('tenant', coalesce(tenant, '-'));
    -- A wrong report would go on as the guess at the next request's cost. There may be many, so this is before the lock.
    update _reservation set likeness = null
    where budget_id = b.id and likeness is not null and (tenant is null or _reservation.tenant = tenant);
    b := _lock_budget(b);
    v_now := _now();
    if used is not null and b.per_tenant <> (tenant is not null) then
        perform _refuse(format('%s is %sper tenant, so `used` goes %s a tenant', _budget_title(b, ''),
            case when not b.per_tenant then 'not ' end, case when b.per_tenant then 'with' else 'without' end));
    end if;
    used := _checked_amounts(b, 'used', coalesce(used, '{}'));
    cleared := 0;
    for v_account in
        select _account.tenant from _account where _account.budget_id = b.id and tenant is null
        union
        select _correction.account from _correction where _correction.budget_id = b.id and tenant is null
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
