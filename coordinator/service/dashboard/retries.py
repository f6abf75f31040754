"""Which ended attempts Retry is offered for."""

from collections.abc import Sequence

from coordinator.db.operations import Filter, Read, Row
from coordinator.service.backend import Queries

COLUMNS = ("id", "attempt", "resource", "task", "state", "gang", "erased_by")


async def mark_retries(db: Queries, attempts: Sequence[Row]) -> None:
    """Gives each row of history `may_retry`, and `now`: its job's state, if that has moved on."""
    unfinished = [row for row in attempts if _is_unfinished(row)]
    latest: dict[int, Row] = {}
    resources = set()
    if unfinished:
        theirs: list[Filter] = [("id", "in", [row["id"] for row in unfinished])]
        # In the order in which a job moves, so that one that moves meanwhile is not missed.
        for view, state in (("waiting", "waiting"), ("leases", "running")):
            rows = await db.run(Read(view, theirs, columns=("id", "attempt")))
            latest |= {row["id"]: row | {"state": state} for row in rows}
        ended = Read("history", [*theirs, ("final", "=", True)], columns=("id", "attempt", "state"))
        for row in await db.run(ended):
            if row["attempt"] >= latest.get(row["id"], row)["attempt"]:
                latest[row["id"]] = row
        named: list[Filter] = [("name", "in", [row["resource"] for row in unfinished])]
        resources = {
            row["name"] for row in await db.run(Read("resources", named, columns=["name"]))
        }
    for row in attempts:
        last = latest.get(row["id"]) if _is_unfinished(row) else None
        is_last = last is not None and last["attempt"] == row["attempt"]
        row["may_retry"] = is_last and row["resource"] in resources and not row["erased_by"]
        row["now"] = last["state"] if last and not is_last else None


def _is_unfinished(attempt: Row) -> bool:
    ended_badly = attempt["state"] in ("failed", "cancelled", "interrupted")
    return bool(ended_badly and attempt["task"] and not attempt["gang"])
