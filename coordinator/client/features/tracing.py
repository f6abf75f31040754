"""OpenTelemetry spans from enqueue to handler. A job carries its context in the option `trace`.

OpenTelemetry is never imported from here first: an application that has not loaded it has set no
tracer, and pays one dictionary lookup.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer


def is_on() -> bool:
    """Whether the application has set a tracer provider."""
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return False
    try:
        idle = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
        return not isinstance(trace.get_tracer_provider(), idle)
    except AttributeError:  # another thread is halfway through importing it
        return False


def carrier(span: "Span | None" = None) -> dict[str, str] | None:
    """The W3C trace context of a span, by default the current one. Baggage is not stored."""
    from opentelemetry.trace import set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, set_span_in_context(span) if span else None)
    return headers or None


@contextmanager
def sending(task: str, resource: str | None) -> Iterator["Span"]:
    """The span of an enqueue. It is not made current, because a plan yields inside it."""
    from opentelemetry.trace import SpanKind

    attributes = _attributes("send", task, resource or "default")
    span = _tracer().start_span(f"send {task}", kind=SpanKind.PRODUCER, attributes=attributes)
    try:
        yield span
    except Exception as error:
        mark_failed(span, type(error).__name__, str(error))
        raise
    finally:
        span.end()


@contextmanager
def processing(grant: Mapping[str, Any]) -> Iterator["Span"]:
    """The span of an attempt, current while its handler runs."""
    from opentelemetry.context import Context
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    stored = (grant.get("options") or {}).get("trace", {})
    headers = {name: value for name, value in stored.items() if isinstance(value, str)}
    parent = TraceContextTextMapPropagator().extract(headers, Context())
    attributes = _attributes("process", grant["task"], grant["resource"])
    attributes |= {
        "messaging.message.id": str(grant["id"]),
        "coordinator.attempt": grant["attempt"],
    }
    if tenant := grant.get("tenant"):
        attributes["coordinator.tenant"] = tenant
    name = f"process {grant['task']}"
    with _tracer().start_as_current_span(name, parent, SpanKind.CONSUMER, attributes) as span:
        yield span


def mark_failed(span: "Span", kind: str, message: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, message.partition("\n")[0][:1000])


def _attributes(operation: str, task: str, resource: str) -> dict[str, Any]:
    return {
        "messaging.system": "coordinator",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": resource,
        "coordinator.task": task,
    }


@cache
def _tracer() -> "Tracer":
    from opentelemetry.trace import get_tracer

    return get_tracer("coordinator")
