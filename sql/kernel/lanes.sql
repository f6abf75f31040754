-- The queue: notes, the lanes that they are folded into, and a request's place.

-- Records that rows like w entered or, with a negative count, left _waiting other than by admission.
create or replace function _note(
    w _waiting, p_count bigint, p_announce boolean default false, p_shape jsonb default null
) returns void language plpgsql as $$
begin
    insert into _arrival (
        resource_id, lane, first_at, due_at, queued, parked, context, announce, shape, line, first_id)
    values (
        w.resource_id, w.lane,
        case when w.parked is null and p_count > 0 then w.queued_at end,
        case when p_count > 0 then w.due_at end,
        case when w.parked is null then p_count else 0 end,
        case when w.parked is null then 0 else p_count end,
        p_count * _context(w.options), p_announce, coalesce(p_shape, _shape(w.task, w.options)), w.line,
        case when p_count > 0 and w.line is not null then w.id end);
    if p_count > 0 and _has_gates(w.options) then
        perform _on_queued(w);
    end if;
end $$;

-- Has the resource's next turn ask the gates who may leave a line.
create or replace function _note_line(p_resource_id bigint, p_line bigint, p_announce boolean) returns void
language plpgsql as $$
begin
    insert into _arrival (resource_id, lane, queued, parked, context, announce, shape, line)
    values (p_resource_id, 0, 0, 0, 0, p_announce, '{}', p_line);
end $$;

-- The ledger as it stands. The highest version is the present one.
create or replace function _ledger_of(p_resource_id bigint) returns setof _ledger
language sql stable as $$ select * from _ledger where resource_id = p_resource_id order by version desc limit 1 $$;

-- The notes that the last fold did not see. No transaction, however long it stays open, makes this read others.
create or replace function _unfolded(p_resource_id bigint, p_from xid8, p_open xid8[])
returns table (note_row tid, note _arrival) language sql stable as $$
    select ctid, _arrival from _arrival where resource_id = p_resource_id and xid >= p_from
    union all
    select ctid, _arrival from _arrival where resource_id = p_resource_id and xid = any(p_open)
$$;

-- The search starts at the old head, so it never walks the dead entries before it.
create or replace function _lane_head(p_lane bigint, p_from_at timestamptz, p_from_id bigint)
returns table (queued_at timestamptz, id bigint) language sql stable as $$
    select queued_at, id from _waiting
    where lane = p_lane and parked is null and (queued_at, id) >= (p_from_at, p_from_id) order by queued_at, id limit 1
$$;

-- Stores a lane's depth and its head, which is not before p_from. Returns whether that is a new one.
create or replace function _find_head(
    r _resource, l _ledger, p_lane bigint, p_depth bigint, p_old_at timestamptz, p_old_id bigint, p_from timestamptz
) returns boolean language plpgsql as $$
declare
    v record;
begin
    select * into v from _lane_head(p_lane, p_from, 0);
    if v.id is null and p_depth = 0 then
        delete from _lane where id = p_lane and generation = l.generation;
    elsif (v.queued_at, v.id) is distinct from (p_old_at, p_old_id) then
        update _lane set depth = p_depth, head_at = v.queued_at, head_id = v.id,
            rank = case when v.id is not null then _rank(static, v.queued_at, r.aging) end,
            awaits = l.awake, met = '{}', starved = false
        where id = p_lane and generation = l.generation;
    else
        update _lane set depth = p_depth where id = p_lane and generation = l.generation and depth <> p_depth;
        return false;
    end if;
    return true;
end $$;

-- After a round's grants.
create or replace function _move_heads(r _resource, l _ledger, p_lanes _front[], p_taken integer[])
returns void language plpgsql as $$
begin
    with moved as (
        select (select ctid from _lane where id = n.id and generation = l.generation) as lane_row,
            n.static, n.depth - p_taken[n.ordinality] as depth, head.queued_at, head.id as head_id
        from unnest(p_lanes) with ordinality n left join _lane_head(n.id, n.head_at, n.head_id) head on true
        where p_taken[n.ordinality] > 0),
    emptied as (
        delete from _lane n using moved
        where n.ctid = moved.lane_row and moved.depth = 0 and moved.head_id is null)
    update _lane n set depth = moved.depth, head_at = moved.queued_at, head_id = moved.head_id,
        rank = case when moved.head_id is not null then _rank(moved.static, moved.queued_at, r.aging) end,
        awaits = l.awake, met = '{}', starved = false
    from moved where n.ctid = moved.lane_row and (moved.depth <> 0 or moved.head_id is not null);
end $$;

-- Adds p_count, which may be negative, to a lane's depth. p_first_at is the earliest place of those that came.
create or replace function _change_lane(
    r _resource, inout l _ledger, p_lane bigint, p_shape jsonb, p_count bigint, p_first_at timestamptz,
    p_some_left boolean, out has_new_head boolean
) language plpgsql as $$
declare
    n _lane;
