"""Types that JSON is apt to get wrong, and a description of a value that misses no difference."""

import dataclasses
import enum
import uuid
from datetime import datetime, time
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import AfterValidator, AliasChoices, BaseModel, Field


class Colour(enum.Enum):
    RED = "red"
    BLUE = 2


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Kitten(Cat):
    weeks: int = 3


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"


class Bird(BaseModel):
    kind: Literal["bird"] = "bird"


class Patch(BaseModel):
    title: str | None = None
    tags: list[str] = []
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


class Loose(BaseModel, extra="allow"):
    count: int = None  # a default that would not pass its own validation


class Aliased(BaseModel):
    dry_run: bool = Field(False, validation_alias="dryRun")
    force: bool = Field(False, serialization_alias="Force")
    quiet: bool = Field(False, validation_alias=AliasChoices("q", "silent"))


class Masked(BaseModel):
    card: str
    note: str = Field("", exclude=True)

    @pydantic.field_serializer("card")
    def last_digits(self, card):
        return card[-4:]


Doubled = Annotated[int, AfterValidator(lambda n: 2 * n)]


class Price(BaseModel):
    cents: Doubled


class Login(BaseModel):
    password: pydantic.SecretStr

    @pydantic.field_serializer("password")
    def reveal(self, password):
        return password.get_secret_value()


class Session(BaseModel):
    _user: str = ""


@dataclasses.dataclass(frozen=True)
class Meeting:
    at: datetime
    extra: Any = None


class Point(NamedTuple):
    x: float
    at: datetime | None


def exactly(value):
    kind = type(value)
    if isinstance(value, BaseModel):
        return kind, sorted(value.model_fields_set), [(k, exactly(v)) for k, v in value]
    if dataclasses.is_dataclass(value):
        return kind, exactly(vars(value))
    if isinstance(value, dict):
        return kind, [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return kind, sorted(map(repr, map(exactly, value)))
    if isinstance(value, list | tuple):
        return kind, [exactly(item) for item in value]
    if isinstance(value, datetime | time):
        return kind, value.isoformat(), getattr(value.tzinfo, "key", None)
    return kind, repr(value)
