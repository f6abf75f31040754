-- Budgets that a token carries. They bind every request that is made with it, and all that follows from one.

-- The HTTP service overwrites both. `with_tokens` are the others that a request answers to, such as
-- that of the worker which spawned it.
create or replace function _token_budgets_options() returns jsonb
language sql immutable as $$ select '{
    "by_token": {"type": "token"},
    "with_tokens": {"type": "tokens", "default": []}
}'::jsonb $$;

create or replace function _tokens_option_fault(p_type text, p_value jsonb) returns text
language sql immutable as $$
    select case p_type when 'token' then 'must be a token''s id' else 'must be a list of tokens'' ids' end
    where jsonb_typeof(p_value) <> case p_type when 'token' then 'string' else 'array' end or exists (
        select from jsonb_path_query(p_value, 'lax $[*]') id
        where (id #>> '{}' ~ '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$') is not true)
$$;

create or replace function _tokens_of(p_options jsonb) returns uuid[]
language sql immutable as $$
    select array_remove((p_options ->> 'by_token')::uuid
        || array(select jsonb_array_elements_text(p_options -> 'with_tokens')::uuid), null)
$$;

-- These options, answering to these tokens. The first is the one in the record.
create or replace function _by_tokens(p_options jsonb, p_ids uuid[]) returns jsonb
language sql immutable as $$
    select p_options - '{by_token,with_tokens}'::text[] || jsonb_strip_nulls(jsonb_build_object(
        'by_token', p_ids[1], 'with_tokens', (select jsonb_agg(distinct id) from unnest(p_ids) id where id <> p_ids[1])))
$$;

-- Raises if one has been dropped: that must not set the token free.
create or replace function _token_budgets(p_id uuid) returns text[]
language plpgsql as $$
declare
    v_names text[] := (select _budget_names(settings) from _token where id = p_id and settings ? 'budget');
    v_name text;
begin
    foreach v_name in array coalesce(v_names, '{}') loop
        if not exists (select from _budget where name = v_name and retired_at is null) then
            perform _refuse(format('token %s carries the budget %s, which has been dropped: '
                'set that budget again, or take it off the token', p_id, _quoted(v_name)), 'CO051');
        end if;
    end loop;
    return coalesce(v_names, '{}');
end $$;

create or replace function _plus_budgets(p_options jsonb, p_names text[]) returns jsonb
language sql immutable as $$
    select case when p_names <@ _budget_names(p_options) then p_options else p_options || jsonb_build_object(
        'budget', _sorted_names(to_jsonb(_budget_names(p_options) || p_names))) end
$$;

create or replace function _with_token_budgets(p_options jsonb) returns jsonb
language plpgsql as $$
declare
    v_id uuid;
begin
    foreach v_id in array _tokens_of(p_options) loop
        p_options := _plus_budgets(p_options, _token_budgets(v_id));
    end loop;
    return p_options;
end $$;

-- The same for what cannot be refused.
create or replace function _with_carried_budgets(p_options jsonb) returns jsonb
language sql stable as $$
    select _plus_budgets(p_options, array(
        select unnest(_budget_names(settings)) from _token where id = any(_tokens_of(p_options))))
$$;

-- A token may put to work what somebody else has made only if that is charged to its budgets.
create or replace function _check_charged(p_token_id uuid, p_options jsonb, p_what text) returns void
language plpgsql as $$
begin
    perform _refuse(format('%s, which is not charged to this token''s budget %s', p_what, _quoted(name)), 'CO051')
    from unnest(_token_budgets(p_token_id)) name where name <> all(_budget_names(p_options));
end $$;

create or replace function check_charged(by_token uuid, job bigint default null, schedule text default null) returns void
language plpgsql security definer set search_path from current as $$
begin
    perform _check_charged(by_token, ended.options, format('cannot retry job %s', job))
    from _last_attempt(job) ended where ended.task is not null;
    perform _check_charged(by_token, _with_carried_budgets(options), 'cannot run the schedule ' || _quoted(name))
    from _schedule where name = schedule;
end $$;
comment on function check_charged is
    'For the HTTP service: raises CO051 unless this ended job, or this schedule, is charged to all of the token''s budgets.';

-- A debounced enqueue gives its arguments to the job that waits.
create or replace function _check_merge_charged(w _waiting, p_id bigint) returns void
language plpgsql as $$
begin
    perform _check_charged(token_id, options, format('cannot replace the arguments of job %s', id))
    from _waiting, unnest(_tokens_of(w.options)) token_id where id = p_id;
end $$;

-- The token t with these budgets, as far as p_actor may make that change. No actor is a DBA.
create or replace function _carrying(inout t _token, p_names text[], p_actor _token)
language plpgsql as $$
declare
    v_old constant text[] := _budget_names(t.settings);
    v_added constant text[] := array(select unnest(p_names) except select unnest(v_old));
    v_name text;
begin
    if cardinality(p_names) > 8 then
        perform _refuse(format('a token would carry %s budgets; the limit is 8', cardinality(p_names)), 'CO009');
    elsif v_added <> '{}' and t.kind not in ('client', 'operator') then
        perform _refuse('a budget is only for a client or operator token');
    end if;
    foreach v_name in array v_added loop
        perform _check_name('budget', v_name), _find_budget(v_name);
        perform _check_budget_given(_workspace, v_name) from _workspace where id = p_actor.workspace_id;
    end loop;
    for v_name in select unnest(v_old) except select unnest(p_names) loop
        if v_name = any(_budget_names(p_actor.settings)) then
            perform _refuse(format('a token that carries the budget %s cannot take it off any', _quoted(v_name)), 'CO051');
        elsif p_actor.workspace_id is not null and (v_name = any(t.workspace_budgets)) is not true then
            perform _refuse(format(
                'the installation put the budget %s on this token, and a workspace cannot take it off', _quoted(v_name)), 'CO051');
        end if;
    end loop;
    t.workspace_budgets := array(
        select name from unnest(p_names) name
        where p_actor.workspace_id is not null and name = any(t.workspace_budgets || v_added) order by 1);
    t.settings := _plus_budgets(coalesce(t.settings, '{}') - 'budget', p_names);
end $$;

-- A new token has the budgets that its settings name, and those of the token that makes it.
create or replace function _with_first_budgets(inout t _token)
language plpgsql as $$
declare
    v_maker _token := (select _token from _token where id = t.created_by);
    v_given constant jsonb := nullif(t.settings -> 'budget', 'null');
begin
    perform _refuse(format('budget %s, not %s', fault, left(v_given::text, 80)))
    from _budgets_option_fault(v_given) fault where fault is not null;
    t.settings := _plus_budgets(coalesce(t.settings, '{}') - 'budget', _token_budgets(v_maker.id));
    t.workspace_budgets := v_maker.workspace_budgets;
    t := _carrying(t, _budget_names(_plus_budgets(t.settings, _budget_names(jsonb_strip_nulls(
        jsonb_build_object('budget', v_given))))), v_maker);
end $$;

create or replace function set_token(id uuid, budget text[], by_token uuid default null, out details jsonb)
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    v_actor _token := (select _token from _token where _token.id = by_token);
    t _token;
begin
    if by_token is not null and v_actor.kind is distinct from 'operator' then
        perform _refuse('changing a token needs an operator token', 'CO051');
    elsif budget is null then
        perform _refuse('budget must be a list of names, and an empty one takes all off');
    end if;
    select * into t from _token where _token.id = id and _token.subject is null
        and (v_actor.workspace_id is null or _token.workspace_id = v_actor.workspace_id) for no key update;
    if not found then
        perform _refuse(format('there is no token %s', id));
    end if;
    t := _carrying(t, array(select distinct unnest(budget)), v_actor);
    update _token set settings = t.settings, workspace_budgets = t.workspace_budgets where _token.id = id;
    details := jsonb_build_object('budget', coalesce(t.settings -> 'budget', '[]'));
end $$;
comment on function set_token is
    'Replaces the budgets that a token carries, for its later requests. An empty list takes all off. The HTTP service '
    'gives the operator that asks as by_token.';
