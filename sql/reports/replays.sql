-- What `coordinator simulate` reads of a live installation. Times are seconds since 1970.

-- The settings of these resources and budgets today, in the terms of _change.
create or replace function _settings_now(p_names text[])
returns table (kind text, name text, part text, setting text, value jsonb)
language sql stable set intervalstyle = 'postgres' as $$
    select thing.kind, thing.name, thing.part, entry.key, entry.value from (
        select 'resource', r.name, null, to_jsonb(r) - 'metadata' from _resource r where r.name = any(p_names)
        union all
        select own.kind, r.name, own.part, own.settings from _resource r, lateral (
            select 'tenant', tenant, jsonb_build_object('slot_limit', slot_limit, 'share', share)
            from _tenant where resource_id = r.id and declared
            union all
            select 'host', host, _host_as_set(_host) from _host where resource_id = r.id and declared
            union all
            select 'rate', coalesce(nullif(tenant, ''), case when per_tenant then '*' end), given
            from _rate where resource_id = r.id) own (kind, part, settings)
        where r.name = any(p_names)
        union all
        (select distinct on (b.name) 'budget', b.name, null, to_jsonb(b) from _budget b where b.name = any(p_names)
        order by b.name, b.retired_at desc)
        union all
        select 'budget', b.name, a.tenant, jsonb_build_object('limits', a.limits)
        from _budget b join _account a on a.budget_id = b.id
        where b.name = any(p_names) and b.retired_at is null and a.limits is not null
    ) thing (kind, name, part, settings), jsonb_each(jsonb_strip_nulls(thing.settings)) entry
$$;

create or replace function replay_settings(names text[], since timestamptz default null) returns json
language sql stable security definer set search_path from current as $$
    select json_build_object(
        'now', extract(epoch from _now()),
        'sees_keys', _caller_sees_payloads(),
        'settings', array(select json_build_array(kind, name, part, setting, value) from _settings_now(names)),
        'changes', array(
            -- A transaction's changes took effect together.
            select json_build_array(extract(epoch from max(at) over (partition by xid)), kind, name, part, setting, old, new)
            from _change where at >= since and name = any(names) and setting <> 'metadata'
                and kind in ('resource', 'tenant', 'host', 'rate', 'budget')
            order by id),
        'workers', array(
            select distinct jsonb_build_array(r.name, k.host, (
                select jsonb_object_agg(key, _only(value, '{timeout,stop_grace}')) from jsonb_each(k.tasks) where value ? 'timeout'))
            from _resource r join _worker k on r.id = any(k.resources) where r.name = any(names) and k.expires_at > _now()))
$$;
comment on function replay_settings is 'For `coordinator simulate`: the settings of resources and budgets, and their changes.';

create or replace function _for_replay(p_options jsonb, p_with_keys boolean) returns jsonb
language sql immutable as $$
    select _only(p_options, '{
        priority, interactive, verification, unblocks, priority_ceiling, tenant, weight, cost, queue_timeout, timeout,
        time_limit, stop_grace, also, serial_limit, requires, hosts, preemptible, budget, estimated_input_tokens,
        max_output_tokens, depends_on, lasts, part_of, run_at, parent, erased_at, model, memory, labels}'::text[]
        || case when p_with_keys then '{serial_key}'::text[] end)
        || case when not p_with_keys and p_options ? 'serial_key' then '{"hidden_key": true}' else '{}' end::jsonb
$$;

-- A page looks at so many rows, whosever they are, so that no call is long. Requests move from waiting to running to
-- ended: read the parts in that order, and none is missed.
create or replace function replay_demand(
    resources text[], part text, after_id bigint default 0, after_time timestamptz default '-infinity'
) returns json language plpgsql stable security definer set search_path from current as $$
declare
    v_page constant integer := 5000;
    v_ids constant bigint[] := array(select id from _resource where name = any(resources));
    v_with_keys constant boolean := _caller_sees_payloads();
    v_last_id bigint := case part
        when 'waiting' then (select id from _waiting where id > after_id order by id offset v_page limit 1)
        when 'running' then (select id from _lease where id > after_id order by id offset v_page limit 1) end;
    v_last_time timestamptz := case when part = 'ended' then (
        select finished_at from _attempts where finished_at > after_time order by finished_at offset v_page limit 1) end;
begin
    return json_build_object('after_id', v_last_id, 'after_time', v_last_time, 'rows', array(
        select json_build_array(
            seen.id, attempt, r.name, task, owner, host, seen.state, cause, extract(epoch from enqueued_at),
            extract(epoch from ready_at), extract(epoch from admitted_at), extract(epoch from finished_at), goes_on,
            _for_replay(options, v_with_keys),
            (select jsonb_object_agg(key, value) from jsonb_each(usage) where jsonb_typeof(value) = 'number'))
        from (
            select id, resource_id, attempt, task, null as owner, options ->> 'host' as host, 'waiting' as state,
                parked as cause, enqueued_at, ready_at, null::timestamptz as admitted_at, null::timestamptz as finished_at,
                false as goes_on, options, null::jsonb as usage
            from _waiting where part = 'waiting' and id > after_id and id <= coalesce(v_last_id, 9223372036854775807)
            union all
            select id, resource_id, attempt, task, owner, host, 'running', null, enqueued_at, ready_at, admitted_at, null,
                false, options, null
            from _lease where part = 'running' and id > after_id and id <= coalesce(v_last_id, 9223372036854775807)
            union all
            select id, resource_id, attempt, task, owner, host, state, cause, enqueued_at, ready_at, admitted_at, finished_at,
                retry_at is not null, options, usage
            from _attempts where part = 'ended' and finished_at > after_time and finished_at <= coalesce(v_last_time, 'infinity')
        ) seen join _resource r on r.id = seen.resource_id
        where r.id = any(v_ids) or options -> 'also' ?| resources));
end $$;
comment on function replay_demand is 'For `coordinator simulate`: a page of the requests of resources, without their payloads.';
