"""Load the command that was asked for, run it, and turn what goes wrong into one line."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Mapping
from typing import Annotated, Any, NoReturn

import psycopg
import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from coordinator.cli.output import describe_error, say
from coordinator.db.target import service_url
from coordinator.errors import CoordinatorError
from coordinator.process.output import finish_short_writes


def dispatch(commands: Mapping[str, tuple[str, str]]) -> NoReturn:
    sys.exit(run_command(commands, "coordinator", sys.argv[1:]))


def run_command(
    commands: Mapping[str, tuple[str, str]],
    program: str,
    args: list[str],
    *,
    defaults: Mapping[str, Any] | None = None,
    database_from: str | None = None,
) -> int:
    """Returns the exit status. `database_from` says what chooses the database, if flags may not."""
    finish_short_writes()
    root, status = _root(commands), 0
    try:
        try:
            with root.make_context(
                program, args, default_map=defaults, obj=database_from
            ) as context:
                root.invoke(context)
        finally:
            sys.stdout.flush()
    except typer.Exit as ending:
        status = ending.exit_code
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        _end_as_by_sigpipe()
    except typer.TyperException as error:
        # A group that was given no arguments raises its help page.
        if type(error).__name__ == "NoArgsIsHelpError":
            print(error.format_message())
        else:
            say(error.format_message())
        status = error.exit_code
    except typer.Abort:
        status = 1
    except (CoordinatorError, psycopg.Error, OSError, UnicodeError) as error:
        say(describe_error(error))
        status = 1
    return status


def _end_as_by_sigpipe() -> NoReturn:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit fails again
    sys.exit(128 + signal.SIGPIPE)


def _root(commands: Mapping[str, tuple[str, str]]) -> Any:
    class LazyGroup(TyperGroup):
        def resolve_command(self, ctx: Any, args: list[str]) -> Any:
            if args[0] in commands:
                self.add_command(_load(args[0], commands[args[0]][0]))
            return super().resolve_command(ctx, args)

    app = _new_app()
    app.callback(cls=LazyGroup, no_args_is_help=True)(_root_options)
    root: Any = typer.main.get_command(app)
    for name, (_, summary) in commands.items():
        root.add_command(TyperCommand(name, short_help=summary))  # enough for the help page
    _prepare(root, recurse=False)
    return root


def _load(name: str, target: str) -> Any:
    module, _, attribute = target.partition(":")
    definition = getattr(importlib.import_module(module), attribute)
    app = _new_app()
    if isinstance(definition, typer.Typer):
        app.add_typer(definition, name=name)
        group: Any = typer.main.get_command(app)
        command = group.commands[name]
    else:
        app.command(name)(definition)
        command = typer.main.get_command(app)
    _prepare(command, recurse=True)
    gc.freeze()  # what is loaded stays, so no collection need look at it, the one at exit included
    return command


def _new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )


def _prepare(command: Any, *, recurse: bool) -> None:
    """Give a command the connection options, unless it has its own, and a plain usage line."""
    for parameter in command.params:
        if isinstance(parameter, TyperArgument) and (metavar := parameter.metavar):
            vars(parameter)["get_usage_pieces"] = lambda _, metavar=metavar: [metavar]
            parameter.hidden = not parameter.help
    _check_flags(command)
    app = _new_app()
    app.command()(_connection_options)
    taken = {flag for parameter in command.params for flag in parameter.opts}
    if "--url" in taken:  # the service chooses the schema
        taken.add("--schema")
    for option in typer.main.get_command(app).params:
        if taken.isdisjoint(option.opts):
            option.expose_value = False
            command.params.append(option)
    if recurse:
        for subcommand in getattr(command, "commands", {}).values():
            _prepare(subcommand, recurse=True)


def _check_flags(command: Any) -> None:
    """Typer would keep the last value of a flag that takes one, and drop the others unseen.

    The names of the flags that were typed, also before a subcommand, go to `context.meta["typed"]`.
    """
    parse = command.parse_args

    def checked(context: Any, args: list[str]) -> Any:
        typed = context.meta.setdefault("typed", set())
        _, _, parameters = command.make_parser(context).parse_args([*args])
        for option in (each for each in parameters if isinstance(each, TyperOption)):
            harmless = option.multiple or (option.is_flag and not option.secondary_opts)
            if option.name in typed and not harmless:
                flags = "/".join([*option.opts, *option.secondary_opts])
                raise typer.BadParameter("it is given twice, and takes one value", param_hint=flags)
            typed.add(option.name)
        rest = parse(context, args)
        if "schema" in typed and not hasattr(command, "commands") and service_url(None):
            raise typer.BadParameter("the service chooses the schema", param_hint="--schema")
        return rest

    command.parse_args = checked


def _set_in_environment(
    context: typer.Context, parameter: typer.CallbackParam, value: str | None
) -> None:
    # The environment also reaches a worker's module, local workers and supervised commands.
    if value is None:
        return
    if database_from := context.obj:
        raise typer.BadParameter(f"here the database and its schema come from {database_from}")
    if not value.strip():
        raise typer.BadParameter("it is empty")
    os.environ[f"COORDINATOR_{parameter.name}".upper()] = value


def _connection_options(
    dsn: Annotated[
        str | None,
        typer.Option(
            "--dsn",
            callback=_set_in_environment,
            metavar="DSN",
            help="A database or a service's URL. Default: $COORDINATOR_DSN, else embedded.",
        ),
    ] = None,
    schema: Annotated[
        str | None,
        typer.Option(
            "--schema",
            callback=_set_in_environment,
            metavar="NAME",
            help="Its schema. Default: $COORDINATOR_SCHEMA, else coordinator.",
        ),
    ] = None,
) -> None:
    pass


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"coordinator {version('pg-coordinator')}")
        raise typer.Exit


def _root_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Share scarce capacity between processes and hosts through PostgreSQL."""
