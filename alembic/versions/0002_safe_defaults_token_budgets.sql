-- Budgets on tokens, which are in their settings.

-- Those of them that an operator of its workspace put there, and so may take off.
alter table _token add workspace_budgets text[];

-- The token that asked for it, whose budgets bind it too.
alter table _attempt_token add by_token uuid;
