"""Lets a long poll wait for a notification while it holds no database connection.

In SQL, `_notify(owner, payload)` reaches every server when the owner's name starts with `http:`.
That name is the topic to wait on. A notification proves nothing: a waiter always asks again.
"""

import asyncio
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import Request

from coordinator.db.transport import Message
from coordinator.service.bodies import until_disconnected

LISTENER_OWNER = "http:"
# How long a waiter goes without asking again, with and without working notifications.
_RECHECK_NOTIFIED = 15.0
_RECHECK_UNNOTIFIED = 1.0


class Waiter:
    def __init__(
        self, polls: "LongPolls", seconds: float, wanted: Callable[[Message], bool]
    ) -> None:
        self.client_left = False
        self.messages: deque[Message] = deque(maxlen=1000)
        """The latest notifications, for callers that care what they said."""
        self._polls = polls
        self._deadline = time.monotonic() + seconds
        self._wanted = wanted
        self._woken = asyncio.Event()

    async def wait(self, wake_in: float | None = None) -> bool:
        """Wait for a notification or `wake_in` seconds. False: time is up, or the caller left."""
        left = self._deadline - time.monotonic()
        if left <= 0 or self.client_left or self._polls.closed:
            return False
        recheck = _RECHECK_NOTIFIED if self._polls.listening() else _RECHECK_UNNOTIFIED
        pause = recheck * random.uniform(0.7, 1)
        pause = min(pause, left, left if wake_in is None else max(wake_in, 0.005))
        timer = asyncio.get_running_loop().call_later(pause, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()
        self._woken.clear()
        return not (self.client_left or self._polls.closed)

    def _receive(self, message: Message) -> None:
        if "to" not in message or self._wanted(message):
            self.messages.append(message)
            self._woken.set()

    async def _notice_disconnect(self, request: Request) -> None:
        await until_disconnected(request)
        self.client_left = True
        self._woken.set()


class LongPolls:
    def __init__(self, listening: Callable[[], bool]) -> None:
        self.listening = listening
        self.closed = False
        self._waiters: defaultdict[str, dict[Waiter, None]] = defaultdict(dict)

    @contextmanager
    def waiting(
        self,
        request: Request | None,
        *topics: str,
        seconds: float,
        wanted: Callable[[Message], bool] = lambda message: True,
    ) -> Iterator[Waiter]:
        """Enter before the first look at the database, so that no notification is missed."""
        waiter = Waiter(self, seconds, wanted)
        watch = asyncio.create_task(waiter._notice_disconnect(request)) if request else None
        for topic in topics:
            self._waiters[topic][waiter] = None
        try:
            yield waiter
        finally:
            if watch:
                watch.cancel()
            for topic in set(topics):
                del self._waiters[topic][waiter]
                if not self._waiters[topic]:
                    del self._waiters[topic]

    def deliver(self, message: Message) -> None:
        """A message without a topic says that anything may have changed."""
        for topic in [message["to"]] if "to" in message else self._waiters:
            for waiter in self._waiters.get(topic, ()):
                waiter._receive(message)

    def close(self) -> None:
        """Have every long poll answer now, so that the server can stop."""
        self.closed = True
        self.deliver({})
