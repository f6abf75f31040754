-- Workspaces: tenants that have tokens of their own, and so are not trusted like the operator.

create or replace function _workspaces_options() returns jsonb
language sql immutable as $$ select '{
    "by_workspace": {"type": "boolean", "default": false}
}'::jsonb $$;

create or replace function _ensure_workspace(p_name text, p_id uuid default null) returns _workspace
language plpgsql as $$
begin
    perform _check_name('workspace', p_name);
    insert into _workspace (id, name, created_at)
    values (coalesce(p_id, gen_random_uuid()), p_name, _now()) on conflict do nothing;
    return (select k from _workspace k where name = p_name);
end $$;

-- Clients of the runner protocol refuse ids that have no UUID version or variant.
create or replace function _is_uuid(p_text text) returns boolean
language sql immutable
return p_text ~* '^[0-9a-f]{8}-[0-9a-f]{4}-[1-8][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$'
    or p_text in ('00000000-0000-0000-0000-000000000000', 'ffffffff-ffff-ffff-ffff-ffffffffffff');

create or replace function set_workspace(
    name text, state text default null, inout id uuid default null, max_priority integer default null,
    max_lease_ttl interval default null, budgets text[] default null, out details jsonb
) language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    k _workspace;
begin
    if state not in ('active', 'suspended', 'deleted') then
        perform _refuse(format('state must be active, suspended or deleted, not %s', _quoted(state)));
    elsif not _is_uuid(id::text) then
        perform _refuse(format('id %s has no UUID version or variant, so runners would refuse it', id));
    end if;
    perform _check_at_least('max_lease_ttl', max_lease_ttl, '1 minute');
    if max_priority < 0 then
        perform _refuse(format('max_priority must be at least 0, not %s', max_priority));
    end if;
    k := _ensure_workspace(name, id);
    perform _find_budget(given) from unnest(budgets) given where (given = any(k.budgets)) is not true;
    if k.id is null then
        perform _refuse(format('another workspace has the id %s', id));
    elsif k.id <> id then
        perform _refuse(format('workspace %s exists with the id %s', _quoted(name), k.id));
    end if;
    id := k.id;
    update _workspace w set state = state where w.id = id and w.state <> state;
    if found then
        perform _signal_demand(name);
    end if;
    update _workspace w set
        max_priority = coalesce(max_priority, w.max_priority),
        max_lease_ttl = coalesce(max_lease_ttl, w.max_lease_ttl),
        budgets = array(select distinct given from unnest(coalesce(budgets, w.budgets)) given order by 1)
    where w.id = id and num_nonnulls(max_priority, max_lease_ttl, budgets) > 0;
    details := jsonb_build_object('state', coalesce(state, k.state));
end $$;
comment on function set_workspace is
    'Creates a workspace, with the given id or a new one, or changes the settings that are given. The state '
    'is active, suspended or deleted. `budgets` replaces the list of those that it may use besides its own accounts.';

create or replace function _is_workspace(p_tenant text) returns boolean
language plpgsql stable as $$
begin
    return p_tenant is not null and exists (select from _workspace where name = p_tenant);
end $$;

create or replace function _check_active(p_tenant text) returns void
language plpgsql as $$
begin
    perform _refuse(format('workspace %s is %s, and can queue nothing', _quoted(name), state), 'CO051')
    from _workspace where name = p_tenant and state <> 'active';
end $$;

create or replace function _check_budget_given(k _workspace, p_budget text) returns void
language plpgsql as $$
begin
    if not (_find_budget(p_budget)).per_tenant and p_budget <> all(k.budgets) then
        perform _refuse(format('workspace %s has not been given the budget %s, which is not per tenant',
            _quoted(k.name), _quoted(p_budget)), 'CO051');
    end if;
end $$;

create or replace function check_lease_ttl(workspace text, lease_ttl interval) returns void
language plpgsql stable security definer set search_path from current as $$
begin
    perform _refuse(format('a lease time of %s s is above the max_lease_ttl of workspace %s, which is %s s',
        _seconds(lease_ttl), _quoted(k.name), _seconds(k.max_lease_ttl)), 'CO051')
    from _workspace k where k.name = workspace and lease_ttl > k.max_lease_ttl;
end $$;
comment on function check_lease_ttl is
    'For the HTTP service: raises CO051 if a workspace''s worker may not have this lease time.';

-- Holds the checked options of a request that a workspace itself makes to its settings. Bonuses
-- can grow while it waits, so the ceiling goes with the request.
create or replace function _within_workspace(p_options jsonb) returns jsonb
language plpgsql as $$
declare
    k _workspace;
begin
    p_options := p_options - 'by_workspace';
    select * into k from _workspace where name = p_options ->> 'tenant';
    if not found then
        return p_options;
    end if;
    perform _check_active(k.name) where k.state <> 'active';
    if (p_options -> 'priority')::integer > k.max_priority then
        perform _refuse(format('a priority of %s is above the max_priority of workspace %s, which is %s',
            p_options -> 'priority', _quoted(k.name), k.max_priority), 'CO051');
    end if;
    if p_options ?| array['lease_ttl', 'default_lease_ttl'] then
        perform check_lease_ttl(k.name, _span(coalesce(p_options -> 'lease_ttl', p_options -> 'default_lease_ttl')));
    end if;
    if p_options ? 'budget' then
        perform _check_budget_given(k, name) from unnest(_budget_names(p_options)) name;
    end if;
    return p_options || jsonb_build_object(
        'priority_ceiling', least((p_options -> 'priority_ceiling')::integer, k.max_priority));
end $$;

create or replace view workspaces as
select name, id, state, created_at, max_priority, max_lease_ttl, budgets from _workspace order by name;
comment on view workspaces is 'Tenants that have tokens or runners.';
comment on column workspaces.name is 'The tenant of its requests.';
comment on column workspaces.id is 'Its name in the runner protocol.';
comment on column workspaces.state is
    'active; suspended: it can queue nothing, and its runners get no work; deleted: its tokens are refused.';
comment on column workspaces.created_at is 'When it was made.';
comment on column workspaces.max_priority is 'The ceiling on the priority of its requests, bonuses included.';
comment on column workspaces.max_lease_ttl is 'The longest lease time that it may ask for.';
comment on column workspaces.budgets is 'The budgets that it may use, besides its accounts of per-tenant ones.';
