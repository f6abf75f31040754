"""Submitting a command, and reading what a job has printed."""

import base64
import os
import pwd
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack
from uuid import uuid4

from coordinator.client.core import Core
from coordinator.client.options import BulkOptions, options_json
from coordinator.client.plans import Emit, Plan, Stream, one, scalar, sleep
from coordinator.db.operations import Call, Row
from coordinator.errors import InvalidArgument
from coordinator.records import LogChunk

Word = str | os.PathLike[str]

_FASTEST_POLL = 0.05
_SLOWEST_POLL = 0.4
_LONGEST_LINE = 1 << 16


def submitter(core: Core) -> str:
    return f"{_user()}@{core.host}"[:255]


def submit(
    core: Core,
    command: Sequence[Word],
    *,
    directory: Word | None = ".",
    env: Mapping[str, str] | None = None,
    name: str | None = None,
    retries: int | None = None,
    slots_variable: str | None = None,
    idempotency_key: str | None = None,
    conn: Any = None,
    **options: Unpack[BulkOptions],
) -> Plan[int]:
    """Add a job that runs `command`, a program and its arguments, on a worker with `--shell`.

    It runs in `directory`, or with None in the worker's own, and gets `env` over the worker's
    environment. If it fails, it is run again only `retries` times.
    """
    if isinstance(command, str) or not isinstance(command, Sequence):
        raise InvalidArgument('a command is a list, such as ["sh", "-c", "make && make test"]')
    if wrong := [word for word in command if not isinstance(word, str | os.PathLike)]:
        raise InvalidArgument(f"a command's arguments must be text, and {wrong[0]!r} is not")
    given: dict[str, Any] = {"submitted_by": submitter(core), **options}
    arguments = {
        "resource": "default" if (resource := given.pop("resource", None)) is None else resource,
        "command": [os.fspath(word) for word in command],
        "directory": None if directory is None else str(Path(directory).absolute()),
        "env": env,
        "name": name,
        "retries": retries,
        "slots_variable": slots_variable,
        "idempotency_key": idempotency_key,
        "options": options_json(given),
        "call_id": uuid4() if conn is None else None,
    }
    job_id: int = yield from scalar(Call("submit", arguments, conn=conn))
    return job_id


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # as in many containers
        return str(os.getuid())


def logs(id: int, follow: bool, attempt: int | None, rank: int | None) -> Stream[LogChunk]:
    asked = {"id": id, "attempt": attempt, "rank": rank}
    cursor, pause, reader = None, _FASTEST_POLL, ChunkReader()
    while True:
        page = yield from one(Call("poll_logs", asked | {"after": cursor}))
        cursor = page["cursor"]
        for stored in page["chunks"]:
            yield Emit(reader.read(stored))
        if page["more"]:
            continue
        if not follow or page["status"] == "ended":
            return
        pause = _FASTEST_POLL if page["chunks"] else min(2 * pause, _SLOWEST_POLL)
        yield sleep(pause)


class ChunkReader:
    """Makes chunks of what `poll_logs` gives, and counts what is missing between them."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, int | None, str], int] = {}

    def read(self, stored: Row) -> LogChunk:
        data = base64.b64decode(stored["data"])
        chunk = LogChunk(data.decode(errors="backslashreplace"))
        source = chunk.attempt, chunk.rank, chunk.stream = (
            stored["attempt"],
            stored["rank"],
            stored["stream"],
        )
        chunk.data, chunk.dropped = data, max(stored["start"] - self._ends.get(source, 0), 0)
        self._ends[source] = stored["start"] + len(data)
        return chunk


class RankLabels:
    """Starts each line of a gang's output with its rank, so a line waits here until it is whole."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[int, str], bytes] = {}

    def label(self, chunk: LogChunk) -> bytes:
        if chunk.rank is None:
            return chunk.data
        source = chunk.rank, chunk.stream
        lines = (self._unfinished.pop(source, b"") + chunk.data).splitlines(keepends=True)
        if lines and not lines[-1].endswith((b"\n", b"\r")):
            if len(lines[-1]) < _LONGEST_LINE:
                self._unfinished[source] = lines.pop()
            else:
                lines[-1] += b"\n"
        return b"".join(b"[%d] %b" % (chunk.rank, line) for line in lines)

    def rest(self) -> list[tuple[str, bytes]]:
        """The lines that were never ended, each with its stream."""
        rest, self._unfinished = self._unfinished, {}
        return [(stream, b"[%d] %b\n" % (rank, line)) for (rank, stream), line in rest.items()]
