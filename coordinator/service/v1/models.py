"""Models, their prices, remote runtimes, and what calls have cost."""

from datetime import datetime
from typing import Any
from uuid import UUID

from fastapi import APIRouter
from pydantic import Field

from coordinator.db.operations import Filter, Row
from coordinator.model_names import model_key
from coordinator.service.v1.access import call
from coordinator.service.v1.caller import ClientCaller, OperatorCaller
from coordinator.service.v1.common import Body, Name, QueryTime
from coordinator.service.v1.reports import NameFilter, Page, ViewRow

router = APIRouter(tags=["models"])


class Model(ViewRow):
    model: str
    host: str
    kind: str


class ModelBody(Body):
    """Prices are for a million tokens."""

    name: Name
    input_price: float | None = None
    output_price: float | None = None
    cached_input_price: float | None = None
    cache_write_price: float | None = None
    currency: Name | None = Field(None, description="The kind that budgets count. Default: usd.")
    fallbacks: list[Name] | None = None


class Runtime(ViewRow):
    name: str
    url: str


class RuntimeName(Body):
    name: Name


class RuntimeBody(RuntimeName):
    url: str
    models: dict[Name, dict[str, Any]] = Field(
        description="Each may have `runtime_model`, `aliases` and `parallel`."
    )
    key_header: Name | None = None


class ModelCall(ViewRow):
    id: int
    model: str
    finished_at: datetime
    token_id: UUID | None
    cost: float | None
    estimated: bool


@router.get("/models", response_model=list[Model])
async def models(caller: ClientCaller, page: Page) -> list[Row]:
    """Each copy of each model, with its price. A workspace's token sees none."""
    return await page(caller, "models", [], ["model", "host", "runtime"])


@router.post("/models", status_code=204)
async def set_model(caller: OperatorCaller, body: ModelBody) -> None:
    """Replace a model's prices and fallbacks. The name alone removes them."""
    await call(caller, "set_model", **body.model_dump())


@router.get("/runtimes", response_model=list[Runtime])
async def runtimes(caller: ClientCaller, page: Page) -> list[Row]:
    """Remote runtimes. A workspace's token sees none."""
    return await page(caller, "runtimes", [], ["name"])


@router.post("/runtimes", status_code=204)
async def set_runtime(caller: OperatorCaller, body: RuntimeBody) -> None:
    """Declare a hosted provider, or replace its declaration."""
    await call(caller, "set_runtime", **body.model_dump())


@router.post("/runtimes/drop", status_code=204)
async def drop_runtime(caller: OperatorCaller, body: RuntimeName) -> None:
    """Remove a hosted provider that has no calls."""
    await call(caller, "drop_runtime", name=body.name)


@router.get("/model-calls", response_model=list[ModelCall])
async def model_calls(
    caller: ClientCaller,
    page: Page,
    model: NameFilter = None,
    tenant: NameFilter = None,
    token_id: UUID | None = None,
    since: QueryTime | None = None,
    until: QueryTime | None = None,
) -> list[Row]:
    """Ended calls to models, newest first."""
    named = {"model_key": model and model_key(model), "tenant": tenant, "token_id": token_id}
    where: list[Filter] = [(column, "=", value) for column, value in named.items()]
    where += [("finished_at", ">=", since), ("finished_at", "<", until)]
    return await page(caller, "model_calls", where, ["-finished_at", "-id", "-attempt"])
