-- Where history is, and what must stay of it. sql/admin/partitions.sql explains how these work together.

-- sql/admin/positions.sql explains positions.
create sequence _feed_position;
alter table _history add feed_position bigint;
alter table _history alter feed_position set default nextval('_feed_position');
update _history set feed_position = default where finished_at >= (select totalled_to from _housekeeping);
create index _history_position on _history (feed_position);

alter table _housekeeping
    add unnumbered_to timestamptz,                       -- attempts without a position ended before this
    add sealed_position bigint not null default 0,       -- the last that had been drawn at sealed_at
    add sealed_writers text[] not null default '{}',     -- the transactions that had drawn some, and were open then
    add settled_position bigint not null default 0,
    add settled_at timestamptz not null default '-infinity',
    add totalled_position bigint not null default 0;
update _housekeeping set unnumbered_to = nullif(totalled_to, '-infinity'), sealed_at = totalled_to, settled_at = totalled_to;

-- What retention has removed. A row goes once a later one reaches as far in both ways.
create table _pruned (
    serial bigint primary key,
    last_position bigint not null,
    last_at timestamptz not null
);
-- Of what revision 0001 removed, only the totals tell.
insert into _pruned
select 1, 0, hour + '1 hour' - interval '1 microsecond' from _hourly
where attempts > 0 and hour + '1 hour' <= (select coalesce(min(finished_at), 'infinity') from _history)
order by hour desc limit 1;

create type _feed_cursor as (
    unread int8multirange,
    last bigint,           -- the greatest position read, and that attempt's end, by which it is recognised
    last_at timestamptz,
    prunings bigint,       -- the greatest serial of _pruned that it has been checked against
    since timestamptz,     -- up to the position since_to, attempts that ended before this are left out
    since_to bigint,
    old_at timestamptz,    -- the last that was read of the attempts without a position. Null: none is left
    old_id bigint,
    old_attempt bigint
);

-- The attempts of quiet days, and those past the retention that a job still needs.
create table _archive (like _history, primary key (id, attempt, finished_at))
    with (autovacuum_vacuum_scale_factor = 0.02);
create index _archive_time on _archive (finished_at);
create index _archive_position on _archive (feed_position);

create table _history_day (
    day date primary key,
    unread int8range default '(,)',        -- its partition may hold these ids, besides those in _history_block
    last_id bigint,                        -- no later request ended by this day; null while it is open
    quiet boolean not null default false,  -- its attempts go to the archive
    moved_by xid8,                         -- the last transaction that moved some
    last_position bigint                   -- none of its attempts has a later one; null while it is open
);
create index _history_day_unread on _history_day (day) where unread is not null;
insert into _history_day (day)
select to_date(right(c.relname, 8), 'YYYYMMDD') from pg_inherits i join pg_class c on c.oid = i.inhrelid
where i.inhparent = '_history'::regclass and c.relname ~ '^_history_\d{8}$';

-- The ids in a day's partition, in blocks of 1,024.
create table _history_block (
    block bigint not null,
    day date not null references _history_day on delete cascade,
    ids int8multirange not null,
    primary key (block, day)
);
create index _history_block_day on _history_block (day);

-- Jobs that ended unfinished, and would need other requests if they were retried.
create table _retryable (
    id bigint primary key,
    resource_id bigint not null,
    ended_at timestamptz not null,
    cancelled_by bigint,     -- the ancestor whose cancellation ended it
    task text not null,
    ties bigint[] not null,  -- its root, then its dependencies
    path text collate "C",   -- its parent's, and the key under which that spawned it
    key text collate "C"
);
create index _retryable_cancelled on _retryable (resource_id, path, key, id) where cancelled_by is not null;
create index _retryable_root on _retryable ((ties[1]));
create index _retryable_age on _retryable (ended_at);

-- History before this time has yet to be searched for such jobs. Null: there is none.
alter table _housekeeping add unsearched_to timestamptz;
update _housekeeping set unsearched_to = 'infinity' where exists (select from _history_day);

-- Usage: sql/reports/totals.sql explains these. A row with a unit holds only an amount of that.
alter table _hourly
    add submitted_by text not null default '',
    add unit text not null default '',
    add amount numeric not null default 0,
    add variant bigint not null default 0,  -- stands for submitted_by and unit, which may not fit in the key
    drop constraint _hourly_pkey,
    add primary key (hour, resource_id, tenant, task, variant);

create table _total (span interval not null, like _hourly) with (fillfactor = 80);
alter table _total rename hour to starts_at;
insert into _total
select span, date_bin(span, hour, '2000-01-01Z'), resource_id, tenant, task, sum(attempts), sum(completed), sum(failed),
    sum(cancelled), sum(interrupted), sum(slot_time), sum(wait_time), sum(input_tokens), sum(output_tokens), '', '', 0, 0
from _hourly, unnest('{24 hours, 768 hours}'::interval[]) span group by 1, 2, 3, 4, 5 order by 1, 2;
alter table _total add primary key (span, starts_at, resource_id, tenant, task, variant);

create table _long_hold (
    span tstzrange not null,
    resource_id bigint not null,
    tenant text not null,
    task text not null,
    submitted_by text not null,
    weight integer not null
);
alter table _long_hold replica identity full;
create index _long_hold_span on _long_hold using gist (span);

alter table _housekeeping
    add exact_from timestamptz,     -- before this, only whole hours are known. Null: nothing has gone yet
    add days_from timestamptz,      -- before this, _total may lack hours that _hourly has
    add undetailed_to timestamptz;  -- revision 0001 totalled the history before this, without minutes or costs
update _housekeeping set undetailed_to = totalled_to,
    exact_from = coalesce((select min(day)::timestamp at time zone 'UTC' from _history_day), totalled_to)
where totalled_to > '-infinity';
