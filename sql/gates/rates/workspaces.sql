-- What a workspace reports is not trusted: it may hold the others back for a minute, and the rest
-- falls on itself.
--
-- At its first report on a resource's rate, a workspace gets a copy of the bucket. From
-- then on its requests need both, and draw on both. The copy takes every report in full, so a
-- workspace by itself is paced exactly as it says. The resource's bucket takes what ends within the
-- workspace's minute. Reports share that minute until the workspace is admitted again.

-- How long a workspace must report no backpressure before the others are held back by it again.
create or replace function _quiet_time() returns interval
language sql immutable return interval '10 minutes';

create or replace function _workspace_copy(p_rate _rate, p_workspace text, p_now timestamptz) returns _bucket
language plpgsql stable as $$
declare
    v_bucket _bucket;
begin
    if (_copied_rate(p_rate.resource_id, p_workspace)).resource_id is not null then
        return _bucket_now(p_rate, p_workspace, p_now);
    end if;
    v_bucket := _bucket_now(p_rate, '', p_now);
    v_bucket.tenant := p_workspace;
    v_bucket.blocked_until := null;
    v_bucket.awaited_until := null;
    v_bucket.check_at := p_now + _quiet_time();
    return v_bucket;
end $$;

-- Starts a minute, unless one is running or the others have yet to have theirs.
create or replace function _with_minute(inout bucket _bucket, p_now timestamptz)
language plpgsql stable as $$
begin
    if bucket.minute_ends_at is null or (
        greatest(bucket.minute_ends_at, bucket.blocked_until) + interval '1 minute' <= p_now
            and not bucket.levels @? '$.* ? (@ < 0)')
    then
        bucket.minute_ends_at := p_now + interval '1 minute';
    end if;
end $$;

-- The others can meet the provider's refusal for themselves, so they hear of it only now and then.
-- On its word alone, their learned rate falls no lower than half of the initial one; and never
-- below a request a minute.
create or replace function _backpressure_for_workspace(
    p_rate _rate, p_workspace text, p_permitted_at timestamptz, p_retry_at timestamptz, p_now timestamptz
) returns void language plpgsql as $$
declare
    v_copy _bucket := _with_minute(_workspace_copy(p_rate, p_workspace, p_now), p_now);
    v_bucket _bucket := _bucket_now(p_rate, '', p_now);
    v_is_news boolean := (v_copy.blocked_until + _quiet_time() > p_now) is not true;
begin
    if v_is_news then
        v_copy.heard_until := p_now + interval '1 minute';
    end if;
    perform _save_bucket(_after_backpressure(p_rate, v_copy, p_permitted_at, coalesce(p_retry_at, p_now), p_now));
    perform _save_bucket(_after_backpressure(
        p_rate, v_bucket, p_permitted_at,
        case when p_retry_at is not null then least(p_retry_at, v_copy.heard_until, v_copy.minute_ends_at) end,
        p_now, v_bucket.learned >= 2 / 60.0 and v_is_news and v_bucket.learned >= p_rate.initial_rate));
end $$;

-- Use above the estimate counts for everybody if the bucket can make it up within the minute, as
-- a larger estimate would have. Of use that is beyond that, the others bear a minute's refill.
create or replace function _settle_for_workspace(p_rate _rate, p_workspace text, p_unused jsonb, p_now timestamptz)
returns void language plpgsql as $$
declare
    v_bucket _bucket := _bucket_now(p_rate, '', p_now);
    v_copy _bucket := _workspace_copy(p_rate, p_workspace, p_now);
    v_ends_at timestamptz := (_with_minute(v_copy, p_now)).minute_ends_at;
    v_others_wait boolean := exists (
        select from _lane where resource_id = p_rate.resource_id and tenant <> p_workspace and depth > 0);
    v_rule _rule;
    v_level numeric;
    v_excess numeric;
    v_refill numeric;
    v_borne numeric;
begin
    foreach v_rule in array p_rate.rules loop
        v_excess := -(p_unused -> v_rule.unit)::numeric;
        continue when v_excess is null;
        v_level := v_bucket.levels -> v_rule.key;
        v_refill := greatest(_seconds(v_ends_at - p_now), 0) * v_rule.amount / v_rule.seconds;
        v_borne := case
            when v_excess <= 0 then v_excess
            when v_excess <= v_level + v_refill and (v_refill > 0 or not v_others_wait) then v_excess
            when (v_copy.levels -> v_rule.key)::numeric < 0 then 0
            else greatest(least(v_refill, v_level + v_refill), 0) end;
        v_bucket.levels := v_bucket.levels
            || jsonb_build_object(v_rule.key, least(v_level - v_borne, v_rule.burst::numeric));
        if v_excess > 0 and (v_others_wait or v_excess > v_level) then
            v_copy.minute_ends_at := v_ends_at;
        end if;
    end loop;
    perform _save_bucket(v_bucket), _save_bucket(_refunded(p_rate, v_copy, p_unused));
end $$;

-- Those of the amounts that would put a common budget in debt. No time pays that off within a
-- minute, so they count against the workspace alone. Null if there are none.
create or replace function _past_limits(p_budget_id bigint, p_amounts jsonb, p_now timestamptz) returns jsonb
language plpgsql as $$
declare
    b _budget := (select _budget from _budget where id = p_budget_id);
    a _account := _balance(b, '', p_now, false);
begin
    return (
        select jsonb_object_agg(key, value) from jsonb_each(p_amounts)
        where value::numeric > 0 and coalesce((a.used -> key)::numeric, 0) + value::numeric > _amount(b.limits, key));
end $$;
