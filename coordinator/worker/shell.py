"""The tasks that run shell commands. A worker or runner has them only when asked, by `--shell`."""

import asyncio
import contextlib
import functools
import itertools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

from coordinator.credentials import without_credentials
from coordinator.db.operations import Call, Read
from coordinator.errors import JobError, PermanentFailure
from coordinator.process import watchdog
from coordinator.process.supervision import Command, Exit, Launcher, grant_environment
from coordinator.shelltext import uses_bash_redirect
from coordinator.worker.app import App
from coordinator.worker.execution.current import current_job
from coordinator.worker.job.gangs import gang_environment
from coordinator.worker.job.outcomes import Outcome, outcome_of
from coordinator.worker.job.running import RunningJob

STREAMS = ("stdout", "stderr")
MAX_OUTPUT_BYTES = 1 << 30  # of each stream
PART_BYTES = 1 << 20
# JSON may spend six bytes on one, and both streams must fit in a result of 1 MiB.
_INLINE_BYTES = 1 << 16


@contextlib.contextmanager
def serving_shell_lines(app: App, batch: str = "*") -> Iterator[str]:
    """Declare the task for one batch's lines, or for any batch's, and give its name."""
    with contextlib.closing(Launcher()) as launcher:

        @app.task(name=f"shell:{batch}", process=False)
        async def run_line(
            command: str,
            retries: int = 0,
            timeout: float | None = None,
            slots_variable: str | None = None,
            **_: Any,
        ) -> dict[str, Any]:
            job = current_job()
            if batch != "*":
                await _require_line_of(batch, job)
            with contextlib.closing(_Line(job)) as line:
                result = await line.run(launcher, command, timeout, slots_variable)
            if line.failure is None:
                return result
            error, cause = line.failure
            kind = JobError if await _may_retry(job, retries) else PermanentFailure
            raise kind(error, result=result, cause=cause)

        run_line._reports_failures = False  # its batch does
        yield run_line.name


@contextlib.contextmanager
def serving_shell_commands(app: App) -> Iterator[None]:
    """Declare a runner's tasks: batches' lines, and `shell`, which prints where the runner does."""
    with serving_shell_lines(app), contextlib.closing(Launcher()) as launcher:

        @app.task(name="shell", process=False)
        async def run_command(command: str, slots_variable: str | None = None) -> dict[str, Any]:
            with contextlib.closing(_Line(current_job(), captured=())) as line:
                result = await line.run(launcher, command, None, slots_variable)
            if line.failure is None:
                return result
            error, cause = line.failure
            raise JobError(error, result=result, cause=cause)

        yield


async def _require_line_of(batch: str, job: RunningJob) -> None:
    if "batch" not in job._attempt.options:  # see sql/features/commands/batches.sql
        (row,) = await job._attempt.core.arun(Call("is_batch_line", {"batch": batch, "id": job.id}))
        if not row["is_batch_line"]:
            raise PermanentFailure(f"not run: it is not a line of batch {batch}")


async def _may_retry(job: RunningJob, retries: int) -> bool:
    """Only failures use up retries, and a line that was run again by hand has them all again."""
    if (
        job.attempt <= retries
        or not retries
        or job._attempt.stopped
        or "service" in job._attempt.grant
    ):
        return job.attempt <= retries  # an attempt's token cannot read history
    past = Read("history", [("id", "=", job.id)], ["-attempt"], columns=["state", "final"])
    rows = itertools.takewhile(lambda row: not row["final"], await job._attempt.core.arun(past))
    return sum(row["state"] == "failed" for row in rows) < retries


def _inherited_environment(job: RunningJob) -> dict[str, str]:
    """Only the installation's own users, who have its credentials, get this process's."""
    options, service = job._attempt.options, job._attempt.grant.get("service")
    from_token = "batch" not in options and options.keys() & {"tenant", "enqueued_by", "parent"}
    if not (service or from_token):
        return dict(os.environ)
    watchdog.hide_this_process()
    if not service:
        return without_credentials()
    # On a runner this is the attempt's own token, which can do what its job may.
    token = os.environ["COORDINATOR_API_TOKEN"]
    return without_credentials() | {"COORDINATOR_DSN": service, "COORDINATOR_API_TOKEN": token}


@functools.cache
def _sh_supports_bash_redirect() -> bool:
    return subprocess.call(["/bin/sh", "-c", "false &>/dev/null"], env={}) != 0


class _LineStopped(Exception):
    """The line was stopped through no fault of its own."""


@outcome_of.register
def _line_stopped(error: _LineStopped) -> Outcome:
    return Outcome("interrupted", str(error), "lease_expired")


