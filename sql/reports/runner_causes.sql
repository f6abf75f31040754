-- Why runner jobs wait: which runners are on their way to them, and why no more are. This looks only at
-- their workspace's provisioners and runners and at the installation's, and so tells nothing of others.

create or replace function _with_message(p_reason text, p_message text) returns text
language sql stable return concat(p_reason, ': ' || to_json(left(p_message, 500))::text);

create or replace function _failing_cure() returns text
language sql immutable return 'mend the provider or the template, and see the provisioner''s log';

-- What keeps a job off a runner's host. Null: nothing.
create or replace function _host_shortage(r _resource, p_shape jsonb, p_host text) returns _shortage
language plpgsql stable as $$
declare
    v_host _host;
    v_fault text;
begin
    if r.per_host is null or p_host is null then
        return null;
    end if;
    v_host := _host_of(r, p_host);
    v_fault := case when r.declared_hosts_only and not v_host.declared then 'is not a declared host of'
        when not _has_tags(v_host.tags, _tag_query(p_shape)) then 'lacks the tags that the job requires on'
        when v_host.size < _weight(p_shape) then 'is too small for the job''s weight on' end;
    if v_fault is not null then
        return row('wrong_host',
            format('a runner with its labels is on host %s, which %s %s', _quoted(p_host), v_fault, _quoted(r.name)),
            format('set that host up with `coordinator resource host %s %s`, or give the runner another COORDINATOR_HOST',
                _shell_word(r.name), _shell_word(p_host)))::_shortage;
    end if;
    return case when v_host.room < _weight(p_shape) then row('host_full',
        format('a runner with its labels is on host %s, which has too few slots of %s free', _quoted(p_host), _quoted(r.name)),
        'wait, or start runners on other hosts')::_shortage end;
end $$;

create or replace function _is_served(p_workspace _workspace) returns boolean
language plpgsql stable as $$
begin
    return (select array[p_workspace.name, '*'] && installation_workspaces from _runner_settings);
end $$;

-- The live templates that could start a machine. A workspace's own go before the installation's.
create or replace function _fitting_templates(p_workspace _workspace, p_labels text[]) returns _offered_templates[]
language plpgsql stable as $$
begin
    if _free_slots(_own_templates(p_workspace.id, _now()), p_labels) is not null then
        return array(
            select offered from _offered_templates offered where workspace_id = p_workspace.id and live and labels @> p_labels);
    end if;
    return array(
        select offered from _offered_templates offered
        where workspace_id is null and live and labels @> p_labels and (select _is_served(p_workspace)));
end $$;

create or replace function _live_manual_runners(p_workspace_id uuid) returns _manual_runners[]
language plpgsql stable as $$
begin
    if not exists (select from _session where workspace_id = p_workspace_id and instance_id is null) then
        return '{}';
    end if;
    return array(
        select manual from _manual_runners manual
        where id = any(array(select id from _current_sessions where workspace_id = p_workspace_id)) and not quiet);
end $$;

-- In the order in which the jobs of the label set get them. p_templates are those whose spare machines count.
create or replace function _coming_runners(
    r _resource, p_shape jsonb, p_workspace_id uuid, p_templates _offered_templates[], p_manual _manual_runners[]
) returns _coming_runner[] language plpgsql stable as $$
declare
    v_labels text[] := _label_set(p_shape -> 'labels');
    v_now timestamptz := _now();
begin
    return array(
        with reservation as materialized (
            select id, units, created_at from _runner_reservation
            where workspace_id = p_workspace_id and labels = v_labels and ended_at is null and expires_at > v_now),
        machine as (
            select occupant.* from reservation, lateral (
                select instance, activity from _machines where (instance).reservation_id = reservation.id
                union all
                select instance, activity from _machines
                where (instance).intended_reservation_id = reservation.id and (instance).reservation_id is null
                offset 0) occupant
            union all
            select spare.* from (select distinct provisioner_id, template_key from unnest(p_templates)) fitting, lateral (
                select instance, activity from _machines
                where provisioner_id = fitting.provisioner_id and (instance).template_key = fitting.template_key
                    and (instance).closed_at is null and (instance).session_id is null
                    and (instance).reservation_id is null and (instance).intended_reservation_id is null
                    and (instance).launch_kind <> 'manual' and (instance).state in ('starting', 'running')
                    and ((instance).enrolled_at is null or (instance).labels @> v_labels)
                offset 0) spare)
        select coming::_coming_runner from (
            select case when activity = 'booting' then 'booting' when host is null then 'claiming'
                    else coalesce((_host_shortage(r, p_shape, host)).cause, 'claiming') end as cause,
                1::bigint as count, (instance).provider_runner_id as name, (instance).created_at as since, (instance).boot_by, host
            from machine left join lateral (
                select coalesce(host, (instance).provider_runner_id) as host from _session
                where r.per_host is not null and id = (instance).session_id offset 0) registered on true
            where (instance).released_at is null and activity in ('booting', 'idle', 'assigned')
            union all
            select 'starting', unfilled, null, created_at, null, null
            from (select created_at, units - cardinality(_occupants(id)) as unfilled from reservation offset 0) promised
            where unfilled > 0
            union all
            select 'claiming', 1, host, created_at, null, host from unnest(p_manual)
            where labels @> v_labels and activity = 'idle'
                and (_host_shortage(r, p_shape, coalesce(host, id::text))).cause is null) coming
        order by array_position('{claiming,booting,starting,host_full,wrong_host}', cause), since, name collate "C");
