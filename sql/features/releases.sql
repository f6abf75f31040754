-- Releases: a job that is pinned to a release runs only on workers that declare it.

create or replace function _releases_options() returns jsonb
language sql immutable as $$ select '{
    "release": {"type": "name", "only": "job", "lane": true}
}'::jsonb $$;

-- A job that will be replayed, or has children, stays on the release of the worker that began it.
create or replace function _pin_release(inout s _lease)
language plpgsql as $$
declare
    v_release jsonb;
begin
    if not s.options ? 'release' then
        select options -> 'release' into v_release from _worker where owner = s.owner;
        if v_release is not null then
            update _lease set options = options || jsonb_build_object('release', v_release)
            where id = s.id returning * into s;
        end if;
    end if;
end $$;

-- Options of a job or a worker with the release trimmed, or left out if it is blank.
create or replace function _trim_release(p_options jsonb) returns jsonb
language sql immutable as $$
    select case when jsonb_typeof(p_options -> 'release') in ('string', 'null')
        then p_options - 'release' || jsonb_strip_nulls(jsonb_build_object(
            'release', nullif(btrim(p_options ->> 'release', E' \t\r\n'), '')))
        else p_options end
$$;

create or replace function _with_release_state(p_worker_options jsonb) returns jsonb
language plpgsql as $$
declare
    v_options jsonb := _trim_release(p_worker_options) - 'pinned_only';
begin
    if v_options ? 'release' then
        perform _checked_options('job', jsonb_build_object('release', v_options -> 'release'));
        -- Ordered against drain_release, which would not see a worker that is still registering.
        perform pg_advisory_xact_lock_shared(_lock_key('release/' || (v_options ->> 'release')));
        if exists (select from _draining_release where name = v_options ->> 'release') then
            return v_options || '{"pinned_only": true}';
        end if;
    end if;
    return v_options;
end $$;

create or replace function drain_release(release text, draining boolean default true) returns void
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
declare
    v_name text := _trim_release(jsonb_build_object('release', release)) ->> 'release';
begin
    perform _check_name('release', v_name), pg_advisory_xact_lock(_lock_key('release/' || v_name));
    if draining then
        insert into _draining_release values (v_name, _now()) on conflict do nothing;
    else
        delete from _draining_release where name = v_name;
    end if;
    update _worker set options = _with_release_state(options) where options ->> 'release' = v_name;
    perform _join_crew(owner) from _worker where options ->> 'release' = v_name;
    perform _notify(owner, '{"work": true}') from _worker where options ->> 'release' = v_name and not draining;
end $$;
comment on function drain_release is
'Has a release''s workers take only the jobs that are pinned to it, so that none is left. With
draining => false they take new work again.';

create or replace view releases as
select release, count(*) filter (where part = 'draining') > 0 as draining,
    count(*) filter (where part = 'worker') as workers,
    count(*) filter (where part = 'running') as running,
    count(*) filter (where part = 'queued') as queued,
    count(*) filter (where part = 'parked') as parked,
    min(enqueued_at) as oldest_enqueued_at,
    count(enqueued_at) = 0 as retirable
from (
    select options ->> 'release' as release, case when parked is null then 'queued' else 'parked' end as part,
        enqueued_at
    from _waiting where options ? 'release'
    union all
    -- A job that is not pinned yet will be, if it spawns or sleeps.
    select coalesce(s.options ->> 'release', k.options ->> 'release'), 'running', s.enqueued_at
    from _lease s left join _worker k on k.owner = s.owner
    union all
    select options ->> 'release', 'worker', null from _worker where expires_at > (select _now())
    union all
    select name, 'draining', null from _draining_release) parts
where release is not null
group by release;
comment on view releases is 'Each release that has a live worker or an unfinished job, or is draining.';
comment on column releases.release is 'Its name.';
comment on column releases.draining is 'Whether its workers take only the jobs that are pinned to it.';
comment on column releases.workers is 'Live workers that declare it.';
comment on column releases.running is 'Jobs that run on it.';
comment on column releases.queued is 'Jobs pinned to it that are in the queue.';
comment on column releases.parked is 'Jobs pinned to it that wait for children, dependencies or a time.';
comment on column releases.oldest_enqueued_at is 'When the oldest of its unfinished jobs was enqueued.';
comment on column releases.retirable is 'Whether it has no unfinished job, so that its workers may go.';

create or replace function _prune_releases(p_now timestamptz) returns boolean
language plpgsql as $$
begin
    delete from _draining_release where ctid = any(array(
        select ctid from _draining_release
        where since < p_now - (select retention from _housekeeping)
            and not exists (select from _worker where options ->> 'release' = name)
        for update skip locked));
    return false;
end $$;
