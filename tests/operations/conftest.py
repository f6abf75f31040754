import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.db.conftest import new_role  # noqa: F401
from tests.kernel.calls import Kernel
from tests.support import pooling


@pytest.fixture
def kernel(dsn):
    kernel = Kernel(dsn)
    yield kernel
    kernel.conn.close()


@pytest.fixture
def dsn_as(dsn):
    return lambda level: pooling.with_setting(dsn, "role", f"coordinator_{level}")