end $$;

-- A template with room goes first, and then one that would have room if it worked.
create or replace function _template_shortage(p_workspace_id uuid, p_templates _offered_templates[]) returns _shortage
language plpgsql stable as $$
declare
    v_best _offered_templates := (
        select offered from unnest(p_templates) offered order by not failing and free > 0 desc, failing desc, template_key limit 1);
    v_name text := 'template ' || _quoted(v_best.template_key);
begin
    if v_best.failing then
        return row('starts_failing', _with_message(v_name || ' cannot start machines', case
            -- A shared provisioner's message may speak of the workspace that the machine was for.
            when v_best.workspace_id is not null or v_best.failed_on_demand is not true or exists (
                select from _runner_reservation where id = v_best.failed_reservation_id and workspace_id = p_workspace_id)
            then _shown_message(v_best.problem, _caller_sees_payloads()) end), _failing_cure())::_shortage;
    elsif v_best.free > 0 then
        return row('starting', v_name || ' has room, and its provisioner is about to start a machine', null)::_shortage;
    end if;
    return row('maximum', concat(v_name, ' is at its maximum', ' of ' || v_best.maximum,
            case when cardinality(p_templates) > 1 then ', as is every other that has its labels' end),
        'wait, or raise the maximum in the provisioner''s file')::_shortage;
end $$;

-- Of runners that were registered by hand. Null if none has the labels.
create or replace function _manual_shortage(r _resource, p_shape jsonb, p_manual _manual_runners[]) returns _shortage
language plpgsql stable as $$
begin
    return (
        select case when (lack).cause = 'wrong_host' or ((lack).cause = 'host_full' and activity = 'idle') then lack
            else row('runners_busy', format('every runner that can take it has a job (%s in all), and no template has its labels',
                count(*) filter (where (lack).cause is distinct from 'wrong_host') over ()),
                'wait, or start more runners')::_shortage end
        from (
            select activity, host, _host_shortage(r, p_shape, coalesce(host, id::text)) as lack from unnest(p_manual)
            where to_jsonb(labels) @> (p_shape -> 'labels') offset 0) fitting
        order by (lack).cause is not distinct from 'wrong_host', ((lack).cause = 'host_full' and activity = 'idle') is not true, host
        limit 1);
end $$;

create or replace function _fate(p_provisioner _provisioners) returns text
language sql stable
return case p_provisioner.state
    when 'revoked' then 'had its token revoked at ' || date_trunc('second', p_provisioner.revoked_at)
    when 'expired' then 'has a token that expired at ' || date_trunc('second', p_provisioner.expires_at)
    when 'unused' then 'has a token, and has never used it'
    when 'away' then 'does not poll, and was last seen at ' || date_trunc('second', p_provisioner.last_seen_at) end;

create or replace function _missing_labels(p_labels text[], p_offers jsonb[]) returns text
language sql stable as $$
    select concat(case count(*)
        when 0 then 'no single template or runner has all of the labels ' || to_json(p_labels)
        when 1 then 'no template or runner has the label ' || to_json(min(label))
        else 'no template or runner has any of the labels ' || to_json(array_agg(label)) end,
        '; on offer are ' || nullif(replace(array_to_string(p_offers[:5], ', '), '", "', '","'), ''),
        case when cardinality(p_offers) > 5 then ' and more' end)
    from unnest(p_labels) label where not exists (select from unnest(p_offers) offer where offer ? label)
$$;

-- No live template or runner has the labels.
create or replace function _absence(p_workspace _workspace, p_labels text[], p_manual _manual_runners[]) returns _shortage
language plpgsql stable as $$
declare
    v_now timestamptz := _now();
    v_own _provisioners[] := array(select own from _provisioners own where workspace_id = p_workspace.id);
    v_shared _provisioners[] := array(select shared from _provisioners shared where workspace_id is null);
    v_serving _provisioners[] := v_own || case when _is_served(p_workspace) then v_shared end;
    v_fitting uuid[] := array(
        select id from unnest(v_own || v_shared) concerned
        where (select true from _offered_templates where provisioner_id = concerned.id and labels @> p_labels limit 1));
    v_any_live boolean := exists (select from unnest(v_serving) where state = 'live');
    v_offers jsonb[] := array(
        select to_jsonb(labels) from (
            select offered.labels from unnest(v_serving) serving,
                lateral (select labels from _offered_templates where provisioner_id = serving.id offset 0) offered
            where state = 'live' and offered.labels <> '{}'
            union
            select labels from unnest(p_manual)) on_offer
        order by labels collate "C");
    v_lapsed _provisioners := (
        select serving from unnest(v_serving) serving where state <> 'live'
        order by id = any(v_fitting) desc, last_seen_at desc nulls last, created_at desc limit 1);
    v_restart text := case when v_lapsed.state in ('revoked', 'expired') then 'start it with a new token'
        when v_lapsed.id is not null then 'start it, or see its log' end;
    -- One that leaves takes its advertisement along, so it may have had the labels.
    v_just_left boolean := (v_lapsed.templates is null and v_lapsed.last_seen_at > v_now - interval '1 day') is true;
    v_reserved text := (select min(label) from unnest(p_labels) label, _runner_settings where label = any(reserved_labels));
    v_shortage _shortage;
