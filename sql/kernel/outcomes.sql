-- What holders report at the end of an attempt, and the locking of their leases.

-- Takes what a caller reported. Only a wrong call raises: a bad result fails its own job.
create or replace function _checked_ending(e _ending) returns _ending
language plpgsql as $$
declare
    v_fault text := _payload_fault(e.result);
begin
    e.state := coalesce(e.state, 'completed');
    if e.state not in ('completed', 'failed', 'cancelled', 'interrupted', 'suspended') then
        perform _refuse(format(
            'state must be completed, failed, cancelled, interrupted or suspended, not %s', _quoted(e.state)));
    elsif jsonb_typeof(e.usage) <> 'object' or octet_length(e.usage::text) > 65536 then
        e.usage := null;
        v_fault := 'reported with a usage that is no JSON object of at most 65536 bytes';
    end if;
    if e.state = 'suspended' then
        perform _refuse(format('request %s is a ticket, and only a job can be suspended', id))
        from _lease where id = e.id and task is null;
        e.retry := true;
        e.spend := false;
    elsif e.cause = 'backpressure' and e.state <> 'completed' then
        e.result := case when v_fault is null then _payload(e.result) end;  -- gates read it
        e := _on_backpressure(e);
    end if;
    if e.cause = 'uncommitted' and e.state = 'completed' then
        -- The holder called complete(). If that committed, its mark overrules this.
        e.state := 'failed';
        e.error := 'the handler called complete(), and that transaction did not commit';
    end if;
    if v_fault is not null then
        e.state := 'failed';
        e.cause := 'error';
        e.error := 'the result is ' || v_fault;
        e.result := null;
        e.retry := false;
        e.spend := true;
    end if;
    e.error := left(e.error, 16384);
    e.cause := left(e.cause, 255);
    e.delay := case when e.delay is not null then least(greatest(e.delay, 0), 2147483647) end;
    return e;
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
        select row(e.id, e.token, e.state, e.cause, e.error, e.result, e.usage, e.retry, e.spend,
            e.delay, s.resource_id, s.ctid, s.also_slots)::_ending
        from unnest(p_endings) e, lateral (
            select resource_id, ctid, also_slots from _lease
            where id = e.id and token = e.token for update skip locked) s);
end $$;

-- Locks the leases that the tokens still hold, leaving out those with a fenced transaction open.
create or replace function _lock_leases(p_endings _ending[]) returns _ending[]
language plpgsql as $$
declare
    v_locked _ending[] := _try_leases(p_endings);
begin
    if cardinality(v_locked) < cardinality(p_endings) then
        -- This weaker lock waits for a renewal or a recovery to commit, and not for a fence.
        perform from unnest(p_endings) e, lateral (
            select from _lease where id = e.id and token = e.token for no key update) s;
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
    e _ending;
begin
    foreach e in array p_endings loop
        if e.resource_id <> all(v_ids) then
            v_ids := array_append(v_ids, e.resource_id);
        end if;
        if e.also_slots is not null then
            v_ids := v_ids || array(select id from unnest(_other_resources(e.id)) id where id <> all(v_ids));
        end if;
    end loop;
    return v_ids;
end $$;
