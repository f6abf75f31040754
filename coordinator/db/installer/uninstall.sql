-- Drop the schema, unless the cascade would reach an object outside it.
do $$
declare
    v_outsiders text;
begin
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
    execute format('drop schema %I cascade', current_schema());
end
$$;
