"""What each gate adds to the server's work for a job."""

import time
from typing import Any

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
    conn = run.connect()
    conn.execute("SELECT coordinator.register_resource('plain', %s)", [BATCH])
    for _ in range(0, run.jobs, BATCH):
        jobs = Jsonb([{"sent": 0}] * BATCH)
        conn.execute("SELECT coordinator.enqueue_many('job', %s, 'plain')", [jobs])
    conn.execute("SELECT coordinator.recover()")
    conn.execute("VACUUM ANALYZE")


class Worker:
    """Takes batches from one resource, and adds up what they cost the server."""

    def __init__(self, conn: psycopg.Connection[Any], resource: str, report: dict[str, Any]):
        self.conn, self.owner, self.report = conn, resource, report
        self.seen, self.done, self.calls, self.cpu_us = 0, 0, 0, 0.0
        self.jobs: list[dict[str, Any]] = []
        conn.execute(
            """SELECT coordinator.register_worker(%s, %s, '{"job": {}}', 'host')""",
            [resource, [resource]],
        )

    def server_cpu_us(self) -> float:
        try:
            [(times,)] = self.conn.execute("SELECT pg_read_file('/proc/self/schedstat')")
        except psycopg.Error as error:
            raise BenchmarkError(f"cannot read the server's CPU time: {error}") from None
        return int(times.split()[0]) / 1000

    def exchange(self) -> None:
        ended = [{"id": job["id"], "token": job["token"]} | self.report for job in self.jobs]
        before = self.server_cpu_us()
        [(self.seen, self.jobs)] = self.conn.execute(
            "SELECT seen, jobs FROM coordinator.exchange(%s, %s, %s, %s)",
            [self.owner, Jsonb(ended), BATCH, self.seen],
        )
        self.cpu_us += self.server_cpu_us() - before
        self.done, self.calls = self.done + len(ended), self.calls + 1


def gates(run: Run) -> Metrics:
    """One backend serves the case and a plain resource in turn, since a host's speed varies."""
    run.start()  # for its version
    conn = run.connect()
    usage = {"usage": {"input_tokens": 5}} if run.case.overrides.get("usage") else {}
    gated, plain = Worker(conn, "default", usage), Worker(conn, "plain", {})
    deadline = time.monotonic() + run.seconds
    for count in (WARMUP, run.jobs):  # a new session first plans its statements
        for worker in (gated, plain):
            worker.done, worker.calls, worker.cpu_us = 0, 0, 0
        while gated.done < count:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"{run.case.label}: only {gated.done} of {count} jobs ran")
            gated.exchange()
            if plain.done < count:
                plain.exchange()
    cost = gated.cpu_us / gated.done
    return {
        "server_cpu_us/job": cost,
        "cpu/plain": cost / (plain.cpu_us / plain.done),
        "jobs/call": gated.done / gated.calls,
    }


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
            *(Target("cpu/plain", "at most", 2, case) for case in SINGLE),
            Target("cpu/plain", "at most", 3, ALL),
        ],
    )
]
