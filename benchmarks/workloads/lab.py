"""What a lab waits for: an urgent command behind its victim, and jobs with and without backfill."""

import csv
import heapq
import os
import random
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import psycopg
from psycopg.types.json import Jsonb

from benchmarks.harness import MS, BenchmarkError, Metrics, Run, Target, Workload
from coordinator import Coordinator

SAMPLES, WARMUP = 40, 2
VICTIM = "trap 'date +%s%N; exit 1' TERM; echo ready; sleep 600 & wait"
DAY, GPUS, HOSTS = 86400, 8, (2, 3)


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


class Job(NamedTuple):
    at: int
    gpus: int
    seconds: int
    urgent: bool


def read_trace(path: Path) -> list[Job]:
    """The last 35 days of a pod list of Alibaba's cluster-trace-gpu-v2023, in whole GPUs."""
    with path.open() as file:
        rows = [
            row for row in csv.DictReader(file) if int(row["num_gpu"]) and row["scheduled_time"]
        ]
    first = max(int(row["creation_time"]) for row in rows) - 35 * DAY
    return [
        Job(
            int(row["creation_time"]) - first,
            min(int(row["num_gpu"]), GPUS),
            max(1, min(DAY, int(row["deletion_time"]) - int(row["scheduled_time"]))),
            row["qos"] != "BE",
        )
        for row in rows
        if int(row["creation_time"]) > first
    ]


def made_up_trace(count: int) -> list[Job]:
    """Mostly short jobs of one GPU, with a long tail, and a few that take a whole host."""
    chance = random.Random(1)
    return [
        Job(
            round(chance.uniform(0, count * 450)),
            chance.choices([1, 2, 4, GPUS], [94, 2, 2, 2])[0],
            min(round(chance.lognormvariate(6.5, 1.9)) + 1, DAY),
            chance.random() < 0.6,
        )
        for _ in range(count)
    ]


def replay(conn: psycopg.Connection[Any], jobs: list[Job], hosts: int, backfill: bool) -> list[int]:
    """Each job's wait in seconds. Its time limit is three times its run."""
    name = f"gpu-{hosts}-{backfill}"
    conn.execute(
        "SELECT register_resource(%s, per_host => %s, backfill => %s, aging => '1 hour',"
        " lease_ttl => '400 days')",
        [name, GPUS, backfill],
    )
    seen = {f"{name}-{number}": 0 for number in range(hosts)}
    for host in seen:
        conn.execute(
            "SELECT register_worker(%s, %s, '{\"t\": {}}', %s, '400 days')", [host, [name], host]
        )
    events: list[tuple[int, bool, int, Any]] = [
        (job.at, True, n, None) for n, job in enumerate(jobs)
    ]
    heapq.heapify(events)
    waits = {}
    [(start,)] = conn.execute("SELECT now FROM public.clock")

    def exchange(host: str, now: int, *finished: dict[str, int]) -> None:
        [(seen[host], granted)] = conn.execute(
            "SELECT seen, jobs FROM exchange(%s, %s, 64, %s)", [host, Jsonb(finished), seen[host]]
        )
        for grant in granted:
            job = jobs[number := grant["args"]["number"]]
            waits[number] = now - job.at
            lease = host, {"id": grant["id"], "token": grant["token"]}
            heapq.heappush(events, (now + job.seconds, False, number, lease))

    while events:
        now, arrives, number, lease = heapq.heappop(events)
        conn.execute("UPDATE public.clock SET now = %s + %s * interval '1 second'", [start, now])
        if arrives:
            job = jobs[number]
            options = {"weight": job.gpus, "priority": 24 * job.urgent, "timeout": 3 * job.seconds}
            conn.execute(
                "SELECT enqueue('t', %s, %s, options => %s)",
                [Jsonb({"number": number}), name, Jsonb(options)],
            )
        else:
            exchange(lease[0], now, lease[1])
        for host in seen:
            exchange(host, now)
    return [waits[number] for number in range(len(jobs))]


def trace(run: Run) -> Metrics:
    run.start()  # for its version
    path = os.environ.get("TRACE")
    jobs = read_trace(Path(path)) if path else made_up_trace(run.scaled(3000))
    conn = run.connect()
    conn.execute("""
        SET search_path = coordinator; SET synchronous_commit = off;
        CREATE TABLE public.clock AS SELECT now();
        CREATE OR REPLACE FUNCTION _now() RETURNS timestamptz LANGUAGE sql VOLATILE
        RETURN (SELECT now FROM public.clock)""")
    metrics = {}
    for hosts in HOSTS:
        for label, backfill in (("without", False), ("backfill", True)):
            waits = replay(conn, jobs, hosts, backfill)
            whole = [wait for job, wait in zip(jobs, waits, strict=True) if job.gpus == GPUS]
            metrics[f"{hosts}_hosts_{label}_min"] = statistics.mean(waits) / 60
            metrics[f"{hosts}_hosts_{label}_whole_min"] = statistics.mean(whole or [0]) / 60
    return metrics


WORKLOADS = [
    Workload(
        "preempt",
        "from a preempted command's exit to the urgent one's start",
        preemption,
        profile="slots",
        cases=["coordinator"],
        targets=[Target("worst_ms", "at most", 100)],
    ),
    Workload(
        "trace",
        "mean waits on a stopped clock, with and without backfill: of $TRACE, or a made-up trace",
        trace,
        profile="slots",
        cases=["coordinator"],
        most_rounds=1,
    ),
]
