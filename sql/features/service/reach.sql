-- Which requests a caller of the HTTP service may know of. The service names the owners of a
-- credential's tickets and workers with a prefix that is its workspace's, or its attempt's, alone.

-- Of the given ids, those within reach. A workspace's credential reaches its tenant's requests. An
-- attempt's (`job`) reaches only itself and the requests that it made. With `holding`, only what
-- an owner with that prefix holds or last held.
create or replace function reachable_requests(
    ids bigint[], tenant text default null, owner_prefix text default null, job bigint default null,
    holding boolean default false
) returns bigint[] language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
begin
    return array(
        select asked from unnest(ids) asked, lateral (
            select s.task, s.options, s.owner from _lease s where s.id = asked
            union all
            select w.task, w.options, w.options ->> 'owner' from _waiting w
            where w.id = asked and not holding
            union all
            (select h.task, h.options, h.owner from _attempts_of(asked) h order by h.attempt desc limit 1)
            limit 1) request
        where request.options ->> 'tenant' is not distinct from tenant and case
            when holding or (request.task is null and job is not null) then starts_with(request.owner, owner_prefix)
            else job is null or job = asked or job::text in (
                request.options ->> 'parent', request.options ->> 'root', request.options ->> 'enqueued_by') end);
end $$;
comment on function reachable_requests is
    'For the HTTP service: those of the ids that a workspace''s or an attempt''s credential may act on.';

-- A job that an attempt enqueues is no way around the attempt's own limits.
create or replace function delegated_options(id bigint, token bigint, options jsonb) returns jsonb
language plpgsql stable security definer set search_path from current as $$
#variable_conflict use_variable
declare
    s _lease;
begin
    select * into s from _lease where _lease.id = id and _lease.token = token;
    if not found then
        perform _refuse(format('lease lost: token %s does not hold job %s', token, id), 'CO002');
    end if;
    return _child_authority(s.options, options) || jsonb_build_object('enqueued_by', id::text);
end $$;
comment on function delegated_options is
    'For the HTTP service: the options of a job that a running attempt enqueues, with no more authority than its own.';
