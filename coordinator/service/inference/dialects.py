"""The two styles of API that callers speak: their routes, errors and lists of models."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from starlette.responses import JSONResponse, Response

from coordinator import errors
from coordinator.db.jsontext import clean_text
from coordinator.db.operations import Row
from coordinator.service.errors import ApiError, as_api_error

Dialect = Literal["openai", "ollama"]

COMPLETION_ROUTES = frozenset({"/v1/chat/completions", "/v1/completions"})
# Nothing else reaches a runtime: its other routes pull, delete and load behind the planner's back.
INFERENCE_ROUTES = COMPLETION_ROUTES | {
    *("/v1/responses", "/v1/embeddings", "/v1/rerank"),
    *("/api/chat", "/api/generate", "/api/embed", "/api/embeddings"),
}
LISTING_ROUTES = frozenset({"/v1/models", "/api/tags", "/api/ps"})

_SOON = {"Retry-After": "1"}
# The first match wins.
_REFUSALS: list[tuple[type[Exception], int, str, dict[str, str] | None]] = [
    (errors.UnknownModel, 404, "model_not_found", None),
    (errors.ModelTooLarge, 400, "model_too_large", None),
    (errors.InvalidArgument, 400, "invalid_request", None),
    (errors.NotAuthorized, 403, "permission_denied", None),
    (errors.QueueFull, 429, "queue_full", _SOON),
    (errors.QueueTimeout, 503, "queue_timeout", _SOON),
    (errors.ModelLoadFailed, 503, "model_load_failed", _SOON),
    (errors.RuntimeUnavailable, 503, "runtime_unavailable", _SOON),
    (errors.ResourceDraining, 503, "draining", _SOON),
    (errors.RequestCancelled, 409, "cancelled", None),
    (errors.RequestEnded, 503, "interrupted", _SOON),
]
_MESSAGES = {
    "unauthorized": "the API key is not a client or operator token of this coordinator",
    "workspace-inactive": "the token's workspace has been deleted",
    "database-unavailable": "the gateway cannot reach its database",
}


def dialect_of(route: str) -> Dialect:
    return "ollama" if route.startswith("/api") else "openai"


def refusal_for(error: Exception) -> ApiError:
    for kind, status, code, headers in _REFUSALS:
        if isinstance(error, kind):
            return ApiError(status, code, str(error), headers=headers)
    return as_api_error(error)


def error_response(dialect: Dialect, error: ApiError) -> Response:
    return JSONResponse(_error_body(dialect, error), error.status, error.headers)


def error_event(dialect: Dialect, error: ApiError) -> bytes:
    """An error for a stream that has begun."""
    body = json.dumps(_error_body(dialect, error)).encode()
    return body + b"\n" if dialect == "ollama" else b"data: " + body + b"\n\n"


def _error_body(dialect: Dialect, error: ApiError) -> dict[str, Any]:
    message = clean_text(error.message or _MESSAGES.get(error.code, error.code))
    if dialect == "ollama":
        return {"error": message}
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status)
    return {
        "error": {
            "message": message,
            "type": kind or "invalid_request_error",
            "param": None,
            "code": error.code.replace("-", "_"),
        }
    }


def listing(route: str, copies: Sequence[Row]) -> Response:
    """The fleet's models, from rows of the view `models`. No runtime is asked."""
    named = {
        name: copy
        for copy in copies
        if (route == "/v1/models" or copy["kind"] != "llama-server")
        and (route != "/api/ps" or copy["loaded_at"])
        for name in copy["names"]
        if f"{name}:latest" not in copy["names"] or route == "/v1/models"
    }
    if route == "/v1/models":
        data = [
            {"id": name, "object": "model", "created": 0, "owned_by": named[name]["runtime"]}
            for name in sorted(named)
            if name.removesuffix(":latest") == name or name.removesuffix(":latest") not in named
        ]
        return JSONResponse({"object": "list", "data": data})
    models = [
        {"name": name, "model": name, "size": named[name]["bytes"], "digest": "", "details": {}}
        for name in sorted(named)
    ]
    return JSONResponse({"models": models})
