"""Workspaces' settings, and the holds and debts that reports leave."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Literal
from uuid import UUID

from coordinator.client.core import Core
from coordinator.client.features.budgets import Amounts
from coordinator.client.options import Duration, seconds
from coordinator.client.plans import Plan, one, records
from coordinator.db.operations import Call, Filter, Read
from coordinator.records import Record


def set_workspace(
    core: Core,
    name: str,
    *,
    state: Literal["active", "suspended", "deleted"] | None = None,
    id: UUID | None = None,
    max_priority: int | None = None,
    max_lease_ttl: Duration | None = None,
    budgets: str | Sequence[str] | None = None,
    max_machines: int | None = None,
    reset: Sequence[str] | None = None,
) -> Plan[UUID]:
    """Create a workspace or change the settings given, and return its id.

    `budgets` replaces the list of those that it may use besides its accounts of per-tenant ones.
    `reset=["max_machines"]` removes its cap on machines.
    """
    ttl = None if max_lease_ttl is None else seconds("max_lease_ttl", max_lease_ttl)
    arguments = {
        "name": name,
        "state": state,
        "id": id,
        "max_priority": max_priority,
        "max_lease_ttl": None if ttl is None else timedelta(seconds=ttl),
        "budgets": [budgets] if isinstance(budgets, str) else budgets,
        "max_machines": max_machines,
        "reset": reset,
    }
    made: UUID = (yield from one(Call("set_workspace", arguments)))["id"]
    return made


def workspaces(core: Core) -> Plan[list[Record]]:
    """Each workspace, with its settings."""
    return records(Read("workspaces", order_by=["name"]))


def holds(
    core: Core, *, resource: str | None = None, budget: str | None = None, tenant: str | None = None
) -> Plan[list[Record]]:
    """What reports of backpressure and use have left in the way of admission."""
    named = {"resource": resource, "budget": budget, "tenant": tenant}
    where: list[Filter] = [(column, "=", value) for column, value in named.items()]
    return records(Read("holds", where, [*named, "kind", "unit"]))


def clear_hold(core: Core, resource: str, *, tenant: str | None = None) -> Plan[int]:
    """Lift the Retry-After and the debts on a resource's rates: one tenant's, or else all."""
    answer = yield from one(Call("clear_hold", {"resource": resource, "tenant": tenant}))
    return int(answer["cleared"])


def clear_debt(
    core: Core, budget: str, *, tenant: str | None = None, used: Amounts | None = None
) -> Plan[int]:
    """Forgive use above a budget's limits. `used` also says what the account has really used."""
    answer = yield from one(Call("clear_debt", {"budget": budget, "tenant": tenant, "used": used}))
    return int(answer["cleared"])
