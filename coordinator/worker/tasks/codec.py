"""Named values, written as JSON and read back as their annotations say."""

import typing
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic_core import PydanticSerializationError, SchemaSerializer
from typing_extensions import TypedDict

from coordinator.db.jsontext import Json, encode
from coordinator.db.payloads import Encoded
from coordinator.worker.tasks import values
from coordinator.worker.tasks.values import Changed

_PROBLEMS_SHOWN = 5


class Misfit(Exception):
    """Values do not fit their annotations. The message names which, and why."""


class Codec:
    def __init__(self, hints: dict[str, Any], *, allow_others: bool = False) -> None:
        shape = typing.cast(Any, TypedDict)("Values", hints)
        config = ConfigDict(extra="allow" if allow_others else "forbid", populate_by_name=True)
        self._adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(with_config(config)(shape))
        # This raises now for a model with an unresolved reference.
        self._validate_json = self._adapter.validator.validate_json
        # The adapter's own serializer would turn NaN into null, where it must be refused.
        self._serializer = SchemaSerializer(
            self._adapter.core_schema, {"ser_json_inf_nan": "constants"}
        )

    def dump(self, given: Mapping[str, Any], write: Callable[[Any], Json]) -> Encoded:
        """The text that `write` makes of them, from which `load` is seen to make the same."""
        try:
            checked = self._adapter.validate_python(given)
            values.check_nothing_dropped(given, checked)
            return self._encode(given, checked, write)
        except ValidationError as error:
            raise Misfit(_problems(error)) from None
        except Changed as change:
            raise Misfit(f"{'.'.join(map(str, change.path)):.200}: {change}") from None

    def load(self, text: str | bytes) -> dict[str, Any]:
        # From JSON, because only there does a strict model take a date or a tuple back.
        try:
            loaded: dict[str, Any] = self._validate_json(text)
        except ValidationError as error:
            raise Misfit(_problems(error)) from None
        return loaded

    def _encode(
        self, given: Mapping[str, Any], checked: dict[str, Any], write: Callable[[Any], Json]
    ) -> Encoded:
        """pydantic's own JSON of each value or, where that reads back wrong, ours."""
        untried = set(checked)
        try:
            stored = self._serialized(checked)
        except (PydanticSerializationError, ValueError, TypeError):
            stored = {name: self._either_json(name, given, checked, untried) for name in checked}
        while True:
            text = write(stored)
            try:
                notes = values.compare(checked, self._read_back(text))
            except Changed as change:
                if not (change.path and (name := change.path[0]) in untried):
                    raise
                stored[name] = _as_input(name, given.get(name, checked[name]))
                untried.remove(name)
            else:
                return Encoded(text, None if notes is None else encode(notes, "the notes"))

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
            loaded: dict[str, Any] = self._validate_json(text)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            reason = f"its JSON would not be read back: {problem['msg']}"
            raise Changed(reason, *problem["loc"]) from None
        return loaded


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
