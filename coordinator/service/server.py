"""Runs the application on uvicorn."""

import socket

import uvicorn
from fastapi import FastAPI

from coordinator.errors import ConfigurationError
from coordinator.service.timeouts import TimedProtocol

_BACKLOG = 4096


class Server(uvicorn.Server):
    """Listens from the moment that it is made, so `url` is known even for port 0."""

    def __init__(
        self, app: FastAPI, host: str, port: int, *, access_log: bool = False, root_path: str = ""
    ) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=TimedProtocol,
                log_config=None,
                access_log=access_log,
                server_header=False,
                root_path=root_path,
                backlog=_BACKLOG,
                # Longer than clients and proxies keep an idle connection, so they close it first.
                timeout_keep_alive=75,
                timeout_graceful_shutdown=10,
            )
        )
        self._app = app
        ipv6 = ":" in host
        try:
            self._socket = socket.create_server(
                (host, port), family=socket.AF_INET6 if ipv6 else socket.AF_INET, backlog=_BACKLOG
            )
        except OSError as error:
            raise ConfigurationError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        # Accepted sockets inherit it; without it each small answer waits 40 ms for an ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ipv6 else host}:{self._socket.getsockname()[1]}"

    def serve_until_stopped(self) -> None:
        self.run([self._socket])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.state.backend.long_polls.close()
        await super().shutdown(sockets)
