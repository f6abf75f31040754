"""The provider whose machines are processes on this host.

A machine exists for as long as some process holds the lock on its file. The lock is taken before
the process is made and is inherited, so a provisioner that restarts finds every one.
"""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from coordinator.credentials import without_credentials
from coordinator.runners.provisioner import config
from coordinator.runners.provisioner.providers import Launch, ProviderError

_LOGS_KEPT = 200


class LocalProvider:
    list_delay = 0.0
    exact = True

    def __init__(self, settings: config.Provider, folder: Path) -> None:
        self.interval = settings.interval or 0.1
        self._settings = settings
        self._locks, self._logs = folder / "processes", folder / "logs"
        for each in (self._locks, self._logs):
            each.mkdir(exist_ok=True)
        self._asked_at: dict[str, float] = {}
        self._one_at_a_time = asyncio.Lock()
        self._spawn_starter()

    async def start(self, launch: Launch) -> None:
        request = {
            "command": self._settings.start and launch.expand(self._settings.start),
            "runner": list(launch.runner),
            "environment": dict(launch.environment),
        }
        async with self._one_at_a_time:
            if self._starter.poll() is not None:
                self.close()
                self._spawn_starter()
            try:
                with (
                    (self._locks / launch.name).open("wb") as lock,
                    (self._logs / f"{launch.name}.log").open("ab") as log,
                ):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    socket.send_fds(self._channel, [b"."], [lock.fileno(), log.fileno()])
                loop = asyncio.get_running_loop()
                await loop.sock_sendall(self._channel, json.dumps(request).encode() + b"\n")
                if not await loop.sock_recv(self._channel, 1):
                    raise ProviderError("the process that starts runners has died")
            except OSError as error:
                raise ProviderError(f"cannot start a process: {error}") from None
            except asyncio.CancelledError:
                self.close()  # or the next start would take this one's answer for its own
                raise

    async def list(self) -> set[str]:
        return {path.name for path in self._locks.iterdir() if _is_locked(path)}

    async def stop(self, name: str) -> None:
        first, now = name not in self._asked_at, time.monotonic()
        overdue = now - self._asked_at.setdefault(name, now) > self._settings.stop_grace
        if (first or overdue) and not self._signal(
            name, signal.SIGTERM if first else signal.SIGKILL
        ):
            del self._asked_at[name]  # it has not said who it is yet

    async def remove(self, name: str) -> None:
        self._asked_at.pop(name, None)
        (self._locks / name).unlink(missing_ok=True)
        ended = [log for log in self._logs.iterdir() if not (self._locks / log.stem).exists()]
        if len(ended) > 2 * _LOGS_KEPT:
            for log in sorted(ended, key=os.path.getmtime)[:-_LOGS_KEPT]:
                log.unlink()

    def log_of(self, name: str) -> str:
        return str(self._logs / f"{name}.log")

    def close(self) -> None:
        self._channel.close()
        self._starter.kill()
        self._starter.wait()

    def _spawn_starter(self) -> None:
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        with theirs:
            self._starter = subprocess.Popen(
                [sys.executable, "-P", "-m", "coordinator.runners.provisioner.starter"],
                env=without_credentials(),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _signal(self, name: str, number: int) -> bool:
        try:
            pid, started_at = json.loads((self._locks / name).read_text())
        except (FileNotFoundError, ValueError):
            return False
        with contextlib.suppress(psutil.NoSuchProcess):
            # A group's number is not given out again while it has members. A process's may be.
            if abs(psutil.Process(pid).create_time() - psutil.boot_time() - started_at) > 2:
                return True
        with contextlib.suppress(ProcessLookupError):
            # A runner decides when its job's processes stop. A wrapper might pass nothing on.
            runner_only = number == signal.SIGTERM and not self._settings.start
            (os.kill if runner_only else os.killpg)(pid, number)
        return True


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
