-- Reading what jobs have printed. It is a payload, like their arguments and results.

-- The leases that print for a job: its gang's members by rank, or itself.
create or replace function _printers(p_id bigint) returns table (id bigint, rank integer)
language plpgsql stable rows 1 as $$
declare
    v_members bigint[] := _gang_members(p_id);
begin
    return query
    select member, case when v_members is not null then nth::integer - 1 end
    from unnest(coalesce(v_members, array[p_id])) with ordinality members (member, nth);
end $$;

-- Whether more can come: queued, running or ended, for the job or for one attempt. Refuses what has no output to read.
create or replace function _logs_status(p_id bigint, p_attempt bigint, p_rank integer) returns text
language plpgsql stable as $$
declare
    v record;
begin
    if not _caller_sees_payloads() then
        perform _refuse('output is a payload, and this role may not read payloads', '42501');
    end if;
    select * into v from (
        select 'running' as status, task, attempt, options from _lease where id = p_id
        union all select 'queued', task, attempt, options from _waiting where id = p_id
        union all (select 'ended', task, attempt, options from _attempts_of(p_id) order by attempt desc limit 1)
        limit 1) request;
    if not found then
        perform _refuse(format('there is no job %s, or its history has expired', p_id), 'CO008');
    elsif v.task is null then
        perform _refuse(format('request %s is a ticket: its output stays with the program that asked for it', p_id));
    elsif p_attempt < 1 or (p_attempt > v.attempt and v.status = 'ended') then
        perform _refuse(format('job %s has no attempt %s: its last is number %s', p_id, p_attempt, v.attempt));
    elsif p_rank is not null and not v.options ? 'hosts' then
        perform _refuse(format('job %s has no ranks, since it is not a gang', p_id));
    elsif p_rank not between 0 and (v.options -> 'hosts')::integer - 1 then
        perform _refuse(format('job %s has the ranks 0 to %s', p_id, (v.options -> 'hosts')::integer - 1));
    end if;
    perform _refuse_if_erased(p_id, v.options, 'has no output');
    return case when p_attempt < v.attempt then 'ended' when p_attempt > v.attempt then 'queued' else v.status end;
end $$;

create or replace function logs(id bigint, attempt bigint default null, rank integer default null)
returns table (of_attempt bigint, of_rank integer, stream text, written_at timestamptz, dropped bigint, text text, bytes bytea)
language plpgsql stable security definer set search_path from current set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
begin
    perform _logs_status(id, attempt, rank);
    return query
    select chunk.attempt, printer.rank, chunk.stream, chunk.written_at, chunk.dropped, _output_text(chunk.bytes), chunk.bytes
    from _printers(id) printer, lateral (
        select stored.*,
            stored.start - lag(stored.start + octet_length(stored.bytes), 1, 0::bigint)
                over (partition by stored.attempt, stored.stream order by stored.sequence) as dropped,
            max(stored.written_at) over (order by stored.attempt, stored.sequence) as shown_at
        from _output_chunk stored
        where stored.id = printer.id and stored.attempt = coalesce(attempt, stored.attempt)) chunk
    where rank is null or printer.rank = rank
    order by chunk.attempt, chunk.shown_at, printer.rank, chunk.sequence;
end $$;
comment on function logs is
    'What a job has printed so far, in chunks and in order: in all attempts and by all members of its gang, unless one '
    'is named. `dropped` counts the bytes of that stream that are missing before the chunk. Needs the right to read payloads.';

-- A cursor is an attempt and, for each rank, how many of its sequence numbers have been passed.
create or replace function _parse_cursor(p_cursor text) returns bigint[]
language plpgsql as $$
begin
    if p_cursor !~ '^[0-9]{1,18}(\.[0-9]{1,18})*$' then
        perform _refuse(format('%s is not a cursor that an earlier answer gave', _quoted(p_cursor)));
    end if;
    return string_to_array(p_cursor, '.');
end $$;

-- The cursor before about the last p_bytes of an attempt, which its members share.
create or replace function _tail_cursor(p_ids bigint[], p_attempt bigint, p_bytes bigint, p_stream text) returns bigint[]
language plpgsql stable as $$
begin
    return p_attempt || array(
        select coalesce((
            select min(sequence) from (
                select sequence, sum(octet_length(bytes)) over (order by sequence desc) - octet_length(bytes) as later
                from _output_chunk where id = member and attempt = p_attempt and stream = coalesce(p_stream, stream)
                order by sequence desc limit greatest(1000 / cardinality(p_ids), 1)) newest
            where later < greatest(p_bytes / cardinality(p_ids), 1)), 0)
        from unnest(p_ids) with ordinality members (member, nth) order by nth);
end $$;

-- It is stable, so that `status` and the chunks are of one snapshot: after `ended`, nothing is left to come.
create or replace function poll_logs(
    id bigint, attempt bigint default null, rank integer default null, after text default null, tail bigint default null,
    stream text default null, out status text, out more boolean, out cursor text, out chunks jsonb, out details jsonb
) language plpgsql stable security definer set search_path from current set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_ids bigint[];
    v_ranks integer[];
    v_cursor bigint[] := _parse_cursor(after);
    v_chunks jsonb[] := '{}';
    v_size bigint := 0;
    v record;
begin
    status := _logs_status(id, attempt, rank);
    if stream not in ('stdout', 'stderr') then
        perform _refuse(format('stream must be stdout or stderr, not %s', _quoted(stream)));
    end if;
    select array_agg(printer.id), array_agg(printer.rank) into v_ids, v_ranks
    from _printers(id) printer where rank is null or printer.rank = rank;
    if tail is not null and after is null then
        v_cursor := _tail_cursor(v_ids, coalesce(attempt, (
            select max((select max(stored.attempt) from _output_stream stored where stored.id = member))
            from unnest(v_ids) member), 1), tail, stream);
    end if;
    v_cursor := coalesce(v_cursor, array[coalesce(attempt, 1)]);
    more := false;
    for v in
        select chunk.*, members.nth from unnest(v_ids) with ordinality members (member, nth), lateral (
            select stored.*, max(stored.written_at) over (order by stored.attempt, stored.sequence) as shown_at
            from _output_chunk stored
            where stored.id = member and stored.attempt <= coalesce(attempt, 9223372036854775807)
                and stored.stream = coalesce(stream, stored.stream)
                and (stored.attempt, stored.sequence) >= (v_cursor[1], coalesce(v_cursor[members.nth + 1], 0))
            order by stored.attempt, stored.sequence limit 1001) chunk
        order by chunk.attempt, chunk.shown_at, members.nth, chunk.sequence
    loop
        more := cardinality(v_chunks) = 1000 or v_size >= 2 << 20;
        exit when more;
        if v.attempt > v_cursor[1] then
            v_cursor := array[v.attempt];
        end if;
        v_cursor[v.nth + 1] := v.sequence + 1;
        v_size := v_size + octet_length(v.bytes);
        v_chunks := v_chunks || jsonb_build_object(
            'attempt', v.attempt, 'rank', v_ranks[v.nth], 'stream', v.stream, 'start', v.start,
            'data', encode(v.bytes, 'base64'));
    end loop;
    cursor := array_to_string(v_cursor, '.', '0');
    chunks := to_jsonb(v_chunks);
    details := '{}';
end $$;
comment on function poll_logs is
    'A page of `logs`, with base64 `data` and each chunk''s `start` in its stream. Pass `cursor` as the next call''s `after`. '
    'All has been read once `more` is false and the status is ended, and not queued or running. `tail` starts about that '
    'many bytes before the end. `stream` keeps to stdout or stderr.';
