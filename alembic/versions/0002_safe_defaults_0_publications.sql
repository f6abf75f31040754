-- A published table takes no update or delete without a replica identity, and these have no key.
-- This file sorts first, so that the others may change rows.
do $$
declare
    v_table regclass;
begin
    for v_table in
        select unnest('{_arrival, _correction, _history}'::regclass[])
        union all
        select inhrelid from pg_inherits where inhparent = '_history'::regclass
    loop
        execute format('alter table %s replica identity full', v_table);
    end loop;
end $$;
