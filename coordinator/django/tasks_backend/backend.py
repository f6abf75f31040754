"""`TaskBackend`."""

import re
from collections.abc import Mapping
from datetime import timedelta
from inspect import iscoroutinefunction
from typing import Any

from django.core import checks
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued

from coordinator.db.drivers import drive
from coordinator.db.operations import Operation, Row
from coordinator.django.conf import config, task_queues
from coordinator.django.database import run_in_open_transaction
from coordinator.django.tasks_backend import handlers, results

OPTIONS = (
    *("max_attempts", "backoff", "max_backoff", "timeout", "stop_grace"),
    *("queue_timeout", "deploy_wait", "preemptible"),
)
# One point of ours is worth a second of waiting, which would hardly reorder a long queue.
_POINTS_PER_PRIORITY = 3600


class TaskBackend(BaseTaskBackend):
    """Keeps Django's tasks as jobs, for `manage.py coordinator worker` to run."""

    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        super().__init__(alias, params)
        self._params = params

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        stored = results.job_arguments(task, args, kwargs)
        family = results.ASYNC if iscoroutinefunction(task.func) else results.PLAIN
        # Empty QUEUES allow any name, which no worker could know to serve.
        is_served = task.queue_name in {*task_queues(), *config().resources}
        job = handlers.co.enqueue(
            f"{family}:{task.module_path}",
            stored,
            resource=task.queue_name if is_served else "default",
            priority=stored["priority"] * _POINTS_PER_PRIORITY,
            run_at=stored["run_after"],
            **self.options,
        )
        result = results.new_result(task, job.id, stored, [])
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        if not re.fullmatch(r"[1-9][0-9]{0,17}", str(result_id)):
            raise TaskResultDoesNotExist(result_id)
        return drive(results.fetch(int(result_id)), _read)

    def check(self, **kwargs: Any) -> list[Any]:
        name = f"TASKS[{self.alias!r}]"
        problems = [
            f"{name} has no key {key!r}: use BACKEND, QUEUES, OPTIONS."
            for key in self._params
            if key not in ("BACKEND", "QUEUES", "OPTIONS")
        ]
        if isinstance(self._params.get("QUEUES"), str):
            problems.append(f"{name}['QUEUES'] must be a list of names.")
        for key, value in self.options.items():
            if key not in OPTIONS:
                problems.append(f"{name} has no option {key!r}: use {', '.join(OPTIONS)}.")
            elif not isinstance(value, int | float | timedelta):
                problems.append(f"{name} needs a number for the option {key!r}, not {value!r}.")
        return [checks.Error(problem, id="coordinator.E001") for problem in problems]


def _read(operation: Operation) -> list[Row]:
    """Through the open transaction, which alone sees the tasks that it has enqueued."""
    rows = run_in_open_transaction(config().schema, operation)
    return handlers.co._core.client_state.calls.run(operation) if rows is None else rows
