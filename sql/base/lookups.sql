-- History by id. Whoever looks for one request goes through here, and locks only the latest
-- partitions and those that hold it.

-- Declared immutable so that a plan takes it for a constant, and leaves out the partitions before it.
-- Any value gives the right rows. Each new partition has the plan made again.
create or replace function _first_planned_day() returns date
language plpgsql immutable as $$
begin
    return _day(_now() - interval '1 hour');
end $$;

create or replace function _attempts_on(p_id bigint, p_day date) returns setof _archive
language plpgsql stable set plan_cache_mode = force_custom_plan rows 1 as $$
begin
    return query select * from _partitioned
    where id = p_id and finished_at >= _midnight(p_day) and finished_at < _midnight(p_day + 1);
end $$;

create or replace function _attempts_of(p_id bigint) returns setof _archive
language plpgsql stable rows 1 as $$
begin
    return query
    select stored.* from _first_planned_day() planned, lateral (
        select * from _partitioned where id = p_id and finished_at >= _midnight(planned)
        union all
        select * from _archive where id = p_id
        union all
        select earlier.* from (
                select day from _history_day where day < planned and unread @> p_id
                union
                select day from _history_block where block = p_id >> 10 and day < planned and ids @> p_id) days,
            _attempts_on(p_id, day) earlier) stored;
end $$;

create or replace function _last_attempt(p_id bigint) returns _history
language plpgsql stable as $$
declare
    h _history;
begin
    select * into h from _attempts_of(p_id) order by attempt desc, finished_at desc limit 1;
    return h;
end $$;

-- Whether the request is live or in history.
create or replace function _is_known(p_id bigint) returns boolean
language plpgsql stable as $$
begin
    return _live_resource(p_id) is not null or exists (select from _attempts_of(p_id));
end $$;

create or replace function attempt_times(ids bigint[]) returns timestamptz[]
language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
begin
    return array(select distinct finished_at from unnest(ids) asked, _attempts_of(asked) order by 1);
end $$;
comment on function attempt_times is 'When the requests'' attempts in history ended.';
