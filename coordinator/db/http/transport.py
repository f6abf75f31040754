"""The transport that sends operations to `coordinator serve`."""

import asyncio
import json
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from urllib.parse import quote

from coordinator.db import target
from coordinator.db.http import wire
from coordinator.db.http.session import Request, Session, checked_token, checked_url
from coordinator.db.operations import Call, Operation, Read, Row
from coordinator.db.pages import PAGE_BYTES, rest_of
from coordinator.db.transport import Lane, Message
from coordinator.errors import ConfigurationError, CoordinatorError

_READ_SILENCE = 600.0
_STREAM_SILENCE = 15.0  # the service sends a line every five seconds


class Service:
    def __init__(self, url: str, token: str | None, *, patience: float, silence: float) -> None:
        self.dsn = checked_url(url)
        self._token = token
        self.patience = patience
        self.silence = silence
        self.brief_silence = min(silence, 5.0)
        self.reached = False
        self._lanes: weakref.WeakSet[ServiceLane] = weakref.WeakSet()

    @property
    def token(self) -> str | None:
        """Read anew each time, since a runner has another for each job."""
        return self._token or os.environ.get("COORDINATOR_API_TOKEN")

    @property
    def schema(self) -> str:
        """The service chooses its own. This is the name that the client would use."""
        return target.resolve_schema(None)

    @property
    def connections(self) -> int:
        return sum(lane.in_use for lane in self._lanes.copy())

    def lane(self, size: int = 1) -> "ServiceLane":
        lane = ServiceLane(self, size)
        self._lanes.add(lane)
        return lane

    def listener(
        self, owner: str, deliver: Callable[[Message], None], lane: Lane
    ) -> "ServiceListener":
        return ServiceListener(self, owner, deliver)

    def run_in_transaction(self, call: Call) -> list[Row]:
        raise ConfigurationError(
            f"{call.function} cannot join your transaction over HTTP: connect to the database"
        )

    async def arun_in_transaction(self, call: Call) -> list[Row]:
        return self.run_in_transaction(call)

    def checked_token(self) -> str:
        if not (token := self.token):
            raise ConfigurationError(
                f"{self.dsn} needs a token: give token=, or set COORDINATOR_API_TOKEN"
            )
        return checked_token(token)


class ServiceLane:
    def __init__(self, service: Service, size: int) -> None:
        self._service = service
        self._size = size
        self._session: Session | None = None
        self._lock = threading.RLock()

    @property
    def in_use(self) -> bool:
        return self._session is not None

    def run(self, operation: Operation) -> list[Row]:
        if not (page := _first_page(operation)):
            return self._send(operation)
        rows: list[Row] = []
        while page:
            rows += (found := self._send(page))
            page = rest_of(page, found)
        return rows

    async def arun(self, operation: Operation) -> list[Row]:
        if not (page := _first_page(operation)):
            return await self._asend(operation)
        rows: list[Row] = []
        while page:
            rows += (found := await self._asend(page))
            page = rest_of(page, found)
        return rows

    def _send(self, operation: Operation) -> list[Row]:
        request = self._request(operation)
        try:
            return wire.unpack(self._open().send(request))
        finally:
            self._count(operation, request)

    async def _asend(self, operation: Operation) -> list[Row]:
        request = self._request(operation)
        try:
            return wire.unpack(await self._open().asend(request))
        finally:
            self._count(operation, request)

    def close(self) -> None:
        with self._lock:
            session, self._session = self._session, None
        if session:
            session.close()

    def _open(self) -> Session:
        with self._lock:
            token = self._service.checked_token()
            self._session = self._session or Session(self._service.dsn, token, self._size)
            self._session.token = token
            return self._session

    def _request(self, operation: Operation) -> Request:
        service = self._service
        request = Request("POST", *wire.request_of(operation), timeout=_READ_SILENCE)
        request.patience = service.patience
        if isinstance(operation, Call):
            request.timeout = operation.silence or service.silence
            request.repeatable = operation.repeatable
            if operation.patience is not None:
                request.patience = operation.patience
        if not service.reached:
            request.patience = 0  # more likely a wrong URL than an outage
        return request

    def _count(self, operation: Operation, request: Request) -> None:
        self._service.reached |= request.sent > 0
        if isinstance(operation, Call):
            operation.sent += request.sent


def _first_page(operation: Operation) -> Read | None:
    """A whole view may be more than the service puts in one answer."""
    if isinstance(operation, Read) and operation.max_bytes is None:
        return replace(operation, max_bytes=PAGE_BYTES)
    return None


class ServiceListener:
    """Follows a stream of the owner's notifications, and opens another whenever it ends."""

    attached = False  # the database cannot see this process

    def __init__(self, service: Service, owner: str, deliver: Callable[[Message], None]) -> None:
        self.listening = False
        self.gaps = 0
        self.problem: str | None = None
        self._service = service
        self._path = f"v1/notifications?owner={quote(owner, safe='')}&wait_seconds=60"
        self._deliver = deliver
        self._gap_start: float | None = None
        self._past_gaps = 0.0

    @property
    def gap_seconds(self) -> float:
        ongoing = 0.0 if self._gap_start is None else time.monotonic() - self._gap_start
        return self._past_gaps + ongoing

    async def run(self) -> None:
        session, delay = Session(self._service.dsn, None, 1), 0.0
        try:
            while True:
                try:
                    session.token = self._service.checked_token()
                    await self._follow(session)
                    delay = 0.02
                except (CoordinatorError, ValueError) as error:
                    self._stopped(str(error))
                    delay = min(delay * 2 + 0.1, 10.0)
                await asyncio.sleep(delay)
        finally:
            self.listening = False
            session.close()

    async def _follow(self, session: Session) -> None:
        async with session.astream(Request("GET", self._path, timeout=_STREAM_SILENCE)) as response:
            async for line in response.aiter_lines():
                if line.startswith("data:"):
                    self._started()
                    self._deliver(json.loads(line.removeprefix("data:")))

    def _started(self) -> None:
        if self._gap_start is not None:
            self._past_gaps, self._gap_start = self.gap_seconds, None
        self.listening, self.problem = True, None

    def _stopped(self, problem: str) -> None:
        self.problem = problem
        if self.listening:
            self.listening = False
            self.gaps += 1
            self._gap_start = time.monotonic()
            self._deliver({"work": True, "resync": True})
