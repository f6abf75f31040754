"""What `coordinator runner` and `coordinator provisioner` share: the service's URL and a secret.

A secret never comes as an argument, which any user of the machine could read.
"""

import os
from pathlib import Path
from typing import Annotated

import typer

from coordinator.cli import options as o
from coordinator.db.http.session import checked_url
from coordinator.db.target import service_url
from coordinator.errors import ConfigurationError
from coordinator.runners.token_file import TokenFile

Url = Annotated[
    str | None,
    o.text_option("--url", metavar="URL", help="The service. Default: $COORDINATOR_URL."),
]
TokenPath = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Holds the token, and is reread. Default: $COORDINATOR_API_TOKEN."
    ),
]


def find_url(context: typer.Context, given: str | None, in_file: str | None = None) -> str:
    if "schema" in context.meta["typed"]:
        raise typer.BadParameter("the service chooses the schema", param_hint="--schema")
    if "dsn" in context.meta["typed"] and (given or not (given := service_url(None))):
        raise typer.BadParameter("name the service once, by its URL", param_hint="--dsn")
    if not (url := given or in_file or os.environ.get("COORDINATOR_URL") or service_url(None)):
        raise ConfigurationError("say where the service is, with --url or COORDINATOR_URL")
    return checked_url(url)


def take_token(file: Path | None) -> TokenFile:
    """Removes it from the environment, which jobs and machines inherit. It may be empty."""
    return TokenFile(file, os.environ.pop("COORDINATOR_API_TOKEN", ""))


def missing_token(kind: str) -> ConfigurationError:
    return ConfigurationError(
        f"set COORDINATOR_API_TOKEN or give --token-file; `coordinator token create --kind {kind}"
        " --workspace NAME` makes one"
    )
