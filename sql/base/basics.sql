-- A tour of the kernel
--
--     request --> _waiting --> _promote --> _lease --> _history
--                                  ^
--               slots, hosts, tenants and the other gates
--
-- A request is a ticket (its owner waits, then does the work) or a job (any able worker runs it).
-- It is in exactly one of _waiting and _lease until it ends, and each attempt leaves one row in
-- _history. Whatever the caller asked for travels with it in one `options` object.
--
-- Lanes. Requests of the same shape (task or owner, tenant, priority terms, weight and so on) are
-- blocked and unblocked together, and among them the order is first come, first served. Such a
-- group is a lane. Promotion chooses among the heads of lanes, so a million blocked requests cost
-- as much as one, and a change to aging re-ranks lanes and no request. A lane is looked up by the
-- generation in its ledger, which keeps the search away from old row versions (_next_generation).
--
-- Notes. Enqueue runs inside users' long transactions, so it writes no shared row: it appends a
-- note to _arrival, which the next turn folds into _lane.
--
-- Turns. Everything else happens in a turn: _open locks the resource's _ledger row and reads the
-- clock; the caller makes its change to a copy of that row; _advance folds notes, recovers what is
-- due, promotes, and writes the row once. There is no leader and no daemon.
--
-- Offers. A worker's _worker row says what it runs and how many more jobs it can start. Promotion
-- grants a ticket to its owner and a job to an offer, and passes over lanes that have no taker.
--
-- Payloads. Arguments and results may be stored in an envelope: read them as base/envelopes.sql says.
--
-- Runners. A job with `labels` goes to no worker: a runner claims it over HTTP (features/fleet/fleet.sql).
--
-- Parking. A job that waits for a time, its children or its dependencies stays in _waiting, outside
-- its lane. features/trees/mail.sql explains how the end of one job wakes another.
--
-- History. Old days move from _history to _archive (admin/partitions.sql), so read it through
-- _attempts_of(id) or the view _attempts.
--
-- Lock order
--
--     1. idempotency keys, sorted, then the call id; or a tree's advisory lock, to cancel
--     2. the caller's own _worker row
--     3. _lease rows
--     4. _budget rows
--     5. _ledger rows, by id
--
-- Whoever holds a ledger waits for nothing but later ledgers: every other lock is taken with SKIP
-- LOCKED, or guards rows that only the ledger's holder writes. Renewal and assert_fence take the
-- lease row alone. A turn only tries a _model_host row, and whoever waits for one holds no ledger.
--
-- Conventions
--
-- Names that start with an underscore are private. Nothing names the schema: public functions pin
-- search_path to it as they are installed, and private ones run beneath them. Views run under the
-- reader's path, so a function that a view calls has a RETURN body, which is bound at install. A
-- function that sets plan_cache_mode gets the other planner settings of admin/plans.sql too. In private
-- functions `r` is the resource's settings, `l` the turn's copy of its ledger, p_ a parameter and
-- v_ a local.
--
-- SQLSTATEs
--
--     CO001 unknown resource    CO004 queue full         CO007 capacity mismatch
--     CO002 lease lost          CO005 resource locked    CO008 unknown request
--     CO003 resource draining   CO006 unknown worker     CO009 over a limit
--     CO010 budget exhausted    CO011 unknown budget     CO012 reservation conflict
--     CO013 unknown reservation CO014 key conflict
--     CO020 cycle               CO021 tree too deep      CO022 replay differs
--     CO023 parent cancelled
--     CO030 invalid step        CO031 already completed  CO032 unknown schedule
--     CO051 not authorized
--     CO060 unknown model       CO061 can never fit      CO062 runtime unavailable
--     CO063 load failed         CO064 unknown host       CO065 host in use
--     22023 invalid argument

-- The one clock. Tests replace this function; a setting would let any role expire every lease.
create or replace function _now() returns timestamptz
language sql volatile as $$ select pg_catalog.clock_timestamp() $$;

create or replace function _seconds(p_span interval) returns double precision
language sql immutable as $$ select pg_catalog.date_part('epoch', p_span) $$;

create or replace function _span(p_seconds jsonb) returns interval
language sql immutable as $$ select p_seconds::double precision * interval '1 second' $$;

create or replace function _refuse(p_message text, p_code text default '22023') returns void
language plpgsql as $$
begin
    raise exception using message = p_message, errcode = p_code;
end $$;

-- Users' text in a message: quoted, on one line, and short.
create or replace function _quoted(p_text text) returns text
language sql stable as $$
    select coalesce(pg_catalog.to_json(pg_catalog.left(p_text, 80))::text, 'null')
$$;

create or replace function _check_name(p_what text, p_name text) returns void
language plpgsql as $$
begin
    if coalesce(p_name, '') = '' then
        perform _refuse(format('%s must not be empty', p_what));
    elsif length(p_name) > 255 then
        perform _refuse(
            format('%s is %s characters long; the limit is 255', p_what, length(p_name)), 'CO009');
    end if;
end $$;

create or replace function _find_resource(p_name text) returns _resource
language plpgsql stable as $$
declare
    r _resource;
begin
    select * into r from _resource where name = p_name;
    if not found or r.dropped then
        perform _refuse(format('unknown resource %s: register it first', _quoted(p_name)), 'CO001');
    end if;
    return r;
end $$;

-- Comments on those of a view's columns that p_comments names, so that views can share them.
create or replace function _describe_columns(p_view text, p_comments jsonb) returns void
language plpgsql as $$
declare
    v_column text;
begin
    for v_column in select attname from pg_attribute where attrelid = p_view::regclass and p_comments ? attname loop
        execute format('comment on column %I.%I is %L', p_view, v_column, p_comments ->> v_column);
    end loop;
end $$;
