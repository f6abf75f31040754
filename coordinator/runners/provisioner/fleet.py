"""The machines that a provisioner believes it has, and what its provider's list says of them."""

import math
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass(eq=False)
class Machine:
    name: str
    template: str
    inherited: bool = False
    """This run of the provisioner did not start it."""
    since: float = field(default_factory=time.monotonic)
    recorded: bool = True
    """False until the server has answered the call that tells of it."""

    # From the provider.
    starting: bool = False
    """Its start has not returned, so nothing follows from its absence."""
    started: bool = False
    failure: str | None = None
    """Of its start, until the server has been told."""
    seen_at: float = field(default_factory=time.monotonic)
    """When it was last listed, or its start returned."""
    listed: bool = False
    """Ever."""
    misses: int = 0
    """How many listings in a row have left it out."""
    missed_at: float = -math.inf
    """When the first of those did."""
    may_appear_until: float = -math.inf
    """For one whose start was cut short."""
    stopped: bool = False
    """A command to stop it has succeeded."""
    stuck: str | None = None
    """Why it is still there, long after it was to stop."""

    # From the server.
    activity: str = "booting"
    enrolled: bool = False
    has_job: bool = False
    spare_since: float = math.inf
    """Since when it has had no work, and none promised to it."""
    stop_reason: str | None = None

    unwanted: bool = False
    """The provisioner would like to stop it. It may once the server has kept jobs from it."""

    @property
    def spare(self) -> bool:
        return self.spare_since < math.inf

    @property
    def going(self) -> bool:
        return self.unwanted or bool(self.stop_reason)


class Fleet:
    def __init__(self, prefix: str) -> None:
        self.machines: dict[str, Machine] = {}
        self.listings = 0
        self.closed = False
        """It takes in no more machines: they may be a successor's, with the same token."""
        self._prefix = f"{prefix}--"

    def add(self, template: str, *, spare: bool) -> Machine:
        name = f"{self._prefix}{template}--{secrets.token_hex(6)}"
        machine = self.machines[name] = Machine(name, template, recorded=False, starting=True)
        if spare:
            machine.spare_since = time.monotonic()
        return machine

    def adopt(self, name: str, template: str | None = None) -> Machine | None:
        if name not in self.machines and not self.closed:
            template = template or name.removeprefix(self._prefix).partition("--")[0]
            self.machines[name] = Machine(name, template, inherited=True)
        return self.machines.get(name)

    def note_listing(self, listed: Collection[str], asked_at: float) -> bool:
        """Says whether it has news: a machine that is new, or newly missing."""
        count, now, news = len(self.machines), time.monotonic(), False
        self.listings += 1
        for name in listed:
            if name.startswith(self._prefix) and len(name) <= 255:
                self.adopt(name)
        for machine in self.machines.values():
            if machine.name in listed:
                machine.listed, machine.seen_at, machine.misses = True, now, 0
            elif not machine.starting and machine.seen_at < asked_at:
                machine.misses += 1
                machine.missed_at = now if machine.misses == 1 else machine.missed_at
                news = news or machine.misses <= 2
        return news or len(self.machines) > count


def as_reason(text: str) -> str:
    """What a command printed, as plain text within the protocol's limit."""
    return "".join(each if each.isprintable() and each <= "\uffff" else "?" for each in text)[:500]
