"""What the client needs from whatever carries its operations, and what both transports share."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from coordinator.db.operations import Call, Operation, Row

Message = dict[str, Any]

RESYNC: Message = {"work": True, "resync": True}
"""Says that notifications may have been missed."""

# A report over much history may be slow without anything being wrong.
READ_TIMEOUT = 600.0
# Between tries in an outage. A runner's and the service's add up, and work must resume in 2 s.
_LONGEST_BACKOFF = 0.5


def backoff(failures: int, seconds_left: float) -> float:
    """The seconds to wait before another try."""
    delay = min(0.02 * 2.0 ** min(failures, 6), _LONGEST_BACKOFF) * random.uniform(0.5, 1)
    return min(delay, seconds_left)


class Pool(Protocol):
    """Runs operations, connecting on first use. Raises only CoordinatorError."""

    def run(self, operation: Operation) -> list[Row]: ...

    async def arun(self, operation: Operation) -> list[Row]: ...

    def close(self) -> None: ...


class Listener(ABC):
    """Delivers one owner's notifications while `run` runs, and RESYNC as they start or stop."""

    def __init__(self, deliver: Callable[[Message], None]) -> None:
        self.listening = False
        """Notifications are known to arrive. While this is false, poll."""
        self.attached = False
        """The database will notice at once if this process dies."""
        self.gaps = 0
        self.problem: str | None = None
        self._deliver = deliver
        self._gap_start: float | None = None
        self._past_gaps = 0.0

    @property
    def gap_seconds(self) -> float:
        """Time in which notifications may have been missed, since they first arrived."""
        ongoing = 0.0 if self._gap_start is None else time.monotonic() - self._gap_start
        return self._past_gaps + ongoing

    @abstractmethod
    async def run(self) -> None: ...

    def _started(self) -> None:
        self._past_gaps, self._gap_start = self.gap_seconds, None
        self.listening, self.problem = True, None

    def _stopped(self, since: float) -> None:
        self.listening = self.attached = False
        self.gaps += 1
        self._gap_start = since
        self._deliver(RESYNC)


class Transport(ABC):
    joining: frozenset[str] = frozenset()
    """The functions whose calls are offered to `join` first."""

    def __init__(self, retry_for: float, timeout: float) -> None:
        self.retry_for = retry_for
        self.timeout = timeout
        self.brief_timeout = min(timeout, 5.0)
        """For calls that wait for no lock."""
        self.has_connected = False
        """Until it has, a failure is more likely a wrong address than an outage: do not retry."""

    def time_limits(self, operation: Operation) -> tuple[float, float]:
        """The operation's `retry_for` and `timeout`, with the defaults filled in."""
        if not isinstance(operation, Call):
            return self.retry_for, READ_TIMEOUT
        retry_for = self.retry_for if operation.retry_for is None else operation.retry_for
        return retry_for, operation.timeout or self.timeout

    @property
    def token(self) -> str | None:
        """The secret that goes with `dsn`, if that is the service's URL."""
        return None

    @property
    def needs_housekeeping(self) -> bool:
        """False in a test, where nothing should happen in the background."""
        return True

    @property
    @abstractmethod
    def dsn(self) -> str: ...

    @property
    @abstractmethod
    def schema(self) -> str: ...

    @property
    @abstractmethod
    def connections(self) -> int: ...

    @abstractmethod
    def pool(self, size: int = 1) -> Pool: ...

    @abstractmethod
    def listener(self, owner: str, deliver: Callable[[Message], None], pool: Pool) -> Listener: ...

    @abstractmethod
    def run_in_transaction(self, call: Call) -> list[Row]: ...

    async def arun_in_transaction(self, call: Call) -> list[Row]:
        return self.run_in_transaction(call)

    def join(self, call: Call) -> list[Row] | None:
        """Make a call in the transaction that the application's framework has open, if any."""
        return None

    async def ajoin(self, call: Call) -> list[Row] | None:
        return None
