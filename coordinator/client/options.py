"""The options of requests and resources. SQL gives them their meaning, and validates them."""

import math
import time
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, Protocol, TypedDict

from coordinator.db.jsontext import Json, encode
from coordinator.db.postgres.statements import iso_time
from coordinator.errors import InvalidArgument

Duration = float | timedelta
"""Seconds, or a timedelta."""


class Handle(Protocol):
    """A job, a child or a lease."""

    @property
    def id(self) -> int: ...


class DeclaredTask(Protocol):
    def _as_on_failure(self) -> Mapping[str, Any]: ...


class RequestOptions(TypedDict, total=False):
    """What tickets and jobs have in common. None is the same as leaving one out."""

    priority: int | None
    interactive: bool | None
    verification: bool | None
    unblocks: int | None
    tenant: str | None
    serial_key: str | None
    serial_limit: int | None
    weight: int | None
    devices: float | None
    requires: str | list[str] | tuple[str, ...] | None
    preemptible: bool | None
    stop_grace: Duration | None
    also: Mapping[str, int] | None
    cost: Mapping[str, float] | None
    budget: str | list[str] | None
    model: str | None
    model_host: str | None
    reserve_models: list[str] | None
    keep_alive: Duration | str | None
    memory: int | str | None
    agent: str | None
    mission: str | None
    assignment: str | None
    execution: str | None
    submitted_by: str | None
    estimated_input_tokens: int | None
    max_output_tokens: int | None
    lease_ttl: Duration | None
    queue_timeout: Duration | None
    metadata: Mapping[str, Any] | None
    notify: bool | None


class TicketOptions(RequestOptions, total=False):
    host: str | None
    time_limit: Duration | None
    idempotency_key: str | None


class BulkOptions(RequestOptions, total=False):
    """The options that many jobs can share."""

    resource: str | None
    max_attempts: int | None
    hosts: int | None
    timeout: Duration | None
    backoff: Duration | None
    max_backoff: Duration | None
    run_at: datetime | str | None
    delay: Duration | None
    labels: list[str] | tuple[str, ...] | None
    capabilities: list[str] | tuple[str, ...] | None
    secrets: list[str] | tuple[str, ...] | None
    depends_on: int | Handle | Collection[int | Handle] | None
    on_dependency_failure: Literal["cancel", "fail", "run"] | None
    on_failure: DeclaredTask | str | Mapping[str, Any] | None
    deploy_wait: Duration | None
    release: str | None
    recursive: bool | None
    max_tree_depth: int | None
    tree_budget: Mapping[str, float | None] | None


class TaskOptions(BulkOptions, total=False):
    """The options that a task or a schedule can give each of its jobs."""

    unique_key: str | None
    debounce: Duration | None
    max_debounce: Duration | None


class JobOptions(TaskOptions, total=False):
    idempotency_key: str | None


class Changes(TypedDict, total=False):
    """What `update` can change. `timeout` and `time_limit` are two names for the time limit."""

    priority: int | None
    timeout: Duration | None
    time_limit: Duration | None
    run_at: datetime | str | None
    delay: Duration | None


class ResourceSettings(TypedDict, total=False):
    unlimited: bool | None
    per_host: int | None
    slots_per_device: int | None
    backfill: bool | None
    default_time_limit: Duration | None
    max_time_limit: Duration | None
    declared_hosts_only: bool | None
    declared_tenants_only: bool | None
    tenant_limit: int | None
    fair_share: bool | None
    rate: str | None
    burst: float | None
    adaptive: bool | None
    tenant_rate: str | None
    budget: str | None
    lease_ttl: Duration | None
    aging: Duration | Literal["off", False] | None
    strict_priority: bool | None
    interactive_bonus: int | None
    verification_bonus: int | None
    unblock_bonus: int | None
    unblock_cap: int | None
    max_depth: int | None
    queue_timeout: Duration | None
    key_ttl: Duration | None
    notify: bool | None
    backend: str | None
    model: str | None
    location: str | None
    metadata: Mapping[str, Any] | None
    state: Literal["available", "paused", "draining"] | None
    reset: list[str] | None
    create_only: bool | None


def options_json(options: Mapping[str, Any]) -> Json | None:
    """The `options` argument of a SQL function."""
    plain = {name: _plain(name, value) for name, value in options.items() if value is not None}
    return encode(plain, "the options") if plain else None


def as_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise InvalidArgument(f"{what} must be a name, not {type(name).__name__}")
    return name


def seconds(name: str, duration: Duration) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not isinstance(duration, int | float) or math.isnan(duration):
        raise InvalidArgument(f"{name} must be seconds or a timedelta, not {duration!r}")
    return duration


def deadline_after(timeout: Duration | None) -> float:
    return math.inf if timeout is None else time.monotonic() + seconds("timeout", timeout)


def time_left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - time.monotonic(), 0.0)


def _plain(name: str, value: Any) -> Any:
    if name == "depends_on":
        many = isinstance(value, Collection) and not isinstance(value, str | bytes)
        return [getattr(each, "id", each) for each in (value if many else [value])]
    if name == "requires" and isinstance(value, str):
        return [value]
    if name == "on_failure" and hasattr(value, "_as_on_failure"):
        return value._as_on_failure()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, datetime):
        return iso_time(name, value)
    return dict(value) if isinstance(value, Mapping) else value
