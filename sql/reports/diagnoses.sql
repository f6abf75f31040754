-- What is wrong, and what to do about it. Views, so that a standby can answer and each reader sees
-- as much of other sessions as PostgreSQL lets it.

create or replace view _server_diagnoses (code, severity, subject, problem, cure) as
select 'old_snapshot', 'warning', 'backend ' || pid,
    format('backend %s (role %s, application %s, %s) holds back vacuum by %s transactions%s', pid, usename,
        to_json(application_name), coalesce(state, 'state hidden'), greatest(age(backend_xmin), age(backend_xid)),
        ', since ' || date_trunc('second', xact_start)),
    format('end that transaction, or run: select pg_terminate_backend(%s)', pid)
from pg_stat_activity
where pid <> pg_backend_pid() and (datname = current_database() or datname is null) and usename is not null
    and greatest(age(backend_xmin), age(backend_xid)) > 0
    and (xact_start < (select _now()) - interval '1 minute' or greatest(age(backend_xmin), age(backend_xid)) > 100000)
union all
select 'old_snapshot', 'warning', 'slot ' || slot_name,
    format('replication slot %s holds back vacuum by %s transactions', slot_name, age(xmin)),
    'end the long query on that standby, switch hot_standby_feedback off there, or drop the slot if it is unused'
from pg_replication_slots where age(xmin) > 100000
union all
select 'old_snapshot', 'warning', 'prepared transaction ' || gid,
    format('prepared transaction %L has held back vacuum since %s', gid, date_trunc('second', prepared)),
    format('commit prepared %1$L, or rollback prepared %1$L', gid)
from pg_prepared_xacts where database = current_database() and prepared < (select _now()) - interval '1 minute'
union all
select 'bloat', 'warning', relname,
    format('table %s takes %s for %s rows, with %s dead ones', relname, pg_size_pretty(bytes), n_live_tup, n_dead_tup),
    format('end any old snapshot, then run: vacuum %I.%I', schemaname, relname)
from (
    select *, pg_relation_size(relid) as bytes from pg_stat_all_tables
    where schemaname = (
        select nspname from pg_namespace join pg_class on pg_class.relnamespace = pg_namespace.oid
        where pg_class.oid = '_ledger'::regclass)
        and n_dead_tup > 100000 and n_dead_tup > 5 * n_live_tup) swollen
union all
select code, severity, name, format('%s is %s: %s', name, setting, danger),
    format('switch it on; it is set by: %s', source)
from pg_settings join (values
    ('fsync', 'durability', 'error', 'a power cut can corrupt the database'),
    ('full_page_writes', 'durability', 'error', 'a power cut can corrupt the database'),
    ('synchronous_commit', 'durability', 'error', 'a crash can lose acknowledged jobs, and grant a held slot again'),
    ('autovacuum', 'bloat', 'error', 'the queue''s tables grow for ever')) unsafe (name, code, severity, danger) using (name)
where setting = 'off';

create or replace view _queue_diagnoses (code, severity, subject, problem, cure) as
select 'no_worker', 'warning', r.name,
    format('%s waiting on %s for task %s%s, which no live worker runs there', sum(depth), to_json(r.name),
        shape -> 'task', ' of release ' || (shape -> 'release')::text),
    'start a worker that declares the task and serves the resource, or cancel the jobs'
from (select resource_id, shape, depth from _lane union all select resource_id, shape, queued from _arrival) n
join _resource r on r.id = n.resource_id
where shape ? 'task' and not shape ? 'labels' and not exists (
    select from _worker k
    where r.id = any(k.resources) and k.expires_at > (select _now()) and _serves(k.task_names, k.options, shape))
group by r.name, shape -> 'task', shape -> 'release' having sum(depth) > 0
union all
select 'ledger', 'error', r.name,
    format('the ledger of %s has %s slots in use, and its leases hold %s', to_json(r.name), l.busy, coalesce(held.weight, 0)),
    'run: coordinator recover'
from _ledger l
join _resource r on r.id = l.resource_id
left join (
    select resource_id, sum(weight) as weight
    from (select resource_id, weight from _lease union all select resource_id, weight from _hold) holdings
    group by resource_id) held using (resource_id)
