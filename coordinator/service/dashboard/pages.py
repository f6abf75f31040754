"""The pages about the present. Each list has a limit, and its page says when it was reached."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Annotated, Literal, get_args
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Header, Response

from coordinator import work_names
from coordinator.db.operations import Call, Filter, Read, Row
from coordinator.db.pages import PAGE_BYTES
from coordinator.durations import parse_seconds
from coordinator.service.backend import Queries, Reports
from coordinator.service.dashboard import timeline
from coordinator.service.dashboard.charts import load_charts
from coordinator.service.dashboard.history import nth_latest_end
from coordinator.service.dashboard.rendering import Page
from coordinator.service.dashboard.usage import Span, read_usage
from coordinator.service.monitoring import (
    LIVE_RUNNERS,
    NOT_TREE_BUDGET,
    find_resource,
    resources_with_vitals,
)

router = APIRouter(prefix="/dashboard/pages")

Window = Literal["1m", "5m", "1h", "6h", "24h"]

_SPANS = {name: timedelta(seconds=parse_seconds(name)) for name in get_args(Window)}
_ROWS = 200  # parts.html's `more` knows it too
_CALLS = 30
_TIMELINE_SCAN = 10_000  # attempts of all resources, among which a timeline's are looked for
_OVERVIEW_TIMELINES = 3
_LEASE_COLUMNS = (
    *("id", "resource", "tenant", "host", "slots", "admitted_at", "cancel_requested", "time_limit"),
    *("preemptible", "stop_reason", "stopped_for", "hosts", "gang", "rank", *work_names.COLUMNS),
)


@router.get("/overview")
async def overview(page: Page, db: Reports, window: Window = "5m") -> Response:
    span = _SPANS[window]
    resources = await _busiest_first(db)
    used = [row for row in resources if row["admitted"]][:_OVERVIEW_TIMELINES]
    return page(
        "overview",
        window=window,
        windows=_SPANS,
        resources=resources,
        listed=sorted(resources[: _ROWS + 1], key=lambda row: row["name"]),
        timelines=await _timelines(db, used, page.now, span, attempts=150, rows=8),
        charts=await load_charts(db, None, page.now, span),
    )


@router.get("/resource")
async def resource(page: Page, db: Reports, name: str, window: Window = "5m") -> Response:
    span = _SPANS[window]
    row = await find_resource(db, name)
    where: list[Filter] = [("resource", "=", name)]
    return page(
        "resource",
        window=window,
        windows=_SPANS,
        resource=row,
        timelines=await _timelines(db, [row], page.now, span, attempts=400, rows=64),
        charts=await load_charts(db, name, page.now, span),
        leases=await _holders(db, name),
        hosts=await read_list(db, "hosts", where, "host"),
        promises=await _promises(db, where),
    )


async def _holders(db: Queries, name: str) -> list[Row]:
    """Its own leases and those that hold it through `also`, each with its slots here."""

    async def leases(which: Filter) -> list[Row]:
        return await db.run(Read("leases", [which], ["slot", "id"], _ROWS + 1, 0, _LEASE_COLUMNS))

    own, others = (
        await leases(("resource", "=", name)),
        await leases(("also", "contains", {name: []})),
    )
    return [*own, *(row | {"slots": row["also"][name]} for row in others)][: _ROWS + 1]


async def _promises(db: Queries, where: list[Filter]) -> list[Row]:
    promises = await read_list(db, "promises", where, "starts_by", "id", "host")
    theirs: list[Filter] = [("id", "in", [row["id"] for row in promises])]
    read = Read("waiting", theirs, columns=("id", *work_names.COLUMNS))
    work = {row["id"]: row for row in await db.run(read)} if promises else {}
    return [row | work[row["id"]] for row in promises if row["id"] in work]


@router.get("/tenants")
async def tenants(
    page: Page,
    db: Reports,
    span: Span = "24h",
    resource: str | None = None,
    x_time_zone: Annotated[str, Header()] = "UTC",
) -> Response:
    try:
        zone = ZoneInfo(x_time_zone)
        usage = await read_usage(db, span, resource, page.now, zone)
    except (KeyError, ValueError, OSError):  # a browser knows more names of zones
        zone = ZoneInfo("UTC")
        usage = await read_usage(db, span, resource, page.now, zone)
    return page(
        "tenants",
        span=span,
        spans=get_args(Span),
        resource=resource,
        zone=zone.key,
        usage=usage,
        tenants=await read_list(db, "tenants", [], "-busy", "-queued", "tenant", "resource"),
        holds=await read_list(db, "holds", [], "resource", "budget", "tenant", "kind"),
        rates=await read_list(db, "rates", [], "per_tenant", "resource", "tenant", "rule"),
        budgets=await read_list(
            db, "budgets", [NOT_TREE_BUDGET], "per_tenant", "budget", "tenant", "kind"
        ),
    )


@router.get("/runners")
async def runners(page: Page, db: Reports) -> Response:
    waits = await db.run(Call("runner_waits"))
    in_use: list[Filter] = [("last_seen_at", ">", page.now - timedelta(days=1))]
    return page(
        "runners",
        demand=await read_list(db, "demand", [], "-queued", "workspace", "labels"),
        waits=sorted(waits, key=lambda row: not row["stuck"])[: _ROWS + 1],
        provisioners=await read_list(db, "provisioners", in_use, "workspace", "name", "id"),
        templates=await read_list(
            db, "runner_templates", [], "-failing", "workspace", "template_key"
        ),
        runners=await read_list(db, "runners", [("state", "in", LIVE_RUNNERS)], "-created_at"),
        reservations=await read_list(
            db, "runner_reservations", [("state", "=", "live")], "created_at"
        ),
        workers=await read_list(db, "workers", [], "host", "started_at"),
    )


@router.get("/models")
async def models(page: Page, db: Reports) -> Response:
    hosts = await read_list(db, "model_hosts", [], "host")
    runtimes = await read_list(db, "runtimes", [], "name")
    names = [*(host["host"] for host in hosts), *(runtime["resource"] for runtime in runtimes)]
    on_them: list[Filter] = [("host", "in", names)]
    by_host: dict[str, list[Row]] = {name: [] for name in names}
    for model in (copies := await db.run(Read("models", on_them, ["model"]))):
        by_host[model["host"]].append(model)
    events = await db.run(Read("model_events", order_by=["-id"], limit=30))
    last_use = max((row["last_used_at"] for row in copies if row["last_used_at"]), default=None)
    return page(
        "models",
        hosts=hosts,
        runtimes=runtimes,
        models=by_host,
        unserved=await read_list(db, "model_settings", [("served", "=", False)], "model"),
        calls=await _latest_calls(db, last_use) if names else [],
        events=events,
    )


async def _latest_calls(db: Queries, last_use: datetime | None) -> list[Row]:
    """Those among the latest attempts, and those around a model's last use, however long ago."""

    async def calls_until(until: datetime | None) -> tuple[datetime | None, list[Row]]:
        since = await nth_latest_end(db, _TIMELINE_SCAN, until=until)
        where: list[Filter] = [("finished_at", ">=", since), ("finished_at", "<=", until)]
        return since, await db.run(Read("model_calls", where, ["-finished_at", "-id"], _CALLS))

    since, calls = await calls_until(None)
    if since and last_use and last_use < since:
        calls += (await calls_until(last_use))[1]
    return calls[:_CALLS]


async def read_list(
    db: Queries, view: str, where: Sequence[Filter], *order_by: str, columns: Sequence[str] = ()
) -> list[Row]:
    return await db.run(Read(view, where, order_by, _ROWS + 1, 0, columns, (), PAGE_BYTES))


async def _busiest_first(db: Queries) -> list[Row]:
    """In an order that does not change with each job, so that the page holds still."""
    return sorted(
        await resources_with_vitals(db),
        key=lambda row: (
            not (row["busy"] or row["queued"] or row["run_p50"] is not None),
            row["capacity"] is None and row["per_host"] is None,
            -row["total_run"],
        ),
    )


async def _timelines(
    db: Queries, resources: list[Row], now: datetime, span: timedelta, attempts: int, rows: int
) -> list[timeline.Timeline]:
    since = await nth_latest_end(db, _TIMELINE_SCAN, now - span) or now - span
    holders = await timeline.read_holders(db, resources, since, attempts)
    return [
        timeline.lay_out(resource, held, (start, now), span, rows)
        for resource, (held, start) in zip(resources, holders.values(), strict=True)
    ]
