"""Jobs made of steps, and a tree of a million."""

from benchmarks.harness import Metrics, Run, Target, Workload
from benchmarks.workloads.throughput import drain, install

JOBS, CHILDREN = 20_000, 1_000_000
PEERS = ("absurd:jobs=1500", "dbos:jobs=500")


def fan_out(run: Run) -> Metrics:
    """From the parent's enqueue until it has read every child's result."""
    count = run.jobs or run.scaled(CHILDREN)
    run.work(1)
    (parent,) = run.start()
    seconds = parent.call(f"fanout {count}")
    return {"parent_MB": parent.peak_megabytes(), "children/s": count / seconds}


WORKLOADS = [
    Workload(
        "steps",
        f"{JOBS:,} jobs of three steps, each stored before the next starts; one worker process",
        drain,
        profile="steps",
        jobs=JOBS,
        cases=["coordinator", *PEERS],
        targets=[Target("jobs/s", "at least", 2, against=PEERS)],
    ),
    Workload(
        "fanout",
        f"one parent spawns {CHILDREN:,} children, waits for them and adds up their results",
        fan_out,
        profile="drain",
        cases=["fanout"],
        targets=[Target("parent_MB", "at most", 150, case="fanout")],
        most_rounds=1,
        prepare=install,
    ),
]
