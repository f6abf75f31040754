-- What a request needs of a host, decided from the host's present state. Nothing here writes.
--
-- A request takes a ready copy of its model if one has a free place. Otherwise the planner is asked
-- twice for each host. First only idle models may go. If that is not enough, so may models that are
-- busy or wanted but must yield, because the request outranks their work or has waited for max_wait.
-- The request then claims the host: those models take no new calls, and go once they are idle.

create or replace function _memory_of(p_options jsonb) returns bigint
language sql immutable as $$ select coalesce(_bytes(p_options -> 'memory'), 0) $$;

-- The one host that will do, if the request has one. Plain bytes are on the caller's own.
create or replace function _wanted_host(p_options jsonb, p_host text) returns text
language sql immutable
as $$ select case when p_options ? 'memory' then p_host else p_options ->> 'model_host' end $$;

-- Where a request could go: each copy of its model, or each host if it asks for plain bytes alone.
create or replace function _sites(p_options jsonb, p_host text) returns table (model_host _model_host, m _model)
language sql stable as $$
    select model_host, m from _model_name
    join _model m on m.id = _model_name.model_id
    join _model_host model_host on model_host.host = m.host
    where _model_name.name = p_options ->> 'model' and (m.host = _wanted_host(p_options, p_host)) is not false
    union all
    select model_host, null from _model_host model_host
    where not p_options ? 'model' and (model_host.host = p_host) is not false and not _is_remote(model_host)
$$;

-- The models for which room is kept, whether they are loaded or not.
create or replace function _kept_models(p_host text, p_options jsonb) returns setof _model
language sql stable as $$
    select * from _model m
    where m.host = p_host and (m.pinned or m.reserved or (p_options ? 'reserve_models' and exists (
        select from _model_name where _model_name.model_id = m.id and p_options -> 'reserve_models' ? _model_name.name)))
$$;

-- The most bytes that m and the request could get once all else that can go has gone. -1: the models
-- that stay use up max_loaded.
create or replace function _most_room(p_model_host _model_host, m _model, p_options jsonb) returns numeric
language plpgsql stable as $$
begin
    return (
        select case when m.control <> 'advisory'
            and count(*) filter (where control <> 'advisory') >= p_model_host.max_loaded
            then -1 else greatest(p_model_host.budget - coalesce(sum(bytes), 0), 0) end
        from _model other
        where other.host = p_model_host.host and other.id is distinct from m.id and (
            (other.control = 'advisory' and other.state <> 'unloaded')
            or other.id = any(array(select id from _kept_models(p_model_host.host, p_options)))));
end $$;

create or replace function _held_reason(m _model) returns text
language sql stable as $$
    select format('runtime %s%s is held until %s, since it refused a call, has no quota left or was out of reach',
        _quoted(m.runtime), case when m.kind <> 'remote' then ' on host ' || _quoted(m.host) end,
        date_trunc('second', m.held_until))
$$;

-- Why waiting for this site will not help, if it will not. `gate` is the cause that a ticket ends with.
create or replace function _site_fault(
    p_model_host _model_host, m _model, p_options jsonb, p_queued_at timestamptz, p_now timestamptz
) returns _refusal language plpgsql stable as $$
declare
    v_needed bigint := coalesce(m.bytes, 0) + _memory_of(p_options);
    v_room numeric;
