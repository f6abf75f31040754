-- A request that states no cost is charged what its like have lately used: the last ten with the same
-- resource, task, model and tenant that stated none either, and reported their use.

create or replace function _likeness(r _resource, p_task text, p_options jsonb) returns bigint
language sql stable as $$ select _lane_id(r.id, jsonb_build_array(p_task, p_options -> 'model', p_options -> 'tenant')) $$;

-- The kinds that have a limit, and of which the request says nothing.
create or replace function _unstated_kinds(p_limits jsonb, p_options jsonb) returns text[]
language plpgsql immutable as $$
begin
    return array(
        select key from jsonb_each(p_limits)
        where value <> 'null' and key <> 'requests' and (p_options -> 'cost' ? key) is not true and (case key
            when 'input_tokens' then p_options ? 'estimated_input_tokens'
            when 'output_tokens' then p_options ? 'max_output_tokens'
            when 'tokens' then p_options ?| '{estimated_input_tokens,max_output_tokens}'
                or p_options -> 'cost' ?| '{input_tokens,output_tokens}' end) is not true);
end $$;

-- What a request is charged at admission. `likeness` is null if it states all. No guess is above its
-- limit, or the request could never run again and show that it has become cheaper.
create or replace function _expected_cost(
    b _budget, r _resource, p_task text, p_options jsonb, out amounts jsonb, out likeness bigint
) language plpgsql stable as $$
#variable_conflict use_variable
declare
    v_limits jsonb := b.limits || coalesce((select limits from _account
        where budget_id = b.id and tenant = _account_name(b, p_options ->> 'tenant')), '{}');
    v_unstated text[] := _unstated_kinds(v_limits, p_options);
begin
    amounts := _estimates(p_options, _kinds(b));
    if v_unstated <> '{}' then
        likeness := _likeness(r, p_task, p_options);
        amounts := amounts || coalesce((
            select jsonb_object_agg(kind, trim_scale(least(round(mean, 9), _amount(v_limits, kind)))) from (
                select kind, avg((used -> kind)::numeric) as mean from (
                    select used from _reservation where budget_id = b.id and _reservation.likeness = likeness
                    order by id desc limit 10) latest, unnest(v_unstated) kind
                group by kind) means
            where mean is not null), '{}');
    end if;
end $$;

-- Its like that began before anything was known were charged nothing, and will probably use as much as it.
create or replace function _room_needed(b _budget, r _resource, p_task text, p_options jsonb) returns jsonb
language plpgsql stable as $$
declare
    v record := _expected_cost(b, r, p_task, p_options);
begin
    return (
        select jsonb_object_agg(key, value::numeric * case when value::numeric = _estimate(p_options, key) then 1 else (
            select 1 + count(*) from _running_charge
            where budget_id = b.id and likeness = v.likeness and (granted -> key)::numeric = 0) end)
        from jsonb_each(v.amounts));
end $$;
