-- What a running job records under its lease: steps, progress, and a completion that commits with
-- the holder's own writes. The lease already makes the attempt the only one, so a step needs no claim.

-- Like assert_fence, and gives the lease's attempt and options.
create or replace function _fenced_lease(p_id bigint, p_token bigint, p_capability text) returns _lease
language plpgsql as $$
declare
    s _lease;
begin
    select id, token, attempt, task, options into s.id, s.token, s.attempt, s.task, s.options
    from _lease where id = p_id and token = p_token for key share;
    if not found then
        perform _refuse(format('lease lost: token %s does not hold request %s', p_token, p_id), 'CO002');
    end if;
    perform _require_capability(s.options, p_capability);
    return s;
end $$;

create or replace function _step_fault(p_name text, p_result json) returns text
language sql immutable as $$
    select case when coalesce(length(p_name), 0) not between 1 and 255
        then 'a step''s name must be text of 1 to 255 characters'
        else 'the result is ' || _size_fault(p_result::jsonb) end
$$;

-- Why a step was not inserted. Null if this is a repeat of the call that did insert it.
create or replace function _step_refusal(p_id bigint, p_token bigint, p_name text, p_result json)
returns jsonb language plpgsql as $$
declare
    v_step _step;
begin
    if _step_fault(p_name, p_result) is not null then
        return jsonb_build_object('status', 'invalid', 'error', _step_fault(p_name, p_result));
    end if;
    select * into v_step from _step where id = p_id and receipt = '' and name = p_name;
    if v_step.token = p_token and v_step.result::text is not distinct from p_result::text then
        return null;
    elsif not (select _capabilities(options) ? 'receipt.write' from _lease where id = p_id and token = p_token) then
        return jsonb_build_object('status', 'invalid', 'error', 'this job lacks the capability "receipt.write"');
    elsif v_step.id is not null and exists (select from _lease where id = p_id and token = p_token) then
        return jsonb_build_object('status', 'duplicate', 'error', 'a step of that name is already recorded');
    end if;
    return jsonb_build_object('status', 'lease_lost');
end $$;

create or replace function record_steps(steps json, out refused jsonb, out details jsonb)
language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_now timestamptz := _now();
    v_count integer := case when json_typeof(steps) = 'array' then json_array_length(steps) end;
    v_inserted integer;
    v_refusal jsonb;
    v_refusals jsonb[] := '{}';
    v record;
begin
    if v_count is null then
        perform _refuse('steps must be a JSON array of objects with id, token, name and result');
    elsif v_count > 10000 then
        perform _refuse('more than the limit of 10000 steps in one call', 'CO009');
    end if;
    -- The lock orders this before the end of the attempt, and so before the next attempt's read.
    insert into _step (id, attempt, token, recorded_at, checked_at, name, receipt, result)
    select given.id, s.attempt, given.token, v_now, v_now, given.name, '', given.result
    from json_to_recordset(steps) given (id bigint, token bigint, name text, result json, receipt text),
        lateral (select attempt, options from _lease where id = given.id and token = given.token for key share) s
    where given.receipt is null and _step_fault(given.name, given.result) is null
        and (not s.options ? 'capabilities' or _capabilities(s.options) ? 'receipt.write')
    on conflict do nothing;
    get diagnostics v_inserted = row_count;

    if v_inserted < v_count then
        for v in
            select * from rows from (json_to_recordset(steps)
                as (id bigint, token bigint, name text, result json, receipt text, lease bigint))
                with ordinality
            order by receipt
        loop
            if v.receipt is null then
                v_refusal := _step_refusal(v.id, v.token, v.name, v.result);
            elsif _step_fault('-', v.result) is not null then
                v_refusal := jsonb_build_object('status', 'invalid', 'error', _step_fault('-', v.result));
            else
                v_refusal := nullif(
                    jsonb_build_object('status', (complete_receipt(v.id, v.token, v.receipt, v.lease, v.result)).status),
                    '{"status": "completed"}');
            end if;
            if v_refusal is not null then
                v_refusals := array_append(v_refusals, v_refusal
                    || jsonb_build_object('index', v.ordinality - 1, 'id', v.id, 'name', v.name));
            end if;
        end loop;
    end if;
    refused := to_jsonb(v_refusals);
    details := '{}';
