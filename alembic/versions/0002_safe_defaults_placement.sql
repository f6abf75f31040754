-- Hosts' tags and devices, time limits, and placement: backfill, preemption and gangs.

alter table _resource
    add backfill boolean, add slots_per_device integer, add default_time_limit interval, add max_time_limit interval,
    add declared_hosts_only boolean, add declared_tenants_only boolean;
update _resource set backfill = false, declared_hosts_only = false, declared_tenants_only = false;

alter table _ledger add placed boolean;  -- a gate places each request, in place of promotion by counts
update _ledger set placed = false;
alter table _ledger alter placed set default false;

alter table _host
    add declared boolean not null default false,
    add tags text[] not null default '{}',
    add disabled int4multirange not null default '{}',
    add usable int4multirange not null default '{}',  -- this and the next two follow from the rest
    add size integer not null default 0,              -- the largest weight that it could ever take
    add room bigint not null default 0;               -- the largest that fits now
alter table _host add disabled_by_apply int4multirange not null default '{}';  -- the rest were disabled by hand
insert into _host (resource_id, host)
select distinct r.id, k.host from _worker k join _resource r on r.id = any(k.resources)
where r.per_host is not null and k.host is not null on conflict do nothing;
update _host set declared = _host.capacity is not null, size = coalesce(_host.capacity, r.per_host),
    usable = int4multirange(int4range(0, coalesce(_host.capacity, r.per_host))),
    room = coalesce(_host.capacity, r.per_host) - busy
from _resource r where r.id = resource_id and r.per_host is not null;
create index _host_fit on _host (resource_id, (busy = 0), room, host);
create index _worker_host on _worker (host) where host is not null;

create index _waiting_short on _waiting (lane, ((options -> 'planned_limit')::double precision), queued_at, id)
    where parked is null and options ? 'planned_limit';

-- The leases of a placed resource, so that those of other resources need no further index.
create table _running (
    resource_id bigint not null,
    id bigint not null,
    job bigint not null,          -- its own id, or that of the job whose member it is
    host text not null,           -- '' unless the resource has slots per host
    slots int4multirange not null,
    weight integer not null,
    members integer not null,
    tenant text not null,
    static bigint not null,
    owner text,
    admitted_at timestamptz not null,
    ends_by timestamptz,          -- null: not known
    preemptible boolean not null,
    stopped_for bigint,           -- the request that has preempted it
    primary key (id, resource_id)
);
create index _running_host on _running (resource_id, host, ends_by);
create index _running_end on _running (resource_id, ends_by) where ends_by is not null;
create index _running_preemptible on _running (resource_id, static) where preemptible;
create index _running_job on _running (job) where preemptible;
create index _running_stopped on _running (stopped_for) where stopped_for is not null;

-- What is held back for a waiting request, on each of its hosts.
create table _promise (
    resource_id bigint not null,
    id bigint not null,
    host text not null,             -- as in _running, and '' if only its tenant's slots are held back
    slots int4multirange not null,
    weight integer not null,
    tenant text not null,
    static bigint not null,
    rank numeric not null,
    starts_by timestamptz,          -- null: not known
    firm boolean not null,          -- it outlasts the turn, since it was the first
    stops boolean not null,         -- it outlasts the turn, since work was preempted for it
    lapses_at timestamptz,          -- once that work has gone
    primary key (resource_id, id, host)
);

do $$
declare
    v_table text;
begin
    foreach v_table in array array['_running', '_promise'] loop
        execute format(
            'alter table %I set (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 0, '
            'autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false)', v_table);
    end loop;
end $$;

-- A waiting request as placement sees it.
create type _wish as (
    id bigint,
    shape jsonb,
    tenant text,
    weight integer,        -- on each host
    members integer,
    static bigint,
    rank numeric,
    tags tsquery,
    tenant_room bigint,    -- null: no limit
    total_room bigint,
    promises _promise[],   -- those to others that it must keep
    any_tenant boolean,    -- for preemption: lower priority counts in other tenants too
    spare jsonb            -- and by how many slots each tenant is above what it may keep
);

-- Where a request, or one member, can start now. A ticket needs no offer.
create type _spot as (
    host text,
    slots int4multirange,
    offer _offer
);

-- A job or a ticket that could be preempted, as seen from one host.
create type _victim as (
    job bigint,
    tenant text,
    weight bigint,          -- on all of its hosts
    slots int4multirange,   -- those here that the request could use
    frees_worker boolean,
    by_priority boolean,
    admitted_at timestamptz
);
