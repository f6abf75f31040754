"""The runner protocol's scalar types. They are stricter than pydantic's own, as its clients are."""

import re
import unicodedata
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

T = TypeVar("T")

MAX_SAFE_INTEGER = 2**53 - 1

UUID_PATTERN = (
    "^([0-9a-fA-F]{8}-[0-9a-fA-F]{4}-[1-8][0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}"
    "|00000000-0000-0000-0000-000000000000|ffffffff-ffff-ffff-ffff-ffffffffffff)$"
)
_TIME = (
    "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
    r"T([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?Z$"
)


class Open(BaseModel):
    """Drops unknown keys. Dump with `exclude_unset`, since an omitted key may not become null."""

    model_config = ConfigDict(strict=True)


class Closed(Open):
    """Refuses unknown keys."""

    model_config = ConfigDict(extra="forbid")


class _NotNull:
    def __get_pydantic_core_schema__(self, source: Any, build: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_before_validator_function(self._check, build(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, build: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        described = build(schema)
        return dict(described["anyOf"][0]) if "anyOf" in described else described

    @staticmethod
    def _check(value: object) -> object:
        if value is None:
            raise ValueError("may be left out, but may not be null")
        return value


class Length:
    """Bounds a string in UTF-16 code units, as JavaScript counts."""

    def __init__(self, most: int) -> None:
        self._most = most

    def __get_pydantic_core_schema__(self, source: Any, build: GetCoreSchemaHandler) -> CoreSchema:
        bounded = core_schema.str_schema(min_length=1, max_length=self._most, strict=True)
        return core_schema.no_info_after_validator_function(self._check, bounded)

    def _check(self, text: str) -> str:
        if len(text.encode("utf-16-le")) > 2 * self._most:
            raise ValueError(f"should have at most {self._most} UTF-16 code units")
        return text


class _Distinct:
    def __get_pydantic_core_schema__(self, source: Any, build: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, build(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, build: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return build(schema) | {"uniqueItems": True}

    @staticmethod
    def _check(items: list[str]) -> list[str]:
        if len(set(items)) < len(items):
            raise ValueError("should not repeat an item")
        return items


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _number_in_text(value: object) -> object:
    return _whole(float(value)) if isinstance(value, str) else value


def _real_time(text: str) -> str:
    text = re.sub(r"(\.\d{6})\d+", r"\1", text)  # all that PostgreSQL keeps
    datetime.fromisoformat(text)
    return text


def _readable(text: str) -> str:
    if text.isspace() or any(unicodedata.category(letter) in ("Cc", "Cf") for letter in text):
        raise ValueError("should not be blank, or hold control or format characters")
    return text


def _boolean(value: object) -> object:
    if value == 1 and value is not True:
        raise ValueError("should be true")
    return value


def whole_number(least: int, most: int = MAX_SAFE_INTEGER) -> Any:
    return Field(ge=least, le=most)


DISTINCT = _Distinct()
WHOLE = BeforeValidator(_whole)
"""Lets 1.0 pass as an integer."""
FROM_TEXT = BeforeValidator(_number_in_text)
"""For a number in a query string."""

Omittable = Annotated[T | None, _NotNull()]
Count = Annotated[int, whole_number(0), WHOLE]
Positive = Annotated[int, whole_number(1), WHOLE]
OnlyTrue = Annotated[Literal[True], BeforeValidator(_boolean)]
Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Length(255)]
ShortName = Annotated[str, Length(64)]
Reason = Annotated[str, Length(512), AfterValidator(_readable)]
Uuid = Annotated[str, Field(pattern=UUID_PATTERN)]
Time = Annotated[str, Field(pattern=_TIME), AfterValidator(_real_time)]
Label = Annotated[str, Field(pattern="^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=128)]
Labels = Annotated[list[Label], Field(min_length=1, max_length=20)]
InstanceState = Literal["starting", "running", "stopping", "stopped", "failed", "terminated"]
