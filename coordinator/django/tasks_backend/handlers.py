"""The two tasks of ours that run all Django tasks."""

import asyncio
from typing import Any

from asgiref.sync import sync_to_async
from django.tasks import TaskContext, TaskResultStatus
from django.tasks.base import TaskError
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

from coordinator.db.jsontext import encode
from coordinator.django.project import project_coordinator
from coordinator.django.tasks_backend import results
from coordinator.errors import Backpressure, JobError, JobStopped, PermanentFailure
from coordinator.worker.execution.current import current_job
from coordinator.worker.job.outcomes import describe

co = project_coordinator()
_NOT_FAILURES = (JobStopped, Backpressure, asyncio.CancelledError, GeneratorExit)


@co.task(name=f"{results.PLAIN}:*")
def run_plain(**stored: Any) -> Any:
    run = _Run(stored)
    try:
        value = normalize_json(run.task.call(*run.args, **run.result.kwargs))
        encode(value, "the result")
    except _NOT_FAILURES:
        raise
    except BaseException as error:
        raise run.failed(error) from error
    return run.succeeded(value)


@co.task(name=f"{results.ASYNC}:*")
async def run_async(**stored: Any) -> Any:
    run = await sync_to_async(_Run)(stored)  # as the receivers of signals may use the ORM
    try:
        value = normalize_json(await run.task.acall(*run.args, **run.result.kwargs))
        encode(value, "the result")
    except _NOT_FAILURES:
        raise
    except BaseException as error:
        raise await sync_to_async(run.failed)(error) from error
    return await sync_to_async(run.succeeded)(value)


class _Run:
    """One attempt, as Django's signals tell of it."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self._job = current_job()
        self.result = self._job._attempt.core.drive(results.fetch(self._job.id, stored))
        self.task = self.result.task
        self._backend = self.task.get_backend()
        context = [TaskContext(task_result=self.result)] if self.task.takes_context else []
        self.args = [*context, *self.result.args]
        task_started.send(type(self._backend), task_result=self.result)

    def succeeded(self, value: Any) -> Any:
        results.change(self.result, _return_value=value)
        self._finish(TaskResultStatus.SUCCESSFUL)
        return value

    def failed(self, error: BaseException) -> JobError:
        """What to raise. Call it while `error` is being handled: Django's log asks for that."""
        path, text = results.class_path(error), describe(error)
        self.result.errors.append(TaskError(exception_class_path=path, traceback=text))
        # Django's tasks do not expect to run again after an exception.
        allowed = self._backend.options.get("max_attempts", 1)
        if len(self.result.errors) < allowed and not isinstance(error, PermanentFailure):
            return JobError(text, result={"exception": path})
        if not self._job.stopping:
            self._finish(TaskResultStatus.FAILED)
        return PermanentFailure(text, result={"exception": path})

    def _finish(self, status: Any) -> None:
        results.change(self.result, status=status, finished_at=timezone.now())
        task_finished.send_robust(type(self._backend), task_result=self.result)
