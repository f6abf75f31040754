"""The task that the database enqueues when a job has failed for good."""

import inspect
from typing import Any

from coordinator.errors import InvalidArgument

_HOW = "write it as `def handler(failure: coordinator.Failure)`"
_EXAMPLE = {
    "id": 1,
    "task": "task",
    "resource": "default",
    "tenant": None,
    "attempt": 1,
    "state": "failed",
    "cause": "error",
    "error": "error",
    "args": {},
}


def check_parameters(name: str, signature: inspect.Signature) -> None:
    try:
        signature.bind(failure=None)
    except TypeError as error:
        raise InvalidArgument(f"task {name!r} cannot be on_failure ({error}): {_HOW}") from None


def check_annotation(name: str, arguments: Any) -> None:
    try:
        arguments.load({"failure": _EXAMPLE})
    except InvalidArgument as error:
        raise InvalidArgument(f"task {name!r} cannot be on_failure ({error}): {_HOW}") from None
