-- Gangs: one job with a member on each of several hosts.
--
-- All members are granted in one turn, and nothing is held before that but a promise, so gangs cannot deadlock.
-- Each member is a lease of its own, with an id that it keeps through all attempts. The job holds a lease of
-- weight 0, which nobody renews: it is what gates, dependants and retries see, and it ends with its last member.
-- What the members have reported waits in the job's marks.

create or replace function _gang_fault(r _resource, p_options jsonb) returns text
language plpgsql stable as $$
declare
    v_most integer := least(r.capacity, _tenant_limit(r, p_options ->> 'tenant'));
begin
    if not p_options ? 'hosts' then
        return null;
    elsif _members(p_options) * _weight(p_options) > v_most then
        return format('its %s members need %s slots, and the capacity of %s for this request is %s%s',
            _members(p_options), _members(p_options) * _weight(p_options), _quoted(r.name), v_most,
            _bound_note(r, null, p_options ->> 'tenant', v_most));
    end if;
    return (select 'a job on several hosts cannot have the option ' || name
        from unnest('{also,model,memory,labels}'::text[]) name where p_options ? name limit 1);
end $$;

-- A job's members by rank. Null if it is no gang, or has never started.
create or replace function _gang_members(p_id bigint) returns bigint[]
language plpgsql stable as $$
begin
    return (select array_agg(member::bigint order by nth) from jsonb_array_elements(coalesce(
        (select options from _lease where id = p_id), (select options from _waiting where id = p_id),
        (_last_attempt(p_id)).options) -> 'members') with ordinality members (member, nth));
end $$;

-- Turns the choices of a job, one for each host, into those of its members and then its own.
create or replace function _form_gang(inout l _ledger, w _waiting, inout choices _choice[])
language plpgsql as $$
declare
    v_peers jsonb := (select jsonb_agg(host order by ordinality) from unnest(choices) with ordinality);
    v_members jsonb := coalesce(w.options -> 'members', (select jsonb_agg(nextval('_request_id')) from unnest(choices)));
    v_job _choice := choices[1];
    -- The job alone is charged, and has a place in its tree.
    v_options jsonb := w.options - array_remove(_switches(), 'preemptible') - array[
        'members', 'path', 'root', 'depends_on', 'tree_budget', 'idempotency_key', 'estimated_input_tokens',
        'max_output_tokens'] || jsonb_build_object('part_of', w.id, 'cost', '{"requests": 0}'::jsonb);
    c _choice;
begin
    for i in 1 .. cardinality(choices) loop
        c := choices[i];
        c.id := v_members -> (i - 1);
        c.slots_before := (i - 1) * c.weight;
        c.declared := v_job.declared;
        c.options := v_options || jsonb_build_object('gang', jsonb_build_object('id', w.id, 'rank', i - 1, 'peers', v_peers));
        insert into _waiting (id, resource_id, lane, enqueued_at, queued_at, ready_at, attempt, spent, task, options, args)
        values (c.id, w.resource_id, 0, w.enqueued_at, w.queued_at, w.ready_at, w.attempt, w.spent, w.task, c.options, w.args)
        returning ctid into c.waiting_row;
        insert into _mark (id, kind, data) values (c.id, 'member', to_jsonb(w.id));
        choices[i] := c;
    end loop;
    l.depth := l.depth + cardinality(choices);
    choices := array_append(choices, row(
        v_job.waiting_row, w.id, w.attempt, w.options || jsonb_build_object('members', v_members), 0,
        cardinality(choices) * c.weight, null, null, null, v_job.declared, null, null, null)::_choice);
end $$;

-- The job has been granted.
create or replace function _hold_gang(p_id bigint) returns void
language plpgsql as $$
begin
    update _lease set expires_at = admitted_at + interval '100 years' where id = p_id;
    insert into _mark (id, kind, data) values (p_id, 'gang', '{"usage": {}}');
end $$;

create or replace function _running_members(p_id bigint) returns bigint[]
language plpgsql stable as $$
begin
    return array(
        select s.id from _lease job, jsonb_array_elements(job.options -> 'members') member,
            lateral (select id from _lease where id = member::bigint offset 0) s
        where job.id = p_id);
end $$;

