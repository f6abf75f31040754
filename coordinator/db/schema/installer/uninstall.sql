-- Drop the schema, unless the cascade would reach an object that we did not make. A partition takes
-- up to 20 locks, and the server has only some thousands. So while there are many, drop just the
-- oldest, and be run again.
do $$
declare
    v_at_once constant integer := 30;
    v_strangers text[];
    v_outsiders text;
    v_partitions regclass[];
begin
    v_strangers := array(select name from _contents where not ours order by name ~ 'constraint|index|trigger', name);
    if v_strangers <> '{}' then
        raise dependent_objects_still_exist using
            message = 'it holds objects that coordinator did not make',
            detail = array_to_string(v_strangers[:20], ', ')
                || coalesce(' and ' || nullif(greatest(cardinality(v_strangers) - 20, 0), 0) || ' more', ''),
            hint = 'Move them, as with "alter table NAME set schema public", or drop them.';
    end if;

    with recursive doomed(classid, objid) as (
        select 'pg_namespace'::regclass::oid, oid from pg_namespace where nspname = current_schema()
        union
        select d.classid, d.objid
        from pg_depend d
        join doomed on (d.refclassid, d.refobjid) = (doomed.classid, doomed.objid)
    )
    select string_agg(distinct o.type || ' ' || o.identity, ', ') into v_outsiders
    from doomed, pg_identify_object(classid, objid, 0) as o,
        pg_identify_object_as_address(classid, objid, 0) as address
    -- Rules, triggers and defaults have no schema, but their address starts with their table's.
    where coalesce(o.schema, quote_ident(address.object_names[1]))
            not in (quote_ident(current_schema()), 'pg_toast')
        and classid not in ('pg_default_acl'::regclass, 'pg_publication_namespace'::regclass)
        and o.identity not like '"RI\_ConstraintTrigger%';
    if v_outsiders is not null then
        raise dependent_objects_still_exist using
            message = 'objects outside the schema depend on it',
            detail = v_outsiders,
            hint = 'Drop them first.';
    end if;

    -- Whatever would stop the last round must stop the first, while nothing is lost.
    set local role to default;  -- the schema's owner may not be that of its tables
    if not pg_has_role((select nspowner from pg_namespace where nspname = current_schema()), 'usage') then
        raise insufficient_privilege using message = 'must be owner of schema ' || current_schema();
    end if;
    execute 'lock table ' || (
        select string_agg(format('only %I', relname), ', ' order by oid) from pg_class
        where relnamespace = quote_ident(current_schema())::regnamespace and relkind in ('r', 'p') and not relispartition);

    v_partitions := array(
        select oid from pg_class
        where relnamespace = quote_ident(current_schema())::regnamespace and relkind = 'r' and relispartition
        order by relname);
    if cardinality(v_partitions) > 2 * v_at_once then
        execute 'drop table ' || array_to_string(v_partitions[:v_at_once], ', ');
    else
        execute format('drop schema %I cascade', current_schema());
    end if;
end
$$;