where l.busy <> coalesce(held.weight, 0)
union all
select 'locked', 'error', r.name,
    format('backend %s keeps %s locked in %s, so nothing is admitted', activity.pid, to_json(r.name),
        case when activity.state = 'active' then 'a statement that is still running' else 'an open transaction' end),
    case when activity.state = 'active'
        then format('see what it runs: select query from pg_stat_activity where pid = %s', activity.pid)
        else format('make calls other than enqueue and assert_fence in autocommit; '
            'now: select pg_terminate_backend(%s)', activity.pid) end
from pg_stat_activity activity
join _ledger l on l.xmax = activity.backend_xid
join _resource r on r.id = l.resource_id
where activity.pid <> pg_backend_pid() and activity.xact_start < (select _now()) - interval '5 seconds'
union all
select 'maintenance', 'warning', r.name,
    format('%s leases on %s expired over a minute ago and have not been recovered', count(*), to_json(r.name)),
    'no client is running, or a fenced transaction is open; run: coordinator recover'
from _lease s join _resource r on r.id = s.resource_id
where s.expires_at < (select _now()) - interval '1 minute'
group by r.name
union all
select 'maintenance', 'warning', 'history',
    format('history goes back to %s, past its retention of %s', oldest_at::date, history),
    'end any long query on history, then run: coordinator db maintain'
from retention where oldest_at < (select _now()) - history - interval '3 days'
union all
select 'cron', 'warning', name,
    format('the line %s of schedule %s may not mean what it is read as', to_json(cron), to_json(name)), _cron_doubt(cron)
from _schedule where _cron_doubt(cron) is not null
union all
select 'open_to_public', 'error', 'functions',
    format('every role may call %s functions that run with their owner''s rights', count(*)),
    format('run: revoke all on all routines in schema %s from public', pronamespace::regnamespace)
from pg_proc
where (tableoid, oid) in (select classid, objid from _contents where ours) and prosecdef
    and has_function_privilege('public', oid, 'execute')
group by pronamespace
union all
select 'shared_roles', 'warning', 'roles',
    format('the roles %s also have rights in %s, so their members can use both',
        string_agg(distinct role, ', '), string_agg(distinct place, ', ')) collate "default",
    'run what `coordinator db roles` prints, grant the new roles to this database''s logins, then call '
    'revoke_access for each old one; or, if it is meant: alter database '
        || quote_ident(current_database()) collate "default" || ' set coordinator.shared_roles = on'
from _standard_roles join _roles_elsewhere using (role)
having count(*) > 0
union all
select 'foreign_object', 'warning', name,
    format('%s is in coordinator''s schema and is not its own, so `coordinator db uninstall` would refuse', name),
    'move it to another schema; a login with the name of the schema makes its tables there unless its search_path is set'
from _contents where not ours and name !~ '^(index|trigger|policy|rule|table constraint|sequence) ';

-- Workers and requests that the resource's hosts and tenants, as they now are, leave out.
create or replace view _lab_diagnoses (code, severity, subject, problem, cure) as
with queued as (
    select resource_id, shape, sum(depth) as depth
    from (select resource_id, shape, depth from _lane union all select resource_id, shape, queued from _arrival) n
    group by resource_id, shape having sum(depth) > 0)
select 'undeclared_host', 'warning', r.name,
    format('host %s is not declared, so its workers get nothing of %s', to_json(k.host), to_json(r.name)),
    format('stop them, or run: coordinator resource host %s %s --declared', _shell_word(r.name), _shell_word(k.host))
from _worker k join _resource r on r.id = any(k.resources)
where r.declared_hosts_only and r.per_host is not null and k.expires_at > (select _now())
    and not exists (select from _host where (resource_id, host) = (r.id, k.host) and declared)
group by r.name, k.host
union all
select 'no_worker', 'warning', r.name,
    format('jobs wait on %s, and no live worker is on %s %s', to_json(r.name),
        case count(*) when 1 then 'its host' else count(*) || ' of its hosts:' end,
        left(string_agg(to_json(host)::text, ', ' order by host), 500)),
    format('start one there, or take the host out: coordinator resource host %s %s --capacity 0',
        _shell_word(r.name), _shell_word(min(host)))
from _host join _resource r on r.id = _host.resource_id
where declared and size > 0 and r.per_host is not null
    and not exists (
        select from _worker k where k.host = _host.host and r.id = any(k.resources) and k.expires_at > (select _now()))
    and exists (
        select from queued where resource_id = r.id and shape ? 'task' and not shape ? 'labels'
            and size >= _weight(shape) and _has_tags(tags, _tag_query(shape)))
    -- With no worker at all, the task is named instead.
    and exists (select from _worker k where r.id = any(k.resources) and k.expires_at > (select _now()))
