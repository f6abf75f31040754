-- Tell what we made from what others have put in the schema, as a login of the schema's name does
-- without meaning to. The list holds names, since those survive a dump and a restore.
do $$
begin
    if to_regclass('_inventory') is null then
        create table _inventory (name text primary key);
        insert into _inventory
        select unnest(array['table _inventory', 'table constraint _inventory._inventory_pkey', 'view _contents'])
        union all
        select string_to_table(current_setting('coordinator.format_1'), E'\n');
    end if;
end
$$;

-- Everything in the schema or attached to one of its tables. What is only a part of another object,
-- as a partition is, goes with that one.
create or replace view _contents as
with here as (select relnamespace as oid from pg_class where oid = '_inventory'::regclass),
found as (
    select classid, objid from pg_depend
    where refclassid = 'pg_namespace'::regclass and refobjid = (table here) and deptype = 'n'
    union
    select d.classid, d.objid from pg_class c
    join pg_depend d on d.refclassid = 'pg_class'::regclass and d.refobjid = c.oid and d.deptype = 'a'
    where c.relnamespace = (table here)
        and d.classid = any('{pg_class, pg_constraint, pg_trigger, pg_policy, pg_rewrite}'::regclass[])),
named as materialized (
    select f.classid, f.objid, a.type || ' ' || case f.classid
        when 'pg_type'::regclass then (select typname::text from pg_type where oid = f.objid)
        when 'pg_proc'::regclass then a.object_names[2] || '(' || array_to_string(array(
            select (  -- not an array type's own name, which depends on the order of creation
                select coalesce((select typname || '[]' from pg_type where oid = t.typelem and typarray = t.oid), typname)
                from pg_type t where t.oid = argument.type)
            from pg_proc p, unnest(p.proargtypes) with ordinality argument (type, place)
            where p.oid = f.objid order by place), ', ') || ')'
        else coalesce(nullif(array_to_string(a.object_names[2:], '.'), ''), a.object_names[1])
    end collate "default" as name
    from (
        select * from found f
        where not exists (
                select from pg_depend part
                where (part.classid, part.objid, part.objsubid) = (f.classid, f.objid, 0) and deptype in ('i', 'P')
                offset 0)
            and not exists (select from pg_class where (tableoid, oid) = (f.classid, f.objid) and relispartition)
            and not exists (
                select from pg_constraint
                where (tableoid, oid) = (f.classid, f.objid) and (contype = 'n' or not conislocal))
        offset 0) f,
        pg_identify_object_as_address(f.classid, f.objid, 0) a)
select classid, objid, name, name in (table _inventory) as ours,
    -- The transaction that last defined it, for the kinds that "create or replace" can overwrite.
    case classid
        when 'pg_proc'::regclass then (select xmin from pg_proc where oid = objid)
        when 'pg_trigger'::regclass then (select xmin from pg_trigger where oid = objid)
        when 'pg_class'::regclass then (select xmin from pg_rewrite where ev_class = objid and rulename = '_RETURN')
    end::text as defined_by
from named where name is not null;

do $$
begin
    perform
        set_config('coordinator.strangers', coalesce(jsonb_agg(c), '[]')::text, true),
        set_config('coordinator.strange_routines',
            coalesce(array_agg(objid) filter (where classid = 'pg_proc'::regclass), '{}')::text, true)
    from _contents c where not ours;
end
$$;
