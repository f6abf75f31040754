-- What a host's agent calls. It says what its runtimes offer and what has happened, and is told the
-- state that each model should be in. Every call can be repeated.

create or replace function _checked_size(p_what text, p_size jsonb) returns bigint
language plpgsql as $$
begin
    if _residency_option_fault('size', p_size) is not null then
        perform _refuse(format('%s %s, not %s',
            p_what, _residency_option_fault('size', p_size), coalesce(left(p_size::text, 80), 'null')));
    end if;
    return _bytes(p_size);
end $$;

create or replace function _checked_keep_alive(p_what text, p_value jsonb) returns double precision
language plpgsql as $$
begin
    if _residency_option_fault('keep_alive', p_value) is not null then
        perform _refuse(format('%s %s, not %s',
            p_what, _residency_option_fault('keep_alive', p_value), coalesce(left(p_value::text, 80), 'null')));
    end if;
    return _keep_alive(p_value);
end $$;

create or replace function register_model_host(
    host text, owner text, memory text, max_loaded integer default null, max_wait interval default null,
    min_dwell interval default null, anti_thrash interval default null, lease_ttl interval default null,
    out token bigint, out details jsonb
) language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    v_budget bigint := _checked_size('memory', to_jsonb(memory));
    v_now timestamptz;
    v_model_host _model_host;
begin
    perform _check_name('host', host), _check_name('owner', owner), _check_at_least('max_loaded', max_loaded, 1),
        _check_at_least('max_wait', max_wait, '0'), _check_at_least('min_dwell', min_dwell, '0'),
        _check_at_least('anti_thrash', anti_thrash, '0'), _check_at_least('lease_ttl', lease_ttl, '1 millisecond');
    perform _inference_resource();  -- so that it can be tuned before the first call
    insert into _model_host (host, budget, max_wait, token, ttl, expires_at)
    values (host, v_budget, '0', 0, '0', '-infinity') on conflict do nothing;
    v_model_host := _lock_model_host(host);
    v_now := _now();
    perform _check_not_remote(v_model_host);
    if v_model_host.expires_at > v_now and v_model_host.owner <> owner then
        perform _refuse(format('host %s already has an agent, %s', _quoted(host), _quoted(v_model_host.owner)), 'CO065');
    end if;
    token := greatest(v_model_host.token + 1, (extract(epoch from v_now) * 1000000)::bigint);
    lease_ttl := coalesce(lease_ttl, '15 seconds');
    update _model_host set
        budget = v_budget, max_loaded = max_loaded, max_wait = coalesce(max_wait, '30 seconds'),
        min_dwell = min_dwell, anti_thrash = anti_thrash, owner = owner, token = token, ttl = lease_ttl,
        expires_at = v_now + lease_ttl, closing = false
    where _model_host.host = host;
    perform _log_host(host, v_now, 'host_started', jsonb_build_object('owner', owner, 'budget', v_budget));
    -- Nothing is known of what the last agent left, and its failures say nothing of this one's settings.
    perform _move_model(m.id, 'checking', v_now, 'check_started', 'new_agent', null)
    from _model m where m.host = host and m.state = 'ready';
    update _model m set failures = 0, retry_at = null, down = null where m.host = host;
    details := '{}';
end $$;
comment on function register_model_host is
    'Makes the caller the one agent of a host, sets the host''s limits, and returns its fencing token.';

create or replace function _declare_model(p_host text, p_runtime jsonb, p_model jsonb, p_now timestamptz)
returns bigint language plpgsql as $$
declare
    v_name text := p_model ->> 'name';
    v_names jsonb := coalesce(p_model -> 'names', jsonb_build_object(v_name, v_name));
    v_pinned boolean := coalesce((p_model ->> 'pinned')::boolean, false);
    v_taken text[];
    v_old _model;
    m _model;
