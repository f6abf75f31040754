"""What requests that cannot run cost the hand-off of those that can."""

from benchmarks.harness import BenchmarkError, Metrics, Run, Target, Workload
from benchmarks.peer_sleepers import CAUSES
from benchmarks.workloads.handoff import JOBS, SLEEP, WORKERS, hand_offs

LANES = 10_000
CASES = [f"sleepers:{cause}={LANES}" for cause in CAUSES]
FIRST_IN_LINE = """
    SELECT gate FROM coordinator.why((
        SELECT id FROM coordinator.queue WHERE priority > 0 ORDER BY priority DESC LIMIT 1))
"""


def sleepers(run: Run) -> Metrics:
    """Leaves out the first half of the jobs, whose turns find the lanes refused."""
    run.work(WORKERS)
    run.wait_for(run.jobs)
    if expected := {CAUSES[name].gate for name in run.case.overrides.keys() & CAUSES.keys()}:
        [(gate,)] = run.connect().execute(FIRST_IN_LINE)
        if gate not in expected:
            raise BenchmarkError(f"{run.case.label}: the lanes wait for {gate}, not {expected}")
    return hand_offs(run.records()[run.jobs // 2 :])


WORKLOADS = [
    Workload(
        "sleepers",
        f"hand-off behind {LANES:,} lanes that cannot run, for each cause",
        sleepers,
        profile="slots",
        jobs=2 * JOBS,
        sleep=SLEEP,
        seconds=120,
        cases=["coordinator", *CASES],
        targets=[Target("gap_ms", "at most", 1.5, case, "coordinator") for case in CASES],
    )
]
