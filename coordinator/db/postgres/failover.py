"""Noticing that a standby has been promoted, though the old primary says nothing.

A promotion starts a later timeline of the same cluster. Only that ends a connection early: a slow
call, a second route to one server and an unrelated server that takes writes end nothing.
"""

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from threading import Thread, current_thread
from typing import Any, NamedTuple

import psycopg

from coordinator.db.postgres.connection import Connection, open_connection
from coordinator.db.waiting import Flag

log = logging.getLogger("coordinator")

Settings = dict[str, Any]

_POLL_EVERY = 0.2
# Polling goes on this long after the last overdue answer, so that a slow primary does not have
# every client connect to its standbys over and over.
_POLL_FOR = 2.0
_POLL_TIMEOUT = 2.0

# The name of a WAL file starts with its timeline. pg_control's lags until the next checkpoint.
_TIMELINE = b"""
    select (pg_catalog.pg_control_system()).system_identifier as cluster,
           pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()) as wal_file
    where pg_catalog.current_setting('transaction_read_only') = 'off'
"""


class Timeline(NamedTuple):
    cluster: int
    number: int


def timeline_of(connection: Connection, timeout: float) -> Timeline | None:
    """None if the server takes no writes, or will not tell."""
    try:
        rows = connection.run((_TIMELINE, []), timeout)
    except psycopg.Error:
        if not connection.usable:
            raise
        return None
    return Timeline(rows[0]["cluster"], int(rows[0]["wal_file"][:8], 16)) if rows else None


class FailoverWatch:
    """What one client knows of who is primary. Takes no lock, which a fork could leave held."""

    def __init__(self) -> None:
        self._failed_over: dict[Timeline, Flag] = {}
        self._last_seen_on: dict[str, Flag] = {}
        self._pollers: dict[tuple[int, str], Thread] = {}
        self._poll_until = 0.0

    def was_replaced(self, host: Settings) -> bool:
        """Whether the host, when last seen as a primary, was on a timeline that is now over."""
        failed_over = self._last_seen_on.get(_address(host))
        return failed_over is not None and failed_over.is_set

    def follow(
        self, connection: Connection, host: Settings, timeline: Timeline, others: Sequence[Settings]
    ) -> None:
        """Whenever an answer is overdue, ask the other hosts whether one has taken over."""
        connection.failed_over = self._seen(host, timeline)
        connection.on_overdue = lambda: self._start_polling(others)

    def _seen(self, host: Settings, timeline: Timeline) -> Flag:
        for known in list(self._failed_over):
            earlier = known.cluster == timeline.cluster and known.number < timeline.number
            if earlier and (failed_over := self._failed_over.pop(known, None)):
                log.warning("failover: %s is now the primary", _address(host))
                failed_over.set()
        own = self._last_seen_on[_address(host)] = self._failed_over.setdefault(timeline, Flag())
        return own

    def _start_polling(self, hosts: Sequence[Settings]) -> None:
        self._poll_until = time.monotonic() + _POLL_FOR
        for host in hosts:
            key = os.getpid(), _address(host)  # a forked child has none of its parent's threads
            if key not in self._pollers:
                poller = Thread(target=self._poll, args=[host, key], daemon=True)
                poller.name = "coordinator-failover"
                with contextlib.suppress(RuntimeError):  # a lack of threads must fail no call
                    poller.start()

    def _poll(self, host: Settings, key: tuple[int, str]) -> None:
        if self._pollers.setdefault(key, current_thread()) is not current_thread():
            return
        connection = None
        try:
            while time.monotonic() < self._poll_until:
                with contextlib.suppress(psycopg.Error):
                    if not (connection and connection.usable):
                        connection = open_connection(host | {"target_session_attrs": "any"})
                    if timeline := timeline_of(connection, _POLL_TIMEOUT):
                        self._seen(host, timeline)
                time.sleep(_POLL_EVERY)
        finally:
            del self._pollers[key]
            if connection:
                connection.close()


def _address(host: Settings) -> str:
    name, port = host.get("hostaddr") or host.get("host") or "the local host", host.get("port")
    return f"{name} port {port}" if port else str(name)
