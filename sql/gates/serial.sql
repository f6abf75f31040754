-- The gate of serial keys, and the locks that are made of it.
--
-- A request with a key is parked in that key's line, and joins its lane only once it is a holder. It stays
-- one until it has ended for good. So promotion never meets a key, and a long line costs it nothing.

create or replace function _serial_options() returns jsonb
language sql immutable as $$ select '{
    "serial_key":   {"type": "name", "gate": "serial"},
    "serial_limit": {"type": "integer", "gate": "serial", "min": 1, "max": 1000}
}'::jsonb $$;

create or replace function _serial_check(r _resource, p_kind text, p_options jsonb) returns void
language plpgsql as $$
begin
    if not p_options ? 'serial_key' then
        perform _refuse('serial_limit needs a serial_key');
    elsif p_kind = 'job' and r.name = _locks_resource() then
        perform _refuse(format('the resource %s is for locks, and takes no job', _quoted(r.name)));
    end if;
end $$;

create or replace function _line_of(p_resource_id bigint, p_options jsonb) returns bigint
language sql stable as $$
    select _lane_id(p_resource_id, jsonb_build_array(p_options -> 'tenant', p_options -> 'serial_key'))
$$;

create or replace function _serial_limit(p_options jsonb) returns integer
language sql immutable as $$ select coalesce((p_options -> 'serial_limit')::integer, 1) $$;

-- It keeps its place while it waits for a time or for dependencies too, so those come after the line.
create or replace function _in_line(inout w _waiting)
language plpgsql as $$
begin
    w.parked := 'serial_key';
    w.line := _line_of(w.resource_id, w.options);
    w.due_at := case when w.task is null then w.due_at else w.deadline end;
end $$;

-- For a job that had ended for good, and is retried by hand. Its id puts it ahead of later ones.
create or replace function _back_in_line(inout w _waiting)
language plpgsql as $$
begin
    w := _in_line(w);
    update _waiting set parked = w.parked, line = w.line, due_at = w.due_at where id = w.id;
end $$;

-- A late commit or a retry by hand may come in below a stored floor. Its fold deletes that, and until then its
-- note counts. Being stable, this sees the notes of all that its caller's search can see.
create or replace function _lowered_floor(l _ledger, p_line bigint, p_floor bigint) returns bigint
language plpgsql stable as $$
begin
    return (
        select case when count(*) > 2000 then 0
            else least(p_floor, min((note).first_id) filter (where (note).line = p_line)) end
        from (select note from _unfolded(l.resource_id, l.fold_from, l.fold_open) limit 2001) notes);
end $$;

-- An id that no holder or waiter of a line is below. An old snapshot keeps the index entries of all that have
-- ended, and searches start here to pass them.
create or replace function _floor_of(l _ledger, p_line bigint) returns table (floor bigint)
language sql stable as $$
    select coalesce((select _lowered_floor(l, p_line, id) from _serial_floor where line = p_line order by id desc limit 1), 0)
    offset 0
$$;

-- A line's first requests from an id on. Given `line = …`, the planner may walk the primary key instead,
-- if one long line fills its statistics.
create or replace function _waiters_from(p_line bigint, p_from bigint, p_count integer)
returns table (id bigint) language sql stable as $$
    select id from _waiting where (line, id) >= (p_line, p_from) and line <= p_line order by line, id limit p_count
$$;

-- Few endings do, so that a key which is used once seldom costs a row.
create or replace function _raises_floor(p_id bigint) returns boolean
language sql immutable as $$ select hashint8(p_id) % 64 = 0 $$;

create or replace function _raise_floor(l _ledger, p_line bigint, p_ended_id bigint) returns void
language plpgsql as $$
begin
    with lowest as (
        select least(p_ended_id,
            (select min(id) from _serial_holder where line = p_line and id >= floor),
            (select id from _waiters_from(p_line, floor, 1))) as id, floor
        from _floor_of(l, p_line)),
    passed as (delete from _serial_floor old using lowest where line = p_line and old.id = floor and floor < lowest.id)
    insert into _serial_floor select p_line, id, l.turn_at from lowest on conflict do nothing;
end $$;

