"""`coordinator runner`."""

import asyncio
import contextlib
import io
import math
import os
import sys
from typing import Annotated

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli import service_flags
from coordinator.cli.logs import LogLevel, start_logging
from coordinator.cli.worker import Processes, check_target, import_coordinator
from coordinator.process.forced_exit import Invocation
from coordinator.runners.runner.job import Settings
from coordinator.runners.runner.main import Runner
from coordinator.runners.runner.registration import Registration
from coordinator.runners.token_file import TokenFile
from coordinator.worker.shell import serving_shell_commands

_MANAGED_IDLE_SECONDS = 30.0


def runner(
    context: typer.Context,
    target: Annotated[str | None, typer.Argument(metavar="[MODULE:ATTR]")] = None,
    labels: Annotated[
        list[str] | None,
        o.text_option(
            "--labels",
            "--label",
            "-l",
            metavar="A,B",
            envvar="COORDINATOR_LABELS",
            help="What this machine has. It gets the jobs that ask for no more.",
        ),
    ] = None,
    shell: Annotated[
        bool,
        typer.Option(
            "--shell", help="Run shell jobs. Whoever can enqueue can then run any command here."
        ),
    ] = False,
    url: service_flags.Url = None,
    token_file: service_flags.TokenPath = None,
    processes: Processes = False,
    idle_timeout: Annotated[
        float | None,
        o.duration_option(
            envvar="COORDINATOR_IDLE_TIMEOUT",
            help="Exit after this long without a job. Default: never, or 30s if managed.",
        ),
    ] = None,
    max_jobs: Annotated[int | None, o.number_option(min=1, help="Exit after this many.")] = None,
    grace: Annotated[
        float, o.duration_option(help="How long the running job has to finish after SIGTERM.")
    ] = 25,
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False)] = LogLevel.INFO,
) -> None:
    """Run labelled jobs, one at a time and over HTTP alone, with the tasks of MODULE:ATTR.

    With a runner token it registers itself and stays. Started by a provisioner, which sets
    COORDINATOR_BOOTSTRAP_TOKEN, it is managed: it runs one job and exits.
    """
    check_target(context, target, shell)
    if not (names := " ".join(labels or ()).replace(",", " ").lower().split()):
        raise typer.BadParameter("say what this machine has, such as --labels linux,gpu")
    invocation = Invocation()
    url = service_flags.find_url(context, url)
    token = service_flags.take_token(token_file)
    bootstrap = os.environ.pop("COORDINATOR_BOOTSTRAP_TOKEN", "").strip()
    if not (token.secret or bootstrap):
        raise service_flags.missing_token("runner")
    if bootstrap:
        unused = ["token_file"] if max_jobs == 1 else ["token_file", "max_jobs"]
        o.refuse_flags(context, unused, "with COORDINATOR_BOOTSTRAP_TOKEN, which is for one job")
    if idle_timeout is None:
        idle_timeout = _MANAGED_IDLE_SECONDS if bootstrap else math.inf
    provider_kind = os.environ.get("COORDINATOR_PROVIDER", "unknown") if bootstrap else None
    token = TokenFile(None, bootstrap) if bootstrap else token

    os.environ["COORDINATOR_DSN"] = url  # for any client that a job makes
    app = import_coordinator(target) if target else Coordinator()
    app._setup.use_service(url)
    registration = Registration(url, token, names, app._core.host, provider_kind=provider_kind)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # so that output is seen as it comes
    # A copy, so that this log stays out of the output of jobs.
    start_logging(log_level, os.fdopen(os.dup(2), "w", errors="backslashreplace"))

    single_use, may_restart = registration.managed, not (registration.managed or max_jobs)
    settings = Settings(url, app, processes, single_use, may_restart, invocation)
    running = Runner(
        settings,
        registration,
        idle_timeout=idle_timeout,
        max_jobs=max_jobs or math.inf,
        grace=grace,
    )
    with serving_shell_commands(app) if shell else contextlib.nullcontext():
        asyncio.run(running.run())
