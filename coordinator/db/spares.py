"""Sharing a client's open connections among its lanes, while the server grants no new one.

A role may be at its connection limit, or its password may have changed. Without this, the lane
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
from collections.abc import Iterator
from typing import TYPE_CHECKING

import psycopg

from coordinator.db.connection import Connection
from coordinator.db.waiting import Flag

if TYPE_CHECKING:
    from coordinator.db.database import Database
    from coordinator.db.lane import DatabaseLane

log = logging.getLogger("coordinator")

_WAIT_SECONDS = 0.15  # for a busy connection; short, since in an outage it delays the next try
_ASK_AGAIN_SECONDS = 2.0
_WARN_AGAIN_SECONDS = 600.0
# In an outage the others' connections are dead too, and a call sent on one would be in doubt.
_PROOF = (b"select", list[bytes]())
_PROOF_SILENCE = 1.0


class _Request:
    def __init__(self) -> None:
        self.answered = Flag()
        self.connection: Connection | None = None


class Spares:
    """A connection that is taken belongs to its new lane, until another takes it in turn."""

    def __init__(self) -> None:
        self.waiting: deque[_Request] = deque()
        self._lanes: weakref.WeakSet[DatabaseLane] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._refused_at = self._warned_at = -math.inf

    @property
    def scarce(self) -> bool:
        """Whether a new connection was refused too recently to ask again."""
        return time.monotonic() < self._refused_at + _ASK_AGAIN_SECONDS

    def add(self, lane: "DatabaseLane") -> None:
        with self._lock:
            self._lanes.add(lane)

    def taken_after(self, refusal: Exception) -> None:
        self._refused_at = now = time.monotonic()
        if now > self._warned_at + _WARN_AGAIN_SECONDS:
            self._warned_at = now
            log.warning("making do with the connections that are open: %s", refusal)

    def take(self) -> Connection | None:
        with self._asking() as request:
            request.answered.wait(_WAIT_SECONDS)
        if request.connection:
            with contextlib.suppress(psycopg.Error):
                request.connection.run(_PROOF, _PROOF_SILENCE)
                return request.connection
            request.connection.close()
        return None

    async def atake(self) -> Connection | None:
        with self._asking() as request:
            await request.answered.await_set(_WAIT_SECONDS)
        if request.connection:
            with contextlib.suppress(psycopg.Error):
                await request.connection.arun(_PROOF, _PROOF_SILENCE)
                return request.connection
            request.connection.close()
        return None

    def give(self, connection: Connection) -> bool:
        """Offer a connection whose call has ended. Returns whether someone took it."""
        with self._lock:
            if not self.waiting:
                return False
            request = self.waiting.popleft()
            request.connection = connection
        request.answered.set()
        return True

    @contextlib.contextmanager
    def _asking(self) -> Iterator[_Request]:
        request = _Request()
        try:
            with self._lock:
                self.waiting.append(request)
                lanes = list(self._lanes)
            if not sum(lane.offer_idle_connections() for lane in lanes):
                request.answered.set()  # none is open, so none will come
            yield request
        except BaseException:
            self._withdraw(request)
            if request.connection:
                request.connection.close()
            raise
        self._withdraw(request)

    def _withdraw(self, request: _Request) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self.waiting.remove(request)


_of_database: "weakref.WeakKeyDictionary[Database, Spares]" = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_of_database.clear)  # their locks may be held for ever


def spares_of(database: "Database") -> Spares:
    return _of_database.setdefault(database, Spares())
