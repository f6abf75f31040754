-- Residency as a gate, for requests with the option `model` or `memory`. The caller holds a ledger,
-- so hosts' rows are only ever tried: see the lock order in sql/README.md.

create or replace function _residency_options() returns jsonb
language sql immutable as $$ select '{
    "model": {"type": "name", "lane": true, "gate": "residency"},
    "model_host": {"type": "name", "lane": true},
    "reserve_models": {"type": "models", "lane": true, "default": []},
    "keep_alive": {"type": "keep_alive"},
    "price": {"private": true},
    "impatient": {"private": true, "lane": true},
    "memory": {"type": "size", "lane": true, "default": 0, "gate": "residency"}
}'::jsonb $$;

create or replace function _needs_memory(p_options jsonb) returns boolean
language sql immutable as $$ select p_options ?| _switches('residency') $$;

-- A job outlasts a dead runtime or a failed load, so only a ticket is refused for those.
create or replace function _residency_check(r _resource, p_kind text, p_options jsonb) returns void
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
    v_hosts text[] := array(select distinct (model_host).host from _sites(p_options, p_host));
    v_locked integer;
begin
    perform from _model_host where host = any(v_hosts) for no key update skip locked;
    get diagnostics v_locked = row_count;
    return case when v_locked = cardinality(v_hosts) then v_hosts end;
end $$;

create or replace function _take_memory_step(r _resource, w _waiting, p_step _memory_step, p_now timestamptz)
returns void language plpgsql as $$
declare
    v_for jsonb := jsonb_build_object('for', coalesce(w.options ->> 'model', 'memory'));
    m _model;
begin
    if p_step.action = 'drain' then
        for m in select * from _model where id = any(p_step.victims) and state = 'ready' and not exists (
            select from _memory_claim where host = p_step.host and request_id = w.id and _model.id = any(draining))
        loop
            m.request_id := w.id;
            perform _log_model(m, p_now, 'drain_started', 'evicted', v_for);
        end loop;
    end if;
    delete from _memory_claim where request_id = w.id;
    if p_step.action in ('evict', 'drain', 'queue') and not exists (
        select from _claims_ahead(r, w, p_step.host, p_now) where p_step.action = 'queue')
    then
        insert into _memory_claim values (
            p_step.host, p_step.action <> 'queue', w.id, _static_priority(r, w.options), w.queued_at, p_step.victims,
            p_now + interval '5 seconds')
        on conflict (host, firm) do update set
            request_id = excluded.request_id, static = excluded.static, queued_at = excluded.queued_at,
            draining = excluded.draining, expires_at = excluded.expires_at;
    end if;

    if p_step.action = 'load' then
        perform _move_model(p_step.model_id, 'loading', p_now, 'load_started', 'demand', w.id,
            jsonb_build_object('reserve_models', w.options -> 'reserve_models'));
    elsif p_step.action = 'evict' then
        perform _retire_model(other, p_now, 'evicted', w.id, v_for) from _model other where id = any(p_step.victims);
    elsif p_step.gate in ('dwell', 'anti_thrash') then
        update _model set held_for = w.id where id = p_step.model_id and held_for is distinct from w.id
        returning * into m;
        m.request_id := w.id;
        perform _log_model(m, p_now, 'held', p_step.gate) where m.id is not null;
    end if;
end $$;

-- A scope of `request` ends the request. Every other refusal is looked at again within a second,
-- which notices a dead agent, keeps a claim alive and makes up for a wake-up lost between resources.
create or replace function _memory_refusal(
    r _resource, l _ledger, w _waiting, p_host text, p_admitting boolean
) returns _refusal language plpgsql as $$
declare
    v_soon timestamptz := l.turn_at + interval '1 second';
    v_hosts text[];
    v_fault _refusal;
    v_step _memory_step;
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
    v_step := _next_memory_step(r, w, p_host, l.turn_at);
    if v_step.action = 'admit' then
        return null;
    elsif v_step.action is null then
        v_fault := _residency_fault(
            w.options, p_host, case when w.task is null then w.queued_at end, l.turn_at);
    elsif v_step.action = 'fail' then
        v_fault := row('runtime_unavailable', 'lane',
            format('no agent runs on host %s to unload its models', _quoted(v_step.host)), null);
    elsif p_admitting then
        perform _take_memory_step(r, w, v_step, l.turn_at);
    end if;
    if v_fault.gate is not null then
        return row(v_fault.gate, case when w.task is null then 'request' else 'group' end, v_fault.reason,
            least(v_fault.retry_at, v_soon))::_refusal;
    end if;
    return row(v_step.gate, case when v_step.gate in ('model_busy', 'model_loading', 'backpressure')
            then 'group' else 'lane' end,
        v_step.reason, case when v_step.retry_at > l.turn_at then least(v_step.retry_at, v_soon) else v_soon end)::_refusal;
