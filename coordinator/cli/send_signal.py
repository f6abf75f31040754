"""`coordinator signal`."""

from typing import Annotated

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import print_json, say


def signal(
    id: Annotated[int, typer.Argument(metavar="ID")],
    name: Annotated[str, typer.Argument(metavar="NAME")],
    payload: Annotated[str, typer.Argument(metavar="[JSON]", show_default=False)] = "null",
    idempotency_key: Annotated[
        str | None, o.text_option(metavar="KEY", help="Tells signals with equal payloads apart.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Send a job a signal, which is kept until the job waits for NAME. It is safe to repeat."""
    value = o.parse_value(payload, "JSON")
    with Coordinator() as coordinator:
        sent = coordinator.signal(id, name, value, idempotency_key=idempotency_key)
    if as_json:
        print_json({"id": id, "status": "sent" if sent else "repeated"})
    else:
        say(f"sent job {id} the signal" if sent else f"job {id} already had this signal")
