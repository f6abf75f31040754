"""What the runners of these tests run. Its DSN leads nowhere: a runner needs only HTTP."""

import asyncio
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

from coordinator import Coordinator, current_job

co = Coordinator("host=/nonexistent")


@co.task
def square(n: int, seconds: float = 0):
    time.sleep(seconds)
    return n * n


@co.task
def chatter(size: int = 0):
    print("héllo")
    print("oh\0no", file=sys.stderr)
    sys.stdout.write("x" * size)


@co.task
def complains():
    logging.getLogger("app").warning("about to fail")
    raise ValueError("as promised")


@co.task
def signals_another_thread():
    """Soon after it has ended, a SIGTERM arrives that does not interrupt the main thread."""
    threading.Timer(1, signal.raise_signal, [signal.SIGTERM]).start()


@co.task
async def signals_under_a_lock():
    """A SIGTERM arrives while the main thread holds the lock of the lease that it is closing."""

    def on_call(frame, event, _):
        if event == "call" and frame.f_code.co_name == "notify_all":
            closing = frame.f_back.f_back.f_locals.get("self")
            if type(closing).__name__ == "RunnerLease":
                signal.raise_signal(signal.SIGTERM)

    sys.setprofile(on_call)


@co.task
def environment():
    return {name: value for name, value in os.environ.items() if name.startswith("COORDINATOR_")}


@co.task
def variables(names: list[str]):
    return [os.environ.get(name) for name in names]


@co.task
def second_time_lucky():
    job = current_job()
    first = job.step("note", lambda: job.attempt)
    if job.attempt == 1:
        raise ValueError("not yet")
    return first


@co.task(max_attempts=1)
def only_once(die: bool):
    if die:
        os.kill(os.getpid(), signal.SIGKILL)
    raise ValueError("the card was declined")


@co.task(max_attempts=4, backoff=0)
def stubborn():
    raise ValueError("not yet")


@co.task(max_attempts=0)
def wrongly_declared():
    pass


@co.task
def parent(labels: list[str]):
    return current_job().spawn("part", square, {"n": 7}, labels=labels).result()


@co.task(process=True)
def apart():
    print("from a child")
    return current_job().step("who", lambda: current_job().authority().id)


@co.task
async def hold(path: str):
    """Says which process runs it, and ends once the file is removed. A retry does not wait."""
    if current_job().attempt > 1:
        return
    announce(path)
    while Path(path).exists():
        await asyncio.sleep(0.01)


@co.task
def deaf(path: str):
    announce(path)
    time.sleep(600)


def announce(path):
    Path(f"{path}.new").write_text(str(os.getpid()))
    Path(f"{path}.new").rename(path)


@co.task(timeout=60)
def patient():
    time.sleep(0.5)
