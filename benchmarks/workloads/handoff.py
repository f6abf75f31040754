"""How long a slot stands empty between two jobs, with a short queue and with a long one."""

import statistics
from itertools import accumulate

from benchmarks.common import LIMIT
from benchmarks.harness import MS, Metrics, Run, Target, Workload

WORKERS, JOBS, SLEEP = 4, 600, 0.020
DEEP = "coordinator:jobs=1000000"


def slots(run: Run) -> Metrics:
    handled = run.scaled(JOBS)
    workers = run.work(WORKERS)
    run.wait_for(handled)
    rows = run.records()[:handled]
    starts, ends = [row[1] for row in rows], sorted(row[2] for row in rows)
    edges = sorted([(at, +1) for at in starts] + [(at, -1) for at in ends])
    # The n-th handler to end frees the slot that the (n + LIMIT)-th to start takes.
    gaps = [(start - end) / MS for start, end in zip(starts[LIMIT:], ends, strict=False)]
    return {
        "gap_ms": statistics.median(gaps),
        "use_%": 100 * (sum(ends) - sum(starts)) / (LIMIT * (ends[-1] - starts[0])),
        "peak": max(accumulate(step for _, step in edges)),
        "worker_MB": max(worker.peak_megabytes() for worker in workers),
    }


WORKLOADS = [
    Workload(
        "slots",
        f"{JOBS} jobs of 20 ms, {WORKERS} worker processes, a global limit of {LIMIT}",
        slots,
        profile="slots",
        jobs=JOBS,
        sleep=SLEEP,
        targets=[
            Target("gap_ms", "at most", 0.5, against="pgqueuer"),
            Target("peak", "at most", LIMIT),
        ],
    ),
    Workload(
        "backlog",
        f"the same, over the first {JOBS} of 1,000,000 waiting jobs",
        slots,
        profile="slots",
        jobs=JOBS,
        sleep=SLEEP,
        cases=["coordinator", DEEP],
        targets=[
            Target("gap_ms", "at most", 1.2, case=DEEP, against="coordinator"),
            Target("worker_MB", "at most", 100, case=DEEP),
        ],
    ),
]
