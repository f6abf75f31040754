-- What a workspace may ask for, and what it has reported.

alter table _workspace
    add max_priority integer not null default 100,
    add max_lease_ttl interval not null default '1 hour',
    add budgets text[] not null default '{}';  -- those that are not per tenant, and that it may use

-- A bucket with a tenant and without per_tenant is that workspace's copy of the resource's bucket.
-- No default at first: PostgreSQL refuses to add one to a row type that a RETURN function takes.
alter table _bucket
    add per_tenant boolean,
    add minute_ends_at timestamptz,  -- of a copy: its workspace holds the others back no longer than this
    add heard_until timestamptz;     -- and by backpressure, no longer than this
update _bucket set per_tenant = tenant <> '';
alter table _bucket alter per_tenant set default false, drop constraint _bucket_pkey, add primary key (resource_id, tenant, per_tenant);

alter table _permit add further boolean not null default false;  -- the lease took a permit or reported a call
