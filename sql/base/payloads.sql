-- Payloads are arguments, results, the text of errors, and keys. A plain reader sees none of them.

create or replace view payloads as
select id, attempt, _payload(args) as args, null::jsonb as result from _waiting
union all
select id, attempt, _payload(args), null from _lease
union all
select id, attempt, _payload(args), _payload(result) from _attempts;

-- Other views hide their payload columns from a reader who may not select from that one. Grants on
-- columns would do too, but would refuse that reader every `select *`.
create or replace view _payloads_shown as
select has_table_privilege('payloads'::regclass, 'select')
    -- The HTTP service sets this while it reads for an observer.
    and current_setting('coordinator.payloads', true) is distinct from 'hidden' as shown;

-- What such a reader sees of an error: the class of the exception that it starts with. Free text may
-- start with anything, so a word counts only if it ends as such names do, or a traceback follows.
create or replace function _error_type(p_error text) returns text
language sql immutable
return substring(p_error collate "C" from case
    when p_error ~ '\n[ |]+File "[^\n]*", line \d' then '^(_?[A-Z]\w{0,99})(?:: |\n\n)'
    else '^((?:[A-Z]\w{0,99})?(?:Error|Exception|Exit|Interrupt|Timeout|Expired|Lost|Failed|Denied))(?:: |\n|$)'
end) collate "default";

-- For a function that runs with its owner's rights, where current_user is not who called.
create or replace function _caller_role() returns text
language sql stable return coalesce(nullif(current_setting('role'), 'none'), session_user);

create or replace function _caller_sees_payloads() returns boolean
language sql stable
return has_table_privilege(_caller_role(), 'payloads'::regclass, 'select')
    and current_setting('coordinator.payloads', true) is distinct from 'hidden';

-- The answer of why() for a caller who may not see payloads. Two reasons end with a runtime's error.
create or replace function _without_payloads(p_gate text, inout reason text, inout details jsonb)
language sql immutable as $$
    select case when p_gate in ('model_load_failed', 'runtime_unavailable')
            then regexp_replace(reason, '( does not answer| failed to load)[: ].*', '\1') else reason end,
        details - 'error' || jsonb_strip_nulls(jsonb_build_object('error', _error_type(details ->> 'error')))
$$;
