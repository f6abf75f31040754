"""GET /metrics, for Prometheus. No label holds a tenant, a task, an id or a runner's labels."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator.db.operations import Call, Read, Row
from coordinator.service.auth import InstallationOperator
from coordinator.service.backend import Db, Queries
from coordinator.service.monitoring import LIVE_RUNNERS, NOT_TREE_BUDGET, resources_with_vitals

router = APIRouter(tags=["service"])

MAX_ROWS = 500
"""Of resources, rates, budgets and model hosts, each."""

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MAX_RUNNERS = 100_000
_ACTIVITIES = ("booting", "idle", "assigned", "busy", "silent", "done")
CAUSES = (
    *("claiming", "booting", "starting", "limits", "maximum", "workspace_cap", "runners_busy"),
    *("host_full", "suspended", "starts_failing", "no_template", "no_provisioner", "not_served"),
    "wrong_host",
)
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"})


class Family(NamedTuple):
    """A name that ends in `_total` is a counter's."""

    name: str
    help: str
    columns: str | dict[str, str]
    """The column with its value; or for each value of `label`, a column."""
    label: str | None = None

    @property
    def parts(self) -> dict[str, str]:
        return {"": self.columns} if isinstance(self.columns, str) else self.columns


def _by_name(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


def _each(values: Iterable[str], what: str) -> dict[str, str]:
    return {value: f"{value}_{what}" for value in values}


_RESOURCES = [
    Family("slots", "Capacity, of all hosts together. Absent if unlimited.", "slots"),
    Family("slots_busy", "Slots that are held.", "busy"),
    Family("paused", "1 while the resource is paused.", "paused"),
    Family("queued", "Requests that are ready and waiting.", "queued"),
    Family("delayed", "Jobs that wait for a time or for other jobs.", "delayed"),
    Family("queue_limit", "The resource's max_depth, if it has one.", "max_depth"),
    Family("oldest_wait_seconds", "The longest present wait.", "oldest_wait"),
    Family("unserved", "Waiting jobs that no live worker runs.", "unserved"),
    Family("overdue_leases", "Leases that have expired and are not yet taken back.", "overdue"),
    Family("workers", "Live workers.", "workers"),
    Family("admissions_total", "Attempts admitted.", "admitted"),
    Family(
        "attempts_total",
        "Attempts ended.",
        _by_name("completed failed cancelled interrupted"),
        "state",
    ),
    Family("wait_seconds_total", "Time that admitted attempts had waited.", "total_wait"),
    Family("run_seconds_total", "Time that ended attempts ran.", "total_run"),
    Family("avoidable_idle_seconds_total", "Time idle while work waited.", "avoidable_idle"),
    Family(
        "missed_wakeups_total", "Times that requests slept though free to run.", "missed_wakeups"
    ),
    Family(
        "tokens_total",
        "Model tokens reported.",
        {"input": "input_tokens", "output": "output_tokens"},
        "direction",
    ),
    Family(
        "recent_wait_seconds",
        "Waits of the attempts that ended in the last five minutes.",
        {"50": "wait_p50", "95": "wait_p95"},
        "percentile",
    ),
    Family(
        "recent_run_seconds",
        "Run times of the attempts that ended in the last five minutes.",
        {"50": "run_p50", "95": "run_p95"},
        "percentile",
    ),
]
_RATES = [
    Family("rate_per_second", "What a rate lets through; an adaptive one moves.", "per_second"),
    Family("rate_available", "What could be spent at once, now.", "available"),
    Family("rate_backing_off", "1 while backpressure holds everyone back.", "backing_off"),
]
_BUDGETS = [
    Family("budget_limit", "A budget's limit for the period.", "limit"),
    Family("budget_used", "What is reserved or spent of it.", "used"),
]
_MODEL_HOSTS = [
    Family("model_host_up", "1 while the host's agent is alive.", "up"),
    Family("models_loaded", "Models that are resident.", "loaded"),
    Family(
        "model_memory_bytes",
        "The host's memory budget, by what holds it.",
        {"models": "model_bytes", "jobs": "plain_bytes", "free": "free_bytes"},
        "use",
    ),
]
_FLEET = [
    Family("demand", "Jobs for runners.", _by_name("queued admissible reserved running"), "state"),
    Family("runners", "Runners that are up.", _each(LIVE_RUNNERS, "runners"), "state"),
    Family("runner_activity", "What they do.", _each(_ACTIVITIES, "runners"), "activity"),
    Family("manual_runners", "Those that were registered by hand.", "manual_runners"),
    Family("runner_waits", "Waiting jobs for runners.", _each(CAUSES, "waits"), "cause"),
    Family("runner_waits_stuck", "Those that `doctor` warns of.", _each(CAUSES, "stuck"), "cause"),
    Family("provisioners", "Live provisioners.", "provisioners"),
    Family("templates_failing", "Templates that cannot start machines.", "failing"),
    Family("machines_silent", "Silent machines that hold a job or are not removed.", "silent"),
]
_SERVER = [
    Family("listening", "1 while this server receives notifications.", "listening"),
    Family("metrics_truncated", f"1 if there are over {MAX_ROWS} of something.", "truncated"),
]


class _Scrape:
    def __init__(self) -> None:
        self.metrics: list[Metric] = []
        self.truncated = False

    def add(self, families: Iterable[Family], labels: Sequence[str], rows: Sequence[Row]) -> None:
        self.truncated |= len(rows) > MAX_ROWS
        for family in families:
            name, text, _, label = family
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            metric = kind(f"coordinator_{name}", text, labels=[*labels, *filter(None, [label])])
            for row in rows[:MAX_ROWS]:
                for part, column in family.parts.items():
                    if (value := row.get(column)) is not None:
                        values = [*(row[key] for key in labels), *filter(None, [part])]
                        metric.add_metric(values, _number(value))
            self.metrics.append(metric)

    def collect(self) -> Iterator[Metric]:
        return iter(self.metrics)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(_: InstallationOperator, backend: Db, request: Request) -> Response:
    """The installation's figures, the same from every server, and then this server's own."""
    db, scrape = backend.reports, _Scrape()
    resources = [
        row | {"paused": row["state"] == "paused"} for row in await resources_with_vitals(db)
    ]
    scrape.add(_RESOURCES, ["resource"], resources)
    scrape.add(_RATES, ["resource", "rule"], await _rates(db))
    shared = [NOT_TREE_BUDGET, ("per_tenant", "=", False), ("tenant", "= or null", "")]
    scrape.add(_BUDGETS, ["budget", "kind"], await _first(db, "budgets", shared, "budget", "kind"))
    hosts = await _first(db, "model_hosts", [], "host")
    scrape.add(_MODEL_HOSTS, ["host"], [row | {"up": row["state"] != "down"} for row in hosts])
    scrape.add(_FLEET, [], [await _fleet(db)])
    own = {"listening": backend.listener.listening, "truncated": scrape.truncated}
    scrape.add(_SERVER, [], [own])
    text = generate_latest(scrape) + generate_latest(request.app.state.registry)
    return Response(text, media_type=_CONTENT_TYPE)


async def _first(db: Queries, view: str, where: Sequence[Any], *order_by: str) -> list[Row]:
    return await db.run(Read(view, where, order_by, MAX_ROWS + 1))


async def _rates(db: Queries) -> list[Row]:
    rows = await _first(db, "rates", [("per_tenant", "=", False)], "resource", "rule")
    for row in rows:
        row["per_second"] = float(row["amount"]) / _number(row["period"])
        row["backing_off"] = row["retry_at"] is not None
        if row["min_rate"] is not None:
            row["rule"] = "adaptive"  # whose own label moves with it
    return rows


async def _fleet(db: Queries) -> Row:
    """Every series is there even at 0, so that alerts can tell "none" from "unknown"."""
    figures: Counter[str] = Counter()
    for row in await db.read("demand"):
        figures.update({key: row[key] for key in ("queued", "admissible", "reserved", "running")})
    columns = ["state", "activity", "provisioner_id"]
    live = Read("runners", [("state", "in", LIVE_RUNNERS)], columns=columns, limit=_MAX_RUNNERS)
    for row in await db.run(live):
        figures.update([f"{row['state']}_runners", f"{row['activity']}_runners"])
        figures["manual_runners"] += row["provisioner_id"] is None
    for row in await db.run(Call("runner_waits")):
        figures[f"{row['cause']}_waits"] += row["jobs"]
        figures[f"{row['cause']}_stuck"] += row["jobs"] if row["stuck"] else 0
    for row in await db.read("provisioners"):
        figures.update(provisioners=row["state"] == "live", silent=row["silent"])
    figures["failing"] = len(await db.read("runner_templates", failing=True))
    return {column: figures[column] for family in _FLEET for column in family.parts.values()}


def _number(value: Any) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else float(value)


class TimedRequests:
    """Times each request under its route's pattern, so that callers cannot invent labels."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Histogram(
            "coordinator_http_request_seconds",
            "Time until an answer began, long polls included.",
            ["method", "route", "status"],
            buckets=(0.005, 0.025, 0.1, 0.5, 2.5, 10, 60),
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, answered = time.perf_counter(), False

        def observe(status: int, ended: float) -> None:
            method = scope["method"] if scope["method"] in _METHODS else "other"
            series = self._requests.labels(method, _route(scope), f"{status // 100}xx")
            series.observe(ended - started)

        async def send_and_observe(message: Message) -> None:
            nonlocal answered
            await send(message)
            if message["type"] == "http.response.start":
                answered = True
                # Later, so that it does not stand between the headers and the body.
                loop = asyncio.get_running_loop()
                loop.call_soon(observe, message["status"], time.perf_counter())

        try:
            await self._app(scope, receive, send_and_observe)
        except Exception:
            if not answered:
                observe(500, time.perf_counter())
            raise


def _route(scope: Scope) -> str:
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    if route := scope.get("route"):
        # Only some versions of FastAPI put the prefix of an outer router in a route's path.
        prefix = "/v1" if path.startswith("/v1/") else ""
        return prefix + str(route.path).removeprefix(prefix)
    return "/inference" if path.startswith("/inference/") else "other"
