"""What each gate adds to the server's work for a job."""

import time

import psycopg
from psycopg.types.json import Jsonb

from benchmarks.harness import BenchmarkError, Metrics, Run, Target, Workload, enqueue_beforehand
from benchmarks.peer_gates import BATCH

JOBS, WARMUP = 10_000, 3 * BATCH
PLAIN, ALL = "gates", "gates:fair=1,limit=50,rate=1,budget=1"
SINGLE = [
    "gates:usage=1",
    "gates:limit=50",
    "gates:fair=1",
    "gates:rate=1",
    "gates:tenant_rate=1",
    "gates:token_rate=1,varied=1",
    f"gates:per_host={BATCH},capacity=0",
    f"gates:weight=2,capacity={2 * BATCH}",
    "gates:budget=1",
    "gates:budget=1,varied=1",
]


def prepare(run: Run) -> None:
    run.jobs += WARMUP + BATCH  # so that the last call measured still grants a whole batch
    enqueue_beforehand(run)


def gates(run: Run) -> Metrics:
    """The driver is the worker, so that one backend does all the work."""
    run.start()  # for its version
    conn = run.connect()
    conn.execute("""SELECT coordinator.register_worker('w', '{default}', '{"job": {}}', 'host')""")
    usage = {"usage": {"input_tokens": 5}} if run.case.overrides.get("usage") else {}
    seen, jobs = 0, []

    def cpu_us() -> float:
        try:
            [(times,)] = conn.execute("SELECT pg_read_file('/proc/self/schedstat')")
        except psycopg.Error as error:
            raise BenchmarkError(f"cannot read the server's CPU time: {error}") from None
        return int(times.split()[0]) / 1000

    def finish(count: int) -> Metrics:
        nonlocal seen, jobs
        done, calls, before, deadline = 0, 0, cpu_us(), time.monotonic() + run.seconds
        while done < count:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"{run.case.label}: only {done} of {count} jobs ran")
            ended = [{"id": job["id"], "token": job["token"]} | usage for job in jobs]
            [(seen, jobs)] = conn.execute(
                "SELECT seen, jobs FROM coordinator.exchange('w', %s, %s, %s)",
                [Jsonb(ended), BATCH, seen],
            )
            done, calls = done + len(ended), calls + 1
        return {"server_cpu_us/job": (cpu_us() - before) / done, "jobs/call": done / calls}

    finish(WARMUP)  # a new session first plans its statements
    return finish(run.jobs)


WORKLOADS = [
    Workload(
        "gates",
        f"the server's CPU for {JOBS:,} jobs in batches of {BATCH}: no gate, each one, and several",
        gates,
        profile="batches",
        jobs=JOBS,
        prepare=prepare,
        cases=[PLAIN, *SINGLE, ALL],
        targets=[
            *(Target("server_cpu_us/job", "at most", 2, case, PLAIN) for case in SINGLE),
            Target("server_cpu_us/job", "at most", 3, ALL, PLAIN),
        ],
    )
]
