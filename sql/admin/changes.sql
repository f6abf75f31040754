-- Who changed which setting. Triggers record it, so no way of making a change can forget to.

create or replace function _note_change(p_kind text, p_name text, p_part text, p_setting text, p_old jsonb, p_new jsonb)
returns void language plpgsql as $$
begin
    insert into _change (at, role, actor, application, kind, name, part, setting, old, new)
    values (
        _now(), _caller_role(), left(nullif(current_setting('coordinator.actor', true), ''), 255),
        nullif(current_setting('application_name'), ''), p_kind, p_name, p_part, p_setting, p_old, p_new);
end $$;

-- A host's settings, as set_host takes them.
create or replace function _host_as_set(p_host _host) returns jsonb
language sql immutable as $$
    select jsonb_strip_nulls(jsonb_build_object(
        'declared', nullif(p_host.declared, false), 'capacity', p_host.capacity, 'tags', nullif(p_host.tags, '{}'),
        'disabled_slots', nullif(_slot_list(p_host.disabled), '{}')))
$$;

-- The arguments are the kind of thing, then the columns that are its settings.
create or replace function _record_change() returns trigger
language plpgsql security definer set search_path from current set intervalstyle = 'postgres' as $$
declare
    v_old jsonb := to_jsonb(old);
    v_new jsonb := to_jsonb(new);
    v_row jsonb := coalesce(v_new, v_old);
    v_kind text := tg_argv[0];
