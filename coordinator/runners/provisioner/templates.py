"""Which templates can start machines now, and which to use for a job."""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from coordinator.runners.provisioner.config import Template
from coordinator.runners.provisioner.fleet import Machine, as_reason

log = logging.getLogger("coordinator.provisioner")

_LONGEST_REST = 60.0
_FORGOTTEN_AFTER, _LONGEST_TRIAL = 300.0, 900.0


@dataclass
class _Trouble:
    message: str = ""
    rounds: int = 0
    """Of failures. Machines that were launched before the last one was known count with it."""
    failed_at: float = -math.inf
    rest_until: float = -math.inf
    in_boot: bool = False
    """Machines started and did not come up, so a start that works proves nothing."""


class Templates:
    def __init__(self, settings: Mapping[str, Template], machines: Collection[Machine]) -> None:
        self.blind: str | None = None
        """Why there is no list of machines. Without one, a start could pass a maximum."""
        self._settings = settings
        self._machines = machines
        self._troubles: dict[str, _Trouble] = {}
        self._quiet_until: dict[str, float] = {}

    def failed(self, machine: Machine, message: str) -> None:
        """Rest a template whose machines do not come up, for longer each time."""
        key = machine.template
        trouble, now = self._troubles.setdefault(key, _Trouble()), time.monotonic()
        if now > self._quiet_until.get(key, 0):
            log.warning("a machine of %s did not come up: %s", key, message)
            self._quiet_until[key] = now + _LONGEST_REST
        trouble.message, trouble.in_boot = message, trouble.in_boot or machine.started
        if machine.since > trouble.failed_at:
            trouble.rest_until = now + min(2.0 ** min(trouble.rounds, 10), _LONGEST_REST)
            trouble.failed_at, trouble.rounds = now, trouble.rounds + 1

    def worked(self, key: str, *, booted: bool) -> None:
        if (trouble := self._troubles.get(key)) and (booted or not trouble.in_boot):
            del self._troubles[key]

    def free_slots(self) -> dict[str, int]:
        used, now = Counter(each.template for each in self._machines), time.monotonic()
        free = {
            key: 0 if self.blind else max(each.maximum - used[key], 0)
            for key, each in self._settings.items()
        }
        for key in free.keys() & self._troubles.keys():
            trouble = self._troubles[key]
            on_trial = any(
                each.template == key
                and each.since > trouble.failed_at
                and not (each.enrolled or each.stop_reason)
                and (trouble.in_boot or each.starting)
                for each in self._machines
            )
            # One lost boot may be mere bad luck, and the next can take days to prove that.
            one_by_one = trouble.rounds > 1 or not trouble.in_boot
            patience = _LONGEST_TRIAL if on_trial and one_by_one else _FORGOTTEN_AFTER
            if now > trouble.rest_until + patience:
                del self._troubles[key]
            elif now < trouble.rest_until:
                free[key] = 0
            elif one_by_one:
                free[key] = 0 if on_trial else min(free[key], 1)
        return free

    def advertisement(self) -> list[dict[str, Any]]:
        counts = Counter((each.template, each.enrolled) for each in self._machines)
        stuck = {each.template: each.stuck for each in self._machines if each.stuck}
        return [
            {
                "template_key": key,
                "labels": self._settings[key].labels,
                "available_slots": free,
                "starting": counts[key, False],
                "running": counts[key, True],
                "maximum": self._settings[key].maximum,
            }
            | self._problem(key, stuck.get(key))
            for key, free in self.free_slots().items()
        ]

    def choose(self, labels: Iterable[str], count: int) -> list[str]:
        """Templates for up to `count` machines: the cheapest that fit, then fewest labels."""
        free, wanted = self.free_slots(), set(labels)
        fitting = sorted(
            (template.cost, len(template.labels), key)
            for key, template in self._settings.items()
            if wanted.issubset(template.labels)
        )
        return [key for *_, key in fitting for _ in range(min(free[key], count))][:count]

    def warm_shortfall(self) -> list[str]:
        free = self.free_slots()
        spare = Counter(each.template for each in self._machines if each.spare and not each.going)
        return [
            key
            for key, template in self._settings.items()
            for _ in range(min(template.warm - spare[key], free[key]))
        ]

    def surplus(self) -> list[Machine]:
        """The spare machines beyond the warm pool that have waited long enough for a job."""
        now, kept, found = time.monotonic(), Counter[str](), []
        spares = [each for each in self._machines if each.spare and not each.going]
        # Those that are up stay, and of them the newest: an idle runner's credential lasts an hour.
        for machine in sorted(spares, key=lambda each: (not each.enrolled, -each.spare_since)):
            template = self._settings.get(machine.template)
            kept[machine.template] += 1
            if not template or (
                kept[machine.template] > template.warm
                and now - machine.spare_since > template.idle_timeout
            ):
                found.append(machine)
        return found

    def _problem(self, key: str, stuck: str | None) -> dict[str, str]:
        problem = self.blind or (key in self._troubles and self._troubles[key].message) or stuck
        return {"problem": as_reason(problem)} if problem else {}
