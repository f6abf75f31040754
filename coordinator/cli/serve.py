"""`coordinator serve`."""

import contextlib
import logging
import resource
from typing import Annotated

import typer

from coordinator.cli import options as o
from coordinator.cli.logs import LogLevel, start_logging
from coordinator.cli.output import say
from coordinator.db.operations import Call
from coordinator.service.app import create_app
from coordinator.service.backend import DEFAULT_CONNECTIONS
from coordinator.service.server import Server


def serve(
    host: Annotated[
        str, o.text_option(metavar="ADDRESS", help="Where to listen; 0.0.0.0 for everywhere.")
    ] = "127.0.0.1",
    port: Annotated[int, o.number_option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    connections: Annotated[
        int, o.number_option(min=1, help="Database connections, besides the one that listens.")
    ] = DEFAULT_CONNECTIONS,
    root_path: Annotated[
        str, o.text_option(metavar="PATH", help="The prefix that a proxy in front strips.")
    ] = "",
    access_log: Annotated[bool, typer.Option("--access-log", help="Log each request.")] = False,
) -> None:
    """Serve the HTTP API, the dashboard and /metrics. Any number can share a database."""
    start_logging(LogLevel.WARNING)
    logging.getLogger("uvicorn.access").setLevel(logging.INFO)
    _allow_many_sockets()
    app = create_app(connections=connections)
    app.state.backend.pool.run(Call("schema_version"))  # a wrong DSN fails here, in plain words
    server = Server(app, host, port, access_log=access_log, root_path=root_path)
    say(f"serving on {server.url}")
    server.serve_until_stopped()


def _allow_many_sockets() -> None:
    """Each waiting poll is a socket, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
