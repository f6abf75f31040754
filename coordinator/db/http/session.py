"""Requests to the service under one token, with the rules for trying again."""

import asyncio
import contextlib
import functools
import json
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx

from coordinator import errors
from coordinator.db.http import wire
from coordinator.db.http.connections import Connections
from coordinator.db.jsontext import decode
from coordinator.db.transport import backoff
from coordinator.db.waiting import in_own_thread

_CONNECT_SECONDS = 10.0
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_BY_STATUS: dict[int, type[errors.CoordinatorError]] = {
    400: errors.InvalidArgument,
    403: errors.NotAuthorized,
    413: errors.TooLarge,
}


class Refused(errors.CoordinatorError):
    """The service said no, with a code that has no class of its own."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class TokenLapsed(errors.Unauthenticated):
    """The service knows the token, and it has expired or been revoked."""

    def __init__(self, message: str, revoked: bool = False) -> None:
        super().__init__(message)
        self.revoked = revoked


@dataclass
class Request:
    method: str
    path: str
    body: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)
    timeout: float = 15.0
    retry_for: float = 0.0
    """Seconds to keep trying while the service is away."""
    repeatable: bool = True
    sent: int = 0
    """How often it went out and may have taken effect."""
    failures: int = 0


def checked_url(url: str) -> str:
    try:
        parts = httpx.URL(url.strip())
    except httpx.InvalidURL:
        parts = httpx.URL()
    if parts.scheme not in ("http", "https") or not parts.host or parts.userinfo or parts.query:
        # It is not quoted, since it may hold a secret.
        raise errors.ConfigurationError(
            "the service's URL is not valid: write https://HOST[:PORT][/PREFIX], "
            "and give the token separately"
        )
    return str(parts).rstrip("/")


def checked_token(token: str) -> str:
    if not ((token := token.strip()).isascii() and token.isprintable()):
        raise errors.ConfigurationError("the token has characters that no token has")
    return token


class Session:
    """Safe to share between threads and event loops. Raises only CoordinatorError."""

    def __init__(self, url: str, token: str | None, connections: int = 8) -> None:
        self.url = checked_url(url)
        self.token = token and checked_token(token)
        self._size = connections
        self._answered = False
        self._connections = Connections(connections, _tls(self.url[:5]))
        self._in_flight: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    def send(self, request: Request) -> Any:
        """The answer's JSON, or None if it has no body."""
        until = time.monotonic() + request.retry_for
        while True:
            try:
                return self._try(request)
            except errors.DatabaseUnavailable as error:
                time.sleep(_delay(request, until, error))

    async def asend(self, request: Request) -> Any:
        """Each try runs in a thread, because an async connection would belong to one loop."""
        until = time.monotonic() + request.retry_for
        loop, in_flight = asyncio.get_running_loop(), self._in_flight
        if in_flight is None or in_flight[0] is not loop:
            in_flight = self._in_flight = loop, asyncio.Semaphore(self._size)
        while True:
            try:
                async with in_flight[1]:
                    request.sent += 1  # for a caller who is cancelled before the thread runs
                    return await in_own_thread(lambda: self._try(request, 0), lambda _: None)
            except errors.DatabaseUnavailable as error:
                await asyncio.sleep(_delay(request, until, error))

    async def apost(self, path: str, body: Any = None, **settings: Any) -> Any:
        return await self.asend(Request("POST", path, body, **settings))

    async def apoll(self, request: Request) -> Any:
        """One try at a long poll. Cancelling it hangs up, which the service notices."""
        async with self.astream(request) as response:
            await response.aread()
        return self._body_or_raise(response)

    @contextlib.asynccontextmanager
    async def astream(self, request: Request) -> AsyncIterator[httpx.Response]:
        try:
            async with (
                httpx.AsyncClient(verify=_tls(self.url[:5])) as client,
                client.stream(**self._httpx_arguments(request)) as response,
            ):
                if not response.is_success:
                    await response.aread()
                    self._body_or_raise(response)
                yield response
        except httpx.HTTPError as error:
            raise self._unavailable(error) from error

    def close(self) -> None:
        self._connections.close()

    def _try(self, request: Request, count: int = 1) -> Any:
        request.sent += count
        try:
            return self._body_or_raise(self._connections.request(**self._httpx_arguments(request)))
        except RuntimeError:
            # Asking first would not do: another thread may close it in between.
            if not self._connections.closed:
                raise
            request.sent -= 1
            raise errors.ClientClosed("the client was closed") from None
        except httpx.HTTPError as error:
            request.sent -= isinstance(error, _NEVER_SENT)
            raise self._unavailable(error) from error
        except errors.CoordinatorError as error:
            request.sent -= not isinstance(error, errors.DatabaseUnavailable)
            raise

    def _httpx_arguments(self, request: Request) -> dict[str, Any]:
        headers = {"authorization": f"Bearer {self.token}"} if self.token else {}
        content = None
        if request.body is not None:
            headers["content-type"] = "application/json"
            content = json.dumps(request.body, ensure_ascii=False).encode()
        return {
            "method": request.method,
            "url": f"{self.url}/{request.path}",
            "content": content,
            "headers": {**headers, **request.headers},
            "timeout": httpx.Timeout(
                request.timeout, connect=min(request.timeout, _CONNECT_SECONDS)
            ),
        }

    def _unavailable(self, error: httpx.HTTPError) -> errors.DatabaseUnavailable:
        reason = str(error) or type(error).__name__
        return errors.DatabaseUnavailable(f"cannot reach the service at {self.url}: {reason}")

    def _body_or_raise(self, response: httpx.Response) -> Any:
        status = response.status_code
        try:
            body = decode(response.content) if response.content else None
        except ValueError:
            body = None
        if response.is_success and (body is not None or status == 204):
            self._answered = True
            return body
        fields = body if isinstance(body, dict) else {}
        code = str(fields.get("code", ""))
        message = str(fields.get("message") or f"{self.url} answered {status} {code}".strip())
        if self._answered and not code and status in (401, 403, 404):
            raise errors.DatabaseUnavailable(message)  # from a proxy that has lost its route
        if status == 401:
            why = f"refused the token ({code})" if self.token else "needs a token"
            message = f"the service at {self.url} {why}"
            if code.endswith(("-token-expired", "-token-revoked")):
                raise TokenLapsed(message, code.endswith("revoked"))
            raise errors.Unauthenticated(message)
        if kind := wire.error_class(code) or _BY_STATUS.get(status):
            raise kind(message)
        if status in _TRANSIENT:
            raise errors.DatabaseUnavailable(message)
        if code in ("", "not-found"):
            raise errors.ConfigurationError(f"{message}: is that the URL of `coordinator serve`?")
        raise Refused(message, status, code)


def _delay(request: Request, until: float, error: errors.DatabaseUnavailable) -> float:
    """The seconds to wait before the next try, or raises."""
    request.failures += 1
    left = until - time.monotonic()
    if request.sent and not request.repeatable:
        raise errors.DatabaseUnavailable(
            f"{request.path} may or may not have taken effect: {error}"
        ) from error
    # A connection that died while idle fails at once, and is always worth one more try.
    if request.failures == 1 and not isinstance(error.__cause__, httpx.TimeoutException):
        return 0.0
    if left <= 0:
        raise error
    return backoff(request.failures, left)


@functools.cache
def _tls(scheme: str) -> ssl.SSLContext:
    """Reading the certificate authorities is slow, and plain HTTP needs none."""
    if scheme == "https":
        return httpx.create_ssl_context()
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def preload() -> None:
    Session("http://localhost", None).close()
