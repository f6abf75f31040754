"""Two releases of a program, side by side on one database."""

import os
import signal
import subprocess
import sys
from datetime import timedelta

import psutil
import pytest

from coordinator import Coordinator, InvalidArgument, JobFailed, KeyConflict, current_job
from coordinator.testing import Sandbox
from tests.support import wait_until
from tests.worker.conftest import as_worker


@pytest.fixture
def old(co):
    return co


@pytest.fixture
def new(dsn):
    with Coordinator(as_worker(dsn)) as co:
        yield co


def run_once(co):
    """Works until one attempt has ended."""
    worker = co.worker(1)
    co._setup.hooks.after_job[:] = [lambda *_: worker.stop()]
    worker.run()
    co._setup.hooks.after_job.clear()


def test_a_renamed_task_runs_the_jobs_of_its_old_name_as_it_is_declared(new, attempts):
    @new.task(aliases=["send", "older"], max_attempts=2, backoff=0)
    def deliver():
        raise ValueError

    jobs = [new.enqueue(name) for name in ("deliver", "send", "older")]
    new.work(until_empty=True, tasks=["deliver"])
    assert [len(attempts(job)) for job in jobs] == [2, 2, 2]


def test_a_replay_finds_the_children_of_an_old_name(old, new):
    def parent_of(child):
        def parent() -> list[int]:
            job = current_job()
            one, many = job.spawn("one", child, {"n": 1}), job.fan_out("many", child, [{"n": 2}])
            return [one.result(), *many.results(), job.spawn("later", child, {"n": 3}).result()]

        return parent

    job = old.task(parent_of(old.task(name="child")(lambda n: -n))).enqueue()
    run_once(old)
    renamed = new.task(name="kid", aliases=["unused", "child"])(lambda n: n)
    new.task(parent_of(renamed), name="elder", aliases=["parent"])
    new.work(until_empty=True)
    assert job.result() == [1, 2, 3]
    assert [node.task for node in new.tree(job.id)] == ["parent", "child", "child", "kid"]


def test_an_idempotency_key_holds_across_a_renaming(old, new, connect):
    before = old.task(name="send")(lambda: None)
    after = new.task(name="deliver", aliases=["send"])(lambda: None)
    first = before.options(idempotency_key="a").enqueue()
    new.work(until_empty=True)
    with (conn := connect()).transaction():
        assert after.options(idempotency_key="a", conn=conn).enqueue().id == first.id
    repeat, second = after.enqueue_many([{}, {}], idempotency_keys=["a", "b"])
    assert (repeat.id, before.options(idempotency_key="b").enqueue().id) == (first.id, second.id)
    with pytest.raises(KeyConflict):
        new.enqueue("another", idempotency_key="b")


def test_a_schedule_follows_its_task_there_and_back(old, new, dsn):
    def listed():
        return [(each.name, each.task, each.paused, each.runs) for each in new.schedules()]

    old.cron("@yearly")(old.task(name="tidy")(lambda: None))
    new.cron("@yearly")(new.task(name="sweep", aliases=["tidy"])(lambda: None))
    old.work(until_empty=True)
    with Coordinator(dsn) as admin:
        admin.run_schedule("tidy")
        admin.pause_schedule("tidy")
        for co, name in [(new, "sweep"), (old, "tidy"), (new, "sweep"), (new, "sweep")]:
            co.work(until_empty=True)
            assert listed() == [(name, name, True, 1)]

        # The alias comes only after both have been set.
        admin.set_schedule("sweep", "@yearly", "sweep")
        admin.resume_schedule("sweep")
        admin.set_schedule("tidy", "@yearly", "tidy")
        admin.pause_schedule("tidy")
    new.work(until_empty=True)
    assert listed() == [("sweep", "sweep", True, 1)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "b", "aliases": ["a"]}, "task 'a' is already declared"),
        ({"name": "was"}, "task 'was' is already declared"),
        ({"name": "b", "aliases": ["b"]}, "are other names"),
        ({"name": "b", "aliases": [print]}, "are other names"),
    ],
)
def test_a_name_belongs_to_one_task(options, cause):
    co = Coordinator()
    co.task(name="a", aliases="was")(lambda: None)
    with pytest.raises(InvalidArgument, match=cause):
        co.task(**options)(lambda: None)


