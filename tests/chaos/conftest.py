"""A primary with the resource `gpu`, and its standby."""

import pytest

from coordinator.db.schema import migration
from tests.support.replication import Pair, ask


def new_pair(folder, *, synchronous):
    pair = Pair(folder, synchronous=synchronous)
    migration.upgrade(pair.primary.dsn)
    ask(pair.primary.dsn, "select coordinator.register_resource('gpu', capacity => 1)")
    pair.add_standby()
    return pair


@pytest.fixture
def synchronous(open_folder):
    return new_pair(open_folder, synchronous=True)


@pytest.fixture
def asynchronous(open_folder):
    return new_pair(open_folder, synchronous=False)