begin
    if m.state is distinct from 'ready' or p_options ? 'memory' then
        v_room := _most_room(p_model_host, m, p_options);
    end if;
    if v_needed > v_room then
        return row('model_too_large', 'lane', format('%s can never fit on host %s: %s',
            case when m.id is null then 'the memory asked for' else 'model ' || _quoted(p_options ->> 'model') end,
            _quoted(p_model_host.host),
            case when v_room < 0 then format('pinned and reserved models take all %s places', p_model_host.max_loaded)
                else format('it needs %s, and the budget is %s%s', _size_text(v_needed), _size_text(p_model_host.budget),
                    ', of which pinned, reserved and advisory models take '
                        || _size_text(nullif(p_model_host.budget - v_room, 0))) end), null)::_refusal;
    elsif m.id is null then
        return null;
    elsif p_model_host.closing or p_model_host.expires_at <= p_now or m.down is not null then
        return row('runtime_unavailable', 'lane', format('model %s is unavailable: %s',
            _quoted(p_options ->> 'model'), case
                when p_model_host.expires_at <= p_now then format('no agent runs on host %s', _quoted(p_model_host.host))
                when p_model_host.closing then format('host %s is shutting down', _quoted(p_model_host.host))
                else format('runtime %s on host %s does not answer: %s', _quoted(m.runtime), _quoted(p_model_host.host),
                    m.down) end), null)::_refusal;
    elsif m.state in ('unloaded', 'unloading') and (m.retry_at > p_now or m.failed_at > p_queued_at) then
        return row('model_load_failed', 'lane', format('model %s failed to load on host %s: %s',
            _quoted(p_options ->> 'model'), _quoted(p_model_host.host), m.error), m.retry_at)::_refusal;
    elsif m.held_until > p_now and p_options ? 'impatient' then
        return row('runtime_unavailable', 'lane', _held_reason(m), m.held_until)::_refusal;
    elsif m.kind = 'remote' and p_options ? 'impatient' and _is_slowed(m, p_now) then
        return row('runtime_unavailable', 'lane', format(
            'runtime %s is held to a low rate, since it refused calls or has little quota left', _quoted(m.runtime)), null)::_refusal;
    end if;
    return null;
end $$;

-- Null if any site is sound. Otherwise the fault that is likeliest to pass.
create or replace function _residency_fault(
    p_options jsonb, p_host text, p_queued_at timestamptz, p_now timestamptz
) returns _refusal language plpgsql stable as $$
declare
    v_host text := _wanted_host(p_options, p_host);
    v_mildest _refusal;
    v_fault _refusal;
    v record;
begin
    for v in select * from _sites(p_options, p_host) loop
        v_fault := _site_fault(v.model_host, v.m, p_options, p_queued_at, p_now);
        if v_fault.gate is null then
            return null;
        elsif v_mildest.gate is null or v_mildest.gate = 'model_too_large' then
            v_mildest := v_fault;
        end if;
    end loop;
    return case
        when v_mildest.gate is not null then v_mildest
        when p_options ? 'model' then row('unknown_model', 'lane', format('unknown model %s: %s',
            _quoted(p_options ->> 'model'), case when v_host is null then 'no host serves it'
                else format('host %s does not serve it', _quoted(v_host)) end), null)::_refusal
        else row('unknown_host', 'lane', format('%s a memory budget: start `coordinator host` there',
            case when v_host is null then 'no host has' else format('host %s does not have', _quoted(v_host)) end),
            null)::_refusal end;
end $$;

-- More urgent, and not merely older or merely of a higher priority that aging has made up for.
create or replace function _outranks(
    r _resource, p_static bigint, p_at timestamptz, p_other_static bigint, p_other_at timestamptz
) returns boolean language sql immutable as $$
    select p_static > p_other_static
        and _rank(p_static, p_at, r.aging) < _rank(p_other_static, p_other_at, r.aging)
$$;

-- The claims on a host that w must respect. A claim lapses unless its request goes on asking.
create or replace function _claims_ahead(r _resource, w _waiting, p_host text, p_now timestamptz)
returns setof _memory_claim language sql stable as $$
    select * from _memory_claim claim
    where claim.host = p_host and claim.request_id is distinct from w.id and claim.expires_at > p_now
        and not _outranks(r, _static_priority(r, w.options), w.queued_at, claim.static, claim.queued_at)
        and exists (select from _waiting where _waiting.id = claim.request_id and _waiting.parked is null offset 0)
$$;

-- The loaded copy with the most room for w, if any has room.
create or replace function _ready_copy(r _resource, w _waiting, p_host text, p_now timestamptz)
returns _model language plpgsql stable as $$
begin
    return (
        select m from _model_name
        join _model m on m.id = _model_name.model_id
        join _model_host on _model_host.host = m.host
        cross join lateral (
            select count(*) as calls from _memory_use where model_id = m.id and ended_at is null) used
        where _model_name.name = w.options ->> 'model' and (m.host = _wanted_host(w.options, p_host)) is not false
            and m.state = 'ready' and m.down is null and _model_host.expires_at > p_now and not _model_host.closing
            and used.calls < m.parallel and (m.held_until > p_now) is not true
            and not exists (select from _claims_ahead(r, w, m.host, p_now) claim where m.id = any(claim.draining))
        order by used.calls::numeric / m.parallel, m.host = p_host desc, m.id limit 1);
