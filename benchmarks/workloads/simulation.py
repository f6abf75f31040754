"""`coordinator simulate`: what it says of a trace, how long it takes, and how right it is."""

import csv
import json
import os
import random
import statistics
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import Metrics, Run, Target, Workload
from coordinator import Coordinator

DAY, GPUS = 86400, 8
CAPACITY, WORKERS, JOBS, SECONDS = 6, 3, 400, 30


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


def jobs_of(run: Run) -> list[Job]:
    path = os.environ.get("TRACE")
    return read_trace(Path(path)) if path else made_up_trace(run.scaled(3000))


def simulate(run: Run, jobs: list[Job], *settings: str) -> tuple[float, dict[str, Any]]:
    """The seconds that the whole command takes, and its answer."""
    path = Path(run.settings.out, "trace.csv")
    with path.open("w") as file:
        csv.writer(file).writerows([("submitted", "weight", "duration", "urgent"), *jobs])
    command = [
        sys.executable,
        "-m",
        "coordinator",
        "simulate",
        "gpu",
        "--trace",
        str(path),
        "--json",
    ]
    command += ["--dsn", run.settings.dsn, "--column", "priority=urgent:true=24,false=0"]
    for setting in (f"per_host={GPUS}", "aging=1h", "time_limit=3x", *settings):
        command += ["--set", setting]
    began = time.monotonic()
    printed = subprocess.run(command, check=True, capture_output=True).stdout
    return time.monotonic() - began, json.loads(printed)


def trace(run: Run) -> Metrics:
    run.start()  # for its version
    metrics = {}
    for point in simulate(run, jobs_of(run), "hosts=2,3", "backfill=false,true")[1]["curve"]:
        asked = point["settings"]
        name = f"{asked['hosts']}_hosts_{'backfill' if asked['backfill'] else 'without'}"
        metrics[f"{name}_min"] = point["mean_wait"] / 60
        whole = [size["mean_wait"] for size in point["sizes"] if size["slots"] == GPUS]
        metrics[f"{name}_whole_min"] = sum(whole) / 60
    return metrics


def speed(run: Run) -> Metrics:
    """Ten times the jobs: the trace ten times over, and ten at once on ten times the hosts."""
    run.start()
    jobs = jobs_of(run)
    span = max(job.at for job in jobs) + 1
    longer = [job._replace(at=job.at + n * span) for n in range(10) for job in jobs]
    wider = [job._replace(at=job.at + n * 601) for n in range(10) for job in jobs]
    metrics = {}
    for name, backfill in (("plain", "backfill=false"), ("backfill", "backfill=true")):
        metrics[f"{name}_s"] = seconds = simulate(run, jobs, "hosts=2", backfill)[0]
        metrics[f"{name}_longer_x"] = simulate(run, longer, "hosts=2", backfill)[0] / seconds
        metrics[f"{name}_wider_x"] = simulate(run, wider, "hosts=20", backfill)[0] / seconds
    return metrics


def really(run: Run, co: Coordinator, resource: str, capacity: int) -> list[float]:
    """The waits of commands on real workers, under weights, fair share, limits, a rate and keys."""
    settings = {"capacity": capacity, "fair_share": True, "aging": "2s", "rate": "16/s burst 8"}
    tenants = {"a": {"share": 2}, "c": {"slot_limit": 3}}
    co.apply({"resources": {resource: settings | {"tenants": tenants}}})
    command = [sys.executable, "-m", "coordinator", "worker", "--shell", "-r", resource]
    command += ["--concurrency", "8", "--log-level", "error", "--dsn", run.settings.dsn]
    for _ in range(WORKERS):
        worker = run.stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        run.stack.callback(worker.terminate)
    while sum(resource in each.resources for each in co.status().workers) < WORKERS:
        time.sleep(0.1)

    chance, began, jobs = random.Random(1), time.monotonic(), []
    for at in sorted(chance.uniform(0, SECONDS * run.scale) for _ in range(run.scaled(JOBS))):
        options: dict[str, Any] = {
            "tenant": chance.choice("abc"),
            "weight": chance.choice([1, 1, 1, 3]),
        }
        options |= chance.choice(
            [{}, {}, {"priority": 3}, {"serial_key": resource + chance.choice("xyz")}]
        )
        time.sleep(max(began + at - time.monotonic(), 0))
        seconds = f"{chance.lognormvariate(-0.5, 0.6):.3f}"
        jobs.append(co.submit(["sleep", seconds], resource=resource, **options))
    for job in jobs:
        job.result()
    return [
        each.waited.total_seconds()
        for each in co.history(resource=resource)
        if each.waited is not None
    ]


def accuracy(run: Run) -> Metrics:
    run.start()
    co = run.stack.enter_context(Coordinator(run.settings.dsn))
    since = datetime.now(UTC)
    real = {
        "own": really(run, co, "own", CAPACITY),
        "twice": really(run, co, "twice", 2 * CAPACITY),
    }
    study = co.simulate("own", since=since, settings={"capacity": 2 * CAPACITY})
    metrics = {}
    for (name, waits), said in zip(real.items(), (study.replayed, study), strict=True):
        p95 = statistics.quantiles(waits, n=20, method="inclusive")[-1]
        for figure, truth in (("mean", statistics.mean(waits)), ("p95", p95)):
            metrics[f"{name}_{figure}_s"] = truth
            metrics[f"{name}_{figure}_off_pct"] = 100 * abs(said[f"{figure}_wait"] / truth - 1)
    return metrics


WORKLOADS = [
    Workload(
        "trace",
        "mean waits on a stopped clock, with and without backfill: of $TRACE, or a made-up trace",
        trace,
        profile="slots",
        cases=["coordinator"],
        most_rounds=1,
    ),
    Workload(
        "replay",
        "how long `simulate` takes for that trace, and for ten times its jobs",
        speed,
        profile="slots",
        cases=["coordinator"],
        targets=[
            target
            for name in ("plain", "backfill")
            for target in (
                Target(f"{name}_s", "at most", 15),
                Target(f"{name}_longer_x", "at most", 12),
                Target(f"{name}_wider_x", "at most", 12),
            )
        ],
        most_rounds=1,
    ),
    Workload(
        "predict",
        "`simulate` against real workers, under the same settings and at twice the capacity",
        accuracy,
        profile="slots",
        cases=["coordinator"],
        targets=[
            Target(f"{name}_{figure}_off_pct", "at most", 10)
            for name in ("own", "twice")
            for figure in ("mean", "p95")
        ],
        most_rounds=1,
    ),
]
