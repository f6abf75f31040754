"""HTTP connections that serve one thread at a time.

Threads must not share an httpx client. Its pool may take one thread's answer for a hang-up, and
close the socket under it. That request then fails, or waits out its whole time limit.
"""

import ssl
import threading
from typing import Any

import httpx

from coordinator.db.waiting import Flag

# Idle connections expire here first: the service closes them only after 75 s.
_LIMITS = httpx.Limits(keepalive_expiry=4)


class Connections:
    def __init__(self, size: int, tls: ssl.SSLContext) -> None:
        self.closed = False
        self._clients = [httpx.Client(verify=tls, limits=_LIMITS) for _ in range(size)]
        self._in_use: dict[object, httpx.Client] = {}
        self._first_in_line = threading.Lock()
        self._freed = Flag()

    def request(self, **arguments: Any) -> httpx.Response:
        caller = object()  # so that an interrupt at any line gives back just what it took
        try:
            with self._first_in_line:
                client = self._in_use[caller] = self._wait_for_client()
            return client.request(**arguments)
        finally:
            self._in_use.pop(caller, None)
            self._freed.set()

    def close(self) -> None:
        self.closed = True
        for client in self._clients:
            client.close()

    def _wait_for_client(self) -> httpx.Client:
        while True:
            self._freed.clear()
            busy = set(self._in_use.copy().values())
            for client in self._clients:
                if client not in busy:
                    return client
            self._freed.wait()
