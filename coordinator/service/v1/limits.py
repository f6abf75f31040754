"""Rates and budgets: setting them, seeing their levels, and drawing on them."""

from datetime import datetime
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from coordinator.db.operations import Filter, Row
from coordinator.service.v1.access import call
from coordinator.service.v1.authority import Fenced
from coordinator.service.v1.caller import AnyCaller, ClientCaller, OperatorCaller
from coordinator.service.v1.common import (
    Amounts,
    Body,
    CallId,
    Interval,
    Name,
    Outcome,
    WaitSeconds,
)
from coordinator.service.v1.reports import NameFilter, Page, ViewRow

router = APIRouter(tags=["rates and budgets"])


class RateBody(Body):
    resource: Name
    rate: str | None = Field(None, max_length=1000, description="Such as `60/min`.")
    burst: float | None = None
    tenant: Name | None = None
    per_tenant: bool | None = None
    adaptive: bool | None = None
    initial_rate: float | None = None
    min_rate: float | None = None
    max_rate: float | None = None
    step: float | None = None


class Rate(ViewRow):
    resource: str
    tenant: str | None


class RateCall(Fenced):
    resource: Name | None = Field(None, description="Only this one of those that the lease holds.")


class PermitBody(RateCall):
    cost: Amounts | None = None


class Permit(Outcome):
    status: Literal["granted", "wait", "lease_lost"]
    wait: float | None = Field(description="Seconds until it is worth asking again.")
    permitted_at: datetime | None


class SuccessBody(RateCall):
    latency: Interval | None = None


class BackpressureBody(RateCall):
    retry_after: str | float | None = Field(None, description="The provider's header, or seconds.")
    permitted_at: str | None = Field(None, max_length=100, description="From the refused permit.")


class BudgetName(Body):
    name: Name


class BudgetBody(BudgetName):
    limits: dict[str, int | float | None]
    per_tenant: bool | None = None
    period: Literal["day", "month"] | None = None
    time_zone: Name | None = None
    tenant: Name | None = None


class Budget(ViewRow):
    budget: str | None = Field(description="Null for the budget of a tree of jobs.")
    tenant: str | None
    kind: str


class Charge(Body):
    budget: Name
    reservation: Name = Field(description="An id of your own, which makes the call safe to repeat.")
    tenant: Name | None = None


class ReserveBody(Charge):
    charges: Amounts
    up_to: Amounts | None = Field(None, description="Take this much instead, if there is room.")


class Reserved(BaseModel):
    granted: Amounts
    details: dict[str, Any]


class SettleBody(Charge):
    used: Amounts


class Settled(BaseModel):
    used: Amounts
    details: dict[str, Any]


@router.get("/rates", response_model=list[Rate])
async def rates(caller: ClientCaller, page: Page, resource: NameFilter = None) -> list[Row]:
    """Each rule of each rate, with what it has available."""
    where: list[Filter] = [("resource", "=", resource)]
    return await page(caller, "rates", where, ["resource", "tenant", "rule"])


@router.post("/rates", status_code=204)
async def set_rate(caller: OperatorCaller, body: RateBody) -> None:
    """Set the rate of a resource, or of its tenants."""
    await call(caller, "set_rate", **body.model_dump())


@router.post("/rates/permit", response_model=Permit)
async def take_permit(
    caller: AnyCaller,
    body: PermitBody,
    call_id: CallId,
    request: Request,
    wait_seconds: WaitSeconds = 0,
) -> Row:
    """Ask to make one more call under a lease. With `wait_seconds`, waits until it may."""
    with caller.db.long_polls.waiting(request, seconds=wait_seconds) as waiter:
        while True:
            permit = await call(caller, "take_permit", **body.under_lease(caller), call_id=call_id)
            if permit["status"] != "wait" or not await waiter.wait(permit["wait"]):
                return permit


@router.post("/rates/success", response_model=Outcome)
async def report_success(caller: AnyCaller, body: SuccessBody) -> Row:
    """Tell an adaptive rate that the provider took a call."""
    return await call(caller, "report_success", **body.under_lease(caller))


@router.post("/rates/backpressure", response_model=Outcome)
async def report_backpressure(caller: AnyCaller, body: BackpressureBody) -> Row:
    """Tell the rate that the provider refused a call."""
    return await call(caller, "report_backpressure", **body.under_lease(caller))


@router.get("/budgets", response_model=list[Budget])
async def budgets(caller: ClientCaller, page: Page, name: NameFilter = None) -> list[Row]:
    """Limits and use, by kind. A workspace's token sees its own tenant's accounts."""
    where: list[Filter] = [("budget", "=", name)]
    return await page(caller, "budgets", where, ["budget", "tenant", "kind"])


@router.post("/budgets", status_code=204)
async def set_budget(caller: OperatorCaller, body: BudgetBody) -> None:
    """Create a budget, or change its limits."""
    await call(caller, "set_budget", **body.model_dump())


@router.post("/budgets/drop", status_code=204)
async def drop_budget(caller: OperatorCaller, body: BudgetName) -> None:
    """Remove a budget."""
    await call(caller, "drop_budget", name=body.name)


@router.post("/budgets/reserve", response_model=Reserved)
async def reserve(caller: AnyCaller, body: ReserveBody) -> Row:
    """Charge a budget: all of the amounts, or none and 409 `budget-exhausted`."""
    return await call(caller, "reserve", **body.model_dump())


@router.post("/budgets/settle", response_model=Settled)
async def settle(caller: AnyCaller, body: SettleBody) -> Row:
    """Replace a reservation's estimate by what was really used."""
    return await call(caller, "settle", **body.model_dump())
