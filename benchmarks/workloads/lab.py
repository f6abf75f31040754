"""What an urgent command waits for behind its victim."""

import statistics
import subprocess
import sys

from benchmarks.harness import MS, BenchmarkError, Metrics, Run, Target, Workload
from coordinator import Coordinator

SAMPLES, WARMUP = 40, 2
VICTIM = "trap 'date +%s%N; exit 1' TERM; echo ready; sleep 600 & wait"


def preemption(run: Run) -> Metrics:
    """From the last thing that the victim does to the first that the urgent command does."""
    run.start()  # for its version
    co = run.stack.enter_context(Coordinator(run.settings.dsn))
    co.register_resource("gpu", per_host=1, backfill=True)
    command = ["-m", "coordinator", "worker", "--shell", "-r", "gpu", "--log-level", "error"]
    worker = run.stack.enter_context(
        subprocess.Popen(
            [sys.executable, *command, "--dsn", run.settings.dsn], stdout=subprocess.DEVNULL
        )
    )
    victim = co.submit(["sh", "-c", VICTIM], resource="gpu", preemptible=True)
    run.stack.callback(worker.terminate)
    run.stack.callback(victim.cancel)
    said = (word for chunk in victim.logs(follow=True) for word in chunk.split())
    gaps = []
    for _ in range(WARMUP + run.scaled(SAMPLES)):
        if (word := next(said)) != "ready":
            raise BenchmarkError(f"the victim said {word!r}")
        urgent = co.submit(["date", "+%s%N"], resource="gpu", priority=1)
        gaps.append((int("".join(urgent.logs(follow=True))) - int(next(said))) / MS)
    return {"p50_ms": statistics.median(gaps[WARMUP:]), "worst_ms": max(gaps[WARMUP:])}


WORKLOADS = [
    Workload(
        "preempt",
        "from a preempted command's exit to the urgent one's start",
        preemption,
        profile="slots",
        cases=["coordinator"],
        targets=[Target("worst_ms", "at most", 100)],
    ),
]
