-- History from a cursor. A cursor holds the positions (admin/positions.sql) that have not been read: all beyond some
-- point, and the gaps before it that are not settled. So an attempt that commits late holds up no other. Reading
-- writes nothing.

create or replace view _feed_row as select null::text as cursor, null::boolean as more, * from history where false;

create or replace function _feed_cursor_text(p_cursor _feed_cursor) returns text
language sql stable as $$
    select format('1.%s.%s', body, left(encode(sha256(convert_to(body, 'UTF8')), 'hex'), 8))
    from translate(encode(convert_to(jsonb_strip_nulls(to_jsonb(p_cursor))::text, 'UTF8'), 'base64'), e'+/=\n', '-_') body
$$;

create or replace function _parse_feed_cursor(p_text text) returns _feed_cursor
language plpgsql stable as $$
declare
    v_body constant text := translate(split_part(left(p_text, 20000), '.', 2), '-_', '+/');
    v_cursor _feed_cursor;
begin
    v_cursor := jsonb_populate_record(v_cursor,
        convert_from(decode(rpad(v_body, (length(v_body) + 3) / 4 * 4, '='), 'base64'), 'UTF8')::jsonb);
    if _feed_cursor_text(v_cursor) <> p_text or num_nulls(v_cursor.unread, v_cursor.last, v_cursor.prunings) > 0 then
        raise data_exception;
    end if;
    return v_cursor;
exception when data_exception or statement_too_complex then
    perform _refuse(format('%s is not a cursor of the feed, or has been cut or changed', _quoted(p_text)));
end $$;

create or replace function _first_feed_cursor(p_since timestamptz) returns _feed_cursor
language plpgsql stable as $$
declare
    v_gone_to constant timestamptz := (select max(last_at) from _pruned);
    v_cursor _feed_cursor;
    v_before bigint;
begin
    if p_since <= v_gone_to then
        perform _refuse(format('retention has removed attempts that ended as late as %s: start after that, or without since',
            v_gone_to), 'CO040');
    elsif p_since > _now() + interval '1 minute' then
        perform _refuse(format('since must not be in the future, and %s is', p_since));
    elsif p_since is not null then
        -- The minute is for attempts that have ended since, and have yet to commit.
        v_before := least((select min(feed_position) from _attempts where finished_at >= p_since), coalesce((
            select feed_position + 1 from _attempts where finished_at < p_since - interval '1 minute'
            order by finished_at desc limit 1), 0));
        select feed_position, finished_at into v_cursor.last, v_cursor.last_at from _attempts
        where feed_position < v_before order by feed_position desc limit 1;
        v_cursor.since := p_since;
        v_cursor.since_to := (select coalesce(max(feed_position), 0) from _attempts);
    end if;
    v_cursor.last := coalesce(v_cursor.last, 0);
    v_cursor.unread := multirange(int8range(v_cursor.last, null, '()'));
    v_cursor.prunings := (select coalesce(max(serial), 0) from _pruned);
    select coalesce(p_since, '-infinity'), 0, 0 into v_cursor.old_at, v_cursor.old_id, v_cursor.old_attempt
    from _housekeeping where unnumbered_to > coalesce(p_since, '-infinity');
    return v_cursor;
end $$;

-- Refuses a cursor from which history cannot be continued. Returns false on a standby that has yet to reach it.
create or replace function _can_continue(p_cursor _feed_cursor) returns boolean
language plpgsql stable as $$
declare
    v_gone_to timestamptz;
begin
    select max(last_at) into v_gone_to from _pruned
    where serial > p_cursor.prunings and (last_at >= p_cursor.old_at
        or last_position >= lower(p_cursor.unread) and (last_at < p_cursor.since and last_position <= p_cursor.since_to) is not true);
    if v_gone_to is not null then
        perform _refuse(format('retention has passed this cursor, and removed attempts that ended as late as %s: '
            'start again without it, and read more often or keep history longer', v_gone_to), 'CO040');
    elsif p_cursor.last = 0
        or exists (select from _attempts where feed_position = p_cursor.last and finished_at = p_cursor.last_at)
        or exists (select from _pruned where last_position >= p_cursor.last and last_at >= p_cursor.last_at)
    then
        return true;
    elsif not pg_is_in_recovery() or p_cursor.last <= _settled_position() then
        perform _refuse(format('this cursor has read an attempt that ended at %s, and this database lacks it: it is another '
            'database, or lost commits in a restore or a failover. Start again with since, from before the loss',
            p_cursor.last_at), 'CO041');
    end if;
    return false;
