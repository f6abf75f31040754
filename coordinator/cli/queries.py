"""SQL functions and views that `Coordinator` has no method for.

A command makes a plain `Coordinator()`: --dsn and --schema reach it through the environment.
"""

from typing import Any, Literal

from coordinator import Coordinator
from coordinator.db.operations import Call, Filter, Read, Row
from coordinator.db.transport import READ_TIMEOUT


def call(coordinator: Coordinator, function: str, /, **arguments: Any) -> list[Row]:
    """Call a SQL function that is safe to repeat. Arguments that are None keep their default."""
    return coordinator._core.run(Call(function, arguments, timeout=READ_TIMEOUT))


def read(coordinator: Coordinator, view: str, /, *order_by: str, **equal_to: Any) -> list[Row]:
    """Read a view. `-name` sorts downwards, and filters that are None are left out."""
    where: list[Filter] = [(column, "=", value) for column, value in equal_to.items()]
    return coordinator._core.run(Read(view, where, order_by))


def change_batch(coordinator: Coordinator, batch: str, action: Literal["cancel", "retry"]) -> int:
    """Cancel or retry all of a batch's lines that allow it, and say how many did."""
    changed, line = 0, None
    while True:
        (page,) = call(coordinator, "change_batch", batch=batch, action=action, from_line=line)
        changed += page["changed"]
        if (line := page["next_line"]) is None:
            return int(changed)
