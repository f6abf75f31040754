-- Notifications and presence. Each owner has one channel. A notification is a hint: whatever it
-- says can also be learned by asking. NOTIFY holds a server-wide lock through commit, so one is
-- sent only when somebody waits for it.

-- Includes the schema, so that two installations in one database never meet.
create or replace function _lock_key(p_name text) returns bigint
language sql stable as $$ select hashtextextended(current_schema()::text || '/' || p_name, 0) $$;

-- The name of a condition that lanes sleep on (kernel/sleep.sql). Waking a name wakes all that start with it.
create or replace function _condition(p_kind text, p_name text) returns text
language sql immutable as $$ select p_kind || '/' || p_name || '/' $$;

-- The first name after all that start with the prefix, which ends in '/' or ':'.
create or replace function _prefix_end(p_prefix text) returns text
language sql immutable as $$ select left(p_prefix, -1) || chr(ascii(right(p_prefix, 1)) + 1) $$;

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
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
begin
    perform set_config('idle_session_timeout', '0', false);  -- a listener is always idle
    perform pg_advisory_lock_shared(_lock_key('owner/' || owner));
    perform _send_wake(_condition('owner', owner)) where not pg_is_in_recovery();
end $$;

create or replace function _is_gone(p_owner text, p_attached boolean) returns boolean
language plpgsql as $$
declare
    v_key bigint := _lock_key('owner/' || p_owner);
begin
    return case when not p_attached then false
        when pg_try_advisory_lock(v_key) then pg_advisory_unlock(v_key) and not pg_is_in_recovery()
        else false end;
end $$;
