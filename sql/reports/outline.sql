-- A tree that is too large to show whole, cut down to what an operator looks for.

-- The ids from the root down to each descendant whose last attempt did not complete, failures first. It reads history
-- for a whole spawn at once, since asking where each job stands takes far longer.
create or replace function _unfinished_trails(p_path text, p_since timestamptz, p_count integer) returns setof text
language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off as $$
begin
    return query
    select path || id from (
        select _spawn.path, ended.* from _spawn, lateral (
            select distinct on (id) id, state, retry_at from _attempts
            where id = any(_spawn.ids) and finished_at >= p_since order by id, attempt desc) ended
        where _spawn.path >= p_path and _spawn.path < _path_end(p_path)) last
    where state in ('failed', 'interrupted', 'cancelled')
    order by state = 'cancelled', retry_at is not null, id limit p_count;
end $$;

create or replace function tree_outline(id bigint, max_rows integer default 50) returns table (
    job bigint, parent bigint, depth integer, key text, index bigint, task text, state text, error text, children bigint,
    details jsonb
) language plpgsql stable security definer set search_path from current set jit = off as $$
#variable_conflict use_column
declare
    v record := _standing(tree_outline.id);
    v_path text collate "C" := _path(tree_outline.id, v.options);
    v_top integer := cardinality(string_to_array(v_path, '/')) - 1;  -- its place in a trail
    v_since timestamptz := coalesce((select enqueued_at from _waiting where id = tree_outline.id),
        (select enqueued_at from _lease where id = tree_outline.id), (_last_attempt(tree_outline.id)).enqueued_at);
begin
    if v.resource_id is null then
        perform _refuse(format('unknown request %s', tree_outline.id), 'CO008');
    elsif (max_rows between 1 and 1000) is not true then
        perform _refuse('max_rows must be from 1 to 1000');
    end if;
    return query
    with spawns as (select * from _spawn where path >= v_path and path < _path_end(v_path)),
    chosen as (
        select string_to_array(trail, '/')::bigint[] as trail, sort from (
            select _unfinished_trails(v_path, v_since, max_rows) as trail, 0 as sort
            union all
            (select (options ->> 'path') || id, 1 from _lease where starts_with(options ->> 'path', v_path) order by id limit max_rows)
            union all
            (select path || child, 2 from spawns, unnest(ids[:max_rows]) child
             order by length(path) - length(replace(path, '/', '')), child limit max_rows)
            union all
            select left(v_path, -1), 2) picked),
    nodes as (  -- with their ancestors
        select trail[:place] as trail, trail[place] as job, trail[place - 1] as parent, min(sort) as sort
        from chosen, generate_series(v_top, cardinality(trail)) place group by 1, 2, 3)
    select node.job, node.parent, cardinality(node.trail) - v_top, spawn.key collate "default", spawn.index, standing.task,
        coalesce(standing.state, 'unknown'), standing.error,
        (select coalesce(sum(cardinality(ids)), 0)::bigint from _spawn where path = array_to_string(node.trail, '/') || '/'),
        case when node.job = tree_outline.id
            then jsonb_build_object('descendants', (select coalesce(sum(cardinality(ids)), 0) from spawns)) else '{}' end
    from nodes node
    cross join _standing(node.job) standing
    left join lateral (
        select key, first_index + array_position(ids, node.job) - 1 as index from _spawn
        where path = array_to_string(trim_array(node.trail, 1), '/') || '/' and node.job = any(ids) limit 1) spawn on true
    order by (
        select array_agg(array[above.sort, above.job] order by cardinality(above.trail))
        from unnest(node.trail) ancestor join nodes above on above.job = ancestor);
end $$;
comment on function tree_outline is
'A job and some of its descendants, each parent before its children: up to max_rows that did not complete, as many
that run, and as many from the top, in that order and with their ancestors. The job''s own details counts them all.';
