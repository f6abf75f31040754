"""`simulate`, for the sync and the async client."""

import asyncio
import os
import threading
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any, TypedDict, Unpack

from coordinator.client.methods import HasCore
from coordinator.records import Record


class Question(TypedDict, total=False):
    since: datetime | timedelta | None
    until: datetime | timedelta | None
    trace: str | os.PathLike[str] | None
    columns: Mapping[str, str] | None
    settings: Mapping[str, Any] | None
    """A list of values makes a curve."""
    progress: Callable[[str, int, int | None], None] | None
    """Called, from any thread, with what is being done, how much is done, and how much there is."""


def simulate(client: HasCore, /, resource: str, **question: Unpack[Question]) -> Record:
    """Replay a resource's history `since` a time, or a CSV `trace`, under other `settings`."""
    return _study(client, resource, threading.Event(), question)


async def asimulate(client: HasCore, /, resource: str, **question: Unpack[Question]) -> Record:
    """Replay a resource's history `since` a time, or a CSV `trace`, under other `settings`."""
    stop = threading.Event()
    try:
        return await asyncio.to_thread(_study, client, resource, stop, question)
    finally:
        stop.set()


def _study(client: HasCore, resource: str, stop: threading.Event, question: Question) -> Record:
    from coordinator.simulation.study import study  # which most programs never need

    return Record(study(client._core, resource, stop, **question))
