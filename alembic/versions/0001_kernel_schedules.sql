create table _schedule (
    name text primary key,
    cron text not null,
    timezone text not null,
    missed text not null,
    overlap text not null,
    task text not null,
    resource text not null,
    args jsonb not null,
    options jsonb not null,
    paused boolean not null default false,
    next_at timestamptz not null,  -- the first time that has been neither run nor skipped
    due_at timestamptz,            -- when to look at it; null while it is paused
    last_at timestamptz,
    last_id bigint,
    runs bigint not null default 0,
    skips bigint not null default 0,
    skipped_at timestamptz,
    skip_reason text
);
create index _schedule_due on _schedule (due_at);

-- A parsed cron line. Day -1 is the last of the month. A weekday is 0 (Sunday) to
-- 6, plus 10 times its place in the month if it has one, the last being the sixth.
create type _cron as (
    hours integer[],
    minutes integer[],
    seconds integer[],
    days integer[],
    months integer[],
    weekdays integer[],
    either_day boolean,  -- day and weekday are both restricted, so one match is enough
    fixed boolean        -- it names times of day, which daylight saving must not skip or repeat
);
