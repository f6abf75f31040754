"""One attempt's calls as part of a tree of jobs, and its suspension when it must wait."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

from coordinator.client.options import Duration, as_name, seconds
from coordinator.client.plans import Plan, one
from coordinator.db.operations import Call, Row
from coordinator.errors import TreeRefused
from coordinator.worker.job.attempt import Attempt
from coordinator.worker.job.outcomes import Outcome

SUSPENDED = Outcome("suspended")
_LONGEST_SLEEP = 1e10  # past the database's limit, and within a timedelta's


def as_interval(name: str, length: Duration) -> timedelta:
    return timedelta(seconds=min(max(seconds(name, length), -1), _LONGEST_SLEEP))


class Suspended(BaseException):
    """Unwinds a handler that must wait. It is no `Exception`, so that handlers let it pass."""


class Tree:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self._used_keys: set[tuple[str, str]] = set()

    def charge(self, key: str | None, amounts: Mapping[str, float]) -> Call:
        reservation = uuid4().hex if key is None else as_name("key", key)
        return self.call("charge_tree", reservation=reservation, charges=amounts)

    def sleep(self, name: str, until: Duration | datetime) -> Plan[None]:
        self.use_once("sleep", name)
        if isinstance(until, datetime):
            call = self.call("sleep", key=name, until=until)
        else:
            call = self.call("sleep", key=name, duration=as_interval("until", until))
        self.suspend_unless_ready((yield from one(call)))

    def suspend_unless_ready(self, answer: Row) -> None:
        if answer["status"] != "ready":
            # As a reason to stop, it is the outcome even if the handler swallows the exception.
            self.attempt.stopped = self.attempt.stopped or SUSPENDED
            self.attempt.saw_stop = True
            raise Suspended

    def call(self, function: str, **arguments: Any) -> Call:
        return Call(function, self.attempt.lease_args | arguments, timeout=120)

    def use_once(self, kind: str, key: str) -> None:
        """A second use in one run would be taken for a replay of the first, and skipped."""
        if (kind, as_name("key", key)) in self._used_keys:
            raise TreeRefused(
                f"this job has already used the {kind} key {key!r}: give each its own"
            )
        self._used_keys.add((kind, key))
