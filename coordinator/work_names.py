"""What a request is called in a list. For rows of `waiting`, `leases` and `history`."""

from collections.abc import Mapping
from typing import Any

COLUMNS = ("task", "command", "model", "agent", "also")


def work_name(request: Mapping[str, Any]) -> str:
    """The most telling thing about it, on one line."""
    name = request["command"] or request["task"] or request["model"] or request["agent"]
    return " ".join((name or "ticket").split())


def work_notes(request: Mapping[str, Any]) -> list[str]:
    """What its name leaves out."""
    name = work_name(request)
    notes = [
        f"{key} {request[key]}" for key in ("model", "agent") if request[key] not in (None, name)
    ]
    for resource, slots in (request["also"] or {}).items():
        # One that waits has a count, and one that ran has the slots, if its resource numbers them.
        count = len(slots) if isinstance(slots, list) else slots
        notes.append(f"also {count} of {resource}" if count else f"also {resource}")
    return notes
