"""The command that continues a batch where and as it ran."""

import os
import shlex
from pathlib import Path
from typing import Any

import typer
from psycopg.conninfo import conninfo_to_dict

from coordinator.db.target import service_url

_SWITCHES = {"keep_order": "--keep-order", "as_json": "--json"}


def resume_command(context: typer.Context, name: str, **instead: Any) -> str:
    given = context.params | instead
    words = ["coordinator", "batch", "--resume", name]
    for flag in ("workers", "concurrency"):
        if given[flag] is not None:
            words += [f"--{flag}", str(given[flag])]
    if given["resume"] is not None and given["directory"]:  # a new batch keeps its own
        words += ["--directory", str(Path(given["directory"]).resolve())]
    words += [flag for parameter, flag in _SWITCHES.items() if given[parameter]]
    if not given["progress"]:
        words.append("--no-progress")
    return shlex.join(words + connection_flags(context))


def connection_flags(context: typer.Context) -> list[str]:
    words, typed = [], context.meta["typed"]
    if "schema" in typed:
        words += ["--schema", os.environ["COORDINATOR_SCHEMA"]]
    if "dsn" in typed:
        dsn = os.environ["COORDINATOR_DSN"]
        if service_url(dsn):
            is_secret = "@" in dsn
        else:
            is_secret = any("password" in key for key in conninfo_to_dict(dsn))
        words += ["--dsn", "YOUR_DSN" if is_secret else dsn]
    return words
