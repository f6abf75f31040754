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
create or replace function _sites(p_options jsonb, p_host text) returns table (h _model_host, m _model)
language sql stable as $$
    select h, m from _model_name n
    join _model m on m.id = n.model_id
    join _model_host h on h.host = m.host
    where n.name = p_options ->> 'model' and (m.host = _wanted_host(p_options, p_host)) is not false
    union all
    select h, null from _model_host h
    where not p_options ? 'model' and (h.host = p_host) is not false
$$;

-- The models for which room is kept, whether they are loaded or not.
create or replace function _kept_models(p_host text, p_options jsonb) returns setof _model
language sql stable as $$
    select * from _model k
    where k.host = p_host and (k.pinned or k.reserved or (p_options ? 'reserve_models' and exists (
        select from _model_name n where n.model_id = k.id and p_options -> 'reserve_models' ? n.name)))
$$;

-- The most bytes that m and the request could get once all else that can go has gone. -1: the models
-- that stay use up max_loaded.
create or replace function _most_room(h _model_host, m _model, p_options jsonb) returns numeric
language plpgsql stable as $$
begin
    return (
        select case when m.control <> 'advisory' and count(*) filter (where control <> 'advisory') >= h.max_loaded
            then -1 else greatest(h.budget - coalesce(sum(bytes), 0), 0) end
        from _model k
        where k.host = h.host and k.id is distinct from m.id and (
            (k.control = 'advisory' and k.state <> 'unloaded')
            or k.id = any(array(select id from _kept_models(h.host, p_options)))));
end $$;

-- Why waiting for this site will not help, if it will not. `gate` is the cause that a ticket ends with.
create or replace function _site_fault(
    h _model_host, m _model, p_options jsonb, p_queued_at timestamptz, p_now timestamptz
) returns _refusal language plpgsql stable as $$
declare
    v_needed bigint := coalesce(m.bytes, 0) + _memory_of(p_options);
    v_room numeric;
begin
    if m.state is distinct from 'ready' or p_options ? 'memory' then
        v_room := _most_room(h, m, p_options);
    end if;
    if v_needed > v_room then
        return row('model_too_large', 'lane', format('%s can never fit on host %s: %s',
            case when m.id is null then 'the memory asked for' else 'model ' || _quoted(p_options ->> 'model') end,
            _quoted(h.host),
            case when v_room < 0 then format('pinned and reserved models take all %s places', h.max_loaded)
                else format('it needs %s, and the budget is %s%s', _size_text(v_needed), _size_text(h.budget),
                    ', of which pinned, reserved and advisory models take '
                        || _size_text(nullif(h.budget - v_room, 0))) end), null)::_refusal;
    elsif m.id is null then
        return null;
    elsif h.closing or h.expires_at <= p_now or m.down is not null then
        return row('runtime_unavailable', 'lane', format('model %s is unavailable: %s',
            _quoted(p_options ->> 'model'), case
                when h.expires_at <= p_now then format('no agent runs on host %s', _quoted(h.host))
                when h.closing then format('host %s is shutting down', _quoted(h.host))
                else format('runtime %s on host %s does not answer: %s', _quoted(m.runtime), _quoted(h.host),
                    m.down) end), null)::_refusal;
    elsif m.state in ('unloaded', 'unloading') and (m.retry_at > p_now or m.failed_at > p_queued_at) then
        return row('model_load_failed', 'lane', format('model %s failed to load on host %s: %s',
            _quoted(p_options ->> 'model'), _quoted(h.host), m.error), m.retry_at)::_refusal;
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
        v_fault := _site_fault(v.h, v.m, p_options, p_queued_at, p_now);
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
    select * from _memory_claim c
    where c.host = p_host and c.request_id is distinct from w.id and c.expires_at > p_now
        and not _outranks(r, _static_priority(r, w.options), w.queued_at, c.static, c.queued_at)
        and exists (select from _waiting t where t.id = c.request_id and t.parked is null offset 0)
$$;

-- The loaded copy with the most room for w, if any has room.
create or replace function _ready_copy(r _resource, w _waiting, p_host text, p_now timestamptz)
returns _model language plpgsql stable as $$
begin
    return (
        select m from _model_name n
        join _model m on m.id = n.model_id
        join _model_host h on h.host = m.host
        cross join lateral (
            select count(*) as calls from _memory_use where model_id = m.id and ended_at is null) used
        where n.name = w.options ->> 'model' and (m.host = _wanted_host(w.options, p_host)) is not false
            and m.state = 'ready' and m.down is null and h.expires_at > p_now and not h.closing
            and used.calls < m.parallel
            and not exists (select from _claims_ahead(r, w, m.host, p_now) c where m.id = any(c.draining))
        order by used.calls::numeric / m.parallel, m.host = p_host desc, m.id limit 1);
