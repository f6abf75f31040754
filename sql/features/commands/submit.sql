-- Submitting one command: a job of the task 'shell', which `worker --shell` and `runner --shell` run.

-- `trusted` says that one of the installation's own users submitted it, whichever tenant it counts against.
-- Such a user has the worker's credentials anyway, so the command may inherit them.
create or replace function _submit_options() returns jsonb
language sql immutable as $$ select '{
    "submitted_by": {"type": "name"},
    "trusted": {"private": true}
}'::jsonb $$;

create or replace function _check_command(p_command text[], p_directory text, p_env jsonb, p_slots_variable text)
returns void language plpgsql as $$
declare
    v_name text;
    v_value jsonb;
begin
    if array_ndims(p_command) is distinct from 1 or coalesce(p_command[array_lower(p_command, 1)], '') = ''
        or array_position(p_command, null) is not null
    then
        perform _refuse('a command is a list of text: the program, and then its arguments');
    elsif not starts_with(p_directory, '/') then
        perform _refuse(format('a command''s directory must be absolute, and %s is not', _quoted(p_directory)));
    elsif jsonb_typeof(p_env) <> 'object' then
        perform _refuse('env must be a JSON object of variables and their values');
    elsif p_env ? p_slots_variable then
        perform _refuse(format('%s cannot hold both the slots and a value of its own', _quoted(p_slots_variable)));
    end if;
    for v_name, v_value in select * from jsonb_each(p_env) union all select p_slots_variable, '""' loop
        if v_name collate "C" !~ '^[A-Za-z_][A-Za-z0-9_]*$' then
            perform _refuse(format('%s is not the name of an environment variable', _quoted(v_name)));
        elsif jsonb_typeof(v_value) <> 'string' then
            perform _refuse(format('the value of the variable %s must be text', _quoted(v_name)));
        end if;
    end loop;
end $$;

create or replace function submit(
    resource text, command text[], directory text default null, env jsonb default null, name text default null,
    retries integer default null, slots_variable text default null, idempotency_key text default null,
    options jsonb default null, call_id uuid default null
) returns bigint language plpgsql security definer set search_path from current as $$
declare
    r _resource := _find_resource(resource);
    v_attempts bigint;
    w _waiting;
begin
    perform _check_command(command, directory, env, slots_variable);
    perform _check_name('name', name) where name is not null;
    w := _new_request(r, 'shell', options);
    v_attempts := w.options -> 'max_attempts';
    if w.options ? 'unique_key' then  -- a later enqueue could replace the arguments of a trusted job
        perform _refuse('a command takes no unique_key: give it an idempotency_key');
    elsif retries not between 0 and 1000000 then
        perform _refuse('retries must be from 0 to 1000000');
    elsif retries >= v_attempts then
        perform _refuse(format('max_attempts=%s leaves no room for %s retries', v_attempts, retries));
    elsif w.options #> '{metadata,name}' <> to_jsonb(name) then
        perform _refuse('the name is given twice: also in metadata');
    end if;
    retries := coalesce(retries, v_attempts - 1, 0);
    -- Only failures use up `retries`. The four attempts beyond them are for workers that are lost.
    w.options := jsonb_build_object('max_attempts', retries::bigint + 5, 'submitted_by',
        left(coalesce(nullif(current_setting('coordinator.actor', true), ''), _caller_role()), 255)) || w.options;
    if name is not null then
        w.options := w.options || jsonb_build_object(
            'metadata', coalesce(w.options -> 'metadata', '{}') || jsonb_build_object('name', name));
    end if;
    if (options ?| array['by_workspace', 'enqueued_by']) is not true then
        w.options := w.options || '{"trusted": true}';
    end if;
    w.args := jsonb_strip_nulls(jsonb_build_object(
        'command', command, 'directory', directory, 'env', nullif(env, '{}'), 'retries', retries,
        'slots_variable', slots_variable));
    perform _check_args(jsonb_build_array(w.args));
    return _submit_one(r, w, idempotency_key, call_id);
end $$;
comment on function submit is
    'Adds a job that runs one command, with its arguments as they are, and returns its id. A command that fails is run '
    'again `retries` times, and one whose worker is lost up to four times more.';
