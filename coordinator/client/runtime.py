"""What a client has open in one process. A fork or `close()` starts a fresh one."""

import asyncio
import contextlib
import logging
import random

from coordinator.client.background import Background
from coordinator.client.keeper import Keeper
from coordinator.client.polling import Endings, Tickets
from coordinator.db.operations import Call, Operation, Row
from coordinator.db.sharing import Sharing
from coordinator.db.transport import Listener, Message, Transport
from coordinator.db.waiting import Flag
from coordinator.errors import CoordinatorError, DatabaseUnavailable

log = logging.getLogger("coordinator")

_CLOSING_GRACE = 3.0
_KNOCK_EVERY = 0.25


class Runtime:
    """Three connections, each opened on first use: for calls, for upkeep, and for listening.

    Upkeep has its own, and makes only calls that wait for no lock, so that nothing a caller does
    can hold up a renewal.
    """

    def __init__(
        self, transport: Transport, owner: str, call_connections: int, silence: float
    ) -> None:
        self.owner = owner
        self.background = Background()
        self.calls = transport.lane(call_connections)
        # Apart from `calls`, or a blocking call on a loop's thread could wait for that loop.
        self.async_calls = transport.lane(call_connections)
        self.shared_calls = Sharing(self.calls, transport.patience)
        self.shared_async_calls = Sharing(self.async_calls, transport.patience)
        self.has_async_callers = False
        self.upkeep = transport.lane()
        self.listener = transport.listener(owner, self._deliver, self.upkeep)
        self.worker_listeners: set[Listener] = set()
        self.keeper = Keeper(self.background, self.upkeep, silence)
        self.tickets = Tickets(self.upkeep, lambda: self.listener, silence)
        self.endings = Endings(self.upkeep, lambda: self.listener, silence, owner)
        self.receipt_waiters: dict[Flag, str] = {}
        self.schedules_changed = Flag()
        self.started = False
        self._silence = silence
        self._knocking = asyncio.Lock()

    async def run_through_outage(self, operation: Operation) -> list[Row]:
        """For giving slots back, which is due however long the database stays away."""
        lane = self.async_calls if self.has_async_callers else self.calls
        with contextlib.suppress(DatabaseUnavailable):
            return await lane.arun(operation)
        async with self._knocking:  # thousands may wait, so one tries for all
            while True:
                with contextlib.suppress(DatabaseUnavailable):
                    return await lane.arun(operation)
                await asyncio.sleep(_KNOCK_EVERY)

    def start_listening(self) -> None:
        if not self.started:
            for duty in (self.listener.run, self.tickets.run, self.endings.run, self.maintain):
                self.background.keep_running(duty)
            self.started = True

    def close(self) -> None:
        self.tickets.close()
        self.endings.close()
        self.background.stop(_CLOSING_GRACE)
        self.keeper.close()
        for lane in (self.calls, self.async_calls, self.upkeep):
            lane.close()

    async def maintain(self) -> None:
        """There is no leader: every live client offers, and the database lets one through."""
        await asyncio.sleep(1)  # a short-lived process has better things to do
        while True:
            self.schedules_changed.clear()
            schedule_in = None
            try:
                [due] = await self.upkeep.arun(Call("maintain", patience=0, silence=self._silence))
                details = due["details"] or {}
                schedule_in = details.get("schedule_in")
                if details.get("prune_history"):
                    await self.upkeep.arun(Call("prune_history", patience=0, silence=self._silence))
                wake_in = 60.0 if due["wake_in"] is None else due["wake_in"]
            except CoordinatorError as error:
                log.debug("maintenance failed: %s", error)
                wake_in = 5.0
            pause = min(max(wake_in, 0.25), 60.0) * random.uniform(1, 1.1)
            if await self.schedules_changed.await_set(
                pause if schedule_in is None else min(pause, schedule_in)
            ):
                await asyncio.sleep(0.2)  # changes come in bursts

    def _deliver(self, message: Message) -> None:
        if "granted" in message:
            self.tickets.granted(message)
        if "cancel" in message:
            self.keeper.renew_now(message["cancel"])
        if "ended" in message:
            self.tickets.ended(message["ended"])
            self.endings.ended(message["ended"])
        if "wake_in" in message:
            self.tickets.poll_in(message["wake_in"])
        if "receipt" in message or message.get("resync"):
            for flag, receipt in self.receipt_waiters.copy().items():
                if message.get("receipt", receipt) == receipt:
                    flag.set()
        if "schedules" in message:
            self.schedules_changed.set()
        if message.get("work"):
            self.tickets.poll_in(0.0)
        if message.get("resync"):
            self.endings.poll_in(0.0)
            self.keeper.renew_now()
