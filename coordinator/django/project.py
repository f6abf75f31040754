"""The project's coordinator, which every client that is given no DSN joins."""

import functools

from django.core.exceptions import ImproperlyConfigured

from coordinator.api import BaseCoordinator, Coordinator
from coordinator.django.conf import config
from coordinator.django.database import DjangoDatabase
from coordinator.django.isolation import databases
from coordinator.django.worker import ProjectWorker
from coordinator.errors import CoordinatorError, InvalidArgument


@functools.cache
def project_coordinator() -> Coordinator:
    try:
        # With a DSN, though it is never used, so that this one is not offered for adoption.
        co = Coordinator("dbname=django", **config().client)
    except (CoordinatorError, TypeError) as error:
        raise ImproperlyConfigured(f"COORDINATOR: {error}") from None
    _connect_through_django(co, None, None)
    co.on_child_startup(databases.enter_tests_in_child)
    return co


def adopt(client: object, schema: str | None, listen_dsn: str | None) -> None:
    """Its tasks, schedules and hooks become the project's, so that one worker runs them all."""
    assert isinstance(client, BaseCoordinator)
    _connect_through_django(client, schema, listen_dsn)
    co = project_coordinator()
    if client._core.transport.schema != co.schema:
        return
    if twice := client._tasks.keys() & co._tasks.keys():
        raise InvalidArgument(f"task {min(twice)!r} is declared twice: give one another name=")
    co._tasks.update(client._tasks)
    co._crons.update(client._crons)
    for kind, hooks in vars(client._setup.hooks).items():
        getattr(co._setup.hooks, kind).extend(hooks)
    client._tasks, client._crons, client._setup.hooks = co._tasks, co._crons, co._setup.hooks


def _connect_through_django(
    client: BaseCoordinator, schema: str | None, listen_dsn: str | None
) -> None:
    core, listen_dsn = client._core, listen_dsn or config().client.get("listen_dsn")
    limits = {"retry_for": core.transport.retry_for, "timeout": core.transport.timeout}
    core.transport = DjangoDatabase(None, schema or config().schema, listen_dsn, **limits)
    core.close()
    vars(client)["worker"] = functools.partial(ProjectWorker, client)
