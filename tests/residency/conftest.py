import pytest

from tests.residency.fleet import Fleet
from tests.support.waiting import missing


@pytest.fixture
def fleet(sql, clock):
    """Hosts and tickets driven through SQL alone, on a frozen clock."""
    return Fleet(sql, clock)


@pytest.fixture(scope="module")
def setup():
    """Where the real runtimes are installed."""
    from tests.support import inference_setup

    if not inference_setup.DONE.exists():
        missing("the runtimes are not installed: use `make test-inference`")
    return inference_setup
