-- The commonest call through the gateway, without the queue: nothing waits, and every gate has room. It makes the
-- grant that _promote would in under half the time, or returns null and leaves the call to the queue.
-- As in kernel/shortcuts.sql, what counts is the number of statements and expressions.

-- The buckets after a call has drawn on them, and what it is to be settled for. Null if one has too little.
create or replace function _draw_at_once(r _resource, p_options jsonb, p_now timestamptz, out buckets _bucket[], out charged jsonb)
language plpgsql as $$
declare
    v_cost numeric;
    v_level numeric;
    v_rule _rule;
    v_rate _rate;
    v_bucket _bucket;
begin
    buckets := '{}';
    charged := '{}';
    foreach v_rate in array _rates_of(r, p_options) loop
        v_bucket := _bucket_now(v_rate, v_rate.tenant, p_now);
        v_bucket.minute_ends_at := null;
        foreach v_rule in array _rules(v_rate, v_bucket) loop
            v_cost := _estimate(p_options, v_rule.unit);
            v_level := (v_bucket.levels -> v_rule.key)::numeric - v_cost;
            if v_level < 0 or greatest(v_bucket.blocked_until, v_bucket.awaited_until) > p_now then
                buckets := null;
                return;
            end if;
            v_bucket.levels := v_bucket.levels || jsonb_build_object(v_rule.key, v_level);
            charged := charged || jsonb_build_object(v_rule.unit, v_cost);
        end loop;
        buckets := array_append(buckets, v_bucket);
    end loop;
    charged := charged - 'requests';
end $$;

-- _ready_copy with its host locked, if the model has one copy and nothing claims the host. Otherwise it asks in full.
create or replace function _copy_at_once(r _resource, w _waiting, p_now timestamptz) returns _model
language plpgsql as $$
declare
    v_ids bigint[] := array(select model_id from _model_name where name = w.options ->> 'model');
    m _model;
begin
    if cardinality(v_ids) = 1 then
        perform from _model_host
        where host = (select host from _model where id = v_ids[1]) and expires_at > p_now and not closing
        for no key update skip locked;
        if found then
            select * into m from _model
            where id = v_ids[1] and state = 'ready' and down is null and (held_until > p_now) is not true
                and parallel > (select count(*) from _memory_use where model_id = v_ids[1] and ended_at is null)
                and not exists (select from _memory_claim where host = _model.host);
        end if;
    end if;
    if m.id is not null then
        return m;
    end if;
    return case when _try_model_hosts(w.options, w.options ->> 'host') is not null
        then _ready_copy(r, w, w.options ->> 'host', p_now) end;
end $$;

create or replace function _admit_call_at_once(r _resource, p_options jsonb, p_call_id uuid) returns admission
language plpgsql as $$
declare
    v_accounts _account[] := '{}';
    v_amounts jsonb[] := '{}';
    v_drawn record;
    v_bucket _bucket;
    v_name text;
    v record;
    b _budget;
    l _ledger;
    w _waiting;
    m _model;
begin
    if p_options - '{model,tenant,interactive,priority,owner,host,attached,keep_alive,metadata,default_lease_ttl,
        estimated_input_tokens,max_output_tokens,cost,least_cost,price,billed,budget,by_token,metered,impatient}'::text[] <> '{}'
    then
        return null;
    end if;
    w.id := nextval('_request_id');
    if p_call_id is not null then
        insert into _call values (p_call_id, _now(), array[w.id]) on conflict do nothing;
        if not found then
            return null;
        end if;
    end if;
    select * into l from _ledger where resource_id = r.id order by version desc limit 1 for no key update skip locked;
    select * into r from _resource where id = l.resource_id and state = 'available' and not dropped
        and gates <@ '{rates,rate,tenant_rate,adaptive,budgets}'
        and not exists (select from _unfolded(l.resource_id, l.fold_from, l.fold_open));
    l.turn_at := _now();
    w.resource_id := r.id;
    w.options := p_options;
    w.attempt := 1;
    w.spent := 0;
    w.enqueued_at := l.turn_at;
    w.queued_at := l.turn_at;
    w.ready_at := l.turn_at;
    <<asking>>
    begin
        exit asking when r.id is null or l.depth > 0 or l.linked or not _has_room(r, l.busy) or l.due_at <= l.turn_at;
        v_drawn := _draw_at_once(r, p_options, l.turn_at);
        exit asking when v_drawn.buckets is null;
        foreach v_name in array _budgets_named(r, p_options) loop
            select * into b from _budget where name = v_name and retired_at is null for no key update skip locked;
            exit asking when not found;
            v := _judge_call(b, p_options, l.turn_at, true);
            exit asking when (v.refusal).gate is not null;
            v_accounts := array_append(v_accounts, v.a);
            v_amounts := array_append(v_amounts, v.amounts);
        end loop;
        m := _copy_at_once(r, w, l.turn_at);
    end;
    if m.id is null then
        delete from _call where id = p_call_id;
        return null;
    end if;

    foreach v_bucket in array v_drawn.buckets loop
        perform _save_bucket(v_bucket);
    end loop;
    if v_drawn.charged <> '{}' then
        insert into _permit values (w.id, r.id, v_drawn.charged, l.turn_at, false, false);
    end if;
    for i in 1 .. cardinality(v_accounts) loop
        perform _charge_call(v_accounts[i], v_amounts[i], w.id, p_options ->> 'tenant', l.turn_at);
    end loop;
    perform _use_memory(r, l, w, m.host, m);
    w.options := w.options || _placement(m, w.options ->> 'model');
    l.depth := 1;
    l.tickets := l.tickets + 1;
    l.queued_context := l.queued_context + _context(w.options);
    l := _grant_one(r, l, row(null, array[w.id], null), w, null, null);
    if r.capacity is null and l.due_at = l.announced_at and l.alarm_at is null and l.neighbours = '{}' then
        perform _save(l);  -- the rest of a turn would change nothing
    else
        perform _advance(r, l, row(null, array[w.id], array[p_options ->> 'owner']));
    end if;
    return _admitted(s, r.name, false, null) from _lease s where s.id = w.id;
end $$;
