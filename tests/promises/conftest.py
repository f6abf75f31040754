import pytest

from tests.kernel.calls import Kernel


@pytest.fixture
def kernel(dsn):
    kernel = Kernel(dsn)
    with kernel.conn:
        yield kernel
