-- The clock, errors, and look-ups that everything shares. Start with sql/README.md.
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
--     CO033 already ended       CO034 erased
--     CO040 cursor expired      CO041 cursor diverged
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
