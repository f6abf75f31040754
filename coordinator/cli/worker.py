"""`coordinator worker`."""

import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer

from coordinator import Coordinator
from coordinator.api import BaseCoordinator
from coordinator.cli import options as o
from coordinator.cli.logs import LogLevel, start_logging
from coordinator.errors import ConfigurationError
from coordinator.process.forced_exit import Invocation
from coordinator.process.reloading import follow_parent, run_reloading
from coordinator.worker.loop.worker import DEFAULT_CONCURRENCY
from coordinator.worker.shell import serving_shell_commands

Processes = Annotated[
    bool, typer.Option("--processes", help="Run every handler in a child process.")
]


def worker(
    context: typer.Context,
    target: Annotated[str | None, typer.Argument(metavar="[MODULE:ATTR]")] = None,
    concurrency: Annotated[
        int | None,
        o.number_option(
            "--concurrency",
            "-c",
            help=f"Jobs at once. Default: {DEFAULT_CONCURRENCY}, or with --shell this host's slots "
            "if those are more.",
        ),
    ] = None,
    resources: Annotated[
        list[str] | None,
        o.text_option("--resource", "-r", help="Serve this. Repeatable. Default: the tasks' own."),
    ] = None,
    tasks: Annotated[
        list[str] | None, o.text_option("--task", help="Run only this task. Repeatable.")
    ] = None,
    shell: Annotated[
        bool,
        typer.Option(
            "--shell",
            help="Run commands and batches. Whoever can enqueue can then run any command here.",
        ),
    ] = False,
    processes: Processes = False,
    until_empty: Annotated[
        bool, typer.Option("--until-empty", help="Exit once no job for this worker is left.")
    ] = False,
    reload: Annotated[
        bool, typer.Option("--reload", help="For development: restart when Python files change.")
    ] = False,
    grace: Annotated[
        float, o.duration_option(help="How long running jobs have to finish after SIGTERM.")
    ] = 25,
    host: o.Host = None,
    address: Annotated[
        str | None,
        o.text_option(help="Where a gang's other members reach it. Default: $COORDINATOR_ADDRESS."),
    ] = None,
    release: Annotated[
        str | None, o.text_option(help="The version of the code. Default: $COORDINATOR_RELEASE.")
    ] = None,
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False)] = LogLevel.INFO,
) -> None:
    """Run the tasks of the Coordinator named ATTR in MODULE, which is looked for here first.

    With --shell, run submitted commands and the lines of batches, as this user. SIGTERM or Ctrl-C
    lets running jobs finish; a second one stops them and puts them back.
    """
    check_target(context, target, shell)
    invocation = Invocation()
    if reload and not follow_parent():
        o.refuse_flags(context, ["until_empty"], "with --reload, which waits for changes")
        start_logging(log_level)
        raise typer.Exit(run_reloading(invocation, _source_directories(target)))
    coordinator = import_coordinator(target) if target else Coordinator()
    _refuse_overruled_flags(context, coordinator)
    start_logging(log_level)
    coordinator._setup.logging = start_logging, log_level

    with contextlib.ExitStack() as stack:
        if shell:
            shell_tasks = stack.enter_context(serving_shell_commands(coordinator))
            tasks = tasks and [*tasks, *shell_tasks]
        worker = coordinator.worker(
            DEFAULT_CONCURRENCY if concurrency is None else concurrency,
            resources=resources,
            tasks=tasks,
            processes=processes,
            until_empty=until_empty,
            grace=grace,
            host=host,
            address=address,
            release=release,
        )
        worker._invocation = invocation
        worker._fills_host = shell and concurrency is None
        worker.run()


def check_target(context: typer.Context, target: str | None, shell: bool) -> None:
    if target is None:
        if not shell:
            raise typer.BadParameter("name a Coordinator as MODULE:ATTR, or give --shell")
        o.refuse_flags(context, ["processes", "reload"], "without MODULE:ATTR")


def _refuse_overruled_flags(context: typer.Context, coordinator: BaseCoordinator) -> None:
    """--dsn and --schema reach the module through the environment, which it need not read."""
    for name in sorted(context.meta["typed"] & {"dsn", "schema"}):
        if getattr(coordinator, name) != getattr(Coordinator(), name):
            o.refuse_flags(context, [name], f"on a Coordinator that is given its own {name}")


def _source_directories(target: str | None) -> list[Path]:
    """This one and, if that is elsewhere, the module's or its package's. Imports nothing."""
    here, name = Path.cwd(), (target or "").partition(":")[0]
    home = here
    if name.endswith(".py"):
        home = (here / name).resolve().parent
    elif name.startswith("coordinator."):  # as under manage.py, which lies beside the project
        home = Path(sys.path[0]).resolve()
    elif (package := name.partition(".")[0]) and (spec := importlib.util.find_spec(package)):
        home = Path(spec.origin).parent if spec.has_location and spec.origin else here
    return [here] if home.is_relative_to(here) or not home.is_dir() else [here, home]


def import_coordinator(target: str) -> BaseCoordinator:
    name, _, attribute = target.partition(":")
    directory = Path.cwd()
    if name.endswith(".py"):
        directory, name = (directory / name).parent, Path(name).stem
    if not name or name.startswith("."):
        raise ConfigurationError(f"{target} is not MODULE:ATTR, such as myapp.tasks:co")
    sys.path.insert(0, str(directory))
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module's own mistake, which its traceback locates
        raise ConfigurationError(f"there is no module {name} in {directory} or installed") from None

    found = {
        key: value for key, value in vars(module).items() if isinstance(value, BaseCoordinator)
    }
    only = next(iter(found.values())) if len(found) == 1 else None
    if isinstance(
        chosen := getattr(module, attribute, None) if attribute else only, BaseCoordinator
    ):
        chosen._setup.module = name
        return chosen
    choices = " or ".join(f"{name}:{key}" for key in found)
    hint = f"try {choices}" if found else f"{name} has none"
    raise ConfigurationError(f"{target} does not name a Coordinator: {hint}")
