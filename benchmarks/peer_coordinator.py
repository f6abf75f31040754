"""coordinator with its defaults: durable commits, history on. Global limit: a resource."""

import asyncio
import subprocess
import sys

from benchmarks.common import LIMIT, STEPS, Tuning, handle, serve, settings, step
from coordinator import AsyncCoordinator, current_job

# resources = how many other resources exist, each with a job waiting
# open_enqueue = `snapshot` leaves an enqueue uncommitted, in place of its old snapshot
# interval, local, powered_off = `reclaim`'s provider, and whether a lost machine closes nothing
TUNING: Tuning = {
    "drain": {"concurrency": 2000, "open_enqueue": 0},
    "steps": {"concurrency": 1000},
    "latency": {"concurrency": 8},
    "slots": {"concurrency": 8, "resources": 0, "days": 30},
    "fleet": {"interval": 2, "local": 0, "powered_off": 0},
}


class CoordinatorPeer:
    package = "pg-coordinator"
    tuning = TUNING
    unfinished = "SELECT queued + busy > 0 FROM coordinator.totals"

    def __init__(self) -> None:
        self.options = settings().options(self.tuning)
        self.resource = "slots" if settings().workload == "slots" else "default"
        self.co = AsyncCoordinator(settings().dsn, schema="coordinator")

    async def install(self) -> None:
        # Imported here, so that a worker's memory is measured without the installer's libraries.
        # By the command, which every commit that `--against` can name has.
        command = [sys.executable, "-m", "coordinator", "db", "upgrade", "--dsn", settings().dsn]
        await asyncio.to_thread(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        await self.co.register_resource("slots", capacity=LIMIT)
        for other in range(int(self.options.get("resources", 0))):
            await self.co.register_resource(f"other-{other}", capacity=LIMIT)
            await self.co.enqueue("other", resource=f"other-{other}")

    async def connect(self) -> None:
        await self.co.inspect(0)

    async def enqueue(self, sent: int) -> None:
        await self.co.enqueue("job", {"sent": sent}, resource=self.resource)

    async def enqueue_many(self, count: int) -> None:
        await self.co.enqueue_many("job", [{"sent": 0}] * count, resource=self.resource)

    async def enqueue_ranked(self, count: int, priority: int) -> None:
        jobs = [{"sent": 0}] * count
        await self.co.enqueue_many("job", jobs, resource=self.resource, priority=priority)

    async def work(self) -> None:
        async def plain(sent: int) -> None:
            await handle(sent)

        async def in_steps(sent: int) -> None:
            for name in STEPS:
                await current_job().astep(name, step)
            await handle(sent)

        handler = in_steps if settings().workload == "steps" else plain
        self.co.task(handler, name="job", resource=self.resource)
        await self.co.work(int(self.options["concurrency"]), resources=[self.resource])


if __name__ == "__main__":
    serve(CoordinatorPeer())
