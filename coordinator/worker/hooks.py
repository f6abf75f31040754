"""Functions that a worker calls around its life and around each job."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from coordinator.worker.threads import HandlerThread

logger = logging.getLogger("coordinator.worker")

Hook = Callable[..., object]


@dataclass
class Hooks:
    startup: list[Hook] = field(default_factory=list)
    child_startup: list[Hook] = field(default_factory=list)
    shutdown: list[Hook] = field(default_factory=list)
    before_job: list[Hook] = field(default_factory=list)
    after_job: list[Hook] = field(default_factory=list)

    async def start(self) -> None:
        for hook in self.startup:
            await call_hook(hook)

    async def shut_down(self) -> None:
        for hook in reversed(self.shutdown):
            try:
                await call_hook(hook)
            except Exception:
                logger.exception("a shutdown hook failed")


async def call_hook(hook: Hook, *args: Any, thread: HandlerThread | None = None) -> None:
    """Call a plain or async hook; given a job's thread, with that thread's context variables."""
    if thread is None:
        await settle(hook(*args))
    elif inspect.isawaitable(value := await thread.call(hook, *args)):
        await asyncio.create_task(settle(value), context=thread.context)


async def settle(value: object) -> None:
    while inspect.isawaitable(value):
        value = await value