end $$;

-- The heads of the lanes that wait for a model. If it has stood idle for two seconds all the same,
-- something else holds them, and they do not count.
create or replace function _waiting_for(m _model, p_now timestamptz)
returns table (static bigint, head_at timestamptz, head_id bigint) language sql stable as $$
    select n.static, n.head_at, n.head_id from _model_name, lateral (
        select * from _lane where shape ->> 'model' = _model_name.name offset 0) n
    where _model_name.model_id = m.id and n.head_id is not null and (n.shape ->> 'model_host' = m.host) is not false
        and (greatest(m.last_used_at, m.ready_at) > p_now - interval '2 seconds' or _calls_on(m.id) > 0)
$$;

-- When to make way for w: early enough for a call to end and m to load within max_wait. Time in which m
-- was being served does not count, or two old backlogs would swap after every call.
create or replace function _switch_at(p_model_host _model_host, m _model, w _waiting, p_run_time interval)
returns timestamptz language sql stable as $$
    select greatest(w.queued_at, w.ready_at, m.last_used_at) + p_model_host.max_wait
        - least(1.5 * (coalesce(m.load_time, '0') + p_run_time), p_model_host.max_wait / 2)
$$;

-- How p_resident stands towards w, which wants m.
create or replace function _model_standing(
    r _resource, w _waiting, p_model_host _model_host, m _model, p_resident _model, p_now timestamptz,
    out standing text, out yields_at timestamptz
) language plpgsql stable as $$
declare
    v_static bigint := _static_priority(r, w.options);
    v_rivals record;
begin
    standing := case
        when p_resident.state in ('draining', 'unloading') then 'leaving'
        when p_resident.state <> 'ready' then p_resident.state
        when p_resident.control = 'advisory' then 'advisory'
        when p_resident.down is not null or p_model_host.expires_at <= p_now then 'unreachable' end;
    if standing is not null then
        return;
    end if;
    select count(*) as count, bool_or(is_running) as any_running,
        bool_and(_outranks(r, v_static, w.queued_at, static, at)) as outranked,
        bool_and(is_behind or static <= v_static) as none_more_urgent,
        bool_and(is_behind or is_running) as all_behind
    into v_rivals from (
        select *, (_rank(v_static, w.queued_at, r.aging), w.queued_at, w.id)
            < (_rank(static, at, r.aging), at, id) as is_behind
        from (
            select static, queued_at as at, id, true as is_running from _memory_use
            where model_id = p_resident.id and ended_at is null
            union all
            select *, false from _waiting_for(p_resident, p_now)) work) rivals;
    if v_rivals.none_more_urgent and p_model_host.max_wait > '0' then
        -- A model is served for at least as long as it took to load.
        yields_at := greatest(
            _switch_at(p_model_host, m, w, p_resident.run_time),
                p_resident.ready_at + greatest(p_resident.load_time, '100 milliseconds'));
    end if;
    standing := case
        when v_rivals.count = 0 then 'idle'
        when w.id is not null and (
            v_rivals.outranked or yields_at <= p_now or (p_model_host.max_wait = '0' and v_rivals.all_behind))
            then 'yielding'
        when v_rivals.any_running then 'in_use'
        else 'wanted' end;
end $$;

create or replace function _ms(p_time timestamptz) returns numeric
language sql stable as $$ select extract(epoch from p_time) * 1000 $$;

