"""What the Python peers share: the run's settings, the job handler and the command loop.

The driver starts a peer as a process with its settings in $PEER_BENCH and writes one command per
line: `install`, `connect`, `bulk N`, `single N`, `mixed N`, `fanout N` (each answered with a
line) or `work` (runs until the process is killed). Only peers with `enqueue_ranked` take `mixed`,
and only those with `fan_out` take `fanout`.
"""

import asyncio
import functools
import json
import os
import struct
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

LIMIT = 4
BULK_BATCH = 1000
PRIORITIES = 5
STEPS = ("first", "second", "third")
RECORD = struct.Struct("<qqq")  # enqueued, started, ended (time.monotonic_ns)

Tuning = dict[str, dict[str, float]]  # profile -> option -> value


@dataclass(frozen=True)
class Settings:
    dsn: str
    workload: str  # the tuning profile, such as "drain", "latency" or "slots"
    sleep: float
    out: str
    overrides: dict[str, float]
    scale: float

    def options(self, tuning: Tuning) -> dict[str, float]:
        defaults = tuning[self.workload]
        if unknown := self.overrides.keys() - defaults.keys():
            raise SystemExit(f"unknown options {sorted(unknown)}; known: {sorted(defaults)}")
        return defaults | self.overrides


class Peer(Protocol):
    package: str
    unfinished: str  # SQL: true while any job is not yet recorded as complete

    async def install(self) -> None: ...
    async def connect(self) -> None: ...
    async def enqueue(self, sent: int) -> None: ...
    async def enqueue_many(self, count: int) -> None: ...
    async def work(self) -> None: ...


@functools.cache
def settings() -> Settings:
    return Settings(**json.loads(os.environ["PEER_BENCH"]))


@functools.cache
def _log() -> int:
    path = Path(settings().out, f"{os.getpid()}.bin")
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)


async def handle(sent: int) -> None:
    started = time.monotonic_ns()
    if sleep := settings().sleep:
        await asyncio.sleep(sleep)
    os.write(_log(), RECORD.pack(sent, started, time.monotonic_ns()))


async def step() -> int:
    return 1


async def _obey(peer: Peer) -> None:
    print(json.dumps({"version": version(peer.package), "unfinished": peer.unfinished}), flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        match line.split():
            case ["install"]:
                await peer.install()
            case ["connect"]:
                await peer.connect()
            case ["bulk", count]:
                for done in range(0, int(count), BULK_BATCH):
                    await peer.enqueue_many(min(BULK_BATCH, int(count) - done))
            case ["mixed", count]:
                for priority in range(PRIORITIES):
                    await peer.enqueue_ranked(int(count) // PRIORITIES, priority)  # type: ignore[attr-defined]
            case ["single", count]:
                for _ in range(int(count)):
                    await peer.enqueue(time.monotonic_ns())
            case ["fanout", count]:
                await peer.fan_out(int(count))  # type: ignore[attr-defined]
            case ["work"]:
                await peer.work()
            case _:
                raise SystemExit(f"unknown command {line!r}")
        print("ok", flush=True)


def serve(peer: Peer) -> None:
    import uvloop  # every peer gets the same loop; the driver does without

    uvloop.run(_obey(peer))
