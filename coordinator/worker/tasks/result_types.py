"""What a task or a step returns, checked against its annotation on the way in and out."""

import contextlib
import functools
import typing
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from coordinator.db.jsontext import Json, decode, encode
from coordinator.errors import InvalidArgument, InvalidResult, TooLarge
from coordinator.worker.tasks.codec import Codec, Misfit
from coordinator.worker.tasks.signatures import resolve, signature_of

_OPENING = '{"result": '
_AS_JSON_READS = (str, int, float, bool, dict, list)


class ResultType:
    """Without an annotation that says more, a result is plain JSON."""

    def __init__(self, annotation: Any = Any, *, hint: str | None = None) -> None:
        self._annotation = annotation
        self._hint = f" ({hint})" if hint else ""  # why there is no annotation to go by
        self.is_plain = annotation is Any
        self._codec = None if self.is_plain else Codec({"result": annotation})

    def dump(self, value: object, what: str) -> Json:
        """Raises InvalidArgument, which calls the value `what`."""
        if self._codec is None or self._needs_no_check(value):
            try:
                return encode(value, what)
            except TooLarge:
                raise
            except InvalidArgument as error:
                raise InvalidArgument(f"{error}{self._hint}") from None
        try:
            return _dump(self._codec, value, what)
        except Misfit as misfit:
            # Under a part that is `Any`, plain JSON may come back as JSON reads: a tuple as a list.
            with contextlib.suppress(InvalidArgument, Misfit):
                return _dump(self._codec, decode(encode(value, what)), what)
            raise _invalid(what, misfit, _closest_json(value)) from None

    def load(self, stored: Any, what: str) -> Any:
        if self._codec is None or self._needs_no_check(stored):
            return stored
        try:
            value = self._codec.load(to_json({"result": stored}))["result"]
        except Misfit as misfit:
            raise _invalid(what, misfit, stored) from None
        return list(value) if isinstance(value, Iterator) else value  # as pydantic reads Iterable

    def _needs_no_check(self, value: object) -> bool:
        return type(value) is self._annotation and type(value) in _AS_JSON_READS


PLAIN = ResultType()


def returned_by(function: Callable[..., Any]) -> ResultType:
    """`-> None` says nothing of the result, which may come from `complete`."""
    try:
        signature = signature_of(function)
    except (TypeError, ValueError):  # a built-in
        return PLAIN
    if (written := signature.return_annotation) in (signature.empty, None):
        return PLAIN
    try:
        annotation = resolve({"result": written}, function)["result"]
        while typing.get_origin(annotation) in (Awaitable, Coroutine):
            annotation = typing.get_args(annotation)[-1]
        return PLAIN if annotation in (None, type(None)) else result_type(annotation)
    except Exception as error:  # it may be imported for type checkers alone
        reason = str(error).partition(". ")[0]
        return ResultType(hint=f"its annotation cannot be checked: {reason}")


def result_type(annotation: Any) -> ResultType:
    """Kept, since building one takes a millisecond and a step may run thousands of times."""
    try:
        hash(annotation)
    except TypeError:
        return ResultType(annotation)
    return _kept(annotation)


_kept = functools.lru_cache(256)(ResultType)


def _dump(codec: Codec, value: object, what: str) -> Json:
    def write(stored: dict[str, Any]) -> Json:
        return Json(f"{_OPENING}{encode(stored['result'], what)}}}")

    return Json(codec.dump({"result": value}, write).text[len(_OPENING) : -1])


def _invalid(what: str, misfit: Misfit, result: Any) -> InvalidResult:
    problems = str(misfit).removeprefix("result: ").removeprefix("result.")
    return InvalidResult(f"{what} does not fit its annotation: {problems}", result=result)


def _closest_json(value: object) -> Any:
    """What can be kept of a value that was refused, since its work has been paid for."""
    with contextlib.suppress(Exception):
        if not isinstance(value, Iterator):  # which may have no end
            return decode(encode(to_jsonable_python(value, fallback=repr), ""))
    return None
