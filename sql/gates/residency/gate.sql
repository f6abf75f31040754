-- Residency as a gate, for requests with the option `model` or `memory`. The caller holds a ledger,
-- so hosts' rows are only ever tried: see the lock order in base/basics.sql.

create or replace function _needs_memory(p_options jsonb) returns boolean
language sql immutable as $$ select p_options ?| array['model', 'memory'] $$;

-- A job outlasts a dead runtime or a failed load, so only a ticket is refused for those.
create or replace function _check_residency(p_kind text, p_options jsonb) returns void
language plpgsql as $$
declare
    v_fault _refusal;
begin
    if p_options ? 'memory' and p_kind = 'ticket' and not p_options ? 'host' then
        perform _refuse('memory is taken on the caller''s host: say which host asks');
    elsif p_options ?& array['memory', 'model_host'] then
        perform _refuse('memory is taken on the caller''s host, so it cannot go with model_host');
    end if;
    v_fault := _residency_fault(p_options, p_options ->> 'host', null, _now());
    if v_fault.gate in ('unknown_model', 'unknown_host', 'model_too_large')
        or (v_fault.gate is not null and p_kind = 'ticket')
    then
        perform _refuse(v_fault.reason, case v_fault.gate
            when 'unknown_model' then 'CO060' when 'model_too_large' then 'CO061'
            when 'runtime_unavailable' then 'CO062' when 'model_load_failed' then 'CO063' else 'CO064' end);
    end if;
end $$;

-- The hosts that could serve the request, locked. Null if another transaction has one of them.
create or replace function _try_model_hosts(p_options jsonb, p_host text) returns text[]
language plpgsql as $$
declare
    v_hosts text[] := array(select distinct (h).host from _sites(p_options, p_host));
    v_locked integer;
begin
    perform from _model_host where host = any(v_hosts) for no key update skip locked;
    get diagnostics v_locked = row_count;
    return case when v_locked = cardinality(v_hosts) then v_hosts end;
end $$;

create or replace function _take_memory_step(r _resource, w _waiting, s _memory_step, p_now timestamptz)
returns void language plpgsql as $$
declare
    v_for jsonb := jsonb_build_object('for', coalesce(w.options ->> 'model', 'memory'));
    m _model;
begin
    if s.action = 'drain' then
        for m in select * from _model where id = any(s.victims) and state = 'ready' and not exists (
            select from _memory_claim where host = s.host and request_id = w.id and _model.id = any(draining))
        loop
            m.request_id := w.id;
            perform _log_model(m, p_now, 'drain_started', 'evicted', v_for);
        end loop;
    end if;
    delete from _memory_claim where request_id = w.id;
    if s.action in ('evict', 'drain', 'queue') and not exists (
        select from _claims_ahead(r, w, s.host, p_now) where s.action = 'queue')
    then
        insert into _memory_claim values (
            s.host, s.action <> 'queue', w.id, _static_priority(r, w.options), w.queued_at, s.victims,
            p_now + interval '5 seconds')
        on conflict (host, firm) do update set
            request_id = excluded.request_id, static = excluded.static, queued_at = excluded.queued_at,
            draining = excluded.draining, expires_at = excluded.expires_at;
    end if;

    if s.action = 'load' then
        perform _move_model(s.model_id, 'loading', p_now, 'load_started', 'demand', w.id,
            jsonb_build_object('reserve_models', w.options -> 'reserve_models'));
    elsif s.action = 'evict' then
        perform _retire_model(v, p_now, 'evicted', w.id, v_for) from _model v where id = any(s.victims);
    elsif s.gate in ('dwell', 'anti_thrash') then
        update _model set held_for = w.id where id = s.model_id and held_for is distinct from w.id
        returning * into m;
        m.request_id := w.id;
        perform _log_model(m, p_now, 'held', s.gate) where m.id is not null;
    end if;
end $$;

-- A scope of `request` ends the request. Every other refusal is looked at again within a second,
-- which notices a dead agent, keeps a claim alive and makes up for a wake-up lost between resources.
create or replace function _residency_refusal(
    r _resource, l _ledger, w _waiting, p_host text, p_admitting boolean
) returns _refusal language plpgsql as $$
declare
    v_soon timestamptz := l.turn_at + interval '1 second';
    v_hosts text[];
    v_fault _refusal;
    s _memory_step;
