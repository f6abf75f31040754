"""`coordinator submit`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Unpack

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.enqueue import StartFlags, check_start_flags
from coordinator.cli.output import print_json
from coordinator.cli.request_flags import AttemptFlags, request_options

_OWN_ARGUMENTS = {"command", "directory", "env", "retries", "slots_variable", "resource"}


class SubmitFlags(AttemptFlags, StartFlags):
    max_attempts: Annotated[
        int | None,
        o.number_option(help="All attempts, lost workers' too. Default: --retries and 5 more."),
    ]


@o.expand_flags
def submit(
    words: Annotated[list[str], typer.Argument(metavar="RESOURCE -- COMMAND [ARGUMENT]...")],
    name: Annotated[str | None, o.text_option("--name", help="To know it by.")] = None,
    directory: Annotated[
        str | None,
        o.text_option("--chdir", "-C", metavar="DIR", help="Where it runs. Default: here."),
    ] = None,
    no_chdir: Annotated[
        bool, typer.Option("--no-chdir", help="Run it in the worker's own directory.")
    ] = False,
    variables: Annotated[
        list[str] | None,
        o.text_option(
            "--env", "-e", metavar="NAME[=VALUE]", help="Pass this variable on. Repeatable."
        ),
    ] = None,
    slots_variable: o.SlotsVariable = None,
    retries: Annotated[
        int | None, o.number_option(help="Run it again if it fails. Default: 0.")
    ] = None,
    as_json: o.Json = False,
    **flags: Unpack[SubmitFlags],
) -> None:
    """Queue COMMAND for `coordinator worker --shell`, and print its job's id.

    It runs as that worker's user, in this directory, with the worker's environment and the
    variables that --env names. `coordinator logs -f ID` follows it, and `coordinator wait ID` exits
    as it did. A command that fails is not run again; one whose worker is lost is.
    """
    resource, *command = words
    if not command:
        raise typer.BadParameter("give a resource, then --, then the command")
    if sys.argv[-len(command) - 1 :] != ["--", *command]:
        raise typer.BadParameter("put -- before the command, and coordinator's options before that")
    if no_chdir and directory is not None:
        raise typer.BadParameter("give --chdir or --no-chdir")
    if directory == "":
        raise typer.BadParameter("it is empty", param_hint="--chdir")
    options = request_options(flags)
    check_start_flags(options)
    if taken := options.keys() & _OWN_ARGUMENTS:
        raise typer.BadParameter(f"there is no option {min(taken)!r}", param_hint="--option")
    with Coordinator() as coordinator:
        job = coordinator.submit(
            command,
            resource=resource,
            directory=None if no_chdir else _absolute(directory or "."),
            env=o.unique_keys(map(_variable, variables or ()), "--env"),
            name=name,
            retries=retries,
            slots_variable=slots_variable,
            **options,
        )
    print_json({"id": job.id} if as_json else job.id)


def _absolute(directory: str) -> Path:
    """By the shell's name for here: behind a symbolic link, other hosts may mount it elsewhere."""
    if Path(directory).is_absolute():
        return Path(directory)
    here = Path(os.environ.get("PWD", ""))
    is_here = here.is_absolute() and here.is_dir() and here.samefile(".")
    return (here if is_here else Path.cwd()) / directory


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise typer.BadParameter(f"{name[:80]!r} is not set here", param_hint="--env")
    return name, value if equals else os.environ[name]
