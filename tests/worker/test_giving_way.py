"""Handlers that are preempted, and gangs."""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import JobFailed, current_job
from coordinator.worker.job import gangs
from tests.support import wait_until
from tests.worker.test_children import dead

AGAIN = [("interrupted", "preempted"), ("completed", None)]


def test_each_kind_of_handler_gives_way_and_runs_again(co, working, attempts, caplog):
    events, started = [], threading.Semaphore(0)

    def begins():
        if is_first := current_job().attempt == 1:
            started.release()
        return is_first

    def note():
        job = current_job()
        events.append((job.stop_reason, job.cancel_requested))

    @co.task(stop_grace=600)
    def thread_saves():
        if begins():
            wait_until(lambda: current_job().stopping)
            note()

    @co.task(stop_grace=0.05)
    def thread_ignores():
        if begins():
            try:
                while True:
                    time.sleep(0.005)
            finally:
                note()

    @co.task(stop_grace=600)
    async def coroutine_saves():
        if not current_job().stopping and begins():
            while not current_job().stopping:
                await asyncio.sleep(0.005)
            await asyncio.sleep(0.02)  # which a cancellation would cut short
            note()

    @co.task(stop_grace=600)
    async def coroutine_waits():
        if begins():
            try:
                await asyncio.sleep(600)
            finally:
                note()

    @co.task(stop_grace=0.05)
    async def coroutine_ignores():
        if begins():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(600)
            try:
                await asyncio.sleep(600)
            finally:
                note()

    @co.task(resource="one", priority=1000)
    def urgent():
        events.append("urgent")

    with working(concurrency=1):  # so the worker is full when the urgent job comes
        for task in (
            *(thread_saves, thread_ignores),
            *(coroutine_saves, coroutine_waits, coroutine_ignores),
        ):
            job = task.options(resource="one", preemptible=True, max_attempts=1).enqueue()
            assert started.acquire(timeout=30)
            urgent.enqueue()
            job.result(30)
            assert attempts(job) == AGAIN, task
            assert events == [("preempted", False), "urgent"], task
            events.clear()
    assert not [each.message for each in caplog.records if each.levelno >= logging.WARNING]


def test_a_job_that_is_cancelled_while_it_gives_way_stays_cancelled(co, working, attempts):
    started, told = threading.Event(), threading.Event()

    @co.task(resource="one", preemptible=True, stop_grace=600)
    def victim():
        started.set()
        wait_until(lambda: current_job().stopping)
        told.set()
        wait_until(lambda: current_job().cancel_requested)

    with working():
        job = victim.enqueue()
        assert started.wait(30)
        ticket = co.request("one", priority=1000)
        assert told.wait(30)
        job.cancel()
        ticket.wait(30).release()
    assert attempts(job) == [("cancelled", "cancelled")]


CHILD = """
if job.attempt == 1:
    signal.signal(signal.SIGTERM, lambda *_: note("term"))
    deaf = ["sh", "-c", "trap '' TERM; echo; exec sleep 600"]
    helpers = [
        subprocess.Popen(deaf, stdout=subprocess.PIPE),
        subprocess.Popen(deaf, stdout=subprocess.PIPE, start_new_session=True),
    ]
    for helper in helpers:
        helper.stdout.readline()
    note("start", helpers=[helper.pid for helper in helpers])
    while IGNORES or not (job.stopping and "term" in (folder() / "events").read_text()):
        time.sleep(0.01)
    note("saved", reason=job.stop_reason)
"""


@pytest.mark.slow
def test_a_child_process_gets_its_grace_and_leaves_nothing_behind(co, fleet, attempts):
    fleet.start()
    for count, (ignores, grace) in enumerate([(False, 600), (True, 0.5)], 1):
        code = f"job = current_job(); IGNORES = {ignores}\n{CHILD}"
        options = {"preemptible": True, "stop_grace": grace, "max_attempts": 1}
        job = co.enqueue("child_runs", {"code": code}, resource="one", **options)
        start = fleet.wait_for("start", count)[-1]
        with co.acquire("one", priority=1000, timeout=60):
            assert all(map(dead, [start["pid"], *start["helpers"]]))
        job.result(60)
        assert attempts(job) == AGAIN
    job = co.enqueue("child_awaits_once", resource="one", preemptible=True, stop_grace=600)
    fleet.wait_for("start", 3)
    co.acquire("one", priority=1000, timeout=60).release()
    job.result(60)
    assert attempts(job) == AGAIN
    assert fleet.events("term")
    assert [event["reason"] for event in fleet.events("saved")] == ["preempted"] * 2


@pytest.fixture
def two_hosts(co):
    @contextlib.contextmanager
    def two_hosts(**options):
        workers = [co.worker(host=host, resources=["gpu"], **options) for host in ("h1", "h2")]
        with ThreadPoolExecutor(2) as pool:
            running = [pool.submit(worker.run) for worker in workers]
            try:
                wait_until(lambda: len(co.status().workers) == 2)
                yield
            finally:
                for worker in workers:
                    worker.stop(0)
        for each in running:
            each.result()

    co.register_resource("gpu", per_host=4, slots_per_device=2)
    return two_hosts


def test_members_meet_and_stop_together(co, two_hosts, attempts, connect, caplog):
    seen, waiting = [], threading.Event()

    @co.task(resource="gpu", hosts=2, devices=2, backoff=0)
    def train():
        job = current_job()
        if job.attempt == 1:
            if job.rank == 1:
                waiting.wait(30)
                raise ValueError("a bad device")
            waiting.set()
            wait_until(lambda: job.stopping)
            return seen.append((job.stop_reason, job.cancel_requested))
        with connect() as conn, conn.transaction():
            job.assert_fence(conn)
        seen.append((job.id, sorted(job.peers), job.devices, job.authority().attempt))
        if job.rank == 0:
            with (
                socket.create_server(("", job.meeting_place[1])) as server,
                server.accept()[0] as s,
            ):
                return s.recv(100).decode()

        def greet():
            with contextlib.suppress(OSError), socket.create_connection(job.meeting_place) as peer:
                return peer.send(f"rank {job.rank}".encode())

        return wait_until(greet)

    with two_hosts():
        job = train.enqueue()
        assert job.result(30) == "rank 1"
    assert seen == [("gang", False), *[(job.id, ["h1", "h2"], (0, 1), 2)] * 2]
    assert attempts(job) == [("failed", "error"), ("completed", None)]
    assert not [each.message for each in caplog.records if each.levelno >= logging.ERROR]


def test_an_operator_names_the_address(co, two_hosts, caplog):
    @co.task(resource="gpu", hosts=2, max_attempts=1)
    def where():
        if current_job().rank == 1:
            raise ValueError(current_job().meeting_place[0])

    with two_hosts(address="fast-network"), pytest.raises(JobFailed, match="fast-network"):
        where.enqueue().result(30)
    assert len([each for each in caplog.records if "failed for good" in each.message]) == 1


def test_the_address_of_a_rank_0_that_has_the_database():
    place = {"machine": "head", "addresses": ["127.0.0.1", "10.0.0.1"], "port": 1}
    assert gangs._address_in(place, "10.0.0.1") == "10.0.0.1"
    assert gangs._address_in(place, "10.0.0.9") == "head"
    assert gangs._address_in(place | {"machine": socket.gethostname()}, None) == "127.0.0.1"
