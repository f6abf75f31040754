"""Resources, and what waits, runs and has ended. Rows have the columns of the SQL views."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from coordinator.db.operations import Filter, Read, Row
from coordinator.db.pages import PAGE_BYTES, is_cut
from coordinator.service.v1.caller import Anybody, Caller, Operator, Person
from coordinator.service.v1.gateway import call, perform
from coordinator.service.v1.shapes import Body, Name, QueryTime, Seconds

router = APIRouter(tags=["reports"])

NameFilter = Annotated[str | None, Query(min_length=1, max_length=255)]


class ViewRow(BaseModel):
    """Has further columns too. Durations are in seconds."""

    model_config = ConfigDict(extra="allow")


class Resource(ViewRow):
    name: str
    state: str
    capacity: int | None
    busy: int
    queued: int


class ResourceBody(Body):
    name: Name
    capacity: int | None = None
    unlimited: bool | None = None
    per_host: int | None = None
    tenant_limit: int | None = None
    fair_share: bool | None = None
    max_depth: int | None = None
    lease_ttl: Seconds | None = None
    aging: Seconds | None = None
    queue_timeout: Seconds | None = None
    state: Literal["available", "paused", "draining"] | None = None
    reset: list[Name] | None = Field(None, description="Settings to return to their defaults.")


class Entry(ViewRow):
    id: int
    resource: str
    task: str | None
    tenant: str | None
    attempt: int
    enqueued_at: datetime


class Waiting(Entry):
    position: int | None


class Running(Entry):
    token: int
    slots: list[int] | None
    expires_at: datetime


class Ended(Entry):
    state: str
    error: str | None
    result: Any
    finished_at: datetime


@dataclass(frozen=True, slots=True)
class _Page:
    request: Request
    response: Response
    limit: int
    offset: int


async def _page(
    request: Request,
    response: Response,
    limit: Annotated[int, Query(ge=1, le=1000, description="Fewer come if they are large.")] = 100,
    offset: Annotated[int, Query(ge=0, le=1_000_000)] = 0,
) -> _Page:
    return _Page(request, response, limit, offset)


async def _filters(
    resource: NameFilter = None, task: NameFilter = None, tenant: NameFilter = None
) -> list[Filter]:
    return [("resource", "=", resource), ("task", "=", task), ("tenant", "=", tenant)]


Page = Annotated[_Page, Depends(_page)]
Filters = Annotated[list[Filter], Depends(_filters)]


async def rows_of(
    caller: Caller, view: str, where: list[Filter], order_by: list[str], page: _Page
) -> list[Row]:
    read = Read(view, where, order_by, page.limit, page.offset, max_bytes=PAGE_BYTES)
    rows = await perform(caller, read)
    if is_cut(rows) or len(rows) == page.limit:
        following = page.request.url.include_query_params(offset=page.offset + len(rows))
        page.response.headers["Link"] = f'<{following.path}?{following.query}>; rel="next"'
    return [{column: _plain(value) for column, value in row.items()} for row in rows]


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return value.total_seconds() if isinstance(value, timedelta) else value


@router.get("/resources", response_model=list[Resource])
async def resources(caller: Anybody, page: Page, name: NameFilter = None) -> list[Row]:
    """Settings and present use. For a workspace's token, the totals over all tenants are null."""
    return await rows_of(caller, "resources", [("name", "=", name)], ["name"], page)


@router.post("/resources", status_code=204)
async def register_resource(caller: Operator, body: ResourceBody) -> None:
    """Create a resource, or change the settings that are given."""
    await call(caller, "register_resource", **body.for_sql("lease_ttl", "aging", "queue_timeout"))


@router.get("/queue", response_model=list[Waiting])
async def queue(caller: Person, where: Filters, page: Page) -> list[Row]:
    """What waits, by resource and in order of admission."""
    return await rows_of(caller, "queue", where, ["resource", "position", "id"], page)


@router.get("/leases", response_model=list[Running])
async def leases(caller: Person, where: Filters, page: Page) -> list[Row]:
    """What holds slots now."""
    return await rows_of(caller, "leases", where, ["resource", "slot", "id"], page)


@router.get("/history", response_model=list[Ended])
async def history(
    caller: Person,
    where: Filters,
    page: Page,
    state: NameFilter = None,
    since: QueryTime | None = None,
    until: QueryTime | None = None,
) -> list[Row]:
    """Ended attempts, newest first."""
    where += [("state", "=", state), ("finished_at", ">=", since), ("finished_at", "<", until)]
    return await rows_of(caller, "history", where, ["-finished_at", "-id", "-attempt"], page)
