"""Sending a running job's children to the database, in pages bounded by count and by bytes."""

import contextlib
import hashlib
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, Protocol

from typing_extensions import TypeVar

from coordinator.client.features import tracing
from coordinator.client.handles import Job
from coordinator.client.options import options_json
from coordinator.client.plans import Plan, one
from coordinator.db.jsontext import Json
from coordinator.db.operations import Row
from coordinator.db.payloads import Encoded, encode_arguments
from coordinator.errors import InvalidArgument, JobStopped, ReplayMismatch
from coordinator.worker.job.children import Child, Children
from coordinator.worker.job.tree import Tree
from coordinator.worker.tasks.task import Task

# A replay that resumes a fan-out must cut the same pages, so these two can never change.
_PAGE_JOBS = 1_000
_PAGE_BYTES = 4 << 20

Result = TypeVar("Result", default=Any)


class Returning(Protocol[Result]):
    """A declared task, plain or async, by the type of its jobs' results."""

    def job(self, id: int) -> Job[Result]: ...


class Spawner:
    """Sends the children under one key."""

    def __init__(
        self,
        parent: Tree,
        key: str,
        task: Returning[Any] | str,
        options: Mapping[str, Any],
    ) -> None:
        if not isinstance(task, Task | str):
            raise InvalidArgument(f"a child runs a declared task or a task's name, not {task!r}")
        merged = {**task._options, **options} if isinstance(task, Task) else dict(options)
        for name in ("conn", "idempotency_key"):
            if name in merged:
                raise InvalidArgument(f"a child takes no {name}: its key is what makes it unique")
        self._parent = parent
        self._key = key
        self._task = task
        self._name = task if isinstance(task, str) else task.name
        self._read = task._read if isinstance(task, Task) else None
        self._resource = merged.pop("resource", None)
        if tracing.is_on():
            merged["trace"] = tracing.carrier()
        self._options = options_json(merged)
        self._page: list[str] = []
        self._fingerprint = hashlib.sha256()
        self._bytes = self._sent = 0
        parent.use_once("spawn", key)

    def spawn(self, args: Mapping[str, Any] | None) -> Plan[Child]:
        args = {} if args is None else args
        self._append(args, self._encode(args))
        (child,) = yield from self._send(is_last=True)
        return Child(self._parent, self._key, child, self._read)

    def fan_out(self, args: Iterable[Mapping[str, Any]]) -> Plan[Children]:
        if isinstance(args, Mapping | str | bytes) or not isinstance(args, Iterable):
            raise InvalidArgument(f"args must be an iterable of dicts, not {type(args).__name__}")
        if (sent := (yield from self._find_all_sent())) is not None:
            return sent
        for item in args:
            yield from self._add(item)
        return (yield from self._finish())

    async def afan_out(self, args: AsyncIterable[Mapping[str, Any]]) -> Children:
        drive = self._parent.attempt.core.adrive
        if (sent := await drive(self._find_all_sent())) is not None:
            return sent
        async for item in args:
            await drive(self._add(item))
        return await drive(self._finish())

    def _find_all_sent(self) -> Plan[Children | None]:
        row = yield from self._call("spawned")
        if not row["is_whole"]:
            return None
        return Children(self._parent, self._key, row["children"], self._read)

    def _add(self, item: Mapping[str, Any]) -> Plan[None]:
        try:
            encoded = self._encode(item)
        except InvalidArgument as error:
            index = self._sent + len(self._page)
            raise type(error)(f"item {index} of {self._key!r}: {error}") from None
        size = len(encoded.text.encode())
        if len(self._page) == _PAGE_JOBS or self._bytes + size > _PAGE_BYTES:
            yield from self._send(is_last=False)
        self._append(item, encoded)
        self._bytes += size

    def _append(self, args: Mapping[str, Any], encoded: Encoded) -> None:
        self._page.append(encoded.stored)
        if isinstance(self._task, Task):
            self._fingerprint.update(self._task._arguments.fingerprint(args, encoded))

    def _finish(self) -> Plan[Children]:
        yield from self._send(is_last=True)
        return Children(self._parent, self._key, self._sent, self._read)

    def _encode(self, args: Mapping[str, Any]) -> Encoded:
        if isinstance(self._task, Task):
            return self._task._arguments.dump(args)
        return encode_arguments(args, f"the arguments of {self._name!r}")

    def _send(self, *, is_last: bool) -> Plan[list[int]]:
        self._parent.attempt.raise_if_stopping()
        sending = self._call(
            "spawn_many",
            args=Json(f"[{','.join(self._page)}]"),
            resource=self._resource,
            options=self._options,
            first_index=self._sent,
            is_last=is_last,
            fingerprint=self._fingerprint.hexdigest() if isinstance(self._task, Task) else None,
        )
        try:
            children: list[int] = (yield from sending)["children"]
        except JobStopped:  # the database knew before the worker did
            self._parent.attempt.ask_to_stop("cancelled")
            self._parent.attempt.saw_stop = True
            raise
        self._sent += len(children)
        self._page, self._bytes, self._fingerprint = [], 0, hashlib.sha256()
        return children

    def _call(self, function: str, **arguments: Any) -> Plan[Row]:
        """Under the task's name, unless the run that is being replayed used an earlier one."""
        arguments["key"] = self._key
        try:
            return (yield from one(self._parent.call(function, task=self._name, **arguments)))
        except ReplayMismatch:
            for alias in self._task._aliases if isinstance(self._task, Task) else ():
                with contextlib.suppress(ReplayMismatch):
                    row = yield from one(self._parent.call(function, task=alias, **arguments))
                    self._name = alias
                    return row
            raise
