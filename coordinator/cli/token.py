"""`coordinator token`."""

import hashlib
import secrets
from datetime import timedelta
from enum import StrEnum
from typing import Annotated

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import print_json, print_rows
from coordinator.cli.queries import call, read
from coordinator.db.operations import Row
from coordinator.errors import InvalidArgument

app = typer.Typer(
    help="Create, list, change, rotate and revoke the service's tokens.", no_args_is_help=True
)

_PREFIX_LENGTH = 12
_COLUMNS = ("id", "kind", "workspace", "name", "prefix", "status", "expires_at", "last_seen_at")
_ROTATION_COLUMNS = ("rotated_at", "overlap_ends_at", "old_secret_seen_at")

Token = Annotated[str, typer.Argument(metavar="TOKEN", help="Its id, prefix or secret.")]
Budgets = Annotated[
    list[str] | None,
    o.text_option(metavar="NAME", help="Charge all its requests to this budget. Repeatable."),
]


class Kind(StrEnum):
    OPERATOR = "operator"
    CLIENT = "client"
    PROVISIONER = "provisioner"
    RUNNER = "runner"


@app.command()
def create(
    kind: Annotated[Kind, typer.Option(case_sensitive=False, help="Who will use it.")],
    workspace: Annotated[
        str | None,
        o.text_option(
            help="Confine it to this workspace, made if need be. Without one, operators and"
            " provisioners cover the installation, and the others get the workspace `default`."
        ),
    ] = None,
    name: o.Label = None,
    ttl: Annotated[float | None, o.duration_option(help="Default: it never expires.")] = None,
    budget: Budgets = None,
    setting: Annotated[
        list[str] | None,
        o.text_option(metavar="NAME=VALUE", help="Such as role=admin-observer. Repeatable."),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Make a token and print its secret, which cannot be shown again."""
    settings = o.parse_assignments(setting, "--setting") or {}
    if budget and "budget" in settings:
        raise InvalidArgument("the budget is given twice: with --budget, and with --setting")
    with Coordinator() as coordinator:
        [made] = call(
            coordinator,
            "create_token",
            kind=kind.value,
            workspace=workspace,
            name=name,
            ttl=None if ttl is None else timedelta(seconds=ttl),
            settings=settings | {"budget": budget} if budget else settings,
        )
    if as_json:
        print_json({"id": made["id"], "secret": made["secret"], **made["details"]})
    else:
        print(made["secret"])


@app.command("list")
def list_tokens(
    kind: Annotated[Kind | None, typer.Option(case_sensitive=False, help="Only this kind.")] = None,
    workspace: Annotated[str | None, o.text_option(help="Only this workspace's.")] = None,
    as_json: o.Json = False,
) -> None:
    """List the tokens, without their secrets."""
    with Coordinator() as coordinator:
        rows = read(coordinator, "tokens", "created_at", kind=kind, workspace=workspace)
    columns = [*_COLUMNS]
    if any(row["budget"] for row in rows):
        columns.append("budget")
    if any(row["rotated_at"] for row in rows):
        columns += _ROTATION_COLUMNS
    print_rows(rows, columns, as_json, empty="no tokens")


@app.command("set")
def set_token(
    token: Token,
    budget: Budgets = None,
    no_budget: Annotated[bool, typer.Option("--no-budget", help="Take all budgets off.")] = False,
) -> None:
    """Replace the budgets that a token carries, for its later requests."""
    if bool(budget) == no_budget:
        raise InvalidArgument("give either --budget or --no-budget")
    with Coordinator() as coordinator:
        id = _find(coordinator, token)["id"]
        [outcome] = call(coordinator, "set_token", id=id, budget=budget or [])
    print(id, "carries", ", ".join(outcome["details"]["budget"]) or "no budget")


@app.command()
def rotate(
    token: Token,
    overlap: Annotated[
        float | None,
        o.duration_option(help="How long old secrets still work: 0 after a leak. Default: 1h."),
    ] = None,
    ttl: Annotated[
        float | None, o.duration_option(help="From now. Default: it expires when it would have.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Give a token a new secret, and print it. Its id and rights stay the same."""
    with Coordinator() as coordinator:
        row = _find(coordinator, token)
        # Made here, so that a call whose answer was lost is repeated with the same secret.
        secret = "_".join([*row["prefix"].split("_")[:2], secrets.token_urlsafe()])
        [rotated] = call(
            coordinator,
            "rotate_token",
            id=row["id"],
            overlap=None if overlap is None else timedelta(seconds=overlap),
            ttl=None if ttl is None else timedelta(seconds=ttl),
            hash=hashlib.sha256(secret.encode()).hexdigest(),
            prefix=secret[:_PREFIX_LENGTH],
        )
    if as_json:
        print_json({"id": row["id"], "secret": secret, **rotated["details"]})
    else:
        print(secret)


@app.command()
def revoke(token: Token) -> None:
    """Revoke a token, with all its secrets. Jobs that its runners have claimed run on."""
    with Coordinator() as coordinator:
        id = _find(coordinator, token)["id"]
        [outcome] = call(coordinator, "revoke_token", id=id)
    print(id, outcome["status"].replace("_", " "))


def _find(coordinator: Coordinator, token: str) -> Row:
    token = token.strip()
    prefix = token[:_PREFIX_LENGTH]
    rows = [
        row
        for row in read(coordinator, "tokens")
        if str(row["id"]) == token.lower() or prefix in (row["prefix"], *row["old_prefixes"])
    ]
    if len(rows) != 1:
        raise InvalidArgument(
            f"{len(rows) or 'no'} tokens match {prefix!r}: give an id from `coordinator token list`"
        )
    return rows[0]
