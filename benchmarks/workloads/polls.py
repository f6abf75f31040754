"""Provisioners' demand polls, against `coordinator serve` in a process of its own."""

import asyncio
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.harness import BenchmarkError, Metrics, Run, Target, Workload
from benchmarks.workloads.latency import latency
from coordinator import Coordinator

POLL = "/provisioners/demand/poll"
SAMPLES, WARMUP = 100, 10
CROWD, HELD = 1000, 16  # held for long enough that each poll looks again by itself
LABEL_SETS, BUDGET = 100, 5
SHALLOW, DEEP = "coordinator:jobs=1000", "coordinator:jobs=1000000"


class Service:
    def __init__(self, run: Run) -> None:
        self.sql = run.connect()
        process = run.stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "coordinator", "serve", "--port", "0"],
                env=os.environ | {"COORDINATOR_DSN": run.settings.dsn},
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        run.stack.callback(process.kill)
        assert process.stderr
        if "serving on" not in (line := process.stderr.readline()):
            raise BenchmarkError(f"the server did not start: {line}")
        self.process = psutil.Process(process.pid)
        self.url = line.split()[-1]
        self._http = HTTPConnection(self.url.removeprefix("http://"))
        run.stack.callback(self._http.close)

    def provisioners(self, count: int) -> list[dict[str, str]]:
        """The headers of that many, all of one workspace."""
        secrets = self.sql.execute(
            "SELECT (coordinator.create_token('provisioner', 'default', n::text)).secret"
            " FROM generate_series(1, %s) n",
            [count],
        )
        return [
            {"Authorization": f"Bearer {secret}", "Content-Type": "application/json"}
            for (secret,) in secrets
        ]

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def poll(self, headers: dict[str, str], body: str) -> float:
        """Returns the moment at which its reservations had arrived."""
        self._http.request("POST", POLL, body, headers)
        _expect_reservations(json.load(self._http.getresponse()))
        return time.monotonic()


def _expect_reservations(answer: dict[str, Any]) -> None:
    if not answer.get("reservations"):
        raise BenchmarkError(f"a poll reserved nothing: {answer}")


def _body(label_sets: list[list[str]], budget: int) -> str:
    free = {"available_slots": 1000, "starting": 0, "running": 0}
    templates = [{"template_key": each[-1], "labels": each} | free for each in label_sets]
    return json.dumps({"max_reservations": budget, "templates": templates})


def wake_up(run: Run) -> Metrics:
    library = latency(run)
    service = Service(run)
    co = run.stack.enter_context(Coordinator(run.settings.dsn))
    [headers], body = service.provisioners(1), _body([["linux"]], 1)
    waits = []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(WARMUP + run.scaled(SAMPLES)):
            poll = pool.submit(service.poll, headers, body)
            time.sleep(random.uniform(0.03, 0.06))
            sent = time.monotonic()
            co.enqueue("job", labels=["linux"])
            waits.append((poll.result() - sent) * 1000)
    cuts = statistics.quantiles(waits[WARMUP:], n=100, method="inclusive")
    return {
        "p50_ms": cuts[49],
        "p99_ms": cuts[98],
        "library_p50_ms": library["p50_ms"],
        "times_library": cuts[49] / library["p50_ms"],
    }


async def _crowd(run: Run, service: Service) -> Metrics:
    everyone, body = service.provisioners(run.scaled(CROWD)), _body([["linux"]], 1)
    connections = 0

    def count(query: str) -> int:
        [(number,)] = service.sql.execute(f"SELECT count(*) FROM {query}")
        return int(number)

    async def watch() -> None:
        nonlocal connections
        others = """pg_stat_activity WHERE datname = current_database()
            AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
        connections = max(connections, count(others))
        await asyncio.sleep(0.05)

    async def poll(headers: dict[str, str]) -> None:
        async with http.post(service.url + POLL, data=body, headers=headers) as response:
            _expect_reservations(await response.json())

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        polls = asyncio.gather(*map(poll, everyone))
        while count("coordinator._advertisement") < len(everyone) and not polls.done():
            await watch()
        began, cpu = time.monotonic(), sum(service.process.cpu_times()[:2])
        while time.monotonic() < began + HELD * min(run.scale, 1):
            await watch()
        busy = (sum(service.process.cpu_times()[:2]) - cpu) / (time.monotonic() - began)
        began = time.monotonic()
        _enqueue(service.sql, ["linux"], len(everyone))
        while not polls.done():
            await watch()
        await polls
    return {
        "connections": connections,
        "peak_MB": service.peak_megabytes(),
        "idle_cores": busy,
        "all_answered_s": time.monotonic() - began,
    }


def crowd(run: Run) -> Metrics:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return asyncio.run(_crowd(run, Service(run)))


def _enqueue(sql: Any, labels: list[str], count: int) -> None:
    sql.execute(
        "SELECT coordinator.enqueue_many('job', %s, options => %s)",
        [json.dumps([{}] * count), json.dumps({"labels": labels})],
    )


def _label_sets() -> list[list[str]]:
    return [["linux", f"kind-{number}"] for number in range(LABEL_SETS)]


def fill(run: Run) -> None:
    run.start(first="install")
    sql = run.connect()
    for labels in _label_sets():
        _enqueue(sql, labels, max(run.jobs // LABEL_SETS, 10))
    sql.execute("VACUUM ANALYZE")


def depth(run: Run) -> Metrics:
    service = Service(run)
    [headers], body = service.provisioners(1), _body(_label_sets(), BUDGET)
    took = []
    for _ in range(WARMUP + min(run.scaled(SAMPLES), SAMPLES)):
        began = time.monotonic()
        took.append((service.poll(headers, body) - began) * 1000)
    return {"p50_ms": statistics.median(took[WARMUP:])}


WORKLOADS = [
    Workload(
        "poll-wake",
        "from enqueue to the answer of a waiting demand poll, beside enqueue to start on a worker",
        wake_up,
        profile="latency",
        cases=["coordinator"],
        targets=[Target("times_library", "at most", 10)],
    ),
    Workload(
        "poll-crowd",
        f"{CROWD} provisioners of one workspace wait on one server, and then each gets a job",
        crowd,
        profile="latency",
        cases=["coordinator"],
        most_rounds=1,
        targets=[Target("connections", "at most", 10), Target("peak_MB", "at most", 300)],
    ),
    Workload(
        "poll-depth",
        f"a poll that reserves {BUDGET} units, with the queue in {LABEL_SETS} label sets",
        depth,
        profile="latency",
        cases=[SHALLOW, DEEP],
        prepare=fill,
        targets=[Target("p50_ms", "at most", 5, DEEP, against=SHALLOW)],
    ),
]
