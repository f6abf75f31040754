-- A job that waits for its children, or sleeps. It says what for, which leaves a 'pause' mark, and
-- then ends its attempt as 'suspended'. Its next attempt is a replay, in which the same calls return.

create or replace function _set_pause(p_id bigint, p_pause jsonb) returns void
language plpgsql as $$
begin
    insert into _mark (id, kind, data) values (p_id, 'pause', p_pause)
    on conflict (id, kind, owner) do update set data = excluded.data;
end $$;

-- The youngest unfinished child under the last of the keys that has one, and that key's place.
-- A parent awaits this child alone, and looks again when it ends. Children mostly end in order, so
-- the parent looks a few times, and the endings of all the others cost it nothing.
create or replace function _last_live_child(
    p_path text, p_keys text[], out child bigint, out resource_id bigint, out place integer
) language plpgsql stable as $$
#variable_conflict use_variable
begin
    for i in reverse cardinality(p_keys) .. 1 loop
        select _spawn.resource_id into resource_id from _spawn
        where _spawn.path = p_path and _spawn.key = p_keys[i] and _spawn.first_index = 0;
        child := greatest(
            (select w.id from _waiting w
             where w.resource_id = resource_id and w.options ? 'path'
                and (w.options ->> 'path') collate "C" = p_path
                and (w.options ->> 'spawn_key') collate "C" = p_keys[i]
             order by w.id desc limit 1),
            (select s.id from _lease s
             where s.resource_id = resource_id and s.options ? 'path'
                and (s.options ->> 'path') collate "C" = p_path
                and (s.options ->> 'spawn_key') collate "C" = p_keys[i]
             order by s.id desc limit 1),
            (select coming_back.id from _returning(resource_id, p_path) coming_back where coming_back.key = p_keys[i]
                order by coming_back.id desc limit 1));
        if child is not null then
            place := i;
            return;
        end if;
    end loop;
end $$;

create or replace function _review_children(inout l _ledger, w _waiting)
language plpgsql as $$
declare
    v_keys text[] := array(
        select jsonb_array_elements_text(data -> 'keys') from _mark where id = w.id and kind = 'pause');
    v record := _last_live_child(_path(w.id, w.options), v_keys);
begin
    if v.child is null then
        delete from _mark where id = w.id and kind = 'pause';
        perform _unpark(w, l.turn_at);
        return;
    elsif v.place < cardinality(v_keys) then
        perform _set_pause(w.id, jsonb_build_object('keys', v_keys[:v.place]));
    end if;
    l := _send(l, v.resource_id, 'await', v.child, w.id);
end $$;

create or replace function await_children(
    id bigint, token bigint, keys text[] default null, out status text, out details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_path text := _path(id, (_running_job(id, token)).options);
    v_keys text[];
    v_unknown text[];
    v record;
begin
    if cardinality(keys) > 100000 then
        perform _refuse(format('%s keys in one wait; the limit is 100000', cardinality(keys)), 'CO009');
    end if;
    -- In the order of spawning, whatever order they were named in.
    select coalesce(array_agg(asked order by spawn.first_id), '{}'), array_agg(asked) filter (where spawn.known is null)
    into v_keys, v_unknown
    from unnest(coalesce(keys, array(
        select _spawn.key from _spawn where _spawn.path = v_path and _spawn.first_index = 0))) asked
    left join lateral (
        select true as known, _spawn.ids[1] as first_id from _spawn
        where _spawn.path = v_path and _spawn.key = asked and _spawn.first_index = 0 offset 0) spawn on true;
    if v_unknown is not null then
        perform _refuse(format('job %s has spawned nothing under the key %s', id, _quoted(v_unknown[1])));
    end if;
    v := _last_live_child(v_path, v_keys);
    status := case when v.child is null then 'ready' else 'suspend' end;
    details := '{}';
    if v.child is not null then
        perform _set_pause(id, jsonb_build_object('keys', v_keys[:v.place]));
    end if;
end $$;
comment on function await_children is
'Says ready if the running job''s children under these keys (default: all) have ended for good. Otherwise
it says suspend: end the attempt with the state suspended, and the job runs again once they have.';

create or replace function sleep(
    id bigint, token bigint, key text, duration interval default null, until timestamptz default null,
    out status text, out wake_at timestamptz, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '30s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
begin
    perform _check_name('key', key), _make_replayable(_running_job(id, token));
    if num_nonnulls(duration, until) <> 1 then
        perform _refuse('give either a duration or a time to sleep until');
    elsif duration not between '0' and '100 years' or until > _now() + interval '100 years' then
        perform _refuse('a sleep lasts from 0 seconds to 100 years');
    end if;
    insert into _timer values (id, key, coalesce(until, _now() + duration)) on conflict do nothing;
    select _timer.wake_at into wake_at from _timer where _timer.id = id and _timer.key = key;
    status := case when wake_at <= _now() then 'ready' else 'suspend' end;
    details := '{}';
    if status = 'suspend' then
        perform _set_pause(id, jsonb_build_object('until', wake_at));
    end if;
end $$;
comment on function sleep is
'Sets the running job''s timer of this key, the first time, and says ready once it has run out. Until then
it says suspend: end the attempt with the state suspended, and the job runs again at wake_at.';

-- One snapshot for all, so that a child which is moving between tables is not missed.
create or replace function _child_outcomes(p_path text, p_key text, p_first_index bigint)
returns table (index bigint, child bigint, state text, cause text, error text, result jsonb, details jsonb)
language plpgsql stable as $$
declare
    v_bytes bigint := 0;
    v_spawn _spawn;
begin
    select * into v_spawn from _spawn where path = p_path and key = p_key and first_index <= p_first_index
    order by first_index desc limit 1;
    index := p_first_index;
    for child, state, cause, error, result in
        select asked, case when h.options ? 'erased_at' then 'erased' else coalesce(h.state, 'unknown') end, h.cause,
            coalesce(_erasure_reason(h.options), h.error), h.result
        from unnest(v_spawn.ids[least(index - v_spawn.first_index, 10000) + 1
            : least(index - v_spawn.first_index, 10000) + 1000]) asked
        left join lateral (select * from _attempts_of(asked) order by attempt desc limit 1) h on true
    loop
        if state <> 'completed' then  -- a completed job never runs again
            if _is_pending(child) then
                select null, null, null, null into state, cause, error, result;
            end if;
        end if;
        details := _as_written('result', result);
        result := _payload(result);
        return next;
        index := index + 1;
        v_bytes := v_bytes + octet_length(details::text) + coalesce(octet_length(result::text), 0) + coalesce(octet_length(error), 0);
        exit when v_bytes > 4194304;
    end loop;
end $$;

create or replace function child_outcomes(id bigint, token bigint, key text, first_index bigint default 0)
returns table (index bigint, child bigint, state text, cause text, error text, result jsonb, details jsonb)
language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
begin
    return query select * from _child_outcomes(_path(id, (_running_job(id, token)).options), key, first_index);
end $$;
comment on function child_outcomes is
'How the running job''s children under a key ended, in order from first_index: up to 1,000 of them, or about
4 MiB. The state is null for one that has not ended, unknown for one whose history is gone, and erased for one whose
payloads are.';
