"""The routes that need no lease: lists and descriptions of models. None of them loads one."""

import asyncio
import codecs
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import aiohttp
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from coordinator.db.operations import Call, Row
from coordinator.errors import InvalidArgument
from coordinator.records import Placement
from coordinator.service.auth import Principal
from coordinator.service.backend import Backend
from coordinator.service.bodies import MIB, read_body
from coordinator.service.errors import ApiError
from coordinator.service.inference import token_count
from coordinator.service.inference.shared import Shared
from coordinator.service.inference.upstream import Upstream

ROUTES = {
    "GET": frozenset({"/", "/api/version", "/api/tags", "/api/ps", "/v1/models", "/v1/models/"}),
    "HEAD": frozenset({"/", "/api/version", "/api/tags"}),
    "POST": frozenset({"/api/show", token_count.ROUTE}),
}
_ONE_MODEL = "/v1/models/"
_WITHOUT_OLLAMA_ROUTES = ("llama-server", "remote")
_LISTING_TIMEOUT, _SHOW_TIMEOUT = 2.0, 30.0
_UNKNOWN_TIME = "1970-01-01T00:00:00Z"
_NEVER = "2200-01-01T00:00:00Z"  # Ollama too gives a far date
_NO_DETAILS = {
    **dict.fromkeys(("parent_model", "format", "family"), ""),
    **dict.fromkeys(("parameter_size", "quantization_level"), ""),
    "families": [],
}


def handles(method: str, route: str) -> bool:
    return (_ONE_MODEL if route.startswith(_ONE_MODEL) else route) in ROUTES.get(method, ())


async def answer(request: Request, route: str, shared: Shared, principal: Principal) -> Response:
    backend, session = shared.backend, shared.session
    if route == token_count.ROUTE:
        return await token_count.answer(request, shared, principal)
    if route == "/":
        return PlainTextResponse("Ollama is running")  # programs look for these very words
    if route == "/api/show":
        return JSONResponse(await _show(await read_body(request, MIB), backend, session))
    if route.startswith(_ONE_MODEL) and (name := route.removeprefix(_ONE_MODEL)):
        copy, *_ = await backend.run(Call("describe_model", {"model": name}))
        return JSONResponse(_v1_entry(name, (copy["placement"] or {}).get("runtime", "")))
    copies = await backend.read("models")
    if route == "/api/version":
        return JSONResponse({"version": await _oldest_version(copies, session)})
    if route.startswith("/api"):
        return JSONResponse({"models": await _ollama_list(route, copies, session)})
    return JSONResponse(_v1_list(copies))


