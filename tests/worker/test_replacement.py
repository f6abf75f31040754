"""`coordinator worker` replaces its process to end a thread that will not stop."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from coordinator import Coordinator
from tests.support import wait_until
from tests.worker.test_children import dead

pytestmark = pytest.mark.slow

BRIEFLY = {"timeout": 0.1, "stop_grace": 0, "max_attempts": 1}
TIMED_OUT, COMPLETED = ("failed", "timeout"), ("completed", None)


@pytest.fixture
def start(fleet, pytestconfig):
    def start(dsn, *flags):
        with (fleet.folder / "log").open("a") as log:
            worker = subprocess.Popen(
                [sys.executable, "-m", "coordinator", "worker", "tests.worker.app:co", *flags],
                cwd=pytestconfig.rootpath,
                env=os.environ | {"COORDINATOR_DSN": dsn, "FOLDER": str(fleet.folder)},
                stderr=log,
            )
        fleet.processes.append(worker)
        return worker

    return start


def test_other_jobs_end_first_and_work_goes_on(co, dsn, fleet, start, attempts):
    neighbour, stuck = co.enqueue("gated"), co.enqueue("waits_for_a_program", **BRIEFLY)
    worker = start(dsn)
    (program,) = fleet.wait_for("program")
    wait_until(lambda: "taking no more jobs" in fleet.log)
    later = co.enqueue("brief")
    assert attempts(stuck) == []  # it keeps its place while it runs

    fleet.open()
    assert later.result(60) == worker.pid
    assert dead(program["program"])
    assert psutil.Process(worker.pid).children() == []
    assert [attempts(job) for job in (neighbour, stuck)] == [[COMPLETED], [TIMED_OUT]]
    _, again = fleet.events("startup")
    assert fleet.events("shutdown")[0]["at"] < again["at"] < fleet.events("start")[-1]["at"]
    worker.terminate()
    assert worker.wait(60) == 0


def test_a_thread_that_ends_meanwhile_spares_the_process(co, dsn, fleet, start, attempts):
    co.enqueue("gated")
    stuck = co.enqueue("waits_for_a_program", **BRIEFLY)
    start(dsn)
    (program,) = fleet.wait_for("program")
    wait_until(lambda: "taking no more jobs" in fleet.log)
    os.kill(program["program"], signal.SIGKILL)
    co.enqueue("brief").result(60)
    assert (attempts(stuck), len(fleet.events("startup"))) == ([TIMED_OUT], 1)


def test_a_worker_that_was_asked_to_stop_does_not_start_again(co, dsn, fleet, start, attempts):
    co.enqueue("gated")
    stuck = co.enqueue("waits_for_a_program", **BRIEFLY)
    worker = start(dsn, "--grace", "600")
    wait_until(lambda: "taking no more jobs" in fleet.log)
    worker.terminate()
    wait_until(lambda: "received SIGTERM" in fleet.log)
    fleet.open()
    assert worker.wait(60) == 0
    assert (attempts(stuck), len(fleet.events("startup"))) == ([TIMED_OUT], 1)


def test_a_thread_past_its_lease_is_ended_during_the_outage(own_server, fleet, start):
    with Coordinator(own_server.dsn) as co:
        co.enqueue("waits_for_a_program", lease_ttl=2, stop_grace=0, max_attempts=1)
        worker = start(own_server.dsn)
        (program,) = fleet.wait_for("program")
        own_server.crash()
        wait_until(lambda: dead(program["program"]), timeout=60)
        own_server.start()
        assert co.enqueue("brief").result(60) == worker.pid
