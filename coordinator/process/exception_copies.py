"""Carrying an exception from a child process to its worker, with its traceback and its causes.

Pickle alone drops both, and fails on many exceptions: those that hold a lock or a connection, and
those whose `__init__` takes other arguments than it passes on.
"""

import contextlib
import functools
import io
import pickle
import sys
import traceback
from types import FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

_MAX_BYTES = 1 << 20  # of each part
_MAX_DEPTH = 20  # of causes and groups


class Packed(NamedTuple):
    """Only text and bytes, so that it can always be sent and received."""

    classes: list[tuple[str, str]]  # by module and name, its own first
    text: str
    whole: bytes
    args: bytes
    attributes: dict[str, bytes]
    frames: list[tuple[str, str, str, int]]  # module, file, function and line
    members: list["Packed"]
    cause: "Packed | None"
    context: "Packed | None"


def pack(error: BaseException, outer: tuple[int, ...] = ()) -> Packed:
    def inner(other: BaseException | None) -> Packed | None:
        if other is None or id(other) in outer or len(outer) >= _MAX_DEPTH:
            return None
        return pack(other, (*outer, id(error)))

    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return Packed(
        [(str(kind.__module__), kind.__qualname__) for kind in type(error).__mro__],
        _text(error),
        b"" if members else _dumps(error),
        _dumps(error.args[:1] if members else error.args),
        {str(name): _dumps(value) for name, value in vars(error).items()},
        [
            (
                str(each.f_globals.get("__name__")),
                each.f_code.co_filename,
                each.f_code.co_name,
                line,
            )
            for each, line in traceback.walk_tb(error.__traceback__)
        ],
        [packed for member in members if (packed := inner(member))],
        inner(error.__cause__),
        None if error.__suppress_context__ else inner(error.__context__),
    )


def unpack(packed: Packed) -> BaseException:
    """An equal exception or else, with the same name and message, the nearest that can be made."""
    error = _unpickled(packed) or _rebuilt(packed)
    trace = None
    for module, file, function, line in reversed(packed.frames):
        trace = TracebackType(trace, _frame(module, file, function), -1, line or 0)
    if packed.cause:
        BaseException.__setattr__(error, "__cause__", unpack(packed.cause))
    if packed.context:
        BaseException.__setattr__(error, "__context__", unpack(packed.context))
    return BaseException.with_traceback(error, trace)


def _text(error: BaseException) -> str:
    try:
        return str(error)[:_MAX_BYTES]
    except BaseException:
        return "<its str() failed>"


def _dumps(value: object) -> bytes:
    with contextlib.suppress(BaseException):
        if len(data := pickle.dumps(value)) <= _MAX_BYTES:
            return data
    return b""


def _find(module: str, name: str) -> Any:
    """Imports nothing: a task may run in a child so that its worker never loads some library."""
    return functools.reduce(getattr, name.split("."), sys.modules[module])


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _find(module, name)


def _loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def _unpickled(packed: Packed) -> BaseException | None:
    with contextlib.suppress(BaseException):
        error: BaseException = _loads(packed.whole)
        if type(error) is _find(*packed.classes[0]) and _text(error) == packed.text:
            return error
    return None


def _rebuilt(packed: Packed) -> BaseException:
    module, name = packed.classes[0]
    members = [unpack(member) for member in packed.members]
    with contextlib.suppress(BaseException):
        if _text(error := _without_init(_find(module, name), packed, members)) == packed.text:
            return error
    namespace = {"__module__": module, "__qualname__": name, "__str__": lambda _: packed.text}
    for base in packed.classes:
        with contextlib.suppress(BaseException):
            stand_in = type(name.rpartition(".")[2], (_find(*base),), namespace)
            return _without_init(stand_in, packed, members)
    raise AssertionError("BaseException is among its classes")


def _without_init(kind: Any, packed: Packed, members: list[BaseException]) -> BaseException:
    try:
        args = _loads(packed.args)
    except BaseException:
        args = (packed.text,)
    given = (str(args[0]), members) if members else ()
    error: BaseException = (BaseExceptionGroup if members else kind).__new__(kind, *given)
    if not members:
        BaseException.__setattr__(error, "args", args)
    for name, data in packed.attributes.items():
        with contextlib.suppress(BaseException):
            vars(error)[name] = _loads(data)
    return error


def _frame(module: str, file: str, function: str) -> FrameType:
    """Only running code makes a frame, so this runs a line under the other's name."""
    code = _own_frame.__code__.replace(co_filename=file, co_name=function, co_qualname=function)
    frame: FrameType = FunctionType(code, {"__name__": module, "sys": sys})()
    return frame


def _own_frame() -> FrameType:
    return sys._getframe()
