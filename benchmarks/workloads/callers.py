"""Many callers in one process that acquire and release, beside one connection's bare commits."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import Metrics, Run, Target, Workload
from coordinator import AsyncCoordinator, Coordinator

CALLERS, SLOTS, SECONDS = 64, 32, 4


def commits(run: Run, seconds: float) -> int:
    conn = run.connect()
    conn.execute("CREATE TABLE counter AS SELECT 0 AS n")
    count, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        conn.execute("UPDATE counter SET n = n + 1")
        count += 1
    return count


def threads(dsn: str, seconds: float) -> int:
    def caller(end: float) -> int:
        count = 0
        while time.monotonic() < end:
            with co.acquire("shared"):
                count += 1
        return count

    with Coordinator(dsn) as co, ThreadPoolExecutor(CALLERS) as pool:
        co.register_resource("shared", capacity=SLOTS)
        return sum(pool.map(caller, [time.monotonic() + seconds] * CALLERS))


async def coroutines(dsn: str, seconds: float, callers: int) -> int:
    async def caller(end: float) -> int:
        count = 0
        while time.monotonic() < end:
            async with co.acquire("shared"):
                count += 1
        return count

    async with AsyncCoordinator(dsn) as co:
        await co.register_resource("shared", capacity=SLOTS)
        return sum(await asyncio.gather(*map(caller, [time.monotonic() + seconds] * callers)))


def callers(run: Run) -> Metrics:
    seconds, dsn = SECONDS * min(run.scale * 4, 1), run.settings.dsn
    bare = commits(run, seconds)
    return {
        "commits/s": bare / seconds,
        "lone/commit": asyncio.run(coroutines(dsn, seconds, 1)) / bare,
        "async/commit": asyncio.run(coroutines(dsn, seconds, CALLERS)) / bare,
        "threads/commit": threads(dsn, seconds) / bare,
    }


WORKLOADS = [
    Workload(
        "callers",
        f"{CALLERS} callers of one process acquire and release {SLOTS} slots, beside bare commits",
        callers,
        profile="slots",
        cases=["coordinator"],
        targets=[Target(f"{kind}/commit", "at least", 0.4) for kind in ("async", "threads")],
    ),
]
