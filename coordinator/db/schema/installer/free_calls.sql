-- Undoes hold_calls.sql.
do $$
declare
    f record;
begin
    for f in
        select oid, prosrc, string_to_array(prosrc, '/* during an upgrade */') as parts from pg_proc
        where pronamespace = (select oid from pg_namespace where nspname = current_schema())
    loop
        if cardinality(f.parts) = 4 then
            execute replace(pg_get_functiondef(f.oid), f.prosrc, f.parts[1] || f.parts[3]);
        end if;
    end loop;
end
$$;
