-- The ticket calls that one process makes at the same time, in one turn and one commit.
--
-- Only what goes well is done here. A call that would be refused, finds its lease busy or lost, or
-- would keep the others waiting gets no row. Its caller then makes it alone, and gets that
-- function's own answer or error. The same goes for all of them if this function raises an error.

-- The request that a call of acquire or acquire_inference makes. The latter's has only its options as yet, since it
-- may never have to wait.
create or replace function _request_of(
    p_function text, p_given jsonb, out r _resource, out w _waiting, out brief boolean
) language plpgsql as $$
declare
    v_options jsonb := _with_named((p_given ->> 'options')::jsonb, jsonb_build_object(
        'owner', p_given ->> 'owner', 'host', p_given ->> 'host', 'attached', (p_given ->> 'attached')::boolean));
    v record;
begin
    if p_function = 'acquire' then
        r := _find_resource(p_given ->> 'resource');
        w := _new_request(r, null, _without_brief(v_options));
    else
        v := _call_request(
            p_given ->> 'hash', p_given ->> 'model', p_given ->> 'api', p_given ->> 'priority', v_options);
        r := v.r;
        w.options := v.options;
    end if;
    brief := v_options ? 'brief';
end $$;

create or replace function _request_unless_refused(r _resource, p_options jsonb) returns _waiting
language plpgsql as $$
begin
    return _new_request(r, null, p_options, true);
exception
    when lock_not_available then raise;
    when others then return null;
end $$;

create or replace function _ending_of(p_given jsonb) returns _ending
language plpgsql as $$
declare
    v_ending _ending;
begin
    v_ending.id := p_given ->> 'id';
    v_ending.token := p_given ->> 'token';
    v_ending.state := p_given ->> 'state';
    v_ending.error := p_given ->> 'error';
    v_ending.result := p_given ->> 'result';
    v_ending.usage := nullif((p_given ->> 'usage')::jsonb, '{}');
    if jsonb_typeof(v_ending.usage) <> 'object' then
        perform _refuse('usage must be a JSON object of numbers');
    end if;
    return _checked_ending(v_ending);
end $$;

-- The turn for all. p_ids and p_homes have an element for each call: its ticket and that one's resource.
-- Until p_fresh_until, none of the tickets needs keeping alive.
create or replace function _share_turn(
    p_ids bigint[], p_homes bigint[], p_endings _ending[], p_asked_at timestamptz, p_fresh_until timestamptz
) returns void language plpgsql as $$
declare
    v_resource_ids bigint[] := array(
        select distinct home from unnest(p_homes || _resources_of(p_endings)) home where home is not null order by 1);
    v_caller _caller := row(null, array_remove(p_ids, null), null);
    v_id bigint;
begin
    if cardinality(v_resource_ids) = 1
        and cardinality(array_remove(p_homes, null)) + cardinality(p_endings) = cardinality(p_ids)
    then
        perform _lock_ledgers(v_resource_ids);  -- its error is the answer to every call
    else
        foreach v_id in array v_resource_ids loop
            if not (_try_ledger(v_id) or _wait_for_ledger(v_id, '100ms')) then
                raise lock_not_available;
            end if;
        end loop;
    end if;
    foreach v_id in array v_resource_ids loop
        if v_id = any(p_homes) and (p_endings <> '{}' and _now() < p_fresh_until) is not true then
            v_caller := _keep_waiting(v_id, v_caller.tickets, p_asked_at);
        end if;
    end loop;
    if p_endings <> '{}' or cardinality(v_resource_ids) > 1 then
        v_caller.owners := null;  -- they may wait for more than their answers tell of, so notify them
    end if;
    perform _end_and_advance(p_endings, v_resource_ids, v_caller), _await_standby();
end $$;

