"""SIGTERM and SIGINT."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import wait_until
from tests.worker.leases import LEASE, wait_lease_lengths


@pytest.mark.slow
def test_renewal_lasts_through_the_drain(co, fleet, sql, attempts):
    job, waiting = co.enqueue("gated"), co.enqueue("brief")
    worker = fleet.start(lease_ttl=LEASE, grace=600, concurrency=1)
    fleet.wait_for("start")
    worker.terminate()
    wait_lease_lengths(co, sql, job, 1.5)
    fleet.open()
    assert worker.wait(60) == 0
    assert attempts(job) == [("completed", None)]
    assert attempts(waiting) == []
    assert fleet.events("shutdown") and fleet.events("returned")


@pytest.mark.slow
def test_work_stopped_at_the_deadline_spends_no_attempt(co, fleet, attempts):
    jobs = [co.enqueue(task, max_attempts=1) for task in ("gated", "polite", "child_gated")]
    worker = fleet.start(lease_ttl=LEASE, grace=LEASE * 1.25)
    fleet.wait_for("start", 3)
    worker.terminate()
    assert worker.wait(60) == 0
    assert [attempts(job) for job in jobs] == [[("interrupted", "shutdown")]] * 3

    fleet.open()
    fleet.start(tasks=["gated"])
    jobs[0].result(60)


@pytest.mark.slow
def test_a_thread_that_will_not_stop_is_dead_before_its_job_goes_back(co, fleet, attempts):
    job = co.enqueue("stubborn", resource="one", max_attempts=1)
    first = fleet.start(grace=0)
    fleet.wait_for("start")
    fleet.start()
    first.terminate()
    assert first.wait(60) == 0
    _, restart = fleet.wait_for("start", 2)
    fleet.open()
    job.result(60)
    assert attempts(job) == [("interrupted", "shutdown"), ("completed", None)]
    assert max(e["at"] for e in fleet.events("alive") if e["pid"] == first.pid) < restart["at"]
    assert [event["pid"] for event in fleet.events("shutdown")] == [first.pid]


@pytest.mark.parametrize(("task", "args"), [("gated", {}), ("blocks_loop", {"seconds": 600})])
@pytest.mark.slow
def test_a_second_signal_stops_at_once(co, fleet, attempts, task, args):
    job = co.enqueue(task, args, max_attempts=1)
    worker = fleet.start(grace=600)
    fleet.wait_for("start")
    worker.send_signal(signal.SIGINT)
    wait_until(lambda: "received SIGINT" in fleet.log)
    worker.terminate()
    assert worker.wait(60) == 0
    assert attempts(job) == [("interrupted", "shutdown")]
    assert co.inspect(job.id).status == "queued"


def test_an_idle_worker_leaves_nothing_behind(co, fleet, sql):
    worker = fleet.start(grace=600)
    wait_until(lambda: sql.execute("select 1 from coordinator.workers").fetchall())
    worker.send_signal(signal.SIGINT)
    assert worker.wait(60) == 0
    assert sql.execute("select 1 from coordinator.workers").fetchall() == []
    assert "Traceback" not in fleet.log


@pytest.mark.parametrize("task", ["forks", "child_forks"])
def test_what_a_handler_forks_or_starts_has_default_signal_handling(co, fleet, task):
    job = co.enqueue(task, max_attempts=1)
    fleet.start()
    assert job.result(60) == [*[-signal.SIGTERM] * 10, 7, -signal.SIGTERM]
    assert co.enqueue("brief").result(60)


STUCK_IN_PRINT = """
import enum, os, signal, coordinator

class Resource(enum.StrEnum):
    ONE = "one"

co = coordinator.Coordinator()

@co.task(resource=Resource.ONE)
def chatty():
    os.kill(os.getpid(), signal.SIGTERM)
    print("x" * 10_000_000)

co.work(grace=0)
"""


@pytest.mark.slow
def test_neither_a_stalled_stream_nor_the_programs_own_types_keep_a_job(co, dsn, attempts):
    job = co.enqueue("chatty", resource="one")
    environment = os.environ | {"COORDINATOR_DSN": dsn, "PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-c", STUCK_IN_PRINT]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as worker:
        assert worker.wait(60) == 0
    assert attempts(job) == [("interrupted", "shutdown")]
