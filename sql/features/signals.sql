-- Signals: a job waits, suspended, for a message from outside. Each signal answers one wait.
--
-- A sender only appends, the signal and a letter, so it may be in a long transaction. The job is parked and
-- the letter is read under the job's ledger, and both look for the signal: so it is seen whichever comes first.

create or replace function _kept_signal(p_id bigint, p_name text, p_sent_by timestamptz default null) returns bytea
language plpgsql stable as $$
begin
    return (
        select key from _signal
        where id = p_id and name = p_name and received_at is null and (sent_at > p_sent_by) is not true
        order by number limit 1);
end $$;

-- The name of the signal that a suspended job waits for.
create or replace function _awaited_signal(p_id bigint) returns text
language plpgsql stable as $$
begin
    return (select data ->> 'signal' from _mark where id = p_id and kind = 'pause');
end $$;

create or replace function signal(
    id bigint, name text, payload jsonb default null, idempotency_key text default null,
    out status text, out details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_fault text := _payload_fault(payload);
    v_now timestamptz := _now();
    v_key bytea;
    v_job record := _standing(id);
begin
    perform _check_name('the signal''s name', name), _check_name('idempotency_key', coalesce(idempotency_key, '-'));
    if v_fault is not null then
        perform _refuse('the payload is ' || v_fault, 'CO009');
    elsif v_job.resource_id is null then
        perform _refuse(format('unknown request %s', id), 'CO008');
    elsif v_job.task is null then
        perform _refuse(format('request %s is a ticket, and only a job can get a signal', id));
    end if;
    payload := coalesce(payload, 'null');
    v_key := sha256(convert_to(coalesce('key ' || idempotency_key, _payload(payload)::text), 'UTF8'));
    details := '{}';
    insert into _signal (id, name, key, payload, sent_at, check_at)
    select id, name, v_key, payload, v_now, v_now + retention from _housekeeping on conflict do nothing;
    if not found then  -- first, so that a repeat gets its answer after the job has ended too
        perform _refuse(format('the idempotency key %s was already used for another payload of the signal %s',
            _quoted(idempotency_key), _quoted(name)), 'CO014')
        from _signal sent
        where sent.id = id and sent.name = name and sent.key = v_key and _payload(sent.payload) <> _payload(payload);
        perform _await_standby();
        status := 'repeated';
        return;
    elsif not _is_pending(id) then
        perform _refuse(format('job %s has ended as %s, and cannot get the signal %s',
            id, (_last_attempt(id)).state, _quoted(name)), 'CO033');
    elsif (select count(*) from _signal sent where sent.id = id and sent.received_at is null) > 10000 then
        perform _refuse(format('job %s has 10000 signals that it has not taken, which is the limit', id), 'CO009');
    end if;
    insert into _mail (resource_id, kind, id) values (v_job.resource_id, 'signal', id);
    perform _ask_for_turn(v_job.resource_id, true), _ask_service_for_turn(v_job.resource_id, v_job.options);
    status := 'sent';
end $$;
comment on function signal is
'Sends a job a signal, which is kept until the job waits for that name. It commits with the caller''s transaction. The status
is sent, or repeated if the job has had that name with the same idempotency_key or, without one, the same payload.';

create or replace function wait_for_signal(
    id bigint, token bigint, name text, timeout interval default null, key text default '',
    out status text, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '30s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    s _lease := _make_replayable(_running_job(id, token));
    v_now timestamptz := _now();
    v_wait _signal_wait;
begin
    perform _require_capability(s.options, 'event.wait'), _check_name('the signal''s name', name),
        _check_name('key', coalesce(nullif(key, ''), '-'));
    if timeout not between '0' and '100 years' then
        perform _refuse('the timeout of a wait for a signal is from 0 seconds to 100 years');
    end if;
    key := coalesce(key, '');
    insert into _signal_wait values (id, name, key, v_now, v_now + timeout) on conflict do nothing;
    select * into v_wait from _signal_wait asked where (asked.id, asked.name, asked.key) = (id, name, key);
    if v_wait.attempt is null then
        v_wait.signal := _kept_signal(id, name, v_wait.deadline);  -- however long the job then waited for a worker
        if v_wait.signal is null and (v_wait.deadline <= v_now) is not true then
            perform _set_pause(id, jsonb_build_object('signal', name, 'until', v_wait.deadline));
            status := 'suspend';
            details := '{}';
            return;
        end if;
        update _signal sent set received_at = v_now where (sent.id, sent.name, sent.key) = (id, name, v_wait.signal);
        update _signal_wait asked set attempt = s.attempt, signal = v_wait.signal
        where (asked.id, asked.name, asked.key) = (id, name, key);
    end if;
    select jsonb_build_object('payload', _payload(sent.payload)) || _as_written('payload', sent.payload) into details
    from _signal sent where (sent.id, sent.name, sent.key) = (id, name, v_wait.signal);
    status := case when found then 'ready' else 'timeout' end;
    details := coalesce(details, jsonb_build_object('timeout', _seconds(v_wait.deadline - v_wait.started_at)));
end $$;
comment on function wait_for_signal is
'Takes the running job''s oldest signal of this name, and says ready, with the payload in details; or timeout, counted from
the first call. Each later call with the same key gets that answer again, so give each wait for one name its own key. Until
then it says suspend: end the attempt with the state suspended, and the job runs again once there is an answer.';

-- For a job that is parked for a signal, when a letter or its deadline has come.
create or replace function _review_signal(inout l _ledger, w _waiting)
language plpgsql as $$
begin
    if w.due_at <= l.turn_at or _kept_signal(w.id, _awaited_signal(w.id)) is not null then
        delete from _mark where id = w.id and kind = 'pause';
        perform _unpark(w, l.turn_at);
    end if;
end $$;

-- A job that failed for want of a signal, and is retried by hand, waits for it afresh.
create or replace function _reopen_wait(p_id bigint) returns void
language plpgsql as $$
begin
    delete from _signal_wait where (_last_attempt(p_id)).cause = 'signal_timeout' and ctid = (
        select ctid from _signal_wait where id = p_id and attempt is not null and signal is null
        order by started_at desc, key desc limit 1);
end $$;

create or replace function _prune_signals(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_rows tid[] := array(
        select ctid from _signal where check_at <= p_now order by check_at limit 5000 for update skip locked);
begin
    delete from _signal where ctid = any(v_rows) and not _is_known(id);
    update _signal set check_at = p_now + interval '1 day' where ctid = any(v_rows);
    return cardinality(v_rows) = 5000;
end $$;

create or replace view signals as
select sent.id, sent.name, case when sent.received_at is null then 'kept' else 'received' end as state, sent.sent_at,
    asked.started_at as awaited_at, asked.deadline, sent.received_at, asked.attempt,
    case when (table _payloads_shown) then _payload(sent.payload) end as payload
from _signal sent
left join _signal_wait asked on (asked.id, asked.name, asked.signal) = (sent.id, sent.name, sent.key)
union all
select id, name, case when attempt is null then 'awaited' else 'timed_out' end, null, started_at, deadline, null, attempt, null
from _signal_wait where signal is null;
comment on view signals is 'Each signal that a job was sent, and each wait that got none, while the job is live or in history.';
select _describe_columns('signals', '{
    "id": "The job.",
    "name": "The signal''s name.",
    "state": "kept until the job takes it, then received. For a wait with no signal: awaited, or timed_out.",
    "sent_at": "When it was sent.",
    "awaited_at": "When the job first waited for it.",
    "deadline": "When the wait times out.",
    "received_at": "When the job took it.",
    "attempt": "The attempt that took it, or that timed out.",
    "payload": "What it carries. Null without the right to read payloads."
}');
