-- Cancellation down a tree, and the retry that undoes it.
--
-- A tree may be too large for one turn, so each of its resources gets a letter, and works through
-- such letters in order, a part in each turn:
--
--     cancel   ends the jobs below `path`, up to the id `about`, because job `id` was cancelled.
--              Until it is done, promotion passes over the lanes in which they may wait.
--     retry    queues the jobs below `path` that were cancelled along with job `about` or one above it
--              (ids grow downwards). Until it is done, they count as live for whoever waits for them.

-- The resources on which a job has ever had descendants.
create or replace function _descendants_resources(p_path text) returns setof bigint
language plpgsql stable as $$
begin
    return query select distinct resource_id from _spawn where path >= p_path and path < _path_end(p_path);
end $$;

create or replace function _has_live_descendants(p_path text) returns boolean
language plpgsql stable as $$
begin
    return exists (
        select from _descendants_resources(p_path) homes (id)
        where exists (
                select from _waiting where resource_id = homes.id and options ? 'path'
                    and (options ->> 'path') collate "C" >= p_path
                    and (options ->> 'path') collate "C" < _path_end(p_path) offset 0)
            or exists (
                select from _lease where resource_id = homes.id and options ? 'path'
                    and (options ->> 'path') collate "C" >= p_path
                    and (options ->> 'path') collate "C" < _path_end(p_path) offset 0)
            or exists (select from _letters_over(homes.id, p_path, 'retry')));
end $$;

-- The letters that cover the children of the job at p_path, oldest first.
create or replace function _letters_over(p_resource_id bigint, p_path text, p_kind text) returns setof _mail
language plpgsql stable rows 1 as $$
begin
    return query
    select letter.* from generate_series(2, length(p_path)) prefix_length, lateral (
        select * from _mail where resource_id = p_resource_id and path = left(p_path, prefix_length)
            and kind = p_kind offset 0) letter
    where substr(p_path, prefix_length, 1) = '/' order by letter.number;
end $$;

create or replace function _last_in_path(p_path text) returns bigint
language sql immutable return split_part(p_path, '/', -2)::bigint;

-- A letter spares the jobs that were spawned, or retried by hand, after it was sent.
create or replace function _is_doomed(p_id bigint, p_mail _mail) returns boolean
language plpgsql stable as $$
begin
    return (p_id <= p_mail.about) is not false
        and not exists (select from _mark where id = p_id and kind = 'spared' and data::bigint >= p_mail.number);
end $$;

-- The ancestor whose cancellation a job is part of, if any.
create or replace function _cancelled_by(p_id bigint, p_resource_id bigint, p_options jsonb) returns bigint
language plpgsql stable as $$
begin
    if not p_options ? 'path' then
        return null;
    end if;
    return coalesce(
        (select data::bigint from _mark where id = p_id and kind = 'stop'),
        (select coalesce(id, _last_in_path(path)) from _letters_over(p_resource_id, p_options ->> 'path', 'cancel') letter
         where _is_doomed(p_id, letter) limit 1));
end $$;

create or replace function _cancel_descendants(inout l _ledger, p_id bigint, p_options jsonb, p_by bigint)
language plpgsql as $$
declare
    v_path text := _path(p_id, p_options);
    v record;
begin
    for v in
        select resource_id, array_agg(distinct task) as tasks, max(ids[cardinality(ids)]) as last_id from _spawn
        where path >= v_path and path < _path_end(v_path) and ids <> '{}' group by resource_id
    loop
        -- Where an ancestor's cancellation reaches the job, that may be the last word on these already.
        continue when p_by is not null and (select max(number) from _letters_over(v.resource_id, v_path, 'cancel') where about >= v.last_id)
            > (select coalesce(max(number), 0) from _letters_over(v.resource_id, v_path, 'retry'));
        insert into _mail (resource_id, kind, id, about, path, tasks, tenant)
        values (v.resource_id, 'cancel', coalesce(p_by, p_id), v.last_id, v_path, v.tasks, p_options ->> 'tenant');
        l := _call_for_mail(l, v.resource_id);
    end loop;
end $$;

