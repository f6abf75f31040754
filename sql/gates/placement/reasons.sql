-- What `why` says of a request on a placed resource.

create or replace function _needs_in_words(r _resource, p_wish _wish) returns text
language sql stable as $$
    select format('it needs %s of the slots of %s%s%s', p_wish.weight, _quoted(r.name),
        case when r.per_host is null then '' when p_wish.members > 1 then format(' on each of %s hosts', p_wish.members)
            when p_wish.shape ? 'host' then ' on host ' || _quoted(p_wish.shape ->> 'host') else ' on one host' end,
        ' with ' || (select string_agg(choice, ' and ') from jsonb_array_elements_text(p_wish.shape -> 'requires') choice))
$$;

-- p_refusal is what the gates that count say. A start that is given is the refusal's retry_at.
create or replace function _placement_reason(r _resource, l _ledger, w _waiting, p_position bigint, p_refusal _refusal)
returns _refusal language plpgsql stable as $$
declare
    v_wish _wish := _wish_of(r, l, w, _limits_of(r, l, w, null, false), '{}');
    v_own _promise[] := array(select _promise from _promise where resource_id = r.id and id = w.id order by host);
    v_gate text := case when r.per_host is null then 'slots' else 'host_slots' end;
    v_lack text := case when w.options ?| '{requires,hosts}' then coalesce(_gang_fault(r, w.options), _lack_of_hosts(r, w.options)) end;
    v_promise _promise := v_own[1];
    v_victims bigint[];
    v_unbound _wish := v_wish;
    v_takers bigint;
    v record;
begin
    if v_lack is not null then
        return row('hosts', 'lane', v_lack, null)::_refusal;
    elsif v_promise.stops then
        v_victims := _awaited_victims(r.id, w.id);
        if v_victims <> '{}' then
            return row('preempting', 'lane', format('it has preempted %s%s, which must stop first', array_to_string(v_victims[:5], ', '),
                ' and ' || nullif(greatest(cardinality(v_victims) - 5, 0), 0) || ' more'), null)::_refusal;
        end if;
    elsif v_promise.slots = '{}' then
        return row('tenant_limit', 'group', format('it needs %s of the slots of %s that tenant %s may use, which are held back for it',
            v_promise.weight, _quoted(r.name), _quoted(v_wish.tenant)), v_promise.starts_by)::_refusal;
    elsif v_promise.id is not null and (p_refusal.gate in ('slots', 'host_slots', 'tenant_limit', 'workers_busy')) is not false then
        return row(v_gate, 'host', format('%s; they are held back for it%s%s', _needs_in_words(r, v_wish),
            ' on ' || (select string_agg(_quoted(host), ', ') from unnest(v_own[:8]) where host <> ''),
            format(', and it is %s to start by ', case when v_promise.firm then 'promised' else 'expected' end)
                || date_trunc('second', v_promise.starts_by + interval '0.999999 seconds')), v_promise.starts_by)::_refusal;
    end if;
    if p_refusal.gate not in ('slots', 'host_slots', 'workers_busy') then
        return p_refusal;
    end if;

    select count(*) into v_takers from _hosts_to_plan(r, l, v_wish);
    if v_takers = 0 and w.options ? 'labels' then  -- no runner is asking just now
        return p_refusal;
    elsif v_takers < v_wish.members and w.task is not null then
        return row('no_worker', 'lane', format('%s, and %s a live worker that runs task %s', _needs_in_words(r, v_wish),
            case v_takers when 0 then 'no such host has' when 1 then 'only 1 such host has'
                else format('only %s such hosts have', v_takers) end, _quoted(w.task)), null)::_refusal;
    elsif _find_spots(r, l, null, v_wish, '{}') is not null then
        return p_refusal;
    end if;
    v_unbound.promises := '{}';
    if _find_spots(r, l, null, v_unbound, '{}') is not null then
        select * into v_promise from unnest(v_wish.promises) order by stops desc, firm desc, rank limit 1;
        return row('order', 'lane', format('the free slots are held back for request %s%s', v_promise.id,
            ', and it has no time limit that ends before ' || date_trunc('second', v_promise.starts_by)), null)::_refusal;
    end if;
    v := _plan_start(r, l, v_wish);
    if v.has_slots then
        return case when p_refusal.gate = 'workers_busy' or w.options ? 'labels' then p_refusal
            else row('workers_busy', 'lane', 'every worker that can run it is busy, on the hosts that have room', null)::_refusal end;
    end if;
    v_promise := case when p_position = 1 and (not r.fair_share
        or ((_next_lanes(r, l, _open_conditions(l, '{}'), '{}', 1))[1].id = w.lane) is not false) then v.promises[1] end;
    return row(case when p_refusal.gate = 'slots' then 'slots' else v_gate end, 'host', concat(
        case when v_wish.members = 1 and v_wish.tags is null and p_refusal.gate in ('slots', 'host_slots') then p_refusal.reason
            else _needs_in_words(r, v_wish) || ', and they are in use' end,
        '; by the time limits of what runs, it can start by '
            || date_trunc('second', v_promise.starts_by + interval '0.999999 seconds')), v_promise.starts_by)::_refusal;
end $$;

-- What `why` adds for a request that runs, or has been preempted.
create or replace function _placement_note(p_id bigint) returns text
language plpgsql stable as $$
begin
    return concat(
        (select ' as a gang on ' || string_agg(_quoted(host), ', ' order by id) from _lease where id = any(_running_members(p_id))),
        (select format('; it is rank %s of job %s', options #> '{gang,rank}', options -> 'part_of') from _lease
            where id = p_id and options ? 'gang'),
        (select '; it is being stopped, since ' || (data ->> 'error') from _mark
            where id = any(p_id || _running_members(p_id)) and kind = 'give_way' limit 1),
        (select '; ' || (_last_attempt(p_id)).error from _waiting
            where id = p_id and attempt > 1 and options ? 'preemptible' and (_last_attempt(p_id)).cause = 'preempted'));
end $$;
