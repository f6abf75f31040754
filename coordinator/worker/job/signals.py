"""One attempt's waits for signals."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import sha256
from typing import Any

from coordinator.client.options import Duration, as_name
from coordinator.client.plans import Plan, one
from coordinator.db.payloads import restore_payload
from coordinator.durations import duration
from coordinator.errors import SignalTimeout
from coordinator.worker.job.attempt import Attempt
from coordinator.worker.job.tree import Tree, as_interval

_step: ContextVar[str] = ContextVar("step", default="")


@contextmanager
def within_step(name: str) -> Iterator[None]:
    """A replay skips the steps that are recorded, so each step counts its own waits."""
    token = _step.set(name)
    try:
        yield
    finally:
        _step.reset(token)


class Signals:
    def __init__(self, attempt: Attempt) -> None:
        self._tree = Tree(attempt)
        self._waits: Counter[tuple[str, str]] = Counter()

    def wait_for(self, name: str, timeout: Duration | None) -> Plan[Any]:
        step = _step.get()
        self._waits[step, as_name("the signal's name", name)] += 1
        key = f"{sha256(step.encode()).hexdigest()[:16]}/{self._waits[step, name]:09}"
        limit = None if timeout is None else as_interval("timeout", timeout)
        answer = yield from one(
            self._tree.call("wait_for_signal", name=name, timeout=limit, key=key)
        )
        if answer["status"] == "timeout":
            waited = duration(answer["details"]["timeout"])
            raise SignalTimeout(f"the signal {name!r} did not come within {waited}")
        self._tree.suspend_unless_ready(answer)
        return restore_payload(answer["details"], "payload")["payload"]
