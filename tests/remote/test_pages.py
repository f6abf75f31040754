"""Answers are bounded in bytes, and paging still delivers everything."""

import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from coordinator import Coordinator
from coordinator.client import listing, reports
from coordinator.db.pages import PAGE_BYTES
from coordinator.service import timeouts
from coordinator.service.dashboard import pages
from coordinator.service.v1.access import MAX_BYTES
from tests.remote.answers import ok, refusal
from tests.support.server import database
from tests.support.service import run_service
from tests.support.waiting import wait_until

LARGE = 1_040_000


@pytest.fixture(scope="module")
def site(server_dsn, template):
    """Its own, so that no other test has to list these jobs."""
    with database(server_dsn, template) as dsn, run_service(dsn) as service:
        yield service


@pytest.fixture
def add_large(site, connect, ours, gpu):
    query = """select coordinator.enqueue('t', jsonb_build_object('text', repeat('x', %s)), %s,
        tenant => %s) from generate_series(1, %s)"""
    sql = connect(site.dsn)
    return lambda count: [id for (id,) in sql.execute(query, [LARGE, gpu, ours.name, count])]


@pytest.mark.large
def test_a_list_of_large_rows_comes_in_pages(ours, direct, gpu, add_large):
    ids = [job.id for job in ours.co.enqueue_many("t", [{}] * 30, resource=gpu)] + add_large(33)
    path, listed = "/v1/queue?limit=1000", []
    while path:
        answer = ours.http.get(path)
        assert len(answer.content) < PAGE_BYTES + 2 * LARGE
        listed += [row["id"] for row in ok(answer)]
        path = answer.links.get("next", {}).get("url")
    assert listed == ids

    assert 32 * LARGE < MAX_BYTES < 33 * LARGE
    assert refusal(ours.http.post("/v1/sql/views/queue", json={})) == (413, "too-large")
    assert len(ok(ours.http.post("/v1/sql/views/queue", json={"limit": 62}))["rows"]) == 62
    rows = ours.co.queue(gpu)
    assert [(row.id, row.position) for row in rows] == list(zip(ids, range(1, 64), strict=True))
    assert (list(rows[-1]), len(rows[-1].args["text"])) == (list(direct.queue(limit=1)[0]), LARGE)


@pytest.mark.large
def test_history_results_and_other_views_arrive_whole(site, ours, direct, gpu, connect):
    @direct.task(resource=gpu)
    def large():
        return "x" * LARGE

    jobs = [large.options(tenant=ours.name).enqueue().id for _ in range(12)]
    direct.work(until_empty=True)
    assert [row.id for row in ours.co.history(resource=gpu)] == jobs
    assert [len(result) for result in ours.co.jobs(jobs).results(timeout=20)] == [LARGE] * 12
    watch = "select count(*) from coordinator.watch('me', %s::bigint[], %s)"
    assert connect(site.dsn).execute(watch, [jobs, PAGE_BYTES]).fetchone()[0] < 12

    for n in range(10):
        direct.set_schedule(f"{gpu}-{n}", "0 0 1 1 *", "t", {"text": "x" * LARGE}, resource=gpu)
    with Coordinator(site.url, token=site.token("operator")) as co:
        assert [row.name for row in co.schedules()] == [f"{gpu}-{n}" for n in range(10)]


def test_the_dashboard_says_when_a_list_was_too_large(site, gpu, connect, monkeypatch):
    for owner in "ab":
        connect(site.dsn).execute(
            "select coordinator.register_worker(%s, %s, '{}')", [owner, [gpu]]
        )
    http = site.client(site.token("operator"))
    assert "Only the first" not in http.get("/dashboard/pages/runners").text
    monkeypatch.setattr(pages, "PAGE_BYTES", 1)
    assert "Only the first 1 " in http.get("/dashboard/pages/runners").text


def test_a_long_queue_that_moves_lists_each_request_that_stayed_once(direct, gpu, monkeypatch):
    monkeypatch.setattr(listing, "_ROWS", 5)
    monkeypatch.setattr(listing, "_KEYS", 7)
    low = [job.id for job in direct.enqueue_many("t", [{}] * 12, resource=gpu)]
    later = direct.enqueue("t", resource=gpu, delay=999).id
    high = [job.id for job in direct.enqueue_many("t", [{}] * 12, resource=gpu, priority=999)]
    listed = []
    for row in direct._core.iterate(reports.each_waiting(gpu, None)):
        listed.append(row.id)
        direct.cancel(row.id)
        direct.cancel(low[-1])
    assert listed == [*high, *low[:-1], later]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_command_prints_a_large_queue_in_little_memory(site, gpu, add_large):
    ids, listed, peak = add_large(250), [], None
    command = [sys.executable, "-m", "coordinator", "queue", gpu, "--json", "--dsn", site.dsn]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for line in process.stdout:
            if line.startswith(b"{"):
                listed.append(json.loads(line.rstrip(b",\n"))["id"])
            if len(listed) == 245:
                peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    assert listed == ids
    assert int(peak[1]) < 200_000


POST = (
    "POST {} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: 9000\r\n\r\n"
)


@pytest.mark.parametrize(
    ("opening", "trickle", "answer"),
    [
        ("", "", b""),
        ("GET /healthz HTTP/1.1\r\nX: ", "x", b""),
        ("GET /healthz HTTP/1.1\r\nHost: x\r\nContent-Length: 9000\r\n\r\n", " ", b"HTTP/1.1 200"),
        (POST.format("/v1/jobs"), "", b"HTTP/1.1 408"),
        (POST.format("/runners/register"), " ", b"HTTP/1.1 408"),
        (POST.format("/inference/v1/completions"), "", b"HTTP/1.1 408"),
    ],
)
def test_a_caller_who_stalls_is_hung_up_on(site, monkeypatch, opening, trickle, answer):
    monkeypatch.setattr(timeouts, "SENDING_SECONDS", 0.3)
    received = bytearray()
    with socket.create_connection(("127.0.0.1", urlsplit(site.url).port), 0.05) as connection:
        connection.sendall(opening.encode())

        def hung_up():
            try:
                received.extend(data := connection.recv(9000))
            except TimeoutError:
                connection.sendall(trickle.encode())
                return False
            except ConnectionError:
                return True
            return not data

        wait_until(hung_up)
    assert received[:12] == answer


def test_a_slow_upload_that_goes_on_and_a_long_poll_are_left_alone(ours, gpu, monkeypatch):
    monkeypatch.setattr(timeouts, "SENDING_SECONDS", 1.0)

    def slowly():
        yield json.dumps({"task": "t", "resource": gpu}).encode()
        for _ in range(6):
            yield b" " * 10_000
            time.sleep(0.2)

    headers = {"content-type": "application/json"}
    id = ours.http.post("/v1/jobs", content=slowly(), headers=headers).json()["id"]
    assert ok(ours.http.get(f"/v1/jobs/{id}?wait_seconds=1.2"))["status"] == "queued"


def test_a_caller_who_does_not_read_is_hung_up_on(site, ours, add_large, monkeypatch):
    monkeypatch.setattr(timeouts, "READING_SECONDS", 0.1)
    add_large(9)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", urlsplit(site.url).port))
        request = (
            f"GET /v1/queue HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {ours.secret}\r\n\r\n"
        )
        connection.sendall(request.encode())
        assert connection.recv(12) == b"HTTP/1.1 200"

        def is_reset():
            try:
                connection.sendall(b"\r\n")
            except ConnectionError:
                return True

        monkeypatch.setattr(timeouts, "SENDING_SECONDS", 600)
        wait_until(is_reset)
