"""`coordinator token`."""

from datetime import timedelta
from enum import StrEnum
from typing import Annotated

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import print_json, print_rows
from coordinator.cli.queries import call, read
from coordinator.errors import InvalidArgument

app = typer.Typer(help="Create, list and revoke the service's tokens.", no_args_is_help=True)

_PREFIX_LENGTH = 12
_COLUMNS = ("id", "kind", "workspace", "name", "prefix", "status", "expires_at", "last_seen_at")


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
    setting: Annotated[
        list[str] | None,
        o.text_option(metavar="NAME=VALUE", help="Such as role=admin-observer. Repeatable."),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Make a token and print its secret, which cannot be shown again."""
    with Coordinator() as coordinator:
        [made] = call(
            coordinator,
            "create_token",
            kind=kind.value,
            workspace=workspace,
            name=name,
            ttl=None if ttl is None else timedelta(seconds=ttl),
            settings=o.parse_assignments(setting, "--setting"),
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
    print_rows(rows, _COLUMNS, as_json, empty="no tokens")


@app.command()
def revoke(
    token: Annotated[str, typer.Argument(metavar="TOKEN", help="Its id, prefix or secret.")],
) -> None:
    """Revoke a token. Jobs that its runners have claimed run on."""
    token = token.strip()
    with Coordinator() as coordinator:
        ids = [
            row["id"]
            for row in read(coordinator, "tokens")
            if str(row["id"]) == token.lower() or row["prefix"] == token[:_PREFIX_LENGTH]
        ]
        if len(ids) != 1:
            raise InvalidArgument(
                f"{len(ids) or 'no'} tokens match {token[:_PREFIX_LENGTH]!r}:"
                " give an id from `coordinator token list`"
            )
        [outcome] = call(coordinator, "revoke_token", id=ids[0])
    print(ids[0], outcome["status"].replace("_", " "))
