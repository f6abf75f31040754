"""The tasks that run commands. A worker or runner has them only when asked, by `--shell`."""

import asyncio
import contextlib
import functools
import itertools
import math
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from coordinator.credentials import without_credentials
from coordinator.db.operations import Call, Read
from coordinator.errors import JobError, PermanentFailure
from coordinator.process import watchdog
from coordinator.process.signals import last_stop_signal_at
from coordinator.process.supervision import Command, Exit, Launcher, grant_environment
from coordinator.shelltext import uses_bash_redirect
from coordinator.worker.app import App
from coordinator.worker.execution.current import current_job
from coordinator.worker.execution.printing import send_rest
from coordinator.worker.job.gangs import gang_environment
from coordinator.worker.job.outcomes import SHUT_DOWN, Outcome, outcome_of
from coordinator.worker.job.output import STREAMS, Output
from coordinator.worker.job.running import RunningJob

_READ_BYTES = 1 << 20
_PAUSE_SECONDS = 0.02
_SIGNAL_LAG_SECONDS = 0.5
# JSON may spend six bytes on one, and both streams must fit in a result of 1 MiB.
_INLINE_BYTES = 1 << 16


@contextlib.contextmanager
def serving_shell_lines(app: App, batch: str) -> Iterator[None]:
    """Declare the task for one batch's lines."""
    with contextlib.closing(Launcher()) as launcher:
        _declare_lines(app, launcher, batch)
        yield


@contextlib.contextmanager
def serving_shell_commands(app: App) -> Iterator[list[str]]:
    """Declare the tasks for submitted commands and for any batch's lines, and give their names."""
    with contextlib.closing(Launcher()) as launcher:
        yield [_declare_commands(app, launcher), _declare_lines(app, launcher, "*")]


def _declare_commands(app: App, launcher: Launcher) -> str:
    @app.task(name="shell", process=False)
    async def run_command(
        command: str | list[str],
        directory: str | None = None,
        env: dict[str, str] | None = None,
        retries: int | None = None,
        slots_variable: str | None = None,
    ) -> dict[str, Any]:
        job = current_job()
        job._attempt.runs_command = True
        if directory is not None and not await asyncio.to_thread(os.path.isdir, directory):
            raise _not_run(job, f"there is no directory {directory} on {job._attempt.core.host}")
        environment = _environment(job, slots_variable, directory) | (env or {})
        with contextlib.closing(_Run(job)) as run:
            status = await run.run(launcher, _argv(job, command), environment, directory=directory)
        return await _conclude(job, {"status": status}, run.failure, retries)

    run_command._prints_failures = False
    return run_command.name


def _declare_lines(app: App, launcher: Launcher, batch: str) -> str:
    @app.task(name=f"shell:{batch}", process=False)
    async def run_line(
        command: str,
        retries: int = 0,
        timeout: float | None = None,  # of a batch made by format 1
        slots_variable: str | None = None,
        **_: Any,
    ) -> dict[str, Any]:
        job = current_job()
        job._attempt.runs_command = True
        if batch != "*":
            await _require_line_of(batch, job)
        output = job._attempt.open_output()
        output.exact = True
        with contextlib.closing(_Run(job)) as run:
            environment = _environment(job, slots_variable, None)
            status = await run.run(launcher, _argv(job, command), environment, timeout=timeout)
        result: dict[str, Any] = {"status": status}
        for pipe in run.pipes:
            result |= pipe.summary()
        await send_rest(job._attempt, math.inf)
        failure = run.failure
        if not failure and not output.sent.is_set:
            failure = "its output could not be stored", "error"
        elif not failure and output.cut:
            failure = f"its {min(output.cut)} was too long or could not be stored whole", "error"
        return await _conclude(job, result, failure, retries)

    run_line._reports_failures = False  # its batch does
    run_line._prints_failures = False
    return run_line.name


async def _conclude(
    job: RunningJob, result: dict[str, Any], failure: tuple[str, str] | None, retries: int | None
) -> dict[str, Any]:
    """Without `retries`, any failure is retried while the job has attempts."""
    if failure is None:
        return result
    error, cause = failure
    kind = JobError if retries is None or await _may_retry(job, retries) else PermanentFailure
    raise kind(error, result=result, cause=cause)


def _argv(job: RunningJob, command: str | list[str]) -> list[str]:
    if not command and isinstance(command, list):
        raise _not_run(job, "the command is empty")
    if isinstance(command, list):
        return command
    if uses_bash_redirect(command) and not _sh_supports_bash_redirect():
        raise _not_run(
            job,
            "this /bin/sh reads &> as &, and would report success without waiting "
            "(write >FILE 2>&1)",
        )
    return ["/bin/sh", "-c", command]


def _not_run(job: RunningJob, reason: str) -> PermanentFailure:
    if job.task == "shell":  # a batch tells of its lines' errors itself
        job._attempt.print("stderr", f"coordinator: not run: {reason}\n".encode())
    return PermanentFailure(f"not run: {reason}")


async def _require_line_of(batch: str, job: RunningJob) -> None:
    if "batch" not in job._attempt.options:  # see sql/features/commands/batches.sql
        (row,) = await job._attempt.core.arun(Call("is_batch_line", {"batch": batch, "id": job.id}))
        if not row["is_batch_line"]:
            raise _not_run(job, f"it is not a line of batch {batch}")


