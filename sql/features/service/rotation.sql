-- Rotation. A token's present secret is in _token, and those before it are in _old_secret.

create or replace function rotate_token(
    id uuid, overlap interval default null, ttl interval default null, hash text default null,
    prefix text default null, out secret text, out details jsonb
) language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    t _token;
    v_now timestamptz;
    v_hash bytea;
    v_ends_at timestamptz;
begin
    overlap := coalesce(overlap, '1 hour');
    if overlap < '0' then
        perform _refuse('overlap must not be negative');
    elsif overlap > '30 days' then
        perform _refuse(format('an overlap of %s s is above the limit of 30 days', _seconds(overlap)), 'CO009');
    elsif ttl <= '0' then
        perform _refuse('ttl must be positive');
    elsif num_nulls(hash, prefix) = 1 or hash !~* '^[0-9a-f]{64}$' or length(prefix) > 12 then
        perform _refuse('hash and prefix go together: a secret''s SHA-256 in hex, and its first 12 characters');
    end if;
    select * into t from _token where _token.id = id and _token.subject is null for update;
    v_now := _now();
    if t.id is null then
        perform _refuse(format('there is no token %s', id));
    elsif t.revoked_at is not null then
        perform _refuse(format('token %s is revoked, and cannot be rotated: create a new one', id));
    end if;
    secret := case when hash is null then _new_secret(t.kind) end;
    v_hash := coalesce(decode(hash, 'hex'), sha256(convert_to(secret, 'UTF8')));
    -- A hash that it has had means that the call is being repeated.
    if v_hash <> t.hash and not exists (select from _old_secret where _old_secret.hash = v_hash and token_id = id) then
        if t.expires_at <= v_now and ttl is null then
            perform _refuse(format('token %s has expired: give it a new ttl', id));
        end if;
        -- A new ttl lengthens the life of no secret but the new one.
        v_ends_at := least(v_now + overlap, t.expires_at, v_now + ttl);
        update _old_secret set expires_at = v_ends_at where token_id = id and expires_at > v_ends_at;
        insert into _old_secret (hash, token_id, prefix, replaced_at, expires_at)
        values (t.hash, id, t.prefix, v_now, v_ends_at);
        update _token set
            hash = v_hash, prefix = coalesce(prefix, left(secret, 12)), rotated_at = v_now,
            overlap_ends_at = v_ends_at, expires_at = coalesce(v_now + ttl, t.expires_at)
        where _token.id = id returning * into t;
    end if;
    details := jsonb_build_object(
        'workspace_id', t.workspace_id, 'expires_at', t.expires_at, 'overlap_ends_at', t.overlap_ends_at);
end $$;
comment on function rotate_token is
    'Gives a token a new secret, and returns it once. No earlier secret works for longer than `overlap`: 1 hour by '
    'default. The token expires as before, or `ttl` from now. A caller that makes the secret itself gives its '
    '`hash` and `prefix`, and can safely repeat the call.';

-- Only the tokens that an operator can create over HTTP. As in create_installation_token, a replay is
-- given the first call's salt, from which the caller derives the same secret.
create or replace function rotate_fleet_token(
    actor uuid, key text, kind text, id uuid, hash text, prefix text, salt text, workspace uuid default null,
    overlap interval default null, ttl interval default null, reason text default null
) returns jsonb language plpgsql security definer set search_path from current set lock_timeout = '5s' as $$
#variable_conflict use_variable
declare
    v record;
    v_call _admin_call;
begin
    if not exists (
        select from _token t
        where t.id = id and t.kind = kind and kind in ('provisioner', 'runner') and t.workspace_id is not distinct from workspace)
    then
        return _refused('not-found');
    end if;
    perform _check_charged(actor, t.settings, format('cannot rotate token %s', id)) from _token t where t.id = id;
    v := _administer(actor, key, jsonb_build_object(
        'action', 'rotate', 'id', id, 'overlap', _seconds(overlap), 'ttl', _seconds(ttl), 'reason', reason));
    v_call := v.admin_call;
    if v.refusal is not null then
        return v.refusal;
    elsif v_call.made_at < _now() - interval '1 day' then
        return _refused('idempotency-replay-unavailable');
    elsif v_call.token_id is null then
        perform rotate_token(id, overlap, ttl, hash, prefix);
        update _admin_call set token_id = id, salt = salt
        where _admin_call.actor = actor and _admin_call.key = key returning * into v_call;
        perform _record_action(v_call, id) where workspace is null;
    end if;
    return (
        select jsonb_build_object(
            'id', t.id, 'prefix', t.prefix, 'expires_at', _wire_time(t.expires_at),
            'overlap_ends_at', _wire_time(t.overlap_ends_at), 'correlation_id', v_call.correlation_id, 'salt', v_call.salt)
        from _token t where t.id = id);
end $$;
comment on function rotate_fleet_token is
    'rotate_token for a provisioner''s or runner''s token, once for each key. That of an installation provisioner '
    'writes an audit event.';
