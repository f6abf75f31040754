-- Who may call the HTTP service.

create table _workspace (
    id uuid primary key,
    name text not null unique,  -- the tenant of its requests
    state text not null default 'active',
    created_at timestamptz not null
);

create table _token (
    id uuid primary key default gen_random_uuid(),
    hash bytea not null unique,
    prefix text not null,
    kind text not null,
    workspace_id uuid,  -- null: the whole installation
    subject uuid,       -- what a short-lived token speaks for; null for those that people make
    name text,
    settings jsonb not null default '{}',
    created_at timestamptz not null,
    created_by uuid,
    expires_at timestamptz,
    revoked_at timestamptz,
    revoked_by uuid,
    last_seen_at timestamptz,
    spent_by text       -- the call that used a single-use token, and alone may repeat it
) with (fillfactor = 80);
create index _token_listed on _token (kind, workspace_id, created_at) where subject is null;
create index _token_subject on _token (subject) where subject is not null;
create index _token_expiry on _token (expires_at) where subject is not null;
