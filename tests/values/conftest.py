import pytest

from coordinator import Coordinator


@pytest.fixture
def co(dsn):
    with Coordinator(dsn) as co:
        yield co
