-- Shared receipts: one job at a time does the work under a key, and others reuse its output.
-- A claim is fenced three ways: by the job, by its attempt's token, and by a lease of its own.
-- Receipt rows are locked after the caller's lease row, in order of their hash, and never by a turn.

create or replace function _remember_receipt(s _lease, p_receipt _receipt) returns void
language plpgsql as $$
begin
    insert into _step (id, attempt, token, recorded_at, checked_at, name, receipt, result)
    values (s.id, s.attempt, s.token, _now(), _now(), p_receipt.operation, p_receipt.receipt, p_receipt.output)
    on conflict do nothing;
end $$;

-- What a claim is told about a receipt that exists: busy, completed or failed. Null: it may take over.
create or replace function _receipt_verdict(
    p_receipt _receipt, p_force boolean, p_stale_after interval, p_now timestamptz
) returns text language plpgsql as $$
begin
    return case
        when p_receipt.state = 'running' then case
            when p_receipt.expires_at > p_now and exists (
                select from _lease where id = p_receipt.id and token = p_receipt.token)
            then 'busy' end
        when p_force or p_now - p_receipt.finished_at >= p_stale_after or p_receipt.state = 'skipped'
            or p_receipt.retryable then null
        else p_receipt.state end;
end $$;

create or replace function claim_receipt(
    id bigint, token bigint, operation text, key jsonb, scope text default null,
    force boolean default false, stale_after interval default null, lease_ttl interval default '60 seconds',
    owner text default null, remember boolean default false, call_id uuid default null,
    out status text, out receipt text, out lease bigint, out expires_at timestamptz, out output json,
    out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    s _lease := _fenced_lease(id, token, 'receipt.read');
    v_now timestamptz;
    v_receipt _receipt;
begin
    perform _check_name('operation', operation), _check_name('owner', coalesce(owner, 'none'));
    if key is null then
        perform _refuse('a receipt needs a key');
    elsif _size_fault(key) is not null then
        perform _refuse('the key is ' || _size_fault(key), 'CO009');
    elsif stale_after <= '0' then
        perform _refuse('stale_after must be a positive time');
    elsif (lease_ttl between '1 millisecond' and '1 year') is not true then
        perform _refuse('lease_ttl must be from 1 millisecond to 1 year');
    end if;
    -- The tenant is the job's own, so no caller can name another's receipt.
    receipt := encode(sha256(convert_to(
        jsonb_build_array(s.options -> 'tenant', scope, operation, key)::text, 'UTF8')), 'hex');
    details := '{}';
    if remember then
        select 'completed', _step.result into status, output from _step
        where _step.id = id and _step.receipt = receipt and _step.name = operation;
        if found then
            return;
        end if;
    end if;

    loop
        select * into v_receipt from _receipt where _receipt.receipt = receipt for no key update;
        exit when found;
        insert into _receipt (
            receipt, tenant, operation, key, state, id, attempt, token, lease, remember, ttl, claimed_at,
            expires_at, waiters)
        values (
            receipt, s.options ->> 'tenant', operation, left(coalesce(key #>> '{}', 'null'), 255), 'skipped',
            id, s.attempt, token, 0, false, lease_ttl, _now(), _now(), '{}')
        on conflict do nothing;
    end loop;
    v_now := _now();
    status := _receipt_verdict(v_receipt, force, stale_after, v_now);

    if status is null or (v_receipt.state = 'running'
        and (v_receipt.id, v_receipt.token, v_receipt.call_id) = (id, token, call_id))
    then
        perform _require_capability(s.options, 'receipt.write');
        status := 'claimed';
        update _receipt set
            state = 'running', id = id, attempt = s.attempt, token = token, call_id = call_id,
            lease = nextval('_receipt_lease'), remember = remember is true, ttl = lease_ttl,
            claimed_at = v_now, expires_at = v_now + lease_ttl, finished_at = null, output = null,
            error = null, kind = null, retryable = null
        where _receipt.receipt = receipt
        returning _receipt.lease, _receipt.expires_at into lease, expires_at;
    elsif status = 'busy' then
        expires_at := v_receipt.expires_at;
        details := jsonb_build_object('holder', v_receipt.id, 'wake_in', _seconds_until(least(
            v_receipt.expires_at, (select _lease.expires_at from _lease where _lease.id = v_receipt.id))));
        update _receipt set waiters = _receipt.waiters || owner
        where _receipt.receipt = receipt and owner is not null and owner <> all(_receipt.waiters);
    elsif status = 'failed' then
        details := jsonb_build_object('error', v_receipt.error, 'kind', v_receipt.kind,
            'finished_at', v_receipt.finished_at);
    else
        output := v_receipt.output;
        details := jsonb_build_object('finished_at', v_receipt.finished_at);
        perform _remember_receipt(s, v_receipt) where remember;
    end if;
end $$;
comment on function claim_receipt is
    'Asks for the work under a key, within the job''s tenant and the credential scope. The status is '
    'claimed (do it, under `lease`), completed (use `output`), failed (for good: see details) or busy '
    '(`owner` is notified when the holder finishes). With `remember`, the output is also recorded as '
    'a step of this job, and its later claims get that whatever becomes of the receipt.';

create or replace function heartbeat_receipt(
    id bigint, token bigint, receipt text, lease bigint,
    out status text, out expires_at timestamptz, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '1s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
begin
    update _receipt set expires_at = greatest(_receipt.expires_at, _now() + _receipt.ttl)
    where _receipt.receipt = receipt
        and (_receipt.id, _receipt.token, _receipt.lease, _receipt.state) = (id, token, lease, 'running')
        and exists (select from _lease s where s.id = id and s.token = token)
    returning _receipt.expires_at into expires_at;
    status := case when found then 'renewed' else 'lease_lost' end;
    details := '{}';
end $$;
comment on function heartbeat_receipt is
    'Extends a receipt''s lease, even a lapsed one that nobody has taken over. The status is renewed, '
    'or lease_lost: stop the work.';

-- p_ending holds the fence and the outcome. Returns the new state, or lease_lost.
create or replace function _finish_receipt(p_ending _receipt) returns text
language plpgsql as $$
declare
    s _lease;
    v_receipt _receipt;
begin
    select id, token, attempt into s.id, s.token, s.attempt from _lease
    where id = p_ending.id and token = p_ending.token for key share;
    select * into v_receipt from _receipt
    where receipt = p_ending.receipt and id = p_ending.id and token = p_ending.token
        and (lease = p_ending.lease or (p_ending.lease is null and p_ending.state = 'skipped'))
    for no key update;
    if (v_receipt.state, v_receipt.output::text, v_receipt.error)
        is not distinct from (p_ending.state, p_ending.output::text, p_ending.error)
    then
        return p_ending.state;  -- a repeat
    elsif v_receipt.state is distinct from 'running' or s.id is null then
        return 'lease_lost';
    end if;
    update _receipt set
        state = p_ending.state, output = p_ending.output, error = p_ending.error, kind = p_ending.kind,
        retryable = p_ending.retryable, finished_at = _now(), waiters = '{}'
    where receipt = p_ending.receipt;
    v_receipt.output := p_ending.output;
    perform _remember_receipt(s, v_receipt) where v_receipt.remember and p_ending.state = 'completed';
    perform _notify(waiter, jsonb_build_object('receipt', p_ending.receipt)) from unnest(v_receipt.waiters) waiter;
    return p_ending.state;
end $$;

create or replace function _receipt_ending(
    p_id bigint, p_token bigint, p_receipt text, p_lease bigint, p_state text
) returns _receipt language sql stable as $$
    select jsonb_populate_record(null::_receipt, jsonb_build_object(
        'id', p_id, 'token', p_token, 'receipt', p_receipt, 'lease', p_lease, 'state', p_state))
$$;

create or replace function complete_receipt(
    id bigint, token bigint, receipt text, lease bigint, output json default null,
    out status text, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_ending _receipt := _receipt_ending(id, token, receipt, lease, 'completed');
    v_fault text := _size_fault(output::jsonb);
begin
    if v_fault is not null then
        perform _refuse('the output is ' || v_fault, 'CO009');
    end if;
    v_ending.output := output;
    status := _finish_receipt(v_ending);
    details := '{}';
end $$;
comment on function complete_receipt is
    'Stores a claimed receipt''s output. The status is completed or lease_lost. Safe to repeat.';

create or replace function fail_receipt(
    id bigint, token bigint, receipt text, lease bigint, error text default null,
    kind text default 'error', retryable boolean default true, out status text, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_ending _receipt := _receipt_ending(id, token, receipt, lease, 'failed');
begin
    v_ending.error := left(error, 16384);
    v_ending.kind := left(kind, 255);
    v_ending.retryable := retryable is not false;
    status := _finish_receipt(v_ending);
    details := '{}';
end $$;
comment on function fail_receipt is
    'Stores a claimed receipt''s error. The next claim does the work again if it is retryable, and '
    'otherwise gets the error. The status is failed or lease_lost. Safe to repeat.';

create or replace function skip_receipt(
    id bigint, token bigint, receipt text, lease bigint default null, out status text, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
begin
    status := _finish_receipt(_receipt_ending(id, token, receipt, lease, 'skipped'));
    details := '{}';
end $$;
comment on function skip_receipt is
    'Gives up a receipt that this attempt holds, with neither output nor failure. The status is '
    'skipped or lease_lost. Safe to repeat.';

create or replace function _prune_receipts(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_before timestamptz := p_now - (select retention from _housekeeping);
    v_gone_before timestamptz := (select _midnight(min(day)) from _history_day);
    v_count integer;
begin
    delete from _receipt where ctid = any(array(
        select ctid from _receipt where claimed_at < v_before and coalesce(finished_at, expires_at) < v_before
            -- An outcome that is no step of its job's stays for as long as that job may be replayed.
            and case when (state = 'completed' and not remember) or not retryable
                then claimed_at < v_gone_before and not _is_known(id) else true end
        order by claimed_at limit 20000 for update skip locked));
    get diagnostics v_count = row_count;
    return v_count = 20000;
end $$;

create or replace view receipts as
select case when (table _payloads_shown) then receipt end as receipt,  -- the hash would confirm a guess at the key
    tenant, operation, case when (table _payloads_shown) then key end as key, state, id, attempt, claimed_at,
    case when state = 'running' then expires_at end as expires_at, finished_at,
    case when (table _payloads_shown) then output::jsonb end as output,
    case when (table _payloads_shown) then error else _error_type(error) end as error, kind, retryable
from _receipt;
comment on view receipts is 'Work that jobs share under a key.';
comment on column receipts.receipt is 'A hash of tenant, credential scope, operation and key. Null without the right to read payloads.';
comment on column receipts.tenant is 'The tenant whose jobs share it.';
comment on column receipts.operation is 'The name of the step.';
comment on column receipts.key is 'The first 255 characters of the key.';
comment on column receipts.state is 'running, completed, failed or skipped.';
comment on column receipts.id is 'The job that claimed it last.';
comment on column receipts.attempt is 'That job''s attempt.';
comment on column receipts.claimed_at is 'When it was claimed last.';
comment on column receipts.expires_at is 'While it runs: when another job may take over.';
comment on column receipts.finished_at is 'When it was completed, failed or skipped.';
comment on column receipts.output is 'The stored output.';
comment on column receipts.error is 'The stored error. Only its type without the right to read payloads.';
comment on column receipts.kind is 'The kind of failure.';
comment on column receipts.retryable is 'Whether the next claim of a failed receipt does the work again.';
