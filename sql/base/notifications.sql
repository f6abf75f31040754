-- Notifications and presence. Each owner has one channel. A notification is a hint: whatever it
-- says can also be learned by asking. NOTIFY holds a server-wide lock through commit, so one is
-- sent only when somebody waits for it.

-- Includes the schema, so that two installations in one database never meet.
create or replace function _lock_key(p_name text) returns bigint
language sql stable as $$ select hashtextextended(current_schema()::text || '/' || p_name, 0) $$;

create or replace function _channel(p_owner text) returns text
language sql stable as $$ select 'coordinator_' || to_hex(_lock_key('owner/' || p_owner)) $$;

create or replace function _notify(p_owner text, p_payload jsonb) returns void
language plpgsql as $$
begin
    if starts_with(p_owner, 'http:') then  -- it may be waiting at any of the HTTP servers
        perform pg_notify(_channel('http:'), (p_payload || jsonb_build_object('to', p_owner))::text);
    elsif p_owner is not null then
        perform pg_notify(_channel(p_owner), p_payload::text);
    end if;
end $$;

create or replace function channel(owner text) returns text
language sql stable security definer set search_path from current
as $$ select _channel(owner) $$;

create or replace function listen(owner text) returns text
language plpgsql security definer set search_path from current as $$
begin
    perform _check_name('owner', owner);
    execute format('listen %I', _channel(owner));
    execute format('listen %I', _channel('*'));  -- for hints whose sender cannot tell who waits
    return _channel(owner);
end $$;

create or replace function ping(owner text, payload text) returns void
language sql security definer set search_path from current
as $$ select _notify(owner, jsonb_build_object('ping', payload)) $$;

-- The lock lasts as long as the connection, so its absence shows at once that the owner is gone.
-- A standby does not have these locks, and takes every owner to be there.
create or replace function attach(owner text) returns void
language sql security definer set search_path from current set lock_timeout = '5s'
as $$
    select set_config('idle_session_timeout', '0', false);  -- a listener is always idle
    select pg_advisory_lock_shared(_lock_key('owner/' || owner));
$$;

create or replace function _is_gone(p_owner text, p_attached boolean) returns boolean
language plpgsql as $$
declare
    v_key bigint := _lock_key('owner/' || p_owner);
begin
    return case when not p_attached then false
        when pg_try_advisory_lock(v_key) then pg_advisory_unlock(v_key) and not pg_is_in_recovery()
        else false end;
end $$;

create or replace function _has_room(r _resource, p_busy bigint) returns boolean
language sql immutable
as $$ select r.state <> 'paused' and (r.capacity is null or p_busy < r.capacity) $$;

-- Those who should hear that something changed on a resource: its idle workers, and the owners of
-- the first few tickets. Any one of them can take the turn for all.
create or replace function _listeners(p_resource_id bigint, p_now timestamptz) returns setof text
language sql volatile as $$
    (select shape ->> 'owner' from (
        select shape from _lane
        where resource_id = p_resource_id
            and generation = (select generation from _ledger where resource_id = p_resource_id)
        order by rank, head_at, head_id limit 16) heads
     where shape ? 'owner' and not _is_gone(shape ->> 'owner', shape ? 'attached'))
    union all
    (select owner from _worker
     where p_resource_id = any(resources) and granted < allowance and expires_at > p_now
         and not _is_gone(owner, attached)
     limit 16)
$$;

-- For a change made without the ledger lock, such as a raised budget.
create or replace function _wake_resource(p_resource_id bigint) returns void
language plpgsql as $$
begin
    perform _notify(listener, '{"work": true}') from _listeners(p_resource_id, _now()) listener;
end $$;

-- An enqueue that commits while a worker goes idle, or while a slot comes free, must not be missed
-- by both. So the enqueue takes a shared lock before it looks for idle workers, and the other side
-- takes the same lock exclusively before it looks for notes. Neither waits: whoever fails to get
-- the lock knows that the other is committing.
create or replace function _arrival_missed(p_resource_id bigint, p_just_promoted boolean)
returns boolean language plpgsql as $$
begin
    if not pg_try_advisory_xact_lock(_lock_key('arrivals/' || p_resource_id::text)) then
        return true;
    end if;
    return (
        select (l.depth > 0 and not p_just_promoted) or exists (
            select from _arrival a where a.resource_id = l.resource_id and a.xid >= l.fold_from)
        from _ledger l where l.resource_id = p_resource_id);
end $$;

-- Runs as the enqueue commits, when it can best tell whether anybody waits.
create or replace function _announce_arrival() returns trigger
language plpgsql security definer set search_path from current
set enable_seqscan = off set jit = off as $$
begin
    if new.lane = 0 then  -- it stands for a letter, which its sender has mostly delivered by now
        perform from _mail where resource_id = new.resource_id limit 1;
        if not found then
            return null;
        end if;
    end if;
    if current_setting('transaction_isolation') <> 'read committed' then
        -- This snapshot may be older than every worker, so it cannot say who is idle.
        perform pg_notify(_channel('*'), '{"work": true}');
    elsif not pg_try_advisory_xact_lock_shared(_lock_key('arrivals/' || new.resource_id::text)) then
        perform _notify(owner, '{"work": true}') from _worker
        where new.resource_id = any(resources) and expires_at > (select _now());
    elsif new.due_at is not null
        or (select was_full from _ledger where resource_id = new.resource_id) is not true
    then
        -- One worker is enough, since its turn grants to the others. Which one varies, so that a
        -- frozen worker cannot swallow every hint.
        perform _notify(owner, '{"work": true}') from (
            select owner from _worker
            where new.resource_id = any(resources) and granted < allowance and expires_at > _now()
                and (new.lane = 0 or _serves(task_names, options, new.shape)) and not _is_gone(owner, attached)
            order by hashtextextended(owner, new.xid::text::bigint) limit 1) idle;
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
