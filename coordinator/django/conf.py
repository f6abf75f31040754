"""The project's settings, checked."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils.module_loading import import_string

from coordinator.db.target import resolve_schema
from coordinator.errors import ConfigurationError

APP = "coordinator.django"
_CLIENT_KEYS = (
    *("LISTEN_DSN", "LEASE_TTL", "HOST"),
    *("RECONNECT_TIMEOUT", "CALL_TIMEOUT", "MAX_CONNECTIONS"),
)
_KEYS = ("DATABASE", "SCHEMA", "RESOURCES", *_CLIENT_KEYS)


class Config(NamedTuple):
    alias: str
    schema: str
    resources: Mapping[str, Mapping[str, Any]]
    client: dict[str, Any]  # further arguments of `Coordinator`


@functools.cache
def config() -> Config:
    if not any(f"{name}.".startswith(f"{APP}.") for name in settings.INSTALLED_APPS):
        raise ImproperlyConfigured(f"add {APP!r} to INSTALLED_APPS")
    given = getattr(settings, "COORDINATOR", {})
    if not isinstance(given, Mapping):
        raise ImproperlyConfigured(f"COORDINATOR must be a dict, not {type(given).__name__}")
    for key in given:
        if key not in _KEYS:
            raise ImproperlyConfigured(f"COORDINATOR has no key {key!r}: use {', '.join(_KEYS)}")
    for key in ("DATABASE", "SCHEMA", "LISTEN_DSN", "HOST"):
        if not isinstance(given.get(key) or "", str):
            raise ImproperlyConfigured(f"COORDINATOR[{key!r}] must be a string")
    resources = given.get("RESOURCES", {})
    if not isinstance(resources, Mapping) or not all(
        isinstance(each, Mapping) for each in resources.values()
    ):
        raise ImproperlyConfigured(
            "COORDINATOR['RESOURCES'] must have a dict of settings for each name, "
            "as in {'pdf': {'capacity': 2}}"
        )
    client = {key.lower(): given[key] for key in _CLIENT_KEYS if given.get(key) is not None}
    alias = _checked_alias(given.get("DATABASE") or "default")
    try:
        return Config(alias, resolve_schema(given.get("SCHEMA")), resources, client)
    except ConfigurationError as error:
        raise ImproperlyConfigured(f"COORDINATOR: {error}") from None


def _checked_alias(alias: str) -> str:
    if alias not in connections:
        raise ImproperlyConfigured(f"COORDINATOR['DATABASE'] is {alias!r}, which DATABASES lacks")
    if connections[alias].vendor != "postgresql":
        raise ImproperlyConfigured(
            f"coordinator needs PostgreSQL, and DATABASES[{alias!r}] has the engine "
            f"{connections.settings[alias]['ENGINE']}: change that, or name another database "
            "in COORDINATOR['DATABASE']"
        )
    return alias


def task_queues() -> set[str]:
    """The QUEUES of our `django.tasks` backends. Importing the backend declares its tasks."""
    return {
        queue
        for backend in getattr(settings, "TASKS", {}).values()
        if any(each.__module__.startswith(APP) for each in import_string(backend["BACKEND"]).mro())
        for queue in backend.get("QUEUES", ())
    }
