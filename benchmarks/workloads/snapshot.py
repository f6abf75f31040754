"""What an old snapshot or an open enqueue, which stop vacuum, do to the rate of a busy queue."""

import time

from benchmarks.harness import SECOND, Metrics, Run, Target, Workload

WINDOW, HELD, BACKLOG, BATCH = 5, 60, 3000, 500
BATCHED, SINGLE = "coordinator:concurrency=1000", "coordinator:concurrency=1"
OPEN_ENQUEUE = f"{SINGLE},open_enqueue=1"


def snapshot(run: Run) -> Metrics:
    """A producer keeps a small backlog, so that arrivals keep pace with the worker."""
    (producer,) = run.start()
    run.work(1)
    enqueued = 0

    def rate_over(seconds: float) -> float:
        nonlocal enqueued
        began, before = time.monotonic_ns(), run.handled()
        while time.monotonic_ns() < began + seconds * SECOND:
            if enqueued - run.handled() < BACKLOG:
                producer.call(f"mixed {BATCH}")
                enqueued += BATCH
            else:
                time.sleep(0.005)
        return (run.handled() - before) * SECOND / (time.monotonic_ns() - began)

    window = WINDOW * min(run.scale * 4, 1)
    rate_over(2)
    free = rate_over(window)
    other = run.connect()
    if run.case.overrides.get("open_enqueue"):
        other.execute("""BEGIN; SELECT coordinator.enqueue('job', '{"sent": 0}')""")
    else:
        other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM pg_class")
    rate_over(max(HELD * run.scale - window, 0.1))
    last = rate_over(window)
    return {"free_jobs/s": free, "last_jobs/s": last, "kept": last / free}


WORKLOADS = [
    Workload(
        "snapshot",
        f"five priorities, steady arrivals; the last {WINDOW} s of a transaction open for {HELD} s",
        snapshot,
        profile="drain",
        cases=[BATCHED, SINGLE, OPEN_ENQUEUE, "pgqueuer:aggregate=0"],
        most_rounds=1,
        targets=[
            Target("kept", "at least", 0.7, BATCHED),
            *(Target("kept", "at least", 0.5, case) for case in (SINGLE, OPEN_ENQUEUE)),
        ],
    )
]
