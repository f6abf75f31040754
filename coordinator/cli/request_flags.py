"""The flags of requests, for every command that makes some. A key is its option's name in SQL."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

import typer

from coordinator.cli import options as o

STOP_GRACE_HELP = "From SIGTERM to SIGKILL, when its command is stopped. Default: 10s."
JobTimeLimit = Annotated[
    float | None,
    o.duration_option(
        "--time-limit", "--timeout", help="Stop and fail an attempt that runs longer."
    ),
]
IdempotencyKey = Annotated[
    str | None,
    o.text_option(
        metavar="KEY",
        help="A repeat on this resource and for this tenant gets the first request, even one that "
        "failed or had other arguments, until the resource's key_ttl (default: 7d) after its end. "
        "The key of another task is an error.",
    ),
]


class RequestFlags(TypedDict):
    """For `run`, `batch`, `enqueue` and `schedule set`."""

    priority: Annotated[
        int | None, o.number_option("--priority", "-p", help="Higher goes first. Default: 0.")
    ]
    interactive: Annotated[bool, typer.Option("--interactive", help="Someone is waiting for it.")]
    verification: Annotated[bool, typer.Option("--verification", help="It checks other work.")]
    unblocks: Annotated[int | None, o.number_option(help="How many other requests wait for it.")]
    tenant: Annotated[str | None, o.text_option(help="Whose limit and share it counts against.")]
    serial_key: Annotated[
        str | None,
        o.text_option(metavar="KEY", help="Those with this key run one at a time, in order."),
    ]
    serial_limit: Annotated[int | None, o.number_option(help="Or this many at a time.")]
    weight: Annotated[int | None, o.number_option(help="Slots to take. Default: 1.")]
    devices: Annotated[
        float | None, o.fraction_option(help="Or devices, as 2 or 0.25, under slots_per_device.")
    ]
    requires: Annotated[
        list[str] | None,
        o.text_option(metavar="TAG", help="Only on a host with it; 'a|b' is either. Repeatable."),
    ]
    preemptible: Annotated[
        bool, typer.Option("--preemptible", help="More urgent work may stop it, to take its slots.")
    ]
    also: Annotated[
        list[str] | None,
        o.text_option(
            metavar="RESOURCE[=N]", help="A further resource, granted together. Repeatable."
        ),
    ]
    cost: Annotated[
        list[str] | None,
        o.text_option(metavar="UNIT=N", help="The estimate for rates and budgets. Repeatable."),
    ]
    budget: Annotated[list[str] | None, o.text_option(help="A budget to charge. Repeatable.")]
    lease_ttl: o.Lease
    queue_timeout: o.QueueTimeout
    stop_grace: Annotated[float | None, o.duration_option(help=STOP_GRACE_HELP)]
    agent: o.Label
    mission: o.Label
    assignment: o.Label
    execution: o.Label
    metadata: o.Metadata
    more: Annotated[
        list[str] | None,
        o.text_option(
            "--option", "-o", metavar="NAME=VALUE", help="Any other request option. Repeatable."
        ),
    ]


class AttemptFlags(RequestFlags):
    """For `submit`, `enqueue` and `schedule set`."""

    timeout: JobTimeLimit
    hosts: Annotated[
        int | None, o.number_option(help="Run it on N hosts together, with its slots on each.")
    ]
    backoff: Annotated[float | None, o.duration_option(help="The first retry's delay.")]
    on_failure: Annotated[
        str | None, o.text_option(metavar="TASK", help="Enqueue this task if it fails for good.")
    ]


class JobFlags(AttemptFlags):
    """For `enqueue` and `schedule set`."""

    resource: Annotated[str | None, o.text_option("--resource", "-r", help="Default: default.")]
    max_attempts: Annotated[int | None, o.number_option(help="Default: the task's, or 3.")]
    unique_key: Annotated[
        str | None,
        o.text_option(metavar="KEY", help="While such a job of this task waits, add no other."),
    ]
    debounce: Annotated[
        float | None,
        o.duration_option(help="Run with the latest arguments, once that key is quiet this long."),
    ]
    max_debounce: Annotated[float | None, o.duration_option(help="But wait no longer than this.")]


def request_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, by flag or with --option. The database validates them."""
    named = {name: value for name, value in flags.items() if not (value is None or value is False)}
    if "also" in named:
        named["also"] = o.unique_keys(map(_parse_also, named["also"]), "--also")
    if "cost" in named:
        named["cost"] = o.parse_amounts(named["cost"])
    more = o.parse_assignments(named.pop("more", None), "--option")
    if taken := more.keys() & {"self", "task", "args", "conn", "name", "cron"}:
        # Python would take it for a parameter of the method that gets these.
        raise typer.BadParameter(f"there is no setting or option {min(taken)!r}")
    return o.unique_keys([*more.items(), *named.items()], "the options")


def _parse_also(text: str) -> tuple[str, int]:
    if found := re.fullmatch(r"(.+)=(-?\d{1,18})", text):
        return found[1], int(found[2])
    return text, 1
