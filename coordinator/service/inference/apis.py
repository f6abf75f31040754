"""The APIs of OpenAI, Ollama and Anthropic, as callers see them: routes and errors."""

import json
from typing import Any, Literal

from starlette.responses import JSONResponse, Response

from coordinator import errors
from coordinator.db.jsontext import clean_text
from coordinator.service.auth import Principal
from coordinator.service.bodies import MIB
from coordinator.service.errors import ApiError, as_api_error

Api = Literal["openai", "ollama", "anthropic"]

BODY_LIMIT = 32 * MIB
COMPLETION_ROUTES = frozenset({"/v1/chat/completions", "/v1/completions"})
# Nothing else reaches a runtime: its other routes pull, delete and load behind the planner's back.
INFERENCE_ROUTES = COMPLETION_ROUTES | {
    *("/v1/responses", "/v1/embeddings", "/v1/rerank", "/v1/messages"),
    *("/api/chat", "/api/generate", "/api/embed", "/api/embeddings"),
}

_RETRY_SOON = {"Retry-After": "1"}
# The clients of OpenAI and Anthropic obey this header. Without it they repeat a 409.
_NEVER_RETRIED = {"cancelled", "budget_exhausted"}
_NO_RETRY = {"x-should-retry": "false"}
# The first match wins.
_STATUSES: list[tuple[type[Exception], int, str, dict[str, str] | None]] = [
    (errors.UnknownModel, 404, "model_not_found", None),
    (errors.ModelTooLarge, 400, "model_too_large", None),
    (errors.TooLarge, 413, "body_too_large", None),
    (errors.InvalidArgument, 400, "invalid_request", None),
    (errors.BudgetExhausted, 402, "budget_exhausted", None),
    (errors.NotAuthorized, 403, "permission_denied", None),
    (errors.QueueFull, 429, "queue_full", _RETRY_SOON),
    (errors.QueueTimeout, 503, "queue_timeout", _RETRY_SOON),
    (errors.ModelLoadFailed, 503, "model_load_failed", _RETRY_SOON),
    (errors.RuntimeUnavailable, 503, "runtime_unavailable", _RETRY_SOON),
    (errors.ResourceDraining, 503, "draining", _RETRY_SOON),
    (errors.RequestCancelled, 409, "cancelled", None),
    (errors.RequestEnded, 503, "interrupted", _RETRY_SOON),
]
# For the service's errors that have only a code.
_MESSAGES = {
    "unauthorized": "the API key is not a client or operator token of this coordinator",
    "workspace-inactive": "the token's workspace has been deleted",
    "body-too-large": f"the body is over the limit of {BODY_LIMIT // MIB} MiB",
    "database-unavailable": "the gateway cannot reach its database",
}
_OPENAI_TYPES = {
    401: "authentication_error",
    402: "insufficient_quota",
    403: "permission_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    402: "billing_error",
    404: "not_found_error",
    413: "request_too_large",
}


def api_of(route: str) -> Api:
    if route.startswith("/v1/messages"):
        return "anthropic"
    return "ollama" if route.startswith("/api") else "openai"


def check_may_call(principal: Principal) -> None:
    """For what reaches a model without a ticket. acquire_inference refuses the same tokens."""
    if principal.settings.get("role") == "admin-observer":
        raise errors.NotAuthorized("this token may not call models")
    if principal.suspended:
        raise errors.NotAuthorized(f'workspace "{principal.workspace}" is suspended')


def api_error_for(error: Exception) -> ApiError:
    for kind, status, code, headers in _STATUSES:
        if isinstance(error, kind):
            return ApiError(status, code, str(error), headers=headers)
    return as_api_error(error)


def error_response(api: Api, error: ApiError) -> Response:
    headers = dict(error.headers or {}) | (_NO_RETRY if error.code in _NEVER_RETRIED else {})
    return JSONResponse(_error_body(api, error), error.status, headers)


def error_event(route: str, error: ApiError) -> bytes:
    """An error for a stream that has begun."""
    api = api_of(route)
    body = _error_body(api, error)
    if api == "ollama":
        return f"{json.dumps(body)}\n".encode()
    if route == "/v1/responses":
        # This event has its fields at the top, but OpenAI's client raises only for an "error".
        body = body["error"] | {"type": "error"} | body
    name = "event: error\n" if "type" in body else ""
    return f"{name}data: {json.dumps(body)}\n\n".encode()


def _error_body(api: Api, error: ApiError) -> dict[str, Any]:
    message = clean_text(error.message or _MESSAGES.get(error.code, error.code))
    if api == "ollama":
        return {"error": message}
    if api == "anthropic":
        kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
        kind = "api_error" if error.status >= 500 else kind
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    return {
        "error": {
            "message": message,
            "type": "server_error" if error.status >= 500 else kind,
            "param": None,
            "code": error.code.replace("-", "_"),
        }
    }
