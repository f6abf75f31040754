"""A Django task as a job, and a job as Django's `TaskResult`."""

from datetime import datetime
from typing import Any

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.utils import timezone
from django.utils.json import normalize_json
from django.utils.module_loading import import_string

from coordinator.client.failures import job_error
from coordinator.client.plans import Plan, one
from coordinator.db.operations import Call, Read, Row
from coordinator.db.payloads import restore_payload

PLAIN, ASYNC = "django", "django-async"
"""A job's task is one of these, a colon, and the path of the Django task."""
_NO_ERRORS = ("shutdown", "backpressure")


def job_arguments(task: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return {
        "args": normalize_json(args),
        "kwargs": normalize_json(kwargs),
        "backend": task.backend,
        "queue_name": task.queue_name,
        "priority": int(task.priority),
        "run_after": task.run_after and aware(task.run_after).isoformat(),
        "enqueued_at": aware(timezone.now()).isoformat(),
    }


def find_task(name: str, stored: dict[str, Any]) -> Any:
    """The task as it was enqueued. Nothing else that a job may name is ever called."""
    path = name.partition(":")[2]
    if not isinstance(task := import_string(path), Task):
        raise InvalidTask(f"{path} is not a task")
    return task.using(
        **{key: stored[key] for key in ("backend", "queue_name", "priority")},
        run_after=_time(stored["run_after"]),
    )


def new_result(task: Any, id: int, stored: dict[str, Any], attempts: list[Row]) -> Any:
    """`attempts` are rows of history, and perhaps the details of one that runs."""
    started = [each for each in attempts if each["admitted_at"]]
    return TaskResult(
        task=task,
        id=str(id),
        status=TaskResultStatus.READY,
        args=stored["args"],
        kwargs=stored["kwargs"],
        backend=stored["backend"],
        enqueued_at=_time(stored["enqueued_at"]),
        started_at=_time(started[0]["admitted_at"]) if started else None,
        last_attempted_at=_time(started[-1]["admitted_at"]) if started else None,
        finished_at=None,
        worker_ids=[each["owner"] for each in started],
        errors=[_error(each) for each in attempts if _is_error(each)],
    )


def change(result: Any, **values: Any) -> None:
    for name, value in values.items():
        object.__setattr__(result, name, value)  # it is frozen


def fetch(id: int, stored: dict[str, Any] | None = None) -> Plan[Any]:
    now = yield from one(Call("inspect", {"id": id}))
    details = restore_payload(now["details"], "result")
    family, colon, _ = details.get("task", "").partition(":")
    if not colon or family not in (PLAIN, ASYNC):
        raise TaskResultDoesNotExist(str(id))
    attempts: list[Row] = []
    # The job may have moved on since, so take only what had ended by then.
    if ended := details["attempt"] - (now["status"] != "terminal"):
        attempts = yield Read("history", [("id", "=", id), ("attempt", "<=", ended)], ["attempt"])
    if stored is None:
        rows = attempts or (yield Read("payloads", [("id", "=", id)], limit=1))
        if not rows or rows[0]["args"] is None:
            raise TaskResultDoesNotExist(str(id))
        stored = rows[0]["args"]
    running = [details] if now["status"] == "admitted" else []
    result = new_result(find_task(details["task"], stored), id, stored, attempts + running)
    if running:
        change(result, status=TaskResultStatus.RUNNING)
    elif now["status"] == "terminal":
        change(result, status=TaskResultStatus.FAILED, finished_at=_time(details["finished_at"]))
        if details["state"] == "completed":
            change(result, status=TaskResultStatus.SUCCESSFUL, _return_value=details.get("result"))
    return result


def class_path(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}"


def aware(moment: datetime) -> datetime:
    if moment.utcoffset() is not None:
        return moment
    return moment.replace(tzinfo=timezone.get_default_timezone())


def _is_error(attempt: Row) -> bool:
    stopped = attempt.get("state") in ("failed", "interrupted", "cancelled")
    return stopped and attempt["cause"] not in _NO_ERRORS


def _error(attempt: Row) -> Any:
    """One that the task did not raise, such as its worker's death, is one of ours."""
    text, facts = attempt["error"] or "", attempt["result"]
    if isinstance(facts, dict) and (path := facts.get("exception")):
        return TaskError(exception_class_path=path, traceback=text)
    error = job_error({"status": "terminal", "id": attempt["id"], "details": attempt})
    return TaskError(exception_class_path=class_path(error), traceback=text or str(error))


def _time(value: datetime | str | None) -> datetime | None:
    if value is None:
        return None
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    if settings.USE_TZ:
        return moment
    return moment.astimezone(timezone.get_default_timezone()).replace(tzinfo=None)
