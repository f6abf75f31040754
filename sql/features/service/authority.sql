-- Authority: what a job may do. Its `capabilities` and `secrets` are options, and so are fixed when
-- it is enqueued. Each attempt can be given tokens that carry that authority while its lease lasts.

create or replace function _authority_options() returns jsonb
language sql immutable as $$ select '{
    "capabilities": {"type": "names", "only": "job", "min": 1},
    "secrets": {"type": "names", "only": "job", "default": []}
}'::jsonb $$;

-- What a job has unless it lists its own. The first seven guard operations of ours; the others, like
-- any name that a job lists, mean what the host application makes of them.
create or replace function _default_capabilities() returns jsonb
language sql immutable as $$ select '[
    "budget.charge", "event.wait", "rate.acquire", "receipt.read", "receipt.write", "run.child", "run.progress",
    "artifact.read", "billing.write", "db.session", "egress.fetch", "file.read",
    "secret.resolve", "sheet.read", "sheet.write", "tool.execute", "tool.inspect"
]'::jsonb $$;

create or replace function _capabilities(p_options jsonb) returns jsonb
language sql immutable as $$ select coalesce(p_options -> 'capabilities', _default_capabilities()) $$;

create or replace function _require_capability(p_options jsonb, p_capability text) returns void
language plpgsql as $$
begin
    if (_capabilities(p_options) ? p_capability) is not true then
        perform _refuse(format('this job lacks the capability %s', _quoted(p_capability)), 'CO051');
    end if;
end $$;

-- A child's options, with the parent's lists where it gives none. Raises if it asks for more.
create or replace function _child_authority(p_parent jsonb, p_child jsonb) returns jsonb
language plpgsql as $$
declare
    v_list text;
    v_held jsonb;
    v_excess text;
begin
    perform _require_capability(p_parent, 'run.child');
    p_child := coalesce(p_child, '{}');
    if p_parent ? 'tenant' then
        perform _check_active(p_parent ->> 'tenant');
    end if;
    if p_parent ? 'priority_ceiling' then
        p_child := p_child || jsonb_build_object('priority_ceiling', p_parent -> 'priority_ceiling');
    end if;
    if p_parent ?| '{by_token,with_tokens}' then
        p_child := _by_tokens(p_child, _tokens_of(p_parent) || _tokens_of(p_child));
    end if;
    if p_child ? 'by_workspace' and p_child -> 'priority' = p_parent -> 'priority' then
        -- It did not ask for what it inherits, so that is cut and not refused.
        p_child := p_child || jsonb_build_object('priority', least(
            (p_parent -> 'priority')::integer, (select max_priority from _workspace where name = p_parent ->> 'tenant')));
    end if;
    foreach v_list in array array['capabilities', 'secrets'] loop
        v_held := case v_list when 'secrets' then coalesce(p_parent -> v_list, '[]')
            else _capabilities(p_parent) end;
        if jsonb_typeof(p_child -> v_list) = 'array' then
            select name into v_excess from jsonb_array_elements_text(p_child -> v_list) name
            where not v_held ? name limit 1;
            if found then
                perform _refuse(format('a child cannot have %s: it is not among its parent''s %s',
                    _quoted(v_excess), v_list), 'CO051');
            end if;
        elsif p_parent ? v_list and coalesce(p_child -> v_list, 'null') = 'null' then
            p_child := p_child || jsonb_build_object(v_list, v_held);
        end if;
    end loop;
    return p_child;
end $$;

create or replace function issue_attempt_token(id bigint, token bigint, hash bytea, by_token uuid default null)
returns void language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
begin
    if length(hash) is distinct from 32 then
        perform _refuse('hash must be the 32 bytes of a SHA-256 digest');
    elsif not exists (select from _lease s where s.id = id and s.token = token and s.task is not null) then
        perform _refuse(format('lease lost: token %s does not hold job %s', token, id), 'CO002');
    end if;
    insert into _attempt_token values (hash, id, token, _now() + interval '5 minutes', by_token) on conflict do nothing;
end $$;
comment on function issue_attempt_token is
    'Makes the secret with this SHA-256 hash act for a running attempt, for as long as its lease is held. '
    'The budgets of by_token, which the HTTP service sets, bind it too.';

create or replace function attempt_authority(hash bytea) returns table (
    id bigint, token bigint, attempt bigint, task text, tenant text, capabilities text[], secrets text[],
    expires_at timestamptz, details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
begin
    return query
    select s.id, s.token, s.attempt, s.task, s.options ->> 'tenant', _sorted_names(_capabilities(s.options)),
        _sorted_names(case when _capabilities(s.options) ? 'secret.resolve' then s.options -> 'secrets' end),
        s.expires_at, jsonb_strip_nulls(jsonb_build_object(
            'issued_by', issued.by_token,
            'tokens', nullif(array_remove(_tokens_of(s.options) || issued.by_token, null), '{}')))
    from _attempt_token issued join _lease s on s.id = issued.id and s.token = issued.token
    where issued.hash = hash and (s.expires_at > _now() or _is_restarting());
end $$;
comment on function attempt_authority is
    'The attempt that the secret with this SHA-256 hash acts for, and what it may do. No row once the lease has ended or expired.';

create or replace function job_authority(
    id bigint, token bigint, out capabilities text[], out secrets text[], out details jsonb
) language plpgsql stable security definer set search_path from current as $$
#variable_conflict use_variable
begin
    select _sorted_names(_capabilities(s.options)),
        _sorted_names(case when _capabilities(s.options) ? 'secret.resolve' then s.options -> 'secrets' end), '{}'
    into capabilities, secrets, details from _lease s where s.id = id and s.token = token;
    if not found then
        perform _refuse(format('lease lost: token %s does not hold job %s', token, id), 'CO002');
    end if;
end $$;
comment on function job_authority is
    'The capabilities of a running job, and the secrets that it may resolve: none without secret.resolve.';

create or replace function _prune_attempt_tokens(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_rows tid[] := array(
        select ctid from _attempt_token where check_at <= p_now
        order by check_at limit 5000 for update skip locked);
begin
    delete from _attempt_token issued where ctid = any(v_rows)
        and not exists (select from _lease s where s.id = issued.id and s.token = issued.token);
    update _attempt_token set check_at = p_now + interval '5 minutes' where ctid = any(v_rows);
    return cardinality(v_rows) = 5000;
end $$;
