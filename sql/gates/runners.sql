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
    v_ended _ended;
begin
    foreach v_ended in array p_ended loop
        continue when not v_ended.options ? 'labels';
        update _execution set ended_at = l.turn_at, state = v_ended.state, cause = v_ended.cause
        where request_id = v_ended.id and attempt = v_ended.attempt and ended_at is null returning * into v_execution;
        if v_execution.token is not null then
            perform _emit('runners.job.lease_expired', v_execution.workspace_id, v_execution.ids)
            where v_ended.cause = 'lease_expired';
            perform _review_runner(v_execution.session_id, l.turn_at);
        end if;
        if v_ended.token is not null and r.notify and (r.capacity is not null or r.gates <> '{}') then
            perform _notify('http:demand', '{"room": true}');
        end if;
    end loop;
end $$;
