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
    return (select _workspace from _workspace where name = p_name);
end $$;

-- Clients of the runner protocol refuse ids that have no UUID version or variant.
create or replace function _is_uuid(p_text text) returns boolean
language sql immutable
return p_text ~* '^[0-9a-f]{8}-[0-9a-f]{4}-[1-8][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$'
    or p_text in ('00000000-0000-0000-0000-000000000000', 'ffffffff-ffff-ffff-ffff-ffffffffffff');

create or replace function set_workspace(
    name text, state text default null, inout id uuid default null, max_priority integer default null,
    max_lease_ttl interval default null, budgets text[] default null, max_machines integer default null,
    reset text[] default null, out details jsonb
) language plpgsql security definer set search_path from current as $$
#variable_conflict use_variable
declare
    v_workspace _workspace;
begin
    if state not in ('active', 'suspended', 'deleted') then
        perform _refuse(format('state must be active, suspended or deleted, not %s', _quoted(state)));
    elsif not _is_uuid(id::text) then
        perform _refuse(format('id %s has no UUID version or variant, so runners would refuse it', id));
    end if;
    perform _check_at_least('max_lease_ttl', max_lease_ttl, '1 minute'), _check_at_least('max_machines', max_machines, 0),
        _check_reset(reset, jsonb_build_object('max_machines', max_machines));
    if max_priority < 0 then
        perform _refuse(format('max_priority must be at least 0, not %s', max_priority));
    end if;
    v_workspace := _ensure_workspace(name, id);
    perform _find_budget(given) from unnest(budgets) given where (given = any(v_workspace.budgets)) is not true;
    if v_workspace.id is null then
        perform _refuse(format('another workspace has the id %s', id));
    elsif v_workspace.id <> id then
        perform _refuse(format('workspace %s exists with the id %s', _quoted(name), v_workspace.id));
    end if;
    id := v_workspace.id;
    update _workspace set state = state where _workspace.id = id and _workspace.state <> state;
    if found then
        perform _signal_demand(name);
    end if;
    update _workspace set max_machines = max_machines
    where _workspace.id = id and _workspace.max_machines is distinct from max_machines
        and (max_machines is not null or 'max_machines' = any(reset));
    if found then
        perform _signal_demand(name);
    end if;
    update _workspace set
        max_priority = coalesce(max_priority, _workspace.max_priority),
        max_lease_ttl = coalesce(max_lease_ttl, _workspace.max_lease_ttl),
        budgets = array(select distinct given from unnest(coalesce(budgets, _workspace.budgets)) given order by 1)
    where _workspace.id = id and num_nonnulls(max_priority, max_lease_ttl, budgets) > 0;
    details := jsonb_build_object('state', coalesce(state, v_workspace.state));
end $$;
comment on function set_workspace is
    'Creates a workspace, with the given id or a new one, or changes the settings that are given. The state '
    'is active, suspended or deleted. `budgets` replaces the list of those that it may use besides its own accounts. '
    '`reset => ''{max_machines}''` removes its cap on machines.';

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

create or replace function _check_budget_given(p_workspace _workspace, p_budget text) returns void
language plpgsql as $$
begin
    if not (_find_budget(p_budget)).per_tenant and p_budget <> all(p_workspace.budgets) then
        perform _refuse(format('workspace %s has not been given the budget %s, which is not per tenant',
            _quoted(p_workspace.name), _quoted(p_budget)), 'CO051');
    end if;
end $$;

create or replace function check_lease_ttl(workspace text, lease_ttl interval) returns void
language plpgsql stable security definer set search_path from current as $$
begin
    perform _refuse(format('a lease time of %s s is above the max_lease_ttl of workspace %s, which is %s s',
        _seconds(lease_ttl), _quoted(_workspace.name), _seconds(_workspace.max_lease_ttl)), 'CO051')
    from _workspace where _workspace.name = workspace and lease_ttl > _workspace.max_lease_ttl;
end $$;
comment on function check_lease_ttl is
    'For the HTTP service: raises CO051 if a workspace''s worker may not have this lease time.';

-- Holds the checked options of a request that a workspace itself makes to its settings. Bonuses
-- can grow while it waits, so the ceiling goes with the request.
create or replace function _within_workspace(p_options jsonb) returns jsonb
language plpgsql as $$
declare
    v_workspace _workspace;
begin
    p_options := p_options - 'by_workspace';
    select * into v_workspace from _workspace where name = p_options ->> 'tenant';
    if not found then
        return p_options;
    end if;
    perform _check_active(v_workspace.name) where v_workspace.state <> 'active';
    if (p_options -> 'priority')::integer > v_workspace.max_priority then
        perform _refuse(format('a priority of %s is above the max_priority of workspace %s, which is %s',
            p_options -> 'priority', _quoted(v_workspace.name), v_workspace.max_priority), 'CO051');
    end if;
    if p_options ?| array['lease_ttl', 'default_lease_ttl'] then
        perform check_lease_ttl(v_workspace.name,
            _span(coalesce(p_options -> 'lease_ttl', p_options -> 'default_lease_ttl')));
    end if;
    if p_options ? 'budget' then
        perform _check_budget_given(v_workspace, name) from unnest(_budget_names(p_options)) name;
    end if;
    return p_options || jsonb_build_object(
        'priority_ceiling', least((p_options -> 'priority_ceiling')::integer, v_workspace.max_priority));
end $$;

create or replace view workspaces as
select name, id, state, created_at, max_priority, max_lease_ttl, budgets, max_machines from _workspace order by name;
comment on view workspaces is 'Tenants that have tokens or runners.';
comment on column workspaces.name is 'The tenant of its requests.';
comment on column workspaces.id is 'Its name in the runner protocol.';
comment on column workspaces.state is
    'active; suspended: it can queue nothing, and its runners get no work; deleted: its tokens are refused.';
comment on column workspaces.created_at is 'When it was made.';
comment on column workspaces.max_priority is 'The ceiling on the priority of its requests, bonuses included.';
comment on column workspaces.max_lease_ttl is 'The longest lease time that it may ask for.';
comment on column workspaces.budgets is 'The budgets that it may use, besides its accounts of per-tenant ones.';
comment on column workspaces.max_machines is
    'The most machines that installation provisioners run for it at once. Null: no cap.';
