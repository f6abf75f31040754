-- The public views of residency. A view only ever gains columns, at its end.

create or replace view models as
select m.model, m.host, m.runtime, m.kind, m.state, m.bytes, uses.running, m.parallel,
    (select coalesce(sum(_lane.depth), 0)::bigint from _model_name join _lane on _lane.shape ->> 'model' = _model_name.name
     where _model_name.model_id = m.id) as queued,
    m.pinned, m.reserved, m.priority, m.control, m.url,
    array(select name from _model_name where model_id = m.id order by name) as names,
    m.declared and m.down is null and not _model_host.closing and _model_host.expires_at > (select _now())
        and (m.retry_at > (select _now())) is not true as available,
    case when m.state in ('ready', 'checking', 'draining') then m.ready_at end as loaded_at,
    greatest(m.last_used_at, uses.ended_at) as last_used_at,
    case when m.state = 'ready' and uses.running = 0 and not m.pinned and m.control <> 'advisory' then nullif(
        case when uses.ended_at is null then m.expires_at when m.keep_alive = 'infinity' then 'infinity'
            else greatest(uses.ended_at + m.keep_alive * interval '1 second', m.extended_until) end,
        'infinity') end as expires_at,
    nullif(m.load_time, '0') as load_time, m.failures, m.retry_at,
    case when (table _payloads_shown) then coalesce(m.down, m.error) else _error_type(coalesce(m.down, m.error)) end
        as error,
    (terms.price -> 'input')::numeric as input_price, (terms.price -> 'output')::numeric as output_price,
    (terms.price -> 'cached_input')::numeric as cached_input_price, (terms.price -> 'cache_write')::numeric as cache_write_price,
    terms.price ->> 'currency' as currency, coalesce(terms.fallbacks, '{}') as fallbacks,
    case when m.held_until > (select _now()) then m.held_until end as held_until
from _model m
join _model_host on _model_host.host = m.host
cross join lateral (
    select (array_agg(_price_of(setting) order by setting.key <> _model_key(m.model), setting.key)
            filter (where setting.currency is not null))[1] as price,
        (array_agg(setting.fallbacks::text order by setting.key <> _model_key(m.model), setting.key)
            filter (where setting.fallbacks is not null))[1]::text[] as fallbacks
    from _model_setting setting where setting.key in (select key from _model_name where model_id = m.id)) terms
cross join lateral (
    select count(*) filter (where ended_at is null) as running, max(ended_at) as ended_at
    from _memory_use where host = m.host and model_id = m.id) uses;

create or replace view model_hosts as
select _model_host.host,
    case when _model_host.expires_at <= (select _now()) then 'down'
        when _model_host.closing then 'closing' else 'up' end as state,
    _model_host.budget as budget_bytes, loaded.bytes as model_bytes, plain.bytes as plain_bytes,
    _model_host.budget - loaded.bytes - plain.bytes as free_bytes, loaded.count as loaded, _model_host.max_loaded,
    _model_host.max_wait, _model_host.min_dwell, _model_host.anti_thrash, _model_host.owner as agent,
    _model_host.expires_at - case when _model_host.owner is null then '0' else _model_host.ttl end as seen_at
from _model_host
cross join lateral (
    select coalesce(sum(bytes), 0)::bigint as bytes, count(*) filter (where control <> 'advisory') as count
    from _model where host = _model_host.host and state <> 'unloaded') loaded
cross join lateral (
    select coalesce(sum(bytes), 0)::bigint as bytes from _memory_use
    where host = _model_host.host and ended_at is null) plain
where not _is_remote(_model_host);

create or replace view model_events as
select id, at, host, runtime, model, event, reason, bytes, request_id,
    case when (table _payloads_shown) then details else details - 'error' end as details
from _model_event;

