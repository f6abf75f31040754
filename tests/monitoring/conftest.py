from types import SimpleNamespace

import pytest

from tests.monitoring.busy import furnish
from tests.support import pooling
from tests.support.server import database
from tests.support.service import run_service


@pytest.fixture(scope="module")
def furnished(server_dsn, template, in_background):
    """A service with something on every page, shared by a module's tests."""
    with (
        database(server_dsn, template, in_background) as dsn,
        run_service(pooling.with_setting(dsn, "role", "coordinator_admin")) as service,
    ):
        ids = furnish(dsn, service)
        secret = service.token("operator")
        yield SimpleNamespace(
            dsn=dsn, service=service, ids=ids, secret=secret, http=service.client(secret)
        )
