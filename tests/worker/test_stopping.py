"""Time limits, cancellation, and stopping a worker from code."""

import asyncio
import threading
import time

import pytest

from coordinator import AsyncCoordinator, current_job
from coordinator.errors import ConfigurationError, JobCancelled, JobError, JobTimedOut
from tests.support import wait_until


@pytest.fixture(params=["async", "thread that sleeps", "thread that asks"])
def endless(request, co):
    """A task that runs until told to stop. `started` lists its attempts."""
    started = []

    async def awaits():
        started.append(current_job().attempt)
        await asyncio.sleep(600)

    def sleeps():
        started.append(current_job().attempt)
        current_job().sleep(600)

    def asks():
        started.append(current_job().attempt)
        while not current_job().stopping:
            time.sleep(0.005)

    handlers = {"async": awaits, "thread that sleeps": sleeps, "thread that asks": asks}
    task = co.task(handlers[request.param], resource="one", backoff=0)
    task.started = started
    return task


def test_a_time_limit_fails_the_attempt(co, endless, attempts):
    job = endless.options(timeout=0.05, max_attempts=2).enqueue()
    co.work(until_empty=True)
    with pytest.raises(JobTimedOut, match=r"time limit of 0\.05 s"):
        job.result()
    assert attempts(job) == [("failed", "timeout")] * 2


def test_cancelling_a_running_job(co, endless, working, attempts):
    job = endless.options(lease_ttl=600).enqueue()  # so that no renewal brings the news
    with working():
        wait_until(lambda: endless.started)
        co.cancel(job.id)
        with pytest.raises(JobCancelled):
            job.result(30)
    assert attempts(job) == [("cancelled", "cancelled")]


def test_a_stopped_job_goes_back_without_spending_an_attempt(co, endless, working, attempts):
    job = endless.options(max_attempts=1).enqueue()
    for run in (1, 2):
        with working():
            wait_until(lambda run=run: len(endless.started) == run)
    assert attempts(job) == [("interrupted", "shutdown")] * 2
    assert co.inspect(job.id).status == "queued"


@pytest.mark.parametrize("kind", ["thread", "async"])
def test_a_handler_that_overstays_keeps_its_slot(co, working, attempts, kind):
    told, leave = threading.Event(), threading.Event()

    def thread():
        wait_until(lambda: current_job().stopping)
        told.set()
        leave.wait(60)
        return "late"

    async def awaits():
        with pytest.raises(asyncio.CancelledError):
            await asyncio.sleep(600)
        told.set()
        await asyncio.to_thread(leave.wait, 60)
        return "late"

    slow = co.task(thread if kind == "thread" else awaits, resource="one", max_attempts=1)
    successor = co.task(name="successor", resource="one")(leave.is_set)
    elsewhere = co.task(name="elsewhere")(lambda: None)
    first, second = slow.options(timeout=0.2).enqueue(), successor.enqueue()
    with working():
        wait_until(told.is_set)
        elsewhere.enqueue().result(30)  # the worker has called the database since
        assert co.inspect(second.id).status == "queued"
        leave.set()
        assert second.result(30) is True
    assert attempts(first) == [("failed", "timeout")]


def test_a_thread_that_never_learnt_of_a_stop_keeps_its_result(co, attempts):
    @co.task
    def oblivious():
        co.stop_work(grace=0)
        wait_until(lambda: current_job()._attempt.stopped)
        return "whole"

    job = oblivious.enqueue()
    co.work()
    assert job.result() == "whole"
    assert attempts(job) == [("completed", None)]


def test_a_stopped_handler_can_leave_a_partial_result(co):
    @co.task(timeout=0.05, max_attempts=1)
    async def job():
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            raise JobError("stopped", result="so far") from None

    handle = job.enqueue()
    co.work(until_empty=True)
    with pytest.raises(JobTimedOut) as failure:
        handle.result()
    assert failure.value.result == "so far"


def test_stop_lets_running_jobs_finish_and_takes_no_more(co, sql):
    @co.task
    async def job():
        co.stop_work()
        await asyncio.sleep(0.05)
        return "finished"

    first, second = job.enqueue(), job.enqueue()
    co.work(concurrency=1)
    assert first.result() == "finished"
    assert co.inspect(second.id).status == "queued"
    assert sql.execute("select from coordinator.workers").fetchall() == []


def test_a_worker_stopped_beforehand_takes_nothing_and_runs_once(co):
    job = co.task(name="job")(lambda: None).enqueue()
    worker = co.worker()
    worker.stop()
    worker.run()
    assert co.inspect(job.id).status == "queued"
    with pytest.raises(ConfigurationError, match="runs once"):
        worker.run()


async def test_cancelling_the_work_gives_its_jobs_back(dsn, attempts):
    async with AsyncCoordinator(dsn) as co:
        started = asyncio.Event()

        @co.task
        async def job():
            started.set()
            await asyncio.sleep(600)

        handle = await job.aenqueue()
        work = asyncio.create_task(co.work())
        await started.wait()
        work.cancel()
        with pytest.raises(asyncio.CancelledError):
            await work
        assert attempts(handle) == [("interrupted", "shutdown")]
        with pytest.raises(ConfigurationError, match="arun"):
            co.worker().run()


@pytest.mark.parametrize("concurrency", [3, 230])
def test_concurrency_is_reached_and_never_passed(co, concurrency):
    running, peak, full = set(), 0, asyncio.Event()

    @co.task
    async def job():
        nonlocal peak
        running.add(current_job().id)
        peak = max(peak, len(running))
        if peak == concurrency:
            full.set()
        await full.wait()
        await asyncio.sleep(0.001 * (current_job().id % 5))
        running.remove(current_job().id)

    job.enqueue_many([{}] * (4 * concurrency))
    co.work(concurrency, until_empty=True)
    assert peak == concurrency


def test_until_empty_waits_for_delayed_jobs(co):
    job = co.task(name="job", delay=0.3)(lambda: "ran").enqueue()
    co.work(until_empty=True)
    assert job.result(0) == "ran"
