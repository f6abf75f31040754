"""How a runtime is addressed: its URL, its key, and the headers that pass each way."""

import functools
import os
import re
from urllib.parse import urlsplit

import aiohttp  # on httpx the gateway needs 1.2 times the CPU for a call, and 1.8 for a chunk
from starlette.datastructures import Headers

from coordinator.records import Placement
from coordinator.service.errors import ApiError

RawHeaders = list[tuple[bytes, bytes]]

# A list of what may pass, so that no credential does, whatever header it came in.
_PASSED_ON = frozenset(
    (
        *(b"accept", b"user-agent", b"traceparent", b"tracestate", b"x-request-id"),
        *(b"anthropic-version", b"anthropic-beta"),
    )
)
_NOT_PASSED_BACK = (
    *(b"connection", b"keep-alive", b"transfer-encoding", b"trailer", b"upgrade"),
    *(b"date", b"server", b"set-cookie", b"location", b"content-encoding", b"x-coordinator-"),
    *(b"openai-organization", b"openai-project", b"anthropic-organization"),
)
# Each provider has its own names for headers about the account, so here too a list says what may.
_PASSED_BACK_FROM_REMOTE = (
    *(b"content-type", b"content-length", b"cache-control"),
    *(b"retry-after", b"x-should-retry", b"x-request-id", b"request-id"),
)
_BAD_KEY = re.compile(rb"(?i)(incorrect|invalid) api.key|api.key.(not valid|invalid|expired)")
_SHORTEST_SECRET = 8  # a shorter key is a placeholder, and may be any word


def runtime_session() -> aiohttp.ClientSession:
    """It reads no proxy from the environment and keeps no cookies, which callers would share."""
    return aiohttp.ClientSession(
        # Admission limits connections. llama-server closes an idle one after 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        # An answer that is not streamed sends nothing until it is complete.
        timeout=aiohttp.ClientTimeout(sock_connect=5, sock_read=900),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class Upstream:
    def __init__(self, placement: Placement, route: str) -> None:
        if not (base := placement.get("url")):
            raise ApiError(400, "model_not_served", f"model {placement.model!r} has no url")
        self.is_remote = placement.kind == "remote"
        self.url: str = _remote_url(base, route) if self.is_remote else base + route
        self._placement = placement
        self._route = route
        self._variable = key_variable(placement.runtime)
        self._key = os.environ.get(self._variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise self.key_refused("cannot be sent in a header")

    def __str__(self) -> str:
        placement = self._placement
        if self.is_remote:
            return f"the runtime {placement.runtime!r} of model {placement.model!r}"
        return f"the runtime of model {placement.model!r} on host {placement.host!r}"

    def headers(self, from_caller: Headers) -> dict[str, str]:
        headers = {"content-type": "application/json", "accept-encoding": "identity"}
        for raw_name, raw_value in from_caller.raw:
            if raw_name in _PASSED_ON:
                name, value = raw_name.decode(), raw_value.decode("latin-1")
                headers[name] = f"{headers[name]},{value}" if name in headers else value
        if not self._key:
            return headers
        if (name := (self._placement.get("key_header") or "").lower()) in ("", "authorization"):
            headers["authorization"] = f"Bearer {self._key}"
        else:
            headers[name] = self._key
        if not name and self._route == "/v1/messages":
            headers["x-api-key"] = self._key
        return headers

    def headers_back(self, answer: aiohttp.ClientResponse, *, same_length: bool) -> RawHeaders:
        headers = [(name.lower(), value) for name, value in answer.raw_headers]
        if not same_length or "content-encoding" in answer.headers:
            headers = [each for each in headers if each[0] != b"content-length"]
        if self.is_remote:
            return [each for each in headers if each[0].startswith(_PASSED_BACK_FROM_REMOTE)]
        return [each for each in headers if not each[0].startswith(_NOT_PASSED_BACK)]

    def without_key(self, said: bytes) -> bytes:
        is_secret = len(self._key) >= _SHORTEST_SECRET
        return said.replace(self._key.encode(), b"[key]") if is_secret else said

    def refuses_key(self, status: int, said: bytes) -> bool:
        """Some providers answer a bad key with 400 or 403, which others mean for the prompt."""
        quotes_key = len(self._key) >= _SHORTEST_SECRET and self._key[:8].encode() in said
        about_key = _BAD_KEY.search(said) or (status == 403 and (quotes_key or not said))
        return status == 401 or bool(self.is_remote and status in (400, 403) and about_key)

    def key_refused(self, how: str) -> ApiError:
        """It has none of the provider's words, which often quote a part of the key."""
        return ApiError(
            502,
            "upstream_key_refused",
            f"the gateway's key for {self} {how}. Your own key is good: an admin must "
            f"{'correct' if self._key else 'set'} ${self._variable} for `coordinator serve`",
            headers={"x-should-retry": "false"},
        )


@functools.lru_cache(256)
def key_variable(runtime: str) -> str:
    return "COORDINATOR_UPSTREAM_KEY_" + re.sub("[^A-Z0-9]", "_", runtime.upper())


@functools.lru_cache(256)
def _remote_url(base: str, route: str) -> str:
    """OpenAI's clients have the version in their base URL. Anthropic's and Ollama's do not."""
    parts = urlsplit(base)
    path = parts.path.rstrip("/")
    if route.startswith("/api/"):
        path = path.removesuffix("/v1").removesuffix("/api")
    elif route == "/v1/messages":
        path = path.removesuffix("/v1")
    elif path:
        route = route.removeprefix("/v1")
    return parts._replace(path=path + route).geturl()
