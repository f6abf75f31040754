"""Erasing a tenant, a batch or chosen requests."""

from collections.abc import Callable, Iterable

from coordinator.client.core import Core
from coordinator.client.options import Duration, deadline_after, seconds, time_left
from coordinator.client.plans import Plan, one, sleep
from coordinator.db.operations import Call
from coordinator.records import Erasure

_POLL_SECONDS = 0.2


def erase(
    core: Core,
    *,
    tenant: str | None = None,
    ids: Iterable[int] | None = None,
    batch: str | None = None,
    dry_run: bool = False,
    wait: Duration = 30,
    progress: Callable[[Erasure], object] | None = None,
) -> Plan[Erasure]:
    """Remove the payloads and text of a tenant, of a batch, or of requests and their descendants.

    Those that are live are cancelled first. One that has not stopped after `wait` is in the
    answer's `running`, and maintenance erases it once it has. `progress` is called after each step.
    """
    seconds("wait", wait)  # refused before anything is erased
    scope = {"tenant": tenant, "ids": None if ids is None else list(ids), "batch": batch}
    row = yield from one(Call("erase", scope | {"dry_run": dry_run}, timeout=120))
    deadline = None
    while not row["done"] or row["running"]:
        if row["done"]:
            deadline = deadline or deadline_after(wait)
            if not (left := time_left(deadline)):
                break
            yield sleep(min(left, _POLL_SECONDS))
        row = yield from one(Call("erase", {"erasure": row["erasure"]}, timeout=120))
        if progress:
            progress(Erasure(row))
    return Erasure(row)
