-- Our own provisioner's view of its machines. It says what its provider shows and what it would like
-- to stop. The server, which hears the runners, decides.

create or replace function _machine_status(t _token, p_name text, p_now timestamptz) returns jsonb
language plpgsql stable as $$
declare
    v_instance _instance;
    v record;
begin
    select instance, activity into v from _machines
    where provisioner_id = t.id and provider_runner_id = p_name;
    if not found then
        -- An earlier token of the same provisioner may have started it.
        return jsonb_build_object('name', p_name) || case when exists (
            select from _token other cross join lateral (
                select * from _machines where provisioner_id = other.id and provider_runner_id = p_name offset 0
            ) machine
            where other.subject is null and other.kind = 'provisioner'
                and (t.workspace_id is null or other.workspace_id = t.workspace_id)
                and (activity = 'assigned' or _has_job(instance)))
        then '{"activity": "busy", "enrolled": true}' else '{"activity": "ended", "stop": "unknown"}' end::jsonb;
    end if;
    v_instance := v.instance;
    return jsonb_strip_nulls(jsonb_build_object(
        'name', p_name, 'template', v_instance.template_key, 'activity', v.activity,
        'enrolled', v_instance.enrolled_at is not null, 'has_job', _has_job(v_instance),
        'spare', v.activity in ('booting', 'idle') and not _is_in_force(v_instance.intended_reservation_id, p_now),
        'failure', case when v_instance.state = 'failed' then coalesce(v_instance.reason, 'it failed') end,
        'stop', case when v.activity = 'ended' then 'ended' else _reason_to_terminate(v_instance, p_now) end));
end $$;

create or replace function machine_statuses(provisioner uuid, machines text[])
returns jsonb language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
declare
    t _token := (select _token from _token where id = provisioner and kind = 'provisioner');
    v_now timestamptz := _now();
begin
    return jsonb_build_object(
        'id', t.id, 'workspace_id', t.workspace_id,
        'machines', array(select _machine_status(t, name, v_now) from unnest(machines) name));
end $$;
comment on function machine_statuses is
    'What the named machines are doing, and which to stop. It changes nothing, so a revoked provisioner may ask too.';

create or replace function survey_instances(
    provisioner uuid, ended jsonb default '[]', unwanted text[] default '{}', leaving boolean default false
) returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    t _token := _lock_provisioner(provisioner);
    v_now timestamptz := _now();
    v_closed uuid[] := '{}';
    v_instance _instance;
    v record;
begin
    if _token_status(t, v_now) <> 'active' then
        return _refused('provisioner-token-' || _token_status(t, v_now));
    elsif leaving then
        delete from _advertisement where provisioner_id = t.id;
        perform _drop_vacancies(t.id, v_now), _notify('http:demand', '{}') where found;
    end if;
    perform _release_unit(id, v_now) from _instance
    where provisioner_id = t.id and closed_at is null and provider_runner_id = any(unwanted);
    for v in select * from jsonb_to_recordset(ended) given (name text, reason text, certain boolean) loop
        select * into v_instance from _instance
        where provisioner_id = t.id and provider_runner_id = v.name and closed_at is null for no key update;
        continue when not found;
        -- One that was to stop need not fall silent first, unless it has a job and will soon hang up.
        continue when v_instance.silent_at > v_now and v.certain is not true and (
            _reason_to_terminate(v_instance, v_now) is null or (_has_job(v_instance) and v_instance.presence is not null));
        perform _close_instance(v_instance.id, case
            when v_instance.released_at is null and v_instance.enrolled_at is null then 'failed'
            when _has_job(v_instance) and _reason_to_terminate(v_instance, v_now) is null then 'failed'
            else 'terminated' end, v.reason, v_now);
        v_closed := v_closed || v_instance.id;
    end loop;
    perform _tend_machines(t.id, v_now), _end_lost_jobs(v_closed);
    return jsonb_build_object('machines', array(
        select provider_runner_id from _instance
        where provisioner_id = t.id and closed_at is null and provider_runner_id is not null));
end $$;
comment on function survey_instances is
    'Keeps jobs from the `unwanted` machines that have none, and ends those in `ended`, each {name, reason, certain}, '
    'unless their runner is alive. Returns the names of all that are left.';
