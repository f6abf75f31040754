-- The number of the last revision installed. A client works with its own version or a later one.
create or replace function schema_version() returns integer
language sql stable security definer
set search_path from current
as $$
    select version_num::integer from _revision
$$;

comment on function schema_version is 'The version of the installed schema.';
