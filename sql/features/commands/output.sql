-- What jobs print: the one store of commands', handlers' and runners' output. logs.sql reads it.
--
-- An attempt's output is numbered chunks of two streams. Each chunk knows where in its stream it
-- starts, so a reader can tell how much is missing before it, whoever dropped that. Nothing here
-- locks a lease or a ledger.

-- Of each stream of an attempt. A batch's lines have more, since their output is their result.
create or replace function _output_limit(p_id bigint) returns bigint
language plpgsql stable as $$
begin
    return case when exists (select from _batch_line where job_id = p_id) then 1 << 30 else 16 << 20 end;
end $$;

-- A chunk counts for more than its bytes, so that empty ones are limited too.
create or replace function _output_cost(p_bytes bigint, p_chunks bigint) returns bigint
language sql immutable return p_bytes + 64 * p_chunks;

-- The attempt that a token holds or held: what a job printed before it lost its lease is worth keeping.
create or replace function _attempt_of_token(p_id bigint, p_token bigint) returns bigint
language plpgsql stable as $$
begin
    return coalesce(
        (select attempt from _lease where id = p_id and token = p_token and task is not null),
        (select attempt from _attempts_of(p_id) where token = p_token and task is not null and not options ? 'erased_at'
         limit 1));
end $$;

-- Drops the stream's first chunks until it is within the limit.
create or replace function _keep_end(inout stored _output_stream, p_limit bigint)
language plpgsql as $$
declare
    v record;
begin
    for v in
        select sequence, octet_length(bytes) as size from _output_chunk
        where id = stored.id and attempt = stored.attempt and stream = stored.stream and sequence > stored.dropped_to
        order by sequence
    loop
        exit when _output_cost(stored.kept, stored.chunks) <= p_limit;
        delete from _output_chunk where id = stored.id and attempt = stored.attempt and sequence = v.sequence;
        stored.kept := stored.kept - v.size;
        stored.chunks := stored.chunks - 1;
        stored.dropped_to := v.sequence;
    end loop;
end $$;

-- Stores a chunk once, and returns whether its stream lacks anything. A null p_start means after the
-- chunks with lower numbers.
create or replace function _store_chunk(
    p_id bigint, p_attempt bigint, p_sequence bigint, p_stream text, p_start bigint, p_bytes bytea
) returns boolean language plpgsql as $$
declare
    v_size bigint := octet_length(p_bytes);
    v_stored _output_stream;
    v_next_start bigint;
begin
    if (p_stream in ('stdout', 'stderr') and p_sequence >= 0 and coalesce(p_start, 0) >= 0 and v_size >= 0) is not true then
        perform _refuse('a chunk of output has data, the stream stdout or stderr, and a sequence and a start from 0 up');
    end if;
    insert into _output_stream (id, attempt, stream, written, kept, chunks, checked_at)
    values (p_id, p_attempt, p_stream, 0, 0, 0, _now()) on conflict do nothing;
    select * into v_stored from _output_stream
    where id = p_id and attempt = p_attempt and stream = p_stream for no key update;
    if p_sequence <= v_stored.dropped_to
        or exists (select from _output_chunk where id = p_id and attempt = p_attempt and sequence = p_sequence)
    then
        return v_stored.written > v_stored.kept;
    end if;
    if p_start is null then
        with overtaking as (
            update _output_chunk set start = start + v_size
            where id = p_id and attempt = p_attempt and sequence > p_sequence and stream = p_stream returning start)
        select min(start) - v_size into v_next_start from overtaking;
    end if;
    insert into _output_chunk (id, attempt, sequence, stream, start, written_at, bytes)
    values (p_id, p_attempt, p_sequence, p_stream, coalesce(p_start, v_next_start, v_stored.written), _now(), p_bytes);
    v_stored.written := greatest(v_stored.written, coalesce(p_start, v_stored.written) + v_size);
    v_stored.kept := v_stored.kept + v_size;
    v_stored.chunks := v_stored.chunks + 1;
    if _output_cost(v_stored.kept, v_stored.chunks) > _output_limit(p_id) then
        v_stored := _keep_end(v_stored, _output_limit(p_id));
    end if;
    update _output_stream
    set written = v_stored.written, kept = v_stored.kept, chunks = v_stored.chunks, dropped_to = v_stored.dropped_to
    where id = p_id and attempt = p_attempt and stream = p_stream;
    return v_stored.written > v_stored.kept;
end $$;

create or replace function append_output(chunks jsonb)
returns table (id bigint, token bigint, stream text, status text, details jsonb)
language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_attempt bigint;
    v record;
begin
    details := '{}';
    for v in
        select * from jsonb_to_recordset(chunks)
            as given (id bigint, token bigint, sequence bigint, stream text, start bigint, data text)
    loop
        v_attempt := _attempt_of_token(v.id, v.token);
        status := case
            when v_attempt is null then 'lease_lost'
            when _store_chunk(v.id, v_attempt, v.sequence, v.stream, v.start, decode(v.data, 'base64')) then 'cut' end;
        continue when status is null;
        select v.id, v.token, v.stream into id, token, stream;
        return next;
    end loop;
end $$;
comment on function append_output is
    'Stores each {"id", "token", "sequence", "stream", "data"} of a JSON array once. `data` is base64, and an optional '
    '"start" counts the stream''s bytes before it. Returns a row for each chunk that was refused (lease_lost) or whose '
    'stream is no longer whole (cut).';

-- Bytes as text, with each that is NUL or no part of a UTF-8 character spelled as \xff.
create or replace function _output_text(p_bytes bytea) returns text
language plpgsql stable as $$
begin
    return convert_from(p_bytes, 'UTF8');
exception when character_not_in_repertoire then
    return (
        select string_agg(coalesce(convert_from(decode(piece[1], 'hex'), 'UTF8'), '\x' || piece[2]), '' order by nth)
        from regexp_matches(encode(p_bytes, 'hex'), replace(
            '((?:0[1-9a-f]|[1-7].|(?:c[2-9a-f]|d.)~|(?:e0[ab].|e[1-9a-cef]~|ed[89].)~|(?:f0[9ab].|f[1-3]~|f48.)~~)+)|(..)',
            '~', '[89ab].'), 'g') with ordinality pieces (piece, nth));
end $$;

-- Output stays for as long as its job is live or in history.
create or replace function _prune_output(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_before timestamptz := p_now - (select retention from _housekeeping);
    v_left bigint := 20000;  -- in rows, and in units of 16 KiB
    v_stored _output_stream;
begin
    for v_stored in
        select * from _output_stream where checked_at < v_before order by checked_at limit 2000 for update skip locked
    loop
        if _is_known(v_stored.id) then
            update _output_stream set checked_at = v_before + interval '1 day'
            where id = v_stored.id and attempt = v_stored.attempt and stream = v_stored.stream;
        else
            delete from _output_chunk where id = v_stored.id and attempt = v_stored.attempt and stream = v_stored.stream;
            delete from _output_stream where id = v_stored.id and attempt = v_stored.attempt and stream = v_stored.stream;
            v_left := v_left - v_stored.chunks - (v_stored.kept >> 14);
        end if;
        v_left := v_left - 10;
        exit when v_left <= 0;
    end loop;
    return v_left <= 0;
end $$;
