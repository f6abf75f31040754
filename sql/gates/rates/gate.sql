-- The gate of rates. Here `d` is a declaration and `b` its bucket (gates/rates/buckets.sql).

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
    if not p_options ?| array['cost', 'estimated_input_tokens', 'max_output_tokens'] then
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
    d _rate;
    b _bucket;
    x _limit;
begin
    x.gate := 'rates';
    foreach d in array _rates_for(r, v_tenants) loop
        b := _bucket_now(d, d.tenant, l.turn_at);
        x.scope := case when d.tenant = '' then 'resource' else 'group' end;
        x.lanes := case when d.tenant <> '' then array_positions(v_tenants, d.tenant) end;
        x.condition := _condition('rate', d.tenant);
        foreach v_rule in array _rules(d, b) loop
            x.unit := v_rule.unit;
            x.size := v_rule.burst;
            x.room := case when b.blocked_until > l.turn_at then -1 else (b.levels -> v_rule.key)::numeric + 1e-9 end;
            if b.awaited_until > l.turn_at then
                x.room := x.room - (_promised(b, x.unit, l.turn_at, null)).amount::numeric;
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
    d _rate;
begin
    foreach d in array _rates_of(r, w.options) loop
        continue when _condition('rate', d.tenant) <> x.condition;
        refusal := _bucket_refusal(r, d, w.options, l.turn_at);
        exit when refusal.gate is not null;
    end loop;
end $$;

create or replace function _rates_charge(r _resource, inout l _ledger, inout choices _choice[])
language plpgsql as $$
declare
    v_units text[] := _draw(r, array(select options from unnest(choices)), l.turn_at, true);
begin
    if v_units <> '{}' then
        insert into _permit select id, r.id, _estimates(options, v_units), l.turn_at, false, false from unnest(choices);
    end if;
end $$;

-- Gives the buckets of each tenant what its request was charged and did not use.
create or replace function _refund_rates(r _resource, p_tenants text[], p_unused jsonb[], p_now timestamptz)
returns void language plpgsql as $$
declare
    i integer;
    d _rate;
    b _bucket;
begin
    foreach d in array _rates_for(r, p_tenants) loop
        b := _bucket_now(d, d.tenant, p_now);
        foreach i in array _drawing_on(d, p_tenants) loop
            b := _refunded(d, b, p_unused[i]);
        end loop;
        perform _save_bucket(b);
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
    d _rate;
begin
    for v in
        select e.id, e.state, e.cause, e.options, e.result, e.options ->> 'tenant' as tenant, p.reported, p.further,
            coalesce(p.permitted_at, e.admitted_at) as permitted_at,
            case when e.state = 'suspended' and _only_replayed(e)
                then coalesce(p.charged, '{}') || jsonb_build_object('requests', _estimate(e.options, 'requests'))
                when e.usage is not null then (
                    select jsonb_strip_nulls(jsonb_object_agg(key, value::numeric - _actual(e.usage, key)))
                    from jsonb_each(p.charged))
            end as unused
        from unnest(p_ended) e left join lateral (select * from _permit
            where id = e.id and resource_id = r.id offset 0) p on true
        where e.token is not null and (p.id is not null or v_adaptive or e.state <> 'completed')
    loop
        if v.further is not null then
            v_permits := array_append(v_permits, v.id);
            v_waking := case when v.further then v_waking || v.tenant else v_waking end;
        end if;
        if v.unused @? '$.* ? (@ < 0)' and v.tenant is not null and _is_workspace(v.tenant) then
            v_waking := array_append(v_waking, v.tenant);
            foreach d in array _rates_of(r, v.options) loop
                if d.per_tenant then
                    perform _save_bucket(_refunded(d, _bucket_now(d, d.tenant, v_now), v.unused));
                elsif d.tenant = '' then
                    perform _settle_for_workspace(d, v.tenant, v.unused, v_now);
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
    d _rate;
    b _bucket;
begin
    for b in select * from _bucket where tenant <> '' and check_at <= p_now order by check_at limit 200 loop
        continue when not _try_ledger(b.resource_id);
        v_count := v_count + 1;
        d := _rate_of(b);
        delete from _bucket t
        where t.resource_id = b.resource_id and t.tenant = b.tenant and t.per_tenant = b.per_tenant
            and (greatest(t.blocked_until + _quiet_time(), t.minute_ends_at + _quiet_time(), t.awaited_until)
                > p_now) is not true
            and (d.adaptive is not true
                or t.filled_at < p_now - case when t.per_tenant then interval '7 days' else _quiet_time() end)
            and not exists (select from unnest(d.rules) u where _level(u, t, p_now) < u.burst);
        update _bucket set check_at = p_now + interval '1 hour'
        where resource_id = b.resource_id and tenant = b.tenant and per_tenant = b.per_tenant;
    end loop;
    return v_count = 200;
end $$;
