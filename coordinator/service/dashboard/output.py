"""The end of what a job printed, as a terminal would have left it."""

import re

from coordinator.client.features.commands import ChunkReader, RankLabels
from coordinator.db.operations import Filter, Read, Row
from coordinator.db.postgres.statements import hiding_payloads
from coordinator.errors import InvalidArgument
from coordinator.logs import printable_output
from coordinator.service.backend import Queries
from coordinator.service.errors import ApiError

STREAMS = ("stdout", "stderr")

_BYTES = 64 << 10
_PAGES = 20  # of 2 MiB, so that a job that prints without pause cannot keep the page waiting
_LINES_IN_VIEW = 12
_STYLE = re.compile(r"\x1b\[[0-9;]*[mK]")


async def read_output(db: Queries, request: Row, attempt: int | None) -> Row | None:
    """Of that attempt, or of the latest that has any."""
    if hiding_payloads.get() or not request["task"] or request.get("erased_by"):
        return None
    output = await _tail(db, request["id"], attempt)
    if not output["text"] and request["task"].startswith("shell:"):
        return await _from_result(db, request["id"], attempt or request["attempt"])
    # The cause of a failure can lie under any amount of stdout, which is flushed later.
    errors = (await _tail(db, request["id"], output["attempt"], "stderr"))["text"].rstrip()
    in_view = "\n".join(output["text"].split("\n")[-_LINES_IN_VIEW:])
    return output | {"stderr": None if errors.rpartition("\n")[2] in in_view else errors}


async def _tail(db: Queries, id: int, attempt: int | None, stream: str | None = None) -> Row:
    reader, labels, data, cursor, is_partial = ChunkReader(), RankLabels(), b"", None, False
    for _ in range(_PAGES):
        try:
            page = await db.row(
                "poll_logs", id=id, attempt=attempt, stream=stream, tail=_BYTES, after=cursor
            )
        except InvalidArgument as error:
            raise ApiError(404, "not-found", str(error)) from None
        chunks = [reader.read(stored) for stored in page["chunks"]]
        attempt, cursor = chunks[0].attempt if chunks else attempt, page["cursor"]
        data += b"".join(map(labels.label, chunks))
        is_partial |= len(data) > _BYTES or any(chunk.dropped for chunk in chunks)
        data = data[-_BYTES:]
        if not page["more"]:
            break
    data += b"".join(rest for _, rest in labels.rest())
    text = _as_left(data.decode(errors="backslashreplace"))
    return {"attempt": attempt, "text": text, "is_partial": is_partial}


async def _from_result(db: Queries, id: int, attempt: int) -> Row:
    """A batch's line from before an upgrade has short output in its result alone."""
    this: list[Filter] = [("id", "=", id), ("attempt", "=", attempt)]
    rows = await db.run(Read("history", this, columns=["result"]))
    result = rows[0]["result"] if rows and isinstance(rows[0]["result"], dict) else {}
    text = _as_left("".join(str(result.get(stream, "")) for stream in STREAMS))
    return {"attempt": attempt, "text": text, "is_partial": False, "stderr": None}


def _as_left(text: str) -> str:
    """Without colours, and with only the last state of a progress bar."""
    lines = printable_output(_STYLE.sub("", text)).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