begin
    perform _check_name('a model''s name', v_name), _check_name('url', coalesce(p_model ->> 'url', '-')),
        _check_at_least('parallel', (p_model ->> 'parallel')::integer, 1);
    perform _check_name('a model''s name', key), _check_name('a model''s name', value) from jsonb_each_text(v_names);
    if nullif(p_model -> 'details', 'null') @? 'strict $ ? (@.type() != "object" || exists (@.* ? (@.type() != "object")))' then
        perform _refuse(format('the details of model %s must be an object for each of its names', _quoted(v_name)));
    end if;
    select * into v_old from _model where host = p_host and runtime = p_runtime ->> 'name' and model = v_name;
    insert into _model (
        host, runtime, model, kind, control, url, bytes, parallel, priority, reserved, default_keep_alive,
        declared_pinned, pinned, changed_at)
    values (
        p_host, p_runtime ->> 'name', v_name, p_runtime ->> 'kind', p_runtime ->> 'control', p_model ->> 'url',
        greatest(_checked_size(format('the memory of model %s', _quoted(v_name)), p_model -> 'memory'),
            (p_model ->> 'seen_bytes')::bigint),
        coalesce((p_model ->> 'parallel')::integer, 1), coalesce((p_model ->> 'priority')::integer, 10),
        coalesce((p_model ->> 'reserved')::boolean, false),
        _checked_keep_alive(format('the keep_alive of model %s', _quoted(v_name)),
            coalesce(nullif(p_model -> 'keep_alive', 'null'), '300')),
        v_pinned, v_pinned, p_now)
    on conflict (host, runtime, model) do update set
        kind = excluded.kind, control = excluded.control, url = excluded.url, bytes = excluded.bytes,
        parallel = excluded.parallel, priority = excluded.priority, reserved = excluded.reserved,
        default_keep_alive = excluded.default_keep_alive, declared = true, declared_pinned = v_pinned,
        -- A pin set by hand stands until the declaration changes.
        pinned = case when _model.declared_pinned = v_pinned then _model.pinned else v_pinned end
    returning * into m;
    m.request_id := null;
    perform _log_model(m, p_now, case when m.pinned then 'pinned' else 'unpinned' end, 'declared')
    where m.pinned <> coalesce(v_old.pinned, false);
    perform _log_model(m, p_now, case when m.reserved then 'reserved' else 'unreserved' end, 'declared')
    where m.reserved <> coalesce(v_old.reserved, false);
    if m.kind <> 'remote' then  -- no host may draw a provider's prompts to itself
        v_taken := array(
            select given from jsonb_object_keys(v_names) given
            join _model_name on _model_name.key = _model_key(given)
            join _model other on other.id = _model_name.model_id and other.kind = 'remote');
        perform _log_model(m, p_now, 'name_taken', null, jsonb_build_object('names', v_taken)) where v_taken <> '{}';
        v_names := v_names - v_taken;
    end if;
    delete from _model_name where model_id = m.id and not v_names ? name;
    insert into _model_name
    select key, m.id, value, _model_key(key), nullif(p_model -> 'details' -> key, '{}') from jsonb_each_text(v_names)
    on conflict (name, model_id) do update set runtime_model = excluded.runtime_model, details = excluded.details
        where (_model_name.runtime_model, _model_name.details) is distinct from (excluded.runtime_model, excluded.details);
    return m.id;
end $$;

-- A runtime without `models` could not be asked, and keeps those that it had.
create or replace function _declare_runtimes(p_host text, p_runtimes jsonb, p_now timestamptz)
returns void language plpgsql as $$
declare
    v_kept bigint[] := '{}';
    v_runtime jsonb;
    v_down text;
begin
    for v_runtime in select * from jsonb_array_elements(p_runtimes) loop
        perform _check_name('a runtime''s name', v_runtime ->> 'name'), _check_name('kind', v_runtime ->> 'kind');
        if (v_runtime ->> 'control' in ('full', 'keep-alive', 'advisory')) is not true then
            perform _refuse('a runtime''s control must be full, keep-alive or advisory');
        elsif v_runtime ->> 'kind' = 'remote' then
            perform _refuse('only an admin declares a remote runtime, with `coordinator apply`', 'CO051');
        elsif exists (select from _runtime where _key_variable(name) = _key_variable(v_runtime ->> 'name')) then
            perform _refuse(format('runtime %s would be sent the key of the remote runtime of that name: choose another',
                _quoted(v_runtime ->> 'name')), 'CO051');
        elsif jsonb_typeof(v_runtime -> 'models') = 'array' then
            v_kept := v_kept || array(
                select _declare_model(p_host, v_runtime, model, p_now)
                from jsonb_array_elements(v_runtime -> 'models') model);
        else
            v_kept := v_kept || array(
                select id from _model where host = p_host and runtime = v_runtime ->> 'name' and declared);
        end if;
        v_down := left(v_runtime ->> 'error', 1000);
        update _model set down = v_down
        where host = p_host and runtime = v_runtime ->> 'name' and (down is null) <> (v_down is null);
        if found then
            perform _log_host(p_host, p_now, case when v_down is null then 'runtime_up' else 'runtime_down' end,
                jsonb_build_object('error', v_down), v_runtime ->> 'name');
        end if;
    end loop;
    with removed as (
        update _model set declared = false, pinned = false, declared_pinned = false, reserved = false
        where host = p_host and id <> all(v_kept) returning id)
    delete from _model_name where model_id in (select id from removed);
