-- Batches: the SQL behind `coordinator batch`.
--
-- A batch is a named list of shell lines. Each line is an ordinary job of the task 'shell:NAME', so
-- its state lives in the kernel's tables. The batch adds only which job is which line, and whether
-- its outcome has been printed yet.
--
-- Anyone may enqueue a job of that task, so its name proves nothing. A line also has the option
-- `batch`, which no caller can give, and a batch's own workers get only jobs that have it.

create or replace function _batches_options() returns jsonb
language sql immutable as $$ select '{
    "batch": {"private": true, "lane": true}
}'::jsonb $$;

create or replace view batches as
select name, resource, directory, created_at,
    (select count(*) from _batch_line where batch_id = _batch.id) as lines,
    (select count(*) from _batch_line
     where batch_id = _batch.id
         and (exists (select from _waiting w where w.id = job_id)
             or exists (select from _lease s where s.id = job_id))) as unfinished
from _batch;

create or replace function _find_batch(p_name text) returns _batch
language plpgsql stable as $$
declare
    v_batch _batch;
begin
    select * into v_batch from _batch where name = p_name;
    if not found then
        perform _refuse(
            format('unknown batch %s: `coordinator batch --list` shows them', _quoted(p_name)));
    end if;
    return v_batch;
end $$;

-- Stable, so that both tables are read in the caller's snapshot and no move between them is missed.
create or replace function _is_live(p_id bigint) returns boolean
language sql stable as $$
    select exists (select from _waiting where id = p_id)
        or exists (select from _lease where id = p_id)
$$;

create or replace function _batch_attempt(p_id bigint) returns setof _archive
language plpgsql stable rows 1 as $$
begin
    return query select * from _attempts_of(p_id) order by attempt desc, finished_at desc limit 1;
end $$;

-- Call this and add_batch_lines in one transaction, so that a batch is whole or absent.
create or replace function create_batch(name text, resource text, directory text) returns void
language plpgsql security definer set search_path from current as $$
begin
    perform _find_resource(resource);
    -- The name goes into a task's name, where * is a wildcard, and into the command that resumes it.
    if name is null or name !~ '^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$' then
        perform _refuse(format(
            'a batch''s name is up to 100 letters, digits, dots, dashes and underscores, not %s',
            _quoted(name)));
    end if;
    insert into _batch (name, resource, directory, created_at, closed)
    values (name, resource, directory, _now(), false)
    on conflict do nothing;
    if not found then
        perform _refuse(format('batch %1$s exists: continue it with --resume %1$s', name));
    end if;
end $$;

-- `lines` is [{"line": 1, "command": "..."}, ...]. `settings` goes into every job's arguments.
create or replace function add_batch_lines(
    batch text, lines jsonb, settings jsonb default '{}', options jsonb default '{}'
) returns void
language plpgsql security definer set search_path from current as $$
declare
    v_batch _batch := _find_batch(batch);
    r _resource := _find_resource(v_batch.resource);
    v_args jsonb := (
        select jsonb_agg(settings || value order by ordinality) from jsonb_array_elements(lines) with ordinality);
    v_ids bigint[];
    w _waiting;
begin
    if v_batch.closed is not false then
        perform _refuse(format('batch %s has been opened, and takes no more lines', v_batch.name));
    end if;
    perform _check_args(v_args);
    w := _new_request(r, 'shell:' || v_batch.name, options);
    w.options := w.options || jsonb_build_object('batch', v_batch.name);
    v_ids := _submit(r, w, v_args, null, null);
    insert into _batch_line (batch_id, line, job_id)
    select v_batch.id, (args -> 'line')::bigint, id
    from rows from (jsonb_array_elements(lines), unnest(v_ids)) as added (args, id);
end $$;

-- The options of a worker that registers. One that runs a batch's task alone is that batch's own.
create or replace function _with_batch(p_worker_options jsonb, p_tasks jsonb) returns jsonb
language sql stable as $$
    select p_worker_options || coalesce((
        select jsonb_build_object('batch', _batch.name)
        from jsonb_object_keys(p_tasks) task join _batch on _batch.name = substr(task, 7)
        where starts_with(task, 'shell:') and p_tasks - task = '{}' and _batch.closed is not null), '{}')
$$;

-- The lines of a batch made by format 1 lack the option, so its workers ask before they run a job.
create or replace function is_batch_line(batch text, id bigint) returns boolean
language sql stable security definer set search_path from current as $$
    select exists (
        select from _batch_line join _batch on _batch.id = _batch_line.batch_id
        where _batch.name = $1 and _batch_line.job_id = $2)
$$;

-- Lines that were retried after their outcome was printed are to be printed again; with `replay`,
-- every line is. `ended` counts the lines that remain printed, and `failed` is among those.
create or replace function open_batch(batch text, replay boolean default false)
returns table (
    resource text, directory text, lines bigint, ended bigint, failed bigint,
    opened_at timestamptz, details jsonb)
language plpgsql security definer set search_path from current as $$
declare
    v_batch _batch := _find_batch(batch);
