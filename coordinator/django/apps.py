"""Sets the app up as Django starts."""

import contextlib
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.db import connections
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import autodiscover_modules
from psycopg.conninfo import conninfo_to_dict

from coordinator.client import framework
from coordinator.db.target import configured_dsn
from coordinator.django import install
from coordinator.django.conf import APP, config, task_queues
from coordinator.django.isolation import databases, detection
from coordinator.django.project import adopt, project_coordinator
from coordinator.errors import ConfigurationError


class CoordinatorConfig(AppConfig):
    name = APP
    label = "coordinator"

    def __init__(self, *args: Any) -> None:
        # Not in `ready`, before which other apps' models may make clients, or even connect.
        super().__init__(*args)
        databases.note_names()
        project_coordinator()
        framework.adopt_all(adopt)
        connection_created.connect(databases.on_connection)

    def ready(self) -> None:
        pre_migrate.connect(install.before_migrations, sender=self)
        post_migrate.connect(install.after_migrations, sender=self)
        checks.register(_check_environment)
        task_queues()
        autodiscover_modules("tasks")


def _check_environment(**_: Any) -> list[Any]:
    name, host = detection.real_names[config().alias], connections.settings[config().alias]["HOST"]
    with contextlib.suppress(ConfigurationError):
        if not (dsn := configured_dsn(None)):
            return []
        parts = conninfo_to_dict(dsn)
        if parts.get("dbname") == (name or None) and host in ("", parts.get("host")):
            return []
    message = f"$COORDINATOR_DSN is not used: the database is DATABASES[{config().alias!r}]."
    return [checks.Warning(message, hint="Unset it.", id="coordinator.W001")]
