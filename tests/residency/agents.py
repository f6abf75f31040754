"""`coordinator host` as a real process."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.waiting import wait_until

TOY = [sys.executable, "-I", "-S", str(Path(__file__).with_name("toy_runtime.py")), "{port}"]


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value)


def toys(**models):
    """A runtime of toy servers, each of 60 bytes unless it says otherwise."""
    models = {name: {"command": TOY, "memory": 60} | given for name, given in models.items()}
    return {"kind": "process", "models": models}


class Agent:
    def __init__(self, dsn, file):
        self._log = file.with_suffix(".log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "coordinator", "host", file],
                env=os.environ | {"COORDINATOR_DSN": dsn},
                stderr=log,
            )

    @property
    def output(self):
        return self._log.read_text()

    def says(self, words):
        wait_until(lambda: words in self.output or self.process.poll() is not None)
        assert words in self.output

    def runners(self, word="toy_runtime"):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [child] * (word in " ".join(child.cmdline()))
        return found

    def stop(self):
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        return self.process.wait(60)


@contextmanager
def run_agent(dsn, folder, *, until="acting for host", quiet=False, **settings):
    file = folder / f"host-{len(list(folder.glob('host-*.toml')))}.toml"
    settings = {"name": "a", "memory": 100, "shutdown_grace": 5} | settings
    file.write_text("".join(f"{name} = {toml(value)}\n" for name, value in settings.items()))
    agent = Agent(dsn, file)
    try:
        agent.says(until)
        yield agent
    finally:
        agent.stop()
        if not quiet:
            print(agent.output, file=sys.stderr)


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
