-- What holders report at the end of an attempt, and the locking of their leases.

-- Takes what a caller reported. Only a wrong call raises: a bad result fails its own job.
create or replace function _checked_ending(p_ending _ending) returns _ending
language plpgsql as $$
declare
    v_fault text := _payload_fault(p_ending.result);
begin
    p_ending.state := coalesce(p_ending.state, 'completed');
    if p_ending.state not in ('completed', 'failed', 'cancelled', 'interrupted', 'suspended') then
        perform _refuse(format(
            'state must be completed, failed, cancelled, interrupted or suspended, not %s', _quoted(p_ending.state)));
    elsif jsonb_typeof(p_ending.usage) <> 'object' or octet_length(p_ending.usage::text) > 65536 then
        p_ending.usage := null;
        v_fault := 'reported with a usage that is no JSON object of at most 65536 bytes';
    end if;
    if p_ending.state = 'suspended' then
        perform _refuse(format('request %s is a ticket, and only a job can be suspended', id))
        from _lease where id = p_ending.id and task is null;
        p_ending.retry := true;
        p_ending.spend := false;
    elsif p_ending.cause = 'backpressure' and p_ending.state <> 'completed' then
        p_ending.result := case when v_fault is null then _payload(p_ending.result) end;  -- gates read it
        p_ending := _on_backpressure(p_ending);
    elsif p_ending.cause = 'not_understood' and p_ending.state = 'interrupted' then
        p_ending := _await_newer_worker(p_ending);
    end if;
    if p_ending.cause = 'uncommitted' and p_ending.state = 'completed' then
        -- The holder called complete(). If that committed, its mark overrules this.
        p_ending.state := 'failed';
        p_ending.error := 'the handler called complete(), and that transaction did not commit';
    end if;
    if v_fault is not null then
        p_ending.state := 'failed';
        p_ending.cause := 'error';
        p_ending.error := 'the result is ' || v_fault;
        p_ending.result := null;
        p_ending.retry := false;
        p_ending.spend := true;
    end if;
    p_ending.error := left(p_ending.error, 16384);
    p_ending.cause := left(p_ending.cause, 255);
    p_ending.delay := case when p_ending.delay is not null then least(greatest(p_ending.delay, 0), 2147483647) end;
    return p_ending;
end $$;

create or replace function _try_leases(p_endings _ending[]) returns _ending[]
language plpgsql as $$
declare
    v_only _ending;
begin
    if cardinality(p_endings) = 1 then
        v_only := p_endings[1];
        select resource_id, ctid, also_slots into v_only.resource_id, v_only.lease_row, v_only.also_slots
        from _lease where id = v_only.id and token = v_only.token for update skip locked;
        return case when found then array[v_only] else '{}' end;
    end if;
    return array(
        select row(ending.id, ending.token, ending.state, ending.cause, ending.error, ending.result, ending.usage,
            ending.retry, ending.spend, ending.delay, s.resource_id, s.ctid, s.also_slots)::_ending
        from unnest(p_endings) ending, lateral (
            select resource_id, ctid, also_slots from _lease
            where id = ending.id and token = ending.token for update skip locked) s);
end $$;

-- Locks the leases that the tokens still hold, leaving out those with a fenced transaction open.
create or replace function _lock_leases(p_endings _ending[]) returns _ending[]
language plpgsql as $$
declare
    v_locked _ending[] := _try_leases(p_endings);
begin
    if cardinality(v_locked) < cardinality(p_endings) then
        -- This weaker lock waits for a renewal or a recovery to commit, and not for a fence.
        perform from unnest(p_endings) ending, lateral (
            select from _lease where id = ending.id and token = ending.token for no key update) s;
        return _try_leases(p_endings);
    end if;
    return v_locked;
end $$;

-- The answer for a lease that _lock_leases left out.
create or replace function _why_not_locked(p_id bigint, p_token bigint) returns text
language plpgsql stable as $$
begin
    return case
        when exists (select from _lease where id = p_id and token = p_token) then 'busy'
        when exists (
            select from _attempts_of(p_id)
            where token = p_token and cause is distinct from 'lease_expired')
            then 'released'
        else 'lease_lost' end;
end $$;

create or replace function _resources_of(p_endings _ending[]) returns bigint[]
language plpgsql stable as $$
declare
    v_ids bigint[] := '{}';
    v_ending _ending;
begin
    foreach v_ending in array p_endings loop
        if v_ending.resource_id <> all(v_ids) then
            v_ids := array_append(v_ids, v_ending.resource_id);
        end if;
        if v_ending.also_slots is not null then
            v_ids := v_ids || array(select id from unnest(_other_resources(v_ending.id)) id where id <> all(v_ids));
        end if;
    end loop;
    return v_ids;
end $$;
