"""`coordinator host`."""

import asyncio
import logging
import signal
from pathlib import Path
from typing import Annotated

import typer

from coordinator import Coordinator
from coordinator.cli.logs import LogLevel, start_logging
from coordinator.errors import (
    ConfigurationError,
    InvalidArgument,
    NotAuthorized,
    PermissionDenied,
    Unauthenticated,
)
from coordinator.residency.agent import Agent
from coordinator.residency.config import read_settings


def host(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The host's settings, in TOML.")],
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also show what managed servers print.")
    ] = False,
) -> None:
    """Load and unload this host's models, as the requests in the database need them.

    Only one agent acts for a host: another stands by. On SIGTERM or Ctrl-C it lets running calls
    end, and unloads. A second signal does not wait for them.
    """
    settings = read_settings(file)
    start_logging(LogLevel.INFO)
    logging.getLogger("coordinator.host").setLevel(logging.DEBUG if verbose else logging.INFO)
    with Coordinator() as coordinator:
        try:
            asyncio.run(_run(Agent(coordinator._core, settings)))
        except InvalidArgument as error:
            raise ConfigurationError(f"{file}: {error}") from None
        except (NotAuthorized, Unauthenticated):
            raise
        except PermissionDenied as error:
            raise PermissionDenied(
                f"{error}: an agent needs the access level host. As an admin, run"
                f" `select {coordinator.schema}.grant_access('ROLE', 'host')` for its role"
            ) from None


async def _run(agent: Agent) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, agent.stop)
    await agent.run()
