-- Bearer tokens. A secret is made here, returned once and stored as its SHA-256.
-- Callers present that hash, so no secret ever appears in a statement or in the server's log.

create or replace function _new_secret(p_kind text) returns text
language sql volatile as $$
    select format('co_%s_%s',
        case p_kind when 'operator' then 'op' when 'client' then 'ct' when 'provisioner' then 'pt'
            when 'runner' then 'mrt' else left(p_kind, 3) end,
        translate(encode(sha256(
            uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())
        ), 'base64'), '+/=', '-_'))
$$;

-- Stores t under a new secret, and returns the secret.
create or replace function _mint(t _token) returns text
language plpgsql as $$
declare
    v_secret text := _new_secret(t.kind);
begin
    insert into _token (
        id, hash, prefix, kind, workspace_id, subject, name, settings, created_at, created_by, expires_at,
        workspace_budgets)
    values (
        coalesce(t.id, gen_random_uuid()), sha256(convert_to(v_secret, 'UTF8')), left(v_secret, 12), t.kind,
        t.workspace_id, t.subject, t.name, coalesce(t.settings, '{}'), _now(), t.created_by, t.expires_at,
        t.workspace_budgets);
    return v_secret;
end $$;

-- A short-lived token that speaks for one thing. Maintenance deletes it a day after it expires.
create or replace function _issue(
    p_kind text, p_subject uuid, p_workspace_id uuid, p_ttl interval, p_settings jsonb default null
) returns text language plpgsql as $$
declare
    t _token;
begin
    t.kind := p_kind;
    t.subject := p_subject;
    t.workspace_id := p_workspace_id;
    t.expires_at := _now() + p_ttl;
    t.settings := p_settings;
    return _mint(t);
end $$;

create or replace function _token_status(t _token, p_now timestamptz) returns text
language sql immutable
return case when t.revoked_at is not null then 'revoked' when t.expires_at <= p_now then 'expired'
    else 'active' end;

create or replace function create_token(
    kind text, workspace text default null, name text default null, ttl interval default null,
    settings jsonb default null, created_by uuid default null,
    out id uuid, out secret text, out details jsonb
) language plpgsql security definer set search_path from current as $$
declare
    t _token;
begin
    if (kind in ('operator', 'client', 'provisioner', 'runner')) is not true then
        perform _refuse(format(
            'kind must be operator, client, provisioner or runner, not %s', _quoted(kind)));
    elsif ttl <= '0' then
        perform _refuse('ttl must be positive');
    elsif jsonb_typeof(settings) <> 'object' or octet_length(settings::text) > 65536 then
        perform _refuse('settings must be a JSON object of at most 65536 bytes');
    elsif settings - '{role,payloads,priority,max_priority,budget}'::text[] <> '{}' then
        perform _refuse(format('a token has no setting %s: there are role, payloads, priority, max_priority and budget',
            _quoted(key)))
        from jsonb_object_keys(settings - '{role,payloads,priority,max_priority,budget}'::text[]) key;
    elsif settings ? 'role' and (settings ->> 'role' in ('admin-observer', 'admin-operator', 'admin-owner')) is not true then
        perform _refuse('role must be admin-observer, admin-operator or admin-owner');
    elsif settings ? 'payloads'
        and (settings ->> 'role' = 'admin-observer' and jsonb_typeof(settings -> 'payloads') = 'boolean') is not true
    then
        perform _refuse('payloads is true or false, and only for the role admin-observer: other tokens see them');
    elsif settings ?| '{priority,max_priority}' and kind not in ('client', 'operator') then
        perform _refuse('priority and max_priority are only for a client or operator token');
    elsif settings ? 'role' and (kind <> 'operator' or workspace is not null) then
        perform _refuse('a role is only for an operator token without a workspace');
    end if;
    perform _checked_call_priority(key, coalesce(value, 'null'))
    from jsonb_each_text(settings - '{role,payloads,budget}'::text[]);
    if workspace is not null or kind in ('client', 'runner') then
        t.workspace_id := (_ensure_workspace(coalesce(workspace, 'default'))).id;
    end if;
    id := gen_random_uuid();
    t.id := id;
    t.kind := kind;
    t.name := name;
    t.settings := settings;
    t.created_by := created_by;
    t.expires_at := _now() + ttl;
    secret := _mint(_with_first_budgets(t));
    details := jsonb_build_object('workspace_id', t.workspace_id, 'expires_at', t.expires_at);
end $$;
comment on function create_token is
    'Makes a token and returns its secret, once. Without a workspace, an operator or provisioner token '
    'covers the installation, and a client or runner token belongs to the workspace "default". '
    'It carries the budgets in its setting `budget`, and those of the token `created_by`.';

create or replace function revoke_token(
    id uuid, revoked_by uuid default null, out status text, out details jsonb
) language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    t _token;
begin
    details := '{}';
    perform _lock_provisioner(_token.id), _retire_provisioner(_token.id) from _token
    where _token.id = id and _token.kind = 'provisioner' and _token.revoked_at is null;
    update _token set revoked_at = _now(), revoked_by = revoked_by
    where _token.id = id and _token.subject is null and _token.revoked_at is null returning * into t;
    status := case when found then 'revoked'
        when exists (select from _token where _token.id = id and _token.subject is null) then 'already_revoked'
        else 'not_found' end;
end $$;
comment on function revoke_token is
    'Revokes a token, with the runners and sessions that it made and that have claimed nothing.';

