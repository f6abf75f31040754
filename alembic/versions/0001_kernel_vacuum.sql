-- Hot tables turn over many times a minute, so autovacuum visits them whenever it comes round. A
-- threshold would let the small ones swell: an update that finds its page full takes a new page and
-- leaves just one dead row, and no page is used again before a vacuum. Truncating their empty tails
-- would take a lock that stalls admission.
do $$
declare
    v_table text;
begin
    foreach v_table in array array[
        '_ledger', '_waiting', '_arrival', '_lane', '_lease', '_mark', '_worker', '_tenant', '_host',
        '_hold', '_claim', '_bucket', '_permit', '_permit_wait', '_budget', '_account', '_correction',
        '_budget_waiter', '_model_host', '_model', '_memory_claim', '_memory_use', '_mail',
        '_dependency']
    loop
        execute format(
            'alter table %I set (autovacuum_vacuum_scale_factor = 0.01, '
            'autovacuum_vacuum_threshold = 0, autovacuum_vacuum_cost_delay = 0, '
            'vacuum_truncate = false)', v_table);
    end loop;
end $$;
