"""A page's search form. A mistake in it is shown beside the form, which keeps what was typed."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, ValidationError

from coordinator.errors import InvalidArgument
from coordinator.service.dashboard.rendering import Page
from coordinator.service.errors import ApiError


class Form(BaseModel, extra="forbid"):
    resource: str | None = None
    task: str | None = None
    tenant: str | None = None


F = TypeVar("F", bound=Form)


async def filtered_page(
    request: Request,
    page: Page,
    template: str,
    form: type[F],
    find: Callable[[F], Awaitable[dict[str, object]]],
) -> Response:
    """`find` gives the template's values."""
    typed = {name: value for name, value in request.query_params.items() if value}
    try:
        return page(template, typed=typed, problem=None, **await find(form.model_validate(typed)))
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0]
        problem = (
            f"{name}: {first['msg']}."
            if name in form.model_fields
            else f"There is no filter {name!r}."
        )
        return page(template, 400, typed=typed, problem=problem)
    except InvalidArgument as error:
        return page(template, 400, typed=typed, problem=f"{error}.")
    except ApiError as error:
        return page(template, error.status, typed=typed, problem=str(error))
