-- Schedules. Whoever locks a due row enqueues its job and moves the row on, in one transaction, so
-- each time fires once however many clients look. Firing takes no ledger.

create or replace function _lock_schedule(p_name text) returns _schedule
language plpgsql as $$
declare
    v_schedule _schedule;
begin
    select * into v_schedule from _schedule where name = p_name for no key update;
    if not found then
        perform _refuse(format('unknown schedule %s', _quoted(p_name)), 'CO032');
    end if;
    return v_schedule;
end $$;

-- Clients sleep until the first time that they know of, and this may be an earlier one.
create or replace function _announce_schedule(p_due_at timestamptz) returns void
language sql as $$
    select pg_notify(_channel('*'), '{"schedules": true}') where p_due_at < _now() + interval '2 minutes'
$$;

-- A schedule that is named after its task follows it through a renaming, with its place and its
-- pause. It also follows it back, since a worker of the release before may start at any time.
create or replace function _follow_renaming(p_name text, p_aliases jsonb) returns void
language plpgsql as $$
declare
    v_other _schedule;
begin
    for v_other in
        select * from _schedule
        where name = task and name <> p_name and (p_aliases ? name or options -> 'aliases' ? p_name)
        order by name for update
    loop
        if exists (select from _schedule where name = p_name) then
            delete from _schedule where name = v_other.name;
            update _schedule set paused = true, due_at = null where name = p_name and v_other.paused;
        else
            update _schedule set name = p_name where name = v_other.name;
        end if;
    end loop;
end $$;

