"""Renews all of a process's leases in one call, and says when one is lost."""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from typing import Literal

from coordinator.client.background import Background
from coordinator.db.operations import Call, Row
from coordinator.db.transport import Pool
from coordinator.db.waiting import Alarm, Flag
from coordinator.errors import CoordinatorError

log = logging.getLogger("coordinator")

# Shares of the lease time. A holder gives up a little early, so that it has stopped by the time
# the database could give the slot away.
_RENEW_AFTER = 1 / 3
_TRUST_FOR = 0.9
_LAST_MARGIN_SECONDS = 0.5  # at most, before a lease's last moment: it is known long in advance
_REMEMBERED_CANCELS = 1024
_RETRY_SECONDS = 0.5

StopReason = Literal["cancelled", "preempted", "gang", "timeout"]


class HeldLease:
    """A lease as the renewer sees it. `since` is when the call that granted it started.

    The hooks run on the renewer's thread, and must not block.
    """

    __slots__ = ("_lost", "deadline", "id", "renew_at", "stop_at", "stop_reason", "token", "ttl")

    def __init__(self, id: int, token: int, ttl: float, since: float) -> None:
        self.id = id
        self.token = token
        self.ttl = ttl
        self.deadline = since + ttl * _TRUST_FOR
        """The `time.monotonic()` up to which the lease is surely held."""
        self.renew_at = since + ttl * _RENEW_AFTER
        self.stop_at = math.inf
        """When a ticket reaches its time limit."""
        self.stop_reason: StopReason | None = None
        self._lost = False

    @property
    def lost(self) -> bool:
        # Reads the clock itself: after a freeze, the holder may run before the renewer does.
        return self._lost or time.monotonic() >= self.deadline

    def on_lost(self) -> None:
        """The lease is gone, or could not be renewed in time."""

    def on_stop(self) -> None:
        """The holder was asked to stop, or has a new `stop_reason`."""

    def extend(self, since: float, renewal: Row) -> None:
        """A lease time that shrinks is what is left of a time limit, and no renewal adds to it."""
        left = (renewal["details"] or {}).get("lease_ttl", self.ttl)
        margin = left * (1 - _TRUST_FOR)
        if left < self.ttl:
            margin = min(margin, _LAST_MARGIN_SECONDS)
        self.ttl = max(self.ttl, left)
        self.deadline = since + left - margin
        self.renew_at = since + self.ttl * _RENEW_AFTER


def stop_reason_in(renewal: Row) -> StopReason | None:
    if not renewal["cancel_requested"]:
        return None
    return (renewal["details"] or {}).get("stop") or "cancelled"