end $$;

-- The heads of the lanes that wait for a model. If it has stood idle for two seconds all the same,
-- something else holds them, and they do not count.
create or replace function _waiting_for(m _model, p_now timestamptz)
returns table (static bigint, head_at timestamptz, head_id bigint) language sql stable as $$
    select q.static, q.head_at, q.head_id from _model_name n, lateral (
        select * from _lane where shape ->> 'model' = n.name offset 0) q
    where n.model_id = m.id and q.head_id is not null and (q.shape ->> 'model_host' = m.host) is not false
        and (greatest(m.last_used_at, m.ready_at) > p_now - interval '2 seconds' or _calls_on(m.id) > 0)
$$;

-- When w's turn comes: early enough for a call to end and m to load within max_wait. Time in which m
-- was being served does not count, or two old backlogs would swap after every call.
create or replace function _turn_at(h _model_host, m _model, w _waiting, p_run_time interval)
returns timestamptz language sql stable as $$
    select greatest(w.queued_at, w.ready_at, m.last_used_at) + h.max_wait
        - least(1.5 * (coalesce(m.load_time, '0') + p_run_time), h.max_wait / 2)
$$;

-- How resident v stands towards w, which wants m.
create or replace function _model_standing(
    r _resource, w _waiting, h _model_host, m _model, v _model, p_now timestamptz,
    out standing text, out yields_at timestamptz
) language plpgsql stable as $$
declare
    v_static bigint := _static_priority(r, w.options);
    v_rivals record;
begin
    standing := case
        when v.state in ('draining', 'unloading') then 'leaving'
        when v.state <> 'ready' then v.state
        when v.control = 'advisory' then 'advisory'
        when v.down is not null or h.expires_at <= p_now then 'unreachable' end;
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
            where model_id = v.id and ended_at is null
            union all
            select *, false from _waiting_for(v, p_now)) work) rivals;
    if v_rivals.none_more_urgent and h.max_wait > '0' then
        -- A model is served for at least as long as it took to load.
        yields_at := greatest(
            _turn_at(h, m, w, v.run_time), v.ready_at + greatest(v.load_time, '100 milliseconds'));
    end if;
    standing := case
        when v_rivals.count = 0 then 'idle'
        when w.id is not null and (
            v_rivals.outranked or yields_at <= p_now or (h.max_wait = '0' and v_rivals.all_behind))
            then 'yielding'
        when v_rivals.any_running then 'in_use'
        else 'wanted' end;
end $$;

create or replace function _ms(p_time timestamptz) returns numeric
language sql stable as $$ select extract(epoch from p_time) * 1000 $$;

-- The planner's residents, in a fixed order. Those that are leaving anyway are taken first. Once w's
-- turn has come, dwell runs from loading, or steady use would keep a model for ever.
create or replace function _residents(r _resource, w _waiting, h _model_host, m _model, p_now timestamptz)
returns jsonb language plpgsql stable as $$
begin
    return coalesce((
        select jsonb_agg(jsonb_build_object(
            'id', v.id, 'adapter_id', v.runtime, 'model', v.model, 'bytes', v.bytes,
            'residency_control', v.control, 'standing', s.standing, 'yields_at', s.yields_at,
            'priority', case when s.standing = 'leaving' then -1e10 else v.priority end,
            'last_used_at_ms', case
                when s.standing = 'leaving' then 0
                when h.min_dwell > '0' and h.max_wait > '0' and _turn_at(h, m, w, v.run_time) <= p_now
                    then _ms(v.ready_at)
                when _calls_on(v.id) > 0 then _ms(p_now)
                else _ms(greatest(v.last_used_at, v.ready_at)) end) order by v.runtime, v.model)
        from _model v, _model_standing(r, w, h, m, v, p_now) s
        where v.host = h.host and v.state <> 'unloaded'), '[]')
    || coalesce((
        select jsonb_agg(jsonb_build_object(
            'adapter_id', '', 'model', 'request ' || id, 'bytes', bytes, 'residency_control', 'advisory',
            'standing', 'in_use') order by id)
        from _memory_use where host = h.host and bytes > 0 and ended_at is null), '[]');
end $$;

