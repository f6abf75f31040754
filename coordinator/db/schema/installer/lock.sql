-- Stop clients where they come in. One that was stopped further on would hold what the upgrade needs next.
lock table _revision;
do $$
declare
    v_view regclass;
begin
    for v_view in
        select oid from pg_class
        where relkind = 'v' and pg_get_userbyid(relowner) = current_user
            and (reloptions::text ~ 'check_option') is not true
            and relnamespace = (select oid from pg_namespace where nspname = current_schema())
    loop
        -- This changes nothing. LOCK would also take the view's tables, in the wrong order.
        execute format('alter view %s reset (check_option)', v_view);
    end loop;
end
$$;