-- The lanes that promotion must pass over.
create or replace function _closed_lanes(r _resource, l _ledger) returns bigint[]
language plpgsql stable as $$
begin
    return array(
        select distinct n.id from (
            select distinct tasks, tenant from _mail
            where resource_id = r.id and path is not null and kind = 'cancel') letter, _lane n
        where n.resource_id = r.id and n.generation = l.generation and n.task is not null
            and (n.task = any(letter.tasks)) is not false and (n.tenant = letter.tenant) is not false);
end $$;

create or replace function _cancellation_refusal(r _resource, w _waiting) returns _refusal
language plpgsql stable as $$
declare
    v_by bigint := _cancelled_by(w.id, r.id, w.options);
begin
    if v_by is not null then
        return row('cancelling', 'request', _cancellation_reason(v_by), null)::_refusal;
    elsif w.parked is null and w.lane = any(_closed_lanes(r, (select l::_ledger from _ledger_of(r.id) l))) then
        return row('cancelling', 'lane', 'a cancelled tree''s jobs of the same task are leaving the queue', null)::_refusal;
    end if;
    return null;
end $$;

create or replace function _cancellation_reason(p_by bigint) returns text
language sql immutable return 'job ' || p_by::text || ', which it descends from, was cancelled';

create or replace function _running_below(p_mail _mail) returns setof _lease
language sql stable as $$
    select * from _lease where resource_id = p_mail.resource_id and options ? 'path'
        and (options ->> 'path') collate "C" >= p_mail.path and (options ->> 'path') collate "C" < _path_end(p_mail.path)
$$;

-- Tells a letter's running jobs to stop, and takes back those that their worker has not fetched.
create or replace function _stop_running(r _resource, inout l _ledger, p_mail _mail)
language plpgsql as $$
declare
    v_by bigint := coalesce(p_mail.id, _last_in_path(p_mail.path));
    v_unfetched _ending[];
    s _lease;
begin
    for s in select * from _running_below(p_mail) where _is_doomed(id, p_mail) loop
        delete from _mark where id = s.id and kind = 'retry';
        insert into _mark (id, kind, data) values (s.id, 'stop', to_jsonb(v_by)) on conflict do nothing;
        continue when not found;
        perform from _worker where owner = s.owner and delivered < s.delivery for no key update skip locked;
        if found and (s.also_slots is null or _lock_also(s.options)) then
            v_unfetched := v_unfetched || _try_leases(array[row(
                s.id, s.token, 'cancelled', 'cancelled', _cancellation_reason(v_by), null, null, false, false,
                null, null, null, null)::_ending]);
        end if;
        perform _notify(s.owner, jsonb_build_object('cancel', s.id)) where r.notify;
    end loop;
    if v_unfetched is not null then
        l := _end_leases(r, l, v_unfetched);
    end if;
end $$;

create or replace function _sweep(r _resource, inout l _ledger, p_mail _mail, p_limit integer, out jobs integer)
language plpgsql as $$
declare
    v_reason text := _cancellation_reason(coalesce(p_mail.id, _last_in_path(p_mail.path)));
    w _waiting;
begin
    jobs := 0;
    l := _stop_running(r, l, p_mail);
    for w in
        select * from _waiting where resource_id = r.id and options ? 'path' and _is_doomed(id, p_mail)
            and (options ->> 'path') collate "C" >= p_mail.path
            and (options ->> 'path') collate "C" < _path_end(p_mail.path)
        order by (options ->> 'path') collate "C" limit p_limit for update
    loop
        l := _withdraw(r, l, w, 'cancelled', v_reason);
        jobs := jobs + 1;
    end loop;
end $$;

create or replace function _revive(r _resource, inout l _ledger, p_mail _mail, p_limit integer, out jobs integer)
language plpgsql as $$
declare
    v_id bigint;
    h _history;
