-- Rotation: a token keeps its id, and gets a new secret.

alter table _token
    add rotated_at timestamptz,
    add overlap_ends_at timestamptz;  -- when the last of its old secrets stops working

-- Kept as long as its token, so that whoever still has one is told that it has expired.
create table _old_secret (
    hash bytea primary key,
    token_id uuid not null,
    prefix text not null,
    replaced_at timestamptz not null,
    expires_at timestamptz not null,
    last_seen_at timestamptz  -- since it was replaced, whether accepted or not
) with (fillfactor = 80);
create index _old_secret_token on _old_secret (token_id, expires_at);
