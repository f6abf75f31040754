"""Whether tests are running, and in which database and transaction."""

import sys
import weakref
from typing import Any

from django.db import connections

from coordinator.django.conf import config
from coordinator.errors import ConfigurationError

real_names: dict[str, Any] = {}
"""Each alias's NAME as the settings give it."""
connected: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""Django's connections that were opened during tests, by any thread."""


def testing() -> bool:
    # pytest imports the tests before it sets up Django's test environment.
    if "pytest_django.plugin" in sys.modules:
        return True
    utils = sys.modules.get("django.test.utils")
    return hasattr(getattr(utils, "_TestState", None), "saved_data")


def is_test_database(alias: str) -> bool:
    now = connections.settings[alias]
    return bool(now["NAME"]) and (
        now["NAME"] != real_names.get(alias, now["NAME"]) or now["NAME"] == now["TEST"]["NAME"]
    )


def require_test_database() -> None:
    if not is_test_database(alias := config().alias):
        raise ConfigurationError(
            f"tests are running, and DATABASES[{alias!r}] is not a test database now: "
            "use coordinator in a TestCase or under the django_db mark, and not on import. "
            "If the tests are meant to use this very database, give it as TEST['NAME'] too"
        )


def holds_test(wrapper: Any) -> bool:
    return any(block._from_testcase for block in wrapper.atomic_blocks[:])


def test_transactions() -> dict[str, Any]:
    """By alias, the connections on which a TestCase has its transaction open."""
    return {each.alias: each for each in connected.copy() if holds_test(each)}


def test_transaction() -> Any:
    """The one of them that has our schema, or None."""
    return test_transactions().get(config().alias)
