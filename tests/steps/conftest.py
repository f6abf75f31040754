import pytest

from coordinator import Coordinator
from coordinator.db.postgres import pool as lane


@pytest.fixture
def co(dsn):
    with Coordinator(dsn) as co:
        yield co


@pytest.fixture
def hold(sql):
    """Gives the (id, token) of a new lease, as a running job would have."""
    sql.execute("select coordinator.register_resource('many', capacity => 100)")

    def hold(tenant=None):
        query = "select id, token from coordinator.acquire('many', tenant => %s)"
        return tuple(sql.execute(query, [tenant]).fetchone())

    return hold


@pytest.fixture
def calls(co, monkeypatch):
    """The SQL functions that the client calls."""
    seen, render = [], lane.render
    monkeypatch.setattr(
        lane, "render", lambda s, op: seen.append(getattr(op, "function", None)) or render(s, op)
    )
    return seen
