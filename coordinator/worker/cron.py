"""Schedules that are declared beside their tasks, and what a scheduled job knows of its own."""

import functools
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar, Unpack

from coordinator.client.front import Front
from coordinator.client.plans import Plan
from coordinator.client.schedules import ScheduleOptions, set_schedule
from coordinator.errors import InvalidArgument

AnyTask = TypeVar("AnyTask", bound=Callable[..., Any])


class CronHost(Front):
    @functools.cached_property
    def _crons(self) -> dict[str, tuple[str, Any, Mapping[str, Any], Mapping[str, Any]]]:
        return {}

    def cron(
        self,
        line: str,
        args: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        **options: Unpack[ScheduleOptions],
    ) -> Callable[[AnyTask], AnyTask]:
        """Put this above `@task`, and each worker of the task sets the schedule as it starts.

        `name` is the schedule's, and defaults to the task's.
        """

        def declare(task: Any) -> Any:
            if getattr(task, "_host", None) is not self:
                raise InvalidArgument("@cron goes above @task, and both of the same coordinator")
            earlier = self._crons.get(schedule := name or task.name)
            # A new task of the same name is the same definition run again, as in a notebook.
            if earlier and (earlier[1] is task or earlier[1].name != task.name):
                raise InvalidArgument(f"schedule {schedule!r} is declared twice: give one a name=")
            self._crons[schedule] = (line, task, args or {}, options)
            return task

        return declare

    def _set_crons(self, tasks: Mapping[str, Any]) -> Plan[None]:
        for name, (line, task, args, options) in self._crons.items():
            if task.name in tasks:
                try:
                    checked, all_options = task._arguments.dump(args), {**task._options, **options}
                    yield from set_schedule(
                        self._core, name, line, task.name, checked, **all_options
                    )
                except InvalidArgument as error:
                    raise type(error)(f"schedule {name!r}: {error}") from None


class Scheduled:
    _grant: dict[str, Any]

    @property
    def scheduled_for(self) -> datetime | None:
        """The time that a schedule enqueued this job for, in UTC, however late it runs."""
        metadata = (self._grant.get("options") or {}).get("metadata") or {}
        if "schedule" in metadata and "scheduled_for" in metadata:
            return datetime.fromisoformat(metadata["scheduled_for"])
        return None
