"""Starts and stops machines in the background.

Each template has its own room for starts, and for stops, so commands that hang hold up no others.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any

from coordinator.runners.provisioner.config import Config
from coordinator.runners.provisioner.fleet import Machine
from coordinator.runners.provisioner.providers import (
    Launch,
    Provider,
    ProviderError,
    ProviderTimeout,
)
from coordinator.runners.provisioner.templates import Templates

log = logging.getLogger("coordinator.provisioner")

STOP_AGAIN_SECONDS = 5.0
_LINGER_SECONDS = 300.0  # a cloud may list a machine for minutes while it shuts down


class Launcher:
    def __init__(
        self,
        config: Config,
        provider: Provider,
        templates: Templates,
        prefix: str,
        url: str,
        on_failure: Callable[[], None],
    ) -> None:
        self._config = config
        self._provider = provider
        self._templates = templates
        self._prefix = prefix
        self._url = config.runner_url or url
        self._on_failure = on_failure
        self._room: defaultdict[tuple[str, str], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(config.provider.parallel)
        )
        self._queued: set[Machine] = set()
        self._starts: dict[Machine, asyncio.Task[None]] = {}
        self._stops: dict[Machine, asyncio.Task[None]] = {}
        self._removals: dict[Machine, asyncio.Task[None]] = {}

    def start(self, machine: Machine, bootstrap_token: str) -> None:
        self._queued.add(machine)
        _run(self._starts, machine, self._start(machine, bootstrap_token))
        self._starts[machine].add_done_callback(lambda _: self._after_start(machine))

    def stop(self, machine: Machine) -> None:
        """Again and again, until it is removed."""
        if machine in self._starts:
            self._starts[machine].cancel()
        if machine not in self._stops:
            _run(self._stops, machine, self._stop(machine))

    def remove(self, machine: Machine) -> None:
        if machine in self._stops:
            self._stops[machine].cancel()
        _run(self._removals, machine, self._remove(machine))

    def drop_queued(self, template: str | None = None) -> None:
        """Give up the starts that have not begun."""
        for machine in self._queued:
            if template in (None, machine.template):
                self._starts[machine].cancel()

    async def finish_starts(self, seconds: float) -> None:
        self.drop_queued()
        await _finish(self._starts, seconds)

    async def close(self, seconds: float) -> None:
        await _finish(self._starts, 0)
        await _finish(self._stops, 0)
        await _finish(self._removals, seconds)

    async def _start(self, machine: Machine, bootstrap_token: str) -> None:
        async with self._room["start", machine.template]:
            self._queued.discard(machine)
            try:
                await self._provider.start(self._launch(machine, bootstrap_token))
            except asyncio.CancelledError:
                if not machine.enrolled:
                    machine.may_appear_until = time.monotonic() + self._provider.list_delay
                raise
            except ProviderError as error:
                machine.failure = str(error)
                if not machine.enrolled:
                    self._templates.failed(machine, str(error))
                    if isinstance(error, ProviderTimeout):
                        machine.may_appear_until = time.monotonic() + self._provider.list_delay
                        self.drop_queued(machine.template)  # each would wait as long
            else:
                machine.started = True
                self._templates.worked(machine.template, booted=False)
                log.info("started %s", machine.name)

    def _after_start(self, machine: Machine) -> None:
        self._queued.discard(machine)
        machine.starting, machine.seen_at = False, time.monotonic()
        if not machine.started:
            machine.unwanted = machine.unwanted or not (machine.failure or machine.enrolled)
            self._on_failure()

    def _launch(self, machine: Machine, bootstrap_token: str) -> Launch:
        template = self._config.templates[machine.template]
        labels = ",".join(template.labels)
        known = {"prefix": self._prefix, "template": machine.template, "labels": labels}
        environment = template.env | {
            "COORDINATOR_URL": self._url,
            "COORDINATOR_BOOTSTRAP_TOKEN": bootstrap_token,
            "COORDINATOR_LABELS": labels,
            "COORDINATOR_IDLE_TIMEOUT": f"{template.idle_timeout:f}",
            "COORDINATOR_MACHINE": machine.name,
            "COORDINATOR_PROVIDER": self._config.provider.kind,
        }
        placeholders = template.vars | known | {"name": machine.name}
        return Launch(machine.name, placeholders, template.runner, environment)

    async def _stop(self, machine: Machine) -> None:
        log.debug("stopping %s: %s", machine.name, machine.stop_reason)
        if start := self._starts.get(machine):
            await asyncio.wait([start])
        overdue_at = time.monotonic() + self._config.provider.stop_grace + _LINGER_SECONDS
        while True:
            try:
                async with self._room["stop", machine.template]:
                    await self._provider.stop(machine.name)
                machine.stopped = True
                trouble = "it is still listed" if time.monotonic() > overdue_at else None
            except ProviderError as error:
                trouble = str(error)
            await asyncio.sleep(STOP_AGAIN_SECONDS)
            # Many commands fail for a machine that has just gone, and that is no news.
            if trouble and not machine.misses:
                first = not any(each.stuck for each in self._stops)
                machine.stuck = f"cannot stop {machine.name}: {trouble}"
                log.log(logging.WARNING if first else logging.DEBUG, "%s", machine.stuck)

    async def _remove(self, machine: Machine) -> None:
        async with self._room["stop", machine.template]:
            await self._provider.remove(machine.name)


def _run(
    tasks: dict[Machine, asyncio.Task[None]], machine: Machine, work: Coroutine[Any, Any, None]
) -> None:
    tasks[machine] = asyncio.create_task(work)
    tasks[machine].add_done_callback(lambda _: tasks.pop(machine))


async def _finish(tasks: dict[Machine, asyncio.Task[None]], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await asyncio.gather(*tasks.values(), return_exceptions=True)
