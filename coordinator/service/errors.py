"""Errors on the wire: {"code": "kebab-case"}, sometimes with `message` or `details`."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from coordinator import errors
from coordinator.db.jsontext import clean_text

log = logging.getLogger("coordinator")

_PARTS = {"query": "querystring", "path": "params", "header": "headers"}
# The first match wins. Any other error of the library is a conflict with the present state.
_STATUSES: list[tuple[type[Exception] | tuple[type[Exception], ...], int]] = [
    ((errors.UnknownResource, errors.UnknownRequest), 404),
    (errors.QueueFull, 429),
    (errors.ResourceLocked, 503),
]
_UNAVAILABLE = (errors.DatabaseUnavailable, errors.SchemaError, errors.DatabaseError)


class ErrorBody(BaseModel):
    code: str
    message: str = ""
    details: dict[str, Any] = {}


class ApiError(Exception):
    """Raise it in a route to answer with an error."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str | None = None,
        *,
        details: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message or code)
        self.status = status
        self.code = code
        self.message = message
        self.details = details
        self.headers = headers

    def response(self) -> JSONResponse:
        body = {
            "code": self.code,
            "message": self.message and clean_text(self.message),
            "details": self.details,
        }
        headers = {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        return JSONResponse(
            {key: value for key, value in body.items() if value is not None},
            self.status,
            headers | dict(self.headers or {}),
        )


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestValidationError():
            first = error.errors()[0]
            part, *path = first["loc"]
            where = "/".join(map(str, path))[:200]
            problem = first["msg"].removeprefix("Value error, ")
            text = f"{where}: {problem}" if where else problem
            return ApiError(400, "validation-error", f"[{_PARTS.get(part, part)}] {text}")
        case HTTPException(status_code=404 | 405):
            return ApiError(404, "not-found")
        case HTTPException():
            return ApiError(error.status_code, "bad-request", error.detail)
        case errors.InvalidArgument() if not isinstance(error, errors.KeyConflict):
            return ApiError(400, "validation-error", f"[body] {error}")
        case errors.NotAuthorized():
            return ApiError(403, "forbidden", str(error))
        case errors.CoordinatorError() if isinstance(error, _UNAVAILABLE):
            log.warning("a request failed: %s", error)  # it names hosts and roles, so only here
            return ApiError(503, "database-unavailable", headers={"Retry-After": "1"})
        case errors.CoordinatorError():
            status = next((status for kinds, status in _STATUSES if isinstance(error, kinds)), 409)
            code = re.sub("(?<=.)(?=[A-Z])", "-", type(error).__name__).lower()
            return ApiError(status, code, str(error))
    return ApiError(500, "server-error")


def handle_errors(app: FastAPI) -> None:
    async def answer(request: Request, error: Exception) -> JSONResponse:
        return as_api_error(error).response()

    for kind in (
        ApiError,
        RequestValidationError,
        HTTPException,
        errors.CoordinatorError,
        Exception,
    ):
        app.add_exception_handler(kind, answer)
