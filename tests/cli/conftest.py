import contextlib
import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support import wait_until
from tests.support.command import run_inline


class Cli:
    """Runs the real command, in a folder of the test's own, against the test's database."""

    program = (sys.executable, "-m", "coordinator")

    def __init__(self, folder, dsn):
        self.folder = folder
        self.env = os.environ | {"COORDINATOR_DSN": dsn}
        self._processes = []
        self._watched = []

    def start(self, *arguments, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [*self.program, *map(str, arguments)],
            env=self.env | (env or {}),
            **{"cwd": self.folder, "text": True, "start_new_session": True, **pipes, **options},
        )
        self._processes.append(process)
        return process

    def __call__(self, *arguments, status=0, feed=None, inline=False, **options):
        # Commands that start no process run inside this one.
        inline |= arguments[0] not in ("run", "batch", "worker")
        if inline and feed is None and not options:
            return run_inline(arguments, status, self.env, self.folder)
        if feed is not None:
            options["stdin"] = subprocess.PIPE
        return self.finish(self.start(*arguments, **options), status, feed)

    def finish(self, process, status=0, feed=None):
        __tracebackhide__ = True
        stdout, stderr = process.communicate(feed, timeout=90)
        assert process.returncode == status, stderr
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def refuses(self, *arguments, status=1, **options):
        """The one line of the error."""
        done = self(*arguments, status=status, inline=arguments[0] != "worker", **options)
        assert done.stdout == ""
        (line,) = done.stderr.splitlines()
        return line

    def read(self, name):
        """A file's text, once a command has written a whole line to it."""
        path = self.folder / name
        wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
        return path.read_text().strip()

    def process(self, name):
        """The process whose id a command writes to that file."""
        self._watched.append(psutil.Process(int(self.read(name))))
        return self._watched[-1]

    @staticmethod
    def is_dead(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def close(self):
        for process in [*self._processes, *self._watched]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._processes:
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                pipe.close()
            process.wait()


@pytest.fixture
def cli(tmp_path, dsn):
    with contextlib.closing(Cli(tmp_path, dsn)) as cli:
        yield cli


@pytest.fixture
def gpu(sql):
    """The resource `gpu`, with two slots."""
    sql.execute("select coordinator.register_resource('gpu', capacity => 2)")


@pytest.fixture
def rows(sql):
    """The rows of a view, by id."""
    return lambda view: sql.execute(f"table coordinator.{view} order by id, attempt").fetchall()
