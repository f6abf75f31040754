"""Workspaces' and tokens' settings, and the holds and debts that reports leave."""

from typing import Any, Literal
from uuid import UUID

from fastapi import APIRouter
from pydantic import BaseModel, Field

from coordinator.db.operations import Filter, Row
from coordinator.service.v1.access import call
from coordinator.service.v1.caller import ClientCaller, OperatorCaller
from coordinator.service.v1.common import Amounts, Body, Interval, Name
from coordinator.service.v1.reports import NameFilter, Page, ViewRow

router = APIRouter(tags=["workspaces"])


class WorkspaceBody(Body):
    name: Name
    state: Literal["active", "suspended", "deleted"] | None = None
    id: UUID | None = Field(None, strict=False, description="For a new one. Default: random.")
    max_priority: int | None = None
    max_lease_ttl: Interval | None = None
    budgets: list[Name] | None = Field(None, description="Replaces those that it was given.")
    max_machines: int | None = Field(None, description="Of installation provisioners, at once.")
    reset: list[Name] | None = Field(None, description="`max_machines` removes that cap.")


class WorkspaceId(BaseModel):
    id: UUID


class WorkspaceSettings(ViewRow):
    name: str
    state: str


class TokenBudgets(Body):
    budget: list[Name] = Field(description="Replaces those that it carries. `[]` takes all off.")


class Hold(ViewRow):
    resource: str | None
    budget: str | None
    tenant: str | None
    kind: str


class HoldBody(Body):
    resource: Name
    tenant: Name | None = Field(None, description="Default: everybody's.")


class DebtBody(Body):
    budget: Name
    tenant: Name | None = Field(None, description="Default: everybody's.")
    used: Amounts | None = Field(None, description="What the account has really used.")


class Cleared(BaseModel):
    cleared: int


@router.get("/workspaces", response_model=list[WorkspaceSettings])
async def workspace_settings(caller: ClientCaller, page: Page) -> list[Row]:
    """Workspaces and their settings. A workspace's token sees its own."""
    return await page(caller, "workspaces", [], ["name"])


@router.post("/workspaces", response_model=WorkspaceId)
async def set_workspace(caller: OperatorCaller, body: WorkspaceBody) -> Row:
    """Create a workspace, or change the settings that are given."""
    return await call(caller, "set_workspace", **body.model_dump())


@router.post("/tokens/{id}", response_model=TokenBudgets)
async def set_token(caller: OperatorCaller, id: UUID, body: TokenBudgets) -> Any:
    """Change the budgets that every request made with a token is charged to."""
    return (await call(caller, "set_token", id=id, budget=body.budget))["details"]


@router.get("/holds", response_model=list[Hold])
async def holds(
    caller: ClientCaller,
    page: Page,
    resource: NameFilter = None,
    budget: NameFilter = None,
    tenant: NameFilter = None,
) -> list[Row]:
    """What reports of backpressure and use have left in the way of admission."""
    named = {"resource": resource, "budget": budget, "tenant": tenant}
    where: list[Filter] = [(column, "=", value) for column, value in named.items()]
    return await page(caller, "holds", where, [*named, "kind", "unit"])


@router.post("/rates/clear", response_model=Cleared)
async def clear_hold(caller: OperatorCaller, body: HoldBody) -> Row:
    """Lift the Retry-After and the debts on a resource's rates."""
    return await call(caller, "clear_hold", **body.model_dump())


@router.post("/budgets/clear", response_model=Cleared)
async def clear_debt(caller: OperatorCaller, body: DebtBody) -> Row:
    """Forgive use above a budget's limits."""
    return await call(caller, "clear_debt", **body.model_dump())