-- The planner's residents, in a fixed order. Those that are leaving anyway are taken first. Once w's
-- _switch_at has come, dwell runs from loading, or steady use would keep a model for ever.
create or replace function _residents(r _resource, w _waiting, p_model_host _model_host, m _model, p_now timestamptz)
returns jsonb language plpgsql stable as $$
begin
    return coalesce((
        select jsonb_agg(jsonb_build_object(
            'id', resident.id, 'adapter_id', resident.runtime, 'model', resident.model, 'bytes', resident.bytes,
            'residency_control', resident.control, 'standing', stands.standing, 'yields_at', stands.yields_at,
            'priority', case when stands.standing = 'leaving' then -1e10 else resident.priority end,
            'last_used_at_ms', case
                when stands.standing = 'leaving' then 0
                when p_model_host.min_dwell > '0' and p_model_host.max_wait > '0'
                    and _switch_at(p_model_host, m, w, resident.run_time) <= p_now
                    then _ms(resident.ready_at)
                when _calls_on(resident.id) > 0 then _ms(p_now)
                else _ms(greatest(resident.last_used_at, resident.ready_at)) end) order by resident.runtime, resident.model)
        from _model resident, _model_standing(r, w, p_model_host, m, resident, p_now) stands
        where resident.host = p_model_host.host and resident.state <> 'unloaded'), '[]')
    || coalesce((
        select jsonb_agg(jsonb_build_object(
            'adapter_id', '', 'model', 'request ' || id, 'bytes', bytes, 'residency_control', 'advisory',
            'standing', 'in_use') order by id)
        from _memory_use where host = p_model_host.host and bytes > 0 and ended_at is null), '[]');
end $$;

create or replace function _plan_request(p_model_host _model_host, m _model, p_options jsonb, p_now timestamptz)
returns jsonb language plpgsql stable as $$
begin
    return jsonb_build_object(
        'adapter_id', coalesce(m.runtime, ''), 'model', coalesce(m.model, ''), 'bytes', coalesce(m.bytes, 0),
        'now_ms', _ms(p_now), 'min_dwell_ms', _seconds(p_model_host.min_dwell) * 1000,
        'anti_thrash_window_ms', _seconds(p_model_host.anti_thrash) * 1000,
        'recent_evictions', case
            when m.state = 'unloaded' and coalesce(p_model_host.anti_thrash, p_model_host.min_dwell) > '0'
            then jsonb_build_array(jsonb_build_object('evicted', m.model, 'at_ms', _ms(m.evicted_at))) end,
        'reservations', (
            select jsonb_agg(jsonb_build_object('adapter_id', runtime, 'model', model, 'bytes', bytes))
            from (
                select runtime, model, bytes from _kept_models(p_model_host.host, p_options)
                union all
                select '', '', _memory_of(p_options)) kept));
end $$;

create or replace function _pinned_unless(p_residents jsonb, p_standings text[]) returns jsonb
language sql immutable as $$
    select coalesce(jsonb_agg(
        resident || jsonb_build_object('pinned', resident ->> 'standing' <> all(p_standings)) order by nth), '[]')
    from jsonb_array_elements(p_residents) with ordinality given (resident, nth)
$$;

-- The same residents or needs, each of size 1 if it takes one of the max_loaded places.
create or replace function _as_places(p_items jsonb) returns jsonb
language sql immutable as $$
    select coalesce(jsonb_agg(item || jsonb_build_object('bytes', (
        item ->> 'adapter_id' <> '' and item ->> 'residency_control' is distinct from 'advisory')::integer)
        order by nth), '[]')
    from jsonb_array_elements(p_items) with ordinality given (item, nth)
$$;

-- A plan that keeps to both of a host's limits. Both plans take a prefix of one order, so the longer
-- list serves for both.
create or replace function _plan_for_host(p_model_host _model_host, p_residents jsonb, p_request jsonb)
returns jsonb language plpgsql stable as $$
declare
    v_plan jsonb := _plan_residency(p_model_host.budget, p_residents, p_request);
    v_by_count jsonb;
begin
    if p_model_host.max_loaded is null or v_plan ->> 'status' = 'refuse' then
        return v_plan;
    end if;
    v_by_count := _plan_residency(p_model_host.max_loaded, _as_places(p_residents),
        (_as_places(jsonb_build_array(p_request)) -> 0)
            || jsonb_build_object('reservations', _as_places(p_request -> 'reservations')));
    if v_by_count ->> 'status' = 'refuse'
        or jsonb_array_length(v_by_count -> 'evict') > jsonb_array_length(v_plan -> 'evict')
    then
        return v_plan || (v_by_count - 'required_bytes' - 'budget_bytes') || '{"limit": "max_loaded"}';
    end if;
    return v_plan;
