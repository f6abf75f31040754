"""The HTTP service on a real uvicorn server, in a thread of the test's process."""

import threading
from contextlib import ExitStack, contextmanager

import httpx
from psycopg.types.json import Jsonb

from coordinator.service.app import create_app
from coordinator.service.server import Server
from tests.support import pooling
from tests.support.waiting import wait_until


class Service:
    def __init__(self, app, url, dsn, stack):
        self.app = app
        self.url = url
        self.dsn = dsn
        self.backend = app.state.backend
        self._stack = stack
        self._sql = stack.enter_context(pooling.connect(dsn, autocommit=True))

    def token(self, kind, workspace=None, **settings):
        """The secret of a new token."""
        query = "select secret from coordinator.create_token(%s, %s, settings => %s)"
        return self._sql.execute(query, [kind, workspace, Jsonb(settings)]).fetchone()[0]

    def client(self, secret=None):
        """An httpx client for this server, which sends the secret if there is one."""
        headers = {"Authorization": f"Bearer {secret}"} if secret else {}
        # Plain HTTP needs no certificates, and loading them takes 20 ms.
        client = httpx.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )
        return self._stack.enter_context(client)


@contextmanager
def run_service(dsn, port=0, **settings):
    app = create_app(dsn, **settings)
    server = Server(app, "127.0.0.1", port)
    thread = threading.Thread(target=server.serve_until_stopped, daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started, interval=0.005)
        with ExitStack() as stack:
            yield Service(app, server.url, dsn, stack)
    finally:
        server.should_exit = True
        thread.join()
