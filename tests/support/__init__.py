"""Helpers that tests import. Fixtures are in tests/conftest.py."""

from tests.support.waiting import missing, wait_until

__all__ = ["missing", "wait_until"]
