-- A model's changes of state, each with its event. The caller holds the lock on the host's row.
--
--     unloaded --> loading --> ready --> draining --> unloading --> unloaded
--                               ^ v
--                             checking
--
-- The database decides each change, and the host's agent carries it out and reports. Memory is
-- counted from the decision to load until the agent has seen it freed.

create or replace function _log_model(
    m _model, p_now timestamptz, p_event text, p_reason text default null, p_details jsonb default '{}'
) returns void language plpgsql as $$
begin
    insert into _model_event (at, host, runtime, model, event, reason, bytes, request_id, details)
    values (p_now, m.host, m.runtime, m.model, p_event, p_reason, m.bytes, m.request_id,
        jsonb_strip_nulls(p_details));
end $$;

create or replace function _log_host(
    p_host text, p_now timestamptz, p_event text, p_details jsonb, p_runtime text default null
) returns void language plpgsql as $$
begin
    insert into _model_event (at, host, runtime, event, details)
    values (p_now, p_host, p_runtime, p_event, jsonb_strip_nulls(p_details));
end $$;

create or replace function _wake_agent(p_host text) returns void
language plpgsql as $$
begin
    perform _notify(owner, '{"work": true}') from _model_host where host = p_host and owner is not null;
end $$;

create or replace function _move_model(
    p_id bigint, p_state text, p_now timestamptz, p_event text, p_reason text, p_request_id bigint,
    p_details jsonb default '{}'
) returns void language plpgsql as $$
declare
    m _model;
begin
    update _model set
        state = p_state, serial = serial + 1, changed_at = p_now, reason = p_reason, request_id = p_request_id
    where id = p_id returning * into m;
    perform _log_model(m, p_now, p_event, p_reason, p_details);
    if p_state in ('loading', 'checking', 'unloading') then
        perform _wake_agent(m.host);
    end if;
end $$;

create or replace function _calls_on(p_model_id bigint) returns bigint
language plpgsql stable as $$
begin
    return (select count(*) from _memory_use where model_id = p_model_id and ended_at is null);
end $$;

-- Unloads a model as soon as no lease is on it. Until then it takes no new calls.
create or replace function _retire_model(
    m _model, p_now timestamptz, p_reason text, p_request_id bigint default null,
    p_details jsonb default '{}'
) returns void language plpgsql as $$
begin
    if m.state in ('unloaded', 'unloading') or m.control = 'advisory' then
        return;
    elsif _calls_on(m.id) = 0 then
        perform _move_model(m.id, 'unloading', p_now, 'unload_started', p_reason, p_request_id, p_details);
    elsif m.state <> 'draining' then
        perform _move_model(m.id, 'draining', p_now, 'drain_started', p_reason, p_request_id, p_details);
    end if;
end $$;

create or replace function _kept_until(p_from timestamptz, p_keep_alive double precision)
returns timestamptz language sql stable as $$
    select case when p_keep_alive = 'infinity' then 'infinity'
        else p_from + p_keep_alive * interval '1 second' end
$$;

-- The keep-alive clock starts when the last call ends.
create or replace function _fold_uses(p_host text) returns void
language plpgsql as $$
declare
    v record;
begin
    for v in
        with ended as (delete from _memory_use where host = p_host and ended_at is not null returning *)
        select model_id, max(ended_at) as at, max(ended_at - admitted_at) as run_time from ended
        where model_id is not null group by model_id
    loop
        update _model set
            last_used_at = greatest(last_used_at, v.at), run_time = v.run_time,
            expires_at = greatest(_kept_until(v.at, keep_alive), extended_until)
        where id = v.model_id;
    end loop;
end $$;

-- For callers that hold no ledger. Writing the row makes a turn on an older snapshot fail.
create or replace function _lock_model_host(p_host text) returns _model_host
language plpgsql set lock_timeout = '5s' as $$
declare
    v_model_host _model_host;
begin
    update _model_host set token = token where host = p_host returning * into v_model_host;
    perform _fold_uses(p_host);
    return v_model_host;
exception when lock_not_available then
    perform _refuse(format(
        'the memory of host %s has been locked for 5 s by an open transaction', _quoted(p_host)), 'CO005');
end $$;

-- Gives a turn to the resources whose requests wait for this host. Those that still wait sign up again.
create or replace function _serve_waiting(p_host text) returns void
language plpgsql as $$
declare
    v_waiting bigint[] := (select waiting from _model_host where host = p_host);
    v_id bigint;
begin
    update _model_host set waiting = '{}' where host = p_host;
    foreach v_id in array v_waiting loop
        perform _send_wake('model/', v_id);
        if not _give_turn(v_id) then
            update _model_host set waiting = array_append(array_remove(waiting, v_id), v_id) where host = p_host;
        end if;
    end loop;
end $$;

create or replace function _residency_prune(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_count integer;
begin
    delete from _model_event where ctid = any(array(
        select ctid from _model_event where at < p_now - (select retention from _housekeeping)
        order by at limit 5000 for update skip locked));
    get diagnostics v_count = row_count;
    -- No agent folds those of a remote runtime, or the plain bytes on a host whose agent is away.
    perform _fold_uses(host) from (
        select host from _model_host
        where (expires_at <= p_now or _is_remote(_model_host))
            and exists (select from _memory_use where host = _model_host.host and ended_at is not null)
        for no key update skip locked) unattended;
    return v_count = 5000;
end $$;
