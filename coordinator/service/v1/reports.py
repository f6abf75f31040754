"""Resources, and what waits, runs and has ended. Rows have the columns of the SQL views."""

from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from coordinator.client.features.feed import page_of
from coordinator.client.features.usage import Grouping, Period
from coordinator.db.operations import Call, Filter, Read, Row
from coordinator.db.pages import PAGE_BYTES, pop_has_more
from coordinator.service.v1.access import call, perform
from coordinator.service.v1.caller import AnyCaller, Caller, ClientCaller, OperatorCaller
from coordinator.service.v1.common import Body, Interval, Name, QueryTime

router = APIRouter(tags=["reports"])

NameFilter = Annotated[str | None, Query(min_length=1, max_length=255)]
NamesFilter = Annotated[list[Name] | None, Query(max_length=50, description="Repeatable.")]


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
    slots_per_device: int | None = None
    backfill: bool | None = None
    default_time_limit: Interval | None = None
    max_time_limit: Interval | None = None
    declared_hosts_only: bool | None = None
    declared_tenants_only: bool | None = None
    tenant_limit: int | None = None
    fair_share: bool | None = None
    budget: Name | None = Field(None, description="Every request on it is charged to this.")
    max_depth: int | None = None
    lease_ttl: Interval | None = None
    aging: Interval | None = None
    queue_timeout: Interval | None = None
    state: Literal["available", "paused", "draining"] | None = None
    reset: list[Name] | None = Field(None, description="Settings to return to their defaults.")


class Host(ViewRow):
    resource: str
    host: str
    capacity: int
    busy: int


class HostBody(Body):
    resource: Name
    host: Name
    capacity: int | None = None
    tags: list[Name] | None = None
    disabled_slots: list[int] | None = None
    declared: bool | None = Field(None, description="False forgets all that was set for it.")


class TenantBody(Body):
    resource: Name
    tenant: Name
    slot_limit: int | None = None
    share: float | None = None
    declared: bool | None = Field(None, description="False forgets it, and both settings.")
    reset: list[Name] | None = None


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


class FeedPage(BaseModel):
    attempts: list[Ended]
    cursor: str = Field(description="For the next call.")
    more: bool = Field(description="Whether to make that at once.")


class Use(ViewRow):
    period_start: datetime
    period_end: datetime
    resource: str
    tenant: str | None
    task: str | None
    submitted_by: str | None
    attempts: int
    running: int
    slot_time: float
    wait_time: float
    cost: dict[str, float] = Field(description="By currency, or other unit.")


_ReadPage = Callable[[Caller, str, list[Filter], list[str]], Awaitable[list[Row]]]


async def _page(
    request: Request,
    response: Response,
    limit: Annotated[int, Query(ge=1, le=1000, description="Fewer come if they are large.")] = 100,
    offset: Annotated[int, Query(ge=0, le=1_000_000)] = 0,
) -> _ReadPage:
    async def read(caller: Caller, view: str, where: list[Filter], order: list[str]) -> list[Row]:
        rows = await perform(caller, Read(view, where, order, limit, offset, max_bytes=PAGE_BYTES))
        if pop_has_more(rows) or len(rows) == limit:
            following = request.url.include_query_params(offset=offset + len(rows))
            response.headers["Link"] = f'<{following.path}?{following.query}>; rel="next"'
        return [_plain_row(row) for row in rows]

    return read


async def _filters(
    resource: NameFilter = None, task: NameFilter = None, tenant: NameFilter = None
) -> list[Filter]:
    return [("resource", "=", resource), ("task", "=", task), ("tenant", "=", tenant)]


Page = Annotated[_ReadPage, Depends(_page)]
Filters = Annotated[list[Filter], Depends(_filters)]


