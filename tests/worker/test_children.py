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


def test_a_child_awaits_judges_groups_and_releases_a_failed_jobs_objects(co, fleet, attempts):
    failed = co.enqueue_many("child_fails_in_a_group", [{}] * 3)
    awaited = co.enqueue("child_gives_a_coroutine")
    worker = fleet.start(concurrency=1)
    assert awaited.result(60) not in (None, worker.pid)
    assert [attempts(job) for job in failed] == [[("failed", "error")]] * 3
    assert [event["alive"] for event in fleet.events("found")] == [0, 0, 0]


TASKS = """
from coordinator import Coordinator
co, settings = Coordinator(), []

@co.task(process=True, max_attempts=1)
def configured():
    return settings
"""
PROGRAM = """
from tasks import co, settings
settings.append("module")
co.on_child_startup(lambda: settings.append("hook"))

if {guard}:
    co.work(until_empty=True)
"""


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("program.py", "program.py"),
        ("program.py", "-m program"),
        ("package/__main__.py", "-m package"),
        ("program.py", "-m coordinator worker program:co --until-empty"),
    ],
)
def test_a_child_loads_the_workers_module(co, dsn, tmp_path, path, command):
    (tmp_path / "package").mkdir()
    (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / path).write_text(PROGRAM.format(guard="__name__ == '__main__'"))
    job = co.enqueue("configured")
    environment = os.environ | {"COORDINATOR_DSN": dsn}
    subprocess.run([sys.executable, *command.split()], cwd=tmp_path, env=environment, check=True)
    assert job.result() == ["module", "hook"]


def test_a_script_without_a_guard_is_not_run_again_for_another_modules_task(co, dsn, tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / "program.py").write_text(PROGRAM.format(guard="True"))
    job = co.enqueue("configured")
    environment = os.environ | {"COORDINATOR_DSN": dsn}
    ended = subprocess.run(
        [sys.executable, "program.py"], cwd=tmp_path, env=environment, capture_output=True
    )
    assert job.result(0) == []
    assert b"child processes do not load program.py" in ended.stderr


MANAGE = """
import os, django
if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
    django.setup()
    from tasks import co
    co.work(until_empty=True)
"""


def test_a_child_sets_django_up_as_its_worker_did(co, dsn, tmp_path):
    pytest.importorskip("django")
    (tmp_path / "settings.py").write_text("INSTALLED_APPS = ['django.contrib.contenttypes']")
    (tmp_path / "tasks.py").write_text(f"import django.contrib.contenttypes.models{TASKS}")
    (tmp_path / "manage.py").write_text(MANAGE)
    job = co.enqueue("configured")
    environment = os.environ | {"COORDINATOR_DSN": dsn}
    subprocess.run([sys.executable, "manage.py"], cwd=tmp_path, env=environment, check=True)
    assert job.result() == []
