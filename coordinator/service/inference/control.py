"""Ollama's calls that ask for no output. They only load or unload, and reach no runtime."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal

from starlette.responses import JSONResponse, Response

from coordinator.db.operations import Call
from coordinator.service.auth import Principal
from coordinator.service.backend import Backend
from coordinator.service.inference.apis import check_may_call

Verb = Literal["load", "unload"]

# The field that holds a route's work, and the values that Ollama takes for none.
_WORK: dict[str, tuple[str, tuple[object, ...]]] = {
    "/api/generate": ("prompt", (None, "")),
    "/api/chat": ("messages", (None, [])),
    "/api/embed": ("input", (None, "", [])),
    "/api/embeddings": ("prompt", (None, "")),
}
_ZERO = r"(?:0{1,30}(?:\.0{0,30})?|\.0{1,30})"
_NO_TIME = re.compile(rf"[-+]?(?:{_ZERO}|(?:{_ZERO}(?:[nuµμm]?s|m|h)){{1,6}})")


def verb_of(route: str, fields: Mapping[str, Any]) -> Verb | None:
    """None for a call that asks for output. The keys of `fields` are in lower case."""
    if route not in _WORK:
        return None
    field, empty = _WORK[route]
    if fields.get(field) not in empty:
        return None
    return "unload" if _NO_TIME.fullmatch(str(fields.get("keep_alive")).strip()) else "load"


async def unload(backend: Backend, principal: Principal, model: str) -> None:
    """The model expires once it is idle, so a pinned one stays and nobody's call is held up."""
    check_may_call(principal)
    await backend.run(Call("extend_model", {"model": model, "keep_alive": "0"}))


def answer(route: str, model: str, verb: Verb) -> Response:
    if route == "/api/embed":
        return JSONResponse({"model": model, "embeddings": []})
    if route == "/api/embeddings":
        return JSONResponse({"embedding": []})
    message = {"role": "assistant", "content": ""}
    return JSONResponse(
        {
            "model": model,
            "created_at": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
            **({"message": message} if route == "/api/chat" else {"response": ""}),
            "done": True,
            "done_reason": verb,
        }
    )
