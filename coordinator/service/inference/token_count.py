"""Anthropic's count of a prompt's tokens. It is the runtime's own or none, and costs nothing."""

import aiohttp
from starlette.requests import Request
from starlette.responses import Response

from coordinator.db.operations import Call
from coordinator.records import Placement
from coordinator.service.auth import Principal
from coordinator.service.bodies import read_body
from coordinator.service.errors import ApiError
from coordinator.service.inference.apis import BODY_LIMIT, check_may_call
from coordinator.service.inference.model_call import ModelCall, without_blocking
from coordinator.service.inference.shared import Shared
from coordinator.service.inference.upstream import Upstream

ROUTE = "/v1/messages/count_tokens"
_TIMEOUT = aiohttp.ClientTimeout(total=60)


async def answer(request: Request, shared: Shared, principal: Principal) -> Response:
    check_may_call(principal)  # the prompt goes to the runtime
    body = await read_body(request, BODY_LIMIT)
    call = await without_blocking(body, ModelCall.read, "/v1/messages", body)
    copies = await shared.backend.run(Call("describe_model", {"model": call.model}))
    able = [copy for copy in copies if copy["placement"] and copy["placement"]["kind"] != "ollama"]
    ready = [Placement(copy["placement"]) for copy in able if copy["available"] and copy["loaded"]]
    if not ready:
        why = "it is not loaded, or takes no calls now" if able else "its runtime cannot"
        raise _cannot_count(call.model, why)

    upstream = Upstream(ready[0], call.route)
    try:
        async with shared.session.post(
            f"{upstream.url}/count_tokens",
            data=await without_blocking(body, call.body_with, call.changes_for(ready[0])),
            headers=upstream.headers(request.headers),
            allow_redirects=False,
            timeout=_TIMEOUT,
        ) as counted:
            said = await counted.read()
    except (aiohttp.ClientError, TimeoutError):
        raise ApiError(503, "runtime_unavailable", f"{upstream} does not answer") from None
    if upstream.refuses_key(counted.status, said):
        raise upstream.key_refused(f"was refused with status {counted.status}")
    if counted.status in (404, 405):
        raise _cannot_count(call.model, "its runtime cannot")
    response = Response(upstream.without_key(said), counted.status)
    response.raw_headers += upstream.headers_back(counted, same_length=False)
    return response


def _cannot_count(model: str, why: str) -> ApiError:
    return ApiError(404, "cannot_count", f"no token count for model {model!r}: {why}")
