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

create or replace function _inference_resource() returns _resource
language plpgsql as $$
begin
    if not exists (select from _resource where name = 'inference' and not dropped) then
        perform _apply_call('inference', 'register_resource',
            _gateway_defaults() -> 'queue' || '{"name": "inference", "create_only": true}');
    end if;
    return _find_resource('inference');
end $$;

-- What a call needs to know of its model. `queues` are the resources `inference:NAME` for any of its names in any
-- spelling, and its remote runtime's.
create or replace function _called_model(
    inout name text, out price jsonb, out fallbacks text[], out is_remote boolean, out lacks_ollama_routes boolean, out queues text[]
) language plpgsql stable as $$
#variable_conflict use_variable
begin
    -- One copy with one name, in one statement.
    select _price_of(setting), setting.fallbacks, m.kind = 'remote', m.kind = 'llama-server',
        case when m.kind = 'remote' then array[m.host] end
    into price, fallbacks, is_remote, lacks_ollama_routes, queues
    from _model_name own join _model m on m.id = own.model_id left join _model_setting setting on setting.key = own.key
    where own.name = name
        and not exists (select from _model_name other where other.name = name and other.model_id <> own.model_id offset 0)
        and not exists (select from _model_name other where other.model_id = own.model_id and other.key <> own.key offset 0)
        and not exists (select from _resource r where r.name like 'inference:%');
    if found then
        return;
    end if;
    name := _served_name(name);
    select * into price, fallbacks from _model_terms(name);
    select bool_or(m.kind = 'remote') is true, bool_and(m.kind = 'llama-server'),
        array_agg(m.host) filter (where m.kind = 'remote') || array(
            select r.name from _resource r where r.name like 'inference:%' and _model_key(substr(r.name, 11)) = any(_keys_of_model(name)))
    into is_remote, lacks_ollama_routes, queues
    from _model_name join _model m on m.id = _model_name.model_id where _model_name.name = name;
end $$;

-- The queue and the checked options that a token's call gets.
--
-- It waits on `inference:MODEL` if there is one, else on its remote runtime's resource, else on `inference`. It pays the
-- budgets of all three. A remote call is also held to the other limits of all three.
create or replace function _call_request(
    p_hash text, p_model text, p_api text, p_priority text, inout options jsonb, out r _resource
) language plpgsql as $$
declare
    v_caller record := authenticate(p_hash);
    v_given constant jsonb := jsonb_strip_nulls(options);
    v_model record := _called_model(p_model);
    v_budgets jsonb := '[]';
    v_also jsonb := '{}';
    v_priority integer;
    v_other _resource;
begin
    if v_caller.status <> 'active' or v_caller.kind not in ('client', 'operator')
        or v_caller.details ->> 'workspace_state' = 'deleted' or v_caller.settings ->> 'role' = 'admin-observer'
    then
        perform _refuse('this token may not call models', 'CO051');
    elsif v_caller.details ->> 'workspace_state' = 'suspended' then
        perform _check_active(v_caller.workspace);
    elsif _is_name(p_model) is not true then
        perform _refuse('model must be text of 1 to 255 characters');
    end if;
    if v_caller.settings ? 'budget' then
        v_budgets := to_jsonb(_token_budgets(v_caller.id));
    end if;
    v_priority := least(
        coalesce(_checked_call_priority('the priority', p_priority), _call_priority(v_caller.settings ->> 'priority'), 0),
        _call_priority(v_caller.settings ->> 'max_priority'), (v_caller.details -> 'workspace_max_priority')::integer);

    if p_api = 'ollama' and v_model.lacks_ollama_routes then
        perform _refuse(format(
            'model %s runs on llama-server, which has no Ollama routes: call it under /v1', _quoted(p_model)));
    end if;
    foreach v_other in array array(
        select _resource from _resource where name = any(array_append(v_model.queues, 'inference')) and not dropped
        order by name = 'inference', name collate "C")
    loop
        if r.id is null then
            r := v_other;
            continue;
        end if;
        v_budgets := case when v_other.budget is null then v_budgets else v_budgets || to_jsonb(v_other.budget) end;
        if (v_model.is_remote or v_other.name <> 'inference')
            and (v_other.capacity is not null or v_other.state <> 'available' or not v_other.gates <@ '{budgets}')
        then
            v_also := v_also || jsonb_build_object(v_other.name, 1);
        end if;
    end loop;
    r := case when r.id is null then _inference_resource() else r end;

    options := v_given - '{brief,open_ended,fallback_for,patient,control}'::text[];
    options := _on_request(r, 'ticket', case when v_also = '{}' then options else options || jsonb_build_object('also', v_also) end);
    if v_given -> 'control' = 'true' then
        options := options || '{"control": true, "cost": {"requests": 0}, "estimated_input_tokens": 0, "max_output_tokens": 0}';
    elsif v_given -> 'open_ended' = 'true' or not options ? 'max_output_tokens' then
        options := '{"max_output_tokens": 1}' || options || jsonb_build_object('least_cost',
            _with_money(_estimated_tokens(options) || '{"output_tokens": 1}', v_model.price));
    end if;
    options := _with_price(options, v_model.price) || jsonb_strip_nulls(jsonb_build_object(
        'model', v_model.name, 'tenant', v_caller.workspace, 'by_token', v_caller.id, 'metered', true,
        'interactive', nullif(v_priority = 100, false), 'priority', nullif(nullif(v_priority, 100), 0),
        'budget', nullif(v_budgets || coalesce(options -> 'budget', '[]'), '[]'),
        'billed', case when v_model.is_remote and not options ? 'control' then true end,
        'fallback_for', left(v_given ->> 'fallback_for', 255),
        'impatient', case when (v_model.fallbacks is not null or v_given ? 'fallback_for')
            and not v_given @> '{"patient": true}' and not options ? 'control' then true end));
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
    v_answer admission := _admit_call_at_once(v.r, v.options, call_id);
    v_first_id bigint;
begin
    if v_answer.id is not null then
        return v_answer;
    end if;
    -- A repeat gets its first answer, even if a new call would be refused by now.
    v_first_id := (select ids[1] from _call where id = call_id);
    return case when v_first_id is not null then _ask(v_first_id, _now(), options ? 'brief')
        else _acquire(v.r, _new_request(v.r, null, v.options, true), null, call_id, options ? 'brief') end;
end $$;
comment on function acquire_inference is
    'acquire, for a call to a model by the token with this SHA-256. The tenant is the token''s workspace, '
    'and the priority (interactive, batch or -99 to 99) is cut to the max_priority of the token and of its workspace. '
    'A call for which a budget has no room fails (CO010), unless the estimates of running calls are all that is in its way.';
