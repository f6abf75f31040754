"""Comparing what a handler would get with what its caller gave, and closing the gap.

JSON cannot say which of a model's fields were left unset, or which zone a time is in. Those go
beside it as notes: a tree that follows the value, by field name, key or index.
"""

import dataclasses
import pickle
from collections import deque
from collections.abc import Iterator, Mapping, Set
from datetime import datetime, time
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import AliasChoices, BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

Notes = dict[str, Any]

_SCALARS = frozenset({str, int, float, bool, type(None)})
_SECRETS = (Secret, SecretBytes, SecretStr)
_SEQUENCES = (list, tuple, deque)
_DATA = (str, bytes, int, float, Mapping, Set, BaseModel, *_SEQUENCES)


class Changed(Exception):
    """A value would not arrive as it was given."""

    def __init__(self, reason: str, *path: object) -> None:
        super().__init__(reason)
        self.path = list(path)


def compare(given: Any, arrived: Any) -> Notes | None:
    """The notes that would make `arrived` the same as `given`. Raises Changed if none can."""
    kind = type(given)
    if isinstance(given, _SECRETS):
        raise Changed("values are stored in the clear, so pass the secret's name instead")
    if kind is not type(arrived):
        raise Changed(
            f"a {kind.__name__} would arrive as a {type(arrived).__name__}: "
            "give it an annotation under which its JSON can only be read one way"
        )
    if isinstance(given, Set):
        if given != arrived:
            raise Changed(_ALTERED)
        arrived_members = {member: member for member in arrived}
        for member in given:
            compare(member, arrived_members[member])
        return None
    if (parts := _parts(given)) is None:
        return _compare_whole(given, arrived)
    others = _parts(arrived) or {}
    if len(parts) != len(others):
        raise Changed(_ALTERED)
    inside = {}
    for place, ((name, part), (other_name, other)) in enumerate(
        zip(parts.items(), others.items(), strict=True)
    ):
        try:
            if not _same_scalar(name, other_name):
                compare(name, other_name)
            if not _same_scalar(part, other) and (notes := compare(part, other)):
                inside[_note_key(name, place)] = notes
        except Changed as change:
            change.path.insert(0, name)
            raise
    notes = {"in": inside} if inside else {}
    if isinstance(given, BaseModel):
        _compare_private(given, arrived)
        if lost := given.model_fields_set - arrived.model_fields_set:
            raise Changed("it would arrive unset", min(lost))
        if unset := arrived.model_fields_set - given.model_fields_set:
            notes["unset"] = sorted(unset)
    return notes or None


_ALTERED = "it would arrive with another value, as when a validator changes its own output"


def _same_scalar(one: Any, other: Any) -> bool:
    return type(one) in _SCALARS and type(one) is type(other) and one == other


def _compare_whole(given: Any, arrived: Any) -> Notes | None:
    if isinstance(given, datetime | time):
        if given.isoformat() != arrived.isoformat():
            raise Changed(_ALTERED)
        zone = given.tzinfo
        return {"zone": zone.key} if isinstance(zone, ZoneInfo) and zone.key else None
    if isinstance(given, Iterator) or (given == arrived) is True:
        return None
    try:  # an array compares by element, and a plain object by identity
        if pickle.dumps(given) == pickle.dumps(arrived):
            return None
    except (TypeError, AttributeError, pickle.PicklingError):
        pass
    raise Changed(_ALTERED)


def _compare_private(given: BaseModel, arrived: BaseModel) -> None:
    others = arrived.__pydantic_private__ or {}
    for name, value in (given.__pydantic_private__ or {}).items():
        # A lock or a client is rightly made anew.
        if isinstance(value, _DATA) and value != others.get(name):
            raise Changed("a private attribute is not stored", name)


def apply(value: Any, notes: Notes) -> Any:
    """The value, as the notes describe it. What they say of parts that it lacks is passed over."""
    if "zone" in notes and isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(ZoneInfo(notes["zone"]))
    if isinstance(value, BaseModel):
        value.model_fields_set.difference_update(notes.get("unset", ()))
    inside = notes.get("in", {})
    for place, (name, part) in enumerate((_parts(value) or {}).items() if inside else ()):
        if (own := inside.get(_note_key(name, place))) and (new := apply(part, own)) is not part:
            if isinstance(value, tuple):
                items = [*value[:name], new, *value[name + 1 :]]
                value = tuple.__new__(type(value), items)
            elif isinstance(value, dict | list | deque):
                value[name] = new
            else:
                object.__setattr__(value, name, new)
    return value


def _note_key(name: object, place: int) -> str:
    return name if type(name) is str else str(place)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, BaseModel):
        fields = {name: vars(value).get(name) for name in type(value).model_fields}
        return fields | (value.model_extra or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def check_nothing_dropped(given: Any, checked: Any) -> None:
    """Raise Changed where pydantic, in reading plain data, has silently lost some of it."""
    if given is checked:
        return
    if type(given) is int and type(checked) is float and given != checked:
        if abs(given) < 1e308 and float(given) == checked:
            raise Changed("it has too many digits for a float")
    elif isinstance(given, (Mapping, *_SEQUENCES)) and (others := _parts(checked)):
        for name, part in (_parts(given) or {}).items():
            if name not in others or part is others[name]:
                continue
            try:
                if isinstance(checked, BaseModel) and name not in checked.model_fields_set:
                    if _input_name(name, type(checked).model_fields.get(name)) != name:
                        raise Changed("the model would ignore it: give it under its alias")
                else:
                    check_nothing_dropped(part, others[name])
            except Changed as change:
                change.path.insert(0, name)
                raise


def as_input(value: Any, *, generated: bool = True) -> Any:
    """JSON from which a validator would make the value, whatever its serializers leave out.

    Without `generated`, it lacks what default factories have made.
    """
    if type(value) in _SCALARS:
        return value
    if isinstance(value, _SECRETS):
        return ""  # `compare` will refuse it, and name it
    if isinstance(value, RootModel):
        return as_input(value.root, generated=generated)
    if isinstance(value, Set):
        return sorted((as_input(member, generated=generated) for member in value), key=repr)
    if isinstance(value, _SEQUENCES):
        return [as_input(item, generated=generated) for item in value]
    if (parts := _parts(value)) is None:
        return to_jsonable_python(value)
    if isinstance(value, Mapping):
        written = {key: as_input(part, generated=generated) for key, part in parts.items()}
        return to_jsonable_python(written, inf_nan_mode="constants")
    fields = _fields(value)
    return {
        _input_name(name, fields.get(name)): as_input(part, generated=generated)
        for name, part in parts.items()
        if not _left_to_default(value, name, fields.get(name), generated)
    }


def _fields(value: Any) -> Mapping[str, FieldInfo]:
    if isinstance(value, BaseModel):
        return type(value).model_fields
    return getattr(type(value), "__pydantic_fields__", {})


def _left_to_default(owner: Any, name: str, field: FieldInfo | None, generated: bool) -> bool:
    if not (isinstance(owner, BaseModel) and field) or name in owner.model_fields_set:
        return False
    return not generated or (getattr(owner, name) == field.default) is True


def _input_name(name: str, field: FieldInfo | None) -> str:
    alias = field and field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return next((choice for choice in choices if isinstance(choice, str)), name)