begin
    v_shortage := case
        when v_lapsed.id = any(v_fitting)
        then row('no_provisioner', 'the provisioner that has its labels ' || _fate(v_lapsed), v_restart)::_shortage
        -- One that may serve nobody has its polls refused, so its templates are unknown.
        when not _is_served(p_workspace) and exists (
            select from unnest(v_shared) where (id = any(v_fitting) or (templates is null and not v_any_live))
                and state in ('live', 'away') and last_seen_at > v_now - interval '60 seconds')
        then row('not_served', format('the installation''s provisioners do not serve workspace %s', _quoted(p_workspace.name)),
            'add it to the list in `coordinator workspace policy --serve`, or start a provisioner of its own')::_shortage
        when v_reserved is not null and (v_any_live or v_offers <> '{}')
        then row('no_template', format(
                'the label %s is reserved for the installation''s provisioners, and none that serves workspace %s offers %s',
                to_json(v_reserved), _quoted(p_workspace.name), to_json(p_labels)),
            'give one of those such a template, or change `coordinator workspace policy --reserved-labels`')::_shortage
        when v_any_live or (v_offers <> '{}' and not v_just_left)
        then row('no_template', concat(_missing_labels(p_labels, v_offers),
                case when v_just_left then '; another provisioner, which may have them, ' || _fate(v_lapsed) end),
            'add a template or start a runner with those labels, or cancel and enqueue with others')::_shortage
        else row('no_provisioner', concat(
                format('workspace %s has no live provisioner, and no runner with its labels', _quoted(p_workspace.name)),
                '; only the installation''s provisioners may offer the reserved label ' || to_json(v_reserved),
                '; its latest provisioner ' || _fate(v_lapsed)),
            coalesce(v_restart, format('start `coordinator provisioner`, or `coordinator runner --labels %s`',
                array_to_string(p_labels, ','))))::_shortage end;
    v_shortage.reason := concat((
        select format('a runner with its labels, on host %s, was last heard at %s; ',
            _quoted(coalesce(host, id::text)), date_trunc('second', seen_at))
        from _session
        where workspace_id = p_workspace.id and instance_id is null and created_at > v_now - interval '1 day' and labels @> p_labels
        order by seen_at desc limit 1), v_shortage.reason);
    return v_shortage;
end $$;

create or replace function _outlook_of(r _resource, p_shape jsonb) returns _outlook
language plpgsql stable as $$
declare
    v_workspace _workspace := (select _workspace from _workspace where name = p_shape ->> 'tenant');
    v_labels text[] := _label_set(p_shape -> 'labels');
    v_outlook _outlook := row('{}', 0, null);
    v_templates _offered_templates[];
    v_manual _manual_runners[];
begin
    v_workspace.name := p_shape ->> 'tenant';  -- it may not have been created yet
    if v_workspace.state <> 'active' then
        v_outlook.shortage := row('suspended',
            format('workspace %s is %s, so it gets no runners', _quoted(v_workspace.name), v_workspace.state),
            format('run: coordinator workspace set %s --state active', _shell_word(v_workspace.name)));
        return v_outlook;
    end if;
    v_templates := _fitting_templates(v_workspace, v_labels);
    v_manual := _live_manual_runners(v_workspace.id);
    if v_templates = '{}' then
        v_outlook.shortage := coalesce(_manual_shortage(r, p_shape, v_manual), _absence(v_workspace, v_labels, v_manual));
    elsif v_workspace.max_machines is not null and (v_templates[1]).workspace_id is null and v_workspace.max_machines <= (
        select coalesce(sum(count), 0) from _shared_machines where workspace_id = v_workspace.id)
    then
        v_templates := '{}';
        v_outlook.shortage := row('workspace_cap',
            format('workspace %s is at its cap of %s on machines from the installation''s provisioners',
                _quoted(v_workspace.name), v_workspace.max_machines),
            format('wait, or raise it: coordinator workspace set %s --max-machines N', _shell_word(v_workspace.name)));
    else
        v_outlook.shortage := _template_shortage(v_workspace.id, v_templates);
    end if;
    v_outlook.coming := _coming_runners(r, p_shape, v_workspace.id, v_templates, v_manual);
    v_outlook.count := (select coalesce(sum(count), 0) from unnest(v_outlook.coming));
    return v_outlook;
end $$;
