-- A script fits one starting point. On any other it changes nothing.
do $$
declare
    v_expected constant integer := current_setting('coordinator.from_version');
    v_found integer := 0;
begin
    if to_regclass('_revision') is not null then
        select version_num into v_found from _revision;
    end if;
    if v_found <> v_expected then
        raise exception 'this script starts from version %, and the schema is at version %',
            v_expected, v_found
            using hint = format('Print the right one with: coordinator db sql --from %s', v_found);
    end if;
end
$$;