create or replace function authenticate(
    hash text, out status text, out id uuid, out kind text, out workspace text, out workspace_id uuid,
    out subject uuid, out settings jsonb, out details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    v_now timestamptz := _now();
    t _token;
    v_old _old_secret;
    v_workspace _workspace;
begin
    select * into t from _token where _token.hash = decode(hash, 'hex');
    if not found then
        select * into v_old from _old_secret where _old_secret.hash = decode(hash, 'hex');
        select * into t from _token where _token.id = v_old.token_id;
    elsif t.kind = 'session' then
        -- A manual runner's session ends with the first to end of the secrets that can have opened it.
        select _old_secret.* into v_old from _session join _old_secret using (token_id)
        where _session.id = t.subject and _session.instance_id is null and _old_secret.expires_at > t.created_at
        order by _old_secret.expires_at, _old_secret.replaced_at limit 1;
    end if;
    if t.id is null then
        status := 'unknown';
        details := '{}';
        return;
    end if;
    t.expires_at := least(t.expires_at, v_old.expires_at);
    -- A session from after the rotation may be the new secret's, and so is no sign of the old one.
    if t.created_at <= v_old.replaced_at and (v_old.last_seen_at > v_now - interval '10 seconds') is not true then
        update _old_secret set last_seen_at = v_now where _old_secret.hash = (
            select _old_secret.hash from _old_secret where _old_secret.hash = v_old.hash for no key update skip locked);
    end if;
    select * into v_workspace from _workspace where _workspace.id = t.workspace_id;
    status := _token_status(t, v_now);
    if status = 'active' and t.subject is null
        and (t.last_seen_at > v_now - interval '10 seconds') is not true
    then
        update _token set last_seen_at = v_now where _token.id = (
            select _token.id from _token where _token.id = t.id for no key update skip locked);
    end if;
    id := t.id;
    kind := t.kind;
    workspace := v_workspace.name;
    workspace_id := v_workspace.id;
    subject := t.subject;
    settings := t.settings;
    details := jsonb_build_object('name', t.name, 'workspace_state', v_workspace.state,
            'expired', (t.expires_at <= v_now) is true)
        || jsonb_strip_nulls(jsonb_build_object('workspace_max_priority', v_workspace.max_priority));
end $$;
comment on function authenticate is
    'Looks up a token by the SHA-256 of its secret, in hex. Status: active, expired, revoked or unknown. '
    'A secret that a rotation replaced is expired once its overlap has ended.';

create or replace view tokens as
select t.id, t.kind, _workspace.name as workspace, t.workspace_id, t.name, t.prefix,
    _token_status(t, (select _now())) as status, t.settings, t.created_at, t.created_by, t.expires_at,
    t.revoked_at, t.revoked_by, t.last_seen_at, t.rotated_at,
    case when t.rotated_at is not null then least(t.overlap_ends_at, t.revoked_at) end as overlap_ends_at,
    (select max(last_seen_at) from _old_secret where token_id = t.id) as old_secret_seen_at,
    array(
        select prefix from _old_secret where token_id = t.id and expires_at > (select _now()) and t.revoked_at is null
        order by replaced_at) as old_prefixes,
    array(select jsonb_array_elements_text(t.settings -> 'budget')) as budget
from _token t left join _workspace on _workspace.id = t.workspace_id
where t.subject is null;
comment on view tokens is 'Operator, client, provisioner and runner tokens, without their secrets.';
comment on column tokens.id is 'Its id, which is also a provisioner''s identity.';
comment on column tokens.kind is 'operator, client, provisioner or runner.';
comment on column tokens.workspace is 'The workspace that it is confined to. Null: the installation.';
comment on column tokens.workspace_id is 'That workspace''s id.';
comment on column tokens.name is 'A description.';
comment on column tokens.prefix is 'The first 12 characters of the secret.';
comment on column tokens.status is 'active, expired or revoked.';
comment on column tokens.settings is 'Limits and rights that go with it.';
comment on column tokens.created_at is 'When it was made.';
comment on column tokens.created_by is 'The operator token that made it over HTTP.';
comment on column tokens.expires_at is 'Null: never.';
comment on column tokens.revoked_at is 'When it was first revoked.';
comment on column tokens.revoked_by is 'The operator token that revoked it over HTTP.';
comment on column tokens.last_seen_at is 'Its last accepted request, to within 10 seconds.';
comment on column tokens.rotated_at is 'When it last got a new secret.';
comment on column tokens.overlap_ends_at is 'When the last of its old secrets stops working, or stopped.';
comment on column tokens.old_secret_seen_at is
    'The last request, accepted or not, with a secret that had been replaced or in a runner''s session from before '
    'that, to within 10 seconds.';
comment on column tokens.old_prefixes is 'The first 12 characters of each old secret that still works.';
comment on column tokens.budget is 'The budgets that every request made with it is charged to.';

-- The view `changes` still tells of a token that is forgotten here. One with a budget is kept, since that still
-- binds its schedules and what its jobs spawn.
create or replace function _prune_dead_tokens(p_now timestamptz) returns boolean
language plpgsql as $$
begin
    with forgotten as (
        delete from _token where id = any(array(
            select id from _token
            where subject is null and least(expires_at, revoked_at) < p_now - (select retention from _housekeeping)
                and not settings ? 'budget'
            limit 1000 for update skip locked)) returning id)
    delete from _old_secret where token_id = any(array(table forgotten));
    return false;
end $$;