begin
    if v_kind = 'rate' then  -- its settings are in one column
        v_old := v_old -> 'given';
        v_new := v_new -> 'given';
    elsif v_kind = 'host' then
        v_old := case when tg_op <> 'INSERT' then _host_as_set(old) end;
        v_new := case when tg_op <> 'DELETE' then _host_as_set(new) end;
        if (coalesce(v_old, '{}') || coalesce(v_new, '{}')) - 'declared' <> '{}'
            and not (select declared_hosts_only from _resource where id = (v_row -> 'resource_id')::bigint)
        then  -- its settings say enough
            v_old := v_old - 'declared';
            v_new := v_new - 'declared';
        end if;
    elsif v_kind = 'tenant'
        and num_nonnulls(v_old ->> 'slot_limit', v_old ->> 'share', v_new ->> 'slot_limit', v_new ->> 'share') > 0
        and not (select declared_tenants_only from _resource where id = (v_row -> 'resource_id')::bigint)
    then  -- its settings say enough
        v_old := v_old - 'declared';
        v_new := v_new - 'declared';
    elsif v_kind = 'token' then  -- of its settings, only this one can change
        v_old := v_old || jsonb_build_object('budget', v_old #> '{settings,budget}');
        v_new := v_new || jsonb_build_object('budget', v_new #> '{settings,budget}');
    elsif v_kind = 'schedule' then
        v_old := v_old || jsonb_build_object('args', _payload(v_old -> 'args'));
        v_new := v_new || jsonb_build_object('args', _payload(v_new -> 'args'));
    end if;
    perform _note_change(
        v_kind,
        coalesce(
            (select name from _resource where id = (v_row -> 'resource_id')::bigint),
            (select name from _budget where id = (v_row -> 'budget_id')::bigint),
            case when v_kind = 'token' then v_row ->> 'id' end,
            v_row ->> 'name', v_row ->> 'role', v_row ->> 'host'),
        case v_kind
            when 'host' then v_row ->> 'host'
            when 'model' then v_row ->> 'model'
            when 'rate' then coalesce(nullif(v_row ->> 'tenant', ''), case when v_row -> 'per_tenant' = 'true' then '*' end)
            else v_row ->> 'tenant' end,
        setting, before, after)
    from unnest(case when v_kind in ('rate', 'host')
            then array(select jsonb_object_keys(coalesce(v_old, '{}') || coalesce(v_new, '{}')))
            when v_kind = 'token' then array_replace(tg_argv[1:], 'settings', 'budget')
            else tg_argv[1:] end) setting,
        nullif(v_old -> setting, 'null') before, nullif(v_new -> setting, 'null') after
    where before is distinct from after
        -- A new resource's or workspace's defaults are nobody's choice.
        and (v_kind not in ('resource', 'workspace') or tg_op <> 'INSERT' or setting = 'state');
    return null;
end $$;

do $$
declare
    v record;
    v_call text;
begin
    for v in
        select * from (values
            ('_resource', 'resource', 'true',
                'state, dropped, capacity, per_host, tenant_limit, fair_share, lease_ttl, aging, interactive_bonus, '
                'verification_bonus, unblock_bonus, unblock_cap, max_depth, queue_timeout, key_ttl, notify, backend, '
                'model, location, metadata, backfill, slots_per_device, default_time_limit, max_time_limit, '
                'declared_hosts_only, declared_tenants_only, budget'),
            ('_tenant', 'tenant', '%1$s.declared', 'slot_limit, share, declared'),
            ('_host', 'host', '%1$s.declared', 'capacity, tags, disabled, declared'),
            ('_rate', 'rate', 'true', 'given'),
            ('_budget', 'budget', '%1$s.name is not null', 'limits, per_tenant, period, time_zone, retired_at'),
            ('_account', 'budget', '%1$s.limits is not null', 'limits'),
            ('_schedule', 'schedule', 'true', 'cron, timezone, missed, overlap, task, resource, args, options, paused'),
            ('_draining_release', 'release', 'true', 'since'),
            ('_workspace', 'workspace', 'true', 'state, max_priority, max_lease_ttl, budgets, max_machines'),
            ('_token', 'token', '%1$s.subject is null',
                'kind, name, expires_at, revoked_at, rotated_at, overlap_ends_at, settings'),
            ('_model_host', 'model_host', 'not _is_remote(%1$s)', 'budget, max_loaded, min_dwell, anti_thrash, max_wait'),
            ('_model', 'model', '%1$s.kind <> ''remote''', 'bytes, parallel, priority, pinned'),
            ('_model_setting', 'model', 'true',
                'input_price, output_price, cached_input_price, cache_write_price, currency, fallbacks'),
            ('_runtime', 'runtime', 'true', 'url, key_header, models'),
            ('_housekeeping', 'retention', 'true', 'retention, totals_retention, payload_retention'),
            ('_access', 'access', 'true', 'level')
        ) audited (relation, kind, is_setting, columns)
    loop
        v_call := format('execute function _record_change(%s, %s)', v.kind, v.columns);
        execute format('create or replace trigger _added after insert on %s for each row when (%s) %s',
            v.relation, format(v.is_setting, 'new'), v_call);
        execute format('create or replace trigger _removed after delete on %s for each row when (%s) %s',
            v.relation, format(v.is_setting, 'old'), v_call);
        execute format(
            'create or replace trigger _changed after update of %s on %s for each row '
            'when ((%s or %s) and row(%s) is distinct from row(%s)) %s',
            v.columns, v.relation, format(v.is_setting, 'old'), format(v.is_setting, 'new'),
            regexp_replace(v.columns, '\w+', 'old.\&', 'g'), regexp_replace(v.columns, '\w+', 'new.\&', 'g'), v_call);
    end loop;
end $$;

create or replace view changes as
select id, at, role, actor, application, kind, name, part, setting,
    case when setting <> 'args' or shown then old end as old, case when setting <> 'args' or shown then new end as new
from _change, _payloads_shown;

comment on view changes is 'Who changed which setting, and when; and who erased what.';
comment on column changes.id is 'Rises with each change.';
comment on column changes.at is 'When it was made.';
comment on column changes.role is 'The database role of the session.';
comment on column changes.actor is 'The HTTP token behind it, or what the session put in the setting coordinator.actor.';
comment on column changes.application is 'The session''s application_name.';
comment on column changes.kind is
    'resource, tenant, host, rate, budget, schedule, release, workspace, token, model_host, model, runtime, retention, access '
    'or erasure.';
comment on column changes.name is 'The name of the thing, or of the resource, budget or host that it belongs to.';
comment on column changes.part is 'The tenant, host or model within that. * is the rate that each tenant has.';
comment on column changes.setting is 'The setting. For an erasure, what it was for: tenant, batch or ids.';
comment on column changes.old is 'Its value before. Null if it had none.';
comment on column changes.new is 'Its value after. Null if it was removed. For an erasure, its counts.';
