"""The two tasks of ours that run all Django tasks, and the signals that Django expects of them."""

import copy
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.tasks import TaskContext
from django.tasks.exceptions import InvalidTask
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

from coordinator.django.database import on_event_loop
from coordinator.django.project import project_coordinator
from coordinator.django.tasks_backend import results
from coordinator.worker.execution.current import current_job
from coordinator.worker.job.outcomes import NotUnderstood, Outcome
from coordinator.worker.job.running import RunningJob

co = project_coordinator()


# Django's tasks do not expect to run again after an exception.
@co.task(name=f"{results.PLAIN}:*", retry_on=())
def run_plain(**stored: Any) -> Any:
    task, args, kwargs = _start(stored)
    return normalize_json(task.call(*args, **kwargs))


@co.task(name=f"{results.ASYNC}:*", retry_on=())
async def run_async(**stored: Any) -> Any:
    task, args, kwargs = await sync_to_async(_start)(stored)  # since a receiver may use the ORM
    return normalize_json(await task.acall(*args, **kwargs))


def _start(stored: dict[str, Any]) -> tuple[Any, list[Any], dict[str, Any]]:
    attempt = current_job()._attempt
    try:
        result = attempt.core.drive(results.fetch(attempt.id, stored))
    except ImportError as error:
        raise NotUnderstood(f"this worker cannot import the task: {error}") from error
    task, backend = result.task, result.task.get_backend()
    if "max_attempts" in backend.options:
        attempt.task = copy.copy(attempt.task)
        attempt.task._retry_on = None
    task_started.send(type(backend), task_result=result)
    context = [TaskContext(task_result=result)] if task.takes_context else []
    return task, [*context, *result.args], result.kwargs


@co.after_job
def _after_job(job: RunningJob, outcome: Outcome) -> Any:
    if not (outcome.final and results.is_django_task(job.task)):
        return None
    return (sync_to_async(_finish) if on_event_loop() else _finish)(job, outcome)


def _finish(job: RunningJob, outcome: Outcome) -> None:
    try:
        result = job._attempt.core.drive(results.fetch(job.id, dict(job.args)))
    except (ImportError, InvalidTask):
        return  # there is no task to tell of
    facts = {name: getattr(outcome, name) for name in ("state", "cause", "error", "result")}
    if outcome.state != "completed":
        result.errors.append(results.task_error({"id": job.id, **facts}))
    results.set_end(result, {**facts, "finished_at": timezone.now()})
    send = partial(task_finished.send_robust, type(result.task.get_backend()), task_result=result)
    if (error := outcome.exception) is None:
        send()
        return
    traceback = error.__traceback__
    try:
        raise error
    except BaseException:  # Django's own receiver logs the exception that is being handled
        error.__traceback__ = traceback
        send()
