-- Whether a batch has all its lines. Null for one made by format 1, whose jobs lack the option `batch`.
alter table _batch add column closed boolean;
