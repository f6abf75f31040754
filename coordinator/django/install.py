"""What `migrate` does for us."""

import sys
from typing import Any

from django.core.management.base import CommandError

from coordinator.django import database
from coordinator.django.conf import config, task_queues
from coordinator.django.isolation import databases, detection
from coordinator.django.project import project_coordinator
from coordinator.errors import CoordinatorError

_prepared: set[str] = set()  # test databases, by DSN. A test may run `migrate` again.


def before_migrations(using: str, verbosity: int, **arguments: Any) -> None:
    """So that the project's own migrations can enqueue."""
    if using != config().alias:
        return
    from coordinator.db.schema import migration  # Alembic is slow to import

    try:
        dsn, schema = database.dsn(), config().schema
        if for_tests := detection.testing() and dsn not in _prepared:
            databases.reset()  # a kept database has what a killed test left
        upgrade = migration.upgrade(dsn, schema)
        if for_tests:
            databases.install_helpers()
        _declare_resources()
    except CoordinatorError as error:
        raise CommandError(f"coordinator: {error}") from error
    if upgrade.changed and verbosity > 0:
        verb = "Upgraded" if upgrade.before else "Installed"
        out = arguments.get("stdout") or sys.stdout
        out.write(f"{verb} coordinator in schema {schema!r}, at version {upgrade.after}.\n")


def after_migrations(using: str, **arguments: Any) -> None:
    is_flush = "plan" not in arguments
    if using == config().alias and detection.testing() and not is_flush:
        if (dsn := database.dsn()) not in _prepared:
            databases.keep_baseline()
        _prepared.add(dsn)


def _declare_resources() -> None:
    co = project_coordinator()
    try:
        for name, settings in config().resources.items():
            try:
                co.register_resource(name, **settings)
            except CoordinatorError as error:
                raise CommandError(f"COORDINATOR['RESOURCES'][{name!r}]: {error}") from error
        for name in sorted(task_queues() - {each.name for each in co.resources()}):
            co.register_resource(name, unlimited=True)
    finally:
        co.close()
