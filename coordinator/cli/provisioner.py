"""`coordinator provisioner`."""

import asyncio
import contextlib
from pathlib import Path
from typing import Annotated

import typer

from coordinator.cli import options as o
from coordinator.cli import service_flags
from coordinator.cli.logs import LogLevel, start_logging
from coordinator.cli.output import print_table, say
from coordinator.db.http.session import Session, checked_url
from coordinator.runners.provisioner.config import doubts, load
from coordinator.runners.provisioner.main import provision


def provisioner(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE")],
    url: service_flags.Url = None,
    token_file: service_flags.TokenPath = None,
    drain: Annotated[
        float | None,
        o.duration_option(
            help="After SIGTERM, wait up to this long for the machines' jobs to end."
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only read the file, and show its templates.")
    ] = False,
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False)] = LogLevel.INFO,
) -> None:
    """Start runners when labelled jobs wait, from the templates in a TOML file.

    SIGTERM or Ctrl-C stops the idle machines, and leaves the busy ones to finish. With --drain
    it waits for those too, and clears them away. A second signal ends the wait.
    """
    config = load(file)
    for doubt in doubts(config):
        say(f"{file}: {doubt}")
    for given in filter(None, (config.url, config.runner_url)):
        checked_url(given)
    if check:
        rows = [{"template": key, **dict(each)} for key, each in config.templates.items()]
        print_table(rows, ("template", "labels", "maximum", "warm", "cost"))
        return
    url = service_flags.find_url(context, url, config.url)
    if not (token := service_flags.take_token(token_file)).secret:
        raise service_flags.missing_token("provisioner")
    start_logging(log_level)
    with contextlib.closing(Session(url, token.secret)) as session:
        asyncio.run(provision(config, session, token, drain or 0))
