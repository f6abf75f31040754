"""Child processes for handlers that must be killable, seen from the worker; `child` is their side.

A child is a fresh interpreter, because forking a process that has threads can deadlock. It leads
a process group of its own, so killing it also kills what it started.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import struct
import sys
from collections.abc import AsyncIterator
from typing import Any

from coordinator.errors import JobError
from coordinator.worker.job import RunningJob
from coordinator.worker.loading import Location
from coordinator.worker.outcomes import Outcome

LENGTH = struct.Struct("!Q")

# The worker's sys.path comes first, since this package itself may be found only through it.
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from coordinator.worker.child import main; main()"


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data


class Child:
    def __init__(self) -> None:
        self._loaded: set[Location] = set()
        self._process: asyncio.subprocess.Process | None = None
        self._open = contextlib.ExitStack()

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        # Nothing is ever written to this pipe: its closing tells the child that we are gone.
        lifeline, held = os.pipe()
        self._open.callback(os.close, held)
        self._open.callback(ours.close)
        try:
            descriptors = (theirs.fileno(), lifeline)
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _BOOT, *map(str, descriptors), *map(str, sys.path)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(lifeline)
        self._exited = asyncio.create_task(self._reap(self._process))
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        self._open.callback(self._writer.transport.abort)

    async def load(self, location: Location) -> None:
        """Have the child import the task and run its start-up hooks, if it has not yet."""
        if location not in self._loaded:
            if failure := await self._ask(location):
                raise JobError(f"the child process could not start: {failure}")
            self._loaded.add(location)

    async def run(self, location: Location, job: RunningJob) -> Outcome:
        outcome: Outcome = await self._ask(location, job._grant)
        return outcome

    async def _ask(self, location: Location, grant: dict[str, Any] | None = None) -> Any:
        """Without a grant, the child only loads the task."""
        self._writer.write(frame((location, grant)))
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            # An interpreter that is on its way out gets a moment, so that its own status shows.
            await asyncio.wait([self._exited], timeout=1)
            await self.kill()
            raise JobError(_describe_exit(self._exited.result()), cause="crash") from None

    async def _reap(self, process: asyncio.subprocess.Process) -> int:
        status = await process.wait()
        _kill_group(process.pid)  # what the child started must not use the slot after it
        self._open.close()
        return status

    async def kill(self) -> None:
        """Returns once the child is dead, even if the caller is cancelled meanwhile."""
        if self._process is None:
            self._open.close()
            return
        if self._process.returncode is None:
            _kill_group(self._process.pid)
        while not self._exited.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([self._exited])
        self._open.close()

    async def retire(self) -> None:
        """Let an idle child exit by itself, so that its `atexit` functions run."""
        if self.alive:
            self._writer.write_eof()
            await asyncio.wait([self._exited], timeout=5)
        await self.kill()


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"the child process exited with status {status}"
    return f"the child process was killed by signal {-status} ({signal.strsignal(-status)})"


class Children:
    """As many children as jobs ever needed at once, each started on first need and then reused."""

    def __init__(self) -> None:
        self._idle: list[Child] = []

    @contextlib.asynccontextmanager
    async def lend(self, location: Location) -> AsyncIterator[Child]:
        """A child that is ready for the task. Any exception, cancellation too, kills it."""
        self._idle = [child for child in self._idle if child.alive]
        child = self._idle.pop() if self._idle else Child()
        try:
            if not child.alive:
                await child.start()
            await child.load(location)
            yield child
        except BaseException:
            await child.kill()
            raise
        self._idle.append(child)

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        await asyncio.gather(*(child.retire() for child in idle))
