import asyncio
import contextlib
import json
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.types.json import Jsonb

from coordinator import AsyncCoordinator, Coordinator
from tests.support.fronts import Awaited, PlainSql, loop_in_a_thread
from tests.support.proxy import Proxy


@pytest.fixture(params=["sync", "async"])
def front(request):
    return request.param


@pytest.fixture
def loop():
    with loop_in_a_thread() as loop:
        yield loop


@pytest.fixture
def conn(front, dsn, loop):
    """The caller's own connection, of the front's kind, and not in autocommit."""
    if front == "http":
        pytest.skip("over HTTP there is no transaction to join")
    if front == "async":
        opening = asyncio.run_coroutine_threadsafe(psycopg.AsyncConnection.connect(dsn), loop)
        conn = Awaited(opening.result(), loop)
    else:
        conn = psycopg.connect(dsn)
    yield conn
    conn.close()


@pytest.fixture
def client(front, dsn, loop, request):
    """Makes clients of the front under test, to `dsn` unless given another."""
    service = request.getfixturevalue("service") if front == "http" else None
    with contextlib.ExitStack() as stack:

        def client(dsn=dsn, **settings):
            if front == "async":
                made = Awaited(AsyncCoordinator(dsn, **settings), loop)
            elif service:
                made = Coordinator(service.url, token=service.token("operator"), **settings)
            else:
                made = {"sync": Coordinator, "sql": PlainSql}[front](dsn, **settings)
            stack.callback(made.close)
            return made

        yield client


@pytest.fixture
def co(client):
    """A client, and the resource `gpu` with one slot."""
    co = client()
    co.register_resource("gpu", capacity=1)
    return co


@pytest.fixture
def other(dsn):
    """A second, sync client that never goes through a proxy, and `gpu` with one slot."""
    with Coordinator(dsn) as other:
        other.register_resource("gpu", capacity=1)
        yield other


@pytest.fixture
def proxy(dsn):
    with Proxy(dsn) as proxy:
        yield proxy


@pytest.fixture
def meanwhile():
    """Calls a function in another thread, and returns its future."""
    pool = ThreadPoolExecutor(64)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def finish(sql, other):
    """Plays a worker in SQL: takes the next job of task `t`, and ends it with the given outcome."""
    sql.execute("""select coordinator.register_worker('w', '{default,gpu}', '{"t": {}}')""")
    seen = 0

    def finish(**outcome):
        nonlocal seen
        row = sql.execute("select jobs, seen from coordinator.exchange('w', '[]', 1, %s)", [seen])
        [job], seen = row.fetchone()
        done = Jsonb([{"id": job["id"], "token": job["token"], **outcome}])
        sql.execute("select coordinator.exchange('w', %s, seen => %s)", [done, seen])
        return job

    return finish


@pytest.fixture
def program(dsn, other):
    """Starts a Python program with `co` ready. It reports with `say(...)`; read with `.hear()`."""
    started = []

    def program(code, prelude="", **settings):
        script = "\n".join([
            textwrap.dedent(prelude),
            "import json, os, sys, time, coordinator",
            f"co = coordinator.Coordinator({dsn!r}, **{settings!r})",
            "say = lambda value: os.write(1, json.dumps(value).encode() + b'\\n')",
            textwrap.dedent(code),
        ])  # fmt: skip
        process = subprocess.Popen(
            [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        process.hear = lambda: json.loads(process.stdout.readline())
        process.go_on = lambda: process.stdin.write(b"\n")
        started.append(process)
        return process

    yield program
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def no_safety_poll(monkeypatch):
    """Only a notification can wake a waiter whose client listens."""
    monkeypatch.setattr("coordinator.client.polling.SAFETY_POLL", 600)
