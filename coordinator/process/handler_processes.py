"""Processes for handlers that must be killable: the worker's side, then their own, `serve`.

Each is a fresh interpreter, because forking a process that has threads can deadlock. It leads
a process group of its own, so killing it also kills what it started.
"""

import asyncio
import contextlib
import fcntl
import functools
import io
import os
import pickle
import signal
import socket
import struct
import sys
import threading
from collections.abc import AsyncIterator, Callable, Hashable
from typing import TYPE_CHECKING, Any, BinaryIO

from coordinator.errors import JobError
from coordinator.process.output import LOG, Sink, Tee, flush_output
from coordinator.process.signals import catch_stop_signals

if TYPE_CHECKING:
    import psutil

_LENGTH = struct.Struct("!Q")
_POLL_SECONDS = 0.002
_LOG_PIPE = "COORDINATOR_LOG_PIPE"

# The worker's sys.path comes first, since this package itself may be found only through it.
_CODE = "import sys; sys.path[:] = sys.argv[4:]; from {} import main; main()"


def _frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


class HandlerProcess:
    def __init__(self) -> None:
        self._loaded: set[Hashable] = set()
        self._process: asyncio.subprocess.Process | None = None
        self._open = contextlib.ExitStack()
        self._descendants: set[psutil.Process] = set()  # seen before their parents could end
        self.terminated = False

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def start(self, module: str) -> None:
        ours, theirs = socket.socketpair()
        # Nothing is ever written to this pipe: its closing tells the child that we are gone.
        worker_pipe, held = os.pipe()
        self._open.callback(os.close, held)
        self._open.callback(ours.close)
        self._notices, their_notices = socket.socketpair()  # which it reads while a job runs
        self._open.callback(self._notices.close)
        self.tee = Tee("stdout", "stderr", LOG)
        self._open.callback(self.tee.close)
        pipes = self.tee.writers
        try:
            descriptors = (theirs.fileno(), worker_pipe, their_notices.fileno())
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", _CODE.format(module), *map(str, [*descriptors, *sys.path])),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=pipes["stdout"],
                stderr=pipes["stderr"],
                env=os.environ | {_LOG_PIPE: str(pipes[LOG])},
                pass_fds=(*descriptors, pipes[LOG]),
                start_new_session=True,
            )
        finally:
            theirs.close()
            their_notices.close()
            for descriptor in (worker_pipe, *pipes.values()):
                os.close(descriptor)
        self._exited = asyncio.create_task(self._reap(self._process))
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        self._open.callback(self._writer.transport.abort)

    async def load(self, code: Hashable) -> None:
        if code not in self._loaded:
            if failure := await self.run(code, None):
                raise JobError(f"the child process could not start: {failure}")
            self._loaded.add(code)

    async def run(self, code: Hashable, argument: object) -> Any:
        """What the `run` that was given to `serve` returns; without an argument, its `load`."""
        self._writer.write(_frame((code, argument)))
        try:
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            # An interpreter that is on its way out gets a moment, so that its own status shows.
            await asyncio.wait([self._exited], timeout=1)
            await self.kill()
            raise JobError(_describe_exit(self._exited.result()), cause="crash") from None

    def terminate(self, notice: object) -> None:
        """Pass `notice` to its `on_notice`, and send SIGTERM to it and to all that it started."""
        self.terminated = True
        if self._process and self.alive:
            with contextlib.suppress(OSError):
                self._notices.sendall(_frame(notice))
            self._signal_all(self._process.pid, signal.SIGTERM)

    def _signal_all(self, leader: int, number: int) -> None:
        import psutil  # which a client need not pay for

        if self.alive:
            with contextlib.suppress(psutil.Error):
                self._descendants.update(psutil.Process(leader).children(recursive=True))
        for process in self._descendants:
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) != leader:  # as torchrun's workers are not
                    process.send_signal(number)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, number)

    async def _reap(self, process: asyncio.subprocess.Process) -> int:
        status = await process.wait()
        self._signal_all(process.pid, signal.SIGKILL)  # nothing may use the slot after it
        left = self._descendants | _members_of(process.pid)
        while left := set(filter(_is_dying, left)):  # noqa: ASYNC110 (not our children)
            await asyncio.sleep(_POLL_SECONDS)
        self._open.close()
        return status

    async def kill(self) -> None:
        """Returns once it and what it started are dead, even if the caller is cancelled."""
        if self._process is None:
            self._open.close()
            return
        if self._process.returncode is None:
            self._signal_all(self._process.pid, signal.SIGKILL)
        while not self._exited.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([self._exited])
        self._open.close()

    async def close(self) -> None:
        """Let an idle one exit by itself, so that its `atexit` functions run."""
        if self.alive:
            self._writer.write_eof()
            await asyncio.wait([self._exited], timeout=5)
        await self.kill()


