"""Carries out a caller's operation, within what its token reaches.

A request out of reach is replaced by its negative, which never exists. So the answer is exactly
that for an unknown id, and says nothing of whether someone else has it.
"""

import contextlib
import json
import logging
import re
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from coordinator import errors
from coordinator.db.http.wire import code_of
from coordinator.db.jsontext import decode, encode
from coordinator.db.operations import Call, Operation, Read, Row
from coordinator.db.pages import FULL_COLUMN, pop_has_more
from coordinator.db.payloads import ENVELOPE_KEY
from coordinator.db.postgres.statements import given_arguments, hiding_payloads
from coordinator.db.schema.sources import BUNDLED
from coordinator.durations import parse_seconds
from coordinator.service.backend import Queries
from coordinator.service.errors import ApiError
from coordinator.service.redaction import payloads_forbidden
from coordinator.service.v1.caller import Caller
from coordinator.service.v1.rules import (
    FUNCTIONS,
    LOOKUP_COLUMN,
    MAKING_REQUESTS,
    SHARED_COLUMNS,
    VIEWS,
    Rule,
)

log = logging.getLogger("coordinator")

MAX_BYTES = 32 << 20
_OPERATOR_ONLY = "needs an operator token without a workspace"
_MAX_IDS = 100_000
_MAX_ROWS = 100_000
_MAX_ZEROS = 24 << 20
_LARGE_EXPONENT = re.compile(r"[eE][-+]?\d\d|\\u")  # an escape may spell one in an envelope
_IN_SECONDS = re.compile(r"-?[0-9]+\.[0-9]{6} seconds")  # as the library sends them
_STATUSES: list[tuple[type[errors.CoordinatorError], int]] = [
    (errors.KeyConflict, 409),
    (errors.CursorExpired, 410),
    (errors.TooLarge, 413),
    (errors.InvalidArgument, 400),
    (errors.SchemaError, 400),
    (errors.NotAuthorized, 403),
    (errors.QueueFull, 429),
    (errors.ResourceLocked, 503),
]


async def translate_errors() -> AsyncIterator[None]:
    """A dependency of all of /v1, for what a route refuses before it comes to `perform`."""
    try:
        yield
    except errors.InvalidArgument as error:
        raise _api_error(error) from error


def _api_error(error: errors.CoordinatorError) -> ApiError:
    code = code_of(type(error))
    otherwise = 404 if code.startswith("unknown-") else 409
    status = next((n for kind, n in _STATUSES if isinstance(error, kind)), otherwise)
    return ApiError(status, code, str(error))


async def perform(caller: Caller, operation: Operation) -> list[Row]:
    try:
        if isinstance(operation, Read):
            return await _read(caller, operation)
        return await _call(caller, operation)
    except errors.DatabaseUnavailable:
        raise
    except errors.CoordinatorError as error:
        raise _api_error(error) from error


async def call(caller: Caller, function: str, /, **arguments: Any) -> Row:
    """A function that returns one row, and is safe to repeat."""
    [row] = await perform(caller, Call(function, arguments))
    return row


async def _call(caller: Caller, asked: Call) -> list[Row]:
    given = given_arguments(asked)
    if asked.function == "maintain":
        return [{"wake_in": 60.0, "details": {}}]  # the server does it
    if asked.function == "register_resource" and caller.confined and given.get("create_only"):
        return await _check_existing_resource(caller, given)
    rule = _rule_for(caller, asked.function)
    for name, value in given.items():
        _check_exponents(name, value)
        if name in BUNDLED.interval_arguments[asked.function]:
            _check_duration(name, value)
    if asked.function == "signal" and caller.attempt and given.get("id") == caller.attempt["id"]:
        raise errors.NotAuthorized("a job cannot signal itself, and so give its own approval")
    owner = given.get("owner")
    _apply_namespace(caller, asked.function, given)
    hidden: set[int] = set()
    if caller.confined:
        await _confine(caller, asked.function, rule, given)
        hidden = await _hide_ids(caller, rule, given)
    await _bind_to_token(caller, asked.function, given)
    if asked.function == "watch":  # which says when it has left some out
        limit = given.get("max_bytes")
        given["max_bytes"] = min(limit, MAX_BYTES) if isinstance(limit, int) else MAX_BYTES
    try:
        call = replace(asked, arguments=given, group=str(given.get("resource", "")))
        db = caller.db.reports if rule.slow else caller.db
        rows = await (_all_rows(db, call) if rule.unbounded else db.run(call))
    except errors.CoordinatorError as error:
        if hidden:
            error.args = (re.sub(r"(?<= )-(?=\d)", "", str(error)),)
        raise
    for row in rows if hidden else ():
        for each in (row, *(row.get("refused") or ())):
            if each.get("id") is not None:
                each["id"] = abs(each["id"])
    if asked.function == "acquire":
        await _check_ticket(caller, rows[0], given, owner)
    if asked.function == "report_backpressure" and "warning" in rows[0]["details"]:
        log.warning("request %s: %s", given.get("id"), rows[0]["details"]["warning"])
    return rows


