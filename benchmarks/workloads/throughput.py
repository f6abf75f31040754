"""Jobs a second, out of the queue and into it."""

import time

from benchmarks import earlier
from benchmarks.harness import SECOND, BenchmarkError, Metrics, Run, Target, Workload
from benchmarks.workloads.gates import ALL as GATED

JOBS, SINGLES = 20_000, 500
BATCHED_GRAPHILE = "graphile:batch=500"
# The slower ones get fewer jobs, so that a round takes seconds.
SLOWER = ("chancy:jobs=5000", "procrastinate:jobs=2000", "absurd:jobs=2000", "dbos:jobs=1000")
PRODUCERS = ("pgqueuer", "graphile", *SLOWER)


def drain(run: Run) -> Metrics:
    """From the first handler's start until the peer's tables show every job complete."""
    conn = run.connect()
    (worker,) = run.start()
    cpu_before = worker.cpu_seconds()
    worker.send("work")
    run.wait_for(run.jobs)
    deadline = time.monotonic() + run.seconds
    while conn.execute(run.unfinished.encode()).fetchone() == (True,):
        if time.monotonic() > deadline:
            raise BenchmarkError(f"{run.case.label}: jobs ran but were not recorded as complete")
        time.sleep(0.005)
    ended, rows = time.monotonic_ns(), run.records()
    return {
        "jobs/s": run.jobs * SECOND / (ended - rows[0][1]),
        "duplicates": len(rows) - run.jobs,
        "worker_cpu_us/job": (worker.cpu_seconds() - cpu_before) * 1e6 / run.jobs,
        "worker_MB": worker.peak_megabytes(),
    }


def install(run: Run) -> None:
    run.start(first="install")


def enqueue(run: Run) -> Metrics:
    (producer,) = run.start()
    producer.call("single 50")
    singles, bulk = run.scaled(SINGLES), run.jobs or run.scaled(JOBS)
    return {
        "single/s": singles / producer.call(f"single {singles}"),
        "bulk/s": bulk / producer.call(f"bulk {bulk}"),
    }


WORKLOADS = [
    Workload(
        "drain",
        f"{JOBS:,} jobs that do nothing, one worker process",
        drain,
        profile="drain",
        jobs=JOBS,
        cases=["coordinator", GATED, "pgqueuer", BATCHED_GRAPHILE, *SLOWER],
        targets=[
            Target("jobs/s", "at least", 2.5, against="pgqueuer"),
            Target("jobs/s", "at least", 1, against=BATCHED_GRAPHILE),
            Target("jobs/s", "at least", 1, GATED, against="pgqueuer"),
            *(Target("duplicates", "at most", 0, case) for case in ("coordinator", GATED)),
            earlier.no_fewer("jobs/s"),
        ],
    ),
    Workload(
        "enqueue",
        f"one producer: {SINGLES} single calls, then {JOBS:,} jobs in batches of 1,000",
        enqueue,
        profile="drain",
        cases=["coordinator", *PRODUCERS],
        targets=[
            Target("single/s", "at least", 1.2, against=PRODUCERS),
            Target("bulk/s", "at least", 3, against=PRODUCERS),
            *map(earlier.no_fewer, ("single/s", "bulk/s")),
        ],
        prepare=install,
    ),
]
