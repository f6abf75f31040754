"""The pytest fixtures, which `pytest_plugins = ["coordinator.testing"]` brings in."""

import os
from collections.abc import Iterator

import pytest

from coordinator.db.target import start_embedded
from coordinator.testing.sandbox import Sandbox


@pytest.fixture(scope="session")
def coordinator_dsn() -> str:
    """Where sandboxes are made: $COORDINATOR_TEST_DSN, else the embedded database.

    Never $COORDINATOR_DSN, which may be production's. Override this fixture to use another.
    """
    return os.environ.get("COORDINATOR_TEST_DSN") or start_embedded()


@pytest.fixture
def coordinator_sandbox(coordinator_dsn: str) -> Iterator[Sandbox]:
    """An installation for this test alone, with a clock that the test can move."""
    with Sandbox(coordinator_dsn) as sandbox:
        yield sandbox
