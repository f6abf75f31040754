-- Statistics on a queue are always wrong: a table that was empty when analysed holds a million rows
-- a minute later. Hot functions therefore keep one plan, and that plan uses indexes and nested loops.
-- Where a join could still start from the wrong side, `lateral (... offset 0)` or a ctid rules that out.
do $$
declare
    v_function regprocedure;
begin
    for v_function in
        select oid from pg_proc
        where pronamespace = _namespace()
            and 'plan_cache_mode=force_generic_plan' = any(proconfig)
            and oid <> all(current_setting('coordinator.strange_routines')::oid[])
    loop
        execute format(
            'alter function %s set enable_seqscan = off set enable_bitmapscan = off '
            'set enable_hashjoin = off set enable_mergejoin = off set enable_hashagg = off '
            'set enable_memoize = off set jit = off', v_function);
    end loop;
end $$;