end $$;

-- A report is {id, serial, is}, where `is` says what the agent found: resident, gone or failed.
create or replace function _hear_report(p_host text, p_report jsonb, p_now timestamptz) returns void
language plpgsql as $$
declare
    v_is text := p_report ->> 'is';
    v_details jsonb := jsonb_build_object(
        'error', left(p_report ->> 'error', 4000), 'exit_code', p_report -> 'exit_code');
    m _model;
begin
    select * into m from _model
    where host = p_host and id = (p_report -> 'id')::bigint and serial = (p_report -> 'serial')::bigint;
    if not found then
        return;
    elsif v_is = 'resident' and m.state = 'checking' then
        perform _move_model(m.id, 'ready', p_now, 'checked', null, m.request_id);
    elsif v_is = 'resident' and m.state in ('loading', 'unloaded') then
        update _model set
            ready_at = p_now, keep_alive = default_keep_alive, extended_until = null,
            expires_at = _kept_until(p_now, default_keep_alive), failures = 0, retry_at = null, error = null,
            load_time = case when state = 'loading' then p_now - changed_at else load_time end
        where id = m.id;
        if m.state = 'loading' then
            perform _move_model(m.id, 'ready', p_now, 'loaded', m.reason, m.request_id,
                jsonb_build_object('seconds', _seconds(p_now - m.changed_at)));
        else
            perform _move_model(m.id, 'ready', p_now, 'found', null, null);
        end if;
    elsif v_is = 'failed' and m.state = 'loading' then
        update _model set
            failures = least(failures + 1, 1000000), failed_at = p_now, error = v_details ->> 'error',
            retry_at = p_now + interval '1 second' * least(2 ^ least(failures, 6), 60)
        where id = m.id returning * into m;
        perform _log_model(m, p_now, 'load_failed', coalesce(p_report ->> 'reason', 'error'),
            v_details || jsonb_build_object('retry_at', m.retry_at));
        perform _move_model(m.id, 'unloading', p_now, 'unload_started', 'load_failed', m.request_id);
    elsif v_is = 'failed' and m.state = 'unloading' then
        perform _log_model(m, p_now, 'unload_failed', m.reason, v_details);
    elsif v_is = 'gone' and m.state = 'unloading' then
        update _model set evicted_at = p_now where id = m.id and reason = 'evicted';
        perform _move_model(m.id, 'unloaded', p_now, 'unloaded', m.reason, m.request_id);
    elsif v_is = 'gone' and m.state in ('ready', 'checking', 'draining') then
        if m.control = 'full' or m.down is not null or _calls_on(m.id) = 0 then
            perform _move_model(m.id, 'unloaded', p_now, 'unloaded', 'runner_exit', null, v_details);
        elsif m.state = 'checking' then
            -- A shared daemon loads it again for whoever holds a lease, so its memory stays counted.
            perform _move_model(m.id, 'ready', p_now, 'checked', null, m.request_id);
        end if;
    end if;
end $$;

-- What time and settings ask of a host when no request does.
create or replace function _tend_host(p_model_host _model_host, p_now timestamptz) returns void
language plpgsql as $$
declare
    v_plan jsonb;
    m _model;
