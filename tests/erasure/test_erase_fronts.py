"""Erasure from SQL, async Python, the command line and HTTP, and who may do it."""

import asyncio
import os
import pty

import pytest

from coordinator import AsyncCoordinator, Coordinator, NotAuthorized, UnknownRequest
from tests.erasure.marked import Marked, places
from tests.kernel.calls import refused


@pytest.fixture
def acme(kernel):
    acme = Marked(kernel, "acme", "MARKER")
    kernel.release(*acme.start("done"), result=acme.text)
    acme.enqueue("waits")
    return acme


@pytest.mark.parametrize("level", ["reader", "worker", "admin"])
def test_in_sql_only_an_admin_may(acme, kernel, connect, dsn_as, level):
    conn = connect(dsn_as(level))
    call = "call coordinator.run_erasure(tenant => 'acme')"
    if level == "admin":
        assert conn.execute(call).fetchone() == (2, 1, 0, [])
        assert places(kernel, "MARKER") == set()
    else:
        for statement in (call, "select coordinator.erase('acme')"):
            with refused("42501"):
                conn.execute(statement)


def test_an_old_snapshot_is_refused(acme, kernel):
    with refused("22023", "read committed"):
        kernel.begin("repeatable read").erase("acme")


def test_async(acme, kernel, dsn):
    async def erase():
        async with AsyncCoordinator(dsn) as co:
            return await co.erase(tenant="acme")

    assert asyncio.run(erase()).requests == 2
    assert places(kernel, "MARKER") == set()


def test_over_http_it_takes_an_operator_who_stays_in_its_workspace(acme, kernel, service):
    other = Marked(kernel, "other", "NEIGHBOUR")
    theirs, batch = other.enqueue("waits"), other.batch()
    started = kernel.erase("other").erasure

    def connected(kind, workspace=None, **settings):
        return Coordinator(service.url, token=service.token(kind, workspace, **settings))

    for co in (connected("client", "acme"), connected("operator", role="admin-observer")):
        with co, pytest.raises(NotAuthorized):
            co.erase(tenant="acme")
    with connected("operator", "acme") as co:
        with pytest.raises(NotAuthorized, match="its own tenant"):
            co.erase(tenant="other")
        with pytest.raises(UnknownRequest):
            co.erase(ids=[theirs])
        with pytest.raises(ValueError, match="unknown batch"):
            co.erase(batch=batch)
        raw = service.client(service.token("operator", "acme"))
        arguments = {"erasure": started, "within": "other"}
        answer = raw.post("/v1/sql/functions/erase", json={"arguments": arguments})
        assert "there is no erasure" in answer.text
        assert co.erase(tenant="acme").requests == 2
    assert places(kernel, "MARKER") == set() and theirs in kernel.waiting()
    with connected("operator") as co:
        co.erase(tenant="other")
    assert places(kernel, "NEIGHBOUR") == set()
    assert all(kernel.column("select actor from coordinator.changes where kind = 'erasure'"))


def test_the_command(acme, kernel, cli):
    assert "give --yes" in cli.refuses("erase", "--tenant=acme", status=2)
    assert "either" in cli.refuses("erase", "--tenant=acme", "--tenant=other", "--yes", status=2)
    assert cli("erase", "--tenant=acme", "--dry-run").stdout == (
        "Would erase 2 requests of tenant acme. "
        "It would first cancel the 1 still waiting or running.\n"
    )
    assert cli("erase", 1, "--yes").stdout == "Erased 1 request.\n"
    assert "erased" in cli("history").stdout
    assert "has been erased" in cli.refuses("logs", 1)
    running = acme.start("runs")
    done = cli("erase", "--tenant=acme", "--yes", "--wait=0", status=1)
    assert f"still running: {running[0]}." in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "status"), [(b"\n", 1), (b"y\n", 0)])
def test_on_a_terminal_it_asks(acme, kernel, cli, answer, status):
    ours, theirs = pty.openpty()
    try:
        os.write(ours, answer)
        asked = cli("erase", "--tenant=acme", status=status, stdin=theirs).stderr
    finally:
        os.close(ours), os.close(theirs)
    assert "Would erase 2 requests of tenant acme." in asked
    assert bool(places(kernel, "MARKER")) == bool(status)