group by r.name
union all
select 'cannot_run', 'warning', r.name,
    format('%s waiting for %s with %s, and it is only for declared tenants', sum(depth), to_json(r.name),
        coalesce('the undeclared tenant ' || (shape -> 'tenant')::text, 'no tenant')),
    coalesce(
        'cancel them, or run: coordinator resource tenant ' || _shell_word(r.name) || ' ' || _shell_word(shape ->> 'tenant'),
        'cancel them, and ask again with a tenant')
from queued join _resource r on r.id = queued.resource_id or shape -> 'also' ? r.name
where r.declared_tenants_only
    and not exists (select from _tenant where (resource_id, tenant) = (r.id, shape ->> 'tenant') and declared)
group by r.name, shape -> 'tenant', shape ->> 'tenant'
union all
select 'cannot_run', 'warning', r.name,
    format('%s waiting on %s for %s with %s or more slots%s, and it has %s', sum(depth), to_json(r.name),
        coalesce('host ' || (shape -> 'host')::text, nullif(_members(shape), 1) || ' hosts', 'a host'), _weight(shape),
        ' and the tags ' || (shape -> 'requires')::text, able),
    'give hosts those slots and tags with `coordinator resource host`, start their workers, or cancel the requests'
from queued join _resource r on r.id = queued.resource_id, lateral (
    select count(*) as able from _host
    where resource_id = r.id and (size >= _weight(shape) or capacity = 0) and _has_tags(tags, _tag_query(shape))
        and (host = shape ->> 'host') is not false) counted
where r.per_host is not null and able < _members(shape)
    -- Any new host might do for the others.
    and (r.declared_hosts_only or shape ? 'requires' or _weight(shape) > r.per_host
        or (_members(shape) > 1 and exists (select from _host where resource_id = r.id)))
group by r.name, shape -> 'host', _members(shape), _weight(shape), shape -> 'requires', able;

create or replace view _fleet_diagnoses (code, severity, subject, problem, cure) as
select cause, 'warning', workspace,
    format('%s waiting in workspace %s for the labels %s: %s', jobs, to_json(workspace), to_json(labels), reason), cure
from runner_waits() where stuck and cause <> 'starts_failing'
union all
-- Also while nothing waits, since dearer templates may be taking its jobs.
select 'starts_failing', 'warning', provisioner_id::text,
    _with_message(format('template %s of provisioner %s cannot start machines', _quoted(template_key),
        coalesce(to_json(provisioner)::text, provisioner_id::text)), problem),
    _failing_cure()
from runner_templates where failing
union all
select 'silent_machine', 'warning', id::text,
    format('provisioner %s has %s silent machines that hold a job or have not been removed',
        coalesce(to_json(name)::text, id::text), silent),
    'the view `runners` names them; see whether they can reach the service, and what the provisioner''s log says'
from provisioners where silent > 0;

create or replace view diagnoses as
select code, severity, subject::text collate "default", problem collate "default", cure collate "default"
from _server_diagnoses
union all
select code, severity, subject, problem collate "default", cure collate "default" from _queue_diagnoses
union all table _lab_diagnoses
union all table _slot_diagnoses
union all
select code, severity, subject collate "default", problem collate "default", cure collate "default" from _fleet_diagnoses
union all
select code, severity, subject collate "default", problem collate "default", cure collate "default" from _spending_diagnoses;

comment on view diagnoses is 'What is wrong now, with the cure. It is empty when all is well.';
comment on column diagnoses.code is
    'old_snapshot, bloat, durability, no_worker, failing_slot, failing_host, undeclared_host, cannot_run, ledger, locked, '
    'maintenance, cron, open_to_public, shared_roles, foreign_object, silent_machine, no_price, unserved_model, no_budget, '
    'misspelled, or a cause of runner_waits().';
comment on column diagnoses.severity is 'error or warning.';
comment on column diagnoses.subject is 'The backend, table, setting, resource, workspace, provisioner, model, budget or token concerned.';
comment on column diagnoses.problem is 'The cause, in a sentence.';
comment on column diagnoses.cure is 'What to do.';
