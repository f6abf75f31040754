"""Waiting for jobs to end."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from coordinator.client.core import Core, until_emit
from coordinator.client.failures import job_error
from coordinator.client.options import Duration, deadline_after, time_left
from coordinator.client.plans import Emit, Plan, Stream
from coordinator.client.polling import PAGE, JobPoller, Watch, unanswered
from coordinator.db.operations import Call
from coordinator.db.pages import PAGE_BYTES
from coordinator.db.payloads import restore_payload
from coordinator.db.waiting import Wait
from coordinator.errors import ClientClosed, InvalidResult, ResultTimeout
from coordinator.records import Admission

Reader = Callable[[int, Any], Any]
"""From a job's id and its stored result, makes what its task's annotation says."""


def as_ended(core: Core, ids: Sequence[int], timeout: Duration | None) -> Stream[Admission]:
    """Each job's outcome, once, as it ends for good."""
    deadline, client, watch = deadline_after(timeout), core.client_state, Watch(ids)
    client.job_poller.add(watch)
    try:
        to_ask = list(dict.fromkeys(ids))
        while True:
            while page := to_ask[:PAGE]:
                arguments = {"owner": client.owner, "ids": page, "max_bytes": PAGE_BYTES}
                rows = yield Call("watch", arguments, retry_for=time_left(deadline))
                to_ask[:PAGE] = unanswered(page, rows)
                for row in rows:
                    if row["status"] == "unknown":
                        raise job_error(row)
                    watch.pending.discard(row["id"])
                    restore_payload(row["details"], "result")
                    yield Emit(Admission(row))
            if not watch.pending:
                return
            client.start_listening()
            yield from _await_maybe_ended(watch, deadline, client.job_poller)
            maybe_ended = [watch.maybe_ended.popleft() for _ in range(len(watch.maybe_ended))]
            to_ask = [id for id in dict.fromkeys(maybe_ended) if id in watch.pending]
    finally:
        client.job_poller.remove(watch)


def _await_maybe_ended(watch: Watch, deadline: float, job_poller: JobPoller) -> Plan[None]:
    while True:
        watch.flag.clear()
        if watch.maybe_ended:
            return
        if job_poller.closed:
            raise ClientClosed("the client was closed while it waited for jobs")
        if time_left(deadline) == 0:
            count = len(watch.pending)
            jobs = f"job {min(watch.pending)} has" if count == 1 else f"{count:,} jobs have"
            raise ResultTimeout(f"{jobs} not ended yet")
        yield Wait(watch.flag, time_left(deadline))


def outcome(core: Core, id: int, timeout: Duration | None) -> Plan[Admission]:
    with closing(as_ended(core, [id], timeout)) as stream:
        emitted = yield from until_emit(stream)
    assert emitted
    return emitted.item


def result(core: Core, id: int, timeout: Duration | None, read: Reader | None) -> Plan[Any]:
    return result_of((yield from outcome(core, id, timeout)), read)


def results(
    core: Core,
    ids: Sequence[int],
    timeout: Duration | None,
    return_exceptions: bool,
    read: Reader | None,
) -> Plan[list[Any]]:
    found = {}
    with closing(as_ended(core, ids, timeout)) as stream:
        while emitted := (yield from until_emit(stream)):
            found[emitted.item.id] = result_of(emitted.item, read, return_exceptions)
    return [found[id] for id in ids]


def result_of(ended: Admission, read: Reader | None, return_exceptions: bool = False) -> Any:
    if ended.state != "completed" or ended.erased:
        if return_exceptions:
            return job_error(dict(ended))
        raise job_error(dict(ended))
    try:
        return read(ended.id, ended.result) if read else ended.result
    except InvalidResult as error:
        if return_exceptions:
            return error
        raise