create or replace function exchange_tickets(calls jsonb) returns table (
    n integer, status text, id bigint, "position" bigint, slot integer, token bigint, expires_at timestamptz,
    details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '100ms'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_column
declare
    v_asked_at timestamptz := _now();
    -- By the call's place in the list: its ticket, that ticket's resource, and the lease that it ends.
    v_ids bigint[] := array_fill(null::bigint, array[jsonb_array_length(calls)]);
    v_homes bigint[] := v_ids;
    v_leases bigint[] := v_ids;
    v_resources _resource[];
    v_requests _waiting[];
    v_brief boolean[];
    v_granted admission[];

    v_new bigint[] := '{}';
    v_endings _ending[] := '{}';
    v_resource_id bigint;
    v_call jsonb;
    v_given jsonb;
    v_previous jsonb;
    v record;
    v_ending _ending;
begin
    for i in 1 .. cardinality(v_ids) loop
        v_call := calls -> i - 1;
        v_given := v_call -> 'arguments';
        begin
            case v_call ->> 'function'
            when 'acquire', 'acquire_inference' then
                if v_given - 'call_id' is distinct from v_previous then
                    v := _request_of(v_call ->> 'function', v_given);
                    v_previous := v_given - 'call_id';
                end if;
                v_resources[i] := v.r;
                v_requests[i] := v.w;
                v_brief[i] := v.brief;
                v_homes[i] := (v.r).id;
            when 'admission_status' then
                v_ids[i] := v_given ->> 'id';
                v_homes[i] := (select resource_id from _waiting where id = v_ids[i]);
            when 'release' then
                v_ending := _ending_of(v_given);
                if array_position(v_leases, v_ending.id) is null then
                    v_leases[i] := v_ending.id;
                    v_endings := array_append(v_endings, v_ending);
                end if;
            end case;
        exception
            when lock_not_available then return;
            when others then null;
        end;
    end loop;

    -- Keys, sorted, then leases, then ledgers. Call ids fall between the keys, and cannot deadlock
    -- there because this waits for neither for long. Nor can the ledger of a call that is granted at once.
    begin
        for v in
            select i, given ->> 'idempotency_key' as key, (given ->> 'call_id')::uuid as call_id
            from generate_series(1, cardinality(v_ids)) i, jsonb_extract_path(calls -> i - 1, 'arguments') given
            where v_brief[i] is not null order by key, i
        loop
            if (v_requests[v.i]).resource_id is null then
                v_granted[v.i] := _admit_call_at_once(v_resources[v.i], (v_requests[v.i]).options, v.call_id);
                v_requests[v.i] := case when (v_granted[v.i]).id is null
                    then _request_unless_refused(v_resources[v.i], (v_requests[v.i]).options) end;
                v_homes[v.i] := (v_requests[v.i]).resource_id;
                continue when v_homes[v.i] is null;
            end if;
            v_ids[v.i] := _submit_one(v_resources[v.i], v_requests[v.i], v.key, v.call_id);
            if v_ids[v.i] = currval('_request_id') then
                v_new := array_append(v_new, v_ids[v.i]);
            end if;
        end loop;
        v_endings := _lock_leases(v_endings);
        perform _share_turn(v_ids, v_homes, v_endings, v_asked_at, case
            when cardinality(v_new) = cardinality(array_remove(v_ids, null))
            then (select min(enqueued_at + (due_at - enqueued_at) / 100) from unnest(v_requests)) end);
    exception when lock_not_available then
        return;
    end;

    return query
    select array_position(v_leases, ended.id), 'released', null::bigint, null::bigint, null::integer, null::bigint,
        null::timestamptz, '{}'::jsonb
    from unnest(v_endings) ended
    union all
    select i, (v_granted[i]).* from generate_series(1, cardinality(v_ids)) i where (v_granted[i]).id is not null;
    for v_resource_id in select distinct home from unnest(v_homes) home where home is not null loop
        v := _open(v_resource_id);
        if (v.l).depth + (v.l).parked > (v.r).max_depth and exists (
            select from _waiting where id = any(v_new) and resource_id = v_resource_id
                and ((v.l).depth > (v.r).max_depth or line is not null))
        then
            perform _refuse_full(v.r);
        end if;
        return query
        select i, answer.* from unnest(array_positions(v_homes, v_resource_id)) i,
            _answer(v.r, v.l, v_ids[i], v_ids[i] = any(v_new), v_brief[i]) answer;
    end loop;
    return query
    select i, answer.* from unnest(array_positions(v_homes, null)) i, _answer(null, null, v_ids[i], false, false) answer
    where v_ids[i] is not null;
end $$;
comment on function exchange_tickets is
    'For the Python library and the service: several ticket calls in one commit. '
    'Those that get no row are to be made alone.';
