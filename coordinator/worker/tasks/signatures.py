"""Reading a function's parameters and annotations."""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # where an annotation may name what is not defined yet
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def resolve(written: dict[str, Any], function: Any) -> dict[str, Any]:
    """Some of a function's annotations, with the names in them looked up in its module."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    return typing.get_type_hints(
        types.SimpleNamespace(__annotations__=written),
        getattr(function, "__globals__", {}),
        include_extras=True,
    )
