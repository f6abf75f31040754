"""What a client can ask of the database, as data, so that any transport can carry it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Row = dict[str, Any]
Filter = tuple[str, Literal["=", "<", "<=", ">", ">=", "in", "contains", "ilike", "= or null"], Any]


@dataclass(slots=True)
class Call:
    """Call a SQL function with named arguments. Those that are None keep their default.

    A scalar function answers with one row whose only column has the function's name.
    """

    function: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    conn: Any = None
    """The caller's connection or session: the call joins its transaction, and is sent once."""
    repeatable: bool = True
    """Whether it is safe to send again when its reply was lost."""
    retry_for: float | None = None
    """Seconds to keep trying while the database is away. None: the client's setting."""
    timeout: float | None = None
    """Seconds without a reply after which the connection counts as dead."""
    sent: int = 0
    """How often it went out and may have taken effect. Kept by the transport."""
    max_bytes: int | None = None
    """Only for the service's own calls: see `pages`."""
    group: str | None = None
    """Ticket calls of one group, best a resource's, may travel together: see `coalescing`."""


@dataclass(slots=True)
class Read:
    """Read a view. Filters whose value is None are left out; `-name` sorts downwards."""

    view: str
    where: Sequence[Filter] = ()
    order_by: Sequence[str] = ()
    limit: int | None = None
    offset: int = 0
    columns: Sequence[str] = ()
    start: Sequence[Any] = ()
    """Values of the leading `order_by` columns at which to start, inclusive."""
    max_bytes: int | None = None
    """Ask for one page, and pass it to `pages.pop_has_more`."""


Operation = Call | Read
