"""The machines that a provisioner believes it has, and the choice of template for more."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coordinator.runners.provisioner.config import Template

_LONGEST_PAUSE = 60.0


@dataclass
class Machine:
    name: str
    template: str
    since: float = field(default_factory=time.monotonic)
    launching: bool = False
    """Its start has not returned, so nothing follows from its absence."""
    expected_by: float = -math.inf
    """Until then it may be missing from the provider's list."""
    inherited: bool = False
    """An earlier run of the provisioner started it."""
    enrolled: bool = False
    spare: bool = False
    """It has no work, and none is promised to it."""
    idle_since: float | None = None
    stop_reason: str | None = None
    stop_again_at: float = -math.inf
    failure: str | None = None


class Fleet:
    """Each machine's name is written down before anything else knows of it.

    The provider's list finds the machines that outlive a crash. These files find those that did
    not, so that their reservations are released at once.
    """

    def __init__(self, templates: Mapping[str, Template], prefix: str, folder: Path) -> None:
        self.machines: dict[str, Machine] = {}
        self._templates = templates
        self._prefix = f"{prefix}--"
        self._name_files = folder / "machines"
        self._name_files.mkdir(exist_ok=True)
        self._failures: Counter[str] = Counter()
        self._paused_until: dict[str, float] = {}
        self.adopt(path.name for path in self._name_files.iterdir())

    def add(self, template: str, instance_id: str, *, spare: bool) -> Machine:
        name = f"{self._prefix}{template}--{instance_id.replace('-', '')[-12:]}"
        (self._name_files / name).touch()
        self.machines[name] = Machine(name, template, launching=True, spare=spare)
        return self.machines[name]

    def adopt(self, names: Iterable[str]) -> bool:
        """Take in those of the names that are ours and new. Says whether there were any."""
        count = len(self.machines)
        for name in names:
            if name not in self.machines and name.startswith(self._prefix) and len(name) <= 255:
                template = name.removeprefix(self._prefix).partition("--")[0]
                self.machines[name] = Machine(name, template, inherited=True)
        return len(self.machines) > count

    def forget(self, machine: Machine) -> None:
        del self.machines[machine.name]
        if "/" not in machine.name:
            (self._name_files / machine.name).unlink(missing_ok=True)

    def failed(self, template: str) -> None:
        """Pause a template whose machines do not come up, for longer each time."""
        now = time.monotonic()
        if now >= self._paused_until.get(template, 0):  # those launched together count once
            self._failures[template] += 1
            pause = min(2.0 ** min(self._failures[template] - 1, 10), _LONGEST_PAUSE)
            self._paused_until[template] = now + pause

    def succeeded(self, template: str) -> None:
        del self._failures[template]

    def free_slots(self) -> dict[str, int]:
        used, now = Counter(each.template for each in self.machines.values()), time.monotonic()
        free = {key: max(each.maximum - used[key], 0) for key, each in self._templates.items()}
        for key in free.keys() & self._failures.keys():
            one_starting = any(m.template == key and not m.enrolled for m in self.machines.values())
            free[key] = 0 if one_starting or now < self._paused_until[key] else min(free[key], 1)
        return free

    def advertisement(self) -> list[dict[str, Any]]:
        counts = Counter((each.template, each.enrolled) for each in self.machines.values())
        return [
            {
                "template_key": key,
                "labels": self._templates[key].labels,
                "available_slots": free,
                "starting": counts[key, False],
                "running": counts[key, True],
            }
            for key, free in self.free_slots().items()
        ]

    def choose(self, labels: Iterable[str], count: int) -> list[str]:
        """Templates for up to `count` machines: the cheapest that fit, then fewest labels."""
        free, wanted = self.free_slots(), set(labels)
        fitting = sorted(
            (template.cost, len(template.labels), key)
            for key, template in self._templates.items()
            if wanted.issubset(template.labels)
        )
        return [key for *_, key in fitting for _ in range(min(free[key], count))][:count]

    def warm_shortfall(self) -> list[str]:
        free = self.free_slots()
        spare = Counter(m.template for m in self.machines.values() if m.spare and not m.stop_reason)
        return [
            key
            for key, template in self._templates.items()
            for _ in range(min(template.warm - spare[key], free[key]))
        ]

    def mark_unwanted(self) -> None:
        """Give a reason to stop to those that never came up, and to idle ones beyond the pool."""
        now, kept = time.monotonic(), Counter[str]()
        # The newest stay, since an idle runner's credential lasts an hour.
        for machine in reversed(self.machines.values()):
            template = self._templates.get(machine.template)
            if machine.stop_reason or machine.launching:
                continue
            if not machine.enrolled:
                if now - machine.since > (template.boot_timeout if template else 0):
                    machine.stop_reason = machine.failure = "it did not enrol in time"
            elif machine.idle_since is not None:
                kept[machine.template] += 1
                if not template:
                    machine.stop_reason = "its template was removed"
                elif (
                    kept[machine.template] > template.warm
                    and now - machine.idle_since > template.idle_timeout
                ):
                    machine.stop_reason = "it is idle"
