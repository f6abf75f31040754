-- Child jobs: spawning under a key, and the guards.

create or replace function _trees_options() returns jsonb
language sql immutable as $$ select '{
    "depends_on": {"type": "array", "only": "job", "default": []},
    "on_dependency_failure": {"type": "name", "only": "job", "default": "cancel"},
    "recursive": {"type": "boolean", "only": "job", "default": false},
    "max_tree_depth": {"type": "integer", "only": "job", "min": 0, "max": 100},
    "tree_budget": {"type": "object", "only": "job"}
}'::jsonb $$;

create or replace function _path(p_id bigint, p_options jsonb) returns text
language sql immutable return coalesce(p_options ->> 'path', '') || p_id::text || '/';

-- Paths from p_path up to, and without, this one are those at or below it: '0' follows '/'.
create or replace function _path_end(p_path text) returns text
language sql immutable return left(p_path, -1) || '0';

create or replace function _root(p_id bigint, p_options jsonb) returns bigint
language sql immutable return coalesce((p_options -> 'root')::bigint, p_id);

-- The lease of the job that is calling, which cannot end until this transaction has.
create or replace function _running_job(p_id bigint, p_token bigint) returns _lease
language plpgsql as $$
declare
    s _lease;
begin
    select * into s from _lease where id = p_id and token = p_token for key share;
    if not found then
        perform _refuse(format('lease lost: token %s does not hold request %s', p_token, p_id), 'CO002');
    elsif s.task is null then
        perform _refuse(format('request %s is a ticket, and only a job can be part of a tree', p_id));
    end if;
    return s;
end $$;

-- Also makes each call of one job wait until the one before it commits.
create or replace function _remember_job(p_id bigint, p_options jsonb) returns void
language plpgsql as $$
begin
    insert into _replay select p_id, _path(p_id, p_options), _now() + retention from _housekeeping
    on conflict (id) do update set path = excluded.path where false;  -- locks it, and writes nothing
end $$;

-- A root that was enqueued by name takes its tree's limits from its worker's declaration of the task.
create or replace function _adopt_declared_limits(inout s _lease)
language plpgsql as $$
declare
    v_limits jsonb := (
        select jsonb_object_agg(key, value) from jsonb_each(s.declared)
        where key in ('tree_budget', 'max_tree_depth') and not s.options ?| array[key, 'root']);
begin
    if v_limits is not null then
        perform _check_tree_budget(v_limits -> 'tree_budget');
        update _lease set options = v_limits || options where id = s.id returning * into s;
    end if;
end $$;

-- Called before a job records what a replay must find.
create or replace function _make_replayable(inout s _lease)
language plpgsql as $$
begin
    perform _remember_job(s.id, s.options);
    s := _pin_release(_adopt_declared_limits(s));
end $$;

-- A child's options, before they are checked: what it asked for, over what it takes from its parent.
create or replace function _inherit(s _lease, p_options jsonb) returns jsonb
language plpgsql as $$
declare
    v_options jsonb := coalesce(p_options, '{}');
    v_name text;
begin
    if jsonb_typeof(v_options) <> 'object' then
        perform _refuse('options must be a JSON object');
    end if;
    v_options := (select coalesce(jsonb_object_agg(key, value), '{}') from (
        select * from jsonb_each(s.options) where key in (
            'tenant', 'release', 'max_tree_depth', 'priority', 'interactive', 'verification', 'agent',
            'mission', 'assignment', 'execution') and coalesce(v_options -> key, 'null') = 'null'
        union all
        select * from jsonb_each(v_options) where value <> 'null') given);
    foreach v_name in array array['tenant', 'release'] loop
        if s.options -> v_name <> v_options -> v_name then
            perform _refuse(format('a child has its parent''s %s, %s, and cannot be given %s',
                v_name, s.options -> v_name, left((v_options -> v_name)::text, 80)));
        end if;
    end loop;
    -- A runner's child goes to runners, unless it asks for no labels or for what only workers have.
    if v_options -> 'labels' = '[]' then
        v_options := v_options - 'labels';
    elsif s.options ? 'labels' and not v_options ?| '{labels,hosts}' and (s.options ? 'release' or not v_options ? 'release') then
        v_options := v_options || jsonb_build_object('labels', s.options -> 'labels');
    end if;
    -- A task's declared limits are for the times when it is a root.
    v_options := v_options - 'tree_budget' - 'max_tree_depth'
        || jsonb_strip_nulls(jsonb_build_object('max_tree_depth', s.options -> 'max_tree_depth'));
    return _child_authority(s.options, v_options);
end $$;

-- A child's place in the tree, once the guards have let it pass. No caller can set these.
create or replace function _lineage(s _lease, p_key text, w _waiting) returns jsonb
language plpgsql as $$
declare
    v_ancestry jsonb := coalesce(s.options -> 'ancestry', '[]') || to_jsonb(s.task);
    v_depth integer := jsonb_array_length(v_ancestry);
    v_limit integer := coalesce((s.options -> 'max_tree_depth')::integer, 8);
