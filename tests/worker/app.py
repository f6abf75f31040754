"""A worker for tests to run as a process: `python -m tests.worker.app '{work's options}'`.

Handlers append events to a file in $FOLDER, and wait for files that the test makes there.
"""

import asyncio
import ctypes
import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import psycopg

from coordinator import Coordinator, PermanentFailure, current_job

co = Coordinator(lease_ttl=float(os.environ.get("LEASE_TTL", "30")))


class Model:
    pass


models = weakref.WeakSet()


def folder():
    return Path(os.environ["FOLDER"])


def note(event, **details):
    line = json.dumps({"event": event, "pid": os.getpid(), "at": time.monotonic(), **details})
    with (folder() / "events").open("a") as file:
        file.write(line + "\n")


def started(**details):
    job = current_job()
    note("start", id=job.id, attempt=job.attempt, token=job.token, slot=job.slot, **details)


def wait_for(gate):
    while not (folder() / gate).exists():
        time.sleep(0.01)


def hold_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


@co.on_startup
def startup():
    note("startup", wall=time.time())


@co.on_child_startup
async def child_startup():
    note("child startup")


@co.on_shutdown
async def shutdown():
    note("shutdown")


@co.task
async def brief(seconds: float = 0):
    started()
    await asyncio.sleep(seconds)
    note("end", id=current_job().id)
    return os.getpid()


@co.task
async def gated(gate: str = "go"):
    started()
    while not (folder() / gate).exists():
        await asyncio.sleep(0.01)
    note("end", id=current_job().id)
    return current_job().attempt


@co.task
def stubborn(gate: str = "go"):
    """Never asks whether it should stop, and leaves a trace for as long as it runs."""
    started()
    while not (folder() / gate).exists():
        note("alive")
        time.sleep(0.01)
    note("end", id=current_job().id)
    return current_job().attempt


@co.task
def polite():
    started()
    current_job().sleep(600)


@co.task
def waits_for_a_program():
    os.chdir("/")  # which the worker's next life must not inherit
    program = subprocess.Popen(["sleep", "100"])
    note("program", program=program.pid)
    program.wait()


@co.task
def forks():
    """How forks end that are signalled at once, or exit, and how a program ends."""
    endings = []
    for _ in range(10):
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
        process.start()
        process.terminate()
        process.join()
        endings.append(process.exitcode)
    if (pid := os.fork()) == 0:
        sys.exit(7 if signal.getsignal(signal.SIGINT) is signal.default_int_handler else 8)
    endings.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    return [*endings, subprocess.call("kill $$; sleep 30", shell=True)]


child_forks = co.task(forks.function, name="child_forks", process=True)


@co.task(process=True)
def child_gives_a_coroutine():
    return brief()


@co.task(process=True)
def child_fails_in_a_group():
    """Says whether the last job's objects were still there."""
    note("found", alive=len(models))
    models.add(model := Model())
    model.itself = model
    raise ExceptionGroup("several", [ValueError(), PermanentFailure("no")])


@co.task
async def blocks_loop(seconds: float):
    started()
    time.sleep(seconds)


@co.task
def spins(seconds: float):
    started()
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass


@co.task
def holds_gil_then_writes():
    """On its first attempt, stops the whole interpreter until the test writes to a pipe."""
    job = current_job()
    started()
    if job.attempt == 1:
        pipe = os.open(folder() / "pipe", os.O_RDWR)
        ctypes.PyDLL(None).read(pipe, ctypes.create_string_buffer(1), 1)
    with psycopg.connect(co.dsn) as conn:
        try:
            job.assert_fence(conn)
        except Exception as error:
            note("fenced out", error=type(error).__name__, lost=job.lost)
            return "stale"
        conn.execute("insert into writes values (%s)", [job.attempt])
    return "fresh"


@co.task(process=True)
def child_holds_gil(seconds: float, helper: bool = False):
    started(helper=subprocess.Popen(["sleep", "600"]).pid if helper else None)
    hold_gil(seconds)
    return os.getpid()


@co.task(process=True)
def child_gated(gate: str = "go"):
    started()
    wait_for(gate)
    return os.getpid()


@co.task(process=True)
def child_runs(code: str):
    exec(code)
    return os.getpid()


@co.task(process=True)
async def child_awaits_once():
    if current_job().attempt == 1:
        started()
        try:
            await asyncio.sleep(600)
        finally:
            note("saved", reason=current_job().stop_reason)


@co.task(process=True)
async def child_describes_job():
    job = current_job()
    job.record_usage(input_tokens=7)
    async with await psycopg.AsyncConnection.connect(co.dsn) as conn:
        await job.aassert_fence(conn)
    return [job.id, job.attempt, job.slot, job.tenant, job.lost]


if __name__ == "__main__":
    if skew := float(os.environ.get("CLOCK_SKEW", "0")):
        import time_machine

        time_machine.travel(time.time() + skew).start()
    logging.basicConfig(level=logging.INFO)
    co.work(**json.loads(sys.argv[1]))
    note("returned")
