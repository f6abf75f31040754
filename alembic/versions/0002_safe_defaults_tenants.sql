-- Tenants that set_tenant has named, for declared_tenants_only. One that has settings already counts.
alter table _tenant add declared boolean;
update _tenant set declared = true where num_nonnulls(slot_limit, share) > 0;
insert into _tenant (resource_id, tenant, declared, accrued_at)
select distinct resource_id, tenant, true, now() from _rate where tenant <> ''
on conflict (resource_id, tenant) do update set declared = true;
