import pytest

from coordinator import Coordinator
from tests.operations.conftest import cli, dsn_as, kernel  # noqa: F401
from tests.worker.conftest import working  # noqa: F401


@pytest.fixture
def co(dsn):
    with Coordinator(dsn) as co:
        yield co
