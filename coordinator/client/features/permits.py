"""What the holder of a lease asks of its rates, and tells them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from uuid import uuid4

from coordinator.client.core import Core
from coordinator.client.features.budgets import Amounts
from coordinator.client.options import Duration, deadline_after, seconds
from coordinator.client.plans import Plan, one, sleep
from coordinator.db.operations import Call, Row
from coordinator.errors import LeaseLost, QueueTimeout
from coordinator.retry_after import RetryAfter, retry_after_text

_CHECK_SECONDS = 0.2  # how soon a caller that waits for a permit learns that it should stop
_ASK_AGAIN_SECONDS = 10.0  # and that an operator has cleared the hold


@dataclass(frozen=True, slots=True)
class Holder:
    """A lease or a running job."""

    core: Core
    id: int
    token: int
    resource: str
    tenant: str | None
    check: Callable[[], None]
    """Raises if the holder should stop."""

    def ask(self, function: str, **arguments: object) -> Plan[Row]:
        answer = yield from one(Call(function, {"id": self.id, "token": self.token, **arguments}))
        if answer["status"] == "lease_lost":
            raise LeaseLost(f"lease {self.id} on {self.resource!r} was lost")
        return answer


def take_permit(
    holder: Holder,
    cost: Amounts | None = None,
    *,
    resource: str | None = None,
    timeout: Duration | None = None,
) -> Plan[datetime]:
    """Wait until the rates allow one more call of this cost, and return when that was.

    Admission was the first permit. It is taken from every resource held, or from the one named.
    Raises QueueTimeout at once if it is not due within `timeout`.
    """
    deadline, call_id, began = deadline_after(timeout), uuid4(), time.monotonic()
    while True:
        holder.check()
        answer = yield from holder.ask("take_permit", cost=cost, resource=resource, call_id=call_id)
        if answer["status"] == "granted":
            permitted_at: datetime = answer["permitted_at"]
            return permitted_at
        due = time.monotonic() + answer["wait"]
        if due > deadline:
            reason = answer["details"]["reason"]
            raise QueueTimeout(f"no permit in time: {reason}", waited=time.monotonic() - began)
        yield from sleep_until(holder, min(due, time.monotonic() + _ASK_AGAIN_SECONDS))


def report_success(
    holder: Holder, latency: Duration | None = None, *, resource: str | None = None
) -> Plan[None]:
    """Tell an adaptive rate that a call succeeded. Completing says so for a single call."""
    took = None if latency is None else f"{seconds('latency', latency):.6f} seconds"
    yield from holder.ask("report_success", latency=took, resource=resource)


def report_backpressure(
    holder: Holder,
    retry_after: RetryAfter = None,
    *,
    resource: str | None = None,
    permitted_at: datetime | None = None,
) -> Plan[None]:
    """Say that the provider refused a call, as with HTTP 429, and carry on.

    `permitted_at` is what `take_permit` returned for that call; by default the latest.
    """
    yield from holder.ask(
        "report_backpressure",
        retry_after=retry_after_text(retry_after),
        resource=resource,
        permitted_at=permitted_at,
    )


def sleep_until(holder: Holder, due: float) -> Plan[None]:
    while (left := due - time.monotonic()) > 0:
        yield sleep(min(left, _CHECK_SECONDS))
        holder.check()
