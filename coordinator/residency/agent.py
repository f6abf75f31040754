"""The agent of a host. It loads and unloads what the database says, and reports what it finds.

Three things go on side by side: a heartbeat, which is the only caller of the database; a poll of
each runtime; and one action for each model that is to be loaded, checked or unloaded. A report
names the serial number of the state that prompted it, so the database ignores a late one.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection
from datetime import timedelta

import httpx

from coordinator.client.core import Core
from coordinator.db.jsontext import clean_text, encode
from coordinator.db.operations import Call, Row
from coordinator.db.waiting import Flag
from coordinator.errors import CoordinatorError, DatabaseUnavailable, HostInUse, ResourceLocked
from coordinator.residency.adapter import (
    Adapter,
    Advisory,
    AgentContext,
    HostLease,
    RuntimeFailure,
    Unreachable,
)
from coordinator.residency.config import HostSettings
from coordinator.residency.ollama import Ollama
from coordinator.residency.process import Processes

log = logging.getLogger("coordinator.host")

_POLL_EVERY = 1.0
_HEARTBEAT_EVERY = 1.0
_HEARTBEAT_WITHOUT_NOTIFICATIONS = 0.2
_STABLE_STATES = ("unloaded", "ready", "draining")  # the states that need no action
_ADAPTERS: dict[str, Callable[..., Adapter]] = {
    "ollama": Ollama,
    "process": Processes,
    "llama-server": Processes,
    "advisory": Advisory,
}


class Agent:
    def __init__(self, core: Core, settings: HostSettings) -> None:
        self.host = settings.name or core.host
        self._settings = settings
        self._owner = core.new_owner()
        self._pool = core.pool()
        self._wake = Flag()
        self._listener = core.transport.listener(
            self._owner, lambda _: self._wake.set(), self._pool
        )
        self._lease = HostLease()
        self._http = httpx.AsyncClient(trust_env=False, limits=httpx.Limits(keepalive_expiry=2))
        context = AgentContext(self.host, settings, self._http, self._lease)
        self._adapters = {
            name: _ADAPTERS[runtime.kind](name, runtime, context)
            for name, runtime in settings.runtimes.items()
        }
        self._token: int | None = None
        self._models: list[Row] = []
        self._declared: list[Row] | None = None
        self._runtime_errors: dict[str, str] = {}
        self._last_logged: RuntimeFailure | None = None
        self._reports: list[Row] = []
        self._actions: dict[int, tuple[int, asyncio.Task[None]]] = {}  # model id: serial, task
        self._stop_by: float | None = None

    def stop(self) -> None:
        """Refuse new calls, let running ones end, unload and leave. A second call does not wait."""
        grace = self._settings.shutdown_grace if self._stop_by is None else 0
        self._stop_by = time.monotonic() + grace
        self._wake.set()

    async def run(self) -> None:
        """Act for the host until stopped. Raises LeaseLost if another agent has taken it."""
        try:
            if await self._take_host():
                await self._serve()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            await asyncio.gather(*(adapter.close() for adapter in self._adapters.values()))
            await self._leave_host()
            await self._http.aclose()
            self._pool.close()

    async def _take_host(self) -> bool:
        settings, standing_by = self._settings, False
        times = settings.model_dump(
            include={"max_wait", "min_dwell", "anti_thrash", "lease_ttl"}, exclude_none=True
        )
        arguments = {
            "host": self.host,
            "owner": self._owner,
            "memory": settings.memory,
            "max_loaded": settings.max_loaded,
            **{name: timedelta(seconds=seconds) for name, seconds in times.items()},
        }
        while self._stop_by is None:
            asked_at = time.monotonic()
            try:
                [row] = await self._pool.arun(Call("register_model_host", arguments))
            except HostInUse as error:
                if not standing_by:
                    log.warning("%s: waiting until it stops or its lease lapses", error)
                standing_by = True
                await self._wake.await_set(_HEARTBEAT_EVERY)
            else:
                self._token = row["token"]
                self._lease.extend(asked_at + settings.lease_ttl)
                return True
        return False

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            loops = [
                self._tasks.create_task(loop)
                for loop in (self._listener.run(), *map(self._poll, self._adapters.values()))
            ]
            await self._heartbeat()
            log.info("acting for host %s", self.host)
            while self._stop_by is None:
                await self._sleep()
                await self._heartbeat()
            log.info("stopping: running calls get %g s", self._settings.shutdown_grace)
            while self._in_memory() and time.monotonic() < self._stop_by:
                await self._sleep()
                await self._heartbeat()
            for task in (*loops, *(action for _, action in self._actions.values())):
                task.cancel()

    async def _leave_host(self) -> None:
        if self._token is None:
            return
        with contextlib.suppress(CoordinatorError):  # then its lease lapses
            # Calls that outlasted the grace have lost their process.
            await self._sync("closing", None)
            for model in self._in_memory():
                if self._adapters[model["runtime"]].control == "full":
                    self._report(model, "gone")
            await self._sync("stopped", None)

    def _in_memory(self) -> list[Row]:
        return [
            model
            for model in self._models
            if model["state"] != "unloaded"
            and (adapter := self._adapters.get(model["runtime"]))
            and adapter.control != "advisory"
        ]

    async def _sleep(self) -> None:
        pause = _HEARTBEAT_EVERY if self._listener.listening else _HEARTBEAT_WITHOUT_NOTIFICATIONS
        await self._wake.await_set(min(pause, self._settings.lease_ttl / 5))
        self._wake.clear()

    async def _heartbeat(self) -> None:
        runtimes = [
            {
                "name": name,
                "kind": adapter.settings.kind,
                "control": adapter.control,
                "error": self._runtime_errors.get(name),
                "models": adapter.declarations(),
            }
            for name, adapter in self._adapters.items()
        ]
        asked_at, first = time.monotonic(), self._declared is None
        try:
            await self._sync(
                "running" if self._stop_by is None else "closing",
                None if runtimes == self._declared else runtimes,
            )
        except (DatabaseUnavailable, ResourceLocked) as error:
            log.warning("%s", error)
            return
        self._lease.extend(asked_at + self._settings.lease_ttl)
        for adapter in self._adapters.values():
            adapter.on_lease_extended()
            if first or runtimes != self._declared:
                adapter.changed.set()  # a model that is new to the database may be loaded already
        self._declared = runtimes
        self._start_actions()

    async def _sync(self, state: str, runtimes: list[Row] | None) -> None:
        reports = self._reports.copy()
        arguments = {
            "host": self.host,
            "token": self._token,
            "state": state,
            "runtimes": None if runtimes is None else encode(runtimes, "the models", None),
            "reports": encode(reports, "the reports", None),
        }
        timeout = max(self._settings.lease_ttl / 3, 2)
        [row] = await self._pool.arun(
            Call("sync_model_host", arguments, retry_for=1, timeout=timeout)
        )
        del self._reports[: len(reports)]
        before = {model["id"]: model["state"] for model in self._models}
        self._models = row["models"]
        for model in self._models:
            if model["state"] != before.get(model["id"], "unloaded"):
                why = f" ({model['reason']})" if model["reason"] else ""
                log.info("%s is %s%s", model["model"], model["state"], why)

    def _start_actions(self) -> None:
        due = {model["id"]: model for model in self._models if model["state"] not in _STABLE_STATES}
        for id, (serial, action) in self._actions.copy().items():
            if id not in due or due[id]["serial"] != serial:
                action.cancel()
                del self._actions[id]
        for id in due.keys() - self._actions.keys():
            self._actions[id] = due[id]["serial"], self._tasks.create_task(self._act_on(due[id]))

    async def _act_on(self, model: Row) -> None:
        adapter = self._adapters.get(model["runtime"])
        if adapter is None:  # its runtime is no longer in the settings
            self._report(model, "gone")
        elif model["state"] == "loading":
            await self._load(adapter, model)
        elif model["state"] == "unloading":
            await self._unload(adapter, model)
        else:
            await self._check(adapter, model)

    async def _load(self, adapter: Adapter, model: Row) -> None:
        limit = adapter.settings_of(model["model"]).load_timeout
        limit = self._settings.load_timeout if limit is None else limit
        try:
            async with asyncio.timeout(limit or None):
                await adapter.load(model["model"])
        except TimeoutError:
            self._report(model, "failed", RuntimeFailure(f"not ready after {limit:g} s"), "timeout")
        except RuntimeFailure as error:
            self._report(model, "failed", error)
        else:
            self._report(model, "resident")

    async def _unload(self, adapter: Adapter, model: Row) -> None:
        pause = 0.5
        while True:
            try:
                await adapter.unload(model["model"])
            except RuntimeFailure as error:
                self._report(model, "failed", error)
                await asyncio.sleep(pause := min(pause * 2, 60))
            else:
                return self._report(model, "gone")

    async def _check(self, adapter: Adapter, model: Row) -> None:
        try:
            usable = await adapter.check(model["model"])
        except RuntimeFailure as error:
            self._set_runtime_error(adapter, error)
            usable = not isinstance(error, Unreachable)
        if usable:
            self._report(model, "resident")
        else:
            self._report(model, "gone", adapter.exit_error(model["model"]))

    async def _poll(self, adapter: Adapter) -> None:
        """Keep the database up to date: processes die, and Ollama loads and evicts by itself."""
        while True:
            adapter.changed.clear()
            recorded, declarations = self._models, adapter.declarations()
            try:
                loaded = await adapter.loaded_models()
            except RuntimeFailure as error:
                self._set_runtime_error(adapter, error)
                if isinstance(error, Unreachable):  # one that is only slow keeps its memory
                    self._reconcile(adapter, recorded, ())
            else:
                self._set_runtime_error(adapter, None)
                self._reconcile(adapter, recorded, loaded)
            if adapter.declarations() != declarations:
                self._wake.set()
            await adapter.changed.await_set(_POLL_EVERY)

    def _reconcile(self, adapter: Adapter, recorded: list[Row], loaded: Collection[str]) -> None:
        for model in recorded:
            if model["runtime"] != adapter.name or model["state"] not in _STABLE_STATES:
                continue
            if model["model"] in loaded and model["state"] == "unloaded":
                self._report(model, "resident")
            elif model["model"] not in loaded and model["state"] != "unloaded":
                self._report(model, "gone", adapter.exit_error(model["model"]))

    def _set_runtime_error(self, adapter: Adapter, error: RuntimeFailure | None) -> None:
        if error and adapter.name not in self._runtime_errors:
            log.warning("runtime %s does not answer: %s", adapter.name, error)
            self._runtime_errors[adapter.name] = clean_text(str(error))
            self._wake.set()
        elif not error and adapter.name in self._runtime_errors:
            del self._runtime_errors[adapter.name]
            log.info("runtime %s answers again", adapter.name)
            self._wake.set()

    def _report(
        self, model: Row, found: str, error: RuntimeFailure | None = None, reason: str | None = None
    ) -> None:
        report = {"id": model["id"], "serial": model["serial"], "is": found}
        if error:
            report.update(error=clean_text(str(error)), exit_code=error.exit_code, reason=reason)
        if report not in self._reports:
            if error and error is not self._last_logged:
                log.warning("%s: %s", model["model"], error)
                self._last_logged = error
            self._reports.append(report)
            self._wake.set()
