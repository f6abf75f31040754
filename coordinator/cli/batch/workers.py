"""A batch's local worker processes, which run that batch's lines and no others."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from coordinator import Coordinator
from coordinator.cli.output import describe_error, say
from coordinator.cli.queries import call
from coordinator.errors import CoordinatorError
from coordinator.worker.shell import serving_shell_lines

# Short, so that a killed worker's line is soon retried. The resource's own setting comes first.
_LEASE_SECONDS = 10
_MAX_FAILURES_IN_A_ROW = 3
# The path is ours, so that a json.py in the batch's directory is not imported.
_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[4:]; import coordinator.cli.batch.workers as w; w.serve()"
)


class LocalWorkers:
    def __init__(
        self, dsn: str, batch: str, resource: str, directory: str, concurrency: int
    ) -> None:
        path = [str(Path(entry).absolute()) for entry in sys.path]
        self._argv = [sys.executable, "-P", "-c", _SCRIPT, batch, resource, str(concurrency), *path]
        self._environment = {**os.environ, "COORDINATOR_DSN": dsn, "PWD": directory}
        self._directory = directory
        self._processes: list[subprocess.Popen[bytes]] = []
        self._failures = 0
        # What they write comes through us, or it would land in the progress bar.
        reader, self._errors_writer = os.pipe()
        os.set_blocking(reader, False)
        self._errors = os.fdopen(reader, "rb", buffering=0)

    def start(self, count: int) -> None:
        for _ in range(count):
            # In a session of its own, so that Ctrl-C reaches the batch alone.
            process = subprocess.Popen(
                self._argv,
                cwd=self._directory,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._errors_writer,
                start_new_session=True,
            )
            self._processes.append(process)

    def errors(self) -> list[bytes]:
        """What the workers have written to standard error since the last call."""
        return [text] if (text := self._errors.read()) else []

    def close(self) -> None:
        self._errors.close()
        os.close(self._errors_writer)

    def note_progress(self) -> None:
        self._failures = 0

    def replace_dead(self) -> Iterator[str]:
        """Start a worker for each one that has ended, and say what happened."""
        for process in [process for process in self._processes if process.poll() is not None]:
            process.communicate()
            self._processes.remove(process)
            if process.returncode < 0:
                ending = f"was killed by signal {-process.returncode}"
            else:
                ending = f"exited with status {process.returncode}"
            self._failures += process.returncode > 0
            if self._failures > _MAX_FAILURES_IN_A_ROW + len(self._processes):
                raise CoordinatorError(f"the workers keep failing: the last one {ending}")
            self.start(1)
            yield f"worker {process.pid} {ending}; another takes its place"

    def stop(self) -> None:
        """Lines that still run are stopped, and go back to the queue without losing an attempt."""
        for process in self._processes:
            assert process.stdin
            process.stdin.close()
        for process in self._processes:
            process.wait()


def can_work_here(coordinator: Coordinator, resource: str) -> bool:
    """Says why, if not."""
    host = coordinator._core.host
    (row,) = call(coordinator, "slots_on_host", resources=[resource], host=host)
    if closed := None in row["slots_on_host"].values():
        say(
            f"no line runs here: {resource} has slots on declared hosts only, and {host} is not"
            f" one. On those, run: coordinator worker --shell -r {shlex.quote(resource)}"
        )
    return not closed


def serve() -> None:
    """What each worker process runs."""
    batch, resource, concurrency = sys.argv[1:4]
    logging.basicConfig(level=logging.ERROR, format="coordinator: %(message)s")
    threading.Thread(target=_stop_with_the_batch, daemon=True).start()
    coordinator = Coordinator(lease_ttl=_LEASE_SECONDS)
    try:
        with serving_shell_lines(coordinator, batch):
            coordinator.work(int(concurrency), resources=[resource], grace=0)
    except (CoordinatorError, OSError) as error:
        say(describe_error(error))
        sys.exit(1)


def _stop_with_the_batch() -> None:
    os.read(0, 1)  # returns when the batch closes the pipe, or dies
    os.kill(os.getpid(), signal.SIGTERM)
