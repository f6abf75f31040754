-- What a call asked for, so that its id cannot be reused for something else.
alter table _call add column digest bigint;

-- What a replay may match in place of the digest, if the stored arguments vary from run to run.
alter table _spawn add column fingerprint text;

-- It has been granted a job that runs alone, and takes no other meanwhile.
alter table _worker add column alone boolean not null default false;
