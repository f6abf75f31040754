-- A capacity of 0 that apply set, and so may lift. Any other is an operator's.
alter table _host add out_by_apply boolean not null default false;
