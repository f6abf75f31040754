"""One database and one server for all of these tests. Each test has a workspace of its own."""

from contextlib import contextmanager
from importlib.util import find_spec

import psycopg
import pytest
from psycopg.rows import namedtuple_row

from tests.protocol.world import World
from tests.support import pooling, wait_until
from tests.support.clock import Clock
from tests.support.server import database

# `make test` does not install it, and `make test-slow` does.
collect_ignore = [] if find_spec("schemathesis") else ["test_fuzzing.py"]


@contextmanager
def installation(server_dsn, template):
    from coordinator.service import app
    from coordinator.service.backend import Backend
    from tests.support.service import run_service

    with (
        database(server_dsn, template) as dsn,
        psycopg.connect(pooling.direct(dsn), autocommit=True, row_factory=namedtuple_row) as sql,
        pytest.MonkeyPatch.context() as patch,
    ):
        clock = Clock(sql)
        sql.execute("set search_path = coordinator")
        patch.setattr(app, "BACKGROUND_TASKS", [Backend.listen])  # the tests say when sweeps happen
        with run_service(dsn) as service:
            patch.undo()
            wait_until(lambda: service.backend.listener.listening)
            yield service, sql, clock


@pytest.fixture(scope="package")
def shared(server_dsn, template):
    with installation(server_dsn, template) as parts:
        yield parts


@pytest.fixture
def lone_world(server_dsn, template):
    """For a test that may change anything in the database."""
    with installation(server_dsn, template) as parts, World(*parts) as world:
        yield world


@pytest.fixture
def world(shared):
    with World(*shared) as world:
        yield world
