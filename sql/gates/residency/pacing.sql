-- What runtimes say of their own limits. It holds back that runtime alone.

-- The copy that a lease is on, with its host locked. Null if the token does not hold one.
create or replace function _leased_copy(p_id bigint, p_token bigint) returns _model
language plpgsql as $$
declare
    v_use _memory_use;
begin
    select _memory_use.* into v_use
    from _lease s join _memory_use on _memory_use.id = s.id and _memory_use.attempt = s.attempt
    where s.id = p_id and s.token = p_token and _memory_use.model_id is not null;
    if not found then
        return null;
    end if;
    perform _lock_model_host(v_use.host);
    return (select m from _model m where id = v_use.model_id);
end $$;

-- For a minute at most: then its callers hear from the runtime again how long it will be.
create or replace function _hold_runtime(m _model, p_until timestamptz) returns void
language plpgsql as $$
begin
    update _model set held_until = greatest(held_until, least(p_until, _now() + interval '1 minute'))
    where host = m.host and runtime = m.runtime and url is not distinct from m.url;
end $$;

-- Whether a new call would wait more than a second for a rate that the provider has brought down. In an outage
-- that rate keeps halving, and calls that could fall back would queue for hours.
create or replace function _is_slowed(m _model, p_now timestamptz) returns boolean
language plpgsql stable as $$
begin
    return exists (
        select from _resource r
        join _rate on _rate.resource_id = r.id and _rate.adaptive and not _rate.per_tenant and _rate.tenant = '',
            _bucket_now(_rate, '', p_now) bucket, _ledger_of(r.id) l
        where r.name = m.host and bucket.decreased_at is not null
            and l.depth + 1 - (bucket.levels -> 'adaptive')::double precision > bucket.learned);
end $$;

-- The rates that may learn from a lease's runtime: those of its resources that serve no other. It locks their ledgers.
create or replace function _runtime_rates(p_id bigint, p_token bigint, m _model) returns _rate[]
language plpgsql as $$
declare
    v record := _open_paced(p_id, p_token, null);
begin
    return array(
        select each_rate from unnest(v.paced) paced_resource, unnest(_learners(paced_resource, (v.s).options)) each_rate
        where paced_resource.name = m.host and m.kind = 'remote' or not exists (
            select from _model other
            where (other.host, other.url) is distinct from (m.host, m.url)
                and (paced_resource.name = 'inference' or other.model = m.model)));
end $$;

create or replace function report_inference_backpressure(
    id bigint, token bigint, retry_after text default null, out status text, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    m _model := _leased_copy(id, token);
    v_rate _rate;
begin
    details := '{}';
    status := case when m.id is null then 'lease_lost' else 'recorded' end;
    if m.id is not null then
        perform _hold_runtime(m, coalesce(_retry_after(retry_after, _now()), _now() + interval '0.5 seconds'));
        foreach v_rate in array _runtime_rates(id, token, m) loop
            perform _save_bucket(_after_backpressure(v_rate, _bucket_now(v_rate, v_rate.tenant, _now()), s.admitted_at, null, _now()))
            from _lease s where s.id = id;
        end loop;
    end if;
end $$;
comment on function report_inference_backpressure is
    'For a lease on a model whose runtime refused the call: that runtime gets none until retry_after, or for a minute '
    'if that is sooner. An adaptive rate halves, if its resource serves no other runtime.';

-- What is left is spread until the reset, or over a minute: a day's quota is no reason to wait at noon.
create or replace function report_inference_limits(id bigint, token bigint, limits jsonb, out status text, out details jsonb)
language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    m _model := _leased_copy(id, token);
    v_now timestamptz := _now();
    v_rate _rate;
    v_bucket _bucket;
    v record;
begin
    details := '{}';
    status := case when m.id is null then 'lease_lost' else 'recorded' end;
    if m.id is null then
        return;
    end if;
    select max(coalesce(reset_at, v_now + interval '1 second')) filter (where "left" < 1) as empty_until,
        min("left" / greatest(least(_seconds(reset_at - v_now), 60), 0.001)) as pace
    into v from jsonb_to_recordset(limits) given ("left" double precision, reset text), _retry_after(reset, v_now) reset_at;
    if v.empty_until is not null then
        perform _hold_runtime(m, v.empty_until);
    elsif v.pace is not null then
        foreach v_rate in array _runtime_rates(id, token, m) loop
            continue when not v_rate.adaptive;
            v_bucket := _bucket_now(v_rate, v_rate.tenant, v_now);
            v_bucket.decreased_at := case when v.pace < v_bucket.learned then v_now else v_bucket.decreased_at end;
            v_bucket.learned := least(greatest(v.pace, v_rate.min_rate), v_rate.max_rate);
            v_bucket.changed_at := v_now;
            v_bucket.successes_at_change := v_bucket.successes;
            perform _save_bucket(v_bucket);
            perform _take_turn(woken) from unnest(_send_wake('rate/', v_rate.resource_id)) woken;
        end loop;
    end if;
end $$;
comment on function report_inference_limits is
    'For a lease on a model: what its provider''s rate-limit headers say, as a list of {left, reset}, where `left` '
    'counts calls like this one. The tightest sets the adaptive rate, and holds the runtime if it is below 1.';