begin
    jobs := 0;
    -- Those that have yet to stop come back once they have.
    insert into _mark (id, kind, data)
    select below.id, 'retry', to_jsonb(p_mail.about) from _running_below(p_mail) below
    where (select data::bigint from _mark where id = below.id and kind = 'stop') <= p_mail.about
    on conflict do nothing;
    for v_id in
        select id from _retryable
        where resource_id = r.id and path >= p_mail.path and path < _path_end(p_mail.path) and cancelled_by <= p_mail.about
        order by path, key, id limit p_limit
    loop
        jobs := jobs + 1;
        update _retryable set cancelled_by = null where id = v_id;
        continue when _live_resource(v_id) is not null;
        h := _last_attempt(v_id);
        if h.state <> 'completed' and not r.dropped and not h.options ? 'erased_at' then
            h.spent := 0;
            h.ready_at := greatest(l.turn_at, (h.options ->> 'run_at')::timestamptz);  -- a delay still holds
            h.cause := null;
            h.options := _without_reruns(h.options) || jsonb_build_object('run_at', h.ready_at);
            perform _requeue(h, h.ready_at, l.turn_at);
        else
            l := _clear_marks(r, l, array[v_id], '{}');
        end if;
    end loop;
end $$;

-- Works on the resource's letters about trees until they are done, or p_limit jobs are.
create or replace function _read_tree_mail(r _resource, inout l _ledger, inout p_limit integer)
language plpgsql as $$
declare
    v record;
    v_mail _mail;
begin
    while p_limit > 0 loop
        select * into v_mail from _mail
        where resource_id = r.id and path is not null and number > coalesce(v_mail.number, 0)
        order by number limit 1;
        exit when not found;
        if v_mail.kind = 'cancel' then
            v := _sweep(r, l, v_mail, p_limit);
        else
            v := _revive(r, l, v_mail, p_limit);
        end if;
        l := v.l;
        delete from _mail where resource_id = r.id and number = v_mail.number and v.jobs < p_limit;
        p_limit := p_limit - greatest(v.jobs, 1);
    end loop;
end $$;

-- Jobs that have ended, and that a letter is about to queue again.
create or replace function _returning(p_resource_id bigint, p_path text) returns setof _retryable
language sql stable as $$
    select * from _retryable where resource_id = p_resource_id and path = p_path
        and cancelled_by <= (select max(about) from _letters_over(p_resource_id, p_path, 'retry'))
$$;

-- Whether whoever waits for the request must go on waiting.
create or replace function _is_pending(p_id bigint) returns boolean
language plpgsql stable as $$
begin
    return _live_resource(p_id) is not null or exists (
        select from _retryable, _letters_over(_retryable.resource_id, _retryable.path, 'retry') letter
        where _retryable.id = p_id and _retryable.cancelled_by is not null and _retryable.cancelled_by <= letter.about);
end $$;

create or replace function _send_retry(inout l _ledger, p_resource_id bigint, p_path text, p_about bigint)
language plpgsql as $$
begin
    insert into _mail (resource_id, kind, about, path) values (p_resource_id, 'retry', p_about, p_path);
    l := _call_for_mail(l, p_resource_id);
end $$;

-- What follows a retry by hand.
create or replace function _after_retry(inout l _ledger, h _history)
language plpgsql as $$
declare
    v_resource_id bigint;
begin
    update _retryable set cancelled_by = null where id = h.id;
    insert into _mark (id, kind, data)
    select h.id, 'spared', to_jsonb(number) from _letters_over(h.resource_id, h.options ->> 'path', 'cancel')
    order by number desc limit 1 on conflict do nothing;
    for v_resource_id in select * from _descendants_resources(_path(h.id, h.options)) loop
        l := _send_retry(l, v_resource_id, _path(h.id, h.options), h.id);
    end loop;
end $$;

-- What follows the end of a job that was cancelled or told to stop.
create or replace function _after_stop(inout l _ledger, h _history, p_by bigint)
language plpgsql as $$
declare
    v_retried bigint := (select data from _mark where id = h.id and kind = 'retry');
begin
    if v_retried is not null and not exists (  -- a letter that is still there came after the retry
        select from _letters_over(h.resource_id, h.options ->> 'path', 'cancel'))
    then
        l := _send_retry(l, h.resource_id, h.options ->> 'path', v_retried);
    elsif exists (select from _replay where id = h.id) and not exists (
        select from _letters_over(h.resource_id, h.options ->> 'path', 'retry') where about >= p_by)
    then
        l := _cancel_descendants(l, h.id, h.options, p_by);  -- it may have spawned since they were swept
    end if;