def _v1_entry(name: str, runtime: str) -> Row:
    """It has the fields of both OpenAI and Anthropic."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": runtime}
    anthropic = {"type": "model", "display_name": name, "created_at": _UNKNOWN_TIME}
    return openai | anthropic | {"lifecycle": "active"}


def _v1_list(copies: list[Row]) -> Row:
    runtimes = {name: copy["runtime"] for copy in copies for name in copy["names"]}
    # Of "x" and "x:latest", this list has the first and Ollama's the second.
    names = sorted(runtimes.keys() - {f"{name}:latest" for name in runtimes})
    return {
        "object": "list",
        "data": [_v1_entry(name, runtimes[name]) for name in names],
        "has_more": False,
        "first_id": names[0] if names else None,
        "last_id": names[-1] if names else None,
    }


async def _ollama_list(route: str, copies: list[Row], session: aiohttp.ClientSession) -> list[Row]:
    """The database says which models there are. Ollama, if it answers, adds what it knows."""
    copies = [
        copy
        for copy in copies
        if copy["kind"] not in _WITHOUT_OLLAMA_ROUTES and (route != "/api/ps" or copy["loaded_at"])
    ]
    answers = await _ask_each_ollama(session, copies, route)
    entries = {}
    for copy in sorted(copies, key=lambda copy: copy["url"] in answers):  # the last one counts
        listed = {
            each.get("name"): each for each in answers.get(copy["url"], {}).get("models") or []
        }
        for name in copy["names"]:
            if f"{name}:latest" not in copy["names"]:
                # An alias is not listed, and loaded weights are under only one of their names.
                names = (name, f"{copy['model']}:latest", copy["model"], *copy["names"])
                own: Row = next((listed[each] for each in names if each in listed), {})
                entries[name] = _ollama_entry(route, name, copy, own)
    return [entries[name] for name in sorted(entries)]


def _ollama_entry(route: str, name: str, copy: Row, own: Row) -> Row:
    digest = hashlib.sha256(copy["model"].encode()).hexdigest()  # clients cut it, and key on it
    entry = {"size": copy["bytes"], "digest": digest, "details": _NO_DETAILS}
    names = {"name": name, "model": name}
    if route == "/api/tags":
        return entry | {"modified_at": _UNKNOWN_TIME} | own | names
    expires_at = copy["expires_at"].isoformat() if copy["expires_at"] else _NEVER
    return entry | {"size_vram": 0} | own | names | {"expires_at": expires_at}


async def _oldest_version(copies: list[Row], session: aiohttp.ClientSession) -> str:
    """Clients choose features by it, and any host may get their call."""
    answers = await _ask_each_ollama(session, copies, "/api/version")
    versions = [str(each["version"]) for each in answers.values() if "version" in each]
    return min(
        versions, key=lambda text: [*map(int, re.findall(r"\d{1,9}", text))], default="0.0.0"
    )


async def _show(body: bytes, backend: Backend, session: aiohttp.ClientSession) -> Row:
    try:
        fields = {
            key.lower(): value
            for key, value in from_json(body.removeprefix(codecs.BOM_UTF8)).items()
        }
    except (ValueError, AttributeError):
        fields = {}
    if not isinstance(name := fields.get("model") or fields.get("name"), str):
        raise InvalidArgument('the body must be a JSON object with the name of a "model"')
    copies = await backend.run(Call("describe_model", {"model": name}))
    placements = [copy["placement"] for copy in copies if copy["placement"]]
    on_ollama = [placement for placement in placements if placement["kind"] == "ollama"]
    if not on_ollama:
        return _description(copies[0]["model"], placements)
    for placement in on_ollama:
        options = placement.get("options") or {}
        asked = {"model": placement["runtime_model"], "verbose": fields.get("verbose") is True}
        shown = await _ask(session, placement, "/api/show", asked | {"options": options})
        if shown is not None:
            # An older Ollama may leave out model_info, which its client requires.
            return _with_options({"model_info": {}} | shown, options)
    raise ApiError(503, "runtime_unavailable", f"no Ollama that has model {name!r} answers")


def _description(model: str, placements: list[Row]) -> Row:
    """Of a model that is not Ollama's, only what its declaration tells."""
    info: Row = {"general.basename": model}
    if lengths := [each["context_length"] for each in placements if "context_length" in each]:
        info |= {"general.architecture": "unknown", "unknown.context_length": min(lengths)}
    texts = dict.fromkeys(("modelfile", "parameters", "template"), "")
    return texts | {"details": _NO_DETAILS, "model_info": info, "modified_at": _UNKNOWN_TIME}


def _with_options(shown: Row, options: Mapping[str, Any]) -> Row:
    """Ollama puts them into `modelfile` alone."""
    if not options:
        return shown
    lines = (shown.get("parameters") or "").splitlines()
    lines = [line for line in lines if line.partition(" ")[0] not in options]
    for name, values in sorted(options.items()):
        for value in values if isinstance(values, list) else [values]:
            lines.append(f"{name:30} {json.dumps(value, ensure_ascii=False)}")
    # Clients such as LlamaIndex send this length as num_ctx, and would have the model reloaded.
    info = shown.get("model_info") or {}
    length = f"{info.get('general.architecture')}.context_length"
    if length in info and isinstance(context := options.get("num_ctx"), int) and context > 0:
        info[length] = min(info[length], context)
    return shown | {"parameters": "\n".join(lines)}


async def _ask_each_ollama(
    session: aiohttp.ClientSession, copies: Iterable[Row], route: str
) -> dict[str, Row]:
    """The answers by URL, of those that answer."""
    asked = {each["url"]: each for each in copies if each["kind"] == "ollama" and each["available"]}
    answers = await asyncio.gather(*(_ask(session, copy, route) for copy in asked.values()))
    return {url: answer for url, answer in zip(asked, answers, strict=True) if answer}


async def _ask(
    session: aiohttp.ClientSession, copy: Row, route: str, body: Row | None = None
) -> Row | None:
    try:
        upstream = Upstream(Placement(copy), route)
        async with (
            asyncio.timeout(_SHOW_TIMEOUT if body else _LISTING_TIMEOUT),
            session.request(
                "POST" if body else "GET",
                upstream.url,
                json=body,
                headers=upstream.headers(Headers()),
                allow_redirects=False,
            ) as answer,
        ):
            found = from_json(await answer.read())
    except (aiohttp.ClientError, ApiError, TimeoutError, ValueError):
        return None
    return found if answer.status == 200 and isinstance(found, dict) else None
