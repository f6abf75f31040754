"""What a client has open in one process. A fork or `close()` starts a fresh one."""

import asyncio
import contextlib

from coordinator.client.background import Background
from coordinator.client.polling import JobPoller, TicketPoller
from coordinator.client.renewal import Renewer
from coordinator.db.coalescing import Coalescer
from coordinator.db.maintenance import maintain
from coordinator.db.operations import Operation, Row
from coordinator.db.transport import Listener, Message, Transport
from coordinator.db.waiting import Flag
from coordinator.errors import DatabaseUnavailable

_CLOSING_GRACE = 3.0
_RETRY_SECONDS = 0.25


class ClientState:
    """Connections for callers, for the background and for listening, each opened on first use.

    The background makes only calls that wait for no lock, so that nothing a caller does can hold
    up a renewal.
    """

    def __init__(self, transport: Transport, owner: str, call_connections: int) -> None:
        timeout = transport.brief_timeout
        self.owner = owner
        self.background = Background()
        self.calls = transport.pool(call_connections)
        # Apart from `calls`, or a blocking call on a loop's thread could wait for that loop.
        self.async_calls = transport.pool(call_connections)
        self.coalesced_calls = Coalescer(self.calls, transport.retry_for)
        self.coalesced_async_calls = Coalescer(self.async_calls, transport.retry_for)
        self.has_async_callers = False
        self.background_calls = transport.pool()
        self.listener = transport.listener(owner, self._deliver, self.background_calls)
        self.worker_listeners: set[Listener] = set()
        self.renewer = Renewer(self.background, self.background_calls, timeout)
        self.ticket_poller = TicketPoller(self.background_calls, lambda: self.listener, timeout)
        self.job_poller = JobPoller(self.background_calls, lambda: self.listener, timeout, owner)
        self.receipt_waiters: dict[Flag, str] = {}
        self.schedules_changed = Flag()
        self.started = False
        self._transport = transport
        self._timeout = timeout
        self._retry_lock = asyncio.Lock()

    async def run_through_outage(self, operation: Operation) -> list[Row]:
        """For giving slots back, which is due however long the database is down."""
        pool = self.async_calls if self.has_async_callers else self.calls
        with contextlib.suppress(DatabaseUnavailable):
            return await pool.arun(operation)
        async with self._retry_lock:  # thousands may wait, so one tries for all
            while True:
                with contextlib.suppress(DatabaseUnavailable):
                    return await pool.arun(operation)
                await asyncio.sleep(_RETRY_SECONDS)

    def start_listening(self) -> None:
        if not self.started:
            for work in (
                self.listener.run,
                self.ticket_poller.run,
                self.job_poller.run,
                self.maintain,
            ):
                self.background.keep_running(work)
            self.started = True

    def close(self) -> None:
        self.ticket_poller.close()
        self.job_poller.close()
        self.background.stop(_CLOSING_GRACE)
        self.renewer.close()
        for pool in (self.calls, self.async_calls, self.background_calls):
            pool.close()

    async def maintain(self) -> None:
        await asyncio.sleep(1)  # so that a short-lived process skips it
        if self._transport.needs_housekeeping:
            await maintain(self.background_calls, self._timeout, self.schedules_changed)

    def _deliver(self, message: Message) -> None:
        if "granted" in message:
            self.ticket_poller.granted(message)
        if "cancel" in message:
            self.renewer.renew_now(message["cancel"])
        if "ended" in message:
            self.ticket_poller.ended(message["ended"])
            self.job_poller.ended(message["ended"])
        if "wake_in" in message:
            self.ticket_poller.poll_in(message["wake_in"])
        if "receipt" in message or message.get("resync"):
            for flag, receipt in self.receipt_waiters.copy().items():
                if message.get("receipt", receipt) == receipt:
                    flag.set()
        if "schedules" in message:
            self.schedules_changed.set()
        if message.get("work"):
            self.ticket_poller.poll_in(0.0)
        if message.get("resync"):
            self.job_poller.poll_in(0.0)
            self.renewer.renew_now()
