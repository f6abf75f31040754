-- Committed before an upgrade. A call that waited for a table in the middle of a function would go on
-- in the old code, among new tables and helpers. So each public function gets a first step: wait while
-- _revision is locked, holding nothing, and then hand over to the function that has replaced this one.
do $$
declare
    v_mark constant text := '/* during an upgrade */';
    v_call text;
    v_directives text;
    f record;
begin
    for f in
        select p.oid, proname, prosrc, proretset, prorettype, a.*
        from pg_proc p, lateral (
            select string_agg(format('%I => $%s', name, place), ', ')
                    filter (where coalesce(mode, 'i') in ('i', 'b')) as arguments,
                array_agg(quote_ident(name) order by place) filter (where mode in ('b', 'o', 't')) as results
            from unnest(proargnames, proargmodes) with ordinality argument (name, mode, place)) a
        where pronamespace = (select oid from pg_namespace where nspname = current_schema())
            and prosecdef and prokind = 'f' and prorettype <> 'trigger'::regtype
            and pg_get_userbyid(proowner) = current_user and proconfig is not null
            and prolang = (select oid from pg_language where lanname = 'plpgsql') and strpos(prosrc, v_mark) = 0
    loop
        v_call := format('%I.%I(%s)', current_schema(), f.proname, f.arguments);
        v_call := case
            when f.proretset then format('return query select again.%s from %s again; return;',
                coalesce(array_to_string(f.results, ', again.'), '*'), v_call)
            when cardinality(f.results) > 1 then format('select again.%s into %s from %s again; return;',
                array_to_string(f.results, ', again.'), array_to_string(f.results, ', '), v_call)
            when f.results is not null then format('%s := %s; return;', f.results[1], v_call)
            when f.prorettype = 'void'::regtype then format('perform %s; return;', v_call)
            else format('return %s;', v_call) end;
        v_directives := substring(f.prosrc from '^(?:\s*#[^\n]*\n)*');
        execute replace(pg_get_functiondef(f.oid), f.prosrc, concat_ws(v_mark,
            v_directives,
            format($step$ begin
                if (select (pg_get_functiondef(%s) ~ '/\* during an upgrade') is not true from %I._revision) then
                    %s
                end if; $step$, f.oid, current_schema(), v_call),
            substr(f.prosrc, length(v_directives) + 1),
            case when f.prosrc ~ ';\s*$' then ' end' else '; end' end));
    end loop;
end
$$;