end $$;

-- What follows a history row of a job that did not complete, and is not tried again.
create or replace function _after_unfinished(inout l _ledger, h _history)
language plpgsql as $$
declare
    v_by bigint := _cancelled_by(h.id, h.resource_id, h.options);
begin
    if v_by is null and h.cause = 'dependency' and h.options ? 'path' then
        -- The cancellation of its tree may have reached it by way of a relative.
        select max(cancelled_by) into v_by from _retryable
        where id = any(_dependencies(h.options)) and strpos('/' || (h.options ->> 'path'), '/' || cancelled_by || '/') > 0;
    end if;
    perform _note_retryable(h.id, h.resource_id, h.task, h.options, h.finished_at, v_by);
    if h.state = 'cancelled' then
        l := _after_stop(l, h, v_by);
    end if;
    if h.token is null and h.options ? 'depends_on' then
        l := _unlink_dependencies(l, h.id);
    end if;
end $$;

-- A spawn holds this while it commits, and cancellations share it. Trees share keys, to bound the locks.
create or replace function _tree_lock_key(p_path text) returns bigint
language sql stable return _lock_key('tree/' || (split_part(p_path, '/', 1)::bigint % 256)::text);

-- Either a cancellation sees a spawn, or the spawn sees the cancellation and is undone.
create or replace function _check_spawn_commit() returns trigger
language plpgsql security definer set search_path from current as $$
begin
    perform pg_advisory_xact_lock(_tree_lock_key(new.path));
    perform _refuse_if_stopped(_last_in_path(new.path));
    return null;
end $$;

do $$
begin
    if not exists (select from pg_trigger where tgrelid = '_spawn'::regclass and tgname = '_not_cancelled') then
        create constraint trigger _not_cancelled after insert on _spawn deferrable initially deferred
        for each row execute function _check_spawn_commit();
    end if;
end $$;

-- Locks the ledgers of the requests and of their descendants, so that no turn is under way that
-- could start one of them unaware.
create or replace function _lock_for_cancelling(p_ids bigint[]) returns void
language plpgsql as $$
declare
    v_resource_ids bigint[];
    v_paths text[];
begin
    select array_agg(located.resource_id), array_agg(_path(id, located.options)) into v_resource_ids, v_paths
    from unnest(p_ids) id, _whereabouts(id) located
    where _is_pending(id) or exists (select from _replay where _replay.id = id.id);
    perform pg_advisory_xact_lock_shared(_tree_lock_key(path)) from unnest(v_paths) path;
    perform _lock_ledgers(v_resource_ids || array(select _descendants_resources(path) from unnest(v_paths) path));
end $$;

-- Other letters may be ahead of the job's, and its running descendants must not go on meanwhile.
create or replace function _stop_descendants(p_path text) returns void
language plpgsql as $$
declare
    v record;
    v_mail _mail;
begin
    for v_mail in
        select letter.* from _descendants_resources(p_path) resource_id, _letters_over(resource_id, p_path, 'cancel') letter
        where exists (select from _running_below(letter) below where not _stop_requested(below.id))
    loop
        v := _open(v_mail.resource_id);
        perform _advance(v.r, _stop_running(v.r, v.l, v_mail));
    end loop;
end $$;

-- For a job that has ended, and left descendants behind or is about to be queued again. Returns whether so.
create or replace function _cancel_orphans(h _history) returns boolean
language plpgsql as $$
declare
    v record;
    l _ledger;
begin
    if h.id is null or not (_is_pending(h.id) or _has_live_descendants(_path(h.id, h.options))) then
        return false;
    end if;
    v := _open(h.resource_id);
    l := v.l;
    if _is_pending(h.id) and _live_resource(h.id) is null then
        update _retryable set cancelled_by = null where id = h.id;
        l := _clear_marks(v.r, l, array[h.id], '{}');
    end if;
    perform _advance(v.r, _cancel_descendants(l, h.id, h.options, null));
    return true;
end $$;
