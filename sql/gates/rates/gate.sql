-- The gate of rates. Their declarations and buckets are in gates/rates/buckets.sql.

-- Beside 'rates', which kinds of rate there are, so that no turn looks for the others.
create or replace function _rates_settings(r _resource) returns text[]
language plpgsql stable as $$
begin
    return array(
        select distinct name from _rate, unnest(array[
            'rates', case when per_tenant then 'tenant_rate' else 'rate' end,
            case when adaptive then 'adaptive' end]) name
        where resource_id = r.id and name is not null order by name);
end $$;

create or replace function _rates_check(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
declare
    v_tenant text;
    v_rule _rule;
begin
    -- A call's bound may be far above its use, so it goes when the bucket is full.
    if p_options ? 'metered' or not p_options ?| array['cost', 'estimated_input_tokens', 'max_output_tokens'] then
        return;
    end if;
    foreach v_tenant in array _bucket_names(r, p_options) loop
        foreach v_rule in array coalesce((_rate_for(r.id, v_tenant)).rules, '{}') loop
            if _estimate(p_options, v_rule.unit) > v_rule.burst then
                perform _refuse(format(
                    'a cost of %s %s can never be admitted: the rate %s of %s has a burst of %s',
                    _estimate(p_options, v_rule.unit), v_rule.unit, v_rule.label, _quoted(r.name),
                    v_rule.burst::numeric));
            end if;
        end loop;
    end loop;
end $$;

create or replace function _rates_allow(r _resource, l _ledger, p_lanes _front[], p_hosts text[], p_admitting boolean)
returns _limit[] language plpgsql as $$
declare
    v_tenants text[] := array(select tenant from unnest(p_lanes));
    v_limits _limit[] := '{}';
    v_rule _rule;
    v_rate _rate;
    v_bucket _bucket;
    x _limit;
begin
    x.gate := 'rates';
    foreach v_rate in array _rates_for(r, v_tenants) loop
        v_bucket := _bucket_now(v_rate, v_rate.tenant, l.turn_at);
        x.scope := case when v_rate.tenant = '' then 'resource' else 'group' end;
        x.lanes := case when v_rate.tenant <> '' then array_positions(v_tenants, v_rate.tenant) end;
        x.condition := _condition('rate', v_rate.tenant);
        foreach v_rule in array _rules(v_rate, v_bucket) loop
            x.unit := v_rule.unit;
            x.size := v_rule.burst;
            x.room := case when v_bucket.blocked_until > l.turn_at then -1
                else (v_bucket.levels -> v_rule.key)::numeric + 1e-9 end;
            if v_bucket.awaited_until > l.turn_at then
                x.room := x.room - (_promised(v_bucket, x.unit, l.turn_at, null)).amount::numeric;
            end if;
            v_limits := array_append(v_limits, x);
        end loop;
    end loop;
    return v_limits;
end $$;

create or replace function _rates_refuse(
    r _resource, inout l _ledger, w _waiting, p_host text, x _limit, p_admitting boolean, out refusal _refusal
) language plpgsql as $$
declare
    v_rate _rate;
begin
    foreach v_rate in array _rates_of(r, w.options) loop
        continue when _condition('rate', v_rate.tenant) <> x.condition;
        refusal := _bucket_refusal(r, v_rate, w.options, l.turn_at);
        exit when refusal.gate is not null;
    end loop;
end $$;

-- A call's options, with no cost above a burst: a mere bound must not put a rate in debt.
create or replace function _within_bursts(r _resource, p_options jsonb) returns jsonb
language sql stable as $$
    select p_options || jsonb_build_object('cost', coalesce(p_options -> 'cost', '{}') || coalesce(jsonb_object_agg(unit, cost), '{}'))
    from (
        select unit, least(_estimate(p_options, unit), min(burst)::numeric) as cost
        from unnest(_rates_of(r, p_options)) each_rate, unnest(each_rate.rules) each_rule group by unit) capped
$$;

create or replace function _rates_charge(r _resource, inout l _ledger, inout choices _choice[])
language plpgsql as $$
declare
    v_drawn _choice[] := choices;
    v_units text[];
    c _choice := choices[1];
begin
    if c.options ? 'metered' then  -- it comes alone
        c.options := _within_bursts(r, c.options);
        v_drawn := array[c];
    end if;
    v_units := _draw(r, array(select options from unnest(v_drawn)), l.turn_at, true);
    if v_units <> '{}' then
        insert into _permit select id, r.id, _estimates(options, v_units), l.turn_at, false, false from unnest(v_drawn);
    end if;
end $$;

-- Gives the buckets of each tenant what its request was charged and did not use.
create or replace function _refund_rates(r _resource, p_tenants text[], p_unused jsonb[], p_now timestamptz)
returns void language plpgsql as $$
declare
    i integer;
    v_rate _rate;
    v_bucket _bucket;
begin
    foreach v_rate in array _rates_for(r, p_tenants) loop
        v_bucket := _bucket_now(v_rate, v_rate.tenant, p_now);
        foreach i in array _drawing_on(v_rate, p_tenants) loop
            v_bucket := _refunded(v_rate, v_bucket, p_unused[i]);
        end loop;
        perform _save_bucket(v_bucket);
    end loop;
end $$;

-- Corrects the estimates by what was used, and learns from how the attempts ended.
create or replace function _rates_settle(r _resource, inout l _ledger, p_ended _ended[])
language plpgsql as $$
declare
    v_now timestamptz := l.turn_at;
    v_adaptive boolean := 'adaptive' = any(r.gates);
    v_refunded text[] := '{}';
    v_unused jsonb[] := '{}';
    v_succeeded text[] := '{}';
    v_latencies double precision[] := '{}';
    v_permits bigint[] := '{}';
    v_waking text[] := '{}';
    v record;
    v_rate _rate;
begin
    for v in
        select each_ended.id, each_ended.state, each_ended.cause, each_ended.options, each_ended.result,
            each_ended.options ->> 'tenant' as tenant, permit.reported, permit.further,
            coalesce(permit.permitted_at, each_ended.admitted_at) as permitted_at,
            case when each_ended.state = 'suspended' and _only_replayed(each_ended)
                then coalesce(permit.charged, '{}')
                    || jsonb_build_object('requests', _estimate(each_ended.options, 'requests'))
                when each_ended.usage is not null then (
                    select jsonb_strip_nulls(jsonb_object_agg(key, value::numeric - _actual(each_ended.usage, key)))
                    from jsonb_each(permit.charged))
            end as unused
        from unnest(p_ended) each_ended left join lateral (select * from _permit
            where id = each_ended.id and resource_id = r.id offset 0) permit on true
        where each_ended.token is not null and (permit.id is not null or v_adaptive or each_ended.state <> 'completed')
    loop
        if v.further is not null then
            v_permits := array_append(v_permits, v.id);
            v_waking := case when v.further then v_waking || v.tenant else v_waking end;
        end if;
        if v.unused @? '$.* ? (@ < 0)' and v.tenant is not null and _is_workspace(v.tenant) then
            v_waking := array_append(v_waking, v.tenant);
            foreach v_rate in array _rates_of(r, v.options) loop
                if v_rate.per_tenant then
                    perform _save_bucket(_refunded(v_rate, _bucket_now(v_rate, v_rate.tenant, v_now), v.unused));
                elsif v_rate.tenant = '' then
                    perform _settle_for_workspace(v_rate, v.tenant, v.unused, v_now);
                end if;
            end loop;
        elsif v.unused <> '{}' then
            v_refunded := array_append(v_refunded, v.tenant);
            v_unused := array_append(v_unused, v.unused);
        end if;
        if v.cause = 'backpressure' and (v.result ->> 'resource' <> r.name) is not true then
            perform _learn_backpressure(r, v.options, v.permitted_at, _retry_after(v.result ->> 'retry_after', v_now),
                v_now);
        elsif v_adaptive and v.state = 'completed' and v.reported is not true then
            v_succeeded := array_append(v_succeeded, v.tenant);
            v_latencies := array_append(v_latencies, _seconds(v_now - v.permitted_at));
        end if;
    end loop;

    if v_permits <> '{}' then
        with waits as (delete from _permit_wait where id = any(v_permits) and (resource_id = r.id) is true)
        delete from _permit where id = any(v_permits) and resource_id = r.id;
    end if;
    if v_refunded <> '{}' then
        perform _refund_rates(r, v_refunded, v_unused, v_now);
    end if;
    if v_succeeded <> '{}' and _learn_success(r, v_succeeded, v_latencies, v_now) then
        v_waking := v_waking || v_succeeded;
    end if;
    if l.sleeping > 0 and v_waking || v_refunded <> '{}' then
        l := _wake(l, array(select distinct _condition('rate', tenant) from unnest(v_waking || v_refunded) tenant));
    end if;
end $$;

-- A tenant's bucket that is full and has learned nothing lately is the same as none.
create or replace function _rates_prune(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_count integer := 0;
    v_rate _rate;
    v_bucket _bucket;
begin
    for v_bucket in select * from _bucket where tenant <> '' and check_at <= p_now order by check_at limit 200 loop
        continue when not _try_ledger(v_bucket.resource_id);
        v_count := v_count + 1;
        v_rate := _rate_of(v_bucket);
        delete from _bucket
        where _bucket.resource_id = v_bucket.resource_id and _bucket.tenant = v_bucket.tenant
            and _bucket.per_tenant = v_bucket.per_tenant
            and (greatest(_bucket.blocked_until + _quiet_time(), _bucket.minute_ends_at + _quiet_time(),
                _bucket.awaited_until)
                > p_now) is not true
            and (v_rate.adaptive is not true
                or _bucket.filled_at < p_now - case when _bucket.per_tenant then interval '7 days' else _quiet_time() end)
            and not exists (select from unnest(v_rate.rules) each_rule
                where _level(each_rule, _bucket, p_now) < each_rule.burst);
        update _bucket set check_at = p_now + interval '1 hour'
        where resource_id = v_bucket.resource_id and tenant = v_bucket.tenant and per_tenant = v_bucket.per_tenant;
    end loop;
    return v_count = 200;
end $$;
