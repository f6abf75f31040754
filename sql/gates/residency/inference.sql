-- Calls through the inference gateway: one round trip from a token to a ticket.

-- `batch` is 0, and `interactive` is above every number. Null if the text is none of these.
create or replace function _call_priority(p_text text) returns integer
language sql immutable
return case
    when lower(btrim(p_text)) = 'interactive' then 100
    when lower(btrim(p_text)) = 'batch' then 0
    when btrim(p_text) ~ '^[-+]?[0-9]{1,2}$' then p_text::integer
end;

create or replace function _checked_call_priority(p_what text, p_text text) returns integer
language plpgsql as $$
begin
    if p_text is not null and _call_priority(p_text) is null then
        perform _refuse(format(
            '%s must be interactive, batch or a whole number from -99 to 99, not %s', p_what, _quoted(p_text)));
    end if;
    return _call_priority(p_text);
end $$;

-- The queue for a model's calls: `inference:MODEL` if there is one, else `inference`, made if need be.
create or replace function _inference_resource(p_name text) returns _resource
language plpgsql as $$
declare
    r _resource;
begin
    select * into r from _resource
    where not dropped and name = coalesce((
        select min(own.name) from _model_name
        join _model m on m.id = _model_name.model_id
        join _resource own on own.name = 'inference:' || m.model and not own.dropped
        where _model_name.name = p_name), 'inference');
    if found then
        return r;
    end if;
    perform register_resource(
        'inference', unlimited => true, strict_priority => true, max_depth => 512, create_only => true);
    return _find_resource('inference');
end $$;

-- The commonest call, without the queue: nothing waits, and a loaded copy has room. It makes the
-- grant that _promote would, or returns null and leaves the call to `acquire`.
create or replace function _admit_call_at_once(r _resource, p_options jsonb, p_call_id uuid) returns admission
language plpgsql as $$
declare
    v_host text := p_options ->> 'host';
    v_caller _caller;
    c _choice;
    l _ledger;
    w _waiting;
    m _model;
begin
    w.id := nextval('_request_id');
    if p_call_id is not null then
        insert into _call values (p_call_id, _now(), array[w.id]) on conflict do nothing;
        if not found then
            return null;
        end if;
    end if;
    select * into l from _ledger
    where resource_id = r.id and depth = 0 and not linked
        and version >= (select max(version) from _ledger where resource_id = r.id)
        and not exists (select from _unfolded(r.id, _ledger.fold_from, _ledger.fold_open))
    for no key update skip locked;
    select * into r from _resource where id = r.id;
    l.turn_at := _now();
    w.resource_id := r.id;
    w.options := p_options;
    w.attempt := 1;
    w.spent := 0;
    w.enqueued_at := l.turn_at;
    w.queued_at := l.turn_at;
    w.ready_at := l.turn_at;
    if l.resource_id is not null and r.state = 'available' and not r.dropped and r.gates <@ '{rates,rate,adaptive}'
        and _has_room(r, l.busy) and (l.due_at <= l.turn_at) is not true
    then
        if (r.gates = '{}' or not exists (
                select from unnest(_rates_of(r, p_options)) each_rate
                where (_bucket_refusal(r, each_rate, p_options, l.turn_at)).gate is not null))
            and _try_model_hosts(p_options, v_host) is not null
        then
            m := _ready_copy(r, w, v_host, l.turn_at);
        end if;
    end if;
    if m.id is null then
        delete from _call where id = p_call_id;
        return null;
    end if;

    if r.gates <> '{}' then
        c.id := w.id;
        c.options := p_options;
        perform _rates_charge(r, l, array[c]);
    end if;
    perform _use_memory(r, l, w, v_host, m);
    w.options := w.options || _placement(w.id, w.attempt, w.options ->> 'model');
    l.depth := 1;
    l.tickets := l.tickets + 1;
    v_caller := row(null, array[w.id], array[p_options ->> 'owner']);
    l := _advance(r, _grant_one(r, l, v_caller, w, null, null), v_caller);
    return _admitted(s, r.name, false, null) from _lease s where s.id = w.id;
end $$;

-- The queue and the options that a token's call gets.
create or replace function _call_request(
    hash text, model text, api text, priority text, inout options jsonb, out r _resource
) language plpgsql as $$
#variable_conflict use_variable
declare
    v_caller record := authenticate(hash);
    v_priority integer;
begin
    if v_caller.status <> 'active' or v_caller.kind not in ('client', 'operator')
        or v_caller.details ->> 'workspace_state' = 'deleted' or v_caller.settings ->> 'role' = 'admin-observer'
    then
        perform _refuse('this token may not call models', 'CO051');
    elsif v_caller.details ->> 'workspace_state' = 'suspended' then
        perform _check_active(v_caller.workspace);
    elsif api = 'ollama' then
        perform _refuse(format(
            'model %s runs on llama-server, which has no Ollama routes: call it under /v1', _quoted(model)))
        from _model_name join _model m on m.id = _model_name.model_id
        where _model_name.name = model having bool_and(m.kind = 'llama-server');
    end if;
    v_priority := least(
        coalesce(_checked_call_priority('the priority', priority), _call_priority(v_caller.settings ->> 'priority'), 0),
        _call_priority(v_caller.settings ->> 'max_priority'), (v_caller.details -> 'workspace_max_priority')::integer);
    r := _inference_resource(model);
    options := coalesce(options, '{}') || jsonb_build_object(
        'model', model, 'tenant', v_caller.workspace, 'interactive', v_priority = 100,
        'priority', nullif(v_priority, 100));
end $$;

create or replace function acquire_inference(
    hash text, model text, api text default 'openai', priority text default null, owner text default null,
    host text default null, attached boolean default null, options jsonb default null,
    call_id uuid default null
) returns admission language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v record := _call_request(hash, model, api, priority,
        coalesce(options, '{}') || jsonb_build_object('owner', owner, 'host', host, 'attached', attached));
    v_checked jsonb := _checked_options('ticket', _without_brief(v.options));
    v_answer admission;
begin
    if v_checked - '{model,tenant,interactive,priority,owner,host,attached}'::text[]
        - '{keep_alive,metadata,default_lease_ttl}'::text[] = '{}'
    then
        v_answer := _admit_call_at_once(v.r, v_checked, call_id);
    end if;
    return case when v_answer.id is not null then v_answer
        else acquire((v.r).name, options => v.options, call_id => call_id) end;
end $$;
comment on function acquire_inference is
    'acquire, for a call to a model by the token with this SHA-256. The tenant is the token''s workspace, '
    'and the priority (interactive, batch or -99 to 99) is cut to the max_priority of the token and of its workspace.';

-- A queue gets its rate at the first refusal, so that calls to runtimes that never refuse pay for none.
create or replace function report_inference_backpressure(
    id bigint, token bigint, retry_after text default null, out status text, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
begin
    perform set_rate(r.name, adaptive => true, initial_rate => 100, min_rate => 1, max_rate => 10000)
    from _lease s join _resource r on r.id = s.resource_id
    where s.id = id and s.token = token and not 'rate' = any(r.gates)
        and (r.name = 'inference' or starts_with(r.name, 'inference:'));
    select reported.status, reported.details into status, details
    from _report_backpressure(id, token, retry_after, null, null, true) reported;
end $$;
comment on function report_inference_backpressure is
    'report_backpressure, for a lease from acquire_inference. A queue without a rate gets an adaptive one.';
