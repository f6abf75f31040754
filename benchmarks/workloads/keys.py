"""What serial keys cost, and what jobs that wait for a key or a signal cost others."""

from benchmarks.harness import Target, Workload
from benchmarks.workloads.handoff import JOBS, SLEEP, slots
from benchmarks.workloads.throughput import drain

DRAINED = 100_000
BEHIND, SIGNALS = "keys:behind=1000000", "keys:signals=100000"
# The measured jobs have keys too: one each, and then 20 keys between them.
KEYED = (f"{BEHIND},keys=-1", f"{BEHIND},keys=20")

WORKLOADS = [
    Workload(
        "keys",
        f"{DRAINED:,} jobs that do nothing, each with a serial key of its own",
        drain,
        profile="drain",
        jobs=DRAINED,
        seconds=120,
        cases=["coordinator", "keys"],
        targets=[
            Target("jobs/s", "at least", 1 / 3, "keys", against="coordinator"),
            Target("duplicates", "at most", 0, "keys"),
        ],
    ),
    Workload(
        "lines",
        "hand-off while 1,000,000 jobs wait behind one serial key, or 100,000 for a signal",
        slots,
        profile="slots",
        jobs=JOBS,
        sleep=SLEEP,
        cases=["coordinator", BEHIND, *KEYED, SIGNALS],
        targets=[
            *(Target("gap_ms", "at most", 1.2, case, "coordinator") for case in (BEHIND, *KEYED)),
            Target("gap_ms", "at most", 1.05, SIGNALS, "coordinator"),
        ],
    ),
]
