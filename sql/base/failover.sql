-- Standbys and failover. The grace that holders get afterwards is in kernel/expire.sql.

-- A commit whose wait for a synchronous standby was cut short, by a crash or by the end of its
-- backend, is visible all the same. A repeated call that finds its work done would write nothing,
-- and so be acknowledged at once. Taking a row lock, one that holds nobody up, is a write: this
-- commit then waits until the standby has it, and with it every earlier one.
create or replace function _await_standby() returns void
language plpgsql as $$
begin
    if current_setting('synchronous_standby_names') <> '' then
        perform from _housekeeping for key share;
    end if;
end $$;

create or replace function skip_ids(count bigint default 1000000000) returns bigint
language plpgsql security definer set search_path from current as $$
begin
    if (count between 1 and 1000000000000) is not true then
        perform _refuse('count must be from 1 to 1000000000000');
    end if;
    return setval('_request_id', nextval('_request_id') + count);
end $$;
comment on function skip_ids is
    'Leaves this many request ids unused, and returns the last of them. Call it after a restore or a '
    'failover that lost commits, before clients connect, so that no id they know names another request.';
