"""The page of one job or ticket."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Response

from coordinator.client.features.commands import ChunkReader, RankLabels
from coordinator.db.operations import Call, Filter, Read, Row
from coordinator.db.postgres.statements import hiding_payloads
from coordinator.errors import InvalidArgument
from coordinator.logs import printable_output
from coordinator.service.backend import Queries, Reports
from coordinator.service.dashboard.rendering import Page
from coordinator.service.errors import ApiError

router = APIRouter()

_ATTEMPTS = 50
_STEPS = 100
_SIGNALS = 20
_TREE_ROWS = 200
_OUTPUT_BYTES = 32 << 10
_COUNTED_POSITIONS = 10_000  # `inspect` stops counting here, but `why` does not
_ATTEMPT_COLUMNS = (
    *("attempt", "state", "cause", "error", "host", "slots", "admitted_at", "finished_at"),
    *("waited", "ran", "usage", "cost", "currency", "estimated"),
)


@router.get("/dashboard/pages/jobs/{id}")
async def job(
    page: Page,
    db: Reports,
    id: Annotated[int, Path(ge=0, lt=2**63)],
    step: str | None = None,
    attempt: Annotated[int | None, Query(ge=1, lt=2**63)] = None,
) -> Response:
    status = await db.row("inspect", id=id)
    if status["status"] == "unknown":
        raise ApiError(404, "not-found", f"There is no request {id}, or its history has expired.")
    this: list[Filter] = [("id", "=", id)]
    details = status["details"]
    counted = 0 < (status["position"] or 0) <= _COUNTED_POSITIONS
    steps = Read("steps", this, ["-recorded_at"], _STEPS + 1, 0, ["name", "attempt", "recorded_at"])
    return page(
        "job",
        id=id,
        state={"queued": "waiting", "admitted": "running"}.get(status["status"])
        or details["state"],
        details=details,
        position=status["position"],
        counted=counted,
        estimate=(await db.row("why", id=id))["estimated_start"] if counted else None,
        request=await _request(db, this),
        attempts=await db.run(Read("history", this, ["-attempt"], _ATTEMPTS, 0, _ATTEMPT_COLUMNS)),
        calls=await db.run(Read("model_calls", this, ["-attempt"], 1)),
        members=await _members(db, id),
        progress=await db.run(Read("progress", this)),
        steps=await db.run(steps),
        signals=await db.run(Read("signals", this, ["-sent_at", "-awaited_at"], _SIGNALS)),
        max_steps=_STEPS,
        step=await db.run(Read("steps", [*this, ("name", "=", step)], limit=1)) if step else [],
        tree=await _tree(db, id) if "task" in details else [],
        max_tree_rows=_TREE_ROWS,
        output=await _output(db, id, attempt) if "task" in details else None,
    )


async def _request(db: Queries, this: list[Filter]) -> Row:
    """Its row, wherever that is by now. A retry can take it back to a view already read."""
    places = [Read("waiting", this), Read("leases", this), Read("history", this, ["-attempt"], 1)]
    for place in places * 3:
        if rows := await db.run(place):
            return rows[0]
    raise ApiError(404, "not-found", "Its history has just expired.")


async def _output(db: Queries, id: int, attempt: int | None) -> Row | None:
    """The end of that attempt's output, or of the latest that has any."""
    if hiding_payloads.get():
        return None
    try:
        page = await db.row("poll_logs", id=id, attempt=attempt, tail=_OUTPUT_BYTES)
    except InvalidArgument as error:
        raise ApiError(404, "not-found", str(error)) from None
    reader, labels = ChunkReader(), RankLabels()
    chunks = [reader.read(stored) for stored in page["chunks"]]
    data = b"".join([*map(labels.label, chunks), *(rest for _, rest in labels.rest())])
    text = printable_output(data[-2 * _OUTPUT_BYTES :].decode(errors="backslashreplace"))
    # As a terminal would leave a progress bar.
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return {
        "attempt": chunks[-1].attempt if chunks else attempt,
        "text": "\n".join(lines),
        "is_partial": len(data) > 2 * _OUTPUT_BYTES or any(chunk.dropped for chunk in chunks),
    }


async def _members(db: Queries, id: int) -> list[Row]:
    """Of a gang's latest attempt."""
    this: list[Filter] = [("id", "=", id)]
    columns = ("attempt", "members")
    jobs = await db.run(Read("leases", this, columns=columns))
    jobs = jobs or await db.run(Read("history", this, ["-attempt"], 1, 0, columns))
    if not (jobs and jobs[0]["members"]):
        return []
    theirs: list[Filter] = [("id", "in", jobs[0]["members"]), ("attempt", "=", jobs[0]["attempt"])]
    shown = ("id", "rank", "host", "slots")
    running = await db.run(Read("leases", theirs, columns=(*shown, "stop_reason")))
    ended = await db.run(Read("history", theirs, columns=(*shown, "state", "cause")))
    members = {row["rank"]: row for row in (*running, *ended)}
    return [members[rank] for rank in sorted(members)]


async def _tree(db: Queries, id: int) -> list[Row]:
    """The deeper a tree is, the fewer children of each job are shown."""
    depth = len(await db.run(Call("tree", {"id": id, "max_children": 1}))) - 1
    if not depth:
        return []
    width = min(int(_TREE_ROWS ** (1 / depth)), 50)
    return await db.run(Call("tree", {"id": id, "max_children": width}))
