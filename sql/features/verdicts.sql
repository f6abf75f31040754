-- Whether an outcome will be its job's last. A worker asks before it reports one, while it still has
-- the exception, so that it can tell its hooks and its log.

-- Charges the retry to the job's tree now, under the id by which _try_charging_retry will find it
-- paid. Of several jobs that fail together, only those that get the last retries may count on one.
create or replace function _tree_allows_retry(s _lease) returns boolean
language plpgsql as $$
begin
    perform _remember_job(s.id, s.options) where not s.options ? 'root';
    perform _charge_tree(s.id, s.options, format('retry/%s/%s', s.id, s.attempt + 1), '{"retries": 1}');
    return true;
exception when sqlstate 'CO010' then
    return false;
end $$;

create or replace function judge_attempt(
    id bigint, token bigint, outcome jsonb, out state text, out cause text, out final boolean, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s'
set plan_cache_mode = force_generic_plan as $$
#variable_conflict use_variable
declare
    s _lease := (select _lease from _lease where _lease.id = id and _lease.token = token);
    v_ending _ending := jsonb_populate_record(null::_ending, outcome || jsonb_build_object('id', id, 'token', token));
begin
    details := '{}';
    if s.id is null then
        select h.state, h.cause, h.retry_at is null into state, cause, final from _attempts_of(id) h where h.token = token;
        return;
    end if;
    v_ending := (_apply_marks(array[_checked_ending(v_ending)]))[1];
    state := v_ending.state;
    cause := v_ending.cause;
    final := state = 'completed' or _retry_at(s, v_ending, _now()) is null;
    if not final and v_ending.spend is not false and s.options ?| array['root', 'tree_budget'] then
        final := not _tree_allows_retry(s);
    end if;
end $$;
comment on function judge_attempt is
'How an attempt ends if its holder now reports this outcome, which has the keys of an element of exchange''s
`finished`: its state, its cause, and whether it is final. For a lease that has ended, how that did.';
