import pytest

from tests.placement.lab import Lab


@pytest.fixture
def lab(sql, clock):
    lab = Lab(sql, clock)
    yield lab
    actions = lab.call("recover").actions
    assert [action for action in actions if action["action"] != "interrupted"] == []
