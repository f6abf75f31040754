"""Lets a long poll wait for a notification while it holds no database connection.

In SQL, `_notify(owner, payload)` reaches every server when the owner's name starts with `http:`.
That name is the topic to wait on. A notification is only a hint: a waiter always asks again.
"""

import asyncio
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import Request

from coordinator.db.transport import Message

OWNER = "http:"
# How long a waiter goes without asking again, with and without working notifications.
_BACKSTOP = 15.0
_POLL = 1.0


class Waiter:
    def __init__(self, hints: "Hints", seconds: float, wanted: Callable[[Message], bool]) -> None:
        self.client_left = False
        self.messages: deque[Message] = deque(maxlen=1000)
        """The latest hints, for callers that care what they said."""
        self._hints = hints
        self._deadline = time.monotonic() + seconds
        self._wanted = wanted
        self._hinted = asyncio.Event()

    async def again(self, wake_in: float | None = None) -> bool:
        """Wait for a hint, or `wake_in` seconds. False: the time is up, or nobody is listening."""
        left = self._deadline - time.monotonic()
        if left <= 0 or self.client_left or self._hints.closed:
            return False
        pause = (_BACKSTOP if self._hints.listening() else _POLL) * random.uniform(0.7, 1)
        pause = min(pause, left, left if wake_in is None else max(wake_in, 0.005))
        timer = asyncio.get_running_loop().call_later(pause, self._hinted.set)
        try:
            await self._hinted.wait()
        finally:
            timer.cancel()
        self._hinted.clear()
        return not (self.client_left or self._hints.closed)

    def _hear(self, message: Message) -> None:
        if "to" not in message or self._wanted(message):
            self.messages.append(message)
            self._hinted.set()

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.client_left = True
        self._hinted.set()


class Hints:
    def __init__(self, listening: Callable[[], bool]) -> None:
        self.listening = listening
        self.closed = False
        self._waiters: defaultdict[str, dict[Waiter, None]] = defaultdict(dict)

    @property
    def count(self) -> int:
        return len({waiter for waiters in self._waiters.values() for waiter in waiters})

    @contextmanager
    def waiting(
        self,
        request: Request | None,
        *topics: str,
        seconds: float,
        wanted: Callable[[Message], bool] = lambda message: True,
    ) -> Iterator[Waiter]:
        """Enter before the first look at the database, so that no hint falls in between."""
        waiter = Waiter(self, seconds, wanted)
        watch = asyncio.create_task(waiter._watch(request)) if request else None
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
        groups = (
            [self._waiters.get(message["to"], {})] if "to" in message else self._waiters.values()
        )
        for waiters in groups:
            for waiter in waiters:
                waiter._hear(message)

    def close(self) -> None:
        """Have every long poll answer now, so that the server can stop."""
        self.closed = True
        self.deliver({})
