-- A letter that cancels a tree names the lanes in which its jobs may wait. Null: any.
alter table _mail add tasks text[], add tenant text;
create index _mail_tree on _mail (resource_id, number) where path is not null;
create index _mail_path on _mail (resource_id, path) where path is not null;
