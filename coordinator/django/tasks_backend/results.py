"""A Django task as a job, and a job as Django's `TaskResult`."""

import re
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
_NO_ERRORS = ("shutdown", "backpressure", "not_understood")


def is_django_task(name: str) -> bool:
    return name.startswith((f"{PLAIN}:", f"{ASYNC}:"))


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
    started = [a for a in attempts if a["admitted_at"] and a.get("cause") != "not_understood"]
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
        errors=[task_error(each) for each in attempts if _is_error(each)],
    )


def fetch(id: int, stored: dict[str, Any] | None = None) -> Plan[Any]:
    now = yield from one(Call("inspect", {"id": id}))
    details = restore_payload(now["details"], "result")
    if not is_django_task(details.get("task", "")) or "erased" in details:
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
        _change(result, status=TaskResultStatus.RUNNING)
    elif now["status"] == "terminal":
        set_end(result, details)
    return result


def set_end(result: Any, last: Row) -> None:
    _change(result, status=TaskResultStatus.FAILED, finished_at=_time(last["finished_at"]))
    if last["state"] == "completed":
        _change(result, status=TaskResultStatus.SUCCESSFUL, _return_value=last.get("result"))


def task_error(attempt: Row) -> Any:
    """One that the task did not raise, such as its worker's death, is a `JobFailed`."""
    text = attempt["error"] or ""
    if path := _class_in(text):
        return TaskError(exception_class_path=path, traceback=text)
    kind = type(error := job_error({"status": "terminal", "id": attempt["id"], "details": attempt}))
    path = f"{kind.__module__}.{kind.__qualname__}"
    return TaskError(exception_class_path=path, traceback=text or str(error))


def aware(moment: datetime) -> datetime:
    if moment.utcoffset() is not None:
        return moment
    return moment.replace(tzinfo=timezone.get_default_timezone())


def _class_in(error: str) -> str | None:
    """A stored error starts with the class's bare name, and its traceback has the module too."""
    summary, _, traceback = error.partition("\n\n")
    if traceback.endswith("+" + "-" * 36):  # as a group does
        pattern = r"^  \| ([\w.<>]+): "
    else:
        pattern = rf"^((?:[\w.<>]+\.)?{re.escape(summary.partition(':')[0])})(?::|$)"
    if not (found := [each for each in re.findall(pattern, traceback, re.MULTILINE) if each]):
        return None
    path: str = max(reversed(found), key=lambda each: "." in each)
    return path if "." in path else f"builtins.{path}"


def _change(result: Any, **values: Any) -> None:
    for name, value in values.items():
        object.__setattr__(result, name, value)  # it is frozen


def _is_error(attempt: Row) -> bool:
    if attempt.get("state") == "interrupted":
        return attempt["cause"] not in _NO_ERRORS
    return attempt.get("state") in ("failed", "cancelled")


def _time(value: datetime | str | None) -> datetime | None:
    if value is None:
        return None
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    if settings.USE_TZ:
        return moment
    return moment.astimezone(timezone.get_default_timezone()).replace(tzinfo=None)
