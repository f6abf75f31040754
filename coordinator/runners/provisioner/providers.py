"""What the provisioner needs from whatever runs its machines."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from coordinator.errors import CoordinatorError


class ProviderError(CoordinatorError):
    """A machine could not be started, listed or stopped."""


class ProviderTimeout(ProviderError):
    """A command ran too long. It may have had its effect all the same."""


@dataclass(frozen=True)
class Launch:
    name: str
    placeholders: Mapping[str, str]
    runner: Sequence[str]
    """The arguments of `coordinator runner`."""
    environment: Mapping[str, str] = field(repr=False)
    """Holds the bootstrap token, which must never be put in a command's arguments."""

    def expand(self, argv: Sequence[str]) -> list[str]:
        """`{runner}` alone becomes several arguments; inside one, it is quoted for a shell."""
        values = {**self.placeholders, "runner": shlex.join(self.runner)}
        return [
            part
            for argument in argv
            for part in (self.runner if argument == "{runner}" else [argument.format_map(values)])
        ]


class Provider(Protocol):
    interval: float
    """Seconds between listings."""
    list_delay: float
    """How long a machine whose runner is not up yet may be missing from the list."""
    exact: bool
    """Whether a machine that is missing from one listing has surely ended."""

    async def start(self, launch: Launch) -> None: ...

    async def list(self) -> set[str]:
        """The names of the machines that exist. Others' names may be among them."""

    async def stop(self, name: str) -> None:
        """Ask a machine to end. Safe to repeat, and for one that is gone."""

    async def remove(self, name: str) -> None:
        """Clear away what is left of a machine that is no longer listed."""

    def log_of(self, name: str) -> str:
        """Where to look for what a machine printed."""

    def close(self) -> None: ...
