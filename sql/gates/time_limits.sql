-- The gate of time limits. It holds nothing back: it gives each request its limit, which the holder enforces.
--
-- Backfill counts on when a lease ends, and nobody else enforces a ticket's limit. So those leases are never
-- renewed past the limit, the grace, and two seconds in which to report.

create or replace function _time_limits_options() returns jsonb
language sql immutable as $$ select '{
    "time_limit":    {"type": "seconds", "only": "ticket", "min": 0.001, "lane": true, "gate": "time_limits",
                      "instead": "timeout"},
    "planned_limit": {"private": true},
    "usual_timeout": {"private": true}
}'::jsonb $$;

create or replace function _time_limits_settings(r _resource) returns text[]
language sql immutable as $$
    select case when r.backfill or coalesce(r.default_time_limit, r.max_time_limit) is not null then array['time_limits'] end
$$;

create or replace function _usual_limit(r _resource) returns double precision
language sql immutable as $$ select _seconds(coalesce(r.default_time_limit, r.max_time_limit)) $$;

-- A request's own limit, or else its task's, or else the resource's. p_declared is its worker's for the task.
create or replace function _time_limit(r _resource, p_options jsonb, p_declared jsonb) returns double precision
language sql immutable as $$
    select coalesce((p_options -> 'timeout')::double precision, (p_options -> 'time_limit')::double precision,
        case when p_declared ? 'timeout' then least((p_declared -> 'timeout')::double precision, _seconds(r.max_time_limit)) end,
        _usual_limit(r))
$$;

-- For how many seconds it can hold its slots. Null: for ever.
create or replace function _longest_hold(r _resource, p_options jsonb, p_declared jsonb) returns double precision
language sql immutable as $$
    select _time_limit(r, p_options, p_declared) + 2
        + coalesce((p_options -> 'stop_grace')::double precision, (p_declared -> 'stop_grace')::double precision, 10)
$$;

-- The options of a request that arrives or is changed. The limits of the resources in its `also` bind it too.
create or replace function _with_time_limit(r _resource, p_kind text, p_options jsonb) returns jsonb
language plpgsql as $$
declare
    v_own double precision := coalesce(p_options -> 'timeout', p_options -> 'time_limit');
    v_others _resource[] := case when p_options ? 'also' then array(select resource from _also(p_options)) end;
    v_limit double precision;
    v_resource _resource;
begin
    foreach v_resource in array array_prepend(r, v_others) loop
        if v_own > _seconds(v_resource.max_time_limit) then
            perform _refuse(format('a time limit of %s s is above the max_time_limit of %s, which is %s s',
                v_own, _quoted(v_resource.name), _seconds(v_resource.max_time_limit)));
        end if;
        v_limit := least(v_limit, _usual_limit(v_resource));
    end loop;
    -- A job's is left open where it can be, since its task may declare one.
    if v_own is null and v_limit is not null and (p_kind = 'ticket' or v_limit is distinct from _usual_limit(r)) then
        p_options := p_options || jsonb_build_object(case p_kind when 'job' then 'timeout' else 'time_limit' end, v_limit);
    end if;
    return p_options - 'planned_limit' || jsonb_strip_nulls(jsonb_build_object(
        'planned_limit', case when r.backfill then coalesce(v_own, v_limit) end));
end $$;

create or replace function _time_limits_charge(r _resource, inout l _ledger, inout choices _choice[])
language plpgsql as $$
declare
    v_limit double precision;
    c _choice;
begin
    for i in 1 .. cardinality(choices) loop
        c := choices[i];
        v_limit := _time_limit(r, c.options, c.declared);
        -- A gang's time is its members', and a share of another resource has that of its lease.
        continue when v_limit is null or c.weight = 0 or c.also_slots is not null;
        if c.worker is null then
            c.options := c.options || jsonb_build_object('time_limit', v_limit);
        elsif c.options ? 'labels' and not c.options ? 'timeout' then  -- its runner has yet to declare the task
            c.options := c.options || jsonb_build_object('timeout', v_limit, 'usual_timeout', v_limit);
        elsif v_limit is distinct from (c.declared -> 'timeout')::double precision then
            c.options := c.options || jsonb_build_object('timeout', v_limit);
        end if;
        if r.backfill or c.worker is null then
            c.options := c.options || jsonb_build_object('lasts', _longest_hold(r, c.options, c.declared));
            insert into _mark (id, kind, data) values (c.id, 'time_up', to_jsonb(l.turn_at + v_limit * interval '1 second'));
        end if;
        choices[i] := c;
    end loop;
end $$;

-- A runner's job's options once its task is declared. With backfill, others count on the end that it was granted with.
create or replace function _with_declared_limit(r _resource, p_options jsonb, p_declared jsonb) returns jsonb
language sql immutable as $$
    select case when p_options -> 'timeout' = p_options -> 'usual_timeout' and p_declared ? 'timeout'
        then p_options || (select jsonb_build_object('timeout', seconds, 'usual_timeout', seconds) from least(
            _time_limit(r, '{}', p_declared), case when r.backfill then (p_options -> 'timeout')::double precision end) seconds)
        else p_options end
$$;
