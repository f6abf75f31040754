-- The four standard roles. Roles belong to the whole server, so each installation needs names of its
-- own: otherwise whoever may use one installation may use them all.

create or replace function _levels() returns text[]
language sql immutable return '{reader,payloads,worker,admin}'::text[];

-- A DBA's word that this database is meant to have the same roles as others.
create or replace function _shares_roles() returns boolean
language sql stable return coalesce(nullif(current_setting('coordinator.shared_roles', true), ''), 'off')::boolean;

-- Where else a role has rights. Of another database, only that much can be seen.
create or replace view _roles_elsewhere as
select pg_get_userbyid(pg_shdepend.refobjid) as role,
    case when pg_database.datname = current_database() then 'schema ' || pg_shdepend.objid::regnamespace
        else 'database ' || quote_ident(pg_database.datname) end as place
from pg_shdepend join pg_database on pg_database.oid = pg_shdepend.dbid
where pg_shdepend.classid = 'pg_namespace'::regclass and pg_shdepend.refclassid = 'pg_authid'::regclass
    and not _shares_roles()
    and (pg_database.datname <> current_database() or exists (
        select from pg_class where relnamespace = pg_shdepend.objid and relname = '_access'
            and oid <> '_access'::regclass));

create or replace view _standard_roles as
select role, level, role in (select rolname from pg_roles) as created,
    role in (select role from _roles_elsewhere) as shared
from _access where role ~ ('^coordinator_(.+_)?' || level || '$');

-- A role's comment. It outlives the database, so one that is made again finds its roles.
create or replace function _role_comment() returns text
language sql stable as $$
    select format('For coordinator in schema %I of database %I.', current_schema(), current_database())
$$;

-- How the names of the roles start, by preference: the first is that of a server's first installation.
create or replace function _role_prefix(p_choice integer) returns text
language sql stable as $$
    select 'coordinator_' || case
        when p_choice = 1 then plain
        when p_choice = 2 and plain || current_database() ~ '^[a-z0-9_]{1,42}$' then plain || current_database() || '_'
        else left(encode(sha256(convert_to(_role_comment() || p_choice, 'UTF8')), 'hex'), 12) || '_' end
    from (select case
        when current_schema() = 'coordinator' then ''
        when current_schema() ~ '^[a-z0-9_]{1,40}$' then current_schema() || '_'
        else left(encode(sha256(convert_to(current_schema(), 'UTF8')), 'hex'), 12) || '_' end) of_schema (plain)
$$;

-- The prefix of roles that would let nobody in who was given them for something else. Roles with the
-- first names and no comment of ours are taken as a DBA's preparation.
create or replace function _free_role_prefix() returns text
language sql stable as $$
    select prefix
    from generate_series(1, case when _shares_roles() then 1 else 20 end) choice
    cross join _role_prefix(choice) prefix
    cross join unnest(_levels()) wanted
    left join pg_roles on pg_roles.rolname = prefix || wanted
    cross join shobj_description(pg_roles.oid, 'pg_authid') note
    group by choice, prefix
    having _shares_roles() or bool_and(pg_roles.oid is null or pg_roles.rolname not in (
        select role from _roles_elsewhere) and (
        note is not distinct from _role_comment()
        or pg_roles.rolname in (select role from _access)
        or choice = 1 and coalesce(note, '') !~ '^For coordinator in '
        or not pg_roles.rolcanlogin and not exists (
            select from pg_auth_members where roleid = pg_roles.oid and pg_get_userbyid(member) <> current_user)))
    order by bool_or(note is not distinct from _role_comment()) desc, choice
    limit 1
$$;

-- For a fresh installation. Whatever this role may not do is left for missing_roles() to report.
-- Installers in other databases share no advisory lock with this one, but a role's name and its
-- comment each make them wait. So take those, and then see whether the choice still stands.
create or replace function _create_roles() returns void
language plpgsql set lock_timeout = '30s' as $$
declare
    v_prefix text;
    v_level text;
    v_note text;
begin
    loop
        v_prefix := _free_role_prefix();
        begin
            foreach v_level in array _levels() loop
                begin
                    select shobj_description(oid, 'pg_authid') into v_note from pg_roles where rolname = v_prefix || v_level;
                    if not found then
                        execute format('create role %I nologin', v_prefix || v_level);
                    end if;
                    if not _shares_roles() then
                        execute format('comment on role %I is %L', v_prefix || v_level,
                            case when v_note !~ '^For coordinator in ' then v_note else _role_comment() end);
                    end if;
                exception when insufficient_privilege then
                    null;
                end;
            end loop;
            exit when v_prefix = _free_role_prefix();
            raise duplicate_object;
        exception when duplicate_object or unique_violation then
            null;
        end;
    end loop;
    insert into _access select rolname, level from unnest(_levels()) level join pg_roles on rolname = v_prefix || level;
    if found and v_prefix <> _role_prefix(1) then
        raise info 'the usual roles belong to another installation, so this one has %',
            (select string_agg(role, ', ') from standard_roles());
    end if;
end $$;

create or replace function standard_roles() returns table (level text, role text, usual boolean)
language sql stable security definer set search_path from current as $$
    select level, role::text, role = _role_prefix(1) || level from _standard_roles where created
    order by array_position(_levels(), level), role
$$;

-- After a restore without the roles, the names are those that the dump had.
create or replace function missing_roles() returns setof text
language sql stable security definer set search_path from current as $$
    select statement
    from unnest(_levels()) with ordinality wanted (level, place),
        coalesce((select min(role::text) from _standard_roles standard where standard.level = wanted.level and not created),
            _free_role_prefix() || level) role,
        unnest(array[
            case when to_regrole(quote_ident(role)) is null then
                format('create role %1$I nologin; comment on role %1$I is %2$L;', role, _role_comment()) end,
            format('select %I.grant_access(%L, %L);', current_schema(), role, level)]) with ordinality steps (statement, step)
    where statement is not null
        and not exists (select from _standard_roles standard where standard.level = wanted.level and created and not shared)
    order by place, step
$$;

comment on function standard_roles is
    'The names of this installation''s standard roles. `usual` is false if another installation had the usual name.';
comment on function missing_roles is
    'The statements with which a DBA can set up the standard roles that the installer could not create, or '
    'roles of its own for an installation that shares them with another.';