create or replace function set_schedule(
    name text, cron text, task text, args jsonb default '{}', resource text default 'default',
    timezone text default 'UTC', missed text default 'once', overlap text default null,
    options jsonb default null, out status text, out next_at timestamptz, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    v_old _schedule;
    v_schedule _schedule;
begin
    perform _check_name('a schedule''s name', name), _check_name('task', task);
    v_schedule.args := coalesce(args, '{}');
    perform _check_args(jsonb_build_array(v_schedule.args));
    v_schedule.options := _checked_options('job', options);
    v_schedule.overlap := coalesce(lower(overlap), case when lower(missed) = 'all' then 'wait' else 'skip' end);
    v_schedule.missed := lower(missed);
    if (v_schedule.missed in ('once', 'skip', 'all')) is not true then
        perform _refuse(format('missed must be once, skip or all, not %s', _quoted(missed)));
    elsif v_schedule.overlap not in ('skip', 'wait', 'allow') then
        perform _refuse(format('overlap must be skip, wait or allow, not %s', _quoted(overlap)));
    elsif (v_schedule.missed, v_schedule.overlap) = ('all', 'skip') then
        perform _refuse('missed "all" runs every time, so its overlap must be wait or allow');
    elsif v_schedule.options ? 'run_at' then
        perform _refuse('a schedule''s jobs cannot have run_at: the cron line says when they run');
    end if;
    perform _new_request(_find_resource(resource), task, v_schedule.options);

    -- Workers declare it all at once, and under each of its names.
    perform pg_advisory_xact_lock(_lock_key('schedule/' || each_name))
    from unnest(_sorted_names(coalesce(v_schedule.options -> 'aliases', '[]') || to_jsonb(name))) each_name;
    if name = task then
        perform _follow_renaming(name, v_schedule.options -> 'aliases');
    end if;
    select * into v_old from _schedule where _schedule.name = name for no key update;
    v_schedule.cron := btrim(regexp_replace(cron, '\s+', ' ', 'g'));
    v_schedule.timezone := case when timezone = v_old.timezone then timezone else _checked_zone(timezone) end;
    -- An unchanged timetable keeps its place, or a restart would forget the run that it missed.
    next_at := case when (v_schedule.cron, v_schedule.timezone) = (v_old.cron, v_old.timezone) then v_old.next_at
        else _cron_next(_checked_cron(cron), v_schedule.timezone, _now()) end;
    if next_at is null then
        perform _refuse_cron(cron, 'no such day ever comes');
    end if;
    details := jsonb_build_object('paused', v_old.paused is true);
    status := case
        when v_old.name is null then 'created'
        when (v_schedule.cron, v_schedule.timezone, v_schedule.missed, v_schedule.overlap, task, resource,
            v_schedule.args, v_schedule.options)
            = (v_old.cron, v_old.timezone, v_old.missed, v_old.overlap, v_old.task, v_old.resource,
                v_old.args, v_old.options) then 'unchanged'
        else 'changed' end;
    if status <> 'unchanged' then
        insert into _schedule (
            name, cron, timezone, missed, overlap, task, resource, args, options, next_at, due_at)
        values (name, v_schedule.cron, v_schedule.timezone, v_schedule.missed, v_schedule.overlap, task, resource,
            v_schedule.args, v_schedule.options, next_at, next_at)
        on conflict on constraint _schedule_pkey do update set
            cron = v_schedule.cron, timezone = v_schedule.timezone, missed = v_schedule.missed,
            overlap = v_schedule.overlap, task = task,
            resource = resource, args = v_schedule.args, options = v_schedule.options, next_at = next_at,
            due_at = case when not _schedule.paused then next_at end;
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
    delete from _schedule where _schedule.name = drop_schedule.name;
    status := case when found then 'dropped' else 'not_found' end;
    details := '{}';
end $$;
comment on function drop_schedule is
    'Removes a schedule, and leaves its jobs alone. The status is dropped or not_found.';

create or replace function pause_schedule(name text) returns void
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
declare
    v_schedule _schedule := _lock_schedule(name);
begin
    update _schedule set paused = true, due_at = null where _schedule.name = v_schedule.name;
end $$;
comment on function pause_schedule is 'Stops a schedule from firing until it is resumed.';

create or replace function resume_schedule(name text) returns void
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
declare
    v_schedule _schedule := _lock_schedule(name);
begin
    if v_schedule.paused then
        v_schedule.next_at := _cron_next(_parse_cron(v_schedule.cron), v_schedule.timezone,
            greatest(_now(), v_schedule.last_at));
        update _schedule set paused = false, next_at = v_schedule.next_at, due_at = v_schedule.next_at
        where _schedule.name = v_schedule.name;
        perform _announce_schedule(v_schedule.next_at);
    end if;
end $$;
comment on function resume_schedule is
    'Lets a paused schedule fire again. The times that passed meanwhile are not made up for.';

create or replace function _enqueue_scheduled(p_schedule _schedule, p_for timestamptz, p_call_id uuid)
returns bigint language plpgsql as $$
begin
    perform _check_active(p_schedule.options ->> 'tenant');
    return enqueue(p_schedule.task, p_schedule.args, p_schedule.resource, call_id => p_call_id,
        options => p_schedule.options || jsonb_build_object(
        'metadata', coalesce(p_schedule.options -> 'metadata', '{}') || jsonb_build_object(
            'schedule', p_schedule.name,
            'scheduled_for', to_char(p_for at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"'))));
end $$;

create or replace function run_schedule(name text, call_id uuid default null) returns bigint
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
declare
    v_schedule _schedule := _lock_schedule(name);
    v_id bigint := _enqueue_scheduled(v_schedule, _now(), call_id);
begin
    update _schedule set last_id = v_id, runs = runs + 1
    where _schedule.name = v_schedule.name and _schedule.last_id is distinct from v_id;
    return v_id;
end $$;
comment on function run_schedule is
    'Enqueues a schedule''s job now, outside its timetable and even if it is paused. Returns the id.';

-- Deals with the first due time of a locked schedule, and returns the row as it is to be saved.
create or replace function _fire_once(inout schedule _schedule, p_cron _cron, p_now timestamptz)
language plpgsql set lock_timeout = '100ms' as $$
declare
    v_overlaps boolean := schedule.overlap <> 'allow' and _live_resource(schedule.last_id) is not null;
    v_held boolean := schedule.due_at > schedule.next_at;  -- it is late because it waited for the run before
    v_for timestamptz := schedule.next_at;
    v_skip text;
begin
    if v_overlaps and schedule.overlap = 'wait' then
        schedule.due_at := p_now + interval '2 seconds';
        return;
    end if;
    if schedule.missed <> 'all' then
        v_for := _cron_latest(p_cron, schedule.timezone, schedule.next_at, p_now);
    end if;
    if v_overlaps then
        v_skip := format('job %s, the run before, had not ended', schedule.last_id);
    elsif schedule.missed = 'skip' and p_now - (case when v_held then schedule.due_at else v_for end) > '1 minute' then
        v_skip := 'no client was running at the time';
    else
        begin
            schedule.last_id := _enqueue_scheduled(schedule, v_for, null);
            schedule.last_at := v_for;
            schedule.runs := schedule.runs + 1;
        exception when sqlstate 'CO000' or data_exception then  -- such as a full or dropped resource
            v_skip := sqlerrm;
        when lock_not_available then  -- an open transaction is making the job of its unique key
            schedule.due_at := p_now + interval '2 seconds';
            return;
        end;
    end if;
    if v_skip is not null then
        schedule.skips := schedule.skips + 1;
        schedule.skipped_at := v_for;
        schedule.skip_reason := v_skip;
    end if;
    schedule.next_at := _cron_next(p_cron, schedule.timezone, v_for);
    schedule.due_at := schedule.next_at;
end $$;

-- Fires up to 200 due times, and returns the seconds until it should be called again.
create or replace function _fire_schedules(p_now timestamptz) returns double precision
language plpgsql set plan_cache_mode = force_generic_plan as $$
declare
    v_due_at timestamptz := (select min(due_at) from _schedule);
    v_fired integer := 0;
    v_schedule _schedule;
    v_cron _cron;
begin
    if (v_due_at <= p_now) is not true then
        return _seconds_until(v_due_at);
    end if;
    for v_schedule in
        select * from _schedule where due_at <= p_now order by due_at limit 200 for no key update skip locked
    loop
        v_cron := _parse_cron(v_schedule.cron);
        loop
            v_schedule := _fire_once(v_schedule, v_cron, p_now);
            v_fired := v_fired + 1;
            exit when (v_schedule.due_at <= p_now) is not true or v_fired >= 200;
        end loop;
        update _schedule set
            next_at = v_schedule.next_at, due_at = v_schedule.due_at, last_at = v_schedule.last_at,
            last_id = v_schedule.last_id, runs = v_schedule.runs,
            skips = v_schedule.skips, skipped_at = v_schedule.skipped_at, skip_reason = v_schedule.skip_reason
        where name = v_schedule.name;
        exit when v_fired >= 200;
    end loop;
    v_due_at := (select min(due_at) from _schedule);
    -- What is still due and was not reached is in another caller's hands.
    return case when v_due_at <= p_now and v_fired < 200 then 1 else _seconds_until(v_due_at) end;
end $$;

create or replace view schedules as
select _schedule.name, _schedule.cron, _schedule.timezone, _schedule.task, _schedule.resource,
    _schedule.options ->> 'tenant' as tenant, _schedule.missed, _schedule.overlap,
    _schedule.paused, case when not _schedule.paused then _schedule.next_at end as next_at,
    _schedule.last_at, _schedule.last_id,
    coalesce(
        (select 'running' from _lease where id = _schedule.last_id),
        (select 'waiting' from _waiting where id = _schedule.last_id),
        (select state from history_of(_schedule.last_id) order by attempt desc limit 1)) as last_state,
    _schedule.runs, _schedule.skips, _schedule.skipped_at, _schedule.skip_reason,
    case when (table _payloads_shown) then _payload(_schedule.args) end as args, _schedule.options
from _schedule
order by _schedule.name;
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
