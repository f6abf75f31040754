"""coordinator's tickets: callers that each acquire a slot, do the work, and ask again."""

import asyncio

from benchmarks.common import Tuning, handle, serve
from benchmarks.peer_coordinator import CoordinatorPeer

TUNING: Tuning = {"slots": {"waiters": 2}}  # in each process


class TicketPeer(CoordinatorPeer):
    tuning = TUNING

    async def enqueue_many(self, count: int) -> None:
        """A ticket's owner asks when it is ready to work."""

    async def work(self) -> None:
        async def take_turns() -> None:
            while True:
                async with self.co.acquire(self.resource):
                    await handle(0)

        await asyncio.gather(*(take_turns() for _ in range(int(self.options["waiters"]))))


if __name__ == "__main__":
    serve(TicketPeer())
