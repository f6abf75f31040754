"""The provisioner's three loops. One turns demand into machines, one lists them, and one asks the
server what has become of them. None waits for another, since any may hang."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from coordinator.db.http.session import TokenLapsed
from coordinator.db.waiting import Flag
from coordinator.errors import CoordinatorError, Unauthenticated
from coordinator.runners.provisioner.config import Config
from coordinator.runners.provisioner.fleet import Fleet
from coordinator.runners.provisioner.launcher import STOP_AGAIN_SECONDS, Launcher
from coordinator.runners.provisioner.link import Link
from coordinator.runners.provisioner.outage import Outage
from coordinator.runners.provisioner.providers import Provider
from coordinator.runners.provisioner.survey import Surveyor
from coordinator.runners.provisioner.templates import Templates

log = logging.getLogger("coordinator.provisioner")

_BATCH = 250
_LAST_STARTS_SECONDS = 5.0


class Provisioner:
    def __init__(
        self, config: Config, link: Link, provider: Provider, prefix: str, drain: float
    ) -> None:
        self._config = config
        self._link = link
        self._provider = provider
        self._drain = drain
        self._fleet = Fleet(prefix)
        self._machines = self._fleet.machines.values()
        self._templates = Templates(config.templates, self._machines)
        self._survey_due = Flag()
        self._launcher = Launcher(
            config, provider, self._templates, prefix, link.url, self._survey_due.set
        )
        self._surveyor = Surveyor(
            link, provider, self._fleet, self._templates, self._launcher, draining=drain > 0
        )
        self._service, self._listing = Outage("use the service"), Outage("list the machines")
        self._listed = Flag()
        self._surveyed = Flag()
        self._changed = Flag()
        self._signals = 0

    def stop(self) -> None:
        self._signals += 1

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            polling = group.create_task(_repeat(self._meet_demand, self._service))
            others = [
                group.create_task(_repeat(self._list, self._listing)),
                group.create_task(_repeat(self._survey, self._service)),
            ]
            await _until(lambda: self._signals or (self._link.cut_off and self._is_empty()))
            polling.cancel()
            await asyncio.wait([polling])
            if self._signals:
                await self._leave()
            for loop in others:
                loop.cancel()
        await self._launcher.close(0 if self._signals > 1 else self._config.provider.stop_grace)
        if self._link.cut_off:
            raise Unauthenticated(str(self._link.refusal))

    def _is_empty(self) -> bool:
        return self._fleet.listings > 1 and not (self._machines or self._templates.blind)

    async def _leave(self) -> None:
        """Stop the machines that have no work, and with `drain` wait for the others too."""
        await self._launcher.finish_starts(_LAST_STARTS_SECONDS)
        self._surveyor.leaving = True
        self._survey_due.set()
        if self._drain:
            log.info("draining for up to %g s", self._drain)
            await _until(lambda: self._may_leave(not self._machines), self._drain)
        await _until(
            lambda: (
                self._may_leave(not self._is_stopping_any()) or "_survey" in self._service.failing
            ),
            self._config.provider.stop_grace + 2 * STOP_AGAIN_SECONDS,
        )
        if self._machines:
            log.info("machines left to finish, or to the next run: %d", len(self._machines))

    def _may_leave(self, done: bool) -> bool:
        return self._signals > 1 or (self._surveyor.left and done)

    def _is_stopping_any(self) -> bool:
        return any(each.going for each in self._machines)

    async def _meet_demand(self) -> None:
        await self._listed.await_set()
        await self._surveyed.await_set()
        self._changed.clear()
        if not self._link.refusal:
            with contextlib.suppress(TokenLapsed):
                await self._poll()
                return
            self._survey_due.set()  # which says so
        await self._changed.await_set()

    async def _poll(self) -> None:
        if not self._service.failing:
            await self._create([(key, None) for key in self._templates.warm_shortfall()[:_BATCH]])
        templates = self._templates.advertisement()
        slots = [template["available_slots"] for template in templates]
        # A waiting poll cannot learn of a slot that comes free, or of a pool to refill.
        may_wait_long = all(slots) and not any(t.warm for t in self._config.templates.values())
        answer = await self._link.poll(
            {
                "wait_seconds": 30 if may_wait_long and not self._service.failing else 1,
                "reservation_ttl_seconds": math.ceil(self._config.reservation_ttl),
                "max_reservations": min(sum(slots), _BATCH),
                "templates": templates,
                "release_unfilled": True,
            }
        )
        await self._fill(answer["reservations"])
        adopted = answer.get("newly_reserved_count", 0) - sum(
            each["count"] for each in answer["reservations"]
        )
        to_stop = map(self._fleet.machines.get, answer["terminate_provider_runner_ids"])
        if adopted or any(not (each and each.stop_reason) for each in to_stop):
            self._survey_due.set()
        if not answer.get("newly_reserved_count"):
            # Such a poll may have come back at once, and would again.
            at_once = answer["terminate_provider_runner_ids"] or not any(slots)
            await self._changed.await_set(0.5 if at_once else 0.02)

    async def _fill(self, reservations: list[dict[str, Any]]) -> None:
        # Those with the most labels first, as the server counted them.
        for each in sorted(reservations, key=lambda each: -len(each["labels"])):
            chosen = self._templates.choose(each["labels"], each["count"])
            await self._create([(key, each["reservation_id"]) for key in chosen])

    async def _create(self, wanted: Sequence[tuple[str, str | None]]) -> None:
        """The server learns of each first, so that no machine exists that it cannot judge."""
        if not wanted:
            return
        machines = [self._fleet.add(key, spare=not reservation) for key, reservation in wanted]
        instances = [
            {
                "template_key": key,
                "boot": {
                    "provider_runner_id": machine.name,
                    "labels": self._config.templates[key].labels,
                    "timeout_seconds": self._config.templates[key].boot_timeout,
                },
            }
            | ({"reservation_id": reservation} if reservation else {})
            for machine, (key, reservation) in zip(machines, wanted, strict=True)
        ]
        tokens: dict[int, str] = {}
        try:
            made = await self._link.record(self._config.provider.kind, instances)
            tokens = {each["request_index"]: each["bootstrap_token"] for each in made}
        finally:
            for place, machine in enumerate(machines):
                machine.recorded = True
                if place in tokens:
                    self._launcher.start(machine, tokens[place])
                else:  # if the answer was lost, the server still counts on it
                    machine.starting, machine.unwanted = False, True
                    self._survey_due.set()

    async def _list(self) -> None:
        asked_at = time.monotonic()
        try:
            listed = await self._provider.list()
        except CoordinatorError as error:
            self._templates.blind = str(error)
            self._listed.set()
            raise
        if self._fleet.note_listing(listed, asked_at):
            self._survey_due.set()
        self._templates.blind = None
        self._listed.set()
        await asyncio.sleep(pause := min(self._provider.interval / 2, 1))
        # A second look decides whether a machine is gone, and a job may be waiting for that.
        if not any(each.misses == 1 for each in self._machines):
            await _until(
                lambda: self._surveyor.leaving and self._is_stopping_any(),
                self._provider.interval - pause,
            )

    async def _survey(self) -> None:
        self._survey_due.clear()
        began = time.monotonic()
        pause = await self._surveyor.survey()
        self._surveyed.set()
        self._changed.set()
        await asyncio.sleep(min(time.monotonic() - began, 1))  # leaves the server time for others
        await self._survey_due.await_set(pause)


async def _until(condition: Callable[[], object], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and (left := deadline - time.monotonic()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(min(left, 0.1))


async def _repeat(work: Callable[[], Awaitable[None]], outage: Outage) -> None:
    """Repeat `work` for ever. The server and the provider may both be down for a while."""
    delay = 0.0
    task = asyncio.current_task()
    while task and not task.cancelling():  # a library may swallow the cancellation
        try:
            await work()
        except CoordinatorError as error:
            outage.failed(work.__name__, error)
            delay = min(max(delay * 2, 0.1), 2.0)
            await asyncio.sleep(delay)
        else:
            outage.worked(work.__name__)
            delay = 0.0
