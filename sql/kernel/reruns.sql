-- Attempts that end through no fault of their job, and so are not counted: what bounds them.
-- The state is kept in the job's options, under names that no caller can set.
--
-- Lost workers. When a worker dies with several jobs, nobody knows which of them killed it, so
-- none is charged. One that keeps losing its workers gets one to itself (`alone`), and if that
-- dies too, all its losses count.

-- The ending of a job whose worker had fetched it and then stopped renewing. Its lease is locked.
create or replace function _judge_loss(inout ending _ending)
language plpgsql as $$
declare
    s _lease := (select _lease from _lease where id = ending.id);
    v_options jsonb := coalesce(s.declared, '{}') || s.options;
    v_max bigint := coalesce((v_options -> 'max_attempts')::bigint, 3);
    v_losses bigint := coalesce((s.options -> 'losses')::bigint, 0);
begin
    -- max_attempts 1 is how a job says that it must never start twice.
    if v_max > 1 and not s.options ? 'alone' and exists (select from _mark where id = s.id and kind = 'company') then
        s.spent := s.spent - 1;
        s.options := s.options || jsonb_build_object('losses', v_losses + 1);
        ending.error := ending.error || '; it had other jobs too, so this attempt does not count';
        -- Running alone idles a worker, so wait for the last attempt, but for 2 to 5 losses.
        if v_losses + 1 >= least(greatest(v_max - s.spent - 1, 2), 5) then
            s.options := s.options || '{"alone": true}';
        end if;
    elsif v_losses > 0 then
        s.spent := s.spent + v_losses;
        s.options := s.options - 'losses' - 'alone';
        ending.error := ending.error || format('; it had no other job, so the %s lost before count too', v_losses);
        ending.delay := _seconds(_backoff(v_options, s.spent));  -- its former neighbours go first
    else
        return;
    end if;
    update _lease set spent = s.spent, options = s.options where id = s.id returning ctid into ending.lease_row;
end $$;

-- Marks those of the owners' fetched jobs that are not alone on their worker. A worker's leases may
-- be recovered in different turns, and the last would otherwise seem to have been the only one.
create or replace function _mark_company(p_resource_id bigint, p_owners text[]) returns void
language plpgsql as $$
begin
    -- Under this ledger's name, so that it meets no row that another turn is writing.
    insert into _mark (id, kind, owner)
    select s.id, 'company', p_resource_id::text
    from (select distinct owner from unnest(p_owners) owner) lost, lateral (
        select id, count(*) over () as jobs from _lease
        where owner = lost.owner and delivery is not null
            and (delivery > (select delivered from _worker where owner = lost.owner)) is not true) s
    where s.jobs > 1
        and not exists (select from _mark where id = s.id and kind = 'company' and owner = p_resource_id::text offset 0);
end $$;

-- Whether a job that runs alone must still wait for its worker's other jobs. It waits five minutes
-- at most, since one of them may never end, or may be waiting for its slot.
create or replace function _awaits_empty_worker(p_owner text, p_delivery bigint, p_admitted_at timestamptz)
returns boolean language plpgsql as $$
begin
    return p_admitted_at > _now() - interval '5 minutes'
        and exists (select from _lease where owner = p_owner and delivery < p_delivery);
end $$;

-- Backpressure. It ends a job after the job's queue_timeout or, without one, after a day of nothing else.
create or replace function _refused_too_long(s _lease, p_options jsonb, p_now timestamptz) returns boolean
language plpgsql stable as $$
begin
    if p_options ? 'queue_timeout' then
        return p_now >= _span(p_options -> 'queue_timeout')
            + greatest(s.enqueued_at, (p_options ->> 'run_at')::timestamptz);
    end if;
    return p_now >= (s.options ->> 'refused_since')::timestamptz + interval '24 hours'
        and not _made_progress(s.id, s.attempt);
end $$;

-- Arguments that the worker does not understand. The job comes round again, more and more slowly,
-- until a newer worker gets it or its deploy_wait is over. That counts up to the attempt's start,
-- so judge_attempt and the ending itself agree.
create or replace function _await_newer_worker(inout ending _ending)
language plpgsql as $$
declare
    s _lease := (select _lease from _lease where id = ending.id and token = ending.token);
    v_limit double precision := coalesce(((coalesce(s.declared, '{}') || s.options) -> 'deploy_wait')::double precision, 900);
    v_waited double precision := coalesce(_seconds(s.admitted_at - (s.options ->> 'not_understood_since')::timestamptz), 0);
begin
    if v_waited < v_limit then
        ending.spend := false;
        ending.delay := least(greatest(least(v_waited / 4, greatest(v_limit / 60, 15)), 1), v_limit - v_waited);
    else
        ending.state := 'failed';
        ending.retry := false;
        ending.error := ending.error || case when v_limit > 0
            then format('; no worker that understands them came in %s s', v_limit) else '' end;
    end if;
end $$;

-- What `why` adds for such a job.
create or replace function _deploy_note(p_id bigint) returns text
language plpgsql stable as $$
begin
    return coalesce((
        select format('; it has waited since %s for a worker that understands its arguments%s',
            date_trunc('second', (options ->> 'not_understood_since')::timestamptz),
            case when _caller_sees_payloads() then ' (' || (_last_attempt(p_id)).error || ')' end)
        from _waiting where id = p_id and options ? 'not_understood_since'), '');
end $$;

-- A job's options for the attempt after h.
create or replace function _next_options(h _history) returns jsonb
language plpgsql stable as $$
begin
    h.options := h.options - 'lasts';
    if h.cause = 'not_understood' and h.state = 'interrupted' then
        return jsonb_build_object('not_understood_since', h.finished_at) || h.options;
    end if;
    h.options := h.options - 'not_understood_since';
    if h.cause = 'backpressure' then
        return h.options - 'losses' - 'alone' || case
            when h.options ? 'refused_since' and not _made_progress(h.id, h.attempt) then '{}'
            else jsonb_build_object('refused_since', h.finished_at) end;
    end if;
    return case when h.state = 'interrupted' then h.options else _without_reruns(h.options) end;
end $$;

create or replace function _without_reruns(p_options jsonb) returns jsonb
language sql immutable return p_options - 'losses' - 'alone' - 'refused_since';
