"""Time limits and lost leases bind threads too."""

import asyncio
import contextlib
import logging
import os
import sys
import threading
import time

import pytest

from coordinator import current_job
from coordinator.worker.execution import overruns
from tests.support import wait_until

TIMED_OUT, COMPLETED = ("failed", "timeout"), ("completed", None)


@pytest.fixture(autouse=True)
def short_notice(monkeypatch):
    monkeypatch.setattr(overruns, "_NOTICE_SECONDS", 0.1)


@pytest.fixture
def take_lease(co, sql):
    """As if it had lapsed in an outage."""

    def take_lease(job):
        with sql.transaction():
            sql.execute("update coordinator._lease set expires_at = now() where id = %s", [job.id])
            sql.execute("select coordinator.recover()")

    return take_lease


def spin():
    while True:
        pass


def retry_for_ever():
    while True:
        try:
            current_job().sleep(0.001)
        except Exception:
            time.sleep(0.001)


def log_for_ever():
    logger = logging.Logger("app")  # noqa: LOG001 (out of pytest's sight)
    with contextlib.closing(logging.FileHandler(os.devnull)) as handler:
        logger.addHandler(handler)
        while True:
            logger.info("working")


def test_a_thread_past_its_time_limit_is_interrupted(co, attempts):
    never = co.enqueue("unserved")
    loops = {
        "spin": spin,
        "retry": retry_for_ever,
        "log": log_for_ever,
        "wait in the library": never.result,
        "call the library": lambda: [co.inspect(never.id) for _ in iter(int, 1)],
        "report": lambda: [current_job().progress(1) for _ in iter(int, 1)],
        "hand to a thread": lambda: asyncio.to_thread(spin),
    }
    unwound = []

    @co.task(timeout=0.2, stop_grace=0.2, max_attempts=1)
    def job(name: str):
        try:
            return loops[name]()
        finally:
            unwound.append(name)

    jobs = [job.enqueue(name) for name in loops]
    co.work(until_empty=True)
    assert [attempts(each) for each in jobs] == [[TIMED_OUT]] * len(loops)
    assert sorted(unwound) == sorted(loops)
    assert co.inspect(never.id).status == "queued"  # the client is whole


def test_a_cancelled_thread_still_has_its_time_limit(co, attempts):
    @co.task(timeout=1)
    def job():
        co.cancel(current_job().id)
        wait_until(lambda: current_job()._attempt.stopped)
        spin()

    handle = job.enqueue()
    co.work(until_empty=True)
    assert len(attempts(handle)) == 1


def test_a_thread_that_has_asked_gets_its_grace_to_save(co):
    @co.task(timeout=0.05, max_attempts=1, stop_grace=60)
    def job():
        while not current_job().stopping:
            time.sleep(0.001)
        time.sleep(5 * overruns._NOTICE_SECONDS)
        return "saved"

    handle = job.enqueue()
    co.work(until_empty=True)
    outcome = handle.wait()
    assert (outcome.cause, outcome.result) == ("timeout", "saved")


def test_an_import_is_not_cut_in_half(co, tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("import time\nfor _ in range(50): time.sleep(0.01)\nok = 1")
    monkeypatch.syspath_prepend(tmp_path)
    loaded = []

    @co.task(timeout=0.01, max_attempts=1)
    def job():
        try:
            import heavy  # noqa: F401

            spin()
        finally:
            loaded.append("heavy" in sys.modules)

    job.enqueue()
    co.work(until_empty=True)
    assert loaded == [True]


def test_a_thread_past_its_lease_is_interrupted(co, working, attempts, take_lease):
    started = threading.Event()

    @co.task(resource="one", lease_ttl=3, stop_grace=600)
    def job():
        started.set()
        while current_job().attempt == 1:
            current_job().stopping  # noqa: B018 (having asked earns no grace without a lease)
            time.sleep(0.01)

    handle = job.enqueue()
    with working():
        wait_until(started.is_set)
        take_lease(handle)
        handle.result(30)
    assert attempts(handle) == [("interrupted", "lease_expired"), COMPLETED]


@pytest.mark.parametrize("shared", ["slot", "further slot", "job"])
def test_nothing_starts_in_the_place_of_a_thread_that_still_runs(
    co, working, take_lease, caplog, shared
):
    """The program is not the worker's to end, so it goes on with its other slots."""
    leave, events = threading.Event(), []

    @co.task(stop_grace=0)
    def job():
        events.append("start")
        try:
            leave.wait(60)  # in C, where nothing interrupts it
        finally:
            events.append("end")

    places = {"slot": {"resource": "one"}, "further slot": {"also": {"one": 1}}, "job": {}}
    first = job.options(**places[shared], max_attempts=2 if shared == "job" else 1).enqueue()
    other = co.task(name="other")(lambda: "ran")
    with working(resources=["one", "default"]):
        try:
            wait_until(lambda: events)
            second = first if shared == "job" else job.options(resource="one").enqueue()
            take_lease(first)
            wait_until(lambda: "waits for a handler" in caplog.text)
            wait_until(lambda: "process=True" in caplog.text)
            assert other.enqueue().result(30) == "ran"
            assert events == ["start"]
        finally:
            leave.set()
        second.result(30)
    assert events == ["start", "end"] * 2


@pytest.mark.parametrize("ending", ["time limit", "failure beside it"])
def test_a_thread_that_an_async_handler_left_keeps_the_slot(co, working, ending):
    inside, left, leave = threading.Event(), threading.Event(), threading.Event()

    async def fail():
        await asyncio.to_thread(inside.wait, 60)
        assert ending == "time limit"

    @co.task(resource="one", max_attempts=1, timeout=0.3 if ending == "time limit" else None)
    async def job():
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(asyncio.to_thread(lambda: (inside.set(), leave.wait(60))))
                group.create_task(fail())
        finally:
            left.set()

    job.enqueue()
    successor = co.task(name="successor", resource="one")(leave.is_set).enqueue()
    elsewhere = co.task(name="elsewhere")(lambda: None)
    with working():
        try:
            wait_until(left.is_set)
            for _ in range(2):
                elsewhere.enqueue().result(30)
            assert co.inspect(successor.id).status == "queued"
        finally:
            leave.set()
        assert successor.result(30) is True