begin
    if v_batch.directory is null then
        perform _refuse(format('batch %s has been erased', v_batch.name), 'CO034');
    end if;
    update _batch set closed = true where id = v_batch.id and not closed;
    update _batch_line set reported = null
    where batch_id = v_batch.id and reported is not null
        and (replay or _is_live(job_id)
            or exists (select from _attempts_of(job_id) where finished_at > reported));
    return query
    select v_batch.resource, v_batch.directory, count(*), count(reported),
        count(*) filter (where reported is not null and exists (
            select from _batch_attempt(job_id) where state <> 'completed')),
        _now(), '{}'::jsonb
    from _batch_line where batch_id = v_batch.id;
end $$;

-- The next lines that have ended and are still to be printed. Jobs start in line order, so it is
-- enough to look at the first unprinted ones, and a call costs the same in a batch of any size.
create or replace function batch_outcomes(batch text, in_order boolean default false)
returns table (
    line bigint, id bigint, command text, state text, error text, token bigint, result jsonb,
    details jsonb)
language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
declare
    v_batch _batch := _find_batch(batch);
    v_line _batch_line;
    v_returned integer := 0;
begin
    for v_line in
        select * from _batch_line where _batch_line.batch_id = v_batch.id and _batch_line.reported is null
        order by _batch_line.line
        limit 200 + (select count(*) from _lease where task = 'shell:' || v_batch.name)
            + (select count(*) from _waiting where parked is not null and task = 'shell:' || v_batch.name
               and resource_id = (select r.id from _resource r where r.name = v_batch.resource))
    loop
        if _is_live(v_line.job_id) then
            exit when in_order;
            continue;
        end if;
        return query
        select v_line.line, v_line.job_id, latest.args ->> 'command', coalesce(latest.state, 'forgotten'),
            coalesce(latest.error, latest.cause), latest.token, _payload(latest.result),
            jsonb_build_object('attempt', latest.attempt, 'erased', _erasure_reason(latest.options), 'printed', (
                select jsonb_object_agg(stream, written) from _output_stream
                where _output_stream.id = v_line.job_id and attempt = latest.attempt))
        from (select) as one left join _batch_attempt(v_line.job_id) latest on true;
        v_returned := v_returned + 1;
        exit when v_returned = 200;
    end loop;
end $$;

-- Records that these lines were printed, and says how the batch stands. `next_id` is the first job
-- still to be printed, or null when there is none.
create or replace function batch_progress(batch text, printed bigint[] default '{}')
returns table (running bigint, next_id bigint, details jsonb)
language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
declare
    v_batch _batch := _find_batch(batch);
begin
    update _batch_line
    set reported = coalesce((select finished_at from _batch_attempt(job_id)), _now())
    where batch_id = v_batch.id and line = any(printed) and not _is_live(job_id);
    return query
    select (select count(*) from _lease where task = 'shell:' || v_batch.name),
        (select job_id from _batch_line where batch_id = v_batch.id and reported is null
         order by line limit 1),
        '{}'::jsonb;
end $$;

-- Outcomes are those of the whole batch. Times are in seconds, and of attempts begun after `since`.
create or replace function batch_summary(batch text, since timestamptz default '-infinity')
returns jsonb
language plpgsql stable security definer set search_path from current as $$
declare
    v_batch _batch := _find_batch(batch);
begin
    return (
        with attempts as materialized (
            select _batch_line.line, h.state, h.weight, h.ready_at, h.admitted_at, h.finished_at, h.attempt
            from _batch_line, _attempts_of(_batch_line.job_id) h
            where _batch_line.batch_id = v_batch.id
        ), outcomes as materialized (
            select _batch_line.line, _batch_line.job_id,
                case when _is_live(_batch_line.job_id) then 'unfinished'
                    when last.state = 'interrupted' then 'failed'
                    else coalesce(last.state, 'forgotten') end as state
            from _batch_line left join (
                select distinct on (line) line, state from attempts
                order by line, attempt desc, finished_at desc) last using (line)
            where _batch_line.batch_id = v_batch.id
        ), runs as (
            select *, _seconds(admitted_at - ready_at) as waited,
                _seconds(finished_at - admitted_at) as ran
            from attempts where admitted_at >= since
        )
        select jsonb_build_object(
            'batch', v_batch.name,
            'resource', v_batch.resource,
            'capacity', (select capacity from _resource where name = v_batch.resource),
            'interrupted_attempts', (select count(*) from attempts where state = 'interrupted'),
            'elapsed', _seconds(max(finished_at) - min(admitted_at)),
            'slot_seconds', sum(ran * weight),
            'peak_slots', (
                select max(busy) from (
                    select sum(change) over (order by moment, change rows unbounded preceding)
                    from runs,
                        lateral (values (admitted_at, weight), (finished_at, -weight))
                            as changes (moment, change)) as levels (busy)),
            'wait_median', percentile_cont(0.5) within group (order by waited),
            'wait_max', max(waited),
            'run_median', percentile_cont(0.5) within group (order by ran),
            'run_max', max(ran),
            'failures', (
                select coalesce(jsonb_agg(jsonb_build_object(
                    'line', line, 'id', latest.id, 'command', latest.args ->> 'command',
                    'error', coalesce(latest.error, latest.cause)) order by line), '[]')
                from (select * from outcomes where state = 'failed' order by line limit 10) failed,
                    _batch_attempt(failed.job_id) latest))
            || (select jsonb_build_object(
                    'lines', count(*),
                    'completed', count(*) filter (where state = 'completed'),
                    'failed', count(*) filter (where state = 'failed'),
                    'cancelled', count(*) filter (where state = 'cancelled'),
                    'unfinished', count(*) filter (where state = 'unfinished'),
                    'forgotten', count(*) filter (where state = 'forgotten'))
                from outcomes)
        from runs);
