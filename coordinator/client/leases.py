"""A granted ticket: its slots, its renewal, and its end."""

import asyncio
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from coordinator.client.core import Core
from coordinator.client.exception_groups import backpressure_in
from coordinator.client.features.permit_methods import AsyncPermitMethods, HolderBase, PermitMethods
from coordinator.client.features.permits import Holder, report_backpressure
from coordinator.client.plans import Plan, one, sleep
from coordinator.client.renewal import HeldLease, Renewer, StopReason
from coordinator.db.jsontext import clean_text
from coordinator.db.operations import Call, Row
from coordinator.db.payloads import stored_result
from coordinator.db.waiting import Flag
from coordinator.errors import CoordinatorError, InvalidArgument, LeaseLost, ResourceLocked
from coordinator.records import Placement

EndState = Literal["completed", "failed", "cancelled", "interrupted"]
_ENDS_AS: dict[StopReason | None, EndState] = {
    None: "completed",
    "cancelled": "cancelled",
    "timeout": "failed",
}


class _Event:
    """Happens once. Each callback runs once, whether it was added before or after."""

    def __init__(self) -> None:
        self.flag = Flag()
        self._callbacks: list[Callable[[], object]] = []

    def subscribe(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self.flag.is_set:
            self.fire()

    def fire(self) -> None:
        self.flag.set()
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback()


class LeaseState(HeldLease):
    """The part of a lease that the renewer sees. It does not keep the lease itself alive."""

    __slots__ = ("cancellation", "ended", "loss")

    def __init__(self, id: int, token: int, ttl: float, since: float) -> None:
        super().__init__(id, token, ttl, since)
        self.ended = False
        self.loss = _Event()
        self.cancellation = _Event()

    def on_lost(self) -> None:
        # A renewal that crosses the release finds the lease gone, and that is no loss.
        if not self.ended:
            self.loss.fire()

    def on_stop(self) -> None:
        self.cancellation.fire()


class BaseLease(HolderBase):
    id: int
    resource: str
    token: int
    """The fencing token. Tokens of one resource only rise."""
    slots: tuple[int, ...]
    slot: int
    """The lowest of `slots`."""
    devices: tuple[int, ...]
    """The devices that `slots` lie on. Without `slots_per_device`, each slot is one."""
    also: Mapping[str, tuple[int, ...]]
    """The slots held on each resource that was asked for with `also`."""
    placement: Placement | None
    """Where the model is, if one was asked for."""
    time_limit: float | None
    """The seconds for which it may be held: its own limit, or its resource's."""

    def __init__(self, core: Core, resource: str, held: LeaseState, details: Row) -> None:
        self.id, self.token, self.resource = held.id, held.token, resource
        self.slots = tuple(details.get("slots") or ())
        self.slot = min(self.slots, default=0)
        self.devices = tuple(details.get("device_indexes") or self.slots)
        self.time_limit = details.get("time_limit")
        self.also = {name: tuple(s or ()) for name, s in (details.get("also") or {}).items()}
        self.placement = Placement(details["placement"]) if "placement" in details else None
        self._tenant: str | None = details.get("tenant")
        self._core = core
        self._held = held
        self._renewer = core.renewer
        self._pid = os.getpid()
        self._usage: dict[str, float] = {}
        self._renewer.add(held)
        # A lease that the program no longer refers to is left to lapse.
        self._finalizer = weakref.finalize(self, self._renewer.discard, held)
        self._finalizer.atexit = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} on {self.resource!r}, slots {list(self.slots)}>"

    @property
    def lost(self) -> bool:
        """The slots may be someone else's: stop using them. Once true, it stays true."""
        held = self._held
        return held.loss.flag.is_set or (not held.ended and held.lost)

    @property
    def cancel_requested(self) -> bool:
        """This request was asked to stop. It keeps its slots until it is released."""
        return self._held.stop_reason is not None

    @property
    def stop_reason(self) -> StopReason | None:
        """Why it was asked to stop: `cancelled`, `preempted` or `timeout`."""
        return self._held.stop_reason

    @property
    def deadline(self) -> float:
        """The `time.monotonic()` up to which the lease is surely held. Renewal moves it on."""
        return self._held.deadline

    def check(self) -> None:
        """Raise LeaseLost if the lease is lost. Makes no call to the database."""
        if self.lost:
            raise self._lost_error()

    def record_usage(
        self, *, input_tokens: int | None = None, output_tokens: int | None = None, **units: float
    ) -> None:
        """Add to the usage that is stored at release."""
        add_usage(
            self._usage, {"input_tokens": input_tokens, "output_tokens": output_tokens, **units}
        )

    def _as_holder(self) -> Holder:
        return Holder(self._core, self.id, self.token, self.resource, self._tenant, self.check)

    def _lost_error(self) -> LeaseLost:
        return LeaseLost(f"lease {self.id} on {self.resource!r} was lost")

    def _fence(self, conn: Any) -> Call:
        if conn is None:
            raise InvalidArgument("assert_fence needs the connection of your own transaction")
        return Call("assert_fence", {"id": self.id, "token": self.token}, conn=conn)

    def _exit(self, error: BaseException | None) -> Plan[None]:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            yield from self._release(None, None, None)
            return
        if refusal := backpressure_in(error):
            with contextlib.suppress(CoordinatorError):  # the release matters more
                holder = self._as_holder()
                yield from report_backpressure(
                    holder, refusal.retry_after, resource=refusal.resource
                )
        failed = isinstance(error, Exception | SystemExit)
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
        try:
            yield from self._release("failed" if failed else "cancelled", text, None)
        except CoordinatorError as problem:
            if not isinstance(error, LeaseLost):
                error.add_note(f"Also, on release: {problem}")

    def _release(self, state: EndState | None, error: str | None, result: Any) -> Plan[None]:
        held = self._held
        if held.ended or self._pid != os.getpid():
            return
        arguments = {
            "id": self.id,
            "token": self.token,
            "state": state or _ENDS_AS.get(held.stop_reason, "interrupted"),
            "error": None if error is None else clean_text(str(error)[:20_000]),
            "result": stored_result(result),
            "usage": self._usage or None,
        }
        if self.lost:
            # The database may not have noticed yet, or may be out of reach.
            held.loss.fire()
            held.ended = True
            self._release_later(arguments | {"state": "interrupted", "error": "the lease was lost"})
            raise self._lost_error()

        held.ended = True
        retry_for = max(held.deadline - time.monotonic(), 0)
        try:
            [answer] = yield Call("release", arguments, retry_for=retry_for, group=self.resource)
        except InvalidArgument:
            held.ended = False
            raise
        except ResourceLocked:
            answer = {"status": "busy"}
        except GeneratorExit:
            raise
        except BaseException:
            self._release_later(arguments)
            raise
        if answer["status"] == "busy":
            # The open transaction may be this very caller's, so waiting here could be for ever.
            self._release_later(arguments)
            return
        self._finalizer()
        if answer["status"] != "released":
            held.loss.fire()
            raise self._lost_error()

    def _release_later(self, arguments: dict[str, Any]) -> None:
        self._finalizer.detach()
        self._core.run_later(_keep_releasing(self._renewer, self._held, arguments))