create or replace function _plan_request(h _model_host, m _model, p_options jsonb, p_now timestamptz)
returns jsonb language plpgsql stable as $$
begin
    return jsonb_build_object(
        'adapter_id', coalesce(m.runtime, ''), 'model', coalesce(m.model, ''), 'bytes', coalesce(m.bytes, 0),
        'now_ms', _ms(p_now), 'min_dwell_ms', _seconds(h.min_dwell) * 1000,
        'anti_thrash_window_ms', _seconds(h.anti_thrash) * 1000,
        'recent_evictions', case when m.state = 'unloaded' and coalesce(h.anti_thrash, h.min_dwell) > '0'
            then jsonb_build_array(jsonb_build_object('evicted', m.model, 'at_ms', _ms(m.evicted_at))) end,
        'reservations', (
            select jsonb_agg(jsonb_build_object('adapter_id', runtime, 'model', model, 'bytes', bytes))
            from (
                select runtime, model, bytes from _kept_models(h.host, p_options)
                union all
                select '', '', _memory_of(p_options)) kept));
end $$;

create or replace function _pinned_unless(p_residents jsonb, p_standings text[]) returns jsonb
language sql immutable as $$
    select coalesce(jsonb_agg(
        resident || jsonb_build_object('pinned', resident ->> 'standing' <> all(p_standings)) order by n), '[]')
    from jsonb_array_elements(p_residents) with ordinality given (resident, n)
$$;

-- The same residents or needs, each of size 1 if it takes one of the max_loaded places.
create or replace function _as_places(p_items jsonb) returns jsonb
language sql immutable as $$
    select coalesce(jsonb_agg(item || jsonb_build_object('bytes', (
        item ->> 'adapter_id' <> '' and item ->> 'residency_control' is distinct from 'advisory')::integer)
        order by n), '[]')
    from jsonb_array_elements(p_items) with ordinality given (item, n)
$$;

-- A plan that keeps to both of a host's limits. Both plans take a prefix of one order, so the longer
-- list serves for both.
create or replace function _plan_for_host(h _model_host, p_residents jsonb, p_request jsonb)
returns jsonb language plpgsql stable as $$
declare
    v_plan jsonb := _plan_residency(h.budget, p_residents, p_request);
    v_by_count jsonb;
