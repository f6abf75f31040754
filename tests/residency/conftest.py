import pytest

from tests.residency.fleet import Fleet


@pytest.fixture
def fleet(sql, clock):
    """Hosts and tickets driven through SQL alone, on a frozen clock."""
    return Fleet(sql, clock)
