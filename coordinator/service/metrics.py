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

from coordinator.db.operations import Read, Row
from coordinator.service.auth import InstallationOperator
from coordinator.service.backend import Db, Queries
from coordinator.service.monitoring import LIVE_RUNNERS, NOT_TREE_BUDGET, resources_with_vitals

router = APIRouter(tags=["service"])

MAX_ROWS = 500
"""Of resources, rates, budgets and model hosts, each."""

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MAX_RUNNERS = 100_000
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"})


class Family(NamedTuple):
    """A name that ends in `_total` is a counter's."""

    name: str
    help: str
    columns: str | dict[str, str]
    """The column with its value; or for each value of `label`, a column."""
    label: str | None = None


def _by_name(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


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
_INSTALLATION = [
    Family("demand", "Jobs for runners.", _by_name("queued admissible reserved running"), "state"),
    Family(
        "runners",
        "Runner instances.",
        {state: f"{state}_runners" for state in LIVE_RUNNERS},
        "state",
    ),
    Family("listening", "1 while this server receives notifications.", "listening"),
    Family("metrics_truncated", f"1 if there are over {MAX_ROWS} of something.", "truncated"),
]


class _Scrape:
    def __init__(self) -> None:
        self.metrics: list[Metric] = []
        self.truncated = False

    def add(self, families: Iterable[Family], labels: Sequence[str], rows: Sequence[Row]) -> None:
        self.truncated |= len(rows) > MAX_ROWS
        for name, text, columns, label in families:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            metric = kind(f"coordinator_{name}", text, labels=[*labels, *filter(None, [label])])
            parts = {"": columns} if isinstance(columns, str) else columns
            for row in rows[:MAX_ROWS]:
                for part, column in parts.items():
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
    own = {"listening": backend.listener.listening, "truncated": scrape.truncated}
    scrape.add(_INSTALLATION, [], [await _runners(db) | own])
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


async def _runners(db: Queries) -> Row:
    demand = await db.read("demand")
    live = Read("runners", [("state", "in", LIVE_RUNNERS)], columns=["state"], limit=_MAX_RUNNERS)
    states = Counter(row["state"] for row in await db.run(live))
    return {f"{state}_runners": states[state] for state in LIVE_RUNNERS} | {
        column: sum(row[column] for row in demand)
        for column in ("queued", "admissible", "reserved", "running")
    }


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
