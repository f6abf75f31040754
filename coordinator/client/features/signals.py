"""Sending a job a signal."""

from typing import Any

from coordinator.client.core import Core
from coordinator.client.handles import BaseJob, id_of
from coordinator.client.options import as_name
from coordinator.client.plans import Plan, one
from coordinator.db.operations import Call
from coordinator.db.payloads import stored_result


def signal(
    core: Core,
    job: int | BaseJob,
    name: str,
    payload: object = None,
    *,
    idempotency_key: str | None = None,
    conn: Any = None,
) -> Plan[bool]:
    """Send a job a signal with a JSON payload. It is kept until the job waits for that name.

    Returns False for a repeat: the same name with the same `idempotency_key` or, without one,
    the same payload. With `conn`, it commits or rolls back with the transaction that is open there.
    """
    arguments = {
        "id": id_of(job),
        "name": as_name("the signal's name", name),
        "payload": stored_result(payload, "the payload"),
        "idempotency_key": idempotency_key,
    }
    call = Call("signal", arguments, conn=conn)
    answer = yield from one(call)
    return answer["status"] == "sent" or call.sent > 1  # by the call whose reply was lost