async def _all_rows(db: Queries, operation: Operation) -> list[Row]:
    """All the rows or an error, for a caller who would take a part for the whole."""
    rows = await db.run(replace(operation, max_bytes=MAX_BYTES))
    if pop_has_more(rows):
        raise errors.TooLarge(f"the answer is over the limit of {MAX_BYTES:,} bytes: ask for less")
    return rows


def _rule_for(caller: Caller, function: str) -> Rule:
    if not (rule := FUNCTIONS.get(function)):
        raise errors.NotAuthorized(f"{function[:80]} is not offered over HTTP")
    if caller.read_only and not rule.reads:
        raise errors.NotAuthorized(f"an observer's token cannot call {function}")
    if function == "watch" and hiding_payloads.get():
        raise payloads_forbidden("wait for results")
    if function == "poll_logs" and hiding_payloads.get():
        raise payloads_forbidden("read output")
    if caller.suspended and rule.retries:
        raise errors.NotAuthorized(
            f'workspace "{caller.tenant}" is suspended, and can queue nothing'
        )
    if caller.has_max_priority and (rule.makes_jobs or rule.updates or function == "acquire"):
        raise errors.NotAuthorized("a token with max_priority can queue only through /inference")
    if caller.budgeted_id and rule.lifts_budgets:
        raise errors.NotAuthorized(f"a token that carries a budget cannot call {function}")
    if caller.confined and rule.who == "operator":
        raise errors.NotAuthorized(f"{function} {_OPERATOR_ONLY}")
    if rule.erases and not caller.is_operator:
        raise errors.NotAuthorized(f"{function} needs an operator token")
    if caller.attempt and rule.who != "all":
        raise errors.NotAuthorized(f"an attempt's token cannot call {function}")
    if caller.attempt and rule.capability not in (None, *caller.attempt["capabilities"]):
        raise errors.NotAuthorized(f'this job lacks the capability "{rule.capability}"')
    return rule


def _apply_namespace(caller: Caller, function: str, given: dict[str, Any]) -> None:
    """Keep what a workspace or attempt names apart from what any other does."""
    if function == "acquire":
        options = dict(_json("options", given.get("options", {}), dict))
        given.setdefault("owner", options.pop("owner", None) or "anonymous")
        options.pop("attached", None)
        given["options"] = options
    if "owner" in given:
        given["owner"] = caller.owner(str(given["owner"]))
    if "attached" in given:
        given["attached"] = False  # that speaks of a database connection of the owner's
    if "call_id" in given:
        given["call_id"] = uuid5(NAMESPACE_URL, ascii((caller.namespace, given["call_id"])))


async def _confine(caller: Caller, function: str, rule: Rule, given: dict[str, Any]) -> None:
    if rule.updates:
        given["by_workspace"] = True
    if rule.erases:
        given["within"] = caller.tenant
    if not rule.tenant_in:
        return
    if rule.tenant_in == "list":  # as a view would, it shows nothing of the others
        asked = given.get("tenants", [caller.tenant])
        if not isinstance(asked, list):
            raise errors.InvalidArgument("tenants must be a JSON array")
        given["tenants"] = [each for each in asked if each == caller.tenant]
        return
    place = "filter" if rule.tenant_in == "filter" else "options"
    options = dict(_json(place, given.get(place, {}), dict))
    for tenant in (given.pop("tenant", None), options.get("tenant")):
        if tenant not in (None, caller.tenant):
            raise errors.NotAuthorized(
                f"this token is confined to its own tenant, and cannot act for {str(tenant)[:80]!r}"
            )
    if rule.tenant_in == "argument":
        given["tenant"] = caller.tenant
        if "reservation" in given:
            given["reservation"] = caller.reservation(str(given["reservation"]))
        if function == "reserve":
            given["by_workspace"] = True
        return
    if caller.tenant is not None:
        options["tenant"] = caller.tenant
        if function == "register_worker":
            ttl = given.get("lease_ttl", "10 minutes")
            await caller.db.value("check_lease_ttl", workspace=caller.tenant, lease_ttl=ttl)
        elif place == "options":
            options["by_workspace"] = True
    if function == "submit":
        options.setdefault("submitted_by", caller.description)
    if (awaited := options.get("depends_on")) is not None:
        ids = _ids("depends_on", awaited if isinstance(awaited, list) else [awaited])
        if unknown := set(ids) - await _reachable(caller, ids, holding=False):
            raise errors.UnknownRequest(f"depends_on names the unknown request {min(unknown)}")
    if caller.attempt and options.get("budget"):
        _rule_for(caller, "reserve")
    if caller.attempt and rule.makes_jobs:
        lease = {key: caller.attempt[key] for key in ("id", "token")}
        options = await caller.db.value("delegated_options", **lease, options=options)
    given[place] = options