create or replace function _serial_prune(p_now timestamptz) returns boolean
language plpgsql as $$
declare
    v_rows tid[] := array(
        select ctid from _serial_floor where made_at < p_now - interval '1 hour' limit 5000 for update skip locked);
begin
    delete from _serial_floor where ctid = any(v_rows);
    return cardinality(v_rows) = 5000;
end $$;

-- Makes holders of the first requests of these lines, as far as their limits and the holders' allow.
-- p_since is when they join the queue, or null for when they came. Past 5,000 it leaves the rest to a later fold.
create or replace function _pass_turns(
    r _resource, inout l _ledger, p_lines bigint[], p_since timestamptz, p_caller _caller default null
) language plpgsql as $$
declare
    v_now timestamptz := l.turn_at;
    v_count integer := 0;
    v_lines bigint[];
    v record;
begin
    while p_lines <> '{}' loop
        if v_count >= 5000 then
            perform _note_line(r.id, line, false) from unnest(p_lines) line;
            return;
        end if;
        v_count := v_count + cardinality(p_lines);
        v_lines := p_lines;
        p_lines := '{}';
        for v in
            with passed as (
                update _waiting w set line = null, queued_at = greatest(w.queued_at, p_since),
                    parked = case when w.options ? 'depends_on' then 'dependencies' when w.ready_at > v_now then 'time' end,
                    due_at = case when w.options ? 'depends_on' then v_now when w.ready_at > v_now then w.ready_at
                        else w.due_at end
                from unnest(v_lines) asked (line), _floor_of(l, asked.line), lateral (
                    -- A ticket whose owner has gone would keep the key until it lapsed.
                    select ctid, _serial_limit(options) as most from _waiting
                    where (line, id) >= (asked.line, floor) and line <= asked.line  -- as in _waiters_from
                        and (task is not null or not _owner_is_gone(options, p_caller))
                    order by line, id limit 1) head
                where w.ctid = head.ctid
                    and (w.due_at <= v_now) is not true  -- it is about to be withdrawn, which moves the line on
                    and (select count(*) < least(head.most, min(most)) from _serial_holder
                        where line = asked.line and id >= floor)
                returning asked.line as left_line, head.most, w.*),
            held as (insert into _serial_holder select left_line, id, most from passed)
            select lane, count(*) filter (where parked is null) as queued, min(due_at) as due_at,
                min(queued_at) filter (where parked is null) as first_at, min(id) as id,
                _shape(min(task), (array_agg(options))[1]) as shape, array_agg(left_line) filter (where most > 1) as roomy
            from passed group by lane
        loop
            p_lines := p_lines || v.roomy;
            l.due_at := least(l.due_at, v.due_at);
            continue when v.queued = 0;
            l := _join_lane(r, l, v.lane, v.shape, v.queued, v.first_at);
            if _has_gates(v.shape) then
                perform _on_queued(w) from _waiting w where id = v.id;
            end if;
        end loop;
    end loop;
end $$;

create or replace function _serial_release(r _resource, inout l _ledger, p_lines bigint[], p_first_id bigint, p_caller _caller)
language plpgsql as $$
begin
    delete from _serial_floor where ctid = any(array(
        select above.ctid from unnest(p_lines) asked, lateral (
            select ctid from _serial_floor where line = asked and id > p_first_id offset 0) above));
    l := _pass_turns(r, l, p_lines, null, p_caller);
end $$;

-- _serial_settle for one ending. A ready job that follows a lone holder gets the turn without _pass_turns,
-- which would cost the hand-off a sixth more CPU.
create or replace function _hand_on(r _resource, inout l _ledger, p_line bigint, p_ended_id bigint)
language plpgsql as $$
declare
    v_most integer;
    w _waiting;
begin
    delete from _serial_holder where line = p_line and id = p_ended_id returning most into v_most;
    select * into w from _waiting where id = (select id from _floor_of(l, p_line), _waiters_from(p_line, floor, 1));
    if not found then
        return;
    elsif v_most = 1 and w.due_at is null and w.ready_at <= l.turn_at and not w.options ? 'depends_on'
        and not _has_gates(w.options - 'serial_key')
    then
        w.queued_at := greatest(w.queued_at, l.turn_at);
        update _waiting set line = null, parked = null, queued_at = w.queued_at where id = w.id;
        insert into _serial_holder values (p_line, w.id, 1);
        l := _join_lane(r, l, w.lane, _shape(w.task, w.options), 1, w.queued_at);
    else
        l := _pass_turns(r, l, array[p_line], l.turn_at);
    end if;
