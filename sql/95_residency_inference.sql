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
create or replace function _inference_resource(p_name text) returns text
language plpgsql as $$
declare
    v_own text;
begin
    select r.name into v_own from _model_name n
    join _model m on m.id = n.model_id
    join _resource r on r.name = 'inference:' || m.model
    where n.name = p_name and not r.dropped order by r.name limit 1;
    if not found and not exists (select from _resource where name = 'inference' and not dropped) then
        perform register_resource(
            'inference', unlimited => true, strict_priority => true, max_depth => 512, create_only => true);
        perform set_rate('inference', adaptive => true, initial_rate => 100, min_rate => 1, max_rate => 10000);
    end if;
    return coalesce(v_own, 'inference');
end $$;

create or replace function acquire_inference(
    hash text, model text, api text default 'openai', priority text default null, owner text default null,
    host text default null, attached boolean default null, options jsonb default null,
    call_id uuid default null
) returns admission language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    t record := authenticate(hash);
    v_priority integer;
begin
    if t.status <> 'active' or t.kind not in ('client', 'operator')
        or t.details ->> 'workspace_state' = 'deleted' or t.settings ->> 'role' = 'admin-observer'
    then
        perform _refuse('this token may not call models', 'CO051');
    elsif api = 'ollama' and (
        select bool_and(m.kind = 'llama-server') from _model_name n join _model m on m.id = n.model_id
        where n.name = model)
    then
        perform _refuse(format(
            'model %s runs on llama-server, which has no Ollama routes: call it under /v1', _quoted(model)));
    end if;
    v_priority := least(
        coalesce(_checked_call_priority('the priority', priority), _call_priority(t.settings ->> 'priority'), 0),
        _call_priority(t.settings ->> 'max_priority'));
    return acquire(
        _inference_resource(model), owner => owner, host => host, attached => attached, call_id => call_id,
        options => coalesce(options, '{}') || jsonb_build_object(
            'model', model, 'tenant', t.workspace, 'interactive', v_priority = 100,
            'priority', nullif(v_priority, 100)));
end $$;
comment on function acquire_inference is
    'acquire, for a call to a model by the token with this SHA-256. The tenant is the token''s workspace, '
    'and the priority (interactive, batch or -99 to 99) is cut to the token''s max_priority.';
