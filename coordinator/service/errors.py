"""Errors on the wire: {"code": "kebab-case"}, sometimes with `message` or `details`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from coordinator import errors
from coordinator.db.http.wire import code_of
from coordinator.db.jsontext import clean_text
from coordinator.service.outages import outages

_LOCATIONS = {"query": "querystring", "path": "params", "header": "headers"}
# The first match wins. Any other error of the library is a conflict with the present state.
_STATUSES: list[tuple[type[Exception] | tuple[type[Exception], ...], int]] = [
    ((errors.UnknownResource, errors.UnknownRequest), 404),
    (errors.QueueFull, 429),
    (errors.ResourceLocked, 503),
]
_UNAVAILABLE = (errors.DatabaseUnavailable, errors.SchemaError, errors.DatabaseError)
# Of the runner protocol's SQL functions. Any other code is a conflict with the present state.
_STATUS_OF_REFUSAL = {
    "empty-runner-labels": 400,
    "invalid-cursor": 400,
    "runner-labels-reserved": 400,
    "provisioner-token-expired": 401,
    "provisioner-token-revoked": 401,
    "runner-bootstrap-token-invalid": 401,
    "unauthorized": 401,
    "forbidden": 403,
    "workspace-inactive": 403,
    "not-found": 404,
    "reservation-not-found": 404,
    "running-job-execution-not-found": 404,
    "cursor-expired": 410,
}


class ErrorBody(BaseModel):
    code: str
    message: str = ""
    details: dict[str, Any] = {}


@dataclass(eq=False)
class ApiError(Exception):
    """Raise it in a route to answer with an error."""

    status: int
    code: str
    message: str | None = None
    details: Mapping[str, Any] | None = None
    headers: Mapping[str, str] | None = None

    def __str__(self) -> str:
        return self.message or self.code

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


def unless_refused(answer: dict[str, Any]) -> Any:
    """Return what a SQL function of the protocol answered, or raise its refusal."""
    if code := answer.get("code"):
        raise ApiError(_STATUS_OF_REFUSAL.get(code, 409), code, details=answer.get("details"))
    return answer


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
            return ApiError(400, "validation-error", f"[{_LOCATIONS.get(part, part)}] {text}")
        case HTTPException(status_code=404 | 405):
            return ApiError(404, "not-found")
        case HTTPException():
            return ApiError(error.status_code, "bad-request", error.detail)
        case errors.InvalidArgument() if not isinstance(error, errors.KeyConflict):
            return ApiError(400, "validation-error", f"[body] {error}")
        case errors.NotAuthorized():
            return ApiError(403, "forbidden", str(error))
        case errors.CoordinatorError() if isinstance(error, _UNAVAILABLE):
            outages.failed("a request", error)  # it names hosts and roles, so only here
            return ApiError(503, "database-unavailable", headers={"Retry-After": "1"})
        case errors.CoordinatorError():
            status = next((status for kinds, status in _STATUSES if isinstance(error, kinds)), 409)
            return ApiError(status, code_of(type(error)), str(error))
    return ApiError(500, "server-error")


def handle_errors(app: FastAPI) -> None:
    async def answer(request: Request, error: Exception) -> JSONResponse:
        return as_api_error(error).response()

    # Starlette answers for `Exception` too, but then raises it again for the server to log.
    expected = ApiError, RequestValidationError, HTTPException, errors.CoordinatorError
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, answer)
