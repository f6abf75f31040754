-- The rows that `migrate` left, to which the schema returns whenever a test flushes the database.

create table if not exists _test_baseline (name text primary key, rows text[] not null);

create or replace function _test_tables() returns setof text
language sql set search_path from current as $$
    select relname::text from pg_class
    where relnamespace = (select oid from pg_namespace where nspname = current_schema())
        and relkind in ('r', 'p') and not relispartition
        and relname not in ('_test_baseline', '_test_clock', '_revision', '_inventory', '_access')
$$;

create or replace function _test_keep_baseline() returns void
language plpgsql set search_path from current as $$
declare
    v_name text;
begin
    delete from _test_baseline;
    for v_name in select _test_tables() loop
        execute format('insert into _test_baseline select %L, array(select kept::text from %I kept)', v_name, v_name);
    end loop;
end $$;

-- Each half is one statement, so that foreign keys ask for no order.
create or replace function _test_reset() returns void
language plpgsql set search_path from current set lock_timeout = '10s' as $$
begin
    if not exists (select from _test_baseline) then
        return;
    end if;
    execute (
        select 'with ' || string_agg(format('%I as (delete from %I)', 'of' || name, name), ', ') || ' select'
        from _test_baseline);
    execute (
        select 'with ' || string_agg(format(
            '%1$I as (insert into %2$I overriding system value select (kept::%2$I).* from unnest(%3$L::text[]) kept)',
            'of' || name, name, rows), ', ') || ' select'
        from _test_baseline where rows <> '{}' and name <> '_change');
    update _test_clock set ahead = 0;
    delete from _change;  -- what the above has logged
end $$;
