-- Filters, and cancelling and retrying by them. Each call looks at a bounded stretch of ids and says where the
-- next should go on, so that no ledger is held for long however many requests match.

-- Makes a list of each name. An empty filter is refused, since it is more often a slip than meant.
create or replace function _checked_filter(p_filter jsonb, p_states text[]) returns jsonb
language plpgsql as $$
declare
    v_checked jsonb := '{}';
    v_name text;
    v_value jsonb;
begin
    if jsonb_typeof(p_filter) is distinct from 'object' then
        perform _refuse('the filter must be a JSON object');
    end if;
    for v_name, v_value in select * from jsonb_each(p_filter) where value <> 'null' loop
        if v_name in ('resource', 'task', 'tenant', 'agent', 'mission', 'assignment', 'execution', 'batch', 'state')
            or (v_name = 'cause' and 'failed' = any(p_states))
        then
            v_value := case when jsonb_typeof(v_value) = 'array' then v_value else jsonb_build_array(v_value) end;
            if v_value @? 'strict $[*] ? (@.type() != "string")' then
                perform _refuse(format('the filter''s %s must be text or a list of texts', v_name));
            elsif v_name = 'state' and not v_value <@ to_jsonb(p_states) then
                perform _refuse(format('the filter''s state must be among %s, not %s',
                    array_to_string(p_states, ', '), left(v_value::text, 80)));
            end if;
            perform _find_resource(asked) from jsonb_array_elements_text(v_value) asked
            where v_name = 'resource' and not exists (select from _resource r where r.name = asked);
            perform _find_batch(asked) from jsonb_array_elements_text(v_value) asked where v_name = 'batch';
        elsif v_name in ('since', 'until', 'metadata', 'all') then
            perform _refuse(format('the filter''s %s %s', v_name, fault))
            from _option_fault(jsonb_build_object('type', case v_name
                when 'metadata' then 'object' when 'all' then 'boolean' else 'time' end), v_value) fault
            where fault is not null;
            continue when v_value in ('false', '{}');
        elsif v_name = 'by_token' and 'failed' = any(p_states) then  -- the HTTP service's: what that token may retry
            v_value := to_jsonb(_token_budgets((v_value #>> '{}')::uuid));
        else
            perform _refuse(format('unknown filter %s', _quoted(v_name)));
        end if;
        v_checked := v_checked || jsonb_build_object(v_name, v_value);
    end loop;
    if v_checked - 'by_token' = '{}' then
        perform _refuse('the filter is empty: name a resource, task, tenant or label, or ask for all');
    end if;
    return v_checked;
end $$;

create or replace function _allows(p_filter jsonb, p_name text, p_value text) returns boolean
language sql immutable as $$ select not p_filter ? p_name or coalesce(p_filter -> p_name ? p_value, false) $$;

create or replace function _matches(p_filter jsonb, p_resource_id bigint, p_task text, p_state text, p_options jsonb)
returns boolean language plpgsql stable as $$
begin
    if p_filter ? 'resource' then
        if not p_filter -> 'resource' ? (select name from _resource where id = p_resource_id) then
            return false;
        end if;
    end if;
    if p_filter ? 'batch' then  -- the lines of a batch made by format 1 lack the option
        if not exists (select from _batch where name = substr(p_task, 7) and starts_with(p_task, 'shell:')
            and p_filter -> 'batch' ? name and (p_options ? 'batch' or closed is null))
        then
            return false;
        end if;
    end if;
    return _allows(p_filter, 'task', p_task) and _allows(p_filter, 'state', p_state)
        and _allows(p_filter, 'tenant', p_options ->> 'tenant') and _allows(p_filter, 'agent', p_options ->> 'agent')
        and _allows(p_filter, 'mission', p_options ->> 'mission')
        and _allows(p_filter, 'assignment', p_options ->> 'assignment')
        and _allows(p_filter, 'execution', p_options ->> 'execution')
        and (not p_filter ? 'by_token' or p_filter -> 'by_token' <@ to_jsonb(_budget_names(p_options)))
        and coalesce(p_options -> 'metadata', '{}') @> coalesce(p_filter -> 'metadata', '{}');
end $$;

create or replace view _live as
select id, resource_id, task, options, enqueued_at, 'waiting' as state from _waiting
union all
select id, resource_id, task, options, enqueued_at, 'running' from _lease;

-- Goes from new to old, so it leaves alone what arrives meanwhile, and a slot that it frees does
-- not start a request that it has yet to reach.
create or replace function cancel_where(
    filter jsonb, from_id bigint default null, dry_run boolean default false,
    out changed bigint, out next_id bigint, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_filter jsonb := _checked_filter(filter, '{waiting,running}');
    v_from bigint := coalesce(from_id, 9223372036854775807);
    v_since timestamptz := coalesce(v_filter ->> 'since', '-infinity');
    v_until timestamptz := coalesce(v_filter ->> 'until', 'infinity');
    v_ids bigint[] := '{}';
    v_seen integer := 0;
    v record;
begin
    for v in
        (select id, resource_id, task, options, enqueued_at, 'waiting' as state from _waiting
         where id <= v_from order by id desc)
        union all
        (select id, resource_id, task, options, enqueued_at, 'running' from _lease
         where id <= v_from order by id desc)
        order by id desc
    loop
        v_seen := v_seen + 1;
        if v_seen > 20000 or cardinality(v_ids) = 200 then
            next_id := v.id;
            exit;
        elsif v.enqueued_at >= v_since and v.enqueued_at < v_until
            and _matches(v_filter, v.resource_id, v.task, v.state, v.options)
        then
            v_ids := v_ids || v.id;
        end if;
    end loop;
    changed := cardinality(v_ids);
    if dry_run is not true then
        perform _lock_for_cancelling(v_ids);
        -- Those whose ancestor matches too end for its sake, so that its retry brings them back.
        insert into _mark (id, kind, data)
        select job.id, 'stop', to_jsonb(min(above.id))
        from _live job, unnest(string_to_array(rtrim(job.options ->> 'path', '/'), '/')::bigint[]) ancestor,
            lateral (select * from _live where id = ancestor offset 0) above
        where job.id = any(v_ids) and above.enqueued_at >= v_since
            and _matches(v_filter, above.resource_id, above.task, above.state, above.options)
        group by job.id on conflict do nothing;
        select count(*) into changed from unnest(v_ids) id, cancel(id) cancelled
        -- One may have started since it was seen waiting, or ended along with another.
        where cancelled.status <> 'not_found' or cancelled.details ->> 'state' = 'cancelled';
    end if;
    details := '{}';
end $$;
comment on function cancel_where is
    'Cancels up to 200 waiting or running requests that match the filter. Call it again, in a new '
    'transaction, with from_id => next_id until that is null. The filter has any of resource, task, '
    'tenant, agent, mission, assignment, execution, batch and state (each a text or a list), metadata '
    '(contained in the request''s), since and until (when it was enqueued), or {"all": true}.';

create or replace function retry_where(
    filter jsonb, from_id bigint default null, dry_run boolean default false,
    out changed bigint, out next_id bigint, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
declare
    v_filter jsonb := '{"state": ["failed", "interrupted"]}' || _checked_filter(filter, '{failed,interrupted,cancelled}');
    v_since timestamptz := coalesce(v_filter ->> 'since', '-infinity');
    v_until timestamptz := coalesce(v_filter ->> 'until', 'infinity');
    v_ids bigint[] := '{}';
    v_resource_ids bigint[] := '{}';
    v_seen integer := 0;
    v_last bigint;
    v record;
begin
    for v in execute format(  -- planned for these times, so that it locks only their days
        'select id, resource_id, task, options, state, cause, attempt, retry_at from _attempts
         where id >= $1 and finished_at >= %L and finished_at < %L order by id',
        to_json(v_since) #>> '{}', to_json(v_until) #>> '{}') using coalesce(from_id, 0)
    loop
        v_seen := v_seen + 1;
        if (v_seen > 50000 or cardinality(v_ids) >= 200) and v.id > v_last then
            next_id := v.id;
            exit;
        end if;
        v_last := v.id;
        continue when v.state = 'completed' or v.retry_at is not null or v.task is null or v.options ? 'erased_at'
            or not (_allows(v_filter, 'cause', v.cause) and _matches(v_filter, v.resource_id, v.task, v.state, v.options));
        continue when (_last_attempt(v.id)).attempt <> v.attempt or _live_resource(v.id) is not null
            or (select dropped from _resource where id = v.resource_id);
        v_ids := v_ids || v.id;
        v_resource_ids := v_resource_ids || v.resource_id;
    end loop;
    changed := cardinality(v_ids);
    if dry_run is not true then
        perform _hold_history(id), _hold_payloads() from unnest(v_ids) id;
        perform _lock_ledgers(v_resource_ids);
        select count(*) into changed
        from (select id from unnest(v_ids) id where not (_last_attempt(id)).options ? 'erased_at' offset 0) kept, retry(id) retried
        where retried.status in ('queued', 'not_ended');  -- one may have come back along with its parent
    end if;
    details := '{}';
end $$;
comment on function retry_where is
    'Retries up to 200 ended jobs that match the filter, and is called again like cancel_where. The '
    'filter may also have cause; since and until say when the job ended; and state is failed and '
    'interrupted unless it says otherwise, such as cancelled.';
