"""The two public clients: a client, joined with the declaring and running of tasks."""

from datetime import timedelta
from typing import Unpack

from coordinator.client.async_client import AsyncClient
from coordinator.client.sync_client import SyncClient
from coordinator.simulation.methods import asimulate, simulate
from coordinator.worker.app import App
from coordinator.worker.loop.worker import DEFAULT_CONCURRENCY, Worker, WorkOptions, workers_of


class BaseCoordinator(App):
    def worker(
        self, concurrency: int = DEFAULT_CONCURRENCY, **options: Unpack[WorkOptions]
    ) -> Worker:
        """A worker that has not started: `run` or `arun` it, and `stop` it."""
        return Worker(self, concurrency, **options)

    def stop_work(self, grace: float | timedelta | None = None) -> None:
        """`Worker.stop` for every worker of this coordinator that runs in this process."""
        for worker in workers_of(self):
            worker.stop(grace)


class Coordinator(BaseCoordinator, SyncClient):
    """Acquires slots, enqueues jobs and runs them. Safe to share between threads."""

    simulate = simulate

    def work(self, concurrency: int = DEFAULT_CONCURRENCY, **options: Unpack[WorkOptions]) -> None:
        """Run jobs of the declared tasks, up to `concurrency` at once, until stopped."""
        self.worker(concurrency, **options).run()


class AsyncCoordinator(BaseCoordinator, AsyncClient):
    """A `Coordinator` whose calls are awaited. Not tied to one event loop."""

    simulate = asimulate

    async def work(
        self, concurrency: int = DEFAULT_CONCURRENCY, **options: Unpack[WorkOptions]
    ) -> None:
        """Run jobs of the declared tasks, up to `concurrency` at once, until stopped."""
        await self.worker(concurrency, **options).arun()