create or replace view model_calls as
select h.id, h.attempt, r.name as resource, h.task, h.options ->> 'tenant' as tenant, called.model,
    case when h.token is not null then h.options #>> '{placement,host}' end as host,
    h.state, h.cause, h.finished_at,
    greatest(coalesce(h.admitted_at, h.finished_at) - h.ready_at, '0') as waited,
    h.finished_at - h.admitted_at as ran,
    _usage(h.usage, 'input_tokens')::bigint as input_tokens,
    _usage(h.usage, 'output_tokens')::bigint as output_tokens,
    caller.id as token_id, (select name from _token where id = caller.id) as token_name,
    case when h.token is not null then h.options #>> '{placement,runtime}' end as runtime,
    _usage(h.usage, h.options #>> '{price,currency}') as cost, h.options #>> '{price,currency}' as currency,
    coalesce(_usage(h.usage, 'estimated') > 0, false) as estimated,
    _usage(h.usage, 'cached_input_tokens')::bigint as cached_input_tokens, h.options ->> 'fallback_for' as fallback_for,
    _model_key(called.model) as model_key
from _attempts h
join _resource r on r.id = h.resource_id
cross join lateral (
    select coalesce(case when h.token is not null then h.options #>> '{placement,model}' end, h.options ->> 'model')) called (model)
cross join lateral (select case when _is_uuid(h.options ->> 'by_token') then (h.options ->> 'by_token')::uuid end) caller (id)
where h.options ? 'model' and not h.options ? 'control';

comment on view models is 'One row for each model that a runtime of a host can load.';
comment on column models.model is 'The model''s name.';
comment on column models.host is 'The host that serves this copy.';
comment on column models.runtime is 'The runtime''s name in the host''s configuration.';
comment on column models.kind is 'The kind of runtime, such as ollama, llama-server, process, advisory or remote.';
comment on column models.state is
    'unloaded, loading, ready, checking, draining or unloading. All but the first take memory.';
comment on column models.bytes is 'The memory that it takes when loaded.';
comment on column models.running is 'Live leases on this copy.';
comment on column models.parallel is 'The most leases that this copy takes at once.';
comment on column models.queued is 'Requests that wait for the model, on whichever host.';
comment on column models.pinned is 'It is kept loaded.';
comment on column models.reserved is 'Room is kept for it, loaded or not.';
comment on column models.priority is 'The lowest is evicted first.';
comment on column models.control is 'full, keep-alive or advisory: what the agent can do to it.';
comment on column models.url is 'The runtime''s base URL.';
comment on column models.names is 'Every name by which a request can ask for it.';
comment on column models.available is 'Its agent and runtime are up, and no failed load is being waited out.';
comment on column models.loaded_at is 'When it became ready.';
comment on column models.last_used_at is 'When its last call ended.';
comment on column models.expires_at is 'When it will be unloaded if it stays idle. Null: in use, or never.';
comment on column models.load_time is 'How long its last load took.';
comment on column models.failures is 'Failed loads since the last good one.';
comment on column models.retry_at is 'No load is tried before this.';
comment on column models.error is 'Why its runtime does not answer, or why its last load failed. Only its type without the right to read payloads.';
comment on column models.input_price is 'For a million tokens. Null: it has no price.';
comment on column models.output_price is 'For a million tokens.';
comment on column models.cached_input_price is 'For a million input tokens read from the provider''s cache. Null: input_price.';
comment on column models.cache_write_price is 'For a million input tokens written to that cache. Null: input_price.';
comment on column models.currency is 'The kind of charge that its prices are in.';
comment on column models.fallbacks is 'The models that the gateway tries in its place, in order.';
comment on column models.held_until is 'Its runtime gets no calls until then: it refused one, has no quota left or was out of reach.';

comment on view model_hosts is 'The memory of each host that has run an agent.';
comment on column model_hosts.host is 'The host''s name.';
comment on column model_hosts.state is 'up, closing or down: whether its agent runs.';
comment on column model_hosts.budget_bytes is 'The memory that may be handed out.';
comment on column model_hosts.model_bytes is 'Taken by models, those that are loading or unloading included.';
comment on column model_hosts.plain_bytes is 'Held by leases that asked for memory.';
comment on column model_hosts.free_bytes is 'What is left. Negative if a runtime holds more than it was given.';
comment on column model_hosts.loaded is 'Models that count against max_loaded.';
comment on column model_hosts.max_loaded is 'The most models at once. Null: no limit.';
comment on column model_hosts.max_wait is 'How long loaded models may be preferred to one that waits.';
comment on column model_hosts.min_dwell is 'How long after its last use a model is safe from eviction.';
comment on column model_hosts.anti_thrash is 'How long after its eviction a model may not evict another.';
comment on column model_hosts.agent is 'The owner that last held the host. Null after a clean stop.';
comment on column model_hosts.seen_at is 'When the agent last called.';

comment on view model_events is 'Loads, evictions and all else that befell models and hosts. Kept as long as history.';
comment on column model_events.id is 'Rises in the order of a host''s events.';
comment on column model_events.at is 'When it happened.';
comment on column model_events.host is 'The host.';
comment on column model_events.runtime is 'The runtime. Null for an event of the whole host.';
comment on column model_events.model is 'The model. Null for an event of a host or runtime.';
comment on column model_events.event is
    'load_started, loaded, load_failed, found (loaded from outside), drain_started, unload_started, unloaded, '
    'unload_failed, held, check_started, checked, pinned, unpinned, reserved, unreserved, extended, name_taken (by a '
    'provider''s model), host_started, host_closing, host_stopped, host_dropped, runtime_down or runtime_up.';
comment on column model_events.reason is
    'For a load: demand or pinned. For a failure: error or timeout. For an unload: evicted, expired, requested, '
    'over_budget, runner_exit, load_failed, removed or shutdown. For held: dwell or anti_thrash. For a check: '
    'reported or new_agent. For a pin, reservation or extension: declared or requested.';
comment on column model_events.bytes is 'The model''s size.';
comment on column model_events.request_id is 'The request that caused it, if one did.';
comment on column model_events.details is 'More, such as seconds, exit_code or, with the right to read payloads, error.';

comment on view model_calls is 'The part of history that asked for a model, with where each attempt ran.';
comment on column model_calls.id is 'The request.';
comment on column model_calls.attempt is 'The attempt, from 1.';
comment on column model_calls.resource is 'The resource in whose queue it waited.';
comment on column model_calls.task is 'The job''s task. Null for a ticket.';
comment on column model_calls.tenant is 'The tenant.';
comment on column model_calls.model is 'The model.';
comment on column model_calls.host is 'The host that served the model. Null if it was never admitted.';
comment on column model_calls.state is 'How it ended.';
comment on column model_calls.cause is 'Why it did not complete.';
comment on column model_calls.finished_at is 'When it ended.';
comment on column model_calls.waited is 'Time in the queue, loading included.';
comment on column model_calls.ran is 'How long it held the lease.';
comment on column model_calls.input_tokens is 'As reported at release.';
comment on column model_calls.output_tokens is 'As reported at release.';
comment on column model_calls.token_id is 'The token that called.';
comment on column model_calls.token_name is 'Its name, for as long as the token is kept.';
comment on column model_calls.runtime is 'The runtime that served it.';
comment on column model_calls.cost is 'Its tokens at the price that the model had when the call came. Null: no price, or no counts.';
comment on column model_calls.currency is 'The unit of the cost.';
comment on column model_calls.estimated is 'The runtime did not give all the counts, so the gateway estimated them.';
comment on column model_calls.cached_input_tokens is 'The part of the input that the runtime had in its cache.';
comment on column model_calls.fallback_for is 'The model that was asked for, if this one stood in for it.';
comment on column model_calls.model_key is 'The model''s name in lower case, without library/ and :latest.';
