"""The local provider's helper: it loads the runner's libraries once, and forks for each machine.

A managed runner lives for one job, and a new interpreter would cost more than most jobs do. The
tasks' own module is imported after the fork, so each runner has the code that is on disk.
"""

import gc
import importlib
import inspect
import json
import os
import signal
import socket
import sys
from typing import Any

import psutil

_PRELOADED = (
    "coordinator.cli.dispatch",
    "coordinator.cli.runner",
    "coordinator.worker.tasks.arguments",
)


def serve() -> None:
    """Returns only in a child, with `sys.argv` set for the runner."""
    for module in (*_PRELOADED, "coordinator.db.http.transport"):
        importlib.import_module(module)
    _warm_up()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    with socket.socket(fileno=os.dup(0)) as channel:
        while True:
            _, descriptors, _, _ = socket.recv_fds(channel, 1, 2)
            with channel.makefile("rb") as reader:
                line = reader.readline()
            if not line.endswith(b"\n"):
                sys.exit(0)  # the provisioner is gone
            if os.fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
            channel.send(b".")
    _become_machine(json.loads(line), *descriptors)


def _warm_up() -> None:
    """Both libraries load much of themselves on first use."""
    from coordinator.db.http.session import preload
    from coordinator.worker.tasks.arguments import Arguments

    def example(count: int) -> None: ...

    preload()
    Arguments("example", example, inspect.signature(example))


def _become_machine(request: dict[str, Any], lock: int, log: int) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    started_at = psutil.Process().create_time() - psutil.boot_time()
    os.write(lock, json.dumps([os.getpid(), started_at]).encode())
    os.set_inheritable(lock, bool(request["command"]))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.environ.update(request["environment"])
    if command := request["command"]:
        os.execvp(command[0], command)
    sys.argv = ["coordinator", "runner", *request["runner"]]


if __name__ == "__main__":
    import runpy

    serve()
    runpy.run_module("coordinator", run_name="__main__")
