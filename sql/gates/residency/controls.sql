-- What operators and lease holders can ask of models.

-- The copies of a model, with their hosts locked in order.
create or replace function _locked_copies(p_model text, p_host text) returns setof _model
language plpgsql as $$
declare
    v_options jsonb := jsonb_strip_nulls(jsonb_build_object('model', _served_name(p_model), 'model_host', p_host));
    v_host text;
begin
    perform _check_name('model', p_model);
    for v_host in select distinct (model_host).host from _sites(v_options, null) order by 1 loop
        perform _lock_model_host(v_host);
    end loop;
    if not found then
        perform _refuse((_residency_fault(v_options, null, null, _now())).reason, 'CO060');
    end if;
    return query select (m).* from _sites(v_options, null) order by (m).host, (m).id;
end $$;

create or replace function unload_model(model text, host text default null)
returns table (on_host text, status text, details jsonb)
language plpgsql security definer set search_path from current as $$
declare
    m _model;
begin
    for m in select * from _locked_copies(model, host) loop
        if not m.pinned then
            perform _retire_model(m, _now(), 'requested');
        end if;
        on_host := m.host;
        status := case when m.control = 'advisory' then 'advisory' when m.pinned then 'pinned'
            else (select _model.state from _model where _model.id = m.id) end;
        details := jsonb_build_object('runtime', m.runtime);
        return next;
    end loop;
end $$;
comment on function unload_model is
    'Unloads a model, on one host or on all, once its calls have ended. A pinned or advisory one stays.';

create or replace function pin_model(model text, host text default null, pinned boolean default true)
returns table (on_host text, status text, details jsonb)
language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    v_fault _refusal;
    m _model;
begin
    for m in select * from _locked_copies(model, host) loop
        perform _check_not_remote(_model_host) from _model_host where _model_host.host = m.host;
        if pinned and not m.pinned then
            m.state := 'unloaded';  -- being loaded now does not show that it fits beside the other pins
            v_fault := _site_fault((select _model_host from _model_host where _model_host.host = m.host), m,
                jsonb_build_object('model', model), null, _now());
            perform _refuse(v_fault.reason, 'CO061') where v_fault.gate = 'model_too_large';
        end if;
        update _model set pinned = pinned where _model.id = m.id and _model.pinned <> pinned;
        on_host := m.host;
        status := case when pinned then 'pinned' else 'unpinned' end;
        details := jsonb_build_object('runtime', m.runtime);
        if found then
            m.request_id := null;
            perform _log_model(m, _now(), status, 'requested'), _wake_agent(m.host);
        end if;
        return next;
    end loop;
end $$;
comment on function pin_model is
    'Has a model loaded and kept, on one host or on all. With pinned => false it can be evicted again.';

create or replace function extend_model(model text, keep_alive text, host text default null)
returns table (on_host text, status text, details jsonb)
language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    v_seconds double precision := _checked_keep_alive('keep_alive', to_jsonb(keep_alive));
    v_until timestamptz;
    m _model;
begin
    for m in select * from _locked_copies(model, host) loop
        v_until := _kept_until(_now(), v_seconds);
        on_host := m.host;
        status := 'not_loaded';
        details := jsonb_build_object('runtime', m.runtime);
        if m.state in ('ready', 'checking') then
            update _model set keep_alive = v_seconds, extended_until = v_until, expires_at = v_until
            where _model.id = m.id;
            status := 'extended';
            details := details || jsonb_build_object('expires_at', nullif(v_until, 'infinity'));
            m.request_id := null;
            perform _log_model(m, _now(), 'extended', null, details - 'runtime'), _wake_agent(m.host);
        end if;
        return next;
    end loop;
end $$;
comment on function extend_model is
    'Sets when a loaded model expires, counted from now, which may be sooner than before. Negative: never.';

create or replace function report_runtime_failure(
    id bigint, token bigint, error text default null, out status text, out details jsonb
) language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    m _model := _leased_copy(id, token);
begin
    details := '{}';
    status := case when m.id is null then 'lease_lost' else 'checking' end;
    if m.kind = 'remote' then
        perform _hold_runtime(m, _now() + interval '5 seconds')  -- but not on a workspace's word
        from _lease s where s.id = id and (s.options ? 'metered' or not _is_workspace(s.options ->> 'tenant'));
    elsif m.state = 'ready' then
        perform _move_model(m.id, 'checking', _now(), 'check_started', 'reported', id,
            jsonb_build_object('error', left(error, 4000)));
    end if;
