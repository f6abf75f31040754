-- Last, so that the grants cover everything.
do $$
begin
    if obj_description('_revision'::regclass, 'pg_class') is null then  -- the installer sets it last
        perform _create_roles();
    end if;
    perform _apply_access();
end $$;