begin
    update _lane set depth = depth + p_count where id = p_lane and generation = l.generation returning * into n;
    if not found then
        insert into _lane (
            id, resource_id, generation, depth, static, head_at, head_id, rank, weight, plain, fair, task,
            tenant, shape, awaits)
        select p_lane, r.id, l.generation, p_count, static, head.queued_at, head.id,
            case when head.id is not null then _rank(static, head.queued_at, r.aging) end, _weight(p_shape),
            _is_plain_shape(p_shape), _is_reordered(r), p_shape ->> 'task', coalesce(p_shape ->> 'tenant', ''),
            p_shape, l.awake
        from _static_priority(r, p_shape) static left join _lane_head(p_lane, p_first_at, 0) head on true
        where p_count <> 0 or head.id is not null;
        has_new_head := true;
    elsif n.head_at < p_first_at and not p_some_left then
        has_new_head := false;
    else
        has_new_head := _find_head(r, l, n.id, n.depth, n.head_at, n.head_id, least(n.head_at, p_first_at));
        if has_new_head and n.awaits <> l.awake then  -- others may have waited behind its old head
            l := _wake_rows(l, array(select ctid from _wait where resource_id = r.id and condition = n.awaits));
        end if;
    end if;
end $$;

-- For a gate that has unparked requests of one lane: counts them at once, which spares a note and its fold.
create or replace function _join_lane(
    r _resource, inout l _ledger, p_lane bigint, p_shape jsonb, p_count bigint, p_first_at timestamptz
) language plpgsql as $$
declare
    v record := _change_lane(r, l, p_lane, p_shape, p_count, p_first_at, false);
begin
    l := v.l;
    l.parked := l.parked - p_count;
    l.depth := l.depth + p_count;
    l.tickets := l.tickets + case when p_shape ? 'task' then 0 else p_count end;
    if v.has_new_head and _is_reordered(r) then
        l := _on_new_heads(r, l, array[coalesce(p_shape ->> 'tenant', '')]);
    end if;
end $$;

-- Moves the cursor past all that the snapshot sees. This transaction may add notes yet.
create or replace function _mark_folded(inout l _ledger, p_snapshot pg_snapshot)
language plpgsql as $$
begin
    l.fold_from := pg_snapshot_xmax(p_snapshot);
    l.fold_open := '{}';
    if pg_snapshot_xmin(p_snapshot) < l.fold_from then
        l.fold_open := array(
            select pg_snapshot_xip(p_snapshot) union all select pg_current_xact_id()
            where pg_current_xact_id() < l.fold_from);
    end if;
end $$;

-- Folds up to 20,000 notes, and sets an alarm if that leaves any. With p_may_admit, a lone arrival may
-- be admitted instead. What gates do about lines may leave notes too, so it then calls itself, a few times at most.
create or replace function _fold(
    r _resource, inout l _ledger, p_may_admit boolean default false, p_caller _caller default null,
    p_depth integer default 0
) language plpgsql as $$
declare
    v_snapshot pg_snapshot := pg_current_snapshot();
    v_first_notes _arrival[];
    v_busy bigint := l.busy;
    v_notes bigint := 0;
    v_tenants text[] := '{}';
    v_lines bigint[];
    v_first_id bigint;
    v_change record;
    v record;
begin
    if l.fold_from > pg_snapshot_xmax(v_snapshot) then  -- restored into a cluster with lower xids
        l.fold_from := '0';
        l.fold_open := '{}';
    end if;
    if l.fold_open = '{}' then  -- every turn runs this, and the short form starts faster
        v_first_notes := array(select _arrival from _arrival where resource_id = r.id and xid >= l.fold_from limit 2);
    else
        v_first_notes := array(select note from _unfolded(r.id, l.fold_from, l.fold_open) limit 2);
    end if;
    if v_first_notes = '{}' then
        return;
    elsif p_may_admit and cardinality(v_first_notes) = 1 then
        l := _admit_lone_arrival(r, l, p_caller, v_first_notes[1]);
        if l.busy > v_busy then
            l := _mark_folded(l, v_snapshot);
            return;
        end if;
    end if;
    for v in
        with notes as (
            delete from _arrival
            where ctid = any(array(select note_row from _unfolded(r.id, l.fold_from, l.fold_open) limit 20000))
            returning *)
        select lane, shape, min(first_at) as first_at, min(due_at) as due_at, count(*) as notes,
            sum(queued)::bigint as queued, sum(parked)::bigint as parked,
            sum(context)::bigint as context, min(queued) < 0 as some_left, min(first_id) as first_id,
            array_agg(line) filter (where line is not null) as lines
        from notes group by lane, shape
    loop
        v_notes := v_notes + v.notes;
        l.depth := l.depth + v.queued;
        l.tickets := l.tickets + case when v.shape ? 'task' then 0 else v.queued end;
        l.parked := l.parked + v.parked;
        l.queued_context := l.queued_context + v.context;
        l.due_at := least(l.due_at, v.due_at);
        v_lines := v_lines || v.lines;
        v_first_id := least(v_first_id, v.first_id);
        if v.shape ? 'wake' then
            l := _wake(l, array[v.shape ->> 'wake'], v.shape ->> 'last');
        elsif v.lane = 0 or _has_gates(v.shape) then
            l := _on_folded(r, l, v.shape);
        end if;
        continue when v.queued = 0 and v.first_at is null;

        v_change := _change_lane(r, l, v.lane, v.shape, v.queued, v.first_at, v.some_left);
        l := v_change.l;
        continue when not v_change.has_new_head;
        v_tenants := array_append(v_tenants, coalesce(v.shape ->> 'tenant', ''));
    end loop;
    if _is_reordered(r) and v_tenants <> '{}' then
        l := _on_new_heads(r, l, v_tenants);
    end if;
    if v_notes >= 20000 then
        l.alarm_at := l.turn_at;
    else
        l := _mark_folded(l, v_snapshot);
    end if;
    if v_lines is not null then
        l := _release(r, l, array(select distinct unnest(v_lines)), v_first_id, p_caller);
        if v_notes >= 20000 or p_depth >= 3 then
            l.alarm_at := l.turn_at;
        else
            l := _fold(r, l, false, p_caller, p_depth + 1);
        end if;
    end if;
