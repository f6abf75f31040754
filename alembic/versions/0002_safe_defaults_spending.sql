-- Budgets that bind unasked, prices, and remote runtimes.

alter table _resource add budget text;

-- Set if the request stated no cost, to what it shares with those that it is judged by (gates/budgets/usual.sql).
alter table _running_charge add likeness bigint;
alter table _reservation add likeness bigint;
create index _running_charge_likeness on _running_charge (likeness) where likeness is not null;
create index _reservation_likeness on _reservation (budget_id, likeness, id) where likeness is not null;

alter table _model add held_until timestamptz;  -- its runtime has asked for a pause

alter table _model_name
    add key text,       -- what all spellings of the name have in common
    add details jsonb;  -- more for the lease's placement
update _model_name set key = regexp_replace(lower(name collate "C"), '^(registry\.ollama\.ai/)?(library/)?|:latest$', '', 'g');
create index _model_name_key on _model_name (key);

-- What an admin has said of a model, whoever serves it. Prices are for a million tokens.
create table _model_setting (
    key text primary key,
    name text not null,
    input_price numeric,
    output_price numeric,
    cached_input_price numeric,
    cache_write_price numeric,
    currency text,
    fallbacks text[]
);

-- A hosted provider, as it was declared. Its rows in _model_host and _model follow from this.
create table _runtime (
    name text primary key,
    url text not null,
    key_header text,
    models jsonb not null
);

create index _resource_of_model on _resource (name) where name like 'inference:%';
