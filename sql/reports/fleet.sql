-- Provisioners, their templates, and runners.

-- A provider's message may hold anything, so it is a payload. A mere code is not.
create or replace function _shown_message(p_message text, p_sees_payloads boolean) returns text
language sql immutable
return case when p_sees_payloads or p_message ~ '^[a-z]+([-_][a-z]+)*$' then p_message end;

-- A stock provisioner polls every 35 seconds at the least.
create or replace view _provisioners as
select t.id, t.name, t.workspace_id, t.created_at, t.expires_at, t.revoked_at, advertised.templates,
    greatest(t.last_seen_at, advertised.advertised_at) as last_seen_at,
    case when _token_status(t, (select _now())) <> 'active' then _token_status(t, (select _now()))
        when advertised.advertised_at > (select _now()) - interval '60 seconds' then 'live'
        when t.last_seen_at is null and advertised.advertised_at is null then 'unused'
        else 'away' end as state
from _token t left join _advertisement advertised on advertised.provisioner_id = t.id
where t.kind = 'provisioner' and t.subject is null;

-- Our provisioner gives a `maximum`, and a `problem` when it has one. Of others we know only how their
-- latest start ended.
create or replace view _offered_templates as
select _provisioners.id as provisioner_id, _provisioners.workspace_id, _provisioners.state = 'live' as live,
    offered.template_key, offered.available_slots as free, offered.maximum, offered.starting, offered.running,
    _label_set(offered.labels, case when _provisioners.workspace_id is null then '{}'
        else (select reserved_labels from _runner_settings) end) as labels,
    offered.problem is not null or failed.id is not null as failing,
    coalesce(offered.problem, failed.reason) as problem,
    failed.launch_kind = 'demand' as failed_on_demand, failed.reservation_id as failed_reservation_id
from _provisioners
cross join jsonb_to_recordset(_provisioners.templates) offered (
    template_key text, labels jsonb, available_slots bigint, maximum bigint, starting bigint, running bigint, problem text)
left join lateral (
    select * from (
        select id, launch_kind, reservation_id, reason, enrolled_at, closed_at from _instance
        where offered.maximum is null and provisioner_id = _provisioners.id and template_key = offered.template_key
            and (enrolled_at is not null or state = 'failed')
            and coalesce(enrolled_at, closed_at) > (select _now()) - interval '5 minutes'
        order by coalesce(enrolled_at, closed_at) desc, number desc limit 1) latest
    where enrolled_at is null and reason is distinct from 'stale-provisioner') failed on true;

-- Runners that were registered by hand. One that waits is heard every 25 seconds at the least. It
-- registers again when its session's hour is over, and then only the new session counts.
create or replace view _manual_runners as
select id, workspace_id, labels, host, created_at, seen_at, quiet,
    case when busy then case when quiet then 'silent' else 'busy' end when quiet then 'ended' else 'idle' end as activity
from (
    select *, seen_at <= (select _now()) - interval '35 seconds' as quiet,
        (select true from _execution where session_id = _session.id and ended_at is null limit 1) as busy
    from _session where instance_id is null) manual
where case when busy or not (quiet or created_at <= (select _now()) - interval '1 hour') then true else not exists (
    select from _session later
    where later.instance_id is null and later.workspace_id = manual.workspace_id and later.created_at > manual.created_at
        and later.created_at between manual.seen_at and manual.seen_at + interval '1 minute'
        and (later.token_id, later.labels) = (manual.token_id, manual.labels)
        and later.host is not distinct from manual.host) end;

-- The few sessions among which the live ones are: of the last hour and a last poll, or with a job.
create or replace view _current_sessions as
select id, workspace_id from _session where instance_id is null and created_at > (select _now()) - interval '61 minutes'
union all
select session_id, workspace_id from _execution where ended_at is null and token is not null;

create or replace view runners as
select _instance.id, _instance.provisioner_id, _instance.provider_runner_id, _workspace.name as workspace,
    _instance.state, _instance.labels, _instance.template_key,
    _instance.provider_kind, _instance.launch_kind,
    coalesce(_instance.reservation_id, _instance.intended_reservation_id) as reservation_id,
    _instance.session_id,
    (select request_id from _execution where session_id = _instance.session_id order by token desc limit 1) as job,
    _instance.created_at, _instance.enrolled_at, _instance.assigned_at, _instance.reported_at, _instance.closed_at,
    _shown_message(_instance.reason, (table _payloads_shown)) as reason,
    _session.host, _instance.activity,
    coalesce(_session.seen_at, greatest(_instance.booted_at, _instance.silent_at - interval '35 seconds')) as heard_at,
    case when _instance.enrolled_at is null then _instance.boot_by end as boot_by
from (select (instance).*, activity from _machines) _instance
left join _workspace on _workspace.id = _instance.workspace_id
left join _session on _session.id = _instance.session_id
union all
select manual.id, null, null, _workspace.name, manual.state, labels, null, null,
    'manual', null, manual.id,
    (select request_id from _execution where session_id = manual.id order by token desc limit 1),
    manual.created_at, manual.created_at, manual.created_at, seen_at, case when quiet then seen_at end, null,
    host, activity, seen_at, null
