-- A function's text is read in its caller's session, where a backslash may be set to start an escape.
do $$
declare
    v_function regprocedure;
begin
    for v_function in
        select oid from pg_proc
        where pronamespace = _namespace() and prosecdef and oid <> all(current_setting('coordinator.strange_routines')::oid[])
    loop
        execute format('alter function %s set standard_conforming_strings = on', v_function);
    end loop;
end $$;