def _members_of(group: int) -> set["psutil.Process"]:
    import psutil

    members = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(pid) == group:
                members.add(psutil.Process(pid))
    return members


def _is_dying(process: "psutil.Process") -> bool:
    """A killed process keeps its memory for a while, a GPU's too. Nobody may collect a zombie."""
    import psutil

    try:
        process.kill()
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"the child process exited with status {status}"
    return f"the child process was killed by signal {-status} ({signal.strsignal(-status)})"


class HandlerProcesses:
    """As many as were ever needed at once, each started on first need and then reused."""

    def __init__(self, module: str) -> None:
        self._module = module  # whose `main` calls `serve`
        self._idle: list[HandlerProcess] = []

    @contextlib.asynccontextmanager
    async def lend(self, code: Hashable, sink: Sink) -> AsyncIterator[HandlerProcess]:
        """One that has loaded `code`. Any exception, cancellation too, kills it.

        So does `terminate`, in the end: the job's memory and programs must go with it.
        """
        self._idle = [process for process in self._idle if process.alive]
        process = self._idle.pop() if self._idle else HandlerProcess()
        try:
            if not process.alive:
                await process.start(self._module)
            await process.load(code)
            process.tee.drain()
            process.tee.sink = sink  # for what it prints from here on
            yield process
            process.tee.drain()
        except BaseException:
            await process.kill()
            raise
        if process.terminated:
            await process.kill()
        else:
            process.tee.sink = None
            self._idle.append(process)

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        await asyncio.gather(*(process.close() for process in idle))


def serve(
    load: Callable[[Any], str | None],
    run: Callable[[Any, Any], object],
    on_notice: Callable[[Any], None],
) -> None:
    """Answer the worker, one request at a time. `load` returns what went wrong, if anything."""
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    log_pipe()  # before a job can pass it on
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # so that output is seen as it comes
    _die_with_worker(int(sys.argv[2]))
    _await_notice(socket.socket(fileno=int(sys.argv[3])), on_notice)
    # A service manager may signal every process of the unit; draining is the worker's decision.
    # Unlike SIG_IGN, a handler is not inherited by the programs that a job starts.
    catch_stop_signals(lambda *_: None)
    requests = channel.makefile("rb")
    while header := requests.read(_LENGTH.size):
        code, argument = pickle.loads(requests.read(*_LENGTH.unpack(header)))
        reply = load(code) if argument is None else run(code, argument)
        flush_output()
        channel.sendall(_frame(reply))


def _await_notice(notices: socket.socket, on_notice: Callable[[Any], None]) -> None:
    def watch() -> None:
        with notices, notices.makefile("rb") as stream:
            if header := stream.read(_LENGTH.size):
                on_notice(pickle.loads(stream.read(*_LENGTH.unpack(header))))

    notices.set_inheritable(False)
    threading.Thread(target=watch, name="coordinator-notice", daemon=True).start()


@functools.cache
def log_pipe() -> BinaryIO:
    """In a handler's own process: to its job's output, and not to the worker's terminal."""
    descriptor = int(os.environ.pop(_LOG_PIPE))
    os.set_inheritable(descriptor, False)
    return os.fdopen(descriptor, "wb", buffering=0)


def _die_with_worker(worker_pipe: int) -> None:
    """Kill this process group when the worker's end of `worker_pipe` closes."""
    os.set_inheritable(worker_pipe, False)
    if sys.platform == "linux":
        # Linux sends the signal itself, so it works while a handler holds the GIL.
        fcntl.fcntl(worker_pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(worker_pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(worker_pipe, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(worker_pipe, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="coordinator-worker-pipe", daemon=True).start()
