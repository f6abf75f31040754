import pytest
from psycopg.conninfo import make_conninfo

from tests.cli.conftest import cli  # noqa: F401
from tests.db.conftest import new_role  # noqa: F401
from tests.kernel.calls import Kernel


@pytest.fixture
def kernel(dsn):
    kernel = Kernel(dsn)
    yield kernel
    kernel.conn.close()


@pytest.fixture
def dsn_as(dsn):
    return lambda level: make_conninfo(dsn, options=f"-c role=coordinator_{level}")
