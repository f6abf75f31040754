"""Making and closing a client."""

import contextlib

from coordinator.client import framework, tickets
from coordinator.client.core import Core
from coordinator.client.methods import HasCore
from coordinator.client.options import Duration, seconds
from coordinator.client.plans import Plan
from coordinator.db import target
from coordinator.db.postgres.database import Database
from coordinator.db.transport import Transport
from coordinator.errors import CoordinatorError, InvalidArgument


class BaseClient(HasCore):
    def __init__(
        self,
        dsn: str | None = None,
        *,
        token: str | None = None,
        schema: str | None = None,
        lease_ttl: Duration = 30,
        listen_dsn: str | None = None,
        host: str | None = None,
        reconnect_timeout: Duration = 30,
        call_timeout: Duration = 15,
        max_connections: int = 3,
    ) -> None:
        """Connects on first use. Make one per process: threads, tasks and forks can share it.

        Args:
            dsn: A database, or the URL of `coordinator serve`. Else Django's database, with
                `coordinator.django` installed, else $COORDINATOR_DSN, else the embedded one.
            token: The secret for that URL. Else $COORDINATOR_API_TOKEN.
            schema: Else $COORDINATOR_SCHEMA, else `coordinator`.
            lease_ttl: The lease time, where neither a request nor its resource sets one.
            listen_dsn: A direct connection for notifications, if `dsn` names a transaction
                pooler. Else $COORDINATOR_LISTEN_DSN.
            host: This machine's name, for `per_host` resources and history. Else
                $COORDINATOR_HOST, else the system's.
            reconnect_timeout: How long a call keeps trying while the database is unreachable.
            call_timeout: How long a connection may go without a reply before it counts as dead.
            max_connections: One listens, one renews, and callers share the rest.
        """
        if max_connections < 3:
            raise InvalidArgument(f"max_connections must be at least 3, not {max_connections}")
        retry_for = seconds("reconnect_timeout", reconnect_timeout)
        timeout = _positive("call_timeout", call_timeout)
        transport: Transport
        if url := target.service_url(dsn):
            from coordinator.db.http.transport import Service  # httpx is slow to import

            transport = Service(url, token, retry_for=retry_for, timeout=timeout)
        elif token is not None:
            raise InvalidArgument("a token is for the service: give its https:// URL as well")
        else:
            transport = Database(dsn, schema, listen_dsn, retry_for=retry_for, timeout=timeout)
        self._core = Core(
            transport,
            lease_ttl=_positive("lease_ttl", lease_ttl),
            host=host,
            call_connections=max_connections - 2,
        )
        if not (dsn or token):
            framework.offer(self, schema, listen_dsn)

    @property
    def dsn(self) -> str:
        """The database or service in use. Starts the embedded database, if that is it."""
        return self._core.transport.dsn

    @property
    def schema(self) -> str:
        return self._core.transport.schema


def withdraw_all(core: Core) -> Plan[None]:
    """Before closing: a ticket left behind could be granted a slot that nobody would use."""
    poller = core.client_state.ticket_poller
    waiters = poller.waiters()
    poller.close()
    with contextlib.suppress(CoordinatorError):
        for waiter in waiters:
            if waiter.ours:
                yield from tickets.withdraw(waiter.id, retry_for=0)


def _positive(name: str, duration: Duration) -> float:
    value = seconds(name, duration)
    if not 0 < value < 1e9:
        raise InvalidArgument(f"{name} must be a positive time, not {duration!r}")
    return value
