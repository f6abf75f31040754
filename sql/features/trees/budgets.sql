-- The budget of a tree, and forgetting a tree once its history is gone.

create or replace function _tree_limits(p_given jsonb) returns jsonb
language sql immutable as $$
    select '{"calls": 100000, "retries": 10000, "children": 10000, "credits": null}' || coalesce(p_given, '{}')
$$;

create or replace function _check_tree_budget(p_given jsonb) returns void
language plpgsql as $$
declare
    v record;
begin
    for v in select * from jsonb_each(p_given) loop
        if not _tree_limits(null) ? v.key then
            perform _refuse(format(
                'tree_budget has calls, retries, children and credits, and no %s', _quoted(v.key)));
        elsif v.value <> 'null' and _option_fault('{"type": "number", "min": 0, "max": 1e15}', v.value) is not null then
            perform _refuse(format('tree_budget''s %s must be a number from 0 to 1e15, or null for no limit, not %s',
                v.key, left(v.value::text, 80)));
        end if;
    end loop;
end $$;

-- The root makes the budget, since it spawns or charges before any descendant can.
create or replace function _tree_budget(p_id bigint, p_options jsonb) returns _budget
language plpgsql as $$
begin
    return _root_budget(_root(p_id, p_options), _tree_limits(p_options -> 'tree_budget'));
end $$;

create or replace function _charge_tree(
    p_id bigint, p_options jsonb, p_reservation text, p_charges jsonb, p_up_to jsonb default null
) returns jsonb language plpgsql as $$
begin
    return _reserve(_tree_budget(p_id, p_options), p_options ->> 'tenant', p_reservation, p_charges, p_up_to, p_id);
end $$;

create or replace function charge_tree(
    id bigint, token bigint, reservation text, charges jsonb, up_to jsonb default null,
    out granted jsonb, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '30s'
set plan_cache_mode = force_generic_plan as $$
declare
    s _lease := _running_job(id, token);
begin
    perform _require_capability(s.options, 'budget.charge'), _check_name('reservation', reservation);
    if not s.options ? 'root' then
        s := _make_replayable(s);
    end if;
    granted := _charge_tree(id, s.options, id || '/' || md5(reservation), charges, up_to);
    details := '{}';
end $$;
comment on function charge_tree is
'Charges the budget of the running job''s tree, all kinds or none: up_to if that fits, else charges. The
same reservation from the same job gives the first grant again, and charges nothing.';

-- Runs under the ledger, where nothing may wait: it raises if the budget's row is taken.
create or replace function _try_charging_retry(w _waiting) returns void
language plpgsql set lock_timeout = '1ms' as $$
declare
    b _budget := _tree_budget(w.id, w.options);
begin
    perform from _budget where id = b.id for no key update nowait;
    perform _charge_tree(w.id, w.options, format('retry/%s/%s', w.id, w.attempt), '{"retries": 1}');
    perform _remember_job(w.id, w.options) where not w.options ? 'root';
end $$;

-- The job stays parked until a turn has charged its retry, or has found the budget spent.
create or replace function _charge_retry(r _resource, inout l _ledger, w _waiting)
language plpgsql as $$
begin
    begin
        perform _try_charging_retry(w);
    exception
        when lock_not_available then
            update _waiting set due_at = l.turn_at + interval '10 milliseconds' where id = w.id;
            return;
        when sqlstate 'CO010' then
            l := _withdraw(r, l, w, 'budget', format(
                E'it was not tried again: %s\n\n%s', sqlerrm, left((_last_attempt(w.id)).error, 15000)), 'failed');
            return;
    end;
    perform _note(w, -1);
    update _waiting set
        options = options || jsonb_build_object('retries_charged', spent),
        parked = case when ready_at > l.turn_at then 'time' end,
        due_at = case when ready_at > l.turn_at then ready_at end
    where id = w.id returning * into w;
    perform _note(w, 1);
end $$;

create or replace function _prune_trees(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_count integer := 0;
    v_replay _replay;
begin
    for v_replay in select * from _replay where check_at <= p_now order by check_at limit 500 for update skip locked loop
        v_count := v_count + 1;
        if _is_known(v_replay.id) or _has_live_descendants(v_replay.path) then
            update _replay set check_at = p_now + interval '1 day' where id = v_replay.id;
        elsif _retire_root_budget(v_replay.id) then
            delete from _spawn where path = v_replay.path;
            delete from _timer where id = v_replay.id;
            delete from _signal_wait where id = v_replay.id;
            delete from _replay where id = v_replay.id;
        end if;
    end loop;
    return v_count = 500;
end $$;

create or replace function set_tree_budget(id bigint, limits jsonb) returns void
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    v_options jsonb := (_whereabouts(id)).options;
    b _budget;
begin
    if v_options is null then
        perform _refuse(format('unknown request %s', id), 'CO008');
    elsif v_options ? 'root' then
        perform _refuse(format('job %s is not a root: the budget is that of job %s', id, v_options -> 'root'));
    elsif jsonb_typeof(limits) is distinct from 'object' then
        perform _refuse('limits must be a JSON object');
    end if;
    perform _check_tree_budget(limits), _remember_job(id, v_options);
    b := _lock_budget(_tree_budget(id, v_options));
    update _budget set limits = _budget.limits || limits where _budget.id = b.id;
end $$;
comment on function set_tree_budget is
'Changes the named limits of a root job''s budget, and keeps the others and what has been used. Jobs that
failed for want of budget can then be retried.';
