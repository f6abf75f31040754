"""A stand-in cloud, whose machines are real runners. It notes what truly became of each."""

import asyncio
import contextlib
import marshal
import math
import signal
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.chaos import journal
from tests.chaos.actors import Actor, command
from tests.chaos.fleet.settings import COMMAND_TIMEOUT


@dataclass
class Mishap:
    """What goes wrong with calls of one kind, for as long as it is in `Cloud.mishaps`."""

    answer: str = "succeed"  # or fail, or hang
    acts: bool = True  # whether the call does its work before it answers
    boot: float = 0.0
    distort: Callable = set  # makes the listing from the true names
    left: float = math.inf  # how many more calls it affects
    calls: int = field(default=0, init=False)


@dataclass
class Machine:
    name: str
    template: str
    runner: Actor
    boot: asyncio.TimerHandle


class Cloud:
    def __init__(self):
        self.mishaps = {}  # by "list", "stop" or a template's name, for its starts
        self._machines = {}
        self._powered_off = []

    @property
    def machines(self):
        for machine in list(self._machines.values()):
            if machine.template == "container" and machine.runner.status is not None:
                self._remove(machine)
        return self._machines

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(EOFError, asyncio.CancelledError):
            (action, *arguments), variables = marshal.loads(await reader.read())
            mishap = self.mishaps.get(arguments[1] if action == "start" else action)
            needless = action == "stop" and arguments[0] not in self.machines
            if needless or not (mishap and mishap.left):
                mishap = Mishap()
            mishap.left, mishap.calls, output = mishap.left - 1, mishap.calls + 1, ""
            if mishap.acts and action == "start":
                self._start(variables, mishap.boot, *arguments)
            elif mishap.acts and action == "stop":
                self._stop(*arguments)
            elif mishap.acts:
                listed = mishap.distort(set(self.machines))
                journal.note("listed", missing=sorted(self.machines.keys() - listed))
                output = "\n".join(listed)
            if mishap.answer == "hang":
                await asyncio.sleep(3 * COMMAND_TIMEOUT)
            error = None if mishap.answer == "succeed" else f"the cloud cannot {action} now"
            writer.write(marshal.dumps((error, output)))

    def _start(self, variables, boot, name, template, *arguments):
        variables |= {"COORDINATOR_HOST": name, "CHAOS_SEED": ""}
        runner = Actor(name, variables, command, "runner", *arguments)
        booted = asyncio.get_running_loop().call_later(boot, runner.revive)
        self.machines[name] = Machine(name, template, runner, booted)
        journal.note("started", machine=name, template=template)

    def _stop(self, name):
        if machine := self.machines.get(name):
            journal.note("stopped", machine=name)
            if machine.template == "container" and machine.runner.alive:
                machine.runner.signal(signal.SIGTERM)
            else:
                machine.runner.kill()
                self._remove(machine)

    def reclaim(self, machine):
        self.kill_runner(machine)
        self._remove(machine)

    def kill_runner(self, machine):
        machine.runner.kill()
        journal.note("harmed", machine=machine.name)

    def power_off(self, machine):
        """Its connections stay open, and say nothing more."""
        if machine.runner.alive:
            machine.runner.signal(signal.SIGSTOP)
        journal.note("harmed", machine=machine.name)
        self._powered_off.append(machine)
        self._remove(machine)

    def thaw(self, machine):
        if machine not in self._powered_off:
            machine.runner.signal(signal.SIGCONT)

    def _remove(self, machine):
        machine.boot.cancel()
        del self._machines[machine.name]
        journal.note("gone", machine=machine.name)

    def close(self):
        for machine in [*self._machines.values(), *self._powered_off]:
            machine.boot.cancel()
            machine.runner.kill()
