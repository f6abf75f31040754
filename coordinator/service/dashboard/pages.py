"""The pages about the present. Each list has a limit, and its page says when it was reached."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal, get_args

from fastapi import APIRouter, Response

from coordinator.db.operations import Call, Filter, Read, Row
from coordinator.db.pages import PAGE_BYTES
from coordinator.db.schema.views import view_columns
from coordinator.durations import parse_seconds
from coordinator.service.backend import Queries, Reports
from coordinator.service.dashboard import timeline
from coordinator.service.dashboard.charts import load_charts
from coordinator.service.dashboard.history import nth_latest_end
from coordinator.service.dashboard.rendering import Page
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
_QUEUE_RESOURCES = 10
_SCHEDULE_COLUMNS = [
    name for name in view_columns()["schedules"] if name not in ("args", "options")
]
_LEASE_COLUMNS = (
    *("id", "task", "tenant", "host", "slots", "admitted_at", "cancel_requested", "time_limit"),
    *("preemptible", "stop_reason", "stopped_for", "hosts", "gang", "rank"),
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
        leases=await db.run(Read("leases", where, ["slot", "id"], _ROWS + 1, 0, _LEASE_COLUMNS)),
        hosts=await _list(db, "hosts", where, "host"),
        promises=await _list(db, "promises", where, "starts_by", "id", "host"),
    )


@router.get("/queue")
async def queue(
    page: Page,
    db: Reports,
    resource: str | None = None,
    task: str | None = None,
    tenant: str | None = None,
) -> Response:
    if resource is None:
        waited_for = [row for row in await db.read("resources") if row["queued"] + row["delayed"]]
        waited_for.sort(key=lambda row: -row["queued"])
    else:
        waited_for = [await find_resource(db, resource)]
    shown = sorted(waited_for[:_QUEUE_RESOURCES], key=lambda row: row["name"])
    limit = 100 if len(shown) == 1 else 15
    for row in shown:
        asked = {"resource": row["name"], "task": task, "tenant": tenant, "max_rows": limit}
        for part in ("queued", "delayed"):
            head = Call("queue_head", asked | {"delayed": part == "delayed"})
            row[f"{part}_rows"] = await db.run(head) if row[part] else []
    where: list[Filter] = [
        ("resource", "=", resource),
        ("task", "=", task),
        ("tenant", "=", tenant),
    ]
    return page(
        "queue",
        search={"resource": resource, "task": task, "tenant": tenant},
        resources=[row for row in shown if row["queued_rows"] or row["delayed_rows"]],
        left_out=len(waited_for) - len(shown),
        limit=limit,
        schedules=await _list(db, "schedules", where, "name", columns=_SCHEDULE_COLUMNS),
    )


@router.get("/tenants")
async def tenants(page: Page, db: Reports) -> Response:
    return page(
        "tenants",
        tenants=await _list(db, "tenants", [], "-busy", "-queued", "tenant", "resource"),
        holds=await _list(db, "holds", [], "resource", "budget", "tenant", "kind"),
        rates=await _list(db, "rates", [], "per_tenant", "resource", "tenant", "rule"),
        budgets=await _list(
            db, "budgets", [NOT_TREE_BUDGET], "per_tenant", "budget", "tenant", "kind"
        ),
    )


@router.get("/runners")
async def runners(page: Page, db: Reports) -> Response:
    waits = await db.run(Call("runner_waits"))
    in_use: list[Filter] = [("last_seen_at", ">", page.now - timedelta(days=1))]
    return page(
        "runners",
        demand=await _list(db, "demand", [], "-queued", "workspace", "labels"),
        waits=sorted(waits, key=lambda row: not row["stuck"])[: _ROWS + 1],
        provisioners=await _list(db, "provisioners", in_use, "workspace", "name", "id"),
        templates=await _list(db, "runner_templates", [], "-failing", "workspace", "template_key"),
        runners=await _list(db, "runners", [("state", "in", LIVE_RUNNERS)], "-created_at"),
        reservations=await _list(db, "runner_reservations", [("state", "=", "live")], "created_at"),
        workers=await _list(db, "workers", [], "host", "started_at"),
    )


@router.get("/models")
async def models(page: Page, db: Reports) -> Response:
    hosts = await _list(db, "model_hosts", [], "host")
    runtimes = await _list(db, "runtimes", [], "name")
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
        unserved=await _list(db, "model_settings", [("served", "=", False)], "model"),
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


async def _list(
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
    colours = timeline.palette([each for held, _ in holders.values() for each in held])
    return [
        timeline.lay_out(resource, held, colours, (start, now), span, rows)
        for resource, (held, start) in zip(resources, holders.values(), strict=True)
    ]