-- A member ends for good, whatever becomes of its job. The first that does not complete decides that, and stops the rest.
create or replace function _member_ends(r _resource, inout ending _ending, p_job bigint)
language plpgsql as $$
declare
    v_facts jsonb := (select data from _mark where id = p_job and kind = 'gang');
    s _lease := (select _lease from _lease where id = ending.id);
    v_who text := format('rank %s on %s', s.options #> '{gang,rank}', _quoted(s.host));
begin
    if ending.state = 'suspended' then
        ending := row(ending.id, ending.token, 'failed', 'error', 'a member of a gang cannot be suspended', null, ending.usage,
            false, true, null, ending.resource_id, ending.lease_row, null);
    end if;
    v_facts := v_facts || jsonb_build_object('usage', _add_amounts(v_facts -> 'usage', coalesce((
        select jsonb_object_agg(key, value) from jsonb_each(ending.usage) where jsonb_typeof(value) = 'number'), '{}')));
    if ending.state <> 'completed' and not v_facts ? 'state' then
        v_facts := v_facts || jsonb_build_object('decided_by', s.id, 'state', ending.state, 'cause', ending.cause,
            'error', case when ending.cause = 'preempted' then ending.error
                else format('%s (%s)', left(coalesce(ending.error, ending.state), 16000), v_who) end,
            'retry', ending.retry, 'spend', ending.spend, 'delay', ending.delay);
        perform _give_way(r, array_remove(_running_members(p_job), s.id), 'gang', format('%s ended as %s', v_who, ending.state));
    end if;
    update _mark set data = v_facts where id = p_job and kind = 'gang';
    ending.usage := null;
    ending.retry := false;
end $$;

-- The job's lease ends as its members did. Whoever ends it before they have, cancels them.
create or replace function _gang_ends(inout ending _ending, p_facts jsonb)
language plpgsql as $$
begin
    if _running_members(ending.id) <> '{}' then
        insert into _mark (id, kind) values (ending.id, 'stop') on conflict do nothing;
        ending.resource_id := null;
        return;
    end if;
    ending := jsonb_populate_record(ending,
        '{"state": "completed", "cause": null, "error": null, "retry": null, "spend": null, "delay": null}' || p_facts);
    ending.usage := nullif(ending.usage, '{}');
    ending.result := (_last_attempt(coalesce((p_facts -> 'decided_by')::bigint, (_gang_members(ending.id))[1]))).result;
    delete from _mark where id = ending.id and kind in ('gang', 'meeting');
end $$;

-- Leases that have marks are about to end.
create or replace function _review_gangs(r _resource, p_endings _ending[]) returns _ending[]
language plpgsql as $$
declare
    v record;
begin
    for v in
        select ending.ordinality as place, mark.* from unnest(p_endings) with ordinality ending,
            lateral (select kind, data from _mark where id = ending.id and kind in ('member', 'gang') offset 0) mark
        where ending.resource_id = r.id
    loop
        p_endings[v.place] := case v.kind when 'member' then _member_ends(r, p_endings[v.place], v.data::bigint)
            else (_apply_marks(array[_gang_ends(p_endings[v.place], v.data)]))[1] end;
    end loop;
    return p_endings;
end $$;

-- These leases have ended: so do the jobs whose last members they were.
create or replace function _end_gangs(inout l _ledger, p_ids bigint[])
language plpgsql as $$
declare
    v_locked _ending[];
    v_ending _ending;
begin
    for v_ending.id in select distinct data::bigint from _mark where id = any(p_ids) and kind = 'member' loop
        continue when _running_members(v_ending.id) <> '{}';
        v_ending.token := (select token from _lease where id = v_ending.id);
        v_locked := _try_leases(array[v_ending]);
        if v_locked <> '{}' then
            l := _end_leases((select r from _resource r where id = l.resource_id), l, v_locked);
        else  -- somebody has fenced on it, so leave it to recovery
            update _lease set expires_at = l.turn_at
            where ctid = (select ctid from _lease where id = v_ending.id for no key update skip locked);
            l.due_at := least(l.due_at, l.turn_at);
            l.expiry_from := least(l.expiry_from, l.turn_at);
        end if;
    end loop;
end $$;

-- However a job is cancelled, its members are.
create or replace function _stop_members() returns trigger
language plpgsql as $$
declare
    v_member bigint;
begin
    foreach v_member in array _running_members(new.id) loop
        insert into _mark (id, kind) values (v_member, 'stop') on conflict do nothing;
        perform _notify(owner, jsonb_build_object('cancel', id)) from _lease where id = v_member;
    end loop;
    return null;
end $$;

do $$
begin
    if not exists (select from pg_trigger where tgrelid = '_mark'::regclass and tgname = '_stop_members') then
        create trigger _stop_members after insert on _mark
        for each row when (new.kind = 'stop') execute function _stop_members();
    end if;
end $$;

-- The member that holds this token, if p_id is a gang's job.
create or replace function _member_with(p_id bigint, p_token bigint) returns bigint
language plpgsql stable as $$
begin
    return (select id from _lease where id = any(_running_members(p_id)) and token = p_token);
end $$;

create or replace function meet(id bigint, token bigint, place jsonb default null) returns jsonb
language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    s _lease := _running_job(coalesce(_member_with(id, token), id), token);
    v_job bigint := s.options -> 'part_of';
begin
    if v_job is null then
        perform _refuse(format('job %s is no member of a gang', id));
    elsif octet_length(place::text) > 65536 then
        perform _refuse('place is over the limit of 65536 bytes', 'CO009');
    elsif place is not null then
        insert into _mark (id, kind, data) values (v_job, 'meeting', place)
        on conflict on constraint _mark_pkey do update set data = place;
    end if;
    return (select data from _mark where _mark.id = v_job and kind = 'meeting');
end $$;
comment on function meet is
    'For the members of a gang: one gives a place, such as its address and port, and all get it for the rest of this '
    'attempt. Null until then.';
