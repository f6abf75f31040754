-- Secrets that act for one attempt of a job. A row means nothing once its lease is gone.
create table _attempt_token (
    hash bytea primary key,
    id bigint not null,
    token bigint not null,
    check_at timestamptz not null  -- when to look again whether its lease is still there
);
create index _attempt_token_check on _attempt_token (check_at);
