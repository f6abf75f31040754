-- Runs with its caller's rights, by which the view shows or hides payloads.
create or replace function history_of(variadic ids bigint[]) returns setof history
language plpgsql stable set search_path from current set plan_cache_mode = force_custom_plan rows 1 as $$
declare
    v_times timestamptz[] := attempt_times(ids);
begin
    return query select * from history where history.id = any(ids) and history.finished_at = any(v_times)
    order by history.id, history.attempt;
end $$;
comment on function history_of is
    'These requests'' rows of the view history. It locks only the days that hold them, however many there are.';