def add_usage(usage: dict[str, float], amounts: Mapping[str, float | None]) -> None:
    given = {unit: amount for unit, amount in amounts.items() if amount is not None}
    # Checked now, because a bad amount would fail the release.
    for unit, amount in given.items():
        whole = unit in ("input_tokens", "output_tokens")
        if type(amount) not in ((int,) if whole else (int, float)) or not 0 <= amount < 2**62:
            kind = "a whole number" if whole else "a number"
            raise InvalidArgument(f"{unit} must be {kind} from 0 up, not {amount!r}")
    for unit, amount in given.items():
        usage[unit] = usage.get(unit, 0) + amount


def _keep_releasing(renewer: Renewer, held: LeaseState, arguments: dict[str, Any]) -> Plan[None]:
    """Renewal goes on meanwhile, so that recovery does not get there first."""
    delay = 0.005
    try:
        while True:
            try:
                if (yield from one(Call("release", arguments)))["status"] != "busy":
                    return
            except ResourceLocked:
                pass
            yield sleep(delay := min(delay * 1.5, 0.25))
    finally:
        renewer.discard(held)


class Lease(BaseLease, PermitMethods):
    """Slots of a resource, renewed in the background until they are released.

    Leaving a `with` block releases it: as `completed`, as `failed` on an exception, or as
    `cancelled` on an interrupt. Once it was asked to stop, it is recorded as stopped.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._core.drive(self._exit(error))

    def release(
        self, state: EndState | None = None, *, error: str | None = None, result: Any = None
    ) -> None:
        """Give the slots back. Raises LeaseLost if they were lost. A repeat does nothing."""
        self._core.drive(self._release(state, error, result))

    def assert_fence(self, conn: Any) -> None:
        """Raise LeaseLost unless the lease is held, and keep it until `conn`'s transaction ends."""
        self._core.run(self._fence(conn))

    def wait_lost(self, timeout: float | None = None) -> bool:
        """Wait until the lease is lost, and say whether it is."""
        return self._held.loss.flag.wait(timeout) or self.lost

    def wait_cancel(self, timeout: float | None = None) -> bool:
        """Wait until someone asks this request to stop, and say whether anyone has."""
        return self._held.cancellation.flag.wait(timeout)

    def on_lost(self, callback: Callable[[], object]) -> None:
        """Call `callback()` once, on a thread of its own, if the lease is or becomes lost."""
        self._held.loss.subscribe(_in_a_thread(callback))

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Call `callback()` once, on a thread of its own, if this request is asked to stop."""
        self._held.cancellation.subscribe(_in_a_thread(callback))


class AsyncLease(BaseLease, AsyncPermitMethods):
    """A `Lease` for async callers. Renewal does not depend on their event loop."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._core.adrive(self._exit(error))

    async def release(
        self, state: EndState | None = None, *, error: str | None = None, result: Any = None
    ) -> None:
        """Give the slots back. Raises LeaseLost if they were lost. A repeat does nothing."""
        await self._core.adrive(self._release(state, error, result))

    async def assert_fence(self, conn: Any) -> None:
        """Raise LeaseLost unless the lease is held, and keep it until `conn`'s transaction ends."""
        await self._core.arun(self._fence(conn))

    async def wait_lost(self, timeout: float | None = None) -> bool:
        """Wait until the lease is lost, and say whether it is."""
        return await self._held.loss.flag.await_set(timeout) or self.lost

    async def wait_cancel(self, timeout: float | None = None) -> bool:
        """Wait until someone asks this request to stop, and say whether anyone has."""
        return await self._held.cancellation.flag.await_set(timeout)

    def on_lost(self, callback: Callable[[], object]) -> None:
        """Call `callback()` once, on this event loop, if the lease is or becomes lost."""
        self._held.loss.subscribe(_on_this_loop(callback))

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Call `callback()` once, on this event loop, if this request is asked to stop."""
        self._held.cancellation.subscribe(_on_this_loop(callback))


def _in_a_thread(callback: Callable[[], object]) -> Callable[[], None]:
    return threading.Thread(target=callback, name="coordinator-callback", daemon=True).start


def _on_this_loop(callback: Callable[[], object]) -> Callable[[], object]:
    loop = asyncio.get_running_loop()
    return lambda: loop.is_closed() or loop.call_soon_threadsafe(callback)
