import os
import time

import pytest


def wait_until(predicate, timeout=30.0, *, interval=0.02):
    """Poll until the predicate returns something true, and return that."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            pytest.fail(f"still {value!r} after {timeout} s")
        time.sleep(interval)
    return value


def missing(reason):
    """Skip a test for want of something on this machine. In CI that is a failure."""
    __tracebackhide__ = True
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
