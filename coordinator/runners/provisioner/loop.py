"""The provisioner's three loops. One turns demand into machines, one lists them, and one asks the
server what has become of them. None waits for another, since any may hang."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from coordinator.errors import CoordinatorError, Unauthenticated
from coordinator.runners.provisioner.config import Config
from coordinator.runners.provisioner.fleet import Fleet, Machine, as_reason
from coordinator.runners.provisioner.launcher import STOP_AGAIN_SECONDS, Launcher
from coordinator.runners.provisioner.link import Link
from coordinator.runners.provisioner.outage import Outage
from coordinator.runners.provisioner.providers import Provider
from coordinator.runners.provisioner.templates import Templates

log = logging.getLogger("coordinator.provisioner")

_BATCH = 250
_SURVEY_SECONDS = 2.0
_SETTLE_SECONDS = 15.0  # for runners to be heard again after an outage of the service
_LAST_STARTS_SECONDS = 5.0


class Provisioner:
    def __init__(
        self, config: Config, link: Link, provider: Provider, prefix: str, drain: float
    ) -> None:
        self._config = config
        self._link = link
        self._provider = provider
        self._drain = drain
        self._fleet = Fleet(provider, prefix)
        self._machines = self._fleet.machines.values()
        self._templates = Templates(config.templates, self._machines)
        self._survey_due = asyncio.Event()
        self._launcher = Launcher(
            config, provider, self._templates, prefix, link.url, self._survey_due.set
        )
        self._service, self._listing = Outage("use the service"), Outage("list the machines")
        self._began_at = time.monotonic()
        self._listed = asyncio.Event()
        self._surveyed = asyncio.Event()
        self._changed = asyncio.Event()
        self._signals = 0
        self._leaving = self._left = False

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
        return self._listed.is_set() and not (self._machines or self._templates.blind)

    async def _leave(self) -> None:
        """Stop the machines that have no work, and with `drain` wait for the others too."""
        await self._launcher.finish_starts(_LAST_STARTS_SECONDS)
        self._leaving = True
        self._survey_due.set()
        if self._drain:
            log.info("draining for up to %g s", self._drain)
            await _until(
                lambda: self._signals > 1 or (self._left and not self._machines), self._drain
            )
        await _until(
            lambda: (
                self._signals > 1
                or "_survey" in self._service.failing
                or (self._left and not any(each.going for each in self._machines))
            ),
            self._config.provider.stop_grace + 2 * STOP_AGAIN_SECONDS,
        )
        if self._machines:
            log.info("machines left to finish, or to the next run: %d", len(self._machines))

    async def _meet_demand(self) -> None:
        await self._listed.wait()
        await self._surveyed.wait()
        self._changed.clear()
        if self._link.refusal:
            await _wait(self._changed, _SURVEY_SECONDS)
            return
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
            await _wait(self._changed, 0.5 if at_once else 0.02)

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
                "provider_runner_id": machine.name,
                "labels": self._config.templates[key].labels,
                "boot_timeout_seconds": self._config.templates[key].boot_timeout,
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
        interval = self._provider.interval
        # A second look decides whether a machine is gone, and a job may be waiting for that.
        in_doubt = any(each.misses == 1 for each in self._machines)
        await asyncio.sleep(min(interval / 2, 1) if in_doubt or self._leaving else interval)

    async def _survey(self) -> None:
        self._survey_due.clear()
        began, leaving = time.monotonic(), self._leaving
        for machine in self._unwanted():
            machine.unwanted = True
        asked = [each for each in self._machines if each.recorded][:10_000]
        ended = {each: news for each in asked if (news := self._news_of_end(each))}
        ended = dict(list(ended.items())[:500])
        statuses = await self._link.survey(
            {
                "machines": [each.name for each in asked],
                "ended": list(ended.values()),
                "unwanted": [each.name for each in asked if each.unwanted],
                "leaving": leaving,
            }
        )
        for machine in ended:
            machine.failure = None
        for status in statuses:
            self._update(self._fleet.adopt(status["name"], status.get("template")), status)
        self._left = leaving and all(each.unwanted for each in self._unwanted())
        self._surveyed.set()
        self._changed.set()
        await asyncio.sleep(min(time.monotonic() - began, 1))  # leaves the server time for others
        if not any(self._news_of_end(each) for each in self._machines if each not in ended):
            in_doubt = any(each.misses and began - each.missed_at < 3 for each in self._machines)
            await _wait(self._survey_due, 0.2 if in_doubt or self._leaving else _SURVEY_SECONDS)

    def _unwanted(self) -> list[Machine]:
        if self._leaving:
            return [m for m in self._machines if m.spare or (self._drain and not m.has_job)]
        return self._templates.surplus()

    def _news_of_end(self, machine: Machine) -> dict[str, Any] | None:
        """What to tell the server of a machine that has failed or gone."""
        if machine.starting or machine.activity == "ended" or self._link.refusal:
            return None
        if machine.failure:
            reason = machine.failure
        elif not machine.misses:
            return None
        elif machine.stop_reason and not machine.has_job:
            reason = "it was stopped" if machine.activity != "done" else "it exited"
        elif self._provider.exact or (self._fleet.seems_gone(machine) and self._settled(machine)):
            reason = "it is no longer listed"
            if not (machine.enrolled or machine.inherited):
                reason = "it ended before it enrolled: see its log"
        else:
            return None
        certain = self._provider.exact and machine.misses > 0
        return {"name": machine.name, "reason": as_reason(reason), "certain": certain}

    def _settled(self, machine: Machine) -> bool:
        """Whether the service has been there to hear its runner."""
        since = max(self._link.broke_at, self._began_at if machine.inherited else -math.inf)
        return time.monotonic() - since > _SETTLE_SECONDS

    def _update(self, machine: Machine, status: dict[str, Any]) -> None:
        was_ended, had_job = machine.activity == "ended", machine.has_job
        machine.activity, machine.has_job = status["activity"], status.get("has_job", False)
        if status.get("enrolled") and not machine.enrolled:
            machine.enrolled = True
            self._templates.worked(machine.template, booted=True)
        if machine.activity != "silent":  # as all may seem, after an outage
            since = min(machine.spare_since, time.monotonic())
            machine.spare_since = since if status.get("spare") else math.inf
        machine.unwanted = machine.unwanted and not machine.has_job
        machine.stop_reason = machine.stop_reason or status.get("stop")
        useless = machine.spare or (machine.activity == "silent" and self._settled(machine))
        if self._link.refusal and useless and not machine.has_job:  # no poll will give it one
            machine.stop_reason, machine.unwanted = "the token has lapsed", True
        if (failure := status.get("failure")) and not was_ended:
            if machine.started and not machine.enrolled:
                self._templates.failed(machine.template, failure, in_boot=True)
            elif had_job:
                log.warning("%s was lost with its job: %s", machine.name, failure)
        closed = machine.activity == "ended" or (self._link.refusal and not machine.has_job)
        if closed and machine.stop_reason and self._fleet.has_left(machine):
            log.log(logging.INFO if machine.enrolled else logging.DEBUG, "%s ended", machine.name)
            del self._fleet.machines[machine.name]
            self._launcher.remove(machine)
        elif machine.stop_reason:
            self._launcher.stop(machine)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def _until(condition: Callable[[], object], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110 (many things change it)
        await asyncio.sleep(0.1)


async def _repeat(work: Callable[[], Awaitable[None]], outage: Outage) -> None:
    """Repeat `work` for ever. The server and the provider may both be down for a while."""
    delay = 0.0
    while True:
        try:
            await work()
        except CoordinatorError as error:
            outage.failed(work.__name__, error)
            delay = min(max(delay * 2, 0.1), 2.0)
            await asyncio.sleep(delay)
        else:
            outage.worked(work.__name__)
            delay = 0.0
