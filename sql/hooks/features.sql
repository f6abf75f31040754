-- The kernel's only way to a feature: what happens to a request, in the order of its life.

create or replace function _feature_options() returns jsonb
language plpgsql immutable as $$
begin
    return _workspaces_options() || _authority_options() || _batches_options() || _submit_options() || _releases_options()
        || _trees_options() || _on_failure_options() || _token_budgets_options();
end $$;

-- Checked options that switch a gate on, in their final form.
create or replace function _on_options(p_options jsonb) returns jsonb
language plpgsql as $$
begin
    if p_options ? 'debounce' then
        p_options := _debounced(p_options);
    end if;
    if p_options ? 'labels' then  -- a runner job always belongs to a workspace
        return '{"tenant": "default"}' || p_options
            || jsonb_build_object('labels', _checked_labels(p_options -> 'labels'));
    end if;
    return p_options;
end $$;

-- A new request's options, checked.
create or replace function _on_request(r _resource, p_kind text, p_options jsonb) returns jsonb
language plpgsql as $$
begin
    p_options := _checked_options(p_kind, case when p_options ? 'release' then _trim_release(p_options)
        else p_options end);
    if p_options ? 'model' then
        p_options := _with_model(p_options);
    end if;
    if p_options ? 'devices' then
        p_options := _with_weight_of_devices(r, p_options);
    end if;
    if 'time_limits' = any(r.gates) or p_options ? 'also' then
        p_options := _with_time_limit(r, p_kind, p_options);
    end if;
    if p_options ? 'by_workspace' then
        p_options := _within_workspace(p_options);
    end if;
    -- After that check: a token's budget need not have been given to its workspace.
    if p_options ?| '{by_token,with_tokens}' then
        p_options := _with_token_budgets(p_options);
    end if;
    return p_options;
end $$;

-- Its row, before it is stored. A feature may park it.
create or replace function _on_arriving(inout w _waiting)
language plpgsql as $$
begin
    if w.options ?| '{depends_on,on_dependency_failure,tree_budget}' then
        w := _check_ties(w);
    end if;
    if w.options ? 'serial_key' then
        w := _in_line(w);
    end if;
end $$;

-- The id of the request that stands for a new one with a gate of its own: w.id, unless an earlier one does.
create or replace function _stand_in(r _resource, w _waiting) returns bigint
language plpgsql as $$
declare
    v_id bigint := case when w.options ? 'unique_key' then _claim_unique(r, w) else w.id end;
begin
    if v_id <> w.id and w.options ?& '{debounce,by_token}' then
        perform _check_merge_charged(w, v_id);
    end if;
    return v_id;
end $$;

-- Such requests are about to be stored together, or as children.
create or replace function _on_submitting_many(w _waiting) returns void
language plpgsql as $$
begin
    if w.options ? 'unique_key' then
        perform _refuse('a unique_key is for a job that is enqueued alone, and not for many at once or for a child');
    elsif w.options ?& '{serial_key,path}' then
        perform _check_ancestors_keys(w);
    end if;
end $$;

-- Requests that _on_arriving parked have been stored.
create or replace function _on_parked(w _waiting, p_ids bigint[]) returns void
language plpgsql as $$
begin
    if w.options ? 'depends_on' then
        perform _link_dependencies(w, p_ids);
    end if;
end $$;

-- A request with a gate of its own has entered _waiting, or its lane.
create or replace function _on_queued(w _waiting) returns void
language plpgsql as $$
begin
    if w.options ? 'labels' then
        perform _announce_demand(w.resource_id, w.options);
    end if;
end $$;

-- A turn has read the notes of such requests, or one that stands for no request.
create or replace function _on_folded(r _resource, inout l _ledger, p_shape jsonb)
language plpgsql as $$
begin
    if p_shape ? 'worker_on' then
        perform _add_host(r, p_shape ->> 'worker_on');
    elsif not l.placed and p_shape ?| _switches('placement') then
        l := _start_placing(l);
    end if;
    if p_shape ? 'labels' then  -- no worker will call in when it is due
        perform _attend_to_runners(r.id);
    end if;
end $$;

-- Whether a note that stands for no request still asks for a turn.
create or replace function _has_letters(p_resource_id bigint) returns boolean
language plpgsql stable as $$
begin
    return exists (select from _mail where resource_id = p_resource_id);
end $$;

-- A worker registers. Returns its options.
create or replace function _on_worker(p_options jsonb, p_tasks jsonb) returns jsonb
language plpgsql as $$
begin
    p_options := _with_batch(_with_release_state(p_options), p_tasks);
    perform _fire_schedules(_now());  -- a worker that leaves once the queue is empty never calls maintain
    return p_options;
end $$;