end $$;
comment on function report_runtime_failure is
    'For a lease holder whose runtime broke off: the model takes no new calls until its agent has looked, or if it is remote for 5 s.';

create or replace function plan_model(
    model text default null, host text default null, memory text default null
) returns table (on_host text, plan jsonb, details jsonb)
language plpgsql stable security definer set search_path from current as $$
declare
    v_options jsonb := _checked_options('ticket', jsonb_build_object(
        'model', _served_name(model), 'model_host', host, 'memory', memory));
    v_fault _refusal := _residency_fault(v_options, host, null, _now());
    v_residents jsonb;
    v_request jsonb;
    v record;
begin
    if not _needs_memory(v_options) then
        perform _refuse('name a model, an amount of memory, or both');
    elsif v_fault.gate in ('unknown_model', 'unknown_host') then
        perform _refuse(v_fault.reason, case when model is null then 'CO064' else 'CO060' end);
    end if;
    for v in select * from _sites(v_options, host) order by (model_host).host, (m).id loop
        v_residents := _pinned_unless(_residents(null, null, v.model_host, v.m, _now()), '{leaving,idle}');
        v_request := _plan_request(v.model_host, v.m, v_options, _now());
        on_host := (v.model_host).host;
        plan := _explained(_plan_for_host(v.model_host, v_residents, v_request), v_residents, v_request);
        details := jsonb_strip_nulls(jsonb_build_object(
            'runtime', (v.m).runtime, 'state', (v.m).state,
            'fault', (_site_fault(v.model_host, v.m, v_options, null, _now())).reason));
        return next;
    end loop;
end $$;
comment on function plan_model is
    'What each host would evict now for a model or for plain bytes, and why the rest stays. Changes nothing.';

create or replace function describe_model(inout model text, out placement jsonb, out available boolean, out loaded boolean,
    out fallbacks text[], out details jsonb
) returns setof record language plpgsql stable security definer set search_path from current as $$
declare
    v_name text := _served_name(model);
    v_fallbacks text[] := coalesce((_model_terms(v_name)).fallbacks, '{}');
begin
    return query
    select v_name, _placement_on(m, _model_name),
        m.down is null and not _model_host.closing and _model_host.expires_at > _now() and not (m.kind = 'remote' and (
            (m.held_until > _now()) is true
            or exists (select from _resource where name in (m.host, 'inference') and state <> 'available'))),
        m.state in ('ready', 'checking', 'draining'), v_fallbacks, '{}'::jsonb
    from _model_name join _model m on m.id = _model_name.model_id join _model_host on _model_host.host = m.host
    where _model_name.name = v_name order by 3 desc, 4 desc, m.id;
    if not found and v_fallbacks = '{}' then
        perform _refuse(format('unknown model %s: no host serves it', _quoted(v_name)), 'CO060');
    elsif not found then
        return query select v_name, null::jsonb, false, false, v_fallbacks, '{}'::jsonb;
    end if;
end $$;
comment on function describe_model is
    'For the gateway: each copy of a model, the available ones first, and what to fall back to. It takes no lease.';

create or replace function drop_model_host(host text) returns void
language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    v_model_host _model_host := _lock_model_host(host);
begin
    perform _check_not_remote(v_model_host);
    if v_model_host.host is null then
        perform _refuse(format('unknown host %s', _quoted(host)), 'CO064');
    elsif v_model_host.expires_at > _now() or exists (select from _memory_use where _memory_use.host = host) then
        perform _refuse(format('host %s has an agent or leases: stop them first', _quoted(host)), 'CO065');
    end if;
    delete from _model m where m.host = host;
    delete from _memory_claim claim where claim.host = host;
    delete from _model_host where _model_host.host = host;
    perform _log_host(host, _now(), 'host_dropped', '{}');
end $$;
comment on function drop_model_host is 'Forgets a host that is gone for good, and its models. Its events stay.';
