-- Roles. Each level is a set of grants, which every upgrade applies again so that it covers what
-- the release adds.

create or replace function _worker_functions() returns text[]
language sql immutable as $$ select '{
    acquire, acquire_inference, admission_status, inspect, why, poll_tickets, renew, renew_many, release,
    exchange_tickets, assert_fence, cancel, retry, update, enqueue, enqueue_many, watch, register_worker, unregister_worker,
    exchange, judge_attempt, unfinished, listen, channel, ping, attach, maintain, prune_history, run_maintenance,
    resource_for, slots_on_host, schema_version, take_permit, report_success, report_backpressure, suggested_parallelism,
    reserve, settle, record_step, record_steps, recorded_steps, claim_receipt, heartbeat_receipt,
    complete_receipt, fail_receipt, skip_receipt, complete, report_progress, spawn, spawn_many, spawned,
    await_children, child_outcomes, sleep, lock, meet, signal, wait_for_signal,
    charge_tree, tree, tree_outline, tree_totals, set_schedule, cron_times, issue_attempt_token, job_authority,
    create_batch, add_batch_lines, open_batch, batch_outcomes, batch_progress, batch_summary, change_batch,
    submit, append_output,
    write_batch_output, read_batch_output, is_batch_line, prune_batches, plan_residency, plan_model, explain_residency,
    report_runtime_failure
}'::text[] $$;

-- An agent says where prompts and upstream keys are sent, so it has a level of its own.
create or replace function _host_functions() returns text[]
language sql immutable as $$ select '{register_model_host, sync_model_host, schema_version, listen, ping, attach}'::text[] $$;

create or replace function _namespace() returns oid
language sql stable as $$ select oid from pg_namespace where nspname = current_schema() $$;

-- What follows "grant" for each object of a level. p_theirs is what others have put in the schema.
create or replace function _privileges(p_level text, p_theirs oid[]) returns setof text
language sql stable as $$
    -- A view's functions are checked against its reader. They run with the reader's own rights.
    with recursive used (classid, objid) as (
        select 'pg_rewrite'::regclass::oid, pg_rewrite.oid
        from pg_rewrite join pg_class on pg_class.oid = pg_rewrite.ev_class
        where pg_class.relnamespace = _namespace() and pg_class.oid <> all(p_theirs)
        union
        select pg_depend.refclassid, pg_proc.oid
        from used
        join pg_depend using (classid, objid)
        join pg_proc on (pg_depend.refclassid, pg_depend.refobjid) = (pg_proc.tableoid, pg_proc.oid)
        where not pg_proc.prosecdef and pg_proc.pronamespace = _namespace())
    select format('usage on schema %I', current_schema())
    union all
    select format('select on %s', oid::regclass) from pg_class
    where relnamespace = _namespace() and oid <> all(p_theirs) and relkind = 'v' and relname !~ '^_' and case
        when p_level = 'host' then false
        when relname = 'payloads' then p_level <> 'reader'
        when relname = 'tokens' then p_level = 'admin'
        else p_level <> 'payloads' end
    union all
    select format('execute on routine %s', oid::regprocedure) from pg_proc
    where pronamespace = _namespace() and oid <> all(p_theirs) and p_level = 'host' and proname = any(_host_functions())
    union all
    select format('execute on routine %s', oid::regprocedure) from pg_proc
    where pronamespace = _namespace() and oid <> all(p_theirs) and p_level not in ('payloads', 'host') and (
        (tableoid, oid) in (table used) or proname in ('schema_version', 'why', 'history_of', 'attempt_times', 'runner_waits')
        or proname in ('usage', 'feed')
        or proname in ('_cover', '_fitting', '_with_use')  -- which _admissible calls from PL/pgSQL
        or proname in ('logs', 'poll_logs', 'replay_demand', 'replay_settings')  -- which ask whether their caller may see payloads
        or (p_level = 'worker' and proname = any(_worker_functions()))
        or (p_level = 'admin' and proname !~ '^_'))
$$;

create or replace function _apply_access() returns void
language plpgsql as $$
declare
    v_theirs constant oid[] := array(select objid from _contents where not ours);
    v_statement text;
begin
    delete from _access where role not in (select rolname from pg_roles);
    for v_statement in  -- release 0.1.0 gave these to workers
        select format('revoke execute on routine %s from %I', oid::regprocedure, role) from _access, pg_proc
        where level = 'worker' and role <> pg_get_userbyid(proowner)
            and pronamespace = _namespace() and oid <> all(v_theirs)
            and proname in ('register_model_host', 'sync_model_host', 'report_inference_backpressure')
    loop
        execute v_statement;
    end loop;
    for v_statement in
        select format('grant %s to %I', privilege, role) from _access, _privileges(level, v_theirs) privilege
    loop
        execute v_statement;
    end loop;
end $$;

create or replace function grant_access(role text, level text) returns void
language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
begin
    if (level = any(_levels()) or level = 'host') is not true then
        perform _refuse(format('level must be reader, payloads, worker, host or admin, not %s', _quoted(level)));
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
    delete from _access where _access.role = role;
    if role <> current_user and exists (select from pg_roles where rolname = role) then
        execute (
            select format('revoke all on routine %2$s from %1$I; revoke all on %3$s from %1$I; '
                    'revoke all on schema %4$I from %1$I', role,
                string_agg(objid::regprocedure::text, ', ') filter (where classid = 'pg_proc'::regclass),
                string_agg(objid::regclass::text, ', ') filter (where pg_class.relkind in ('r', 'p', 'v')),
                    current_schema())
            from _contents left join pg_class on (pg_class.tableoid, pg_class.oid) = (classid, objid) where ours);
    end if;
end $$;

-- The installer's last step, so that the grants cover everything.
create or replace function _set_up_access() returns void
language plpgsql as $$
begin
    if obj_description('_revision'::regclass, 'pg_class') is null and not exists (table _access) then
        perform _create_roles();  -- only once, since the installer goes on to write that comment
    end if;
    perform _apply_access();
end $$;

comment on function grant_access is
    'Gives a database role one level of access, now and after every upgrade: reader, payloads, worker, admin, or '
    'host, which is for the agent of a model host.';
comment on function revoke_access is 'Takes away all that a role was granted in this schema.';
