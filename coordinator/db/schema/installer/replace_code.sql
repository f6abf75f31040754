-- Install the functions and views in coordinator.code over an earlier release's.
--
-- "create or replace" leaves a function's old signature behind, and refuses a new result type or
-- argument name. Dropping every function would take users' views and grants along. So rehearse
-- the installation to learn the new signatures, undo that, and retire only those that differ.
do $$
declare
    v_code constant text := current_setting('coordinator.code');
    v_namespace constant oid := (select oid from pg_namespace where nspname = current_schema());
    v_describe constant text := $query$
        select coalesce(jsonb_agg(jsonb_build_object(
            'id', oid,
            'name', proname,
            'signature', format('%s %I(%s) %s', prokind, proname,
                pg_get_function_identity_arguments(oid), pg_get_function_result(oid)),
            'defaults', pronargdefaults)), '[]')
        from pg_proc
        where pronamespace = $1 and oid <> all(current_setting('coordinator.strange_routines')::oid[])
    $query$;
    v_old jsonb;
    v_new jsonb;
    v_retired oid[] := '{}';
    v_row record;
    v_detail text;
begin
    execute v_describe into v_old using v_namespace;

    begin
        for v_row in select * from jsonb_to_recordset(v_old) as o(id oid) loop
            execute format('alter routine %s rename to %I',
                v_row.id::regprocedure, '_retired_' || v_row.id);
        end loop;
        execute v_code;
        execute v_describe into v_new using v_namespace;
        raise sqlstate 'UNDO1';
    exception when sqlstate 'UNDO1' then
        null;
    end;

    -- Renamed, not yet dropped: our own views and triggers use them until they are replaced.
    for v_row in
        select o.id
        from jsonb_to_recordset(v_old) as o(id oid, signature text, defaults integer)
        where not exists (
            select from jsonb_to_recordset(v_new) as n(signature text, defaults integer)
            where n.signature = o.signature and n.defaults >= o.defaults)
    loop
        execute format('alter routine %s rename to %I',
            v_row.id::regprocedure, '_retired_' || v_row.id);
        v_retired := v_retired || v_row.id;
    end loop;

    execute v_code;

    -- Whoever could call a retired function can call its successor of the same name.
    for v_row in
        select successor.oid::regprocedure as routine, acl.grantee::regrole, acl.is_grantable
        from jsonb_to_recordset(v_old) as o(id oid, name name)
        join pg_proc retired on retired.oid = o.id and retired.oid = any (v_retired)
        cross join aclexplode(retired.proacl) as acl
        join pg_proc successor on successor.pronamespace = v_namespace and successor.proname = o.name
        where acl.grantee not in (0, retired.proowner)
            and successor.oid not in (select id from jsonb_to_recordset(v_old) as kept(id oid))
            and successor.oid <> all(current_setting('coordinator.strange_routines')::oid[])
    loop
        execute format('grant execute on routine %s to %s %s', v_row.routine, v_row.grantee,
            case when v_row.is_grantable then 'with grant option' end);
    end loop;

    if v_retired <> '{}' then
        begin
            execute 'drop routine ' || array_to_string(v_retired::regprocedure[], ', ');
        exception when dependent_objects_still_exist then
            get stacked diagnostics v_detail = pg_exception_detail;
            for v_row in select * from jsonb_to_recordset(v_old) as o(id oid, name name) loop
                v_detail := replace(v_detail, '_retired_' || v_row.id || '(', v_row.name || '(');
            end loop;
            raise dependent_objects_still_exist using
                message = 'other objects use a function whose signature changes',
                detail = v_detail,
                hint = 'Drop them, upgrade, and create them again.';
        end;
    end if;
end
$$;
