"""The agent of a host. The database decides; the agent carries it out and says what it finds.

Three things go on side by side: a heartbeat, which is the only caller of the database; a survey of
each runtime; and one errand for each model that is to be loaded, checked or unloaded. A report
names the serial of the state that prompted it, so the database ignores one that comes too late.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection
from datetime import timedelta
from typing import Any

import httpx

from coordinator.client.core import Core
from coordinator.db.jsontext import clean_text, encode
from coordinator.db.operations import Call, Row
from coordinator.db.waiting import Flag
from coordinator.errors import (
    CoordinatorError,
    DatabaseUnavailable,
    HostInUse,
    ResourceLocked,
)
from coordinator.residency.adapter import (
    Adapter,
    Advisory,
    RuntimeFault,
    Surroundings,
    Tenure,
    Unreachable,
)
from coordinator.residency.config import (
    AdvisorySettings,
    HostSettings,
    OllamaSettings,
    RuntimeSettings,
)
from coordinator.residency.ollama import Ollama
from coordinator.residency.process import Processes

log = logging.getLogger("coordinator.host")

_SURVEY_EVERY = 1.0
_BEAT_EVERY = 1.0
_BEAT_WITHOUT_NOTIFICATIONS = 0.2
_AT_REST = ("unloaded", "ready", "draining")


def _adapter(name: str, settings: RuntimeSettings, around: Surroundings) -> Adapter:
    if isinstance(settings, OllamaSettings):
        return Ollama(name, settings, around)
    if isinstance(settings, AdvisorySettings):
        return Advisory(name, settings, around)
    return Processes(name, settings, around)


class Agent:
    def __init__(self, core: Core, settings: HostSettings) -> None:
        self.host = settings.name or core.host
        self._settings = settings
        self._owner = core.new_owner()
        self._lane = core.lane()
        self._news = Flag()
        self._listener = core.transport.listener(
            self._owner, lambda _: self._news.set(), self._lane
        )
        self._tenure = Tenure()
        self._http = httpx.AsyncClient(trust_env=False, limits=httpx.Limits(keepalive_expiry=2))
        around = Surroundings(settings, self._http, self._tenure)
        self._adapters = {
            name: _adapter(name, runtime, around) for name, runtime in settings.runtimes.items()
        }
        self._token: int | None = None
        self._models: list[Row] = []
        self._declared: list[Row] | None = None
        self._faults: dict[str, str] = {}
        self._last_fault: RuntimeFault | None = None
        self._reports: list[Row] = []
        self._errands: dict[int, tuple[int, asyncio.Task[None]]] = {}
        self._stop_by: float | None = None

    def stop(self) -> None:
        """Bar new calls, let running ones end, unload and leave. A second call does not wait."""
        grace = self._settings.shutdown_grace if self._stop_by is None else 0
        self._stop_by = time.monotonic() + grace
        self._news.set()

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
            self._lane.close()

    async def _take_host(self) -> bool:
        settings, standing_by = self._settings, False
        times = ("max_wait", "min_dwell", "anti_thrash", "lease_ttl")
        arguments = {
            "host": self.host,
            "owner": self._owner,
            "memory": settings.memory,
            "max_loaded": settings.max_loaded,
            **{
                name: timedelta(seconds=seconds)
                for name, seconds in settings.model_dump(
                    include={*times}, exclude_none=True
                ).items()
            },
        }
        while self._stop_by is None:
            asked_at = time.monotonic()
            try:
                [row] = await self._lane.arun(Call("register_model_host", arguments))
            except HostInUse as error:
                if not standing_by:
                    log.warning("%s: waiting until it stops or its lease lapses", error)
                standing_by = True
                await self._news.await_set(_BEAT_EVERY)
            else:
                self._token = row["token"]
                self._tenure.extend(asked_at + settings.lease_ttl)
                return True
        return False

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            duties = [
                self._tasks.create_task(duty)
                for duty in (self._listener.run(), *map(self._watch, self._adapters.values()))
            ]
            await self._beat()
            log.info("acting for host %s", self.host)
            while self._stop_by is None:
                await self._rest()
                await self._beat()
            log.info("stopping: running calls get %g s", self._settings.shutdown_grace)
            while self._in_memory() and time.monotonic() < self._stop_by:
                await self._rest()
                await self._beat()
            for task in (*duties, *(errand for _, errand in self._errands.values())):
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

    async def _rest(self) -> None:
        pause = _BEAT_EVERY if self._listener.listening else _BEAT_WITHOUT_NOTIFICATIONS
        await self._news.await_set(min(pause, self._settings.lease_ttl / 5))
        self._news.clear()

    async def _beat(self) -> None:
        runtimes = [
            {
                "name": name,
                "kind": adapter.kind,
                "control": adapter.control,
                "error": self._faults.get(name),
                "models": adapter.offers(),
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
        self._tenure.extend(asked_at + self._settings.lease_ttl)
        for adapter in self._adapters.values():
            adapter.renewed()
            if first or runtimes != self._declared:
                adapter.changed.set()  # a model that is new to the database may be loaded already
        self._declared = runtimes
        self._assign_errands()

    async def _sync(self, state: str, runtimes: list[Row] | None) -> None:
        reports = self._reports.copy()
        arguments = {
            "host": self.host,
            "token": self._token,
            "state": state,
            "runtimes": None if runtimes is None else encode(runtimes, "the models", None),
            "reports": encode(reports, "the reports", None),
        }
        silence = max(self._settings.lease_ttl / 3, 2)
        [row] = await self._lane.arun(
            Call("sync_model_host", arguments, patience=1, silence=silence)
        )
        del self._reports[: len(reports)]
        before = {model["id"]: model["state"] for model in self._models}
        self._models = row["models"]
        for model in self._models:
            if model["state"] != before.get(model["id"], "unloaded"):
                why = f" ({model['reason']})" if model["reason"] else ""
                log.info("%s is %s%s", model["model"], model["state"], why)

    def _assign_errands(self) -> None:
        due = {model["id"]: model for model in self._models if model["state"] not in _AT_REST}
        for id, (serial, errand) in self._errands.copy().items():
            if id not in due or due[id]["serial"] != serial:
                errand.cancel()
                del self._errands[id]
        for id in due.keys() - self._errands.keys():
            self._errands[id] = due[id]["serial"], self._tasks.create_task(self._errand(due[id]))

    async def _errand(self, model: Row) -> None:
        adapter = self._adapters.get(model["runtime"])
        if adapter is None:  # the last agent's, and no longer ours to count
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
            self._report(model, "failed", RuntimeFault(f"not ready after {limit:g} s"), "timeout")
        except RuntimeFault as fault:
            self._report(model, "failed", fault)
        else:
            self._report(model, "resident")

    async def _unload(self, adapter: Adapter, model: Row) -> None:
        pause = 0.5
        while True:
            try:
                await adapter.unload(model["model"])
            except RuntimeFault as fault:
                self._report(model, "failed", fault)
                await asyncio.sleep(pause := min(pause * 2, 60))
            else:
                return self._report(model, "gone")

    async def _check(self, adapter: Adapter, model: Row) -> None:
        try:
            sound = await adapter.check(model["model"])
        except RuntimeFault as fault:
            self._note(adapter, fault)
            sound = not isinstance(fault, Unreachable)
        if sound:
            self._report(model, "resident")
        else:
            self._report(model, "gone", adapter.last_words(model["model"]))

    async def _watch(self, adapter: Adapter) -> None:
        """Reconcile: runners die, and daemons load and evict by themselves."""
        while True:
            adapter.changed.clear()
            believed, offers = self._models, adapter.offers()
            try:
                held = await adapter.survey()
            except RuntimeFault as fault:
                self._note(adapter, fault)
                if isinstance(fault, Unreachable):  # one that is only slow keeps its memory
                    self._compare(adapter, believed, ())
            else:
                self._note(adapter, None)
                self._compare(adapter, believed, held)
            if adapter.offers() != offers:
                self._news.set()
            await adapter.changed.await_set(_SURVEY_EVERY)

    def _compare(self, adapter: Adapter, believed: list[Row], held: Collection[str]) -> None:
        for model in believed:
            if model["runtime"] != adapter.name or model["state"] not in _AT_REST:
                continue
            if model["model"] in held and model["state"] == "unloaded":
                self._report(model, "resident")
            elif model["model"] not in held and model["state"] != "unloaded":
                self._report(model, "gone", adapter.last_words(model["model"]))

    def _note(self, adapter: Adapter, fault: RuntimeFault | None) -> None:
        if fault and adapter.name not in self._faults:
            log.warning("runtime %s does not answer: %s", adapter.name, fault)
            self._faults[adapter.name] = clean_text(str(fault))
            self._news.set()
        elif not fault and adapter.name in self._faults:
            del self._faults[adapter.name]
            log.info("runtime %s answers again", adapter.name)
            self._news.set()

    def _report(
        self, model: Row, found: str, fault: RuntimeFault | None = None, reason: str | None = None
    ) -> None:
        report: dict[str, Any] = {"id": model["id"], "serial": model["serial"], "is": found}
        if fault:
            report |= {"error": clean_text(str(fault)), "exit_code": fault.exit_code}
            report["reason"] = reason
        if report not in self._reports:
            if fault and fault is not self._last_fault:
                log.warning("%s: %s", model["model"], fault)
                self._last_fault = fault
            self._reports.append(report)
            self._news.set()