class _Line:
    """One attempt at a shell line."""

    def __init__(self, job: RunningJob, captured: tuple[str, ...] = STREAMS) -> None:
        self._captured = captured
        self.failure: tuple[str, str] | None = None  # the error and its cause
        self._job = job
        job._attempt.runs_command = True
        self._captures: list[_Capture] = []
        self._command: Command | None = None

    async def run(
        self, launcher: Launcher, text: str, timeout: float | None, slots_variable: str | None
    ) -> dict[str, Any]:
        if uses_bash_redirect(text) and not _sh_supports_bash_redirect():
            raise PermanentFailure(
                "not run: this /bin/sh reads &> as &, and would report success without waiting "
                "(write >FILE 2>&1)"
            )
        environment = _inherited_environment(self._job) | {
            **grant_environment(self._job, slots_variable),
            **gang_environment(self._job),
            "COORDINATOR_ATTEMPT": str(self._job.attempt),
            "COORDINATOR_WORKER_PID": str(os.getpid()),
        }
        with contextlib.ExitStack() as theirs:
            streams = [os.open(os.devnull, os.O_RDONLY)]
            theirs.callback(os.close, streams[0])
            for number, name in enumerate(STREAMS, 1):
                if name not in self._captured:
                    streams.append(number)
                    continue
                # Pipes, because `> /dev/stderr` would empty a file.
                reader, writer = os.pipe()
                theirs.callback(os.close, writer)
                streams.append(writer)
                self._captures.append(_Capture(self, name, reader))
            self._command = launcher.start(
                ["/bin/sh", "-c", text],
                environment,
                streams=streams,
                deadline=self._job._attempt.deadline,
                grace=self._job._attempt.stop_grace,
                foreground=False,
            )
        exited = await self._supervise(self._command, timeout)
        if exited.interruption:
            raise _LineStopped(exited.interruption)

        result: dict[str, Any] = {"status": exited.status}
        for capture in self._captures:
            result |= await capture.store(self._job)
        if not (exited.succeeded or self.failure):
            self.failure = str(exited), "error"
        return result

    def fail(self, error: str, cause: str) -> None:
        if self._command and not self.failure:
            self.failure = error, cause
            self._command.stop(self._job._attempt.stop_grace)

    def close(self) -> None:
        if self._command:
            self._command.close()
        for capture in self._captures:
            capture.close()

    async def _supervise(self, command: Command, timeout: float | None) -> Exit:
        """Wait until nothing of the command runs, even if cancelled: the slot is freed next."""
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()
        loop.add_reader(command, ended.set)
        timer = timeout and loop.call_later(
            timeout, self.fail, f"ran longer than its time limit of {timeout:g} s", "timeout"
        )
        try:
            while not ended.is_set():
                if self._job.lost:  # which may also happen during the grace
                    command.stop_for_lost_lease()
                try:
                    async with asyncio.timeout(command.extend(self._job._attempt.deadline)):
                        await ended.wait()
                except TimeoutError:
                    continue
                except asyncio.CancelledError:
                    # The worker knows why it stopped the job, and records that with our result.
                    self.failure = "stopped", "cancelled"
                    command.stop(self._job._attempt.stop_grace)
            return command.wait()
        finally:
            loop.remove_reader(command)
            if timer:
                timer.cancel()


class _Capture:
    """One of a line's output streams, kept in a temporary file once it is long."""

    def __init__(self, line: _Line, name: str, reader: int) -> None:
        self._line = line
        self._name = name
        self._reader = reader
        self._file = tempfile.SpooledTemporaryFile(_INLINE_BYTES)  # noqa: SIM115 (see `close`)
        self._loop = asyncio.get_running_loop()
        os.set_blocking(reader, False)
        self._loop.add_reader(reader, self._read)

    def _read(self) -> bool:
        try:
            data = os.read(self._reader, PART_BYTES)
            room = MAX_OUTPUT_BYTES - self._file.tell()
            self._file.write(data[:room])
        except BlockingIOError:
            return False
        except OSError as error:
            self._line.fail(f"its {self._name} could not be kept: {error.strerror}", "error")
            return False
        if len(data) > room:
            limit = f"{MAX_OUTPUT_BYTES:,} bytes"
            self._line.fail(f"its {self._name} is over the limit of {limit}", "error")
        elif not data:
            self._loop.remove_reader(self._reader)
        return 0 < len(data) <= room

    async def store(self, job: RunningJob) -> dict[str, Any]:
        """The stream's entry in the result: its text, or the size of what was stored beside it."""
        while self._read():
            pass
        self._loop.remove_reader(self._reader)
        size = self._file.tell()
        self._file.seek(0)
        if size <= _INLINE_BYTES and b"\0" not in (data := self._file.read()):
            with contextlib.suppress(UnicodeDecodeError):
                return {self._name: data.decode()}
        if job._attempt.stopped:
            return {}  # the worker must not wait for an upload
        self._file.seek(0)
        for part, data in enumerate(iter(lambda: self._file.read(PART_BYTES), b"")):
            place = job._attempt.lease_args | {"stream": self._name, "part": part}
            await job._attempt.core.arun(
                Call("write_batch_output", place | {"bytes": rf"\x{data.hex()}"})
            )
        return {f"{self._name}_bytes": size}

    def close(self) -> None:
        self._loop.remove_reader(self._reader)
        os.close(self._reader)
        self._file.close()
