-- How long the record is kept, and maintenance for those who run no library client.

create or replace function set_retention(history interval default null, totals interval default null)
returns void language plpgsql security definer set search_path from current as $$
begin
    if history not between '1 day' and '100 years' or totals not between '1 day' and '100 years' then
        perform _refuse(format('a retention must be from 1 day to 100 years, not %s', concat_ws(' and ', history, totals)));
    end if;
    update _housekeeping set
        retention = coalesce(history, retention), totals_retention = coalesce(totals, totals_retention);
end $$;

create or replace view retention as
select retention as history, totals_retention as totals, (select min(finished_at) from _history) as oldest_at,
    nullif(totalled_to, '-infinity') as totalled_to
from _housekeeping;

-- A procedure that commits can have neither its owner's rights nor a search path of its own.
do $$
begin
    execute format($procedure$
        create or replace procedure run_maintenance() language plpgsql as $body$
        declare
            v_more boolean;
        begin
            for i in 1 .. 10000 loop
                v_more := (%1$I.maintain()).wake_in < 1;
                commit;
                exit when not v_more;
            end loop;
            perform %1$I.prune_history();
        end $body$
    $procedure$, current_schema());
end $$;

comment on function set_retention is
    'Sets how long history is kept, and how long hourly totals and changes of settings are.';
comment on procedure run_maintenance is
    'Calls maintain until it has caught up, then prune_history. For pg_cron; call it outside a transaction.';
comment on view retention is 'How long the record is kept. It has one row.';
comment on column retention.history is 'For history, and for the steps, receipts, charges and events beside it.';
comment on column retention.totals is 'For hourly totals and changes of settings.';
comment on column retention.oldest_at is 'When the oldest attempt in history ended.';
comment on column retention.totalled_to is 'How far maintenance has summed history into the hourly totals.';