from (  -- in two parts, so that a search for those that run reads no others
    select *, 'running' as state from _manual_runners where id = any(array(select id from _current_sessions)) and not quiet
    union all
    select *, 'stopped' from (select * from _manual_runners where quiet offset 0) gone) manual
join _workspace on _workspace.id = manual.workspace_id
where not exists (select from _instance where session_id = manual.id);  -- a provisioner may report it as its own
comment on view runners is 'Machines that provisioners have started or reported, and runners that were registered by hand.';
comment on column runners.id is 'The runner instance''s id; if registered by hand, its session''s, which changes every hour.';
comment on column runners.provisioner_id is 'The id of its provisioner''s token. Null if it was registered by hand.';
comment on column runners.provider_runner_id is 'The provisioner''s name for it.';
comment on column runners.workspace is 'Null until it is assigned.';
comment on column runners.state is
    'starting, running, stopping, stopped, failed or terminated. One registered by hand is stopped after 35 s of silence.';
comment on column runners.labels is 'As last enrolled or reported.';
comment on column runners.template_key is 'The template that it was started from.';
comment on column runners.provider_kind is 'What started it, such as docker.';
comment on column runners.launch_kind is
    'demand: for a reservation; warm: ahead of demand; manual: only reported, or registered by hand.';
comment on column runners.reservation_id is 'The reservation that it serves, or was started for.';
comment on column runners.session_id is 'Null until it has registered.';
comment on column runners.job is 'The id of the last job that its session claimed.';
comment on column runners.created_at is 'When it was recorded.';
comment on column runners.enrolled_at is 'When it first enrolled.';
comment on column runners.assigned_at is 'When it got its workspace.';
comment on column runners.reported_at is 'The time of its last report or control heartbeat.';
comment on column runners.closed_at is 'When it stopped, failed or was terminated.';
comment on column runners.reason is 'The last reason that was reported, or the server''s own. Free text is null without the right to read payloads.';
comment on column runners.host is 'The host that it named when it registered.';
comment on column runners.activity is 'booting, idle, assigned, busy, silent, done (with its one job) or ended.';
comment on column runners.heard_at is 'About when the runner itself last called.';
comment on column runners.boot_by is 'When its boot times out. Null once it has enrolled, or if its provisioner did not say.';

create or replace view provisioners as
select id, name, (select name from _workspace where id = workspace_id) as workspace, state, last_seen_at,
    (select count(*) from _instance where provisioner_id = _provisioners.id and closed_at is null) as machines,
    -- Any machine is silent between its runner's exit and its removal.
    (select count(*) from _instance
     where provisioner_id = _provisioners.id and closed_at is null and _is_silent(_instance, (select _now()))
        and (_is_silent(_instance, (select _now()) - interval '5 minutes')
            or exists (select from _execution where session_id = _instance.session_id and ended_at is null))) as silent
from _provisioners;
comment on view provisioners is 'Provisioners, one for each token.';
comment on column provisioners.id is 'The id of its token.';
comment on column provisioners.name is 'The name of its token.';
comment on column provisioners.workspace is 'Null for an installation provisioner.';
comment on column provisioners.state is
    'live: it has polled within 60 s; away: it has not, or is leaving; or its token is unused, expired or revoked.';
comment on column provisioners.last_seen_at is 'Its last accepted request, to within 10 seconds.';
comment on column provisioners.machines is 'Its machines that have not ended.';
comment on column provisioners.silent is 'Of those, how many are silent and hold a job, or have been silent for five minutes.';

create or replace view runner_templates as
select provisioner_id, (select name from _token where id = provisioner_id) as provisioner,
    (select name from _workspace where id = workspace_id) as workspace, template_key, labels, free, maximum,
    starting, running, failing, _shown_message(problem, (table _payloads_shown)) as problem
from _offered_templates where live;
comment on view runner_templates is 'What live provisioners offered in their last poll.';
comment on column runner_templates.provisioner_id is 'The id of its provisioner''s token.';
comment on column runner_templates.provisioner is 'The name of that token.';
comment on column runner_templates.workspace is 'Null for an installation provisioner.';
comment on column runner_templates.template_key is 'Its name.';
comment on column runner_templates.labels is 'Without the reserved labels that it may not offer.';
comment on column runner_templates.free is 'How many more machines it could start.';
comment on column runner_templates.maximum is 'Machines at once. Null if its provisioner does not say.';
comment on column runner_templates.starting is 'Machines that are booting.';
comment on column runner_templates.running is 'Machines that are up.';
comment on column runner_templates.failing is
    'Whether its provisioner says that it cannot start machines; or, if that gives no maximum, whether the latest start '
    'in five minutes failed.';
comment on column runner_templates.problem is 'The provider''s message. Free text is null without the right to read payloads.';
