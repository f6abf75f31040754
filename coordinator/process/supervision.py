"""Run a command that cannot outlive this process or its lease. `watchdog.py` tells how."""

import contextlib
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from coordinator.credentials import without_credentials
from coordinator.process import watchdog

STOP_GRACE = 10.0  # seconds from SIGTERM to SIGKILL, unless the request has `stop_grace`

_stopping: dict["Command", float] = {}  # with the time at which each is killed


def last_grace_ends() -> float:
    """The `time.monotonic()` until which this process must live: its end would kill a command that
    is saving its work. Safe from any thread."""
    return max(_stopping.copy().values(), default=-math.inf)


class SlotHolder(Protocol):
    """What a lease and a running job have in common."""

    @property
    def id(self) -> int: ...
    @property
    def token(self) -> int: ...
    @property
    def resource(self) -> str: ...
    @property
    def slots(self) -> Sequence[int]: ...
    @property
    def devices(self) -> Sequence[int]: ...
    @property
    def also(self) -> Mapping[str, Sequence[int]]: ...


def grant_environment(holder: SlotHolder, slots_variable: str | None) -> dict[str, str]:
    """What a command should know of its lease."""
    slots = ",".join(map(str, holder.slots))
    devices = ",".join(map(str, holder.devices))
    variables = {
        "COORDINATOR_ID": str(holder.id),
        "COORDINATOR_TOKEN": str(holder.token),
        "COORDINATOR_RESOURCE": holder.resource,
        "COORDINATOR_SLOT": slots.partition(",")[0],
        "COORDINATOR_SLOTS": slots,
        "COORDINATOR_DEVICES": devices,
    }
    for resource, numbers in holder.also.items():
        suffix = "".join(c if c.isascii() and c.isalnum() else "_" for c in resource).upper()
        variables[f"COORDINATOR_SLOTS_{suffix}"] = ",".join(map(str, numbers))
    if slots_variable:
        variables[slots_variable] = devices
    return variables


@dataclass(frozen=True)
class Exit:
    returncode: int  # as in `subprocess`: negative for a signal
    interruption: str | None  # why it was stopped although its holder did not ask
    leftovers: int  # processes that it left running, and that were stopped

    @property
    def status(self) -> int:
        """What a shell would put in `$?`."""
        return self.returncode if self.returncode >= 0 else 128 - self.returncode

    @property
    def succeeded(self) -> bool:
        """Status 0 is not enough: what had to be stopped may have been doing the work."""
        return not (self.returncode or self.leftovers or self.interruption)

    def __str__(self) -> str:
        if self.leftovers:
            processes = "1 process" if self.leftovers == 1 else f"{self.leftovers} processes"
            return (
                f"stopped {processes} that the command left running when it exited with status "
                f"{self.returncode} (it must wait for what it starts)"
            )
        if self.returncode >= 0:
            return f"exit status {self.returncode}"
        return f"killed by signal {-self.returncode} ({signal.strsignal(-self.returncode)})"


class Launcher:
    """Starts supervised commands, in the directory that this process was in when it was made."""

    def __init__(self) -> None:
        self._spawn()

    def _spawn(self) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            # Unlike subprocess, this blocks signals from the start and passes on our caller's
            # descriptors, such as those of `3<file` and `<(command)`.
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-S", watchdog.__file__],
                without_credentials(),  # a command can read its parent's
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
                setsigmask=signal.valid_signals(),
            )

    def start(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        *,
        streams: Sequence[int],
        deadline: float,
        grace: float,
        foreground: bool,
        directory: str | None = None,
    ) -> "Command":
        """Start a command that is dead by `deadline`, on the monotonic clock, unless extended.

        A `foreground` command joins our process group, and so shares our terminal, job control and
        Ctrl-C. Any other gets a session of its own.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            request = [bytes([watchdog.LAUNCH])], [theirs.fileno(), *streams]
            try:
                socket.send_fds(self._channel, *request)
            except ConnectionError:  # someone killed the launcher
                self.close()
                self._spawn()
                socket.send_fds(self._channel, *request)
        expiry_grace = min(grace, max(deadline - time.monotonic(), 0) / 10)
        settings = {
            "argv": list(argv),
            "environment": dict(environment),
            "deadline": deadline - expiry_grace,
            "expiry_grace": expiry_grace,
            "grace": grace,
            "foreground": foreground,
            "directory": directory,
        }
        return Command(ours, settings, expiry_grace)

    def received(self, number: int) -> bool:
        """Whether a signal that we got went to our whole process group, as Ctrl-C does."""
        try:
            self._channel.sendall(bytes([number]))
            return self._channel.recv(1) == b"\x01"
        except ConnectionError:
            return False

    def close(self) -> None:
        self._channel.close()
        os.kill(self._pid, signal.SIGKILL)  # it may still be starting, and has nothing to finish
        os.waitpid(self._pid, 0)


class Command:
    """A running command. It is readable, for `select`, once it and all its children have ended."""

    def __init__(self, channel: socket.socket, settings: object, expiry_grace: float) -> None:
        self._channel = channel
        self._expiry_grace = expiry_grace
        self._send(settings)

    def fileno(self) -> int:
        return self._channel.fileno()

    def extend(self, deadline: float) -> float:
        """Pass on the lease's present deadline. Returns the seconds until the next call is due."""
        self._send(("extend", deadline - self._expiry_grace))
        return min(max((deadline - time.monotonic()) / 8, 0.01), 1.0)

    def forward(self, number: int, *, sent_to_group: bool) -> None:
        self._send(("signal", int(number), sent_to_group))

    def stop(self, grace: float) -> None:
        """SIGTERM for the command and its children now, and SIGKILL after `grace` seconds."""
        _stopping[self] = min(_stopping.get(self, math.inf), time.monotonic() + grace)
        self._send(("stop", grace))

    def stop_for_lost_lease(self) -> None:
        self.stop(min(self._expiry_grace, 1.0))  # the slot may be someone else's already

    def wait(self) -> Exit:
        if (report := watchdog.receive(self._channel)) is None:
            return Exit(-signal.SIGKILL, "the process that supervised the command was killed", 0)
        returncode, expired, leftovers = report
        return Exit(returncode, "the lease was not renewed in time" if expired else None, leftovers)

    def close(self) -> None:
        """Kill whatever still runs."""
        _stopping.pop(self, None)
        self._channel.close()

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # it has ended, as `wait` will say
            self._channel.sendall(watchdog.encode(message))
