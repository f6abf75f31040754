"""What a coordinator's tasks run with, and so what a handler's own process must set up again."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from coordinator.client.core import Core
from coordinator.db.postgres.database import Database

log = logging.getLogger("coordinator.worker")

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
            await await_fully(hook())

    async def shut_down(self) -> None:
        for hook in reversed(self.shutdown):
            try:
                await await_fully(hook())
            except Exception:
                log.exception("a shutdown hook failed")


@dataclass
class Setup:
    core: Core
    hooks: Hooks = field(default_factory=Hooks)
    module: str | None = None  # where a command found the coordinator; otherwise in `__main__`
    logging: tuple[Callable[[Any], None], Any] | None = None  # how that command set logging up
    sandbox: tuple[str, str] | None = None  # the DSN and schema that a test has pointed it at

    def enter_sandbox(self, dsn: str, schema: str) -> None:
        self.sandbox = dsn, schema
        self.core.transport = Database(dsn, schema, None, retry_for=30, timeout=15)
        self.core.close()

    def use_service(self, url: str) -> None:
        """On a runner, a job has only its attempt's token, whatever DSN its application gave."""
        from coordinator.db.http.transport import Service  # httpx is slow to import

        old = self.core.transport
        self.core.transport = Service(url, None, retry_for=old.retry_for, timeout=old.timeout)
        self.core.close()


async def await_fully(value: object) -> None:
    while inspect.isawaitable(value):
        value = await value
