-- PostgreSQL opens each new function to everyone, and ours run with their owner's rights.
do $$
declare
    v_helper regprocedure;
begin
    execute format('revoke all on all routines in schema %I from public', current_schema());

    -- A view's functions are checked against its reader, so a grant on the view would not be
    -- enough. Open those that run with the caller's own rights, which gives nothing away.
    for v_helper in
        with recursive used(classid, objid) as (
            select 'pg_rewrite'::regclass::oid, r.oid
            from pg_rewrite r
            join pg_class c on c.oid = r.ev_class
            join pg_namespace n on n.oid = c.relnamespace and n.nspname = current_schema()
            union
            select d.refclassid, p.oid
            from used
            join pg_depend d using (classid, objid)
            join pg_proc p on (d.refclassid, d.refobjid) = (p.tableoid, p.oid) and not p.prosecdef
            join pg_namespace n on n.oid = p.pronamespace and n.nspname = current_schema()
        )
        select objid from used where classid = 'pg_proc'::regclass
    loop
        execute format('grant execute on function %s to public', v_helper);
    end loop;
end
$$;
