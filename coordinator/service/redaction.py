"""An observer's token sees no payloads: arguments, results, the text of errors, and keys.

Views and `why` hide them by themselves. This is for the functions that no plain reader may call.
"""

from coordinator.db.operations import Row
from coordinator.errors import NotAuthorized

_GATES_QUOTING_RUNTIME_ERRORS = ("model_load_failed", "runtime_unavailable")


def payloads_forbidden(what: str) -> NotAuthorized:
    return NotAuthorized(f"an observer's token needs the setting payloads=true to {what}")


def hide_payloads(function: str, row: Row) -> None:
    if function in ("tree", "tree_outline"):
        row["key"] = row["error"] = None
    elif function == "queue_head":
        _hide_reason(row)
    elif function == "inspect":
        for name in ("result", "result_text", "error"):
            row["details"].pop(name, None)
        _hide_reason(row["details"])


def _hide_reason(row: Row) -> None:
    if row.get("gate") in _GATES_QUOTING_RUNTIME_ERRORS:
        row["reason"] = "its model cannot be loaded"