begin
    perform _move_model(id, 'unloaded', p_now, 'unloaded', 'removed', null) from _model
    where host = p_model_host.host and not declared and control = 'advisory' and state <> 'unloaded';
    delete from _model where host = p_model_host.host and not declared and state = 'unloaded' and _calls_on(id) = 0;
    for m in select * from _model where host = p_model_host.host and state not in ('unloaded', 'unloading') loop
        if m.state = 'draining' then
            perform _retire_model(m, p_now, m.reason);
        elsif p_model_host.closing or not m.declared then
            perform _retire_model(m, p_now, case when p_model_host.closing then 'shutdown' else 'removed' end);
        elsif m.state = 'ready' and m.expires_at <= p_now and not m.pinned and _calls_on(m.id) = 0
            and not exists (select from _waiting_for(m, p_now))
        then
            perform _retire_model(m, p_now, 'expired');
        end if;
    end loop;

    -- Pinned models are loaded unasked. The last round, with no model, trims a host that is over its
    -- limits because a model was loaded from outside or has proved larger.
    for m in
        select * from _model
        where host = p_model_host.host and pinned and state = 'unloaded' and down is null and not p_model_host.closing
            and (retry_at > p_now) is not true
        union all
        select (null::_model).* from _model where host = p_model_host.host and state <> 'unloaded'
        having count(*) filter (where control <> 'advisory') > p_model_host.max_loaded or sum(bytes) + (
            select coalesce(sum(bytes), 0) from _memory_use
            where host = p_model_host.host and ended_at is null) > p_model_host.budget
    loop
        v_plan := _plan_for_host(
            p_model_host, _pinned_unless(_residents(null, null, p_model_host, m, p_now), '{leaving,idle}'),
            _plan_request(p_model_host, m, '{}', p_now));
        continue when v_plan ->> 'status' = 'refuse';
        perform _retire_model(_model, p_now, case when m.id is null then 'over_budget' else 'evicted' end, null,
            jsonb_build_object('for', m.model))
        from _model where id = any(_victims(v_plan));
        if m.id is not null and v_plan -> 'evict' = '[]' then
            perform _move_model(m.id, 'loading', p_now, 'load_started', 'pinned', null);
        end if;
    end loop;
end $$;

create or replace function sync_model_host(
    host text, token bigint, runtimes jsonb default null, reports jsonb default '[]',
    state text default 'running', out models jsonb, out details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_model_host _model_host := _lock_model_host(host);
    v_now timestamptz := _now();
    v_changed boolean := runtimes is not null or reports <> '[]' or state <> 'running';
begin
    perform _check_not_remote(v_model_host);
    if v_model_host.token is distinct from token or (v_model_host.owner is null and state <> 'stopped') then
        perform _refuse(format('lease lost: token %s does not hold host %s', token, _quoted(host)), 'CO002');
    elsif (state in ('running', 'closing', 'stopped')) is not true then
        perform _refuse(format('state must be running, closing or stopped, not %s', _quoted(state)));
    elsif jsonb_typeof(runtimes) <> 'array' or jsonb_typeof(reports) <> 'array' then
        perform _refuse('runtimes and reports must be JSON arrays');
    end if;
    perform _log_host(host, v_now, 'host_closing', '{}') where state <> 'running' and not v_model_host.closing;
    perform _log_host(host, v_now, 'host_stopped', '{}') where state = 'stopped' and v_model_host.owner is not null;
    update _model_host set
        closing = state <> 'running', owner = case when state <> 'stopped' then _model_host.owner end,
        expires_at = v_now + case when state = 'stopped' then '0' else _model_host.ttl end
    where _model_host.host = host returning * into v_model_host;
    if runtimes is not null then
        perform _declare_runtimes(host, runtimes, v_now);
    end if;
    perform _hear_report(host, report, v_now) from jsonb_array_elements(reports) report;
    perform _tend_host(v_model_host, v_now);
    if v_changed then
        perform _serve_waiting(host);
    end if;
    select coalesce(jsonb_agg(jsonb_build_object(
        'id', m.id, 'runtime', m.runtime, 'model', m.model, 'state', m.state, 'serial', m.serial,
        'reason', m.reason) order by m.id), '[]')
    into models from _model m where m.host = host;
    details := '{}';
end $$;
comment on function sync_model_host is
    'The agent''s heartbeat: declares models, reports loads and unloads, and returns each model''s state.';
