"""The page of one job or ticket."""

from collections import Counter
from typing import Annotated

from fastapi import APIRouter, Path, Query, Response

from coordinator.db.operations import Call, Filter, Read, Row
from coordinator.service.backend import Queries, Reports
from coordinator.service.dashboard.output import STREAMS, read_output
from coordinator.service.dashboard.rendering import Page
from coordinator.service.dashboard.retries import mark_retries
from coordinator.service.errors import ApiError

router = APIRouter()

_ATTEMPTS = 50
_STEPS = 100
_SIGNALS = 20
_COUNTED_DESCENDANTS = 2000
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
    request = await _request(db, this)
    if "state" in request:
        await mark_retries(db, [request])
    return page(
        "job",
        id=id,
        state={"queued": "waiting", "admitted": "running"}.get(status["status"])
        or details["state"],
        details=details,
        position=status["position"],
        counted=counted,
        estimate=(await db.row("why", id=id))["estimated_start"] if counted else None,
        request=request,
        result=_result(request),
        attempts=await db.run(Read("history", this, ["-attempt"], _ATTEMPTS, 0, _ATTEMPT_COLUMNS)),
        calls=await db.run(Read("model_calls", this, ["-attempt"], 1)),
        members=await _members(db, id),
        progress=await db.run(Read("progress", this)),
        steps=await db.run(steps),
        signals=await db.run(Read("signals", this, ["-sent_at", "-awaited_at"], _SIGNALS)),
        max_steps=_STEPS,
        step=await db.run(Read("steps", [*this, ("name", "=", step)], limit=1)) if step else [],
        tree=await _tree(db, id) if "task" in details else None,
        output=await read_output(db, request, attempt),
    )


async def _request(db: Queries, this: list[Filter]) -> Row:
    """Its row, wherever that is by now. A retry can take it back to a view already read."""
    places = [Read("waiting", this), Read("leases", this), Read("history", this, ["-attempt"], 1)]
    for place in places * 3:
        if rows := await db.run(place):
            return rows[0]
    raise ApiError(404, "not-found", "Its history has just expired.")


def _result(request: Row) -> object:
    """Without a line's output, which is shown as text."""
    result = request.get("result")
    if isinstance(result, dict) and (request["task"] or "").startswith("shell:"):
        return {key: value for key, value in result.items() if not key.startswith(STREAMS)}
    return result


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


async def _tree(db: Queries, id: int) -> Row | None:
    """Its rows, each followed by how many of its children are left out, and a count by state."""
    nodes = await db.run(Call("tree_outline", {"id": id}))
    if len(nodes) == 1:
        return None
    shown = Counter(node["parent"] for node in nodes)
    rows: list[Row] = []
    unclosed: list[Row] = []
    for node in (*nodes, None):
        while unclosed and (node is None or unclosed[-1]["depth"] >= node["depth"]):
            done = unclosed.pop()
            if more := done["children"] - shown[done["job"]]:
                rows.append({"more": more, "parent": done["job"], "depth": done["depth"] + 1})
        if node:
            rows.append(node)
            unclosed.append(node)
    size = nodes[0]["details"]["descendants"]
    states: Counter[str] = Counter()
    if size <= _COUNTED_DESCENDANTS:
        for row in await db.run(Call("tree_totals", {"id": id})):
            states[row["state"]] += row["jobs"]
    return {"rows": rows, "size": size, "states": sorted(states.items(), key=lambda each: each[1])}
