"""A call that a managed runner holds open for as long as it lives.

However the process ends, its system hangs up. So the service knows of its death in a second, and
need not wait for heartbeats to be missed.
"""

import contextlib
import threading
import time

from coordinator.db.http.session import Request, Session
from coordinator.errors import CoordinatorError, DatabaseUnavailable

_SHORTEST_CALL = 0.25  # a server that is stopping answers at once


def stay_present(url: str, secret: str) -> None:
    session = Session(url, secret, 1)
    threading.Thread(target=_call, args=[session], name="coordinator-presence", daemon=True).start()


def _call(session: Session) -> None:
    with contextlib.suppress(CoordinatorError), contextlib.closing(session):
        while True:
            began = time.monotonic()
            with contextlib.suppress(DatabaseUnavailable):
                session.send(Request("POST", "runner-presence", timeout=45))
            time.sleep(max(began + _SHORTEST_CALL - time.monotonic(), 0))
