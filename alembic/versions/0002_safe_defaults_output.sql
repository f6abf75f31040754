-- What jobs print, in one place. sql/features/commands/output.sql explains it.

create table _output_stream (
    id bigint not null,
    attempt bigint not null,
    stream text not null,
    written bigint not null,                -- all the bytes that were printed
    kept bigint not null,                   -- those in its chunks
    chunks integer not null,
    dropped_to bigint not null default -1,  -- the last sequence number that made room for later ones
    checked_at timestamptz not null,        -- the retention counts from here
    primary key (id, attempt, stream)
) with (fillfactor = 70);
create index _output_stream_checked on _output_stream (checked_at);

create table _output_chunk (
    id bigint not null,
    attempt bigint not null,
    sequence bigint not null,
    stream text not null,
    start bigint not null,  -- how many bytes of its stream came before it
    written_at timestamptz not null,
    bytes bytea not null,
    primary key (id, attempt, sequence)
);

with lines as (
    select id, attempt, token, finished_at as at, result from _history where id in (select job_id from _batch_line)
    union all
    select id, attempt, token, finished_at, result from _archive where id in (select job_id from _batch_line)
    union all
    select id, attempt, token, admitted_at, null from _lease where id in (select job_id from _batch_line)
), pieces (id, attempt, sequence, stream, written_at, bytes, missing) as (
    select request_id, attempt, sequence, stream, written_at, convert_to(text, 'UTF8'), 0
    from _output join _execution on _execution.id = execution
    union all
    -- The end of these was dropped. An empty chunk says at least how much.
    select request_id, attempt, coalesce(last_sequence + 1, 0), 'stdout', coalesce(last_at, created_at), '',
        greatest(output_bytes - coalesce(cost, 0) - 64, 1)
    from _execution, lateral (
        select max(sequence) as last_sequence, max(written_at) as last_at, sum(octet_length(text) + 64) as cost
        from _output where execution = _execution.id) stored
    where output_truncated
    union all
    select id, attempt, (1::bigint << 40) + 2 * part + (stream = 'stderr')::integer, stream, at, bytes, 0
    from _batch_output join lines on (lines.id, lines.token) = (job_id, _batch_output.token)
    union all
    select id, attempt, (1::bigint << 40) + (stream = 'stderr')::integer, stream, at, convert_to(result ->> stream, 'UTF8'), 0
    from lines, unnest(array['stdout', 'stderr']) stream where result ->> stream <> ''
)
insert into _output_chunk
select id, attempt, sequence, stream,
    sum(octet_length(bytes) + missing) over (partition by id, attempt, stream order by sequence) - octet_length(bytes),
    written_at, bytes
from pieces where id is not null and attempt is not null
on conflict do nothing;

insert into _output_stream (id, attempt, stream, written, kept, chunks, checked_at)
select id, attempt, stream, max(start + octet_length(bytes)), sum(octet_length(bytes)), count(*), max(written_at)
from _output_chunk group by id, attempt, stream;

drop table _output, _batch_output;
alter table _execution drop column output_bytes, drop column output_truncated;