end $$;

-- It cannot count. Lanes that want the same share a condition, so a turn plans once for each model. A job
-- that takes plain bytes has none, since the answer depends on its worker's host.
create or replace function _residency_allow(
    r _resource, l _ledger, p_lanes _front[], p_hosts text[], p_admitting boolean
) returns _limit[] language plpgsql as $$
begin
    return array(
        select row('residency', 'lane', array[ordinality], null, null, null, null,
            case when task is null or not shape ? 'memory'
                then _condition('model', to_hex(_lane_id(0, jsonb_build_array(
                task is null, shape -> 'model', shape -> 'model_host', shape -> 'reserve_models', shape -> 'memory',
                case when shape ? 'memory' then shape -> 'host' end, shape -> 'impatient')))) end)::_limit
        from unnest(p_lanes) with ordinality where _needs_memory(shape));
end $$;

create or replace function _residency_refuse(
    r _resource, inout l _ledger, w _waiting, p_host text, x _limit, p_admitting boolean, out refusal _refusal
) language plpgsql as $$
begin
    refusal := _memory_refusal(r, l, w, p_host, p_admitting);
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

create or replace function _placement_on(m _model, p_name _model_name) returns jsonb
language sql stable as $$
    select coalesce(p_name.details, '{}') || jsonb_build_object(
        'host', m.host, 'runtime', m.runtime, 'kind', m.kind, 'url', m.url, 'model', m.model,
        'runtime_model', p_name.runtime_model)
$$;

-- What a lease adds to its options: where its model is.
create or replace function _placement(m _model, p_name text) returns jsonb
language plpgsql stable as $$
begin
    return (
        select jsonb_build_object('placement', _placement_on(m, _model_name)) from _model_name
        where name = p_name and model_id = m.id);
end $$;

create or replace function _residency_charge(r _resource, inout l _ledger, inout choices _choice[])
language plpgsql as $$
declare
    c _choice;
    w _waiting;
    m _model;
begin
    for i in 1 .. cardinality(choices) loop
        c := choices[i];
        continue when not _needs_memory(c.options);
        select * into w from _waiting where ctid = c.waiting_row;
        m := case when w.options ? 'model' then _ready_copy(r, w, c.host, l.turn_at) end;
        perform _use_memory(r, l, w, c.host, m);
        if w.options ? 'model' then
            c.options := c.options || _placement(m, w.options ->> 'model');
            choices[i] := c;
        end if;
        if l.sleeping > 0 and exists (select from _memory_claim where request_id = w.id) then
            l := _wake(l, '{model/}');  -- they may have waited behind its claim
        end if;
    end loop;
end $$;

create or replace function _residency_settle(r _resource, inout l _ledger, p_ended _ended[])
language plpgsql as $$
declare
    v_all bigint[] := '{}';
    v_waiting bigint[];
    v_ended _ended;
begin
    foreach v_ended in array p_ended loop
        continue when not _needs_memory(v_ended.options);
        if v_ended.token is not null then
            update _memory_use set ended_at = l.turn_at where id = v_ended.id and attempt = v_ended.attempt
            returning (select waiting from _model_host where host = _memory_use.host) into v_waiting;
        else  -- whoever waited behind its claim may go on
            select waiting into v_waiting from _memory_claim claim join _model_host using (host)
            where claim.request_id = v_ended.id;
        end if;
        v_all := v_all || array_remove(v_waiting, r.id);
    end loop;
    l := _wake(l, '{model/}');
    if v_all <> '{}' then
        perform _send_wake('model/', id) from (select distinct unnest(v_all)) others (id);
        l.neighbours := l.neighbours || v_all;
    end if;
end $$;
