"""Tells the server what the provider shows, and acts on what it answers.

A machine is stopped only on the server's word, since only that knows whether it has a job.
"""

import logging
import math
import time
from typing import Any

from coordinator.runners.provisioner.fleet import Fleet, Machine, as_reason
from coordinator.runners.provisioner.launcher import Launcher
from coordinator.runners.provisioner.link import Link
from coordinator.runners.provisioner.providers import Provider
from coordinator.runners.provisioner.templates import Templates

log = logging.getLogger("coordinator.provisioner")

_PAUSE, _SHORT_PAUSE = 2.0, 0.2
_DOUBT_SECONDS = 3.0  # for a hang-up to count
_LONGEST_ABSENCE = 300.0
_SETTLE_SECONDS = 15.0  # for runners to be heard again after an outage of the service


class Surveyor:
    def __init__(
        self,
        link: Link,
        provider: Provider,
        fleet: Fleet,
        templates: Templates,
        launcher: Launcher,
        *,
        draining: bool,
    ) -> None:
        self.leaving = False
        self.left = False
        """The server knows that it is leaving, and of each machine that it will not keep."""
        self._link = link
        self._provider = provider
        self._fleet = fleet
        self._machines = fleet.machines.values()
        self._templates = templates
        self._launcher = launcher
        self._draining = draining
        self._began_at = time.monotonic()

    async def survey(self) -> float:
        """Returns how long the next may wait."""
        began, leaving = time.monotonic(), self.leaving
        for machine in self._unwanted():
            machine.unwanted = True
        # In pieces that keep the request under the service's limit on a body.
        asked = [each for each in self._machines if each.recorded][:10_000]
        ended = dict([(each, news) for each in asked if (news := self._news_of_end(each))][:200])
        statuses = await self._link.survey(
            {
                "machines": [each.name for each in asked],
                "ended": list(ended.values()),
                "unwanted": [each.name for each in asked if each.unwanted][:1000],
                "leaving": leaving and not self._fleet.closed,
            }
        )
        for machine in ended:
            machine.failure = None
        for status in statuses:
            if known := self._fleet.adopt(status["name"], status.get("template")):
                self._update(known, status)
        self._fleet.closed = leaving
        self.left = leaving and not self._unwanted()
        if any(self._news_of_end(each) for each in self._machines if each not in ended):
            return 0
        in_doubt = any(m.misses and began - m.missed_at < _DOUBT_SECONDS for m in self._machines)
        return _SHORT_PAUSE if in_doubt or self.leaving != self.left else _PAUSE

    def _unwanted(self) -> list[Machine]:
        if self.leaving:
            free = (each for each in self._machines if not (each.going or each.has_job))
            return [each for each in free if each.spare or self._draining]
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
        elif machine.stopped and machine.misses > 1:  # its job was cancelled
            reason = "it was stopped"
        elif self._is_exact(machine) or self._seems_gone(machine):
            reason = self._why_missing(machine)
        else:
            return None
        certain = self._is_exact(machine) and machine.misses > 0
        return {"name": machine.name, "reason": as_reason(reason), "certain": certain}

    def _is_exact(self, machine: Machine) -> bool:
        """An earlier run may have had its local machines on another host, or in another folder."""
        return self._provider.exact and not machine.inherited

    def _why_missing(self, machine: Machine) -> str:
        if machine.enrolled or machine.inherited:
            return "it is no longer listed"
        if machine.listed or self._provider.exact:
            where = self._provider.log_of(machine.name)
            return f"{machine.name} ended before it enrolled: see {where}"
        return (
            f"{machine.name} never enrolled, and provider.list did not print it within list_delay"
        )

    def _seems_gone(self, machine: Machine) -> bool:
        """Whether it is missing and its runner is silent. The server checks the latter again."""
        if machine.misses < 2 or not self._settled(machine):
            return False
        if machine.activity == "booting":
            # The longer it has waited in its provider's queue, the more a mistake would cost.
            patience = min((machine.seen_at - machine.since) / 10, _LONGEST_ABSENCE)
            return time.monotonic() - machine.seen_at > max(patience, self._provider.list_delay)
        return machine.activity == "silent"

    def _has_left(self, machine: Machine) -> bool:
        """Whether one that is meant to end no longer counts towards its maximum."""
        trusted = (
            self._provider.exact or machine.stopped or not (machine.started or machine.inherited)
        )
        return (
            machine.misses >= (1 if trusted else 2) and machine.may_appear_until < time.monotonic()
        )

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
        machine.unwanted = machine.unwanted and not (machine.has_job or status.get("stop"))
        machine.stop_reason = machine.stop_reason or status.get("stop")
        useless = machine.spare or (machine.activity == "silent" and self._settled(machine))
        if self._link.refusal and useless and not machine.has_job:  # no poll will give it one
            machine.stop_reason, machine.unwanted = "the token has lapsed", True
        if (failure := status.get("failure")) and not was_ended:
            if machine.started and not machine.enrolled:
                self._templates.failed(machine, failure)
            elif had_job:
                log.warning("%s was lost with its job: %s", machine.name, failure)
        closed = machine.activity == "ended" or (self._link.refusal and not machine.has_job)
        if closed and machine.stop_reason and self._has_left(machine):
            log.log(
                logging.INFO if machine.enrolled and machine.started else logging.DEBUG,
                "%s ended",
                machine.name,
            )
            del self._fleet.machines[machine.name]
            self._launcher.remove(machine)
        elif machine.stop_reason:
            self._launcher.stop(machine)