end $$;

-- While an old snapshot is open, no version of a lane can be removed, and a search walks them all.
-- So every few turns the lanes move to a new part of their indexes, and leave those behind. More
-- lanes move less often, and over 1,000 stay where they are, so that no turn is held up for long.
create or replace function _next_generation(inout l _ledger) language plpgsql as $$
declare
    v_lanes tid[] := array(
        select ctid from _lane where resource_id = l.resource_id and generation = l.generation limit 1001);
begin
    l.generation_turns := 32 + 4 * cardinality(v_lanes);
    if cardinality(v_lanes) <= 1000 then
        l.generation := l.generation + 1;
        update _lane set generation = l.generation where ctid = any(v_lanes);
    end if;
end $$;

create or replace function _rerank(r _resource) returns void
language plpgsql as $$
begin
    update _lane set
        static = _static_priority(r, shape),
        rank = case when head_id is not null
            then _rank(_static_priority(r, shape), head_at, r.aging) end,
        fair = _is_reordered(r)
    where resource_id = r.id;
end $$;

-- A worker that declares the task 'family:*' runs every task whose name starts with 'family:'.
create or replace function _task_family(p_task text) returns text
language sql immutable return left(p_task, strpos(p_task, ':')) || '*';

-- Its place in admission order, counting at most p_limit requests ahead. Where the order
-- between tenants is decided slot by slot, this is its place among its tenant's requests.
-- A lane whose last request goes first is not read, so a newcomer's place costs a probe for each lane.
create or replace function _position(r _resource, w _waiting, p_limit bigint) returns bigint
language plpgsql stable as $$
declare
    v_static bigint := _static_priority(r, w.options);
    v_rank numeric := _rank(v_static, w.queued_at, r.aging);
    l _ledger;
begin
    select * into l from _ledger_of(r.id);
    return (
        with lanes as materialized (
            select n.*, (
                select (_rank(n.static, tail.queued_at, r.aging), tail.queued_at, tail.id)
                    <= (v_rank, w.queued_at, w.id)
                from _waiting tail
                where tail.lane = n.id and tail.parked is null and tail.queued_at >= n.head_at
                order by tail.queued_at desc, tail.id desc limit 1) as all_ahead
            from (
                select id, static, min(head_at) as head_at, sum(depth) as depth, bool_or(folded) as folded from (
                    select id, static, head_at, tenant, depth, true as folded from _lane
                    where resource_id = r.id and rank <= v_rank and generation = l.generation
                    union all
                    select lane, _static_priority(r, shape), first_at, coalesce(shape ->> 'tenant', ''), queued, false
                    from (select (note).* from _unfolded(r.id, l.fold_from, l.fold_open)) notes
                ) folded_or_not
                where not _is_reordered(r) or tenant = coalesce(w.options ->> 'tenant', '')
                group by id, static) n)
        select 1 + least(p_limit,
            (select coalesce(sum(depth - (id = w.lane and w.parked is null)::integer), 0)
             from lanes where all_ahead and folded)
            + (select count(*) from (
                select from lanes n, lateral (
                    select from _waiting ahead
                    where ahead.lane = n.id and ahead.parked is null and ahead.queued_at >= n.head_at
                        and ahead.queued_at <= case when n.static <= v_static then w.queued_at else 'infinity' end
                        and (_rank(n.static, ahead.queued_at, r.aging), ahead.queued_at, ahead.id)
                            < (v_rank, w.queued_at, w.id)
                    offset 0) ahead
                where not (n.all_ahead and n.folded)
                limit p_limit) counted)));
end $$;
