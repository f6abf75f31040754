"""Flags that several commands take, and parsers for what people type."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Annotated, Any, TypedDict, TypeVar, get_args

import typer

from coordinator.durations import check_decimal_point, parse_seconds
from coordinator.jsoninput import parse_json

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., None])


def expand_flags(command: Command) -> Command:
    """Show Typer a command's `**flags: Unpack[SomeFlags]` as one flag for each key."""
    *parameters, flags = inspect.signature(command).parameters.values()
    for name, annotation in get_args(flags.annotation)[0].__annotations__.items():
        default = False if get_args(annotation)[0] is bool else None
        parameters.append(
            flags.replace(
                name=name, kind=flags.KEYWORD_ONLY, default=default, annotation=annotation
            )
        )
    vars(command)["__signature__"] = inspect.Signature(parameters)
    return command


def parser_of(read: Callable[[Any], T]) -> Callable[[Any], T]:
    """Typer would leave out the message of a ValueError."""

    def parse(text: Any) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return parse


parse_duration = parser_of(parse_seconds)
_parse_fraction = parser_of(lambda text: float(check_decimal_point(text)))


def parse_time(text: str, zone: tzinfo | None = None) -> datetime:
    """An ISO 8601 time, local or in `zone` unless it names an offset, or `now`."""
    if text.strip().lower() == "now":
        return datetime.now(UTC)
    try:
        time = datetime.fromisoformat(text.strip())
        return time.replace(tzinfo=time.tzinfo or zone).astimezone()
    except (ValueError, OverflowError):
        raise typer.BadParameter(f"{text!r} is not a time such as 2031-05-17T09:30") from None


def parse_time_or_age(text: str, zone: tzinfo | None = None) -> datetime:
    try:
        return parse_time(text, zone)
    except typer.BadParameter:
        try:
            return datetime.now(UTC) - timedelta(seconds=parse_duration(text))
        except typer.BadParameter:
            raise typer.BadParameter(f"{text!r} is neither a time nor an age such as 2h") from None


def parse_value(text: str | bytes, what: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=what) from None


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    value = parse_value(text, what)
    if not isinstance(value, dict):
        raise typer.BadParameter('not a JSON object such as {"path": "a.pdf"}', param_hint=what)
    return value


def unique_keys(pairs: Iterable[tuple[str, Any]], what: str) -> dict[str, Any]:
    """`dict`, but of two values for one name it does not just keep the last."""
    values = {}
    for name, value in pairs:
        if name in values:
            raise typer.BadParameter(f"{name[:80]!r} is given twice", param_hint=what)
        values[name] = value
    return values


def refuse_flags(context: typer.Context, names: Iterable[str], reason: str) -> None:
    """Refuse the first of these parameters that was typed, since it would have no effect."""
    typed = context.meta["typed"].intersection(names)
    for parameter in context.command.params:
        if parameter.name in typed:
            raise typer.BadParameter(f"it has no effect {reason}", param_hint=parameter.opts[0])


def _parse_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise typer.BadParameter(f"{name!r} is not the name of an environment variable")
    return name


def duration_option(*flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, parser=parse_duration, metavar="TIME", **settings)


def text_option(*flags: str, metavar: str = "NAME", **settings: Any) -> Any:
    return typer.Option(*flags, metavar=metavar, **settings)


def fraction_option(*flags: str, **settings: Any) -> Any:
    return number_option(*flags, parser=_parse_fraction, **settings)


def moment_option(description: str) -> Any:
    return typer.Option(parser=parse_time_or_age, metavar="WHEN", help=description)


def metadata_option(description: str) -> Any:
    return text_option(
        metavar="JSON", parser=lambda text: parse_object(text, "--metadata"), help=description
    )


def number_option(*flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, metavar="N", **settings)


Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Name = Annotated[str, typer.Argument(metavar="NAME")]
OptionalResource = Annotated[str | None, typer.Argument(metavar="[RESOURCE]")]
Ids = Annotated[list[int] | None, typer.Argument(metavar="[ID]...")]
Limit = Annotated[
    int | None,
    typer.Option(
        "--limit",
        "-n",
        min=0,
        max=10**9,
        metavar="N",
        help="Rows to show; 0 for all. Default: 50, or all with --json.",
    ),
]
ONLY = "Only these. Repeatable."
Filter = Annotated[list[str] | None, text_option(help=ONLY)]
ResourceFilter = Annotated[list[str] | None, text_option("--resource", "-r", help=ONLY)]
BatchFilter = Annotated[str | None, text_option(help="Only this batch's lines.")]
Capacity = Annotated[
    int | None,
    number_option(help="Create the resource with N slots if it is missing. Never resizes it."),
]
Host = Annotated[str | None, text_option(help="This host's name, for per-host slots.")]
QueueTimeout = Annotated[
    float | None, duration_option(help="The queue deadline: end it if it has not started by then.")
]
Lease = Annotated[
    float | None,
    duration_option("--lease", "--lease-ttl", help="How long a dead holder keeps its slot."),
]
Label = Annotated[str | None, text_option(help="A label, kept in history.")]
Metadata = Annotated[Any, metadata_option("An object, kept with it.")]
SlotsVariable = Annotated[
    str | None,
    typer.Option(
        "--slots-env",
        parser=_parse_variable,
        metavar="NAME",
        help="Put the slots, or their devices, in this variable, such as CUDA_VISIBLE_DEVICES.",
    ),
]


class FilterFlags(TypedDict):
    """For `history`, `cancel`, `retry` and `update`."""

    resource: ResourceFilter
    task: Filter
    tenant: Filter
    agent: Filter
    mission: Filter
    assignment: Filter
    execution: Filter


def parse_assignments(texts: Sequence[str] | None, what: str) -> dict[str, Any]:
    """Values by name, from NAME=VALUE. A value is JSON if it can be, and else text."""
    return unique_keys((_parse_assignment(text, what) for text in texts or ()), what)


def parse_amounts(texts: Sequence[str] | None) -> dict[str, Any]:
    """Numbers by unit, from tokens=500. The database says what is wrong with one."""
    return parse_assignments(texts, "an amount")


def by_default(app: typer.Typer) -> Callable[[Command], Command]:
    """Mark the command that runs when none of a group's is named."""

    def mark(command: Command) -> Command:
        @app.callback(invoke_without_command=True)
        def group(context: typer.Context, as_json: Json = False) -> None:
            if (named := context.invoked_subcommand) is None:
                command(as_json=as_json)
            elif as_json:
                raise typer.BadParameter(f"put it after `{named}`", param_hint="--json")

        return command

    return mark


def task_filter(tasks: list[str] | None, batch: str | None) -> list[str] | None:
    if tasks and batch is not None:
        raise typer.BadParameter("give --task or --batch: a batch's lines are a task of their own")
    return tasks if batch is None else [f"shell:{batch}"]


def split_assignment(text: str, what: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise typer.BadParameter(f"{text!r} is not NAME=VALUE", param_hint=what)
    return name, value


def _parse_assignment(text: str, what: str) -> tuple[str, Any]:
    name, value = split_assignment(text, what)
    name = name.replace("-", "_")
    if re.fullmatch(r"\s*[0-9]+\.[0-9]+\s*", value):
        _parse_fraction(value)  # JSON would read 10.000 as ten
    try:
        return name, json.loads(value, object_pairs_hook=lambda pairs: unique_keys(pairs, what))
    except (ValueError, RecursionError):
        return name, value