end $$;

-- The next unread attempts, in order. They stop before the hundredth gap, so that a cursor stays short.
create or replace function _next_positions(
    p_cursor _feed_cursor, p_count integer, out positions bigint[], out times timestamptz[]
) language plpgsql stable as $$
declare
    v_since constant timestamptz := _earliest_end_after(lower(p_cursor.unread) - 1);
    v_kept integer;
begin
    select coalesce(array_agg(feed_position order by feed_position), '{}'), array_agg(finished_at order by feed_position)
    into positions, times from (
        select stored.* from unnest(p_cursor.unread) part, lateral (
            select feed_position, finished_at from _attempts
            where feed_position >= lower(part) and feed_position < coalesce(upper(part), 9223372036854775807)
                and finished_at >= v_since
            order by feed_position limit p_count) stored
        order by feed_position limit p_count) page;
    select width_bucket(greatest(lower(gap), p_cursor.last), positions) into v_kept
    from unnest((_after_reading(p_cursor, positions, times)).unread) gap order by gap offset 100 limit 1;
    if v_kept = 0 and positions <> '{}' and (select settled_at < _now() - interval '10 minutes' from _housekeeping) then
        perform _refuse('the feed is at its limit of 100 gaps, which rollbacks leave and maintenance closes: '
            'run maintenance, or end the open transaction that has ended an attempt. The cursor is still good', 'CO009');
    elsif v_kept is not null then
        positions := positions[:v_kept];
        times := times[:v_kept];
    end if;
end $$;

-- The cursor after these, which are the first of its unread attempts.
create or replace function _after_reading(p_cursor _feed_cursor, p_positions bigint[], p_times timestamptz[])
returns _feed_cursor language plpgsql stable as $$
declare
    v_count constant integer := cardinality(p_positions);
begin
    if p_positions[v_count] > p_cursor.last then
        p_cursor.last := p_positions[v_count];
        p_cursor.last_at := p_times[v_count];
    end if;
    -- Nothing beyond the last is given up, settled or not: a failover may hand those positions out again.
    p_cursor.unread := p_cursor.unread
        - coalesce((select range_agg(int8range(place, place, '[]')) from unnest(p_positions) place), '{}')
        - multirange(int8range(null, least(_settled_position(), coalesce(p_positions[v_count], p_cursor.last)), '(]'));
    if p_cursor.old_at is null and lower(p_cursor.unread) > p_cursor.since_to then
        p_cursor.since := null;
        p_cursor.since_to := null;
    end if;
    return p_cursor;
end $$;

-- A dropped partition is gone for older snapshots too, which see neither its attempts in the archive nor that it was pruned.
create or replace function _check_partitions() returns void
language plpgsql stable as $$
begin
    if exists (
        select from _history_day
        where not (quiet and unread is null) and _partition(day) is null and exists (
            select from pg_class where relname = _partition_name(day)::name and relnamespace = _namespace()))
    then
        perform _refuse('a partition of history was dropped during this transaction: read the page again', '40001');
    end if;
end $$;

create or replace function feed(
    cursor text default null, since timestamptz default null, page_size integer default 1000,
    resources text[] default null, tenants text[] default null, tasks text[] default null
) returns setof _feed_row language plpgsql stable security definer set search_path from current
set plan_cache_mode = force_custom_plan set jit = off set enable_seqscan = off set timezone = 'UTC' as $$
#variable_conflict use_variable
declare
    v_payloads constant text := current_setting('coordinator.payloads', true);
    -- How many attempts it looks at, whether the filters let them through or not.
    v_count constant integer := case when coalesce(resources, tenants, tasks) is null then page_size else 10000 end;
    v_bytes bigint := 0;
    v_rows integer := 0;
    v_is_full boolean := false;
    v_cursor _feed_cursor;
    v_positions bigint[];
    v_times timestamptz[];
    v_from timestamptz;
    v_to timestamptz;
    v_old record;
    v_row _feed_row;
    v_end _feed_row;