begin
    if h.max_loaded is null or v_plan ->> 'status' = 'refuse' then
        return v_plan;
    end if;
    v_by_count := _plan_residency(h.max_loaded, _as_places(p_residents),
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
create or replace function _step_on(r _resource, w _waiting, h _model_host, m _model, p_now timestamptz)
returns _memory_step language plpgsql stable as $$
declare
    s _memory_step := row('wait', h.host, m.id, '{}', 'memory', null, null);
    v_ahead bigint;
    v_residents jsonb;
    v_request jsonb;
    v_plan jsonb;
begin
    select request_id into v_ahead from _claims_ahead(r, w, h.host, p_now) where firm or w.options ? 'memory';
    if found then
        s.reason := format('the memory of host %s goes to request %s first', _quoted(h.host), v_ahead);
        return s;
    end if;
    v_residents := _residents(r, w, h, m, p_now);
    v_request := _plan_request(h, m, w.options, p_now);
    v_plan := _plan_for_host(h, _pinned_unless(v_residents, '{leaving,idle}'), v_request);
    if v_plan ->> 'status' = 'refuse' and v_residents @> '[{"standing": "yielding"}]' then
        v_plan := _plan_for_host(h, _pinned_unless(v_residents, '{leaving,idle,yielding}'), v_request);
    end if;

    if v_plan ->> 'status' = 'fits' then
        s.victims := _victims(v_plan);
        if s.victims = '{}' then
            s.action := case when m.state = 'unloaded' then 'load' else 'admit' end;
            s.gate := 'model_loading';
            s.reason := format('model %s is loading on host %s', _quoted(m.model), _quoted(h.host));
        else
            s.action := case when exists (select from unnest(s.victims) id where _calls_on(id) > 0)
                then 'drain' else 'evict' end;
            s.reason := format('it waits for %s to %s on host %s',
                (select string_agg(_quoted(victim ->> 'model'), ', ')
                 from jsonb_array_elements(v_plan -> 'evict') victim),
                case when s.action = 'drain' then 'finish its calls and unload' else 'unload' end,
                _quoted(h.host));
        end if;
    elsif v_plan ->> 'reason' = 'anti-thrash' then
        s.gate := 'anti_thrash';
        s.retry_at := m.evicted_at + coalesce(h.anti_thrash, h.min_dwell) + interval '1 millisecond';
        s.reason := format('model %s was evicted from host %s too recently to evict another',
            _quoted(m.model), _quoted(h.host));
    elsif coalesce(m.bytes, 0) + _memory_of(w.options) > _most_room(h, m, w.options) - (
        select sum(bytes) from _memory_use where host = h.host and ended_at is null)
    then
        s.action := 'queue';
        s.reason := format('it waits for other requests to release memory on host %s', _quoted(h.host));
    else
        select case when bool_or(kept = 'dwell') then 'dwell' else 'memory' end,
            format('the memory of host %s is taken by %s', _quoted(h.host), string_agg(format('%s (%s)',
                _quoted(resident ->> 'model'),
                replace(case when kept = 'pinned' then resident ->> 'standing' else coalesce(kept, 'idle') end,
                    '_', ' ')), ', ' order by place)),
            min((resident ->> 'yields_at')::timestamptz) filter (where resident ->> 'standing' <> 'yielding'),
            case when bool_or(resident ->> 'standing' = 'unreachable' and h.expires_at <= p_now)
                then 'fail' else 'wait' end
        into s.gate, s.reason, s.retry_at, s.action
        from _judged_residents(_pinned_unless(v_residents, '{leaving,idle,yielding}'), v_request);
    end if;
    return s;
end $$;

-- The best step over all hosts, for a request that no loaded copy can simply take.
create or replace function _next_memory_step(r _resource, w _waiting, p_host text, p_now timestamptz)
returns _memory_step language plpgsql stable as $$
declare
    v_actions text[] := '{admit,load,evict,drain,queue,wait,fail}';
    v_fallback _memory_step;  -- waiting for a copy that is loaded
    v_best _memory_step;
    s _memory_step;
    v record;
    h _model_host;
    m _model;
begin
    for v in
        select * from _sites(w.options, p_host) t
        where (_site_fault(t.h, t.m, w.options, case when w.task is null then w.queued_at end, p_now)).gate is null
        order by (t.m).state in ('loading', 'checking') desc, (t.m).state = 'ready' desc,
            exists (select from _memory_claim where host = (t.h).host and request_id = w.id) desc,
            (t.h).host = p_host desc, (t.m).id
    loop
        h := v.h;
        m := v.m;
        s := row('wait', h.host, m.id, '{}', 'model_loading',
            format('model %s is %s on host %s', _quoted(m.model), m.state, _quoted(h.host)), null);
        if m.state in ('loading', 'checking') then
            return s;  -- one load serves all who wait
        elsif m.state = 'ready' and exists (
            select from _claims_ahead(r, w, h.host, p_now) where m.id = any(draining))
        then
            s.gate := 'memory';
            s.reason := format('model %s is making way for another on host %s', _quoted(m.model), _quoted(h.host));
        elsif m.state = 'ready' and _calls_on(m.id) >= m.parallel then
            s.gate := 'model_busy';
            s.reason := format('all %s places of model %s on host %s are in use',
                m.parallel, _quoted(m.model), _quoted(h.host));
            v_fallback := s;
        elsif m.id is null or m.state in ('ready', 'unloaded') then
            s := _step_on(r, w, h, m, p_now);
            -- A second copy takes free memory at once, an idle model's after max_wait, and no other.
            continue when v_fallback.action is not null and s.action <> 'load'
                and (s.action <> 'evict' or w.ready_at + h.max_wait > p_now);
        end if;
        if v_best.action is null or array_position(v_actions, s.action) < array_position(v_actions, v_best.action)
        then
            v_best := s;
        end if;
        exit when s.action in ('admit', 'load');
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
    select * into v from _sites(p_shape, p_host) t
    where p_host is not null and (_site_fault(t.h, t.m, p_shape, null, _now())).gate is null limit 1;
    if not found then
        return 4;
    end if;
    return (
        select (needed + plain + loaded > budget)::integer + (needed + plain + busy > budget)::integer
            + (needed + plain > _most_room(v.h, v.m, p_shape))::integer
        from (select (v.h).budget, _memory_of(p_shape) + coalesce((v.m).bytes, 0) as needed) request,
            (select coalesce(sum(bytes), 0) as plain from _memory_use
             where host = p_host and ended_at is null) uses,
            (select coalesce(sum(bytes), 0) as loaded, coalesce(sum(bytes) filter (where _calls_on(id) > 0), 0) as busy
             from _model where host = p_host and state <> 'unloaded' and id is distinct from (v.m).id) models);
end $$;
