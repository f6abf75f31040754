-- Roles. Each level is a set of grants, which every upgrade applies again so that it covers what
-- the release adds.

create or replace function _worker_functions() returns text[]
language sql immutable as $$ select '{
    acquire, acquire_inference, admission_status, inspect, why, poll_tickets, renew, renew_many, release,
    assert_fence, cancel, retry, enqueue, enqueue_many, watch, register_worker, unregister_worker, exchange,
    unfinished, listen, channel, ping, attach, maintain, prune_history, run_maintenance, resource_for,
    schema_version, take_permit, report_success, report_backpressure, suggested_parallelism, reserve, settle,
    record_step, record_steps, recorded_steps, claim_receipt, heartbeat_receipt, complete_receipt, fail_receipt,
    skip_receipt, complete, report_progress, spawn, spawn_many, spawned, await_children, child_outcomes, sleep,
    charge_tree, tree, tree_totals, set_schedule, cron_times, issue_attempt_token, job_authority,
    create_batch, add_batch_lines, open_batch, batch_outcomes, batch_progress, batch_summary, change_batch,
    write_batch_output, read_batch_output, is_batch_line, prune_batches, plan_residency, plan_model, explain_residency,
    report_runtime_failure, report_inference_backpressure, register_model_host, sync_model_host
}'::text[] $$;

create or replace function _namespace() returns oid
language sql stable as $$ select oid from pg_namespace where nspname = current_schema() $$;

-- What follows "grant" for each object of a level.
create or replace function _privileges(p_level text) returns setof text
language sql stable as $$
    -- A view's functions are checked against its reader. They run with the reader's own rights.
    with recursive used (classid, objid) as (
        select 'pg_rewrite'::regclass::oid, r.oid
        from pg_rewrite r join pg_class c on c.oid = r.ev_class where c.relnamespace = _namespace()
        union
        select d.refclassid, p.oid
        from used
        join pg_depend d using (classid, objid)
        join pg_proc p on (d.refclassid, d.refobjid) = (p.tableoid, p.oid)
        where not p.prosecdef and p.pronamespace = _namespace())
    select format('usage on schema %I', current_schema())
    union all
    select format('select on %s', oid::regclass) from pg_class
    where relnamespace = _namespace() and relkind = 'v' and relname !~ '^_' and case
        when relname = 'payloads' then p_level <> 'reader'
        when relname = 'tokens' then p_level = 'admin'
        else p_level <> 'payloads' end
    union all
    select format('execute on routine %s', oid::regprocedure) from pg_proc
    where pronamespace = _namespace() and p_level <> 'payloads' and (
        (tableoid, oid) in (table used) or proname in ('schema_version', 'why')
        or (p_level = 'worker' and proname = any(_worker_functions()))
        or (p_level = 'admin' and proname !~ '^_'))
$$;

create or replace function _apply_access() returns void
language plpgsql as $$
declare
    v_statement text;
begin
    delete from _access where role not in (select rolname from pg_roles);
    for v_statement in select format('grant %s to %I', privilege, role) from _access, _privileges(level) privilege loop
        execute v_statement;
    end loop;
end $$;

create or replace function grant_access(role text, level text) returns void
language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
begin
    if (level in ('reader', 'payloads', 'worker', 'admin')) is not true then
        perform _refuse(format('level must be reader, payloads, worker or admin, not %s', _quoted(level)));
    elsif not exists (select from pg_roles where rolname = role) then
        perform _refuse(format('there is no role %s: create it first', _quoted(role)));
    end if;
    insert into _access values (role, level) on conflict do nothing;
    perform _apply_access();
end $$;

create or replace function revoke_access(role text) returns void
language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
begin
    delete from _access a where a.role = role;
    if role <> current_user and exists (select from pg_roles where rolname = role) then
        execute format(
            'revoke all on all routines in schema %1$I from %2$I; revoke all on all tables in schema %1$I from %2$I; '
            'revoke all on schema %1$I from %2$I', current_schema(), role);
    end if;
end $$;

-- Roles belong to the whole server, so an installation in another schema has its own.
create or replace function _role_name(p_level text) returns text
language sql stable as $$
    select 'coordinator_' || case
        when current_schema() = 'coordinator' then ''
        when current_schema() ~ '^[a-z0-9_]{1,40}$' then current_schema() || '_'
        else left(encode(sha256(convert_to(current_schema(), 'UTF8')), 'hex'), 12) || '_' end || p_level
$$;

create or replace function missing_roles() returns setof text
language sql stable security definer set search_path from current as $$
    select statement from unnest(array['reader', 'payloads', 'worker', 'admin']) level,
        _role_name(level) role, unnest(array[
            case when to_regrole(role) is null then format('create role %I nologin;', role) end,
            format('select %I.grant_access(%L, %L);', current_schema(), role, level)]) statement
    where statement is not null and not exists (
        select from _access a where a.role = _role_name(a.level) and a.level = level.level and to_regrole(a.role) is not null)
$$;

-- For a fresh installation. Whatever this role may not do is left for missing_roles() to report.
create or replace function _create_roles() returns void
language plpgsql as $$
declare
    v_level text;
begin
    foreach v_level in array array['reader', 'payloads', 'worker', 'admin'] loop
        begin
            if to_regrole(_role_name(v_level)) is null then
                execute format('create role %I nologin', _role_name(v_level));
            end if;
        exception when insufficient_privilege or duplicate_object or unique_violation then
            null;  -- the last two: an installer in another database was quicker
        end;
        insert into _access values (_role_name(v_level), v_level) on conflict do nothing;
    end loop;
end $$;

comment on function grant_access is
    'Gives a database role one level of access, now and after every upgrade: reader, payloads, worker or admin.';
comment on function revoke_access is 'Takes away all that a role was granted in this schema.';
comment on function missing_roles is
    'The statements with which a DBA can set up the standard roles that the installer could not create.';
