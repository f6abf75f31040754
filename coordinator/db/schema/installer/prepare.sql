-- Wait for any other installer, create the schema, and make it the place where names resolve.
do $$
declare
    v_schema constant text := current_setting('coordinator.schema');
    v_namespace oid;
    v_owner name;
    v_stranger text;
begin
    perform set_config('search_path', format('%I, pg_temp', v_schema), true);
    perform pg_advisory_xact_lock(hashtextextended('coordinator installer ' || v_schema, 0));

    if current_setting('server_version_num')::integer < 150000 then
        raise exception 'PostgreSQL 15 or later is needed, and this is %',
            current_setting('server_version');
    end if;

    if current_setting('server_encoding') not in ('UTF8', 'SQL_ASCII') then
        raise exception 'the database has the encoding %, which cannot hold all text',
            current_setting('server_encoding')
            using hint = 'Use one made with: create database NAME template template0 encoding utf8';
    end if;

    select oid into v_namespace from pg_namespace where nspname = v_schema;
    select pg_get_userbyid(relowner) into v_owner
    from pg_class where relnamespace = v_namespace and relname = '_revision';
    if v_owner is not null then
        -- Functions run with their owner's rights, so a DBA's upgrade must not change the owner.
        perform set_config('role', v_owner, true);
        return;
    end if;

    -- Uninstalling drops the schema.
    select pg_describe_object(classid, objid, 0) into v_stranger
    from pg_depend
    where refclassid = 'pg_namespace'::regclass and refobjid = v_namespace and deptype = 'n'
    limit 1;
    if v_stranger is not null or v_schema = 'public' then
        raise exception 'coordinator needs a schema of its own, and this one %',
            coalesce('holds ' || v_stranger, 'is shared by everyone');
    end if;

    -- "if not exists" would demand the right to create schemas even when a DBA has made this one.
    if v_namespace is null then
        execute format('create schema %I', v_schema);
    elsif not has_schema_privilege(v_namespace, 'usage')
        or not has_schema_privilege(v_namespace, 'create') then
        raise insufficient_privilege using message = 'permission denied for schema ' || v_schema;
    end if;
end
$$;