end $$;
comment on function record_steps is
    'Records the results of steps of any number of jobs in one commit. Each element has id, token, '
    'name and result, or receipt and lease in place of name to complete a shared receipt, and is '
    'fenced by itself. `refused` lists the index and status (lease_lost, duplicate or invalid) of '
    'each that was not stored. Safe to repeat.';

create or replace function record_step(
    id bigint, token bigint, name text, inout result jsonb default null, out details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
declare
    v_refusal jsonb;
begin
    perform assert_fence(id, token);
    v_refusal := coalesce(
        (select jsonb_build_object('error', 'the result is ' || fault) from _payload_fault(result) fault where fault is not null),
        (record_steps(json_build_array(json_build_object(
            'id', id, 'token', token, 'name', name, 'result', _payload_text(result)::json)))).refused -> 0);
    if v_refusal is not null then
        perform _refuse(format('step %s: %s', _quoted(name), v_refusal ->> 'error'), 'CO030');
    end if;
    result := _payload(result);
    details := '{}';
end $$;
comment on function record_step is
    'Records one step, and raises if it cannot. Made for the caller''s transaction: the step then '
    'commits with the caller''s own writes.';

create or replace function recorded_steps(id bigint, token bigint, step text default null)
returns table (name text, result json, details jsonb)
language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
begin
    perform _fenced_lease(id, token, 'receipt.read');
    if step is not null then
        return query select _step.name, _step.result, '{}'::jsonb from _step
        where _step.id = id and _step.receipt = '' and _step.name = step;
        return;
    end if;
    return query
    select recorded.name, case when recorded.fits then recorded.result end,
        case when recorded.fits then '{}' else '{"left_out": true}' end::jsonb
    from (
        select _step.name, _step.result,
            sum(coalesce(octet_length(_step.result::text), 0)) over (order by _step.name) <= 8388608 as fits
        from _step where _step.id = id and _step.receipt = '') recorded;
end $$;
comment on function recorded_steps is
    'The steps that a running job has recorded in any attempt. Results past the first 8 MiB are '
    'marked left_out in details: ask for each of those by name.';

create or replace function complete(id bigint, token bigint, result jsonb default null) returns void
language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
begin
    perform assert_fence(id, token);
    if _payload_fault(result) is not null then
        perform _refuse('the result is ' || _payload_fault(result), 'CO009');
    end if;
    insert into _mark (id, kind, data)
    values (id, 'outcome', case when result is null then '{}' else jsonb_build_object('result', result) end)
    on conflict do nothing;
    if not found then
        perform _refuse(format('request %s has already been completed', id), 'CO031');
    end if;
end $$;
comment on function complete is
    'Completes a job in the caller''s transaction, so that its writes and the completion commit '
    'together. The slot is freed by the release or exchange that follows, or when the lease expires; '
    'either way the job ends as completed.';

create or replace function report_progress(
    id bigint, token bigint, done double precision default null, total double precision default null,
    message text default null, out status text, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
begin
    if done not between 0 and 1e18 or total not between 0 and 1e18 then
        perform _refuse('done and total must be numbers from 0 to 1e18');
    end if;
    perform _require_capability(s.options, 'run.progress') from _lease s where s.id = id and s.token = token;
    -- No lock on the lease, which would hold up the job's end. A late report yields to a later attempt's.
    insert into _progress
    select s.id, s.attempt, done, total, left(message, 1000), _now() from _lease s
    where s.id = id and s.token = token
    on conflict on constraint _progress_pkey do update set
        attempt = excluded.attempt, done = excluded.done, total = excluded.total,
        message = excluded.message, reported_at = excluded.reported_at
    where _progress.attempt <= excluded.attempt;
    status := case when found then 'recorded' else 'lease_lost' end;
    details := '{}';
end $$;
comment on function report_progress is
    'Replaces a running job''s progress report. The status is recorded or lease_lost.';

create or replace function _recorded_work(p_id bigint, p_attempt bigint) returns boolean
language plpgsql stable as $$
begin
    return exists (select from _step where id = p_id and attempt = p_attempt);
end $$;

create or replace function _progress_of(p_id bigint) returns jsonb
language plpgsql stable as $$
begin
    return (select to_jsonb(_progress) - 'id' from _progress where id = p_id);
end $$;

-- Steps stay for as long as their job is live or in history, since a job in history can be retried.
create or replace function _prune_steps(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_before timestamptz := p_now - (select retention from _housekeeping);
    v_count integer;
begin
    delete from _progress where ctid = any(array(
        select ctid from _progress where _live_resource(id) is null limit 5000 for update skip locked));
    with due as (
        select ctid as row, _is_known(id) as needed
        from _step where checked_at < v_before order by checked_at limit 20000 for update skip locked),
    kept as (
        update _step set checked_at = v_before + interval '1 day'
        where ctid = any(array(select row from due where needed))),
    dropped as (delete from _step where ctid = any(array(select row from due where not needed)))
    select count(*) into v_count from due;
    return v_count = 20000;
end $$;

create or replace view steps as
select id, name, case when (table _payloads_shown) then nullif(receipt, '') end as receipt, attempt, recorded_at,
    case when (table _payloads_shown) then result::jsonb end as result
from _step;
comment on view steps is 'The recorded steps of jobs that are live or in history.';
comment on column steps.id is 'The job.';
comment on column steps.name is 'The step''s name.';
comment on column steps.receipt is 'The shared receipt that the result came from, if any. Null without the right to read payloads.';
comment on column steps.attempt is 'The attempt that recorded it.';
comment on column steps.recorded_at is 'When it was recorded.';
comment on column steps.result is 'What the step returned.';

create or replace view progress as
select _progress.id, r.name as resource, job.task, job.options ->> 'tenant' as tenant,
    _progress.attempt, _progress.done, _progress.total,
    case when _progress.total > 0 then least(_progress.done, _progress.total) / _progress.total end as fraction,
    _progress.message, _progress.reported_at
from _progress
cross join lateral (
    select resource_id, task, options from _lease where id = _progress.id
    union all
    select resource_id, task, options from _waiting where id = _progress.id) job
join _resource r on r.id = job.resource_id;
comment on view progress is 'The last progress report of each job that has not ended.';
comment on column progress.id is 'The job.';
comment on column progress.resource is 'Its resource.';
comment on column progress.task is 'Its task.';
comment on column progress.tenant is 'Its tenant.';
comment on column progress.attempt is 'The attempt that reported.';
comment on column progress.done is 'How much is done, in the job''s own unit.';
comment on column progress.total is 'How much there is to do.';
comment on column progress.fraction is 'done / total, from 0 to 1.';
comment on column progress.message is 'What the job said.';
comment on column progress.reported_at is 'When it said so.';

-- Whether an attempt only replayed earlier ones, and was suspended again: it reported no usage,
-- recorded no step and took no permit. Admission cannot know that, so the estimate is given back.
create or replace function _only_replayed(p_ended _ended) returns boolean
language plpgsql stable as $$
begin
    if p_ended.state <> 'suspended' or p_ended.attempt = 1 or p_ended.usage <> '{}' then
        return false;
    end if;
    return not exists (select from _step where id = p_ended.id and attempt = p_ended.attempt)
        and not exists (select from _permit where id = p_ended.id and further)
        and (exists (select from _step where id = p_ended.id) or exists (
            select from _attempts_of(p_ended.id) where attempt < p_ended.attempt and state = 'suspended'));
end $$;
