"""`Coordinator(url, token=…)`. The suites in tests/client also run through it."""

import contextlib
import re
import socket
import subprocess
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path

import httpcore
import pytest

import coordinator
from coordinator import (
    AsyncCoordinator,
    ConfigurationError,
    Coordinator,
    DatabaseUnavailable,
    InvalidArgument,
    QueueTimeout,
    Unauthenticated,
    current_job,
)
from coordinator.db import maintenance
from coordinator.db.http.session import Request, Session
from coordinator.service.v1.rules import FUNCTIONS, VIEWS
from tests.support import wait_until
from tests.support.command import run_inline
from tests.support.service import run_service


def test_every_call_of_the_library_is_offered():
    rooms = [Path(coordinator.__file__).parent / room for room in ("client", "worker")]
    source = "".join(path.read_text() for room in rooms for path in room.rglob("*.py"))
    source += Path(maintenance.__file__).read_text()
    in_own_transaction, left_to_the_server = (
        {"assert_fence", "complete"},
        {"maintain", "prune_history"},
    )
    functions = set(re.findall(r'\bCall\(\s*"(\w+)"', source))
    assert functions - FUNCTIONS.keys() == in_own_transaction | left_to_the_server
    assert set(re.findall(r'\bRead\(\s*"(\w+)"', source)) <= VIEWS.keys()


def test_a_waiter_is_woken_by_notification_and_renews(ours, direct, gpu, meanwhile, monkeypatch):
    monkeypatch.setattr("coordinator.client.polling.SAFETY_POLL", 600)
    with direct.acquire(gpu):
        with pytest.raises(QueueTimeout):
            ours.co.acquire(gpu, timeout=0.05)
        waiting = meanwhile(ours.co.acquire, gpu, lease_ttl=3600)
        wait_until(lambda: direct.queue(gpu) and ours.co.health().listening)
    waiting.result(30).release()

    with ours.co.acquire(gpu, lease_ttl=3) as lease:
        [held] = ours.co.leases(gpu)
        wait_until(lambda: direct.leases(gpu)[0].expires_at > held.expires_at)
        lease.record_usage(input_tokens=5)
    assert (type(held.expires_at), held.lease_ttl) == (datetime, timedelta(seconds=3))
    assert list(ours.co.history(resource=gpu)) == list(direct.history(tenant=ours.name))


def test_a_worker_runs_steps_and_children_over_http(ours, direct, gpu):
    counted = []

    @ours.co.task(resource=gpu)
    def square(n: int):
        return n * n

    @ours.co.task(resource=gpu)
    def total():
        job = current_job()
        count = job.step("count", lambda: counted.append(1) or 3)
        children = [job.spawn(f"part-{n}", square, {"n": n}) for n in range(count)]
        return sum(child.result() for child in children)

    job = total.enqueue()
    ours.co.work(until_empty=True)
    assert (job.result(0), counted) == (5, [1])


async def test_the_async_client_has_the_same_calls(site, ours, gpu):
    async with AsyncCoordinator(site.url, token=ours.secret) as co:

        @co.task(resource=gpu)
        async def greet(name: str):
            return f"hello {name}"

        async with co.acquire(gpu) as lease:
            assert lease.slot == 0
            job = await greet.aenqueue("Zoë")
        await co.work(until_empty=True)
        assert await job.result(30) == "hello Zoë"


def test_a_lease_and_a_waiter_outlive_the_server(site, ours, direct, gpu, meanwhile, stack):
    with run_service(site.dsn) as first:
        co = stack.enter_context(Coordinator(first.url, token=ours.secret))
        lease = co.acquire(gpu)
        waiting = meanwhile(co.acquire, gpu)
        wait_until(lambda: direct.queue(gpu))
    released = meanwhile(lease.release)
    with run_service(site.dsn, port=int(first.url.rpartition(":")[2])):
        released.result(30)
        waiting.result(30).release()
    assert [ended.state for ended in direct.history(resource=gpu)] == ["completed"] * 2


@pytest.mark.parametrize("connections", [1, 2])
def test_threads_do_not_break_each_others_requests(site, meanwhile, monkeypatch, connections):
    def delay(owner, name, seconds):
        def delayed(*arguments, **named):
            time.sleep(seconds)
            return function(*arguments, **named)

        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, delayed)

    def ask():
        return [session.send(Request("GET", "healthz", repeatable=False)) for _ in range(10)]

    # As on a busy machine: one thread sends and is answered while another looks at an idle socket.
    delay(httpcore.HTTP11Connection, "handle_request", 0.002)
    delay(httpcore._backends.sync, "is_socket_readable", 0.02)
    delay(httpcore._backends.sync.SyncStream, "read", 0.03)
    with contextlib.closing(Session(site.url, None, connections)) as session:
        askers = [meanwhile(ask) for _ in range(4)]
        assert [len(asker.result(60)) for asker in askers] == [10] * 4


def test_run_works_through_the_service(site, ours, direct, gpu, monkeypatch):
    monkeypatch.setenv("COORDINATOR_API_TOKEN", ours.secret)
    command = [sys.executable, "-m", "coordinator", "run", gpu, "--capacity=1", "--dsn", site.url]
    script = 'echo "$COORDINATOR_SLOT $COORDINATOR_TOKEN"; exit 3'
    done = subprocess.run([*command, "--", "sh", "-c", script], capture_output=True, text=True)
    [ended] = direct.history(resource=gpu)
    assert (done.returncode, done.stdout, ended.tenant) == (3, f"0 {ended.token}\n", ours.name)
    assert gpu in run_inline(["status", "--dsn", site.url]).stdout
    assert "database's own DSN" in run_inline(["db", "upgrade", "--dsn", site.url], 1).stderr


def test_mistakes_are_named_and_secrets_are_not(site, ours, connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{unused.getsockname()[1]}"
        for url, token, kind, cause in [
            (site.url, None, ConfigurationError, "COORDINATOR_API_TOKEN"),
            (site.url, "hunter2", Unauthenticated, "refused the token"),
            (site.url, "hunter2\nX: y", ConfigurationError, "characters"),
            (f"{site.url}/v1", "hunter2", ConfigurationError, "URL"),
            (site.url.replace("//", "//me:hunter2@"), "x", ConfigurationError, "separately"),
            (nowhere, "hunter2", DatabaseUnavailable, "cannot reach the service"),
            (site.dsn, "hunter2", InvalidArgument, "URL"),
        ]:
            with pytest.raises(kind, match=cause) as raised, Coordinator(url, token=token) as co:
                co.resources()
            assert "hunter2" not in str(raised.value)
    with pytest.raises(ConfigurationError, match="cannot join your transaction"):
        ours.co.enqueue("t", conn=connect(site.dsn))