begin
    if v_ancestry ? w.task and not w.options ? 'recursive' then
        perform _refuse(format(
            'task %s is among its own ancestors, %s: give the child the option recursive if that is meant',
            _quoted(w.task), v_ancestry), 'CO020');
    elsif v_depth > v_limit then
        perform _refuse(format(
            'a child of job %s would be at depth %s; the root''s max_tree_depth is %s', s.id, v_depth, v_limit),
            'CO021');
    end if;
    return jsonb_build_object(
        'parent', s.id, 'root', _root(s.id, s.options), 'depth', v_depth, 'path', _path(s.id, s.options),
        'ancestry', v_ancestry, 'spawn_key', p_key);
end $$;

create or replace function _last_page(p_path text, p_key text) returns _spawn
language plpgsql stable as $$
begin
    return (select _spawn from _spawn where path = p_path and key = p_key order by first_index desc limit 1);
end $$;

create or replace function _refuse_other_spawn(p_id bigint, p_key text, p_what text) returns void
language plpgsql as $$
begin
    perform _refuse(format(
        'job %s has already spawned under the key %s, with %s: a replay must spawn what the first run did',
        p_id, _quoted(p_key), p_what), 'CO022');
end $$;

create or replace function _refuse_if_stopped(p_id bigint) returns void
language plpgsql as $$
begin
    if _stop_requested(p_id) then
        perform _refuse(format('job %s was cancelled, and can spawn no more', p_id), 'CO023');
    end if;
end $$;

create or replace function spawn_many(
    id bigint, token bigint, key text, task text, args jsonb, resource text default null,
    options jsonb default null, first_index bigint default 0, is_last boolean default true,
    fingerprint text default null,
    out children bigint[], out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '30s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    s _lease := _make_replayable(_running_job(id, token));
    v_path text := _path(id, s.options);
    v_digest bytea;
    v_spawn _spawn;
    r _resource;
    w _waiting;
begin
    perform _check_name('key', key), _check_name('task', task), _check_args(args);
    v_digest := sha256(convert_to(coalesce((
        select jsonb_agg(_payload(each_job)) from jsonb_array_elements(args) each_job), '[]')::text, 'UTF8'));
    if first_index is null or is_last is null or (args = '[]' and not is_last) then
        perform _refuse('first_index and is_last must be given, and only a last page may be empty');
    end if;
    select * into v_spawn from _spawn where _spawn.path = v_path and _spawn.key = key and _spawn.first_index = first_index;
    details := jsonb_build_object('replayed', found);
    if found then
        if v_spawn.task <> task then
            perform _refuse_other_spawn(id, key, 'the task ' || _quoted(v_spawn.task));
        elsif (v_spawn.digest = v_digest or v_spawn.fingerprint = fingerprint) is not true
            or v_spawn.is_last <> is_last
        then
            perform _refuse_other_spawn(id, key, 'other arguments');
        end if;
        children := v_spawn.ids;
        return;
    end if;
    v_spawn := _last_page(v_path, key);
    if v_spawn.is_last or v_spawn.task <> task
        or first_index <> coalesce(v_spawn.first_index + cardinality(v_spawn.ids), 0)
    then
        perform _refuse_other_spawn(id, key, 'pages that this one does not continue');
    end if;
    perform _refuse_if_stopped(id);

    r := _find_resource(coalesce(resource, 'default'));
    if v_spawn.resource_id <> r.id then
        perform _refuse_other_spawn(id, key, 'another resource');
    end if;
    w := _new_request(r, task, _inherit(s, options));
    w.options := w.options || _lineage(s, key, w);
    if w.options ? 'depends_on' then
        perform _check_no_cycle(v_path, w.options -> 'depends_on');
    end if;
    children := _submit(r, w, args, null, null);
    insert into _spawn (path, key, first_index, resource_id, is_last, task, digest, ids, fingerprint)
    values (v_path, key, first_index, r.id, is_last, task, v_digest, children, left(fingerprint, 255));
    if children <> '{}' then  -- last, since the whole tree shares the budget's row
        perform _charge_tree(
            s.id, s.options, 'children/' || children[1], jsonb_build_object('children', cardinality(children)));
    end if;
end $$;
comment on function spawn_many is
'Spawns one page of children under a key of the running job, and returns their ids. A page that was
spawned before gives the same ids. Pages follow each other from first_index 0 up to the one that is_last.
A replay must give equal args or, where they hold generated values, the same fingerprint.';

create or replace function spawn(
    id bigint, token bigint, key text, task text, args jsonb default '{}', resource text default null,
    options jsonb default null, out child bigint, out details jsonb
) language plpgsql security definer set search_path from current as $$
begin
    select page.children[1], page.details into child, details
    from spawn_many(id, token, key, task, jsonb_build_array(coalesce(args, '{}')), resource, options) page;
end $$;
comment on function spawn is
'Spawns a child of the running job under a key, or returns the one that an earlier run spawned under it.';

create or replace function spawned(
    id bigint, token bigint, key text, task text default null,
    out children bigint, out is_whole boolean, out details jsonb
) language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan as $$
declare
    v_spawn _spawn := _last_page(_path(id, (_running_job(id, token)).options), key);
begin
    if v_spawn.task <> task then
        perform _refuse_other_spawn(id, key, 'the task ' || _quoted(v_spawn.task));
    end if;
    children := coalesce(v_spawn.first_index + cardinality(v_spawn.ids), 0);
    is_whole := coalesce(v_spawn.is_last, false);
    details := '{}';
end $$;
comment on function spawned is
'How many children the running job has under a key, and whether their last page is among them.';
