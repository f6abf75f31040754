-- The gate of runners' jobs. It limits nothing: it tells provisioners of demand, and ends executions.

create or replace function _runners_options() returns jsonb
language sql immutable as $$ select '{
    "labels": {"type": "array", "only": "job", "lane": true, "gate": "runners"}
}'::jsonb $$;

create or replace function _runners_check(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
begin
    perform _announce_demand(r.id, p_options);
end $$;

-- However an attempt ends, so does its execution.
create or replace function _runners_settle(r _resource, inout l _ledger, p_ended _ended[])
language plpgsql as $$
declare
    v_execution _execution;
    e _ended;
begin
    foreach e in array p_ended loop
        continue when not e.options ? 'labels';
        update _execution set ended_at = l.turn_at, state = e.state, cause = e.cause
        where request_id = e.id and attempt = e.attempt and ended_at is null returning * into v_execution;
        if v_execution.token is not null then
            perform _emit('runners.job.lease_expired', v_execution.workspace_id, v_execution.ids)
            where e.cause = 'lease_expired';
            perform _review_runner(v_execution.session_id, l.turn_at);
        end if;
        if e.token is not null and r.notify and (r.capacity is not null or r.gates <> '{}') then
            perform _notify('http:demand', '{"room": true}');
        end if;
    end loop;
end $$;
