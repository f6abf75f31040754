"""Passes a client's open connections among its pools, while the server grants no new one.

A role may be at its connection limit, or its password may have changed. Without this, the pool
that came last, which may be the one that renews, could do nothing beside an idle connection.
"""

import contextlib
import logging
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Protocol

import psycopg

from coordinator.db.postgres.connection import PING, Connection
from coordinator.db.waiting import Flag
from coordinator.errors import DatabaseUnavailable

log = logging.getLogger("coordinator")

_WAIT_SECONDS = 0.15  # for a busy connection; short, since in an outage it delays the next try
_CONNECT_AGAIN_SECONDS = 2.0
_WARN_AGAIN_SECONDS = 600.0
_PING_TIMEOUT = 1.0


class Lender(Protocol):
    def lend_idle_connections(self) -> int:
        """Offer each to `Lending.give`. Returns how many connections it still has open."""


class _Borrower:
    def __init__(self) -> None:
        self.answered = Flag()
        self.connection: Connection | None = None


class Lending:
    """A borrowed connection belongs to its new pool, until another borrows it."""

    def __init__(self) -> None:
        self.waiting: deque[_Borrower] = deque()
        self._pools: weakref.WeakSet[Lender] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._refused_at = self._warned_at = -math.inf

    def add(self, pool: Lender) -> None:
        with self._lock:
            self._pools.add(pool)

    def connect_or_borrow(self, connect: Callable[[], Connection]) -> Connection:
        just_refused = time.monotonic() < self._refused_at + _CONNECT_AGAIN_SECONDS
        if just_refused and (borrowed := self._borrow()):
            return borrowed
        try:
            return connect()
        except DatabaseUnavailable as refusal:
            if not (borrowed := self._borrow()):
                raise
            self._refused_at = now = time.monotonic()
            if now > self._warned_at + _WARN_AGAIN_SECONDS:
                self._warned_at = now
                log.warning("making do with the connections that are open: %s", refusal)
            return borrowed

    def give(self, connection: Connection) -> bool:
        """Offer a connection whose call has ended. Returns whether someone took it."""
        with self._lock:
            if not self.waiting:
                return False
            borrower = self.waiting.popleft()
            borrower.connection = connection
        borrower.answered.set()
        return True

    def _borrow(self) -> Connection | None:
        borrower = _Borrower()
        try:
            with self._lock:
                self.waiting.append(borrower)
                pools = list(self._pools)
            if sum(pool.lend_idle_connections() for pool in pools):
                borrower.answered.wait(_WAIT_SECONDS)
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self.waiting.remove(borrower)
        if connection := borrower.connection:
            # In an outage it is dead too, and a call sent on it might or might not take effect.
            with contextlib.suppress(psycopg.Error):
                connection.run(PING, _PING_TIMEOUT)
                return connection
            connection.close()
        return None


_of_client: "weakref.WeakKeyDictionary[object, Lending]" = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_of_client.clear)  # their locks may be held for ever


def lending_of(client: object) -> Lending:
    return _of_client.setdefault(client, Lending())
