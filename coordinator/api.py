"""The two public clients: a front from `client`, joined with the mixins of the rooms above it."""

from coordinator.client.async_client import AsyncClient
from coordinator.client.sync_client import SyncClient
from coordinator.worker import AsyncWorkMixin, WorkMixin


class Coordinator(WorkMixin, SyncClient):
    """Acquires slots, enqueues jobs and runs them. Safe to share between threads."""


class AsyncCoordinator(AsyncWorkMixin, AsyncClient):
    """A `Coordinator` whose calls are awaited. Not tied to one event loop."""
