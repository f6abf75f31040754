-- Waits between jobs: how they cross resources.
--
-- Whoever holds a ledger may wait for no other, so resources talk by mail. A letter is an appended
-- row, plus a note that makes the addressee's next turn read it; the sender then gives that turn
-- itself, if the ledger is free.
--
--     waiter's turn  -- await -->  target's turn: leaves an 'awaited' mark, or answers at once
--     waiter's turn  <-- ended --  the turn that ends the target for good, for each such mark
--
-- Marking the target and ending it both happen under the target's ledger, and parking the waiter and
-- waking it both under the waiter's. So no order of events loses a wake-up, and a letter too many
-- only makes the waiter look again.

create or replace function _ask_for_turn(p_resource_id bigint, p_announce boolean) returns void
language plpgsql as $$
begin
    insert into _arrival (resource_id, lane, due_at, queued, parked, context, announce, shape)
    select id, 0, 'epoch', 0, 0, 0, p_announce and notify, '{}' from _resource where id = p_resource_id;
end $$;

create or replace function _call_for_mail(inout l _ledger, p_resource_id bigint)
language plpgsql as $$
begin
    perform _ask_for_turn(p_resource_id, p_resource_id <> l.resource_id);
    l := _owe_turn(l, p_resource_id);
end $$;

create or replace function _send(
    inout l _ledger, p_resource_id bigint, p_kind text, p_id bigint, p_about bigint default null
) language plpgsql as $$
begin
    insert into _mail (resource_id, kind, id, about, reply_to)
    values (p_resource_id, p_kind, p_id, p_about, l.resource_id);
    l := _call_for_mail(l, p_resource_id);
end $$;

create or replace function _owe_turn(inout l _ledger, p_resource_id bigint)
language plpgsql immutable as $$
begin
    if p_resource_id <> l.resource_id and p_resource_id <> all(l.neighbours) then
        l.neighbours := array_append(l.neighbours, p_resource_id);
    end if;
end $$;

create or replace function _tree_jobs_per_turn() returns integer language sql immutable return 1000;

-- Acts on up to 1,000 letters. Those with a path are about trees: see features/trees/cancellation.sql.
create or replace function _read_mail(r _resource, inout l _ledger)
language plpgsql as $$
declare
    v_after bigint := 0;
    v_tree_jobs integer := _tree_jobs_per_turn();
    v record;
    v_mail _mail;
    w _waiting;
begin
    for i in 1 .. 1000 loop
        select * into v_mail from _mail
        where resource_id = r.id and number > v_after and (path is null or v_tree_jobs > 0) order by number limit 1;
        exit when not found;
        v_after := v_mail.number;
        if v_mail.path is not null then
            v := _read_tree_mail(r, l, v_tree_jobs);
            l := v.l;
            v_tree_jobs := v.p_limit;
            continue;
        end if;
        delete from _mail where resource_id = r.id and number = v_mail.number;
        if v_mail.kind = 'await' and not _is_pending(v_mail.id) then
            l := _send(l, v_mail.reply_to, 'ended', v_mail.about, v_mail.id);
        elsif v_mail.kind = 'await' then
            insert into _mark values (v_mail.id, 'awaited', v_mail.about::text, to_jsonb(v_mail.reply_to))
            on conflict do nothing;
            perform _count_unblocked(r, v_mail.id);
        elsif v_mail.kind = 'recount' then
            perform _count_unblocked(r, v_mail.id);
        else
            select * into w from _waiting where id = v_mail.id for update;
            if w.parked = 'children' then
                l := _review_children(l, w);
            elsif w.parked = 'signal' then
                l := _review_signal(l, w);
            elsif w.parked = 'dependencies' then
                l := _review_dependencies(r, l, w, v_mail.about);
            end if;
        end if;
    end loop;
end $$;

-- For the end of _expire, whose last fold may have swallowed the notes of letters that are unread.
-- Unlike a backlog of expiries, they do not hold promotion up.
create or replace function _keep_mail_due(inout l _ledger)
language plpgsql as $$
begin
    if exists (select from _mail where resource_id = l.resource_id) then
        perform _ask_for_turn(l.resource_id, false);
        l.due_at := least(l.due_at, l.turn_at + interval '1 millisecond');
    end if;
end $$;

-- Runs before the marks of requests whose attempts have just ended are cleared.
create or replace function _answer_marks(inout l _ledger, p_ids bigint[], p_retried bigint[])
language plpgsql as $$
declare
    v_recounted bigint[] := '{}';
    v_mark _mark;
    h _history;
