"""Options that several commands take, and parsers for what people type."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any, TypeVar

import typer

from coordinator.durations import check_point, parse_seconds

T = TypeVar("T")


def parser_of(read: Callable[[Any], T]) -> Callable[[Any], T]:
    """Typer would leave out the message of a ValueError."""

    def parse(text: Any) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return parse


parse_duration = parser_of(parse_seconds)
_parse_fraction = parser_of(lambda text: float(check_point(text)))


def parse_time(text: str) -> datetime:
    """An ISO 8601 time, local unless it names an offset."""
    try:
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise typer.BadParameter(f"{text!r} is not a time such as 2031-05-17T09:30") from None


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        value = json.loads(text, parse_constant=refuse, object_pairs_hook=_each_once(what))
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"not JSON: {error}", param_hint=what) from None
    if not isinstance(value, dict):
        raise typer.BadParameter('not a JSON object such as {"path": "a.pdf"}', param_hint=what)
    return value


def _each_once(what: str) -> Callable[[Iterable[tuple[str, Any]]], dict[str, Any]]:
    """`dict`, but of two values for one name it does not just keep the last."""

    def gather(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        values = {}
        for name, value in pairs:
            if name in values:
                raise typer.BadParameter(f"{name[:80]!r} is given twice", param_hint=what)
            values[name] = value
        return values

    return gather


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


def number_option(*flags: str, **settings: Any) -> Any:
    return typer.Option(*flags, metavar="N", **settings)


Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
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
BatchFilter = Annotated[str | None, text_option(help="Only this batch's lines.")]
Description = Annotated[str | None, text_option(metavar="TEXT", help="Describes the resource.")]
Capacity = Annotated[
    int | None,
    number_option(help="Create the resource with N slots if it is missing. Never resizes it."),
]
Priority = Annotated[
    int | None, number_option("--priority", "-p", help="Higher goes first. Default: 0.")
]
Interactive = Annotated[bool, typer.Option("--interactive", help="Someone is waiting for it.")]
Verification = Annotated[bool, typer.Option("--verification", help="It checks other work.")]
Unblocks = Annotated[int | None, number_option(help="How many other requests wait for it.")]
Tenant = Annotated[str | None, text_option(help="Whose limit and share it counts against.")]
Weight = Annotated[int | None, number_option(help="Slots to take. Default: 1.")]
Also = Annotated[
    list[str] | None,
    text_option(metavar="RESOURCE[=N]", help="A further resource, granted together. Repeatable."),
]
Cost = Annotated[
    list[str] | None,
    text_option(metavar="UNIT=N", help="The estimate for rates and budgets. Repeatable."),
]
Budget = Annotated[list[str] | None, text_option(help="A budget to charge. Repeatable.")]
Host = Annotated[str | None, text_option(help="This host's name, for per-host slots.")]
QueueTimeout = Annotated[
    float | None, duration_option(help="The queue deadline: end it if it has not started by then.")
]
Lease = Annotated[
    float | None,
    duration_option("--lease", "--lease-ttl", help="How long a dead holder keeps its slot."),
]
STOP_GRACE_HELP = "From SIGTERM to SIGKILL, when its command is stopped. Default: 10s."
StopGrace = Annotated[float | None, duration_option(help=STOP_GRACE_HELP)]
IdempotencyKey = Annotated[
    str | None,
    text_option(
        metavar="KEY",
        help="A repeat on this resource and for this tenant gets the first request, even one that "
        "failed or had other arguments, until the resource's key_ttl (default: 7d) after its end. "
        "The key of another task is an error.",
    ),
]
Label = Annotated[str | None, text_option(help="A label, kept in history.")]
Metadata = Annotated[str | None, text_option(metavar="JSON", help="An object, kept with it.")]
SlotsVariable = Annotated[
    str | None,
    typer.Option(
        "--slots-env",
        parser=_parse_variable,
        metavar="NAME",
        help="Also put the slots in this variable, such as CUDA_VISIBLE_DEVICES.",
    ),
]
MoreOptions = Annotated[
    list[str] | None,
    text_option(
        "--option", "-o", metavar="NAME=VALUE", help="Any other request option. Repeatable."
    ),
]


def request_options(
    *,
    also: Sequence[str] | None = None,
    cost: Sequence[str] | None = None,
    metadata: str | None = None,
    more: Sequence[str] | None = None,
    **named: Any,
) -> dict[str, Any]:
    """The options that were given, under the kernel's names. The kernel validates them."""
    if also:
        named["also"] = _each_once("--also")(map(_parse_also, also))
    if cost:
        named["cost"] = parse_amounts(cost)
    if metadata is not None:
        named["metadata"] = parse_object(metadata, "--metadata")
    flags = [(k, v) for k, v in named.items() if v is not None and v is not False]
    options = _each_once("the options")([*map(_parse_assignment, more or ()), *flags])
    if taken := options.keys() & {"self", "task", "args", "conn", "name", "cron"}:
        # Python would take it for a parameter of the method that gets these.
        raise typer.BadParameter(f"there is no setting or option {min(taken)!r}")
    return options


def parse_amounts(texts: Sequence[str] | None) -> dict[str, Any]:
    """Numbers by unit, from tokens=500. The kernel says what is wrong with one."""
    return _each_once("an amount")(_parse_assignment(text, "an amount") for text in texts or ())


def task_filter(tasks: list[str] | None, batch: str | None) -> list[str] | None:
    if tasks and batch is not None:
        raise typer.BadParameter("give --task or --batch: a batch's lines are a task of their own")
    return tasks if batch is None else [f"shell:{batch}"]


def _parse_also(text: str) -> tuple[str, int]:
    if found := re.fullmatch(r"(.+)=(-?\d{1,18})", text):
        return found[1], int(found[2])
    return text, 1


def _parse_assignment(text: str, what: str = "--option") -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise typer.BadParameter(f"{text!r} is not NAME=VALUE", param_hint=what)
    name = name.replace("-", "_")
    if re.fullmatch(r"\s*[0-9]+\.[0-9]+\s*", value):
        _parse_fraction(value)  # JSON would read 10.000 as ten
    try:
        return name, json.loads(value, object_pairs_hook=_each_once(what))
    except (ValueError, RecursionError):
        return name, value
