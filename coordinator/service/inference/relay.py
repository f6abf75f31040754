"""One admitted call: to the runtime, back to the caller, and what that says of the runtime."""

import asyncio
import contextlib
import io
from typing import Any

import aiohttp
from pydantic_core import to_json
from starlette.datastructures import Headers

from coordinator import AsyncLease, CoordinatorError
from coordinator.db.jsontext import encode
from coordinator.db.operations import Call
from coordinator.retry_after import retry_after_text
from coordinator.service.errors import ApiError
from coordinator.service.inference.meter import Meter
from coordinator.service.inference.model_call import LARGE_BODY, ModelCall, without_blocking
from coordinator.service.inference.rate_limits import Limit, in_calls
from coordinator.service.inference.reply import Refusal, Reply
from coordinator.service.inference.scanner import Scanner, scanner_for
from coordinator.service.inference.shared import Shared
from coordinator.service.inference.upstream import Upstream

_BACKPRESSURE = (429, 503, 529)
_LONGEST_REFUSAL = 1 << 20


class NeverDelivered(ApiError):
    """A host's runtime did not get the call, so it is safe to send again."""


class Relay:
    def __init__(
        self, shared: Shared, lease: AsyncLease, call: ModelCall, meter: Meter, reply: Reply
    ) -> None:
        assert lease.placement
        self.placement = lease.placement
        self.scanner: Scanner | None = None
        self.rest = b""
        """The end of the answer, for the caller once the call has been recorded."""
        self._upstream = Upstream(self.placement, call.route)
        self._shared, self._lease, self._call = shared, lease, call
        self._meter, self._reply = meter, reply
        self._limits: list[Limit] = []
        self._limits_report: asyncio.Task[None] | None = None

    async def run(self, from_caller: Headers) -> None:
        """Passes on all but the `rest`. Raises ApiError if the runtime refuses or breaks off."""
        headers = self._upstream.headers(from_caller)
        changes = self._call.changes_for(self.placement)
        try:
            answer = await self._post(headers, changes)
            if answer.status in (400, 422) and changes.pop("stream_options", None):
                answer.release()  # not every runtime knows that field, or says that it does not
                answer = await self._post(headers, changes)
            async with answer:
                if self._upstream.is_remote:
                    runtime = self.placement.runtime
                    self._limits = self._shared.rate_limits.news(runtime, answer.headers)
                if answer.status >= 300:
                    raise await self._refusal(answer)
                await self._pass_back(answer)
        except (
            aiohttp.ClientConnectorError,
            aiohttp.ConnectionTimeoutError,
            aiohttp.InvalidURL,
        ) as error:
            self._meter.void()
            await self._report_failure(error)
            kind = ApiError if self._upstream.is_remote else NeverDelivered
            raise kind(503, "runtime_unavailable", f"{self._upstream} does not answer") from None
        except aiohttp.ClientError as error:
            if not self.is_answered:
                await self._report_fault(error)
                raise ApiError(502, "runtime_failed", f"{self._upstream} broke off") from None

    @property
    def is_answered(self) -> bool:
        """The runtime has said all that it had to say, and the caller may hang up."""
        return self.scanner is not None and (self.scanner.ended or bool(self.scanner.error))

    @property
    def failure(self) -> str | None:
        """What the runtime said, if its answer ended in an error."""
        if not (said := self.scanner and (self.scanner.error or self.scanner.failure)):
            return None
        text = said.encode() if isinstance(said, str) else to_json(said)
        return self._upstream.without_key(text)[:1000].decode(errors="replace")

    async def finish(self) -> None:
        """Makes the reports that need the lease, however the call has ended."""
        self._start_limits_report()
        if self._limits_report:
            await asyncio.wait([self._limits_report])  # which an abort does not cancel
        error = self.scanner.error if self.scanner else None
        if (status := _status_of(error)) in _BACKPRESSURE:
            await self._report("report_inference_backpressure")
        elif error and status >= 500:
            await self._report_fault(self.failure)

    async def _post(
        self, headers: dict[str, str], changes: dict[str, Any]
    ) -> aiohttp.ClientResponse:
        self._meter.void()
        body = await without_blocking(self._call.body, self._call.body_with, changes)
        data = io.BytesIO(body) if len(body) > LARGE_BODY else body  # is sent a piece at a time
        self._meter.start()
        return await self._shared.session.post(
            self._upstream.url, data=data, headers=headers, allow_redirects=False
        )

    async def _refusal(self, answer: aiohttp.ClientResponse) -> ApiError:
        self._meter.void()
        status, upstream = answer.status, self._upstream
        why = f"the runtime answered {status}"
        if status in _BACKPRESSURE:
            await self.finish()  # first, or its limits would undo the halving of the rate
            retry_after = retry_after_text(answer.headers)
            await self._report("report_inference_backpressure", retry_after=retry_after)
        elif status == 500:
            await self._report_fault(why)
        try:
            body = await answer.content.readexactly(_LONGEST_REFUSAL)
        except asyncio.IncompleteReadError as end:
            body = end.partial
        if upstream.refuses_key(status, body):
            return upstream.key_refused(f"was refused with status {status}")
        headers = upstream.headers_back(answer, same_length=False)
        return Refusal(status, why, headers, upstream.without_key(body))

    async def _pass_back(self, answer: aiohttp.ClientResponse) -> None:
        scanner = self.scanner = scanner_for(
            answer.headers.get("content-type", ""),
            hide_usage=self._call.hides_usage,
            kind=self.placement.kind,
        )
        async for chunk in answer.content.iter_any():
            if data := scanner.feed(chunk):
                if not self._reply.started:
                    await self._begin(answer, scanner, data)
                await self._reply.write(data)
        rest = scanner.end()
        if not (scanner.complete or scanner.error):
            raise aiohttp.ClientPayloadError("the stream ended early")
        if not self._reply.started:
            await self._begin(answer, scanner, rest)
        self.rest = rest

    async def _begin(self, answer: aiohttp.ClientResponse, scanner: Scanner, data: bytes) -> None:
        """Until now another model could have answered instead."""
        headers = self._upstream.headers_back(answer, same_length=not scanner.streaming)
        if scanner.error and not scanner.tally.size and _status_of(scanner.error) >= 429:
            why = self.failure or ""
            raise Refusal(answer.status, why, headers, self._upstream.without_key(data))
        await self._reply.start(answer.status, headers, streaming=scanner.streaming)
        self._start_limits_report()

    def _start_limits_report(self) -> None:
        if self._limits and not self._limits_report:
            limits = encode(in_calls(self._limits, *self._meter.usual_size()), "the limits")
            report = self._report("report_inference_limits", limits=limits)
            self._limits_report = asyncio.create_task(report)

    async def _report(self, function: str, **arguments: Any) -> None:
        arguments |= {"id": self._lease.id, "token": self._lease.token}
        with contextlib.suppress(CoordinatorError):
            await self._shared.coordinator._core.arun(Call(function, arguments))

    async def _report_fault(self, error: object) -> None:
        """One bad answer says little about a provider, but a host's runtime may have died."""
        if not self._upstream.is_remote:
            await self._report_failure(error)

    async def _report_failure(self, error: object) -> None:
        """Keeps further calls off the runtime until it has been checked."""
        with contextlib.suppress(CoordinatorError):
            why = str(error)[:1000] or None
            await self._shared.coordinator.report_runtime_failure(self._lease, why)


def _status_of(error: Any) -> int:
    """The status that an error in a stream would have had, if it had come in time."""
    fields = error if isinstance(error, dict) else {}
    if type(code := fields.get("code")) is int and code >= 400:
        return code
    kinds = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 529}
    return kinds.get(str(fields.get("type")), 500)