end $$;

create or replace function _victims(p_plan jsonb) returns bigint[]
language sql immutable
as $$ select array(select (victim -> 'id')::bigint from jsonb_array_elements(p_plan -> 'evict') victim) $$;

-- What w needs of one host in order to get m, its plain bytes, or both.
create or replace function _step_on(r _resource, w _waiting, p_model_host _model_host, m _model, p_now timestamptz)
returns _memory_step language plpgsql stable as $$
declare
    v_step _memory_step := row('wait', p_model_host.host, m.id, '{}', 'memory', null, null);
    v_ahead bigint;
    v_residents jsonb;
    v_request jsonb;
    v_plan jsonb;
begin
    select request_id into v_ahead from _claims_ahead(r, w, p_model_host.host, p_now) where firm or w.options ? 'memory';
    if found then
        v_step.reason := format('the memory of host %s goes to request %s first', _quoted(p_model_host.host), v_ahead);
        return v_step;
    end if;
    v_residents := _residents(r, w, p_model_host, m, p_now);
    v_request := _plan_request(p_model_host, m, w.options, p_now);
    v_plan := _plan_for_host(p_model_host, _pinned_unless(v_residents, '{leaving,idle}'), v_request);
    if v_plan ->> 'status' = 'refuse' and v_residents @> '[{"standing": "yielding"}]' then
        v_plan := _plan_for_host(p_model_host, _pinned_unless(v_residents, '{leaving,idle,yielding}'), v_request);
    end if;

    if v_plan ->> 'status' = 'fits' then
        v_step.victims := _victims(v_plan);
        if v_step.victims = '{}' then
            v_step.action := case when m.state = 'unloaded' then 'load' else 'admit' end;
            v_step.gate := 'model_loading';
            v_step.reason := format('model %s is loading on host %s', _quoted(m.model), _quoted(p_model_host.host));
        else
            v_step.action := case when exists (select from unnest(v_step.victims) id where _calls_on(id) > 0)
                then 'drain' else 'evict' end;
            v_step.reason := format('it waits for %s to %s on host %s',
                (select string_agg(_quoted(victim ->> 'model'), ', ')
                 from jsonb_array_elements(v_plan -> 'evict') victim),
                case when v_step.action = 'drain' then 'finish its calls and unload' else 'unload' end,
                _quoted(p_model_host.host));
        end if;
    elsif v_plan ->> 'reason' = 'anti-thrash' then
        v_step.gate := 'anti_thrash';
        v_step.retry_at := m.evicted_at + coalesce(p_model_host.anti_thrash, p_model_host.min_dwell)
            + interval '1 millisecond';
        v_step.reason := format('model %s was evicted from host %s too recently to evict another',
            _quoted(m.model), _quoted(p_model_host.host));
    elsif coalesce(m.bytes, 0) + _memory_of(w.options) > _most_room(p_model_host, m, w.options) - (
        select sum(bytes) from _memory_use where host = p_model_host.host and ended_at is null)
    then
        v_step.action := 'queue';
        v_step.reason := format('it waits for other requests to release memory on host %s', _quoted(p_model_host.host));
    else
        select case when bool_or(kept = 'dwell') then 'dwell' else 'memory' end,
            format('the memory of host %s is taken by %s', _quoted(p_model_host.host), string_agg(format('%s (%s)',
                _quoted(resident ->> 'model'),
                replace(case when kept = 'pinned' then resident ->> 'standing' else coalesce(kept, 'idle') end,
                    '_', ' ')), ', ' order by place)),
            min((resident ->> 'yields_at')::timestamptz) filter (where resident ->> 'standing' <> 'yielding'),
            case when bool_or(resident ->> 'standing' = 'unreachable' and p_model_host.expires_at <= p_now)
                then 'fail' else 'wait' end
        into v_step.gate, v_step.reason, v_step.retry_at, v_step.action
        from _judged_residents(_pinned_unless(v_residents, '{leaving,idle,yielding}'), v_request);
    end if;
    return v_step;
