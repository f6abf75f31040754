-- How long the record is kept, and maintenance for those who run no library client.

create or replace function set_retention(
    history interval default null, totals interval default null, payloads interval default null
) returns void language plpgsql security definer set search_path from current as $$
begin
    if history not between '1 day' and '100 years' or totals not between '1 day' and '100 years' then
        perform _refuse(format('a retention must be from 1 day to 100 years, not %s', concat_ws(' and ', history, totals)));
    elsif payloads not between '1 minute' and coalesce(history, (select retention from _housekeeping)) then
        perform _refuse(format('the retention of payloads must be from 1 minute to that of history, which is %s, not %s',
            coalesce(history, (select retention from _housekeeping)), payloads));
    end if;
    update _housekeeping set
        retention = coalesce(history, retention), totals_retention = coalesce(totals, totals_retention),
        payload_retention = coalesce(payloads, payload_retention);
end $$;

create or replace view retention as
select retention as history, totals_retention as totals, (
        -- Not what is kept for a job's sake from days that are gone.
        select min(finished_at) from _attempts where finished_at >= (select _midnight(min(day)) from _history_day)
    ) as oldest_at,
    nullif(totalled_to, '-infinity') as totalled_to, least(payload_retention, retention) as payloads,
    nullif(payloads_erased_to, '-infinity') as payloads_erased_to
from _housekeeping;

-- A procedure that commits can have neither its owner's rights nor a search path of its own.
do $$
begin
    execute format($procedure$
        create or replace procedure run_maintenance() language plpgsql as $body$
        declare
            v_pruned boolean := false;
            v record;
        begin
            for i in 1 .. 10000 loop
                v := %1$I.maintain();
                commit;
                continue when v.wake_in < 1;
                exit when v_pruned and (v.details -> 'prune_history' = 'true') is not true;
                perform %1$I.prune_history();
                commit;
                v_pruned := true;
            end loop;
        end $body$
    $procedure$, current_schema());
end $$;

comment on function set_retention is
    'Sets how long history is kept, how long hourly totals and changes of settings are, and how long payloads are.';
comment on procedure run_maintenance is
    'Calls maintain and prune_history until they have caught up. For pg_cron; call it outside a transaction.';
comment on view retention is 'How long the record is kept. It has one row.';
comment on column retention.history is 'For history, and for the steps, receipts, charges and events beside it.';
comment on column retention.totals is 'For hourly totals and changes of settings.';
comment on column retention.oldest_at is 'When the oldest attempt in history ended, apart from those that stay because a job needs them.';
comment on column retention.totalled_to is 'How far maintenance has summed history into the hourly totals.';
comment on column retention.payloads is 'For the payloads in history, and for output, steps, signals and receipts.';
comment on column retention.payloads_erased_to is 'How far maintenance has removed payloads from history, apart from those that a job needs.';