end $$;

-- Cancels, or retries, up to 200 lines. Call it again with the line that it returns until that is
-- null: each call holds the resource's lock. Cancelling goes backwards, so that a slot which it
-- frees does not start a line that it has yet to reach.
create or replace function change_batch(batch text, action text, from_line bigint default null)
returns table (changed bigint, next_line bigint, details jsonb)
language plpgsql security definer set search_path from current as $$
declare
    v_batch _batch := _find_batch(batch);
    v_line _batch_line;
begin
    changed := 0;
    details := '{}';
    if action = 'cancel' then
        for v_line in
            select * from _batch_line
            where batch_id = v_batch.id and line <= coalesce(from_line, 9223372036854775807)
            order by line desc limit 200
        loop
            next_line := v_line.line - 1;
            continue when not _is_live(v_line.job_id);
            changed := changed + (select count(*) from cancel(v_line.job_id) where status <> 'not_found');
        end loop;
    elsif action = 'retry' then
        perform _hold_payloads();
        for v_line in
            select * from _batch_line where batch_id = v_batch.id and line >= coalesce(from_line, 0)
            order by line limit 200
        loop
            next_line := v_line.line + 1;
            continue when not exists (
                select from _batch_attempt(v_line.job_id) where state <> 'completed' and not options ? 'erased_at');
            changed := changed + (select count(*) from retry(v_line.job_id) where status = 'queued');
        end loop;
    else
        perform _refuse(format('action must be cancel or retry, not %s', _quoted(action)));
    end if;
    return next;
end $$;

-- A line's stored output as parts of 1 MiB. Their numbers stay clear of those of a runner's own chunks.
create or replace function write_batch_output(
    id bigint, token bigint, stream text, part integer, bytes bytea
) returns void
language sql security definer set search_path from current as $$
    select _store_chunk(id, attempt, (1::bigint << 40) + 2 * part + (stream = 'stderr')::integer, stream, null, bytes)
    from _batch_line, _attempt_of_token(id, token) attempt where job_id = id and attempt is not null
$$;

create or replace function read_batch_output(id bigint, token bigint, stream text, part integer)
returns bytea
language sql stable security definer set search_path from current as $$
    select string_agg(substring(bytes from (low - start + 1)::integer for 1 << 20), ''::bytea order by sequence)
    from _output_stream stored join _output_chunk chunk using (id, attempt, stream), lateral (select $4::bigint << 20 as low) asked
    where (stored.id, stored.attempt, stored.stream) = ($1, (select _attempt_of_token($1, $2)), $3) and written = kept
        and start < low + (1 << 20) and start + octet_length(bytes) > low
$$;

-- A batch is forgotten once history has forgotten all of its lines. Each new batch prunes a few.
create or replace function prune_batches() returns void
language sql security definer set search_path from current as $$
    delete from _batch where id in (
        select id from _batch
        where created_at < _now() - (select retention from _housekeeping)
            and not exists (
                select from _batch_line
                where batch_id = _batch.id and _is_known(job_id))
        limit 4 for update skip locked)
$$;

comment on function create_batch is 'Starts a batch of shell lines. Call add_batch_lines in the same transaction.';
comment on function add_batch_lines is 'Enqueues a job for each {"line", "command"} of a JSON array.';
comment on function open_batch is 'Begins or resumes following a batch, and says how it stands. It then takes no more lines.';
comment on function is_batch_line is 'Whether a job is one of the batch''s lines.';
comment on function batch_outcomes is 'The next lines that have ended and are still to be printed.';
comment on function batch_progress is 'Records that lines were printed, and says what is left.';
comment on function batch_summary is 'A batch''s outcomes, slot use and waits.';
comment on function change_batch is 'Cancels or retries up to 200 lines. Call it again from next_line until that is null.';
comment on function write_batch_output is 'Stores a part of a running line''s output.';
comment on function read_batch_output is 'One MiB of a line''s output, or null unless all of that stream is stored.';
comment on function prune_batches is 'Forgets a few batches whose lines history has forgotten.';
comment on view batches is 'Each batch of shell lines.';
select _describe_columns('batches', '{
    "name": "Its name.", "resource": "The resource of its jobs.", "directory": "Where it was started. Null once it is erased.",
    "created_at": "When.", "lines": "How many lines it has.", "unfinished": "How many wait or run."}');
