"""From the call that enqueues a job to its handler's start on an idle worker."""

import random
import statistics
import time

from benchmarks import earlier
from benchmarks.harness import MS, Metrics, Run, Target, Workload

SAMPLES, WARMUP = 200, 10
PEERS = ("pgqueuer", "graphile", "chancy", "procrastinate", "absurd", "dbos")


def latency(run: Run) -> Metrics:
    (producer,) = run.start()
    run.work(1)
    time.sleep(1)
    for sent in range(1, WARMUP + run.scaled(SAMPLES) + 1):
        producer.call("single 1")
        time.sleep(random.uniform(0.01, 0.03))  # random, so as not to fall in step with a poller
        run.wait_for(sent)
    waits = [(started - sent) / MS for sent, started, _ in run.records()[WARMUP:]]
    cuts = statistics.quantiles(waits, n=100, method="inclusive")
    return {"p50_ms": cuts[49], "p99_ms": cuts[98]}


WORKLOADS = [
    Workload(
        "latency",
        f"{SAMPLES} jobs, one at a time, from enqueue to start on an idle worker",
        latency,
        profile="latency",
        cases=["coordinator", *PEERS],
        targets=[
            *(Target(cut, "at most", 0.75, against=PEERS) for cut in ("p50_ms", "p99_ms")),
            earlier.no_longer("p50_ms"),
        ],
    )
]