def _plain_row(row: Row) -> Row:
    return {column: _plain(value) for column, value in row.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    return value.total_seconds() if isinstance(value, timedelta) else value


@router.get("/resources", response_model=list[Resource])
async def resources(caller: AnyCaller, page: Page, name: NameFilter = None) -> list[Row]:
    """Settings and present use. For a workspace's token, the totals over all tenants are null."""
    return await page(caller, "resources", [("name", "=", name)], ["name"])


@router.post("/resources", status_code=204)
async def register_resource(caller: OperatorCaller, body: ResourceBody) -> None:
    """Create a resource, or change the settings that are given."""
    await call(caller, "register_resource", **body.model_dump())


@router.get("/hosts", response_model=list[Host])
async def hosts(caller: ClientCaller, page: Page, resource: NameFilter = None) -> list[Row]:
    """The hosts of resources with slots per host. A workspace's token sees none."""
    return await page(caller, "hosts", [("resource", "=", resource)], ["resource", "host"])


@router.post("/hosts", status_code=204)
async def set_host(caller: OperatorCaller, body: HostBody) -> None:
    """Declare a host, and change the settings that are given. An empty list clears one."""
    await call(caller, "set_host", **body.model_dump())


@router.post("/tenants", status_code=204)
async def set_tenant(caller: OperatorCaller, body: TenantBody) -> None:
    """Declare a tenant on a resource, and change the settings that are given."""
    await call(caller, "set_tenant", **body.model_dump())


@router.get("/queue", response_model=list[Waiting])
async def queue(caller: ClientCaller, where: Filters, page: Page) -> list[Row]:
    """What waits, by resource and in order of admission."""
    return await page(caller, "queue", where, ["resource", "position", "id"])


@router.get("/leases", response_model=list[Running])
async def leases(caller: ClientCaller, where: Filters, page: Page) -> list[Row]:
    """What holds slots now."""
    return await page(caller, "leases", where, ["resource", "slot", "id"])


@router.get("/history", response_model=list[Ended])
async def history(
    caller: ClientCaller,
    where: Filters,
    page: Page,
    state: NameFilter = None,
    since: QueryTime | None = None,
    until: QueryTime | None = None,
) -> list[Row]:
    """Ended attempts, newest first."""
    where += [("state", "=", state), ("finished_at", ">=", since), ("finished_at", "<", until)]
    return await page(caller, "history", where, ["-finished_at", "-id", "-attempt"])


@router.get("/usage", response_model=list[Use])
async def usage(
    caller: ClientCaller,
    by: Annotated[list[Grouping] | None, Query(description="Default: tenant.")] = None,
    since: Annotated[QueryTime | None, Query(description="Default: 7 days before `until`.")] = None,
    until: QueryTime | None = None,
    per: Period | None = None,
    time_zone: Annotated[Name | None, Query(description="For `per`. Default: UTC.")] = None,
    resource: NamesFilter = None,
    tenant: NamesFilter = None,
    task: NamesFilter = None,
    user: NamesFilter = None,
) -> list[Row]:
    """Slot time, waits, tokens and money on each resource, running work included."""
    window = {"since": since, "until": until, "per": per, "time_zone": time_zone}
    filters = {"resources": resource, "tenants": tenant, "tasks": task, "users": user}
    rows = await perform(caller, Call("usage", {"group_by": by, **window, **filters}))
    return [_plain_row(row) for row in rows]


@router.get("/feed", response_model=FeedPage)
async def feed(
    caller: ClientCaller,
    cursor: str | None = None,
    since: Annotated[QueryTime | None, Query(description="Where to start, without one.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000, description="Fewer come if they are large.")] = 100,
    resource: NamesFilter = None,
    tenant: NamesFilter = None,
    task: NamesFilter = None,
) -> Row:
    """The ended attempts after a cursor, with none missed or repeated."""
    start = {"cursor": cursor, "since": since, "page_size": limit}
    filters = {"resources": resource, "tenants": tenant, "tasks": task}
    page = page_of(await perform(caller, Call("feed", start | filters)))
    attempts = [_plain_row(dict(row)) for row in page.attempts]
    return {"attempts": attempts, "cursor": page.cursor, "more": page.more}
