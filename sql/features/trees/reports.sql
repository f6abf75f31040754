-- The picture of a tree.

-- Where a job stands, in one word: running, queued, what it is parked for, or how it ended.
create or replace function _standing(
    p_id bigint, out task text, out resource_id bigint, out state text, out attempt bigint, out error text,
    out options jsonb
) language plpgsql stable as $$
begin
    select * into task, resource_id, state, attempt, error, options from (
        select w.task, w.resource_id, case
                when w.parked is null then 'queued' when w.parked in ('children', 'signal') then 'suspended'
                when w.parked in ('dependencies', 'serial_key') then 'blocked' else 'delayed' end,
            w.attempt, null::text, w.options
        from _waiting w where w.id = p_id
        union all
        select s.task, s.resource_id, 'running', s.attempt, null, s.options from _lease s where s.id = p_id
        union all
        (select h.task, h.resource_id, h.state, h.attempt, h.error, h.options from _attempts_of(p_id) h
         order by h.attempt desc)) anywhere
    limit 1;
end $$;

create or replace function tree(id bigint, max_children integer default 1000) returns table (
    job bigint, parent bigint, root bigint, depth integer, key text, index bigint, task text, resource text,
    state text, attempt bigint, error text, release text, children bigint, details jsonb
) language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_column
declare
    v record := _standing(tree.id);
begin
    if v.resource_id is null then
        perform _refuse(format('unknown request %s', tree.id), 'CO008');
    elsif max_children < 0 then
        perform _refuse('max_children must not be negative');
    end if;
    return query
    with recursive node (job, parent, depth, key, index, path, trail) as (
        select tree.id, (v.options -> 'parent')::bigint, coalesce((v.options -> 'depth')::integer, 0),
            (v.options ->> 'spawn_key') collate "C", null::bigint, _path(tree.id, v.options) collate "C",
            array[tree.id]
        union all
        select child.job, node.job, node.depth + 1, child.key, child.index, node.path || child.job || '/',
            node.trail || child.job
        from node, lateral (
            select spawn.key, spawn.first_index + numbered.nth - 1 as index, numbered.job
            from (select * from _spawn where path = node.path order by ids[1] offset 0) spawn,
                unnest(spawn.ids) with ordinality numbered (job, nth)
            limit max_children) child)
    select node.job, node.parent, _root(tree.id, v.options), node.depth, node.key collate "default", node.index,
        standing.task, (select name from _resource r where r.id = standing.resource_id),
        coalesce(standing.state, 'unknown'), standing.attempt, standing.error, standing.options ->> 'release',
        (select coalesce(sum(cardinality(ids)), 0)::bigint from _spawn where path = node.path),
        jsonb_strip_nulls(jsonb_build_object('depends_on', standing.options -> 'depends_on'))
    from node, _standing(node.job) standing
    order by node.trail;
end $$;
comment on function tree is
'A job and its descendants, each parent before its children: the first max_children of each parent, or with
null all. A state is queued, running, suspended (for children), blocked (by dependencies), delayed, or how
the job ended.';

create or replace function tree_totals(id bigint)
returns table (task text, state text, jobs bigint, details jsonb)
language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_column
declare
    v_path text := _path(tree_totals.id, (_whereabouts(tree_totals.id)).options);
begin
    return query
    select _spawn.task, coalesce(standing.state, 'unknown'), count(*), jsonb '{}'
    from _spawn, unnest(_spawn.ids) job, _standing(job) standing
    where _spawn.path >= v_path and _spawn.path < _path_end(v_path)
    group by 1, 2 order by 1, 2;
end $$;
comment on function tree_totals is 'All of a job''s descendants, counted by task and state.';
