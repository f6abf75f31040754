import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import Coordinator
from tests.support import pooling, wait_until


def as_worker(dsn):
    return pooling.with_setting(dsn, "role", "coordinator_worker")


@pytest.fixture
def co(dsn):
    """Connects as `coordinator_worker`, like the fleet. An administrator does the rest."""
    with Coordinator(as_worker(dsn)) as co, Coordinator(dsn) as admin:
        for method in ("register_resource", "set_host", "set_rate", "set_budget", "recover"):
            setattr(co, method, getattr(admin, method))
        co.register_resource("one", capacity=1)
        yield co


@pytest.fixture
def working(co):
    """Runs `co`'s tasks in a thread for the length of a `with` block."""

    @contextlib.contextmanager
    def working(**options):
        worker = co.worker(**options)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(worker.run)
            try:
                yield worker
            finally:
                worker.stop(0)
                running.result()

    return working


@pytest.fixture
def attempts(connect):
    """A job's history as (state, cause), oldest first."""

    def attempts(job, dsn=None):
        with connect(dsn) as conn:
            query = "select state, cause from coordinator.history where id = %s order by token"
            return [tuple(row) for row in conn.execute(query, [job.id])]

    return attempts


class Fleet:
    """Worker processes that run tests/worker/app.py."""

    def __init__(self, folder, request):
        self.folder = folder
        self.processes = []
        self._request = request
        (folder / "events").touch()

    def start(self, dsn=None, *, lease_ttl=30, env=None, **options):
        options.setdefault("resources", ["default", "one"])
        environment = os.environ | {
            "COORDINATOR_DSN": dsn or as_worker(self._request.getfixturevalue("dsn")),
            "FOLDER": str(self.folder),
            "LEASE_TTL": str(lease_ttl),
        }
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.worker.app", json.dumps(options)],
                cwd=self._request.config.rootpath,
                env=environment | (env or {}),
                stderr=log,
            )
        self.processes.append(process)
        return process

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def events(self, event):
        whole_lines = (self.folder / "events").read_text().split("\n")[:-1]
        return [each for each in map(json.loads, whole_lines) if each["event"] == event]

    def wait_for(self, event, count=1):
        wait_until(lambda: len(self.events(event)) >= count, timeout=60)
        return self.events(event)

    def open(self, gate="go"):
        (self.folder / gate).touch()

    def peak(self):
        """The most handlers that ran at once."""
        edges = [(each["at"], 1) for each in self.events("start")]
        edges += [(each["at"], -1) for each in self.events("end")]
        running = peak = 0
        for _, step in sorted(edges):
            running += step
            peak = max(peak, running)
        return peak


@pytest.fixture
def fleet(tmp_path, request):
    fleet = Fleet(tmp_path, request)
    yield fleet
    for process in fleet.processes:
        process.kill()
        process.wait()
    if fleet.processes:
        print(fleet.log)
