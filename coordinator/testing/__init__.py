"""For applications' own tests. Put `pytest_plugins = ["coordinator.testing"]` in conftest.py."""

from importlib.util import find_spec

from coordinator.testing.clock import Clock
from coordinator.testing.runs import Unfinished
from coordinator.testing.sandbox import Sandbox

__all__ = ["Clock", "Sandbox", "Unfinished"]

if find_spec("pytest"):  # which is no dependency of ours: a Sandbox serves any test runner
    from coordinator.testing.fixtures import coordinator_dsn, coordinator_sandbox

    __all__ += ["coordinator_dsn", "coordinator_sandbox"]
