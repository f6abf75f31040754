"""What the client needs from whatever carries its operations."""

from collections.abc import Callable
from typing import Any, Protocol

from coordinator.db.operations import Call, Operation, Row

Message = dict[str, Any]


class Lane(Protocol):
    """Carries operations in turn, connecting on first use. Raises only CoordinatorError."""

    def run(self, operation: Operation) -> list[Row]: ...

    async def arun(self, operation: Operation) -> list[Row]: ...

    def close(self) -> None: ...


class Listener(Protocol):
    """Delivers one owner's notifications for as long as `run` runs."""

    listening: bool
    """Notifications are known to arrive. While this is false, poll."""
    attached: bool
    """The database will notice at once if this process dies."""
    gaps: int
    problem: str | None

    @property
    def gap_seconds(self) -> float: ...

    async def run(self) -> None: ...


class Transport(Protocol):
    patience: float
    silence: float
    brief_silence: float

    @property
    def token(self) -> str | None:
        """The secret that goes with `dsn`, if that is the service's URL."""

    @property
    def dsn(self) -> str: ...

    @property
    def schema(self) -> str: ...

    @property
    def connections(self) -> int: ...

    def lane(self, size: int = 1) -> Lane: ...

    def listener(self, owner: str, deliver: Callable[[Message], None], lane: Lane) -> Listener: ...

    def run_in_transaction(self, call: Call) -> list[Row]: ...

    async def arun_in_transaction(self, call: Call) -> list[Row]: ...
