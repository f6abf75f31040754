"""A task's arguments, checked against its function's annotations on the way in and out."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, SchemaSerializer, to_json
from typing_extensions import TypedDict

from coordinator.errors import ConfigurationError, InvalidArgument

_PROBLEMS_SHOWN = 5


class Arguments:
    def __init__(self, task: str, function: Callable[..., Any]) -> None:
        self._task = task
        self._signature = inspect.signature(function)
        try:
            self._adapter = self._build(function)
        except (NameError, PydanticUserError) as error:
            reason = str(error).partition(". ")[0]
            raise ConfigurationError(
                f"task {task!r} has an annotation that cannot be checked: {reason}"
            ) from error
        self._validate_json = self._adapter.validator.validate_json
        # The adapter's own serializer would turn NaN into null, where it must be refused.
        self._serializer = SchemaSerializer(
            self._adapter.core_schema, {"ser_json_inf_nan": "constants"}
        )

    def _build(self, function: Callable[..., Any]) -> TypeAdapter[dict[str, Any]]:
        parameters = self._signature.parameters.values()
        named = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
        # Only the parameters are resolved: the return type may be imported for type checkers alone.
        written = {p.name: Any if p.annotation is p.empty else p.annotation for p in named}
        hints = typing.get_type_hints(
            types.SimpleNamespace(__annotations__=written),
            getattr(inspect.unwrap(function), "__globals__", {}),
            include_extras=True,
        )
        for each in named:
            if isinstance(each.default, FieldInfo):
                hints[each.name] = Annotated[hints[each.name], each.default]
            elif each.default is not each.empty:
                hints[each.name] = NotRequired[hints[each.name]]
        config = ConfigDict(extra="forbid" if len(named) == len(parameters) else "allow")
        shape = typing.cast(Any, TypedDict)("Arguments", hints)
        adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(with_config(config)(shape))
        adapter.rebuild()  # raises now for a model with an unresolved reference
        return adapter

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            positional = self._signature.bind_partial(*args).arguments
        except TypeError as error:
            raise self._refusal(str(error)) from None
        if twice := positional.keys() & kwargs.keys():
            raise self._refusal(f"{min(twice)}: given both by position and by name")
        return positional | kwargs

    def dump(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Checked arguments as JSON values."""
        try:
            checked = self._adapter.validate_python(arguments)
            dumped: dict[str, Any] = self._serializer.to_python(
                checked, mode="json", by_alias=True, round_trip=True
            )
        except ValidationError as error:
            raise self._refusal(_problems(error)) from None
        except (PydanticSerializationError, ValueError) as error:
            raise self._refusal(str(error)) from None
        return dumped

    def load(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Stored arguments as the values that the function expects."""
        try:
            # Through JSON, because only there does a strict model take a date or a tuple back.
            loaded: dict[str, Any] = self._validate_json(to_json(stored))
        except ValidationError as error:
            raise self._refusal(_problems(error)) from None
        return loaded

    def _refusal(self, reason: str) -> InvalidArgument:
        return InvalidArgument(f"invalid arguments for task {self._task!r}: {reason}")


def _problems(error: ValidationError) -> str:
    problems = [
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        for problem in error.errors(include_input=False)[:_PROBLEMS_SHOWN]
    ]
    if (more := error.error_count() - len(problems)) > 0:
        problems.append(f"and {more} more")
    return "; ".join(problems)
