-- What tests add to an installation: a clock that they can move, and the moving of it during a run.
-- It may run again, as it must after an upgrade has put the real clock back.

create table if not exists _test_clock (ahead double precision primary key);
insert into _test_clock select 0 where not exists (select from _test_clock);

create or replace function _now() returns timestamptz language sql volatile
return clock_timestamp() + (select ahead from _test_clock) * interval '1 second';

create or replace function _test_move_clock(seconds double precision) returns void
language sql set search_path from current as $$ update _test_clock set ahead = ahead + seconds $$;

-- Moves the clock on if nothing else will happen. The run is then 'busy', 'over' or 'stuck'.
-- While a job is 'running', this changes nothing.
create or replace function _test_advance(workers integer, until timestamptz default null) returns text
language plpgsql set search_path from current as $$
declare
    v_now timestamptz;
    v_stop timestamptz;
    v_jump double precision;
begin
    if exists (select from _lease where task is not null) then
        return 'running';
    end if;
    -- With workers and ledgers locked, what is idle now stays so until the clock has moved.
    perform from _worker order by owner for no key update;
    perform _lock_ledgers(array(select resource_id from _ledger));
    perform recover();
    v_now := _now();
    if exists (select from _lease where task is not null)
        or exists (select from _arrival) or exists (select from _mail)
        or exists (select from _schedule where due_at <= v_now)
        or (select count(*) from _worker where granted < allowance) < workers
    then
        return 'busy';
    elsif until is null and not exists (select from _waiting where task is not null) then
        return 'over';
    end if;
    v_stop := least(
        (select min(due_at) from _waiting where task is not null),
        (select min(alarm_at) from _ledger where depth > tickets),
        (select min(due_at) from _schedule where until is not null),
        until);
    if v_stop is null then
        return 'stuck';
    elsif v_stop = until and v_now >= until then
        return 'over';
    end if;
    v_jump := greatest(extract(epoch from v_stop) - extract(epoch from v_now), 0);
    perform _test_move_clock(v_jump);
    update _worker set expires_at = expires_at + v_jump * interval '1 second';
    return 'busy';
end $$;

-- Apart from the above, since it takes locks that come earlier in the order.
create or replace function _test_fire_schedules() returns void
language sql set search_path from current as $$
    select _fire_schedules(_now()) where not exists (select from _lease where task is not null)
$$;

create or replace function _test_jobs_left(shown integer)
returns table (id bigint, task text, reason text, total bigint)
language sql set search_path from current as $$
    select id, task, (why(id)).reason, count(*) over () from (
        select id, task from _lease union all select id, task from _waiting) requests
    where task is not null order by id desc limit shown
$$;
