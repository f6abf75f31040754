-- The gate of budgets. Here `b` is a budget and `a` one of its accounts (gates/budgets/accounts.sql).

create or replace function _budgets_options() returns jsonb
language sql immutable as $$ select '{
    "budget": {"type": "budgets", "lane": true, "default": [], "gate": "budgets"},
    "metered": {"private": true, "lane": true},
    "least_cost": {"private": true},
    "billed": {"private": true}
}'::jsonb $$;

-- It stays on for the attempts that were charged before the resource's budget was taken off.
create or replace function _budgets_settings(r _resource) returns text[]
language sql stable as $$
    select '{budgets}'::text[] where r.budget is not null or ('budgets' = any(r.gates) and (select busy > 0 from _ledger_of(r.id)))
$$;

create or replace function _is_under(b _budget, r _resource, p_options jsonb) returns boolean
language sql immutable as $$ select p_options -> 'budget' ? b.name or (r.budget = b.name and not p_options ? 'part_of') $$;

create or replace function _budgets_option_fault(p_value jsonb) returns text
language sql immutable as $$
    select 'must be a name, or a list of at most 8' where jsonb_typeof(p_value) <> 'string' and (
        jsonb_typeof(p_value) <> 'array' or p_value -> 8 is not null
            or p_value @? 'strict $[*] ? (@.type() != "string")')
$$;

