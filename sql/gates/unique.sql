-- The gate of unique keys: while a job has yet to start, an enqueue with its key is merged into it.
--
-- The enqueue may be part of a long transaction, and the job may start before that commits. So it locks
-- nothing of the job, and only appends a row to _merge. The first turn that sees the row knows that the
-- transaction has committed: if the job still waits it will see those writes, and otherwise another follows.

create or replace function _unique_options() returns jsonb
language sql immutable as $$ select '{
    "unique_key":   {"type": "name", "only": "job", "gate": "unique"},
    "debounce":     {"type": "seconds", "only": "job", "gate": "unique", "min": 0},
    "max_debounce": {"type": "seconds", "only": "job", "gate": "unique", "min": 0}
}'::jsonb $$;

create or replace function _unique_check(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
begin
    if p_options ? 'max_debounce' and not p_options ? 'debounce' then
        perform _refuse('max_debounce needs a debounce');
    elsif not p_options ? 'unique_key' then
        perform _refuse('debounce needs a unique_key, which says which enqueues are the same');
    elsif p_options -> 'max_debounce' < p_options -> 'debounce' then
        perform _refuse(format('max_debounce is %s s, which is less than the debounce of %s s',
            p_options -> 'max_debounce', p_options -> 'debounce'));
    elsif p_options ? 'depends_on' then
        perform _refuse('a job with a unique_key cannot have depends_on, which a merged enqueue would lose');
    end if;
end $$;

-- Debouncing starts as a delay.
create or replace function _debounced(p_options jsonb) returns jsonb
language sql immutable as $$
    select p_options || jsonb_build_object('delay', greatest(p_options -> 'delay', p_options -> 'debounce'))
$$;

-- A key has two rows in _unique. Enqueues write the even one, and may keep it locked for long. A turn
-- must not wait for that, so it writes the next.
create or replace function _unique_hash(w _waiting) returns bigint
language sql stable as $$
    select _lane_id(w.resource_id, jsonb_build_array(w.options -> 'tenant', w.task, w.options -> 'unique_key')) & -2
$$;

create or replace function _is_unstarted(p_id bigint) returns boolean
language plpgsql stable as $$
begin
    return exists (select from _waiting where id = p_id and attempt = 1);
end $$;

-- The line 0 stands for all of a resource's merges.
create or replace function _add_merge(w _waiting, p_given bigint, p_announce boolean) returns void
language plpgsql as $$
begin
    insert into _merge values (w.resource_id, w.id, _unique_hash(w), p_given, to_jsonb(w) - 'args', w.args);
    perform _note_line(w.resource_id, 0, p_announce), _ask_service_for_turn(w.resource_id, w.options);
end $$;

-- The id of the job that stands for w: its own, if none waits. As with an idempotency key, the second of
-- two transactions that would each make the job waits for the first.
create or replace function _claim_unique(r _resource, w _waiting) returns bigint
language plpgsql as $$
declare
    v_hash bigint := _unique_hash(w);
    v record;
begin
    loop
        select min(id) filter (where _is_unstarted(id)) as waiting, min(id) filter (where hash = v_hash) as last
        into v from _unique where hash between v_hash and v_hash + 1;
        if v.waiting is not null then
            perform _check_accepts(r), _add_merge(w, v.waiting, _announces(r, w));
            return v.waiting;
        elsif v.last is not null then
            delete from _unique where hash = v_hash and id = v.last;
        end if;
        insert into _unique values (v_hash, w.id, w.ready_at + interval '1 minute') on conflict do nothing;
        if found then
            return w.id;
        end if;
    end loop;
end $$;

-- The waiting job w, with what one more enqueue asked for.
create or replace function _merged(inout w _waiting, p_enqueue _waiting, p_args jsonb)
language plpgsql as $$
declare
    v_ready_at timestamptz := w.ready_at;
begin
    if not p_enqueue.options ? 'debounce' then
        v_ready_at := least(w.ready_at, p_enqueue.ready_at);
    elsif p_enqueue.id > coalesce((w.options -> 'args_from')::bigint, w.id) then  -- a late commit undoes no later enqueue
        w.args := p_args;
        w.options := w.options || jsonb_build_object('args_from', p_enqueue.id);
        v_ready_at := least(p_enqueue.ready_at, w.enqueued_at + _span(p_enqueue.options -> 'max_debounce'));
    end if;
    w.options := w.options || jsonb_build_object('merged', coalesce((w.options -> 'merged')::bigint, 0) + 1);
    w.deadline := case when w.deadline is not null and p_enqueue.deadline is not null
        then greatest(w.deadline + (v_ready_at - w.ready_at), p_enqueue.deadline) end;
    if v_ready_at <> w.ready_at then
        w.options := w.options || jsonb_build_object('run_at', v_ready_at);
        w.ready_at := v_ready_at;
        w.queued_at := v_ready_at;
    end if;
end $$;

-- Writes a job that _merged has changed. Its `parked` is still as stored.
create or replace function _store_merged(w _waiting, p_now timestamptz) returns void
language plpgsql as $$
begin
    perform _note(w, -1);
    w.parked := case when w.line is not null then w.parked when w.ready_at > p_now then 'time' end;
    update _waiting set
        args = w.args, options = w.options, ready_at = w.ready_at, queued_at = w.queued_at, deadline = w.deadline,
        parked = w.parked, due_at = case when w.parked = 'time' then w.ready_at else w.deadline end
    where id = w.id returning * into w;
    perform _note(w, 1);
end $$;

-- A key's enqueues are taken one by one, so that it makes no difference which of them a turn sees together.
create or replace function _unique_release(r _resource, inout l _ledger, p_lines bigint[], p_first_id bigint, p_caller _caller)
language plpgsql as $$
declare
    v_enqueue _waiting;
    v record;
    w _waiting;
begin
    for v in
        with merges as (
            delete from _merge where ctid = any(array(
                select ctid from _merge where resource_id = r.id order by id limit 2000))
            returning *)
        select *, lag(id) over same is null as is_first, lead(id) over same is null as is_last
        from merges window same as (partition by hash order by id) order by hash, id
    loop
        v_enqueue := jsonb_populate_record(null::_waiting, v.request);
        if v.is_first then
            select * into w from _waiting where id = (
                select min(id) from _unique where hash between v.hash and v.hash + 1 and _is_unstarted(id));
        end if;
        if w.id is null then
            w := v_enqueue;
            w.args := v.args;
            w.options := w.options || jsonb_strip_nulls(jsonb_build_object('follows', v.given));
            perform _store(w, false);
            insert into _unique values (v.hash + 1, w.id, w.ready_at + interval '1 minute')
            on conflict (hash) do update set id = excluded.id;
        else
            w := _merged(w, v_enqueue, v.args);
            if v.is_last then
                perform _store_merged(w, l.turn_at);
            end if;
        end if;
    end loop;
    if exists (select from _merge where resource_id = r.id) then
        perform _note_line(r.id, 0, false);
    end if;
end $$;

-- Cancelling a job that never started cancels what has been merged into it, whether or not a turn has seen that.
create or replace function _unique_settle(r _resource, inout l _ledger, p_ended _ended[])
language plpgsql as $$
begin
    -- A withdrawal comes alone.
    if (p_ended[1]).token is null and (p_ended[1]).cause = 'cancelled' and (p_ended[1]).attempt = 1 then
        delete from _merge where resource_id = r.id and given = (p_ended[1]).id;
    end if;
end $$;

create or replace function _unique_prune(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_rows tid[] := array(
        select ctid from _unique where check_at <= p_now order by check_at limit 5000 for update skip locked);
begin
    delete from _unique where ctid = any(v_rows) and not _is_unstarted(id);
    update _unique set check_at = p_now + interval '1 hour' where ctid = any(v_rows);
    return cardinality(v_rows) = 5000;
end $$;