def test_a_newer_job_waits_for_a_newer_worker_and_spends_nothing(old, new, clock, attempts):
    old.task(name="greet")(lambda name: pytest.fail("ran"))

    @new.task(max_attempts=2, backoff=0)
    def greet(name: str, loud: bool) -> int:
        return 1 // (current_job().attempt - 4)

    job = greet.enqueue("Ada", loud=True)
    for _ in range(3):
        run_once(old)
        why = job.why()
        assert why.gate == "time"
        assert "for a worker that understands its arguments (invalid arguments" in why.reason
        assert "loud: Extra inputs are not permitted" in why.reason
        clock.advance(60)
    new.work(until_empty=True)
    waits = [("interrupted", "not_understood")] * 3
    assert attempts(job) == [*waits, ("failed", "error"), ("completed", None)]


def test_without_a_newer_worker_it_fails_after_its_time(old, clock, caplog):
    old.task(name="greet")(lambda name: None)
    job = old.enqueue("greet", {"nom": "Ada"})
    began = clock.now
    for seconds in (0, 1, 39, 859, 1):
        assert "ERROR" not in caplog.text
        clock.advance(seconds)
        run_once(old)
    with pytest.raises(JobFailed, match=r"name: Field required.* came in 900 s"):
        job.result(0)
    *waits, last = old.history(id=job.id)
    pauses = [(each.retry_at - each.finished_at).total_seconds() for each in waits]
    assert pauses == [1, 1, 10, 1]  # the last ends at the limit
    assert (last.cause, last.finished_at - began) == ("not_understood", timedelta(minutes=15))
    assert caplog.text.count("ERROR") == 1

    job.retry()
    run_once(old)
    assert job.status().status == "queued"


@pytest.mark.slow
def test_a_sandbox_passes_over_the_wait(dsn):
    with Sandbox(dsn) as sandbox:
        co = sandbox.use(Coordinator())
        co.task(name="greet")(lambda name: None)
        job = co.enqueue("greet")
        sandbox.run_until_empty()
        assert (job.wait(0).state, job.wait(0).cause) == ("failed", "not_understood")


APP = """
import os
from coordinator import Coordinator, current_job
co = Coordinator()

@co.task
def version(pause: float = 0):
    current_job().sleep(pause)
    return ["%s", os.getpid()]
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_reload(co, dsn, tmp_path, attempts, ending):
    app, log = tmp_path / "app.py", tmp_path / "log"
    app.write_text(APP % "one")
    with log.open("w") as stream:
        parent = subprocess.Popen(
            [sys.executable, "-m", "coordinator", "worker", "app", "--reload", "--grace", "0.1"],
            cwd=tmp_path,
            env=os.environ | {"COORDINATOR_DSN": dsn},
            stderr=stream,
        )
    try:
        assert co.enqueue("version").result(60)[0] == "one"
        running = co.enqueue("version", {"pause": 600})
        wait_until(lambda: running.status().status == "admitted")

        app.write_text("def (")
        wait_until(lambda: "waiting for a change" in log.read_text(), timeout=60)
        assert "SyntaxError" in log.read_text()
        assert attempts(running) == [("interrupted", "shutdown")]

        app.write_text(APP % "two")
        version, pid = co.enqueue("version").result(60)
        assert version == "two"
        child = psutil.Process(pid)
        parent.send_signal(ending)
        assert parent.wait(60) == (0 if ending == signal.SIGINT else -ending)
        wait_until(lambda: not child.is_running() or child.status() == "zombie", timeout=60)
        assert attempts(running) == [("interrupted", "shutdown")] * 2
    finally:
        parent.kill()
        parent.wait()
        print(log.read_text())
