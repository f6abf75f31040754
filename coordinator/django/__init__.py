"""The Django app: put "coordinator.django" in INSTALLED_APPS. See docs/django.md."""

from typing import TYPE_CHECKING, Any

from coordinator.django.database import outside_transaction
from coordinator.django.project import project_coordinator

if TYPE_CHECKING:
    from coordinator.api import Coordinator
    from coordinator.django.tasks_backend.backend import TaskBackend

    co: Coordinator

__all__ = ["TaskBackend", "co", "outside_transaction"]


def __getattr__(name: str) -> Any:
    # Each on first use: one needs the settings, and the other Django 6.
    if name == "co":
        return project_coordinator()
    if name == "TaskBackend":
        from coordinator.django.tasks_backend.backend import TaskBackend

        return TaskBackend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
