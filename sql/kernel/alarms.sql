-- There is no daemon, so somebody must be told to call in: after an enqueue, and when a time comes.

create or replace function _idle_workers(p_resource_id bigint, p_now timestamptz) returns setof _worker
language sql stable as $$
    select k.* from _crew, lateral (select * from _worker where crew = _crew.crew and idle offset 0) k
    where _crew.resource_id = p_resource_id and granted < allowance and expires_at > p_now
$$;

-- Those who should hear that something changed on a resource: its idle workers, and the owners of
-- the first few tickets. Any one of them can take the turn for all.
create or replace function _listeners(l _ledger) returns setof text
language plpgsql as $$
begin
    return query
    (select shape ->> 'owner' from (
        select shape from _lane
        where resource_id = l.resource_id and generation = l.generation and task is null and awaits not like 'owner/%'
        order by rank, head_at, head_id limit 16) heads
     where shape ? 'owner' and not _is_gone(shape ->> 'owner', shape ? 'attached'))
    union all
    (select owner from _idle_workers(l.resource_id, l.turn_at) where not _is_gone(owner, attached) limit 16);
end $$;

-- For a change made without the ledger lock.
create or replace function _wake_resource(p_resource_id bigint) returns void
language plpgsql as $$
declare
    l _ledger;
begin
    select * into l from _ledger_of(p_resource_id);
    l.turn_at := _now();
    perform _notify(listener, '{"work": true}') from _listeners(l) listener;
end $$;

create or replace function _is_caller(p_caller _caller, p_owner text) returns boolean
language sql immutable
as $$ select (p_owner = p_caller.worker or p_owner = any(p_caller.owners)) is true $$;

-- When an owner should call in. A gate's alarm may ring many times a second, so it wakes one
-- owner; callers that name none are always told.
create or replace function _due_for(l _ledger, p_owner text) returns timestamptz
language sql immutable as $$
    select least(l.due_at, case when (l.alarm_owner <> p_owner) is not true then l.alarm_at end)
$$;

create or replace function _seconds_until(p_time timestamptz) returns double precision
language sql volatile as $$
    select case when p_time is not null then greatest(_seconds(p_time - _now()), 0) end
$$;

-- Sees to it that somebody calls in when time alone will make a difference.
create or replace function _set_alarms(
    r _resource, inout l _ledger, p_caller _caller, p_old_alarm_at timestamptz
) language plpgsql as $$
declare
    v_owner text;
begin
    if l.due_at < coalesce(l.announced_at, 'infinity') and r.notify then
        perform _notify(listener, jsonb_build_object('wake_in', greatest(_seconds(l.due_at - l.turn_at), 0)))
        from _listeners(l) listener where not _is_caller(p_caller, listener);
    end if;
    l.announced_at := l.due_at;
    if l.alarm_at is not null and r.notify then
        select listener into v_owner from _listeners(l) with ordinality heard (listener, nth)
        order by _is_caller(p_caller, listener) desc, listener is not distinct from l.alarm_owner desc, nth
        limit 1;
        if not _is_caller(p_caller, v_owner) and (
            v_owner = l.alarm_owner and p_old_alarm_at > l.turn_at and p_old_alarm_at <= l.alarm_at
        ) is not true then
            perform _notify(v_owner, jsonb_build_object('wake_in', _seconds(l.alarm_at - l.turn_at)));
        end if;
    end if;
    l.alarm_owner := v_owner;
end $$;

-- An enqueue that commits while a worker goes idle, or while a slot comes free, must not be missed
-- by both. So the enqueue takes a shared lock before it looks for idle workers, and the other side
-- takes the same lock exclusively before it looks for notes. Neither waits: whoever fails to get
-- the lock knows that the other is committing.
create or replace function _arrival_missed(l _ledger, p_just_promoted boolean) returns boolean
language plpgsql as $$
begin
    if not pg_try_advisory_xact_lock(_lock_key('arrivals/' || l.resource_id::text)) then
        return true;
    end if;
    return exists (select from _unfolded(l.resource_id, l.fold_from, l.fold_open))
        or (not p_just_promoted and (select depth > tickets from _ledger_of(l.resource_id)));
end $$;

-- The same for a resource that was full. Once a worker has its ledger, any turn that frees a slot sees its offer.
create or replace function _room_missed(p_resource_id bigint) returns boolean
language plpgsql as $$
begin
    if not _try_ledger(p_resource_id) then
        return true;
    end if;
    return (select was_full is not true from _ledger_of(p_resource_id));
end $$;

-- Runs as the enqueue commits, when it can best tell whether anybody waits.
create or replace function _announce_arrival() returns trigger
language plpgsql security definer set search_path from current
set enable_seqscan = off set jit = off as $$
declare
    v_now timestamptz := _now();
    v_able text[] := '{}';
    v_full boolean;
    v_worker record;
begin
    if new.lane = 0 and new.line is null then  -- it stands for a letter, which its sender has mostly delivered by now
        if not _has_letters(new.resource_id) then
            return null;
        end if;
    end if;
    if current_setting('transaction_isolation') <> 'read committed' then
        -- This snapshot may be older than every worker, so it cannot say who is idle.
        perform pg_notify(_channel('*'), '{"work": true}');
    elsif not pg_try_advisory_xact_lock_shared(_lock_key('arrivals/' || new.resource_id::text)) then
        perform _notify(owner, '{"work": true}') from _worker
        where new.resource_id = any(resources) and expires_at > v_now;
    else
        for v_worker in select owner, attached, task_names, options from _idle_workers(new.resource_id, v_now) loop
            if v_full is null and new.due_at is null then
                select was_full is true into v_full from _ledger_of(new.resource_id);
                exit when v_full;
            end if;
            if (new.lane = 0 or _serves(v_worker.task_names, v_worker.options, new.shape))
                and not _is_gone(v_worker.owner, v_worker.attached)
            then
                v_able := array_append(v_able, v_worker.owner);
                exit when cardinality(v_able) = 64;
            end if;
        end loop;
        -- One worker is enough, since its turn grants to the others. Which one varies, so that a
        -- frozen worker cannot swallow every hint.
        if v_able <> '{}' then
            perform _notify(v_able[1 + floor(random() * cardinality(v_able))], '{"work": true}');
        end if;
    end if;
    return null;
end $$;

do $$
begin
    if not exists (select from pg_trigger where tgrelid = '_arrival'::regclass and tgname = '_announce') then
        create constraint trigger _announce after insert on _arrival
        deferrable initially deferred for each row when (new.announce)
        execute function _announce_arrival();
    end if;
end $$;
