"""The provisioner's two loops: one turns demand into machines, the other watches them end."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from datetime import UTC, datetime
from typing import Any

from coordinator.db.http.session import Request, Session
from coordinator.errors import CoordinatorError
from coordinator.runners.provisioner.config import Config
from coordinator.runners.provisioner.fleet import Fleet, Machine
from coordinator.runners.provisioner.providers import Launch, Provider, ProviderError

log = logging.getLogger("coordinator.provisioner")

_INSTANCES = "provisioners/runner-instances"
_BATCH = 250
_RECONCILE_SECONDS = 2.0
_STOP_AGAIN_SECONDS = 5.0


class Provisioner:
    def __init__(
        self, config: Config, session: Session, provider: Provider, fleet: Fleet, prefix: str
    ) -> None:
        self._config = config
        self._session = session
        self._provider = provider
        self._fleet = fleet
        self._prefix = prefix
        self._listing_works = asyncio.Event()  # without a list, a launch could pass a maximum
        self._changed = asyncio.Event()
        self._reconciled_at = -math.inf
        self._background: set[asyncio.Task[None]] = set()
        self._provider_calls = asyncio.Semaphore(config.provider.parallel)

    async def run(self, stop: asyncio.Event) -> None:
        """Work until `stop` is set. Busy machines are left to finish their job and exit."""
        async with asyncio.TaskGroup() as group:
            loops = [
                group.create_task(_repeat("watch the machines", self._watch)),
                group.create_task(_repeat("poll for demand", self._meet_demand)),
            ]
            await stop.wait()
            for loop in loops:
                loop.cancel()
        await asyncio.gather(*self._background)
        await self._stop_spares()
        await asyncio.gather(*self._background)

    async def _stop_spares(self) -> None:
        """Stop the machines that have no work, and wait for their end, so that the server knows."""
        with contextlib.suppress(CoordinatorError):
            await self._reconcile()
        spares = [machine for machine in self._fleet.machines.values() if machine.spare]
        for machine in spares:
            machine.stop_reason = "the provisioner is stopping"
        self._stop_marked()
        try:
            async with asyncio.timeout(self._config.provider.stop_grace + 2 * _STOP_AGAIN_SECONDS):
                await self._check_machines()
                while any(machine.name in self._fleet.machines for machine in spares):
                    await asyncio.sleep(min(self._provider.interval, 1))
                    await self._check_machines()
        except (CoordinatorError, TimeoutError) as error:
            log.warning("some machines are left to the next run: %s", str(error) or "still up")

    async def _meet_demand(self) -> None:
        await self._listing_works.wait()
        self._changed.clear()
        await self._create(self._fleet.warm_shortfall()[:_BATCH], None)
        templates = self._fleet.advertisement()
        slots = [template["available_slots"] for template in templates]
        # A waiting poll cannot learn of a slot that comes free, or of a pool to refill.
        may_wait_long = all(slots) and not any(t.warm for t in self._config.templates.values())
        request = {
            "wait_seconds": (wait := 30 if may_wait_long else 1),
            "reservation_ttl_seconds": math.ceil(self._config.reservation_ttl),
            "max_reservations": min(sum(slots), _BATCH),
            "templates": templates,
        }
        answer = await self._session.apoll(
            Request("POST", "provisioners/demand/poll", request, timeout=wait + 15)
        )
        self._fleet.adopt(answer["terminate_provider_runner_ids"])
        for name in answer["terminate_provider_runner_ids"]:
            if machine := self._fleet.machines.get(name):
                machine.stop_reason = machine.stop_reason or "the server has no more use for it"
        # Those with the most labels first, as the server counted them.
        for reservation in sorted(answer["reservations"], key=lambda each: -len(each["labels"])):
            chosen = self._fleet.choose(reservation["labels"], reservation["count"])
            await self._create(chosen, reservation["reservation_id"])
        if answer.get("newly_reserved_count", 0) > sum(r["count"] for r in answer["reservations"]):
            self._reconciled_at = -math.inf  # some of the pool was taken
        if not answer.get("newly_reserved_count"):
            # Such a poll may have come back at once, and would again.
            pause = 0.5 if answer["terminate_provider_runner_ids"] or not any(slots) else 0.02
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), pause)

    async def _create(self, templates: Sequence[str], reservation_id: str | None) -> None:
        if not templates:
            return
        reservation_field = {"reservation_id": reservation_id} if reservation_id else {}
        request = {
            "provider_kind": self._config.provider.kind,
            "runner_instances": [{"template_key": key, **reservation_field} for key in templates],
        }
        # A reservation cannot be overfilled, and one left unused holds its jobs up until it ends.
        answer = await self._session.apost(
            f"{_INSTANCES}/batch",
            request,
            repeatable=bool(reservation_id),
            retry_for=self._config.reservation_ttl if reservation_id else 0,
        )
        for instance in answer["runner_instances"]:
            key, instance_id = templates[instance["request_index"]], instance["runner_instance_id"]
            machine = self._fleet.add(key, instance_id, spare=not reservation_id)
            self._in_background(self._launch(machine, instance_id, instance["bootstrap_token"]))

    async def _launch(self, machine: Machine, instance_id: str, bootstrap_token: str) -> None:
        template = self._config.templates[machine.template]
        labels = ",".join(template.labels)
        known = {"prefix": self._prefix, "template": machine.template, "labels": labels}
        environment = template.env | {
            "COORDINATOR_URL": self._config.runner_url or self._session.url,
            "COORDINATOR_BOOTSTRAP_TOKEN": bootstrap_token,
            "COORDINATOR_LABELS": labels,
            "COORDINATOR_IDLE_TIMEOUT": f"{template.idle_timeout:f}",
            "COORDINATOR_MACHINE": machine.name,
            "COORDINATOR_PROVIDER": self._config.provider.kind,
        }
        placeholders = template.vars | known | {"name": machine.name}
        try:
            async with self._provider_calls:
                # The server learns the name first, so that no machine exists that it cannot judge.
                answer = await self._session.apost(
                    f"{_INSTANCES}/{instance_id}/provider-runner",
                    {"provider_runner_id": machine.name},
                    retry_for=10,
                )
                if not answer["attached"]:
                    raise ProviderError("the server no longer wants it")
                await self._provider.start(
                    Launch(machine.name, placeholders, template.runner, environment)
                )
            machine.expected_by = time.monotonic() + self._provider.list_delay
            log.info("started %s", machine.name)
        except CoordinatorError as error:
            machine.stop_reason = machine.failure = f"it could not be started: {error}"
        finally:
            machine.launching, machine.since = False, time.monotonic()

    async def _watch(self) -> None:
        await self._check_machines()
        await asyncio.sleep(self._provider.interval)

    async def _check_machines(self) -> None:
        asked_at = time.monotonic()
        launched = [each for each in self._fleet.machines.values() if not each.launching]
        try:
            listed = await self._provider.list()
        except CoordinatorError:
            self._listing_works.clear()
            raise
        for machine in launched:
            if machine.name in listed:
                machine.expected_by = -math.inf
        gone = [m for m in launched if m.name not in listed and m.expected_by < asked_at]
        found = self._fleet.adopt(listed)
        if found or gone or asked_at - self._reconciled_at > _RECONCILE_SECONDS:
            await self._reconcile()
            self._fleet.mark_unwanted()
        if gone:
            await self._report_gone(gone)
        self._stop_marked()
        self._listing_works.set()

    async def _reconcile(self) -> None:
        """Tell the server which machines exist, and learn its view of each."""
        self._reconciled_at = time.monotonic()
        machines = list(self._fleet.machines.values())[:5000]
        named = {machine.name: machine for machine in machines if not machine.launching}
        if not named:
            return
        answer = await self._session.apost(
            f"{_INSTANCES}/reconcile",
            {"observed_provider_runner_ids": [machine.name for machine in machines]},
            headers={"x-shipfox-reconcile-intended-reservation": "1"},
        )
        for entry in answer["runners"]:
            if machine := named.get(entry["provider_runner_id"]):
                self._update(machine, entry)
        self._changed.set()

    def _update(self, machine: Machine, entry: dict[str, Any]) -> None:
        if entry["state"] == "running" and not machine.enrolled:
            machine.enrolled = True
            self._fleet.succeeded(machine.template)
        commitments = ("runner_session_id", "reservation_id", "intended_reservation_id")
        machine.spare = not any(entry.get(each) for each in commitments)
        if not (machine.spare and machine.enrolled):
            machine.idle_since = None
        elif machine.idle_since is None:
            machine.idle_since = time.monotonic()
        if entry["state"] is None:
            machine.stop_reason = machine.stop_reason or "the server does not know it"
        elif entry["desired_intent"] == "terminate":
            machine.stop_reason = machine.stop_reason or "the server has no more use for it"

    async def _report_gone(self, gone: list[Machine]) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        gone, events = gone[:1000], []
        for machine in gone:
            if not (machine.enrolled or machine.stop_reason or machine.inherited):
                machine.failure = "it ended before it enrolled: see its log"
            template = self._config.templates.get(machine.template)
            events.append(
                {
                    "provider_runner_id": machine.name,
                    "state": "failed" if machine.failure else "terminated",
                    "labels": template.labels if template else ["unknown"],
                    "reported_at": now,
                    "reason": _as_reason(machine.failure or machine.stop_reason or "it exited"),
                }
            )
        await self._session.apost(f"{_INSTANCES}/report", {"events": events})
        for machine in gone:
            if machine.failure:
                self._fleet.failed(machine.template)
                log.warning("%s failed: %s", machine.name, machine.failure)
            else:
                log.info("%s ended", machine.name)
            self._fleet.forget(machine)
            self._in_background(self._remove(machine.name))
        self._changed.set()

    def _stop_marked(self) -> None:
        now = time.monotonic()
        for machine in self._fleet.machines.values():
            if machine.stop_reason and not machine.launching and machine.stop_again_at <= now:
                if machine.stop_again_at == -math.inf:
                    log.debug("stopping %s: %s", machine.name, machine.stop_reason)
                machine.stop_again_at = math.inf
                self._in_background(self._stop(machine))

    async def _stop(self, machine: Machine) -> None:
        try:
            async with self._provider_calls:
                await self._provider.stop(machine.name)
        except CoordinatorError as error:
            log.warning("cannot stop %s yet: %s", machine.name, error)
        finally:
            machine.stop_again_at = time.monotonic() + _STOP_AGAIN_SECONDS

    async def _remove(self, name: str) -> None:
        async with self._provider_calls:
            await self._provider.remove(name)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)


def _as_reason(reason: str) -> str:
    """What a command printed, within the protocol's limit whatever its characters."""
    return ascii(reason)[1:-1][:500]


async def _repeat(purpose: str, work: Callable[[], Awaitable[None]]) -> None:
    """Repeat `work` for ever. The server and the provider may both be down for a while."""
    delay, last = 0.0, ""
    while True:
        try:
            await work()
        except CoordinatorError as error:
            if str(error) != last:
                log.warning("cannot %s, and will keep trying: %s", purpose, last := str(error))
            delay = min(max(delay * 2, 0.1), 2.0)
            await asyncio.sleep(delay)
        else:
            if last:
                log.info("can %s again", purpose)
            delay, last = 0.0, ""
