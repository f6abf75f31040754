"""A task's arguments, checked against its function's annotations on the way in and out."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NotRequired

from pydantic import PydanticUserError
from pydantic.fields import FieldInfo
from pydantic_core import PydanticSerializationError, to_json

from coordinator.db.jsontext import Json, encode
from coordinator.db.payloads import Encoded
from coordinator.errors import ConfigurationError, InvalidArgument
from coordinator.worker.tasks import values
from coordinator.worker.tasks.codec import Codec, Misfit
from coordinator.worker.tasks.signatures import resolve


class Arguments:
    def __init__(
        self, task: str, function: Callable[..., Any], signature: inspect.Signature
    ) -> None:
        self._task = task
        self._signature = signature
        try:
            self._codec = self._build(function)
        except (NameError, PydanticUserError) as error:
            reason = str(error).partition(". ")[0]
            raise ConfigurationError(
                f"task {task!r} has an annotation that cannot be checked: {reason}"
            ) from error

    def _build(self, function: Callable[..., Any]) -> Codec:
        parameters = self._signature.parameters.values()
        named = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
        # Only the parameters are resolved: the return type may be imported for type checkers alone.
        written = {p.name: Any if p.annotation is p.empty else p.annotation for p in named}
        hints = resolve(written, function)
        for each in named:
            if isinstance(each.default, FieldInfo):
                hints[each.name] = Annotated[hints[each.name], each.default]
            elif each.default is not each.empty:
                hints[each.name] = NotRequired[hints[each.name]]
        return Codec(hints, allow_others=len(named) < len(parameters))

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
            return self._codec.dump(arguments, self._write)
        except Misfit as misfit:
            raise self._invalid(str(misfit)) from None

    def _write(self, stored: dict[str, Any]) -> Json:
        return encode(stored, f"the arguments of {self._task!r}")

    def load(self, stored: dict[str, Any], notes: values.Notes | None = None) -> dict[str, Any]:
        """A job's arguments as the values that the function expects."""
        try:
            loaded = self._codec.load(to_json(stored))
        except Misfit as misfit:
            raise self._invalid(str(misfit)) from None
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
