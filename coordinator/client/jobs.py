"""Enqueueing jobs, and acting on requests by id."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack
from uuid import uuid4

from coordinator.client.core import Core
from coordinator.client.features import tracing
from coordinator.client.options import BulkOptions, Changes, JobOptions, as_name, options_json
from coordinator.client.plans import Plan, T, one
from coordinator.db.jsontext import MAX_BYTES, Json, encode
from coordinator.db.operations import Call
from coordinator.db.payloads import encode_arguments, needs_envelope, restore_payload
from coordinator.errors import CoordinatorError, InvalidArgument
from coordinator.records import Admission, CallOutcome, Explanation

Arguments = Mapping[str, Any]

_PAGE_JOBS = 10_000
_PAGE_BYTES = 4 << 20
# Encoding jobs in chunks is several times faster than one by one. It divides _PAGE_JOBS.
_CHUNK = 100


def enqueue(
    core: Core,
    task: str,
    args: Arguments | None = None,
    *,
    conn: Any = None,
    **options: Unpack[JobOptions],
) -> Plan[int]:
    """Add a job that calls `task` with the keyword arguments `args`, which must be JSON.

    With `conn` (psycopg, SQLAlchemy or Django), the job commits or rolls back with the
    transaction that is open there.
    """
    if not tracing.is_on():
        return _enqueue(task, args, conn, options)
    return _traced(task, options, lambda traced: _enqueue(task, args, conn, traced))


def _enqueue(task: str, args: Arguments | None, conn: Any, options: Any) -> Plan[int]:
    [row] = yield Call(
        "enqueue",
        {
            "task": as_name("task", task),
            "args": encode_arguments(
                {} if args is None else args, f"the arguments of {task!r}"
            ).stored,
            "resource": options.pop("resource", None),
            "idempotency_key": options.pop("idempotency_key", None),
            "options": options_json(options) if options else None,
            "call_id": uuid4() if conn is None else None,
        },
        conn=conn,
    )
    return row["enqueue"]  # type: ignore[no-any-return]


def enqueue_many(
    core: Core,
    task: str,
    args: Iterable[Arguments],
    *,
    conn: Any = None,
    idempotency_keys: Iterable[str | None] | None = None,
    **options: Unpack[BulkOptions],
) -> Plan[list[int]]:
    """Add a job for each item of `args`, in order, in pages of up to 10,000 jobs or 4 MiB.

    A list is checked whole before anything is sent; other iterables are read a page at a time.
    Without `conn`, each page commits by itself, and an error's `enqueued` has the ids so far.
    """

    def send(options: Any) -> Plan[list[int]]:
        return _enqueue_many(task, args, conn, idempotency_keys, options)

    return _traced(task, options, send) if tracing.is_on() else send(options)


def _traced(task: str, options: Any, send: Callable[[Any], Plan[T]]) -> Plan[T]:
    with tracing.sending(task, options.get("resource")) as span:
        sent = yield from send({**options, "trace": tracing.carrier(span)})
        if isinstance(sent, list):
            span.set_attribute("messaging.batch.message_count", len(sent))
        else:
            span.set_attribute("messaging.message.id", str(sent))
        return sent


def _enqueue_many(
    task: str,
    args: Iterable[Arguments],
    conn: Any,
    idempotency_keys: Iterable[str | None] | None,
    options: Any,
) -> Plan[list[int]]:
    if isinstance(args, Mapping | str | bytes) or not isinstance(args, Iterable):
        raise InvalidArgument(f"args must be an iterable of dicts, not {type(args).__name__}")
    if "idempotency_key" in options or isinstance(idempotency_keys, str):
        raise InvalidArgument("enqueue_many takes idempotency_keys, one for each job")
    resource = options.pop("resource", None)
    shared = {"task": as_name("task", task), "resource": resource, "options": options_json(options)}
    pages: Iterable[tuple[Json, list[str | None] | None]]
    pages = _with_keys(_pages(task, args), idempotency_keys)
    if isinstance(args, Sequence):
        pages = list(pages)

    ids: list[int] = []
    try:
        for page, keys in pages:
            call_id = uuid4() if conn is None else None
            arguments = shared | {"args": page, "idempotency_keys": keys, "call_id": call_id}
            [row] = yield Call("enqueue_many", arguments, conn=conn, timeout=120)
            ids += row["enqueue_many"]
    except Exception as error:
        if ids and conn is None:
            error.add_note(f"The first {len(ids):,} jobs were enqueued.")
            if isinstance(error, CoordinatorError):
                error.enqueued = ids
        raise
    return ids


def inspect(core: Core, id: int) -> Plan[Admission]:
    """Where a ticket or job stands. Changes nothing."""
    row = yield from one(Call("inspect", {"id": id}))
    restore_payload(row["details"], "result")
    return Admission(row)


def why(core: Core, id: int) -> Plan[Explanation]:
    """What holds a request back, its position and its estimated start."""
    return Explanation((yield from one(Call("why", {"id": id}))))


def cancel(core: Core, id: int) -> Plan[CallOutcome]:
    """Cancel a request. The status is `cancelled`, `running` (told to stop) or `not_found`."""
    call = Call("cancel", {"id": id})
    outcome = CallOutcome((yield from one(call)))
    if call.sent > 1 and outcome.status == "not_found" and outcome.state == "cancelled":
        return CallOutcome({**outcome, "status": "cancelled"})  # by the call whose reply was lost
    return outcome


def retry(core: Core, id: int) -> Plan[CallOutcome]:
    """Run a failed, interrupted or cancelled job again, under its id.

    The status is `queued`, `not_ended`, `not_retryable` or `not_found`.
    """
    call = Call("retry", {"id": id})
    outcome = CallOutcome((yield from one(call)))
    if call.sent > 1 and outcome.status == "not_ended":
        return CallOutcome({**outcome, "status": "queued"})  # by the call whose reply was lost
    return outcome


def update(core: Core, id: int, **changes: Unpack[Changes]) -> Plan[CallOutcome]:
    """Change the priority, time limit or start time of a request that waits.

    `delay=0` is now. The status is `updated`, `running`, `ended` or `not_found`.
    """
    call = Call("update", {"id": id, "changes": options_json(changes)})
    return CallOutcome((yield from one(call)))


def _chunks(task: str, args: Iterable[Arguments]) -> Iterator[tuple[str, int]]:
    """Encoded jobs, separated by commas, and how many they are."""
    # An iterator may hand out huge items, or one dict that it changes each time.
    length = _CHUNK if isinstance(args, Sequence) else 1
    items, done = iter(args), 0
    while chunk := list(itertools.islice(items, length)):
        if length > 1 and (text := _encode_chunk(chunk)):
            yield text, len(chunk)
        else:
            for n, item in enumerate(chunk, done):
                yield encode_arguments(item, f"the arguments of {task!r} at index {n}").stored, 1
        done += len(chunk)


def _encode_chunk(chunk: list[Arguments]) -> str | None:
    """None if they must be encoded one by one: to name a bad one, or to measure or wrap each."""
    if set(map(type, chunk)) != {dict} or len(chunk[0]) > 1:
        return None
    try:
        text = encode(chunk, "", MAX_BYTES)[1:-1]
    except InvalidArgument:
        return None
    return None if needs_envelope(text) else text


def _pages(task: str, args: Iterable[Arguments]) -> Iterator[tuple[Json, int]]:
    parts: list[str] = []
    jobs = size = 0
    for text, count in _chunks(task, args):
        if jobs + count > _PAGE_JOBS or size + len(text) > _PAGE_BYTES:
            yield Json(f"[{','.join(parts)}]"), jobs
            parts, jobs, size = [], 0, 0
        parts.append(text)
        jobs += count
        size += len(text)
    if parts:
        yield Json(f"[{','.join(parts)}]"), jobs


def _with_keys(
    pages: Iterable[tuple[Json, int]], keys: Iterable[str | None] | None
) -> Iterator[tuple[Json, list[str | None] | None]]:
    if keys is None:
        yield from ((page, None) for page, _ in pages)
        return
    remaining = iter(keys)
    for page, count in pages:
        own = list(itertools.islice(remaining, count))
        if len(own) < count:
            raise InvalidArgument("there are fewer idempotency_keys than jobs")
        yield page, [None if key is None else str(key) for key in own]
    if list(itertools.islice(remaining, 1)):
        raise InvalidArgument("there are more idempotency_keys than jobs")