create or replace function _budget_names(p_options jsonb) returns text[]
language sql immutable
return array(select distinct name #>> '{}' from jsonb_path_query(p_options, 'lax $.budget[*]') name);

create or replace function _budgets_named(r _resource, p_options jsonb) returns text[]
language plpgsql immutable as $$
begin
    return array_remove(case when p_options ? 'budget' then array_remove(_budget_names(p_options), r.budget) end || r.budget, null);
end $$;

-- A resource's budget, and those that these values of the option name. One that has been dropped holds nothing back.
create or replace function _budgets_of(r _resource, p_values jsonb[]) returns _budget[]
language plpgsql stable as $$
declare
    v_names jsonb := jsonb_build_array(r.budget);
    v_value jsonb;
begin
    foreach v_value in array p_values loop
        if not v_names @> v_value then
            v_names := v_names || v_value;
        end if;
    end loop;
    return array(select b from _budget b
        where retired_at is null and name = any(array(select jsonb_array_elements_text(v_names))));
end $$;

create or replace function _kinds(b _budget) returns text[]
language plpgsql immutable as $$
begin
    return array(select jsonb_object_keys(b.limits));
end $$;

-- Requests without a tenant that are put under a per-tenant budget unasked share one account.
create or replace function _budgets_check(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
declare
    v_name text;
    v_kind text;
    v_refusal _refusal;
    b _budget;
    a _account;
begin
    foreach v_name in array _budgets_named(r, p_options) loop
        b := _find_budget(v_name);
        if p_options ? 'metered' then
            v_refusal := (_judge_call(b, p_options, _now(), false)).refusal;
            perform _refuse(v_refusal.reason, case when v_refusal.gate = 'unpriced' then 'CO051' else 'CO010' end)
            where v_refusal.scope = 'request';
            continue;
        end if;
        a.tenant := case when v_name = r.budget then _account_name(b, p_options ->> 'tenant')
            else _checked_account(b, p_options ->> 'tenant') end;
        a.limits := (select limits from _account where budget_id = b.id and tenant = a.tenant);
        for v_kind in select jsonb_object_keys(b.limits) loop
            if _estimate(p_options, v_kind) > _amount(_limits(b, a), v_kind) then
                perform _refuse(format('a cost of %s %s can never be admitted: the limit of %s is %s',
                    _estimate(p_options, v_kind), v_kind, _budget_title(b, a.tenant),
                    _amount(_limits(b, a), v_kind)));
            end if;
        end loop;
    end loop;
end $$;

-- Whether a lane's requests are asked about one at a time, because counting would not tell: a call may have to fail,
-- a cost may have to be guessed, or a workspace's own debt comes on top of what all have used.
create or replace function _is_asked(b _budget, r _resource, n _front, p_learns boolean) returns boolean
language plpgsql stable as $$
begin
    return n.shape ? 'metered'
        or (p_learns and exists (select from _reservation where budget_id = b.id and likeness = _likeness(r, n.task, n.shape)))
        or (not b.per_tenant and n.tenant <> '' and (
            exists (select from _account where budget_id = b.id and tenant = n.tenant and used @? '$.* ? (@ > 0)')
            or exists (select from _correction where budget_id = b.id and account = n.tenant)));
end $$;

-- The budgets stay locked until the turn ends.
create or replace function _budgets_allow(r _resource, l _ledger, p_lanes _front[], p_hosts text[], p_admitting boolean)
returns _limit[] language plpgsql as $$
declare
    v_limits _limit[] := '{}';
    v_learns boolean;
    v_asked bigint[];
    v_locked _budget;
    b _budget;
begin
    foreach b in array _budgets_of(r, array(select shape -> 'budget' from unnest(p_lanes))) loop
        if p_admitting then
            select * into v_locked from _budget where id = b.id for no key update skip locked;
            if not found then
                v_limits := v_limits || array(
                    select row('budgets', 'lane', array_agg(ordinality), null, null, null, null,
                        _condition('locked', b.id::text))::_limit
                    from unnest(p_lanes) with ordinality where _is_under(b, r, shape));
                continue;
            end if;
            b := v_locked;
            if (r.id = any(b.resources)) is not true then
                update _budget set resources = resources || r.id where id = b.id;
                -- A refund cannot know of it yet.
                perform _note_wake(array[r.id], _account_condition(b.id, '')), _note_wake(array[r.id], _asking_condition(b.id, ''));
            end if;
        end if;
        v_learns := exists (select from _reservation where budget_id = b.id and likeness is not null);
        select coalesce(array_agg(ordinality), '{}'), v_limits || array_agg(
            row('budgets', 'lane', array[ordinality], null, null, null, null,
                _asking_condition(b.id, _account_name(b, tenant)) || id::text || '/')::_limit)
        into v_asked, v_limits from unnest(p_lanes) with ordinality
        where _is_under(b, r, shape) and case when v_learns or shape ? 'metered' or (not b.per_tenant and tenant <> '')
            then _is_asked(b, r, p_lanes[ordinality], v_learns) end;
        continue when cardinality(v_asked) = cardinality(p_lanes);
        v_limits := v_limits || array(
            select row('budgets', 'lane', places, null, kind, cap - coalesce((balance.used -> kind)::numeric, 0), null,
                _account_condition(b.id, account))::_limit
            from (
                select _account_name(b, tenant) as account, array_agg(ordinality) as places
                from unnest(p_lanes) with ordinality where _is_under(b, r, shape) and ordinality <> all(v_asked) group by 1) named,
                _balance_now(b, account, _period_start(b, l.turn_at), l.turn_at, p_admitting) balance,
                jsonb_object_keys(b.limits) kind,
                lateral (select _amount(b.limits || coalesce(balance.limits, '{}'), kind) offset 0) allowed (cap)
            where cap is not null);
    end loop;
    return v_limits;
end $$;

create or replace function _budgets_refuse(
    r _resource, inout l _ledger, w _waiting, p_host text, x _limit, p_admitting boolean, out refusal _refusal
) language plpgsql as $$
declare
    v_amounts jsonb;
    b _budget;
begin
    if x.condition like 'locked/%' then
        refusal := row('budget', 'group', 'another transaction is using its budget',
            l.turn_at + interval '5 milliseconds');
        return;
    end if;
    select * into b from _budget where id = split_part(x.condition, '/', 2)::bigint;
    if w.options ? 'metered' then
        refusal := (_judge_call(b, w.options, l.turn_at, p_admitting)).refusal;
        if refusal.scope = 'lane' then  -- it does not wait for one budget if another is spent
            refusal := coalesce((
                select judged.refusal from unnest(_budgets_of(r, array[w.options -> 'budget'])) other,
                    _judge_call(other, w.options, l.turn_at, false) judged
                where other.id <> b.id and (judged.refusal).scope = 'request' limit 1), refusal);
        end if;
        return;
    end if;
    v_amounts := _room_needed(b, r, w.task, w.options);
    refusal := _tenant_shortfall(
        b, _balance(b, _account_name(b, w.options ->> 'tenant'), l.turn_at, p_admitting), w.options ->> 'tenant',
        v_amounts, l.turn_at, p_admitting);
    if refusal.gate is not null and v_amounts <> _estimates(w.options, _kinds(b)) then
        refusal.reason := refusal.reason || '; it states no cost, so that goes by what such requests have lately used';
        refusal.retry_at := least(refusal.retry_at, l.turn_at + interval '1 day');  -- old charges are pruned
    end if;
end $$;

-- The budgets are still locked, but for one that was set a moment ago. A request pays a budget once, however
-- many of its resources have it.
create or replace function _budgets_charge(r _resource, inout l _ledger, inout choices _choice[])
language plpgsql as $$
declare
    v_now timestamptz := l.turn_at;
    v_period timestamptz;
    v_kinds text[];
    v_to_state text[];
    v_accounts _account[];
    c _choice := choices[1];
    b _budget;
begin
    foreach b in array _budgets_of(r, array(select options -> 'budget' from unnest(choices))) loop
        perform from _budget where id = b.id for no key update skip locked;
        continue when not found;
        if c.options ? 'metered' then  -- a call is asked about, and so comes alone
            perform _charge_call(judged.a, judged.amounts, c.id, c.options ->> 'tenant', v_now)
            from _judge_call(b, c.options, v_now, true) judged
            where not exists (select from _running_charge where request_id = c.id and budget_id = b.id);
            continue;
        end if;
        v_kinds := _kinds(b);
        v_to_state := array_remove(v_kinds, 'requests');
        v_period := _period_start(b, v_now);
        with charged as (
            insert into _running_charge
            select id, b.id, nextval('_reservation_id_seq'), _account_name(b, options ->> 'tenant'), attempt,
                options ->> 'tenant',
                -- _estimate is inlined, and _estimates is a call for each job.
                coalesce(expected.amounts,
                    case when cardinality(v_kinds) = 1 then jsonb_build_object(v_kinds[1], _estimate(options, v_kinds[1]))
                        else _estimates(options, v_kinds) end), v_period, v_now, expected.likeness
            from unnest(choices) chosen left join lateral (
                select * from _expected_cost(b, r, (select task from _waiting where id = chosen.id), options)
                where not coalesce(options -> 'cost', '{}') ?& v_to_state offset 0) expected on true
            where _is_under(b, r, options) on conflict do nothing returning account, granted),
        spent as (select account collate "default", array_agg(granted) as amounts from (
            select account collate "C", granted from charged) each_one group by each_one.account)
        select array_agg(row(balance.budget_id, balance.tenant, balance.limits, balance.period_start, balance.used || (
            select jsonb_object_agg(kind, trim_scale(coalesce((balance.used -> kind)::numeric, 0)
                + (select sum((granted -> kind)::numeric) from unnest(amounts) granted)))
            from unnest(v_kinds) kind))::_account)
        into v_accounts from spent, _balance_now(b, account, v_period, v_now, true) balance;
        -- A statement of its own: reading a balance also writes it, if a refund has just come.
        insert into _account select * from unnest(v_accounts)
        on conflict (budget_id, tenant) do update set period_start = excluded.period_start, used = excluded.used;
    end loop;
end $$;

-- Returns the resources that need a turn. If the budget cannot be locked, another resource's turn may be
-- refusing a lane just now, and neither sees what the other writes.
create or replace function _after_refund(r _resource, l _ledger, p_reservation _reservation) returns bigint[]
language plpgsql as $$
declare
    v_others bigint[];
    b _budget;
begin
    select * into b from _budget where id = p_reservation.budget_id for no key update skip locked;
    if not found then
        select * into b from _budget where id = p_reservation.budget_id;
        v_others := array_remove(b.resources, r.id);
    elsif not exists (
        select from unnest(array[
            _account_condition(b.id, p_reservation.account), _asking_condition(b.id, p_reservation.account)]) prefix
        where exists (select from _wait where condition >= prefix and condition < _prefix_end(prefix) offset 0))
    then
        return '{}';
    end if;
    return _wake_account(b, _balance(b, p_reservation.account, l.turn_at, false), v_others);
end $$;

-- A provider does not bill a call that it refused, so such an attempt pays only for what it reported.
-- One that only replayed pays nothing.
create or replace function _budgets_settle(r _resource, inout l _ledger, p_ended _ended[])
language plpgsql as $$
declare
    v_now timestamptz := l.turn_at;
    v_as_estimated bigint[] := array(select id from unnest(p_ended) where state = 'completed' and usage is null);
    v record;
    v_reservation _reservation;
begin
    if l.sleeping > l.unserved then  -- a guess may be about to fall, or a call to learn its fate
        l := _wake(l, array(
            -- With no charge left, it came through `also` and another of its resources has settled it.
            select distinct case when budget_id is null then 'debt/' else _asking_condition(budget_id, account) end
            from unnest(p_ended) each_ended left join lateral (
                select budget_id, account, likeness from _running_charge where request_id = each_ended.id offset 0) running on true
            where token is not null
                and case when budget_id is null then r.budget is not null else likeness is not null or options ? 'metered' end));
    end if;
    if v_as_estimated <> '{}' then  -- half the cost of what follows
        with ended as (delete from _running_charge where request_id = any(v_as_estimated) returning *)
        insert into _reservation (
            id, budget_id, account, request_id, attempt, tenant, granted, period_start, made_at, settled_at,
            of_tree, used)
        overriding system value
        select id, budget_id, account, request_id, attempt, tenant, granted, period_start, made_at, v_now, false,
            granted
        from ended;
        if cardinality(v_as_estimated) = cardinality(p_ended) then
            return;
        end if;
    end if;
    v_reservation.of_tree := false;
    for v in
        with ended as (
            delete from _running_charge using unnest(p_ended) each_ended,
                lateral (select ctid from _running_charge where request_id = each_ended.id offset 0) running
            where _running_charge.ctid = running.ctid
            returning _running_charge.*, each_ended.usage,
                each_ended.cause is not distinct from 'backpressure'
                    or (each_ended.state = 'suspended' and _only_replayed(each_ended)) as is_free),
        closed as (
            insert into _reservation (
                id, budget_id, account, request_id, attempt, tenant, granted, period_start, made_at, settled_at,
                of_tree, likeness, used)
            overriding system value
            select id, budget_id, account, request_id, attempt, tenant, granted, period_start, made_at, v_now, false,
                case when likeness is not null and not is_free and exists (
                    select from jsonb_object_keys(granted) kind where _actual(usage, kind) is not null) then likeness end,
                case when usage is null and not is_free then granted else (
                    select jsonb_object_agg(key,
                        coalesce(_actual(usage, key), case when is_free then 0 else value::numeric end))
                    from jsonb_each(granted)) end
            from ended
            returning id, request_id, budget_id, account, tenant, period_start, granted, nullif(used, granted) as used)
        -- Refunds and excesses count in different periods, and each excess that a workspace reports is judged by itself.
        select budget_id, account, period_start, tenant, jsonb_object_agg(key, change) as change from (
            select budget_id, account, period_start, key, change > 0 as is_excess, sum(change) as change, single.*
            from (select * from closed where used is not null offset 0) changed
            cross join jsonb_each(used)
            cross join lateral (select value::numeric - (granted -> key)::numeric) difference (change)
            left join lateral (
                select id, tenant where account = '' and change > 0 and _is_workspace(tenant)
                    and not exists (select from unnest(p_ended) call where call.id = request_id and call.options ? 'metered')
            ) single on true
            where change <> 0 group by 1, 2, 3, 4, 5, single.id, single.tenant) sums
        group by budget_id, account, period_start, is_excess, id, tenant order by is_excess, id nulls first
    loop
        v_reservation.budget_id := v.budget_id;
        v_reservation.account := v.account;
        v_reservation.period_start := v.period_start;
        v_reservation.tenant := v.tenant;
        if _correct(v_reservation, v.change, l.turn_at) then
            l.neighbours := l.neighbours || _after_refund(r, l, v_reservation);
        end if;
    end loop;
    if (p_ended[1]).options ? 'metered' then
        perform _fold_call(r, (p_ended[1]).options, v_now);
    end if;
end $$;

-- Charges are kept as long as history, and for at least two months so that a month's are whole.
create or replace function _budgets_prune(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_retention interval := (select retention from _housekeeping);
    v_rows tid[];
    v_left integer := 5000;
    b _budget;
begin
    v_rows := array(
        select ctid from _reservation
        where not of_tree and made_at < p_now - greatest(v_retention, '62 days')
        order by made_at limit v_left for update skip locked);
    delete from _reservation where ctid = any(v_rows);
    v_left := v_left - cardinality(v_rows);
    for b in  -- a dropped budget goes after admission's charges, which have no index by budget
        select * from _budget where retired_at < p_now - v_retention and (root_id is not null or (
            v_left > 0 and retired_at < p_now - interval '62 days'
            and not exists (select from _running_charge where budget_id = _budget.id)))
        order by retired_at limit 500 for update skip locked
    loop
        v_rows := array(
            select ctid from _reservation
            where budget_id = b.id and reservation is not null limit v_left for update skip locked);
        delete from _reservation where ctid = any(v_rows);
        v_left := greatest(v_left - cardinality(v_rows) - 10, 0);
        exit when v_left = 0;
        delete from _account where budget_id = b.id;
        delete from _correction where budget_id = b.id;
        delete from _budget where id = b.id;
    end loop;

    -- This also catches a refund that committed just as a turn refused a request.
    for b in
        select * from _budget where id = any(array(select distinct budget_id from _correction))
        limit 100 for no key update skip locked
    loop
        perform _balance(b, account, p_now, true)
        from (select distinct account from _correction where budget_id = b.id limit 1000) accounts;
    end loop;
    return v_left = 0;
end $$;
