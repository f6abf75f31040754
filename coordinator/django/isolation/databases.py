"""The life of a test database: prepared by `migrate`, flushed, copied, and destroyed."""

import functools
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from django.db import connections

from coordinator.db.postgres.statements import quote
from coordinator.django.conf import config
from coordinator.django.isolation import detection, pool

_BASELINE = Path(__file__).with_name("baseline.sql")
_NAMES = "COORDINATOR_DJANGO_TEST_DATABASES"
_RESET_IF_PREPARED = """
    do $$ begin if to_regproc('_test_reset') is not null then perform _test_reset(); end if; end $$
"""
_RLOCK = type(threading.RLock())


def note_names() -> None:
    """As Django starts. A process that a test has started goes to that test's databases."""
    for alias in connections:
        detection.real_names.setdefault(alias, connections.settings[alias]["NAME"])
    for alias, (real, name) in json.loads(os.environ.get(_NAMES, "{}")).items():
        if alias in connections and connections.settings[alias]["NAME"] == real:
            connections.settings[alias]["NAME"] = name


def publish_names() -> None:
    """An alias that the tests do not use gets the name that it would have, and so fails."""
    names = {}
    for alias, real in detection.real_names.items():
        if alias in connections and isinstance(real, str):
            name = connections.settings[alias]["NAME"]
            names[alias] = real, name if detection.is_test_database(alias) else f"test_{real}"
    os.environ[_NAMES] = json.dumps(names)


def enter_tests_in_child() -> None:
    """So that a handler's own process, too, sends no real mail."""
    if _NAMES in os.environ and not detection.testing():
        from django.test.utils import setup_test_environment

        setup_test_environment(debug=False)


def on_connection(connection: Any, **_: Any) -> None:
    if not detection.testing():
        return
    first_time = connection not in detection.connected
    detection.connected.add(connection)
    if connection.vendor == "postgresql" and not isinstance(connection.connection.lock, _RLOCK):
        # psycopg takes it for each statement. Ours must hold it from a savepoint to its release.
        connection.connection.lock = threading.RLock()
    if connection.alias != config().alias:
        return
    if detection.is_test_database(connection.alias):
        publish_names()
    if first_time:
        # Django has no signal for these. `post_migrate` follows only some flushes.
        _extend(connection.ops, "execute_sql_flush", after=reset)
        _extend(connection.creation, "clone_test_db", before=_disconnect)
        _extend(connection.creation, "destroy_test_db", before=_leave)


def run_in_schema(*statements: str) -> None:
    wrapper = connections[config().alias]
    path = quote(config().schema)
    with wrapper.cursor() as cursor:
        cursor.execute("select current_setting('search_path')")
        restore = wrapper.ops.compose_sql(
            "select set_config('search_path', %s, true)", cursor.fetchone()
        )
        # One message is one transaction, unless it is a part of the test's.
        cursor.execute(";\n".join([f"set local search_path = {path}", *statements, restore]))


def install_helpers() -> None:
    from coordinator.testing.runs import HELPERS  # which would load pytest outside of tests

    run_in_schema(HELPERS.read_text(), _BASELINE.read_text())


def keep_baseline() -> None:
    run_in_schema("select _test_keep_baseline()")
    pool.close_idle()


def reset() -> None:
    if detection.is_test_database(config().alias):
        run_in_schema(_RESET_IF_PREPARED)
    pool.close_idle()


def _disconnect() -> None:
    """PostgreSQL neither copies nor drops a database that has sessions, such as handlers'."""
    pool.close_idle()
    own = connections[config().alias]
    for wrapper in detection.connected.copy():
        if wrapper is not own and wrapper.vendor == "postgresql":
            wrapper.inc_thread_sharing()
            wrapper.close()
            wrapper.dec_thread_sharing()


def _leave() -> None:
    _disconnect()
    os.environ.pop(_NAMES, None)


def _extend(
    owner: object,
    name: str,
    before: Callable[[], None] = lambda: None,
    after: Callable[[], None] = lambda: None,
) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def extended(*args: Any, **kwargs: Any) -> Any:
        before()
        result = method(*args, **kwargs)
        after()
        return result

    setattr(owner, name, extended)
