"""How long a slot stands empty between two holders, in a small system and in large ones."""

import statistics
import time
from collections.abc import Sequence
from itertools import accumulate

from benchmarks import earlier
from benchmarks.common import LIMIT
from benchmarks.harness import MS, Metrics, Run, Target, Workload

WORKERS, JOBS, SLEEP = 4, 600, 0.020
DEEP, DEEPER = "coordinator:jobs=1000000", "coordinator:jobs=10000000"
WIDE = "coordinator:resources=10000"
CROWD_PROCESSES, FEW, CROWD = 10, "tickets:waiters=1", "tickets:waiters=500"
# Those that can limit a queue across processes.
PEERS = ("pgqueuer", "graphile", "procrastinate", "dbos")


def hand_offs(rows: Sequence[tuple[int, int, int]]) -> Metrics:
    starts, ends = [row[1] for row in rows], sorted(row[2] for row in rows)
    edges = sorted([(at, +1) for at in starts] + [(at, -1) for at in ends])
    # The n-th handler to end frees the slot that the (n + LIMIT)-th to start takes.
    gaps = [(start - end) / MS for start, end in zip(starts[LIMIT:], ends, strict=False)]
    return {
        "gap_ms": statistics.median(gaps),
        "use_%": 100 * (sum(ends) - sum(starts)) / (LIMIT * (ends[-1] - starts[0])),
        "peak": max(accumulate(step for _, step in edges)),
    }


def slots(run: Run) -> Metrics:
    handled = run.scaled(JOBS)
    workers = run.work(WORKERS)
    run.wait_for(handled)
    return hand_offs(run.records()[:handled]) | {
        "worker_MB": max(worker.peak_megabytes() for worker in workers)
    }


def crowd(run: Run) -> Metrics:
    """Starts once every ticket waits. The driver listens on each owner's channel too."""
    conn = run.connect()
    conn.execute("SELECT coordinator.pause('slots')")
    run.work(CROWD_PROCESSES)
    expected = CROWD_PROCESSES * run.case.overrides["waiters"]
    while conn.execute("SELECT queued FROM coordinator.totals").fetchone() != (expected,):
        time.sleep(0.1)
    conn.execute("SELECT coordinator.resume('slots')")
    handled = run.scaled(JOBS)
    run.wait_for(handled)
    metrics = hand_offs(run.records()[:handled])

    conn.execute(
        "SELECT coordinator.listen(owner) FROM (SELECT DISTINCT owner FROM coordinator.queue) o"
    )
    before = len(run.records())
    notifications = sum(1 for _ in conn.notifies(timeout=1))
    metrics["wakes/release"] = notifications / (len(run.records()) - before)
    [(connections,)] = conn.execute(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        " AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
    )
    return metrics | {"connections/process": connections / CROWD_PROCESSES}


WORKLOADS = [
    Workload(
        "slots",
        f"{JOBS} jobs of 20 ms, {WORKERS} worker processes, a global limit of {LIMIT}",
        slots,
        profile="slots",
        jobs=JOBS,
        sleep=SLEEP,
        cases=["coordinator", "tickets", "commit", *PEERS],
        targets=[
            Target("gap_ms", "at most", 0.5, against="pgqueuer"),
            earlier.no_longer("gap_ms"),
            *(
                target
                for case in ("coordinator", "tickets")
                for target in (
                    Target("gap_ms", "at most", 2.2, case, against="commit"),
                    Target("gap_ms", "at most", 0.7, case, against=PEERS),
                    Target("peak", "at most", LIMIT, case),
                )
            ),
        ],
    ),
    Workload(
        "backlog",
        "the same, with 1,000,000 and 10,000,000 jobs waiting, and among 10,000 resources",
        slots,
        profile="slots",
        jobs=JOBS,
        sleep=SLEEP,
        cases=["coordinator", DEEP, DEEPER, WIDE],
        targets=[
            *(
                Target("gap_ms", "at most", 1.2, case, "coordinator")
                for case in (DEEP, DEEPER, WIDE)
            ),
            Target("worker_MB", "at most", 100, case=DEEP),
        ],
    ),
    Workload(
        "crowd",
        f"the same with tickets: 10 and 5,000 of them in {CROWD_PROCESSES} processes",
        crowd,
        profile="slots",
        sleep=SLEEP,
        cases=[FEW, CROWD],
        targets=[
            Target("gap_ms", "at most", 1.5, CROWD, against=FEW),
            # The two counts are taken a moment apart, so allow for the slots in flight.
            Target("wakes/release", "at most", 1.05, CROWD),
            Target("connections/process", "at most", 3, CROWD),
        ],
    ),
]
