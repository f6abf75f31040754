"""An error without our `code` comes from a proxy."""

import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from coordinator.db.http.session import Request, Session
from coordinator.errors import CoordinatorError, DatabaseUnavailable


class Proxy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(self.path[1:]))
        self.end_headers()


@pytest.mark.parametrize("status", ["401", "403", "404"])
def test_it_is_a_mistake_at_first_and_an_outage_once_the_service_has_answered(status):
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with closing(Session(f"http://127.0.0.1:{server.server_port}", "secret")) as session:
            with pytest.raises(CoordinatorError) as first:
                session.send(Request("GET", status))
            assert not isinstance(first.value, DatabaseUnavailable)
            session.send(Request("GET", "204"))
            with pytest.raises(DatabaseUnavailable):
                session.send(Request("GET", status))
        server.shutdown()