async def _bind_to_token(caller: Caller, function: str, given: dict[str, Any]) -> None:
    """Have the token's budgets apply to whatever work the call starts, and no other token's."""
    if function in MAKING_REQUESTS:
        asked = _json("options", given.get("options", {}), dict)
        if (options := _signed(caller, asked)) != asked:
            given["options"] = options
    elif function == "register_worker":  # whose tasks' handlers of failure are requests too
        asked = _json("tasks", given.get("tasks", {}), dict)
        handled = {k: v for k, v in asked.items() if isinstance(v, dict) and "on_failure" in v}
        if handled:
            given["tasks"] = asked | {k: _signed(caller, v) for k, v in handled.items()}
    elif function == "set_token":
        given["by_token"] = caller.token_id
    elif function == "issue_attempt_token":
        given["by_token"] = caller.budgeted_id
    elif function == "retry_where":
        asked = _json("filter", given.get("filter", {}), dict)
        given["filter"] = asked | {"by_token": caller.budgeted_id and str(caller.budgeted_id)}
    elif not caller.budgeted_id:
        return
    elif function == "retry":
        await caller.db.value("check_charged", by_token=caller.token_id, job=given.get("id"))
    elif function in ("run_schedule", "resume_schedule"):
        await caller.db.value("check_charged", by_token=caller.token_id, schedule=given.get("name"))
    elif function == "change_batch" and given.get("action") != "cancel":
        raise errors.NotAuthorized("a batch's lines are not charged to this token's budget")


def _signed(caller: Caller, asked: dict[str, Any]) -> dict[str, Any]:
    options = {k: v for k, v in asked.items() if k not in ("by_token", "with_tokens")}
    if caller.attempt:
        if tokens := caller.attempt["details"].get("tokens"):
            options |= {"by_token": tokens[0], "with_tokens": tokens[1:]}
    elif caller.budgeted_id or options.get("model"):
        options["by_token"] = str(caller.token_id)
    return options


async def _hide_ids(caller: Caller, rule: Rule, given: dict[str, Any]) -> set[int]:
    if not rule.ids:
        return set()
    listed = _json(rule.listed_in, given.get(rule.listed_in, "[]"), list) if rule.listed_in else []
    if not all(isinstance(each, dict) for each in listed):
        raise errors.InvalidArgument(f"{rule.listed_in} must be a JSON array of objects")
    with_id = [*listed, *([given] if "id" in given else [])]
    ids = _ids("id", [each.get("id") for each in with_id]) + _ids("ids", given.get("ids", []))
    hidden = set(ids)
    if caller.attempt and rule.ids == "own":
        hidden.discard(caller.attempt["id"])
    if hidden:
        hidden -= await _reachable(caller, list(hidden), holding=rule.ids != "visible")
    for each in with_id:
        each["id"] = -each["id"] if each["id"] in hidden else each["id"]
    if "ids" in given:
        given["ids"] = [-id if id in hidden else id for id in given["ids"]]
    if rule.listed_in:
        given[rule.listed_in] = encode(listed, rule.listed_in, None)  # what was checked, exactly
    return hidden


async def _reachable(caller: Caller, ids: list[int], *, holding: bool) -> set[int]:
    return set(
        await caller.db.value(
            "reachable_requests",
            ids=ids,
            tenant=caller.tenant,
            owner_prefix=caller.owner_prefix,
            job=caller.attempt and caller.attempt["id"],
            holding=holding,
        )
    )


async def _check_ticket(caller: Caller, row: Row, given: dict[str, Any], owner: Any) -> None:
    """An idempotency key is the whole tenant's, and may have found someone else's request."""
    if row["details"].get("owner") == given["owner"]:
        row["details"]["owner"] = owner or given["owner"]
    elif caller.confined and not await _reachable(caller, [row["id"]], holding=False):
        raise errors.NotAuthorized(
            "that idempotency_key belongs to a request beyond this token's reach"
        )


