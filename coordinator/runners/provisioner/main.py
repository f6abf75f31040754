"""Putting a provisioner together from its file."""

import asyncio
import contextlib
import logging
import signal
from pathlib import Path

import filelock
import platformdirs

from coordinator.credentials import withheld_variables
from coordinator.db.http.session import Session
from coordinator.errors import ConfigurationError
from coordinator.process.watchdog import hide_this_process
from coordinator.runners.provisioner.commands import CommandProvider
from coordinator.runners.provisioner.config import Config
from coordinator.runners.provisioner.link import Link
from coordinator.runners.provisioner.local import LocalProvider
from coordinator.runners.provisioner.loop import Provisioner
from coordinator.runners.provisioner.providers import Provider
from coordinator.runners.token_file import TokenFile

log = logging.getLogger("coordinator.provisioner")


async def provision(config: Config, session: Session, token: TokenFile, drain: float) -> None:
    """Run until SIGTERM or SIGINT, or until the token is revoked and the machines are gone."""
    hide_this_process()  # local runners are this user's, and its token was in its environment
    link = Link(session, token, any_identity=bool(config.name))
    identity = await link.identify()
    prefix = config.name or f"co-{identity[-8:]}"
    home = config.state_dir or platformdirs.user_state_path("coordinator") / "provisioners"
    folder = Path(home).expanduser().absolute() / prefix  # noqa: ASYNC240 (nothing else runs yet)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / "lock", timeout=2))
        except filelock.Timeout:
            raise ConfigurationError(
                f"a provisioner named {prefix} already runs here: each needs its own token and name"
            ) from None
        provider: Provider = (
            LocalProvider(config.provider, folder)
            if config.provider.kind == "local"
            else CommandProvider(config.provider, prefix)
        )
        stack.callback(provider.close)
        provisioner = Provisioner(config, link, provider, prefix, drain)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, provisioner.stop)
        log.info("%s offers %s; its files are in %s", prefix, ", ".join(config.templates), folder)
        if withheld := withheld_variables():
            log.info("machines do not inherit %s", ", ".join(withheld))
        await provisioner.run()
