"""Declaring budgets, and reserving from them outside admission."""

import uuid
from collections.abc import Mapping
from typing import Literal, Self

from coordinator.client.core import Core
from coordinator.client.plans import Plan, one, records
from coordinator.db.operations import Call, Read
from coordinator.db.waiting import Flag, Wait
from coordinator.errors import InvalidArgument
from coordinator.records import Record

Amounts = Mapping[str, float]
"""A number for each kind of charge, such as {"tokens": 500, "usd": 0.01}."""


def set_budget(
    core: Core,
    name: str,
    limits: Mapping[str, float | None],
    *,
    per_tenant: bool | None = None,
    period: Literal["day", "month"] | None = None,
    time_zone: str | None = None,
    tenant: str | None = None,
) -> Plan[None]:
    """Create a budget or replace its limits; with `tenant`, that tenant's own. None only counts."""
    shape = {"per_tenant": per_tenant, "period": period, "time_zone": time_zone}
    yield Call("set_budget", {"name": name, "limits": limits, "tenant": tenant, **shape})


def drop_budget(core: Core, name: str) -> Plan[None]:
    """Remove a budget. What waits for it goes ahead, and its charges stay in the record."""
    yield Call("drop_budget", {"name": name})


def budgets(
    core: Core, name: str | None = None, *, tenant: str | None = None
) -> Plan[list[Record]]:
    """What each named budget has left: a row for each kind of charge and each tenant."""
    where = Read(
        "budgets",
        [("budget", ">", ""), ("budget", "=", name), ("tenant", "=", tenant)],
        ["budget", "tenant", "kind"],
    )
    return records(where)


def reserve(
    core: Core,
    budget: str,
    reservation: str,
    charges: Amounts,
    *,
    tenant: str | None = None,
    up_to: Amounts | None = None,
) -> Plan[dict[str, float]]:
    """Charge all of the amounts, or raise BudgetExhausted. Returns what was granted.

    The larger block `up_to` is granted if it fits. A repeat of `reservation` charges nothing.
    """
    arguments = {"budget": budget, "reservation": reservation, "tenant": tenant}
    answer = yield from one(Call("reserve", {**arguments, "charges": charges, "up_to": up_to}))
    return dict(answer["granted"])


def settle(
    core: Core, budget: str, reservation: str, used: Amounts, *, tenant: str | None = None
) -> Plan[None]:
    """Replace a reservation's estimate by what was used, even past the limit."""
    arguments = {"budget": budget, "reservation": reservation, "tenant": tenant}
    yield Call("settle", {**arguments, "used": used})


class BaseAllowance:
    def __init__(self, core: Core, budget: str, kind: str, block: int, tenant: str | None) -> None:
        _check_count("block", block)
        self._core, self._budget, self._kind = core, budget, kind
        self._block, self._tenant = block, tenant
        self._reservation = ""
        self._granted = self._left = 0
        # Whoever pops the one item has the allowance to itself, from a thread or a coroutine.
        self._free = [True]
        self._freed = Flag()

    def _locked(self, plan: Plan[None]) -> Plan[None]:
        while True:
            freed = self._freed
            try:
                self._free.pop()
                break
            except IndexError:
                yield Wait(freed)
        try:
            yield from plan
        finally:
            freed, self._freed = self._freed, Flag()
            self._free.append(True)
            freed.set()

    def _spend(self, amount: int) -> Plan[None]:
        _check_count("amount", amount)
        if (needed := amount - self._left) > 0:
            reservation = str(uuid.uuid4())
            granted = yield from reserve(
                *(self._core, self._budget, reservation, {self._kind: needed}),
                tenant=self._tenant,
                up_to={self._kind: max(needed, self._block)},
            )
            self._reservation, self._granted = reservation, int(granted[self._kind])
            self._left += self._granted
        self._left -= amount

    def _give_back(self) -> Plan[None]:
        left, self._left = self._left, 0
        if left:  # all of it is from the latest block
            used = {self._kind: self._granted - left}
            yield from settle(
                self._core, self._budget, self._reservation, used, tenant=self._tenant
            )


class Allowance(BaseAllowance):
    """Whole units of one kind, reserved in blocks and spent without a call to the database.

    A process that dies loses what it held, so a budget may stop early but never overspends.
    """

    def spend(self, amount: int = 1) -> None:
        """Take units, reserving another block if need be. Raises BudgetExhausted."""
        self._core.drive(self._locked(self._spend(amount)))

    def close(self) -> None:
        """Give back the units that were not spent."""
        self._core.drive(self._locked(self._give_back()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncAllowance(BaseAllowance):
    """An `Allowance` for async callers."""

    async def spend(self, amount: int = 1) -> None:
        """Take units, reserving another block if need be. Raises BudgetExhausted."""
        await self._core.adrive(self._locked(self._spend(amount)))

    async def close(self) -> None:
        """Give back the units that were not spent."""
        await self._core.adrive(self._locked(self._give_back()))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _check_count(name: str, count: object) -> None:
    if type(count) is not int or count < 1:
        raise InvalidArgument(f"{name} must be a whole number from 1 up, not {count!r}")
