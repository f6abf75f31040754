"""What a long history costs those who read it, and what dropping it costs admission."""

import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import httpx
import psutil

from benchmarks.harness import BenchmarkError, Metrics, Run, Target, Workload
from benchmarks.workloads.polls import Service
from coordinator import Coordinator, CoordinatorError

SMALL, LARGE = "coordinator:jobs=1000000", "coordinator:jobs=10000000"
BASE, DENSER = f"{SMALL},days=30", f"{LARGE},days=30"
LONGER = f"{LARGE},days=300"
LAST_DAY, SAMPLES = 300_000, 9
# Both sizes span 30 days and have the same last day, so the larger only has more of the past.
FILL = """
    INSERT INTO coordinator._history (
        id, resource_id, attempt, spent, token, enqueued_at, ready_at, admitted_at, finished_at,
        weight, state, cause, error, task, owner, host, slots, options, args)
    SELECT id, (SELECT id FROM coordinator._resource WHERE name = 'slots'), 1, 1, id,
        at - interval '2 s', at - interval '2 s', at - interval '1 s', at, 1,
        CASE WHEN id %% 50 = 0 THEN 'failed' ELSE 'completed' END,
        CASE WHEN id %% 50 = 0 THEN 'error' END, CASE WHEN id %% 50 = 0 THEN 'ValueError: no' END,
        'task-' || id %% 5, 'worker-' || id %% 4, 'box', array[id %% 4],
        jsonb_build_object('tenant', 'tenant-' || id %% 7), '{"sent": 0}'
    FROM generate_series(1, %(rows)s::bigint) n, LATERAL (
        SELECT %(after)s + n AS id,
            %(now)s - interval '1 day' * (%(since)s - %(days)s * n::float8 / %(rows)s) AS at) r
"""
QUERIES = {
    "lookup": "SELECT * FROM coordinator.history WHERE id = 1234",
    "last_hour": "SELECT tenant, sum(slot_time) FROM coordinator.hourly_use"
    " WHERE hour >= date_trunc('hour', now() - interval '1 hour') GROUP BY tenant",
}
PAGES = {
    "overview": "overview",
    "overview_24h": "overview?window=24h",
    "resource": "resource?name=slots",
    "resource_24h": "resource?name=slots&window=24h",
    "queue": "queue?resource=slots",
    "job": "jobs/1234",
    "tenants": "tenants",
    "runners": "runners",
    "models": "models",
    "history": "history",
    "failed": "history?state=failed&tenant=tenant-3",
    "no_match": "history?error=no-such-text",
}


def fill(run: Run) -> None:
    recent = run.scaled(LAST_DAY)
    _fill(run, [(run.jobs - recent, 29.5, 28.5), (recent, 1, 1)])


def fill_evenly(run: Run) -> None:
    days = int(run.case.overrides["days"])
    _fill(run, [(run.jobs, days, days)])


def _fill(run: Run, stretches: Sequence[tuple[int, float, float]]) -> None:
    """Each stretch is a count of attempts, how many days ago it starts, and how many it lasts."""
    run.start(first="install")
    conn = run.connect()
    [(now,)] = conn.execute("SELECT now()")
    conn.execute("SET search_path = coordinator")
    span = math.ceil(stretches[0][1])
    conn.execute("SELECT set_retention(%s * interval '1 day')", [span])
    conn.execute("SELECT _ensure_partition(_day(now()) - n) FROM generate_series(0, %s) n", [span])
    after = 0
    for rows, since, days in stretches:
        conn.execute(FILL, {"now": now, "after": after, "rows": rows, "since": since, "days": days})
        after += rows
    conn.execute("SELECT setval('_request_id', %s)", [run.jobs])
    conn.execute("SELECT release(id, token) FROM acquire('slots')")  # so that it has a timeline
    conn.execute("VACUUM ANALYZE")
    while conn.execute("SELECT _total_up_to(%s)", [now]).fetchone() == (True,):
        pass
    conn.execute("SELECT _close_days(now())")
    conn.execute("VACUUM ANALYZE _hourly, _total")


def _milliseconds(action: Callable[[], object]) -> float:
    taken = []
    for _ in range(SAMPLES):
        began = time.monotonic()
        action()
        taken.append(time.monotonic() - began)
    return statistics.median(taken) * 1000


