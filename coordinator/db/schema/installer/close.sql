-- Record what is ours now, and say who may use it.
do $$
declare
    v_now constant _contents[] := array(select c from _contents c);
    v_before constant _contents[] := array(
        select c from jsonb_populate_recordset(null::_contents, current_setting('coordinator.strangers')::jsonb) c);
    v_harmed text;
begin
    select string_agg(name, ', ' order by name) into v_harmed from (
        select name, objid, defined_by from unnest(v_before)
        except
        select name, objid, defined_by from unnest(v_now)) harmed;
    if v_harmed is not null then
        raise dependent_objects_still_exist using
            message = 'this would drop or replace objects that coordinator did not make',
            detail = v_harmed,
            hint = 'Rename them, or move them to another schema.';
    end if;
    delete from _inventory;
    insert into _inventory select name from unnest(v_now) except select name from unnest(v_before);

    -- PostgreSQL opens each new function to everyone, and ours run with their owner's rights.
    execute format('revoke all on routine %s from public', (
        select string_agg(objid::regprocedure::text, ', ') from unnest(v_now)
        where classid = 'pg_proc'::regclass and name in (table _inventory)));
    if to_regproc('_set_up_access') is not null then
        perform _set_up_access();
    end if;
end
$$;