async def _check_existing_resource(caller: Caller, given: dict[str, Any]) -> list[Row]:
    """`coordinator run --capacity` may check a resource that exists, and never make one."""
    expected = {key: given.get(key) for key in ("name", "capacity")}
    if not await caller.db.read("resources", name=str(expected["name"])):
        raise errors.NotAuthorized(
            f"there is no resource {str(expected['name'])[:80]!r}, and making one {_OPERATOR_ONLY}"
        )
    return await caller.db.run(Call("register_resource", expected | {"create_only": True}))


async def _read(caller: Caller, read: Read) -> list[Row]:
    if not (view := VIEWS.get(read.view)):
        raise errors.NotAuthorized(f"the view {read.view[:80]} is not offered over HTTP")
    if len(read.start) > len(read.order_by):
        raise errors.InvalidArgument("start has more values than order_by has columns")
    too_many = _MAX_ROWS + 1
    read = replace(read, limit=too_many if read.limit is None else min(read.limit, too_many))
    if caller.confined and view != "shared":
        if caller.attempt:
            raise errors.NotAuthorized(f"an attempt's token cannot read {read.view}")
        if view == "none" or (view == "by_id" and not await _names_own_job(caller, read)):
            return []
        if view == "tenant":
            read.where = [*read.where, ("tenant", "=", caller.tenant)]
        elif view == "tenant_or_all":
            read.where = [*read.where, ("tenant", "= or null", caller.tenant)]
        elif view == "itself":
            read.where = [*read.where, ("name", "=", caller.tenant)]
    masked = caller.confined and view == "shared"
    used = {column for column, *_ in read.where} | {key.lstrip("-") for key in read.order_by}
    if masked and (forbidden := used - SHARED_COLUMNS):
        raise errors.NotAuthorized(f"{min(forbidden)[:80]} {_OPERATOR_ONLY}")
    equal = {column for column, sign, value in read.where if sign == "=" and value is not None}
    db = caller.db if LOOKUP_COLUMN.get(read.view) in equal else caller.db.reports
    rows = await (db.run(read) if read.max_bytes else _all_rows(db, read))
    if len(rows) > _MAX_ROWS:
        raise errors.TooLarge(f"over {_MAX_ROWS:,} rows of {read.view}: give a limit")
    if masked:
        shown = {*SHARED_COLUMNS, FULL_COLUMN}
        return [{k: v if k in shown else None for k, v in row.items()} for row in rows]
    return rows


async def _names_own_job(caller: Caller, read: Read) -> bool:
    ids = [value for column, comparison, value in read.where if (column, comparison) == ("id", "=")]
    return bool(await _reachable(caller, _ids("id", ids), holding=False))


def _json(name: str, value: Any, kind: type[Any]) -> Any:
    try:
        value = decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        shape = "array" if kind is list else "object"
        raise errors.InvalidArgument(f"{name} must be a JSON {shape}")
    return value


def _check_exponents(name: str, value: Any) -> None:
    """PostgreSQL spells out 1e100000 to measure it, so 80 kB of those would cost a gigabyte."""
    # One number alone does no harm, and a hash such as 12e3456789ab is none.
    is_nested = isinstance(value, str) and value.lstrip()[:1] in ("[", "{")
    if not (is_nested and _LARGE_EXPONENT.search(value)):
        return
    numbers: list[str] = []

    def read(text: str, hook: Any = None) -> None:
        with contextlib.suppress(ValueError, RecursionError):  # it may be plain text
            json.loads(text, parse_float=numbers.append, parse_int=str, object_hook=hook)

    read(value, lambda each: read(str(each.get(ENVELOPE_KEY, ""))))
    if sum(abs(float(each.lower().partition("e")[2] or 0)) for each in numbers) > _MAX_ZEROS:
        raise errors.TooLarge(f"the numbers in {name} are too long when written out in full")


def _check_duration(name: str, value: Any) -> None:
    """PostgreSQL would guess at the text: it reads 1,5h as 29 hours."""
    if isinstance(value, str) and not _IN_SECONDS.fullmatch(value):
        try:
            parse_seconds(value)
        except ValueError as error:
            raise errors.InvalidArgument(f"{name}: {error}") from None


def _ids(name: str, values: Any) -> list[int]:
    """Strictly: whatever else PostgreSQL would read as a number must not slip past the check."""
    if not isinstance(values, list) or not all(type(v) is int and 0 <= v < 2**63 for v in values):
        raise errors.InvalidArgument(f"{name}: an id is a whole number from 0 up")
    if len(values) > _MAX_IDS:
        raise errors.TooLarge(f"{name} names {len(values):,} requests; the limit is {_MAX_IDS:,}")
    return values
