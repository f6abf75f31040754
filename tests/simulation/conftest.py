import contextlib

import pytest

from coordinator import Coordinator
from coordinator.simulation import study
from coordinator.simulation.scratch import scratch_server
from tests.cli.conftest import cli  # noqa: F401
from tests.operations.conftest import dsn_as, kernel  # noqa: F401
from tests.simulation.past import Past


@pytest.fixture(scope="package")
def scratch():
    with scratch_server() as scratch:
        yield scratch


@pytest.fixture
def one_server(scratch, monkeypatch):
    """A study starts a server of its own, which takes a second."""
    monkeypatch.setattr(study, "scratch_server", lambda: contextlib.nullcontext(scratch))


@pytest.fixture
def co(dsn, one_server):
    with Coordinator(dsn) as co:
        yield co


@pytest.fixture
def past(kernel, clock):  # noqa: F811
    return Past(kernel, clock)
