import pytest

from coordinator import Coordinator
from tests.trees.kernel import Kernel


@pytest.fixture
def co(dsn):
    with Coordinator(dsn) as co:
        co.register_resource("one", capacity=1)
        co.register_resource("other", capacity=2)
        yield co


@pytest.fixture
def kernel(co, sql):
    return Kernel(sql)