begin
    for v_mark in select * from _mark where id = any(p_ids) and kind in ('awaited', 'stop') loop
        if v_mark.kind = 'stop' then
            h := _last_attempt(v_mark.id);
            if h.state <> 'cancelled' then  -- which _after_unfinished has seen to
                l := _after_stop(l, h, v_mark.data::bigint);
            end if;
        elsif v_mark.id <> all(p_retried) then
            l := _send(l, v_mark.data::bigint, 'ended', v_mark.owner::bigint, v_mark.id);
        elsif v_mark.id <> all(v_recounted) then  -- jobs may have come to depend on it while it ran
            v_recounted := array_append(v_recounted, v_mark.id);
            l := _send(l, l.resource_id, 'recount', v_mark.id);
        end if;
    end loop;
end $$;

-- Puts a parked job in the queue, as of now: a parent that kept its first place would overtake its
-- children, and be replayed after each of them.
create or replace function _unpark(w _waiting, p_now timestamptz, p_queue_timeout interval default null)
returns void language plpgsql as $$
declare
    v_ready_at timestamptz := greatest(w.ready_at, p_now);
begin
    perform _note(w, -1);
    update _waiting set
        ready_at = v_ready_at, queued_at = v_ready_at, deadline = v_ready_at + p_queue_timeout,
        parked = case when v_ready_at > p_now then 'time' end,
        due_at = case when v_ready_at > p_now then v_ready_at else v_ready_at + p_queue_timeout end
    where id = w.id returning * into w;
    perform _note(w, 1);
end $$;

-- What a job that _requeue is putting back must wait for first, if anything.
create or replace function _park_again(inout w _waiting, h _history, p_now timestamptz)
language plpgsql as $$
declare
    v_pause jsonb;
begin
    if h.retry_at is null then  -- retried by hand, with all its attempts
        w.options := w.options - 'retries_charged';
    end if;
    select data into v_pause from _mark where id = w.id and kind = 'pause' and h.state = 'suspended';
    if v_pause ? 'signal' then
        w.queued_at := p_now;
        if _kept_signal(w.id, v_pause ->> 'signal') is null then
            w.parked := 'signal';
            w.due_at := v_pause ->> 'until';
        end if;
    elsif h.state = 'suspended' then
        w.ready_at := greatest(p_now, (v_pause ->> 'until')::timestamptz);
        w.queued_at := w.ready_at;
        w.parked := case when v_pause ? 'keys' then 'children' when w.ready_at > p_now then 'time' end;
        w.due_at := case when w.parked is not null then w.ready_at end;
    elsif h.token is null and w.options ? 'depends_on' then
        w.parked := 'dependencies';
        w.due_at := p_now;
        perform _link_dependencies(w, array[w.id]);
    elsif w.options ?| array['root', 'tree_budget'] and h.retry_at is not null
        and h.spent > coalesce((w.options -> 'retries_charged')::bigint, 0)
    then
        w.parked := 'tree_budget';
        w.due_at := p_now;
    end if;
    update _waiting set
        parked = w.parked, due_at = w.due_at, ready_at = w.ready_at, queued_at = w.queued_at, options = w.options
    where id = w.id;
end $$;

-- The first look at a job that was parked for something other than time.
create or replace function _review(r _resource, inout l _ledger, w _waiting)
language plpgsql as $$
begin
    update _waiting set due_at = null where id = w.id;
    l := case w.parked
        when 'children' then _review_children(l, w)
        when 'signal' then _review_signal(l, w)
        when 'dependencies' then _review_dependencies(r, l, w, null)
        else _charge_retry(r, l, w) end;
end $$;

create or replace function _wait_reason(w _waiting) returns _refusal
language plpgsql stable as $$
declare
    v_targets bigint[];
begin
    if w.parked = 'serial_key' then
        return _serial_reason(w);
    elsif w.parked = 'signal' then
        return row(w.parked, 'lane', format('it is suspended until it gets the signal %s%s', _quoted(_awaited_signal(w.id)),
            ', or until ' || date_trunc('second', w.due_at)), null)::_refusal;
    elsif w.parked = 'dependencies' then
        v_targets := array(select target from _dependency where id = w.id order by target);
        return row(w.parked, 'lane', format('it depends on %s%s, which must end first',
            array_to_string(v_targets[:5], ', '),
            case when cardinality(v_targets) > 5 then format(' and %s more', cardinality(v_targets) - 5) end),
            null)::_refusal;
    end if;
    return row(w.parked, 'lane', case w.parked
        when 'children' then 'it is suspended until its children have ended'
        else 'its retry is about to be charged to its tree''s budget' end, null)::_refusal;
end $$;
