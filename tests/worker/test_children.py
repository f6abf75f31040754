"""Handlers in child processes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from coordinator.errors import JobCancelled, JobFailed, JobTimedOut
from tests.support import wait_until

pytestmark = pytest.mark.slow


def dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_child_is_reused_and_knows_its_job(co, fleet, sql):
    jobs = [co.enqueue("child_runs", {"code": "pass"}, resource="one") for _ in range(3)]
    described = co.enqueue("child_describes_job", resource="one", tenant="acme")
    worker = fleet.start(until_empty=True)
    assert worker.wait(60) == 0

    (child,) = {job.result() for job in jobs}
    assert child != worker.pid
    assert dead(child)
    assert [event["pid"] for event in fleet.events("child startup")] == [child]
    assert described.result() == [described.id, 1, 0, "acme", False]
    assert sql.execute("select sum(input_tokens) from coordinator.history").fetchone() == (7,)


def test_a_crash_fails_that_job_alone(co, fleet):
    bystander = co.enqueue("child_gated")
    fleet.start()
    for code, message in {
        "ctypes.string_at(0)": "killed by signal 11",
        "os._exit(7)": "exited with status 7",
        "sys.exit(3)": "SystemExit: 3",
        "sys.stdout.close(); 1 / 0": "ZeroDivisionError",
    }.items():
        prelude = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
        with pytest.raises(JobFailed, match=message):
            co.enqueue("child_runs", {"code": prelude + code}, max_attempts=1).result(60)
    fleet.open()
    assert bystander.result(60) == fleet.events("start")[0]["pid"]


def test_a_child_is_killed_at_its_time_limit_and_on_cancel(co, fleet):
    stuck = {"seconds": 600, "helper": True}
    limited = co.enqueue("child_holds_gil", stuck, timeout=1, max_attempts=1)
    fleet.start()
    with pytest.raises(JobTimedOut):
        limited.result(60)
    assert dead(fleet.events("start")[0]["pid"])

    cancelled = co.enqueue("child_holds_gil", stuck)
    starts = fleet.wait_for("start", 2)
    co.cancel(cancelled.id)
    with pytest.raises(JobCancelled):
        cancelled.result(60)
    assert dead(starts[1]["pid"])
    wait_until(lambda: all(dead(start["helper"]) for start in starts))


def test_a_child_is_killed_when_its_lease_is_lost(co, fleet, attempts):
    job = co.enqueue("child_gated", max_attempts=1)
    worker = fleet.start(lease_ttl=2)
    (start,) = fleet.wait_for("start")
    worker.send_signal(signal.SIGSTOP)
    wait_until(lambda: co.recover() and attempts(job), interval=0.2)
    worker.send_signal(signal.SIGCONT)
    wait_until(lambda: dead(start["pid"]))
    assert attempts(job) == [("interrupted", "lease_expired")]


def test_children_die_with_the_worker(co, fleet):
    co.enqueue("child_holds_gil", {"seconds": 600, "helper": True})
    worker = fleet.start()
    (start,) = fleet.wait_for("start")
    worker.kill()
    wait_until(lambda: dead(start["pid"]) and dead(start["helper"]))


def test_a_child_outlasts_a_signal_sent_to_every_process(co, fleet):
    job = co.enqueue("child_gated")
    worker = fleet.start()
    (start,) = fleet.wait_for("start")
    os.kill(start["pid"], signal.SIGTERM)
    worker.terminate()
    wait_until(lambda: "stopping" in fleet.log)
    fleet.open()
    assert worker.wait(60) == 0
    assert job.result() == start["pid"]


SCRIPT = """
import os
from coordinator import Coordinator
co = Coordinator()

@co.task(max_attempts=1)
def parent():
    return os.getppid()

if {guard}:
    co.work(until_empty=True, processes=True)
"""


@pytest.mark.parametrize("guard", ["__name__ == '__main__'", "True"])
def test_tasks_in_a_script(co, dsn, tmp_path, guard):
    (tmp_path / "script.py").write_text(SCRIPT.format(guard=guard))
    job = co.enqueue("parent")
    environment = os.environ | {"COORDINATOR_DSN": dsn}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, env=environment) as worker:
        assert worker.wait(60) == 0
    if guard == "True":
        with pytest.raises(JobFailed, match="if __name__"):
            job.result()
    else:
        assert job.result() == worker.pid