begin
    if w.options ? 'memory' and p_host is null then
        return row('unknown_host', 'lane', 'it needs memory, and its worker names no host', null)::_refusal;
    elsif p_admitting then
        v_hosts := _try_model_hosts(w.options, p_host);
        if v_hosts is null then
            return row('memory', 'resource', 'another transaction is using a host''s memory',
                l.turn_at + interval '5 milliseconds')::_refusal;
        end if;
    end if;
    if not w.options ? 'memory' and (_ready_copy(r, w, p_host, l.turn_at)).id is not null then
        return null;
    end if;

    if p_admitting then
        update _model_host set waiting = array_append(array_remove(waiting, r.id), r.id) where host = any(v_hosts);
        perform _fold_uses(host) from unnest(v_hosts) host;
    end if;
    s := _next_memory_step(r, w, p_host, l.turn_at);
    if s.action = 'admit' then
        return null;
    elsif s.action is null then
        v_fault := _residency_fault(
            w.options, p_host, case when w.task is null then w.queued_at end, l.turn_at);
    elsif s.action = 'fail' then
        v_fault := row('runtime_unavailable', 'lane',
            format('no agent runs on host %s to unload its models', _quoted(s.host)), null);
    elsif p_admitting then
        perform _take_memory_step(r, w, s, l.turn_at);
    end if;
    if v_fault.gate is not null then
        return row(v_fault.gate, case when w.task is null then 'request' else 'lane' end, v_fault.reason,
            least(v_fault.retry_at, v_soon))::_refusal;
    end if;
    return row(s.gate, 'lane', s.reason,
        case when s.retry_at > l.turn_at then least(s.retry_at, v_soon) else v_soon end)::_refusal;
end $$;

-- The lanes that would be refused just as n was, so that a turn plans once for each model.
create or replace function _lanes_alike(n _lane) returns bigint[]
language plpgsql stable as $$
begin
    return array(
        select id from _lane
        where shape ->> 'model' = n.shape ->> 'model' and resource_id = n.resource_id and id <> n.id
            and generation = n.generation
            and not n.shape ?| array['memory', 'model_host', 'reserve_models']
            and (task is null) = (n.task is null) and static <= n.static and rank >= n.rank
            and (static < n.static or head_at >= n.head_at));
end $$;

create or replace function _use_memory(r _resource, l _ledger, w _waiting, p_host text, m _model)
returns void language plpgsql as $$
declare
    v_keep_alive double precision := m.default_keep_alive;
begin
    -- Writing the host's row makes a plan on an older snapshot fail instead of missing this use.
    with written as (update _model_host set token = token where host = coalesce(m.host, p_host))
    insert into _memory_use values (
        w.id, w.attempt, coalesce(m.host, p_host), m.id, _memory_of(w.options), _static_priority(r, w.options),
        w.queued_at, l.turn_at);
    if w.options ? 'keep_alive' then
        update _model set keep_alive = _keep_alive(w.options -> 'keep_alive'), extended_until = null
        where id = m.id;
    elsif m.keep_alive <> v_keep_alive then
        update _model set keep_alive = v_keep_alive where id = m.id;
    end if;
end $$;

create or replace function _charge_residency(r _resource, l _ledger, w _waiting, p_host text)
returns void language plpgsql as $$
begin
    perform _use_memory(r, l, w, p_host, case when w.options ? 'model' then _ready_copy(r, w, p_host, l.turn_at) end);
end $$;

-- What a lease adds to its options: where its model is.
create or replace function _placement(p_id bigint, p_attempt bigint, p_name text) returns jsonb
language plpgsql stable as $$
begin
    return (
        select jsonb_build_object('placement', jsonb_build_object(
            'host', m.host, 'runtime', m.runtime, 'kind', m.kind, 'url', m.url, 'model', m.model,
            'runtime_model', n.runtime_model))
        from _memory_use u
        join _model m on m.id = u.model_id
        join _model_name n on n.model_id = m.id and n.name = p_name
        where u.id = p_id and u.attempt = p_attempt);
end $$;

create or replace function _settle_residency(inout l _ledger, h _history)
language plpgsql as $$
declare
    v_waiting bigint[];
begin
    if h.token is not null then
        update _memory_use u set ended_at = l.turn_at where id = h.id and attempt = h.attempt
        returning (select waiting from _model_host where host = u.host) into v_waiting;
    else  -- whoever waited behind its claim may go on
        select waiting into v_waiting from _memory_claim c join _model_host using (host) where c.request_id = h.id;
    end if;
    l.neighbours := l.neighbours || array_remove(v_waiting, l.resource_id);
end $$;
