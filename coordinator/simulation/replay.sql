-- What a scratch installation gains for a replay: a clock that stands still, and a call for each event.
-- No rule of admission is here. replay.py has the events.

create or replace function _now() returns timestamptz language sql volatile
return timestamptz 'epoch' + current_setting('replay.microseconds')::bigint * interval '1 microsecond';

-- One partition for all days, since making each would have every statement planned again.
create table _history_of_replay partition of _history default;
create or replace function _ensure_partition(p_day date) returns date language sql return p_day;
create or replace function _first_planned_day() returns date language sql immutable return date '0001-01-01';

-- The tables that every turn writes.
create view _replay_table as
select unnest('{_waiting, _lease, _lane, _arrival, _ledger, _worker, _host, _mark, _wait, _running, _promise, _tenant,
    _history_of_replay}'::regclass[]) as name;
do $$
begin
    execute (select string_agg(format('alter table %s set unlogged', name), '; ') from _replay_table);
end $$;

create index on _lease (admitted_at);
create index on _mark (id) where kind = 'give_way';

-- The id of the new request, or else why it was refused.
create function _replay_arrival(p_request jsonb) returns jsonb
language plpgsql as $$
declare
    r _resource := _find_resource(p_request ->> 'resource');
    w _waiting;
begin
    perform set_config('replay.microseconds', p_request ->> 'came', false);
    w := _new_request(r, p_request ->> 'task', p_request -> 'options');
    w.args := '{}';
    return to_jsonb(_submit_one(r, w, null, null));
exception when others then
    if sqlstate !~ '^(22|CO)' then
        raise;
    end if;
    return to_jsonb(sqlerrm);
end $$;

-- Something happens at p_at: requests arrive, a worker calls in, a ticket is released, a request is
-- withdrawn, or else a resource is given a turn. Returns what that started and stopped, whether anything
-- waits, and the next alarm.
create function _replay_step(p_at bigint, p_event jsonb) returns json
language plpgsql set plan_cache_mode = force_generic_plan set enable_seqscan = off set enable_bitmapscan = off
set enable_hashjoin = off set enable_mergejoin = off set enable_hashagg = off set enable_memoize = off as $$
declare
    v_ids jsonb[] := '{}';
    v_now timestamptz;
    v_answer json;
begin
    for i in 0 .. coalesce(jsonb_array_length(p_event -> 'arrivals'), 0) - 1 loop
        v_ids := array_append(v_ids, _replay_arrival(p_event -> 'arrivals' -> i));
    end loop;
    perform set_config('replay.microseconds', p_at::text, false);
    v_now := _now();
    if p_event #>> '{finished,0,state}' = 'suspended' then
        perform _set_pause(id, jsonb_build_object('until', v_now + delay * interval '1 second'))
        from jsonb_populate_recordset(null::_ending, p_event -> 'finished');
    end if;
    if p_event ? 'worker' then
        perform exchange(p_event ->> 'worker', p_event -> 'finished', (p_event -> 'want')::integer, (p_event -> 'seen')::bigint);
    elsif p_event ? 'finished' then
        perform release(id, token, state, usage => usage) from jsonb_populate_recordset(null::_ending, p_event -> 'finished');
    elsif p_event ? 'withdraw' then
        perform cancel((p_event -> 'withdraw')::bigint);
    elsif p_event ? 'turn' then
        perform _take_turn((_find_resource(p_event ->> 'turn')).id, row(p_event ->> 'woken', null, null)::_caller);
    else
        perform _take_turn(resource_id) from unnest(array(
            select resource_id from _ledger where least(due_at, alarm_at) <= v_now)) resource_id;
    end if;
    select json_build_array(
        v_ids,
        (select json_agg(json_build_array(id, token, owner, delivery, weight, _seconds(v_now - ready_at),
            options -> 'part_of', coalesce(options -> 'timeout', options -> 'time_limit'), options -> 'lasts'))
        from _lease where admitted_at = v_now),
        case when bool_or(placed) then (select json_agg(id) from _mark where kind = 'give_way') end,
        sum(depth + parked) > 0,
        (extract(epoch from min(least(due_at, alarm_at))) * 1000000)::bigint)
    into v_answer from _ledger;
    return v_answer;
end $$;

alter function exchange reset all;  -- _replay_step has set the same