def reads(run: Run) -> Metrics:
    service = Service(run)
    [(secret,)] = service.sql.execute("SELECT (coordinator.create_token('operator')).secret")
    http = httpx.Client(base_url=service.url, headers={"Authorization": f"Bearer {secret}"})
    run.stack.callback(http.close)

    def get(path: str) -> None:
        http.get(path, timeout=60).raise_for_status()

    actions: dict[str, Callable[[], object]] = {
        **{name: partial(service.sql.execute, query) for name, query in QUERIES.items()},
        **{name: partial(get, f"/dashboard/pages/{page}") for name, page in PAGES.items()},
        "metrics": partial(get, "/metrics"),
    }
    return {f"{name}_ms": _milliseconds(action) for name, action in actions.items()}


def usage(run: Run) -> Metrics:
    with Coordinator(run.settings.dsn) as co:
        everything = timedelta(days=int(run.case.overrides["days"]), minutes=30)
        counted = sum(row.attempts for row in co.usage(since=everything))
        if counted != run.jobs + 1:  # with that one ticket
            raise BenchmarkError(f"usage counted {counted} attempts")
        actions: dict[str, Callable[[], object]] = {
            "week": co.usage,
            "by_day": lambda: co.usage(per="day"),
            "everything": lambda: co.usage(["tenant", "task"], since=everything),
            "feed_page": lambda: next(co.feed()),
        }
        return {f"{name}_ms": _milliseconds(action) for name, action in actions.items()}


def export(run: Run) -> Metrics:
    command = [sys.executable, "-m", "coordinator", "history", "--csv"]
    environment = os.environ | {"COORDINATOR_DSN": run.settings.dsn}
    began, lines, peak = time.monotonic(), 0, 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as child:
        assert child.stdout
        while block := child.stdout.read(1 << 20):
            lines += block.count(b"\n")
            peak = max(peak, psutil.Process(child.pid).memory_info().rss)
    if child.returncode or lines != run.jobs + 2:  # with the header, and that one ticket
        raise BenchmarkError(f"the export gave {lines} lines, with status {child.returncode}")
    return {"export_MB": peak / 1e6, "rows/s": run.jobs / (time.monotonic() - began)}


def drop(run: Run) -> Metrics:
    """Four callers take turns while the retention is shortened a day at a time."""
    conn, waits, failures = run.connect(), [], []
    dropping = True

    def take_turns() -> None:
        with Coordinator(run.settings.dsn, reconnect_timeout=0) as co:
            while dropping:
                began = time.monotonic()
                try:
                    co.acquire("slots").release()
                except CoordinatorError as error:
                    failures.append(error)
                waits.append(time.monotonic() - began)

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(take_turns) for _ in range(4)]
        try:
            for days in range(28, 1, -1):
                time.sleep(0.2)
                conn.execute("SELECT coordinator.set_retention(%s * interval '1 day')", [days])
                conn.execute("SELECT coordinator.prune_history()")
        finally:
            dropping = False
        for caller in callers:
            caller.result()
    [(days_left,)] = conn.execute("SELECT now()::date - oldest_at::date FROM coordinator.retention")
    if days_left > 3:
        raise BenchmarkError(f"{days_left} days of history were left")
    return {"admissions": len(waits), "failed": len(failures), "longest_ms": max(waits) * 1000}


WORKLOADS = [
    Workload(
        "history",
        "queries, dashboard pages and a scrape, over 1,000,000 and 10,000,000 attempts",
        reads,
        profile="slots",
        cases=[SMALL, LARGE],
        prepare=fill,
        targets=[
            Target(f"{name}_ms", "at most", 2, LARGE, against=SMALL)
            for name in (*QUERIES, *PAGES, "metrics")
        ],
    ),
    Workload(
        "usage",
        "usage and the feed, over 1,000,000 attempts and a history 10 times as dense or as long",
        usage,
        profile="slots",
        cases=[BASE, DENSER, LONGER],
        prepare=fill_evenly,
        targets=[
            Target(f"{name}_ms", "at most", 2, case, against=BASE)
            for name in ("week", "by_day", "everything")
            for case in (DENSER, LONGER)
        ],
    ),
    Workload(
        "export",
        "10,000,000 attempts to CSV; then their partitions are dropped under load",
        lambda run: export(run) | drop(run),
        profile="slots",
        cases=[LARGE],
        prepare=fill,
        most_rounds=1,
        targets=[Target("export_MB", "at most", 100, LARGE), Target("failed", "at most", 0, LARGE)],
    ),
]