begin
    if (page_size between 1 and 10000) is not true then
        perform _refuse('a page of the feed has from 1 to 10000 attempts', case when page_size > 0 then 'CO009' else '22023' end);
    elsif cursor is not null and since is not null then
        perform _refuse('since says where to start, and so does a cursor: give one');
    end if;
    perform _find_resource(asked) from unnest(resources) asked where not exists (select from _resource where name = asked);
    v_cursor := case when cursor is null then _first_feed_cursor(since) else _parse_feed_cursor(cursor) end;
    if not _can_continue(v_cursor) then
        v_end := jsonb_populate_record(v_end, jsonb_build_object('cursor', cursor, 'more', false));
        return next v_end;
        return;
    end if;
    v_cursor.prunings := greatest(v_cursor.prunings, (select max(serial) from _pruned));

    -- The attempts without a position come first, in the order of their ends.
    if v_cursor.old_at is not null then
        v_from := v_cursor.old_at;
        v_to := (select unnumbered_to from _housekeeping);
        select finished_at, id, attempt into v_old from _attempts
        where (feed_position > 0) is not true and finished_at between v_from and v_to
            and (finished_at, id, attempt) > (v_cursor.old_at, v_cursor.old_id, v_cursor.old_attempt)
        order by finished_at, id, attempt offset v_count - 1 limit 1;
        v_to := coalesce(v_old.finished_at, v_to);
    else
        select positions, times into v_positions, v_times from _next_positions(v_cursor, v_count);
        select min(moment), max(moment) into v_from, v_to from unnest(v_times) moment;
        select null::timestamptz as finished_at, null::bigint as id, null::bigint as attempt into v_old;
    end if;

    perform set_config('coordinator.payloads', 'hidden', true) where not _caller_sees_payloads();
    for v_row in
        select null, null, * from history
        where finished_at between v_from and v_to
            and case when v_cursor.old_at is null then feed_position = any(v_positions) else (feed_position > 0) is not true
                and (finished_at, id, attempt) > (v_cursor.old_at, v_cursor.old_id, v_cursor.old_attempt)
                and ((finished_at, id, attempt) > (v_old.finished_at, v_old.id, v_old.attempt)) is not true end
            and (finished_at < v_cursor.since and feed_position <= v_cursor.since_to) is not true
            and (resources is null or resource = any(resources)) and (tenants is null or tenant = any(tenants))
            and (tasks is null or task = any(tasks))
        order by feed_position, finished_at, id, attempt limit page_size
    loop
        return next v_row;
        v_rows := v_rows + 1;
        v_bytes := v_bytes + octet_length(v_row::text);
        v_is_full := v_rows = page_size or v_bytes >= 8 << 20;
        exit when v_is_full;
    end loop;
    perform set_config('coordinator.payloads', v_payloads, true), _check_partitions();

    if v_cursor.old_at is null then
        v_end.more := v_is_full or cardinality(v_positions) = v_count;
        v_rows := case when v_is_full then array_position(v_positions, v_row.feed_position) else cardinality(v_positions) end;
        v_cursor := _after_reading(v_cursor, v_positions[:v_rows], v_times[:v_rows]);
    else
        v_end.more := true;
        select finished_at, id, attempt into v_cursor.old_at, v_cursor.old_id, v_cursor.old_attempt from (values
            (true, v_row.finished_at, v_row.id, v_row.attempt),
            (false, v_old.finished_at, v_old.id, v_old.attempt)) ends (is_full, finished_at, id, attempt)
        where is_full = v_is_full;
    end if;
    v_end.cursor := _feed_cursor_text(v_cursor);
    return next v_end;
end $$;

comment on column history.feed_position is
    'Names the attempt in the feed, which may give a lower one later. Null for attempts from before release 0.2.0.';
comment on function feed is
    'The next page of history: rows of that view, and then a row that has only cursor, for the next call, and more, which '
    'says whether to call at once. Without a cursor it starts at since, or at the oldest attempt. The lists filter.';
