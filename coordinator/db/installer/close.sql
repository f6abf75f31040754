-- PostgreSQL opens each new function to everyone, and ours run with their owner's rights.
do $$
begin
    execute format('revoke all on all routines in schema %I from public', current_schema());
end
$$;
