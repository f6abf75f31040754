"""Whether fair share is fair, and what tenants cost a hand-off."""

from benchmarks.harness import Metrics, Run, Target, Workload
from benchmarks.peer_tenants import SHARES
from benchmarks.workloads.handoff import JOBS, SLEEP, WORKERS, slots

SHARING = "tenants:shares=1"
CROWDED = ("tenants:tenants=10000", "tenants:tenants=10000,fair=1", "tenants:ahead=1000000")


def shares(run: Run) -> Metrics:
    """Stops while every tenant still has a backlog."""
    run.work(WORKERS)
    run.wait_for(run.jobs)
    query = "SELECT tenant, sum(ran) FROM coordinator.history GROUP BY tenant"
    used = {tenant: ran.total_seconds() for tenant, ran in run.connect().execute(query)}
    for_each_share = sum(used.values()) / sum(SHARES.values())
    of_due = {name: 100 * used[name] / (share * for_each_share) for name, share in SHARES.items()}
    metrics = {f"{tenant}_%_of_due": percent for tenant, percent in of_due.items()}
    return metrics | {"worst_error_%": max(abs(percent - 100) for percent in of_due.values())}


WORKLOADS = [
    Workload(
        "shares",
        "slot time of backlogged tenants with shares 1:2:4, whose jobs take 40, 5 and 20 ms",
        shares,
        profile="slots",
        jobs=1500,
        sleep=0.005,
        cases=[SHARING],
        targets=[Target("worst_error_%", "at most", 5, SHARING)],
    ),
    Workload(
        "tenants",
        "hand-off among 10,000 backlogged tenants, and behind 1,000,000 jobs of a saturated one",
        slots,
        profile="slots",
        jobs=JOBS,
        sleep=SLEEP,
        cases=["coordinator", *CROWDED],
        targets=[Target("gap_ms", "at most", 1.5, case, "coordinator") for case in CROWDED],
    ),
]
