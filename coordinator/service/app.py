"""The application: its routers, and what runs beside them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI

from coordinator.service import (
    administration,
    dashboard,
    events,
    health,
    metrics,
    provisioners,
    runners,
    sampling,
    v1,
    workspaces,
)
from coordinator.service.backend import DEFAULT_CONNECTIONS, Backend
from coordinator.service.bodies import BodyRule, CheckedBodies
from coordinator.service.errors import ErrorBody, handle_errors
from coordinator.service.inference.front_door import InferenceGateway

ROUTERS: list[APIRouter] = [
    health.router,
    v1.router,
    provisioners.router,
    runners.router,
    workspaces.router,
    administration.router,
    events.router,
    metrics.router,
    dashboard.router,
]

# Each runs for as long as the server does.
DUTIES: list[Callable[[Backend], Coroutine[Any, Any, None]]] = [
    Backend.listen,
    Backend.maintain,
    provisioners.keep_time,
    sampling.record_load,
]

# By path prefix. Any other path takes JSON of at most 1 MiB.
BODY_RULES: dict[str, BodyRule] = {
    **v1.BODY_RULES,
}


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
    app.add_middleware(CheckedBodies, rules=BODY_RULES)
    app.add_middleware(InferenceGateway, backend=app.state.backend, dsn=dsn, schema=schema)
    app.state.meters = metrics.Meters()
    app.add_middleware(metrics.TimedRequests, meters=app.state.meters)
    handle_errors(app)
    for router in ROUTERS:
        app.include_router(router)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    backend: Backend = app.state.backend
    duties = [asyncio.create_task(duty(backend)) for duty in DUTIES]
    try:
        yield
    finally:
        for duty in duties:
            duty.cancel()
        await asyncio.gather(*duties, return_exceptions=True)
        backend.lane.close()