async def _may_retry(job: RunningJob, retries: int) -> bool:
    """Only failures use up retries, and a job that was run again by hand has them all again."""
    attempt = job._attempt
    if (
        job.attempt <= retries
        or not retries
        or (attempt.stopped and attempt.stopped.cause != "timeout")
        or "service" in attempt.grant
    ):
        # An attempt's token cannot read history, so a runner is told how many attempts count.
        return bool(attempt.grant.get("spent", job.attempt) <= retries)
    past = Read("history", [("id", "=", job.id)], ["-attempt"], columns=["state", "final"])
    rows = itertools.takewhile(lambda row: not row["final"], await attempt.core.arun(past))
    return sum(row["state"] == "failed" for row in rows) < retries


def _environment(
    job: RunningJob, slots_variable: str | None, directory: str | None
) -> dict[str, str]:
    return {
        "PYTHONUNBUFFERED": "1",  # or Python holds back what it prints to a pipe
        **_inherited_environment(job),
        **({"PWD": directory} if directory else {}),
        **grant_environment(job, slots_variable),
        **gang_environment(job),
        "COORDINATOR_ATTEMPT": str(job.attempt),
        "COORDINATOR_WORKER_PID": str(os.getpid()),
    }


def _inherited_environment(job: RunningJob) -> dict[str, str]:
    """Only the installation's own users, who have its credentials, get this process's."""
    given, service = job._attempt.options.keys(), job._attempt.grant.get("service")
    from_token = not given & {"batch", "trusted"} and given & {"tenant", "enqueued_by", "parent"}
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


class _CommandStopped(Exception):
    """The command was stopped through no fault of its own."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.error)
        self.outcome = outcome


@outcome_of.register
def _command_stopped(error: _CommandStopped) -> Outcome:
    return error.outcome


async def _rule_out_shutdown(exited: Exit, started_at: float, *, on_runner: bool) -> None:
    """Slurm, or a host that shuts down, signals every process, and maybe this one last.

    A shell whose child died of that may even exit with 0. A stop without grace cancels the pause.
    """
    terminated = exited.status == 128 + signal.SIGTERM
    just_signalled = last_stop_signal_at() > time.monotonic() - _SIGNAL_LAG_SECONDS
    if terminated or just_signalled or (on_runner and "SLURM_JOB_ID" in os.environ):
        await asyncio.sleep(_SIGNAL_LAG_SECONDS)
    if terminated and last_stop_signal_at() > started_at:
        raise _CommandStopped(SHUT_DOWN)


class _Run:
    """One attempt at a command."""

    def __init__(self, job: RunningJob) -> None:
        self.failure: tuple[str, str] | None = None  # the error and its cause
        self.pipes: list[_Pipe] = []
        self._job = job
        self._command: Command | None = None

    async def run(
        self,
        launcher: Launcher,
        argv: list[str],
        environment: dict[str, str],
        *,
        directory: str | None = None,
        timeout: float | None = None,
    ) -> int:
        """Returns its status."""
        attempt = self._job._attempt
        output = attempt.open_output()
        started_at = time.monotonic()
        with contextlib.ExitStack() as theirs:
            streams = [os.open(os.devnull, os.O_RDONLY)]
            theirs.callback(os.close, streams[0])
            for number, name in enumerate(STREAMS, 1):
                if attempt.drain_streams and not output.exact:
                    streams.append(number)  # a runner's, which it both stores and shows
                    continue
                # Pipes, because `> /dev/stderr` would empty a file.
                reader, writer = os.pipe()
                theirs.callback(os.close, writer)
                streams.append(writer)
                self.pipes.append(_Pipe(output, name, reader))
            self._command = launcher.start(
                argv,
                environment,
                streams=streams,
                deadline=attempt.deadline,
                grace=attempt.stop_grace,
                foreground=False,
                directory=directory,
            )
        exited = await self._supervise(self._command, timeout)
        for pipe in self.pipes:
            pipe.read()  # the rest: no pipe holds more than one read takes
        if exited.interruption:
            raise _CommandStopped(Outcome("interrupted", exited.interruption, "lease_expired"))
        if not self.failure:
            await _rule_out_shutdown(exited, started_at, on_runner="service" in attempt.grant)
        if not (exited.succeeded or self.failure):
            self.failure = str(exited), "error"
        return exited.status

    def fail(self, error: str, cause: str) -> None:
        if self._command and not self.failure:
            self.failure = error, cause
            self._command.stop(self._job._attempt.stop_grace)

    def close(self) -> None:
        if self._command:
            self._command.close()
        for pipe in self.pipes:
            pipe.close()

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


class _Pipe:
    """Carries one of a command's streams to its job's output."""

    def __init__(self, output: Output, name: str, reader: int) -> None:
        self._output = output
        self._name = name
        self._reader = reader
        self._size = 0
        self._beginning = b""
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        os.set_blocking(reader, False)
        self._resume()

    def read(self) -> None:
        try:
            data = os.read(self._reader, _READ_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(self._reader)
        self._output.write(self._name, data)
        self._size += len(data)
        if self._size <= _INLINE_BYTES:
            self._beginning += data

    def summary(self) -> dict[str, Any]:
        """The stream's entry in a line's result: its text if that is short, or else its size."""
        if self._size <= _INLINE_BYTES and b"\0" not in self._beginning:
            with contextlib.suppress(UnicodeDecodeError):
                return {self._name: self._beginning.decode()}
        return {f"{self._name}_bytes": self._size}

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._reader)
        os.close(self._reader)

    def _resume(self) -> None:
        self._loop.add_reader(self._reader, self._read_unless_behind)

    def _read_unless_behind(self) -> None:
        if self._output.exact and self._output.is_behind:
            self._loop.remove_reader(self._reader)
            self._pause = self._loop.call_later(_PAUSE_SECONDS, self._resume)
        else:
            self.read()