end $$;

-- The next request joins the queue at the back, so that keys with long lines do not crowd out others.
create or replace function _serial_settle(r _resource, inout l _ledger, p_ended _ended[])
language plpgsql as $$
declare
    v_lines bigint[];
    v_only _ended := p_ended[1];
    v_raised bigint[];
    v_ids bigint[];
begin
    if cardinality(p_ended) = 1 and v_only.is_final and not _raises_floor(v_only.id) then
        l := _hand_on(r, l, _line_of(r.id, v_only.options), v_only.id);
        return;
    end if;
    with gone as (
        select _line_of(r.id, options) as line, id from unnest(p_ended) where is_final and options ? 'serial_key'),
    freed as (
        delete from _serial_holder holder using gone
        where holder.ctid = (select ctid from _serial_holder where line = gone.line and id = gone.id))
    select array_agg(distinct line) filter (
            where exists (select from _waiters_from(gone.line, floor, 1))),
        array_agg(line) filter (where _raises_floor(id)), array_agg(id) filter (where _raises_floor(id))
    into v_lines, v_raised, v_ids from gone, _floor_of(l, gone.line);
    for i in 1 .. coalesce(cardinality(v_ids), 0) loop
        perform _raise_floor(l, v_raised[i], v_ids[i]);
    end loop;
    if v_lines is not null then
        l := _pass_turns(r, l, v_lines, l.turn_at);
    end if;
end $$;

-- Null if nothing is in its way, and the next turn will make it a holder. The key itself is a payload.
create or replace function _serial_reason(w _waiting) returns _refusal
language plpgsql stable as $$
declare
    v_ahead bigint[] := array(
        select id from _waiting where (line, id) >= (w.line, 0) and (line, id) < (w.line, w.id) and line <= w.line
        order by line, id limit 10000);
    v record;
begin
    select count(*), least(min(most), _serial_limit(w.options)) as most, min(id) as id into v
    from _serial_holder where line = w.line;
    if v.count + cardinality(v_ahead) < v.most then
        return null;
    end if;
    return row('serial_key', 'lane', format('it waits for its turn under its serial key, behind %s%s',
        coalesce(v.id, v_ahead[1]), case when v.count + cardinality(v_ahead) > 1 then format(' and %s%s more',
            case when cardinality(v_ahead) = 10000 then 'at least ' end, v.count + cardinality(v_ahead) - 1) end),
        null)::_refusal;
end $$;

-- A job keeps its turn while it waits for its descendants, so none of them could ever get it.
create or replace function _check_ancestors_keys(w _waiting) returns void
language plpgsql as $$
begin
    perform _refuse(format('the child has the serial key of its ancestor %s, and would wait for that to end: '
        'give it another key, or enqueue it as a job of its own', id), 'CO020')
    from _serial_holder
    where line = w.line and id = any(string_to_array(rtrim(w.options ->> 'path', '/'), '/')::bigint[]);
end $$;

create or replace function _locks_resource() returns text language sql immutable return 'coordinator:locks';

-- It is made when it is first used, by any role that may ask for a ticket.
create or replace function _open_locks() returns _resource
language plpgsql as $$
begin
    if not exists (select from _resource where name = _locks_resource() and not dropped) then
        perform register_resource(_locks_resource(), unlimited => true, create_only => true);
    end if;
    return _find_resource(_locks_resource());
end $$;

create or replace function lock(
    name text, owner text default null, lease_ttl interval default null, tenant text default null,
    options jsonb default null, call_id uuid default null
) returns admission language plpgsql security definer set search_path from current as $$
begin
    perform _check_name('the lock''s name', name);
    return acquire(_locks_resource(), owner => owner, lease_ttl => lease_ttl, tenant => tenant, call_id => call_id,
        options => _with_named(options, jsonb_build_object('serial_key', name)));
end $$;
comment on function lock is
'Asks for the lock of this name. It is a ticket with that serial key on the resource coordinator:locks, so go on as
after acquire: admission_status while it is queued, then renew and release.';