class Renewer:
    """`add` and `discard` take no lock, and wake nobody unless a renewal is brought forward."""

    def __init__(self, background: Background, pool: Pool, timeout: float) -> None:
        self.problem: str | None = None
        self.losses = 0
        self._background = background
        self._pool = pool
        self._timeout = timeout
        self._held: set[HeldLease] = set()
        self._renewal = Alarm()
        self._expiry = Alarm()
        self._running = False
        self._closed = False
        self._cancels: OrderedDict[int, None] = OrderedDict()
        self._works = False  # whether the last call was answered
        self._probe_at = math.inf  # when to make a call although no lease is due
        self._watchers: set[Flag] = set()

    def __len__(self) -> int:
        return len(self._held)

    def holds(self, id: int) -> bool:
        return any(held.id == id for held in self._held.copy())

    def add(self, held: HeldLease) -> None:
        self._held.add(held)
        if held.id in self._cancels:
            held.renew_at = 0.0
        self._renewal.set(held.renew_at)
        self._expiry.set(min(held.deadline, held.stop_at))
        if not self._running:
            self._start()
        if self._closed:
            self._lose(held)

    def can_renew(self, changed: Flag) -> bool:
        """Whether renewal is known to work. If not, it is tried. `changed` is set on any change."""
        self._watchers.add(changed)
        if not self._works and self._probe_at == math.inf:
            self._probe_at = 0.0
            self._renewal.set(0.0)
            self._start()
        return self._works

    def unwatch(self, changed: Flag) -> None:
        self._watchers.discard(changed)

    def discard(self, held: HeldLease) -> None:
        self._held.discard(held)

    def renew_now(self, id: int | None = None) -> None:
        """Ask about one lease, or all, at once: that is how a cancellation is confirmed."""
        if id is not None:
            # The notification can overtake the reply that grants the lease.
            self._cancels[id] = None
            if len(self._cancels) > _REMEMBERED_CANCELS:
                self._cancels.popitem(last=False)
        for held in self._held.copy():
            if id is None or held.id == id:
                held.renew_at = 0.0
        self._renewal.set(0.0)

    def close(self) -> None:
        """Nothing will renew what is still held, so tell the holders."""
        self._closed = True
        for held in self._held.copy():
            self._lose(held)

    def _start(self) -> None:
        self._background.keep_running(self._renew_forever)
        self._background.keep_running(self._expire_forever)
        self._running = True

    async def _renew_forever(self) -> None:
        while True:
            now = time.monotonic()
            # Those that are due soon go along, so that renewals gather into one call.
            due = [h for h in self._held.copy() if h.renew_at - h.ttl / 6 <= now and not h.lost]
            if due or self._probe_at <= now:
                await self._renew(due)
            live = (h.renew_at for h in self._held.copy() if not h.lost)
            self._renewal.set(min(self._probe_at, min(live, default=math.inf)))
            await self._renewal.wait()

    async def _renew(self, due: list[HeldLease]) -> None:
        started, shortest = time.monotonic(), min((h.ttl for h in due), default=math.inf)
        again = min(shortest / 20, _RETRY_SECONDS)
        for held in due:
            held.renew_at = math.inf
        try:
            rows = await self._pool.arun(
                Call(
                    "renew_many",
                    {"ids": [held.id for held in due], "tokens": [held.token for held in due]},
                    retry_for=0,
                    # Short enough to leave time for a second try on a new connection.
                    timeout=min(self._timeout, max(shortest / 4, 0.5)),
                )
            )
        except CoordinatorError as error:
            if self.problem is None:
                log.warning(
                    "cannot renew leases (%d are due), and will keep trying: %s", len(due), error
                )
            self.problem, rows = str(error), []
        else:
            self.problem = None
        self._set_working(works=self.problem is None)

        answers = {(row["id"], row["token"]): row for row in rows}
        for held in due:
            row = answers.get((held.id, held.token))
            asked_again = held.renew_at == 0.0
            if row is None or row["status"] == "busy":
                held.renew_at = time.monotonic() + again
            elif row["status"] != "renewed" or held.lost:
                self._lose(held)
            else:
                held.extend(started, row)
                self._expiry.set(held.deadline)
                if reason := stop_reason_in(row):
                    self._stop(held, reason)
                if asked_again:
                    held.renew_at = 0.0

    def _set_working(self, *, works: bool) -> None:
        changed, self._works = works != self._works, works
        watchers = self._watchers.copy()
        self._probe_at = time.monotonic() + _RETRY_SECONDS if watchers and not works else math.inf
        if changed:
            for flag in watchers:
                flag.set()

    async def _expire_forever(self) -> None:
        """Apart from renewal, so that a call that hangs cannot hide a loss."""
        while True:
            for held in self._held.copy():
                if held.lost:
                    self._lose(held)
                    continue
                if held.stop_at <= time.monotonic():
                    held.stop_at = math.inf
                    self._stop(held, held.stop_reason or "timeout")
                self._expiry.set(min(held.deadline, held.stop_at))
            await self._expiry.wait()
            await asyncio.sleep(0)

    def _lose(self, held: HeldLease) -> None:
        try:
            self._held.remove(held)
        except KeyError:
            return  # its holder has let go meanwhile
        held._lost = True
        self.losses += 1
        try:
            held.on_lost()
        except Exception:
            log.exception("the callback for lost lease %d failed", held.id)

    def _stop(self, held: HeldLease, reason: StopReason) -> None:
        if held in self._held and held.stop_reason != reason:
            held.stop_reason = reason
            try:
                held.on_stop()
            except Exception:
                log.exception("the callback for stopped lease %d failed", held.id)
