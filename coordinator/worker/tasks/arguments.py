"""A task's arguments, checked against its function's annotations on the way in and out."""

import functools
import hashlib
import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, SchemaSerializer, to_json
from typing_extensions import TypedDict

from coordinator.db.jsontext import encode
from coordinator.db.payloads import Encoded
from coordinator.errors import ConfigurationError, InvalidArgument
from coordinator.worker.tasks import values
from coordinator.worker.tasks.values import Changed

_PROBLEMS_SHOWN = 5


class Arguments:
    def __init__(
        self, task: str, function: Callable[..., Any], signature: inspect.Signature
    ) -> None:
        self._task = task
        self._signature = signature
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
            _globals_of(function),
            include_extras=True,
        )
        for each in named:
            if isinstance(each.default, FieldInfo):
                hints[each.name] = Annotated[hints[each.name], each.default]
            elif each.default is not each.empty:
                hints[each.name] = NotRequired[hints[each.name]]
        extra: Any = "forbid" if len(named) == len(parameters) else "allow"
        shape = typing.cast(Any, TypedDict)("Arguments", hints)
        config = ConfigDict(extra=extra, populate_by_name=True)
        adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(with_config(config)(shape))
        adapter.validator.title  # noqa: B018 (raises now for a model with an unresolved reference)
        return adapter

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            positional = self._signature.bind_partial(*args).arguments
        except TypeError as error:
            raise self._invalid(str(error)) from None
        if twice := positional.keys() & kwargs.keys():
            raise self._invalid(f"{min(twice)}: given both by position and by name")
        return positional | kwargs

    def dump(self, arguments: object) -> Encoded:
        """Checked arguments as JSON, from which `load` is seen to make the same values."""
        if not isinstance(arguments, Mapping):
            raise self._invalid(f"they must be a dict, not {type(arguments).__name__}")
        try:
            checked = self._adapter.validate_python(arguments)
            values.check_nothing_dropped(arguments, checked)
            return self._encode(arguments, checked)
        except ValidationError as error:
            raise self._invalid(_problems(error)) from None
        except Changed as change:
            raise self._invalid(f"{'.'.join(map(str, change.path)):.200}: {change}") from None

    def _encode(self, given: Mapping[str, Any], checked: dict[str, Any]) -> Encoded:
        """pydantic's own JSON of each argument or, where that reads back wrong, ours."""
        untried = set(checked)
        try:
            stored = self._serialized(checked)
        except (PydanticSerializationError, ValueError, TypeError):
            stored = {name: self._either_json(name, given, checked, untried) for name in checked}
        while True:
            text = encode(stored, f"the arguments of {self._task!r}")
            try:
                notes = values.compare(checked, self._read_back(text))
            except Changed as change:
                if not (change.path and (name := change.path[0]) in untried):
                    raise
                stored[name] = _as_input(name, given.get(name, checked[name]))
                untried.remove(name)
            else:
                return Encoded(text, None if notes is None else encode(notes, "the arguments"))

    def _serialized(self, checked: dict[str, Any]) -> dict[str, Any]:
        dumped = self._serializer.to_python(
            checked, mode="json", by_alias=True, round_trip=True, warnings=False
        )
        # Parameters go by their own names, since an alias may be for reading or writing alone.
        return dict(zip(checked, dumped.values(), strict=True))

    def _either_json(
        self, name: str, given: Mapping[str, Any], checked: dict[str, Any], untried: set[str]
    ) -> Any:
        try:
            return self._serialized({name: checked[name]})[name]
        except (PydanticSerializationError, ValueError, TypeError):
            untried.remove(name)
            return _as_input(name, given.get(name, checked[name]))

    def _read_back(self, text: str) -> dict[str, Any]:
        try:
            return self._validated(text)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            reason = f"its JSON would not be read back: {problem['msg']}"
            raise Changed(reason, *problem["loc"]) from None

    def _validated(self, text: str | bytes) -> dict[str, Any]:
        # From JSON, because only there does a strict model take a date or a tuple back.
        loaded: dict[str, Any] = self._validate_json(text)
        return loaded

    def load(self, stored: dict[str, Any], notes: values.Notes | None = None) -> dict[str, Any]:
        """A job's arguments as the values that the function expects."""
        try:
            loaded = self._validated(to_json(stored))
        except ValidationError as error:
            raise self._invalid(_problems(error)) from None
        if notes:
            values.apply(loaded, notes)
        return loaded

    def fingerprint(self, arguments: Mapping[str, Any], stored: Encoded) -> bytes:
        """The same for equal arguments, whatever the order of sets or what factories made."""
        try:
            text = json.dumps(values.as_input(arguments, generated=False), sort_keys=True)
        except (PydanticSerializationError, ValueError):  # only its annotation can write it
            text = stored.text
        return hashlib.sha256(text.encode()).digest()

    def _invalid(self, reason: str) -> InvalidArgument:
        return InvalidArgument(f"invalid arguments for task {self._task!r}: {reason}")


def _globals_of(function: Any) -> dict[str, Any]:
    """Where the names in its annotations are looked up."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    return getattr(function, "__globals__", {})


def _as_input(name: str, value: Any) -> Any:
    try:
        return values.as_input(value)
    except (PydanticSerializationError, ValueError) as error:
        raise Changed(str(error), name) from None


def _problems(error: ValidationError) -> str:
    problems = [
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        for problem in error.errors(include_input=False)[:_PROBLEMS_SHOWN]
    ]
    if (more := error.error_count() - len(problems)) > 0:
        problems.append(f"and {more} more")
    return "; ".join(problems)