-- A holder reports that its provider refused it.
create or replace function _on_backpressure(p_ending _ending) returns _ending
language plpgsql as $$
begin
    return _backpressure_ending(p_ending);
end $$;

-- Whether such an attempt got something done all the same.
create or replace function _made_progress(p_id bigint, p_attempt bigint) returns boolean
language plpgsql stable as $$
begin
    return _recorded_work(p_id, p_attempt);
end $$;

-- The options in the history of an attempt that did not complete. p_declared is its worker's for the task.
create or replace function _options_to_keep(p_options jsonb, p_declared jsonb) returns jsonb
language plpgsql immutable as $$
begin
    return _with_declared_handler(p_options, p_declared);
end $$;

-- Locked leases, some with marks, are about to end. One whose resource_id is made null does not.
create or replace function _on_ending(r _resource, p_endings _ending[]) returns _ending[]
language plpgsql as $$
begin
    return case when 'placement' = any(r.gates) then _review_gangs(r, p_endings) else p_endings end;
end $$;

-- The lease that is part of this job and holds this token, if any.
create or replace function _part_with_token(p_id bigint, p_token bigint) returns bigint
language plpgsql stable as $$
begin
    return _member_with(p_id, p_token);
end $$;

-- A job is back in _waiting after the attempt h. A feature may park it.
create or replace function _on_requeued(inout w _waiting, h _history, p_now timestamptz)
language plpgsql as $$
begin
    if h.state = 'suspended' or h.options ?| array['depends_on', 'root', 'tree_budget'] then
        w := _park_again(w, h, p_now);
    end if;
    if h.retry_at is null and h.options ? 'serial_key' then
        w := _back_in_line(w);
    end if;
end $$;

-- A job has ended for good without completing.
create or replace function _on_ended(inout l _ledger, h _history)
language plpgsql as $$
begin
    l := _after_unfinished(l, h);
    if h.options ? 'on_failure' and not h.options ? 'part_of' then
        l := _report_failure(l, h);
    end if;
end $$;

-- Attempts have ended, and their marks are about to be cleared.
create or replace function _on_marks(inout l _ledger, p_ids bigint[], p_retried bigint[])
language plpgsql as $$
begin
    l := _answer_marks(l, p_ids, p_retried);
    if l.placed then
        l := _end_gangs(l, p_ids);
    end if;
end $$;

-- cancel() starts, and holds no lock yet.
create or replace function _on_cancelling(p_id bigint) returns void
language plpgsql as $$
begin
    perform _lock_for_cancelling(array[p_id]);
end $$;

-- A running request has been told to stop.
create or replace function _on_stopping(inout l _ledger, s _lease)
language plpgsql as $$
begin
    l := _cancel_descendants(l, s.id, s.options, _cancelled_by(s.id, s.resource_id, s.options));
end $$;

-- cancel() ends. If the request had ended before, h is its last attempt: returns whether that left anything to cancel.
create or replace function _on_cancelled(p_id bigint, h _history) returns boolean
language plpgsql as $$
declare
    v_found boolean;
begin
    v_found := _cancel_orphans(h);
    perform _stop_descendants(path) from _replay where id = p_id;
    return v_found;
end $$;

-- retry() starts, and holds no lock yet.
create or replace function _on_retrying(p_id bigint) returns void
language plpgsql as $$
begin
    perform _hold_history(p_id), _hold_payloads();
    perform _refuse_if_erased(p_id, (_last_attempt(p_id)).options, 'cannot be retried');
end $$;

create or replace function _on_retried(inout l _ledger, h _history)
language plpgsql as $$
begin
    perform _check_still_declared(h), _reopen_wait(h.id);
    l := _after_retry(l, h);
end $$;

-- The due_at of a job that a feature parked has come.
create or replace function _on_parked_due(r _resource, inout l _ledger, w _waiting)
language plpgsql as $$
begin
    l := _review(r, l, w);
end $$;

-- The ledger's due_at has come.
create or replace function _on_due(r _resource, inout l _ledger)
language plpgsql as $$
begin
    l := _read_mail(r, l);
end $$;

-- The ledger has its next due_at, which may be brought forward.
create or replace function _on_next_due(inout l _ledger)
language plpgsql as $$
begin
    l := _keep_mail_due(_attend_to_holds(l));
end $$;

-- Returns whether work is left for the next round.
create or replace function _prune_features(p_now timestamptz) returns boolean
language plpgsql as $$
begin
    return true = any(array[
        _prune_dead_tokens(p_now), _prune_steps(p_now), _prune_receipts(p_now), _prune_trees(p_now), _prune_output(p_now),
        _prune_signals(p_now), _prune_releases(p_now), _prune_attempt_tokens(p_now), _maintain_fleet(p_now)]);
end $$;
