-- History is in two tables: admin/partitions.sql says why. To find one request, see base/lookups.sql.

-- Names the columns, so that an upgrade can add one to _history and then to _archive.
create or replace view _partitioned as
select id, resource_id, attempt, spent, token, enqueued_at, ready_at, admitted_at, finished_at, retry_at, weight,
    state, cause, task, owner, host, slots, also_slots, options, usage, error, args, result, feed_position
from _history;

create or replace view _attempts as table _partitioned union all table _archive;
