"""The application: its routers, and what runs beside them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI
from prometheus_client import CollectorRegistry, ProcessCollector

from coordinator.service import (
    administration,
    dashboard,
    events,
    health,
    metrics,
    monitoring,
    provisioners,
    runners,
    v1,
    workspaces,
)
from coordinator.service.backend import DEFAULT_CONNECTIONS, Backend
from coordinator.service.bodies import CheckedBodies
from coordinator.service.errors import ErrorBody, handle_errors
from coordinator.service.inference.gateway import InferenceGateway

_PARTS = health, v1, provisioners, runners, workspaces, administration, events, metrics, dashboard
ROUTERS: list[APIRouter] = [part.router for part in _PARTS]

# Each runs for as long as the server does.
BACKGROUND_TASKS: list[Callable[[Backend], Coroutine[Any, Any, None]]] = [
    Backend.listen,
    Backend.maintain,
    provisioners.advance_runner_jobs,
    monitoring.record_load,
]


def create_app(
    dsn: str | None = None, schema: str | None = None, *, connections: int = DEFAULT_CONNECTIONS
) -> FastAPI:
    app = FastAPI(
        title="coordinator",
        version=version("pg-coordinator"),
        lifespan=_lifespan,
        openapi_url=None,
        redirect_slashes=False,
        responses={
            "4XX": {"model": ErrorBody, "description": "Refused"},
            503: {"model": ErrorBody, "description": "The database is unavailable"},
        },
    )
    app.state.backend = Backend(dsn, schema, connections)
    app.add_middleware(CheckedBodies, limits=v1.BODY_LIMITS)
    app.add_middleware(InferenceGateway, backend=app.state.backend, dsn=dsn, schema=schema)
    app.state.registry = CollectorRegistry()  # what this server measures about itself
    ProcessCollector(registry=app.state.registry)
    app.add_middleware(metrics.TimedRequests, registry=app.state.registry)
    handle_errors(app)
    for router in ROUTERS:
        app.include_router(router)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    backend: Backend = app.state.backend
    tasks = [asyncio.create_task(task(backend)) for task in BACKGROUND_TASKS]
    try:
        async with backend.report_pool.connections:
            yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        backend.pool.close()