end $$;

-- The best step over all hosts, for a request that no loaded copy can simply take.
create or replace function _next_memory_step(r _resource, w _waiting, p_host text, p_now timestamptz)
returns _memory_step language plpgsql stable as $$
declare
    v_actions text[] := '{admit,load,evict,drain,queue,wait,fail}';
    v_fallback _memory_step;  -- waiting for a copy that is loaded
    v_best _memory_step;
    v_step _memory_step;
    v record;
    v_model_host _model_host;
    m _model;
begin
    for v in
        select * from _sites(w.options, p_host) site
        where (_site_fault(site.model_host, site.m, w.options, case when w.task is null then w.queued_at end,
            p_now)).gate is null
        order by (site.m).state in ('loading', 'checking') desc, (site.m).state = 'ready' desc,
            exists (select from _memory_claim where host = (site.model_host).host and request_id = w.id) desc,
            (site.model_host).host = p_host desc, (site.m).id
    loop
        v_model_host := v.model_host;
        m := v.m;
        v_step := row('wait', v_model_host.host, m.id, '{}', 'model_loading',
            format('model %s is %s on host %s', _quoted(m.model), m.state, _quoted(v_model_host.host)), null);
        if m.state in ('loading', 'checking') then
            return v_step;  -- one load serves all who wait
        elsif m.state = 'ready' and exists (
            select from _claims_ahead(r, w, v_model_host.host, p_now) where m.id = any(draining))
        then
            v_step.gate := 'memory';
            v_step.reason := format('model %s is making way for another on host %s', _quoted(m.model),
                _quoted(v_model_host.host));
        elsif m.state = 'ready' and m.held_until > p_now then
            v_step.gate := 'backpressure';
            v_step.reason := _held_reason(m);
            v_step.retry_at := m.held_until;
            v_fallback := v_step;
        elsif m.state = 'ready' and _calls_on(m.id) >= m.parallel then
            v_step.gate := 'model_busy';
            v_step.reason := format('all %s places of model %s on host %s are in use',
                m.parallel, _quoted(m.model), _quoted(v_model_host.host));
            v_fallback := v_step;
        elsif m.id is null or m.state in ('ready', 'unloaded') then
            v_step := _step_on(r, w, v_model_host, m, p_now);
            -- A second copy takes free memory at once, an idle model's after max_wait, and no other.
            continue when v_fallback.action is not null and v_step.action <> 'load'
                and (v_step.action <> 'evict' or w.ready_at + v_model_host.max_wait > p_now);
        end if;
        if v_best.action is null or array_position(v_actions, v_step.action) < array_position(v_actions, v_best.action)
        then
            v_best := v_step;
        end if;
        exit when v_step.action in ('admit', 'load');
    end loop;
    return v_best;
end $$;

-- For choosing among workers: 0 if the bytes are free on the host, 1 if only idle models are in the
-- way, 2 if calls are, 3 if plain bytes are, and 4 if they can never fit.
create or replace function _memory_distance(p_shape jsonb, p_host text) returns integer
language plpgsql stable as $$
declare
    v record;
begin
    select * into v from _sites(p_shape, p_host) site
    where p_host is not null and (_site_fault(site.model_host, site.m, p_shape, null, _now())).gate is null limit 1;
    if not found then
        return 4;
    end if;
    return (
        select (needed + plain + loaded > budget)::integer + (needed + plain + busy > budget)::integer
            + (needed + plain > _most_room(v.model_host, v.m, p_shape))::integer
        from (select (v.model_host).budget, _memory_of(p_shape) + coalesce((v.m).bytes, 0) as needed) request,
            (select coalesce(sum(bytes), 0) as plain from _memory_use
             where host = p_host and ended_at is null) uses,
            (select coalesce(sum(bytes), 0) as loaded, coalesce(sum(bytes) filter (where _calls_on(id) > 0), 0) as busy
             from _model where host = p_host and state <> 'unloaded' and id is distinct from (v.m).id) models);
end $$;
