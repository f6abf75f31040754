-- Schedules. Whoever locks a due row enqueues its job and moves the row on, in one transaction, so
-- each time fires once however many clients look. Firing takes no ledger.

create or replace function _lock_schedule(p_name text) returns _schedule
language plpgsql as $$
declare
    s _schedule;
begin
    select * into s from _schedule where name = p_name for no key update;
    if not found then
        perform _refuse(format('unknown schedule %s', _quoted(p_name)), 'CO032');
    end if;
    return s;
end $$;

-- Clients sleep until the first time that they know of, and this may be an earlier one.
create or replace function _announce_schedule(p_due_at timestamptz) returns void
language sql as $$
    select pg_notify(_channel('*'), '{"schedules": true}') where p_due_at < _now() + interval '2 minutes'
$$;

create or replace function set_schedule(
    name text, cron text, task text, args jsonb default '{}', resource text default 'default',
    timezone text default 'UTC', missed text default 'once', overlap text default null,
    options jsonb default null, out status text, out next_at timestamptz, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    v_old _schedule;
    s _schedule;
begin
    perform _check_name('a schedule''s name', name), _check_name('task', task);
    s.args := coalesce(args, '{}');
    perform _check_args(jsonb_build_array(s.args));
    s.options := _checked_options('job', options);
    s.overlap := coalesce(lower(overlap), case when lower(missed) = 'all' then 'wait' else 'skip' end);
    s.missed := lower(missed);
    if (s.missed in ('once', 'skip', 'all')) is not true then
        perform _refuse(format('missed must be once, skip or all, not %s', _quoted(missed)));
    elsif s.overlap not in ('skip', 'wait', 'allow') then
        perform _refuse(format('overlap must be skip, wait or allow, not %s', _quoted(overlap)));
    elsif (s.missed, s.overlap) = ('all', 'skip') then
        perform _refuse('missed "all" runs every time, so its overlap must be wait or allow');
    elsif s.options ? 'run_at' then
        perform _refuse('a schedule''s jobs cannot have run_at: the cron line says when they run');
    end if;
    perform _new_request(_find_resource(resource), task, s.options);

    perform pg_advisory_xact_lock(_lock_key('schedule/' || name));  -- workers declare it all at once
    select * into v_old from _schedule t where t.name = name for no key update;
    s.cron := btrim(regexp_replace(cron, '\s+', ' ', 'g'));
    s.timezone := case when timezone = v_old.timezone then timezone else _checked_zone(timezone) end;
    -- An unchanged timetable keeps its place, or a restart would forget the run that it missed.
    next_at := case when (s.cron, s.timezone) = (v_old.cron, v_old.timezone) then v_old.next_at
        else _cron_next(_checked_cron(cron), s.timezone, _now()) end;
    if next_at is null then
        perform _refuse_cron(cron, 'no such day ever comes');
    end if;
    details := jsonb_build_object('paused', v_old.paused is true);
    status := case
        when v_old.name is null then 'created'
        when (s.cron, s.timezone, s.missed, s.overlap, task, resource, s.args, s.options)
            = (v_old.cron, v_old.timezone, v_old.missed, v_old.overlap, v_old.task, v_old.resource,
                v_old.args, v_old.options) then 'unchanged'
        else 'changed' end;
    if status <> 'unchanged' then
        insert into _schedule as t (
            name, cron, timezone, missed, overlap, task, resource, args, options, next_at, due_at)
        values (name, s.cron, s.timezone, s.missed, s.overlap, task, resource, s.args, s.options, next_at, next_at)
        on conflict on constraint _schedule_pkey do update set
            cron = s.cron, timezone = s.timezone, missed = s.missed, overlap = s.overlap, task = task,
            resource = resource, args = s.args, options = s.options, next_at = next_at,
            due_at = case when not t.paused then next_at end;
        perform _announce_schedule(next_at);
    end if;
end $$;
comment on function set_schedule is
    'Creates or replaces a schedule, which enqueues a job at each time of a cron line. `missed` is '
    'once, skip or all; `overlap` is skip, wait or allow. The status is created, changed or '
    'unchanged. A paused schedule stays paused.';

create or replace function drop_schedule(name text, out status text, out details jsonb)
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
begin
    delete from _schedule t where t.name = drop_schedule.name;
    status := case when found then 'dropped' else 'not_found' end;
    details := '{}';
end $$;
comment on function drop_schedule is
    'Removes a schedule, and leaves its jobs alone. The status is dropped or not_found.';

create or replace function pause_schedule(name text) returns void
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
declare
    s _schedule := _lock_schedule(name);
begin
    update _schedule t set paused = true, due_at = null where t.name = s.name;
end $$;
comment on function pause_schedule is 'Stops a schedule from firing until it is resumed.';

create or replace function resume_schedule(name text) returns void
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
declare
    s _schedule := _lock_schedule(name);
begin
    if s.paused then
        s.next_at := _cron_next(_parse_cron(s.cron), s.timezone, greatest(_now(), s.last_at));
        update _schedule t set paused = false, next_at = s.next_at, due_at = s.next_at where t.name = s.name;
        perform _announce_schedule(s.next_at);
    end if;
end $$;
comment on function resume_schedule is
    'Lets a paused schedule fire again. The times that passed meanwhile are not made up for.';

create or replace function _enqueue_scheduled(s _schedule, p_for timestamptz, p_call_id uuid)
returns bigint language plpgsql as $$
begin
    perform _check_active(s.options ->> 'tenant');
    return enqueue(s.task, s.args, s.resource, call_id => p_call_id, options => s.options || jsonb_build_object(
        'metadata', coalesce(s.options -> 'metadata', '{}') || jsonb_build_object(
            'schedule', s.name,
            'scheduled_for', to_char(p_for at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"'))));
end $$;

create or replace function run_schedule(name text, call_id uuid default null) returns bigint
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
declare
    s _schedule := _lock_schedule(name);
    v_id bigint := _enqueue_scheduled(s, _now(), call_id);
begin
    update _schedule t set last_id = v_id, runs = runs + 1 where t.name = s.name and t.last_id is distinct from v_id;
    return v_id;
end $$;
comment on function run_schedule is
    'Enqueues a schedule''s job now, outside its timetable and even if it is paused. Returns the id.';

-- Deals with the first due time of a locked schedule, and returns the row as it is to be saved.
create or replace function _fire_once(inout s _schedule, c _cron, p_now timestamptz)
language plpgsql as $$
declare
    v_overlaps boolean := s.overlap <> 'allow' and _live_resource(s.last_id) is not null;
    v_held boolean := s.due_at > s.next_at;  -- it is late because it waited for the run before
    v_for timestamptz := s.next_at;
    v_skip text;
begin
    if v_overlaps and s.overlap = 'wait' then
        s.due_at := p_now + interval '2 seconds';
        return;
    end if;
    if s.missed <> 'all' then
        v_for := _cron_latest(c, s.timezone, s.next_at, p_now);
    end if;
    if v_overlaps then
        v_skip := format('job %s, the run before, had not ended', s.last_id);
    elsif s.missed = 'skip' and p_now - (case when v_held then s.due_at else v_for end) > '1 minute' then
        v_skip := 'no client was running at the time';
    else
        begin
            s.last_id := _enqueue_scheduled(s, v_for, null);
            s.last_at := v_for;
            s.runs := s.runs + 1;
        exception when sqlstate 'CO000' or data_exception then  -- such as a full or dropped resource
            v_skip := sqlerrm;
        end;
    end if;
    if v_skip is not null then
        s.skips := s.skips + 1;
        s.skipped_at := v_for;
        s.skip_reason := v_skip;
    end if;
    s.next_at := _cron_next(c, s.timezone, v_for);
    s.due_at := s.next_at;
end $$;

-- Fires up to 200 due times, and returns the seconds until it should be called again.
create or replace function _fire_schedules(p_now timestamptz) returns double precision
language plpgsql set plan_cache_mode = force_generic_plan as $$
declare
    v_due_at timestamptz := (select min(due_at) from _schedule);
    v_fired integer := 0;
    s _schedule;
    c _cron;
begin
    if (v_due_at <= p_now) is not true then
        return _seconds_until(v_due_at);
    end if;
    for s in
        select * from _schedule where due_at <= p_now order by due_at limit 200 for no key update skip locked
    loop
        c := _parse_cron(s.cron);
        loop
            s := _fire_once(s, c, p_now);
            v_fired := v_fired + 1;
            exit when (s.due_at <= p_now) is not true or v_fired >= 200;
        end loop;
        update _schedule set
            next_at = s.next_at, due_at = s.due_at, last_at = s.last_at, last_id = s.last_id, runs = s.runs,
            skips = s.skips, skipped_at = s.skipped_at, skip_reason = s.skip_reason
        where name = s.name;
        exit when v_fired >= 200;
    end loop;
    v_due_at := (select min(due_at) from _schedule);
    -- What is still due and was not reached is in another caller's hands.
    return case when v_due_at <= p_now and v_fired < 200 then 1 else _seconds_until(v_due_at) end;
end $$;

create or replace view schedules as
select s.name, s.cron, s.timezone, s.task, s.resource, s.options ->> 'tenant' as tenant, s.missed, s.overlap,
    s.paused, case when not s.paused then s.next_at end as next_at, s.last_at, s.last_id,
    coalesce(
        (select 'running' from _lease where id = s.last_id),
        (select 'waiting' from _waiting where id = s.last_id),
        (select state from history_of(s.last_id) order by attempt desc limit 1)) as last_state,
    s.runs, s.skips, s.skipped_at, s.skip_reason,
    case when (table _payloads_shown) then _payload(s.args) end as args, s.options
from _schedule s
order by s.name;
comment on view schedules is 'Each schedule, with its next time and its last run.';
comment on column schedules.name is 'The schedule''s name.';
comment on column schedules.cron is 'Its cron line.';
comment on column schedules.timezone is 'The time zone in which the line is read.';
comment on column schedules.task is 'The task of its jobs.';
comment on column schedules.resource is 'The resource of its jobs.';
comment on column schedules.tenant is 'The tenant of its jobs.';
comment on column schedules.missed is 'What becomes of times that passed with no client running: once, skip or all.';
comment on column schedules.overlap is 'What becomes of a time while the run before has not ended: skip, wait or allow.';
comment on column schedules.paused is 'Whether it is paused.';
comment on column schedules.next_at is 'Its next time. Null while it is paused.';
comment on column schedules.last_at is 'The last time that it fired for.';
comment on column schedules.last_id is 'Its last job.';
comment on column schedules.last_state is 'That job''s state: waiting, running, or how it ended.';
comment on column schedules.runs is 'How many jobs it has enqueued.';
comment on column schedules.skips is 'How often it was due and enqueued nothing.';
comment on column schedules.skipped_at is 'The last time that it skipped.';
comment on column schedules.skip_reason is 'Why it did.';
comment on column schedules.args is 'The arguments of its jobs.';
comment on column schedules.options is 'The options of its jobs.';
