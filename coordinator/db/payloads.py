"""Arguments and results on their way through jsonb, which would sort their keys.

Those that it could change travel as text in an envelope: see sql/base/envelopes.sql.
"""

from collections.abc import Mapping
from json.encoder import encode_basestring
from typing import Any, NamedTuple

from coordinator.db.jsontext import Json, decode, encode
from coordinator.errors import InvalidArgument

ENVELOPE_KEY = "coordinator:json"


class Encoded(NamedTuple):
    """A job's arguments, with notes for its worker on what JSON cannot say of them."""

    text: Json
    notes: Json | None = None

    @property
    def stored(self) -> Json:
        return enclose(self.text, self.notes)


def encode_arguments(args: object, what: str) -> Encoded:
    if isinstance(args, Encoded):
        return args
    if not isinstance(args, Mapping):
        raise InvalidArgument(f"{what} must be a dict, not {type(args).__name__}")
    return Encoded(encode(args if type(args) is dict else dict(args), what))


def stored_result(value: object, what: str = "the result") -> Json | None:
    return None if value is None else enclose(encode(value, what))


def needs_envelope(text: str) -> bool:
    """Errs towards yes. A second key of any object follows a comma."""
    return ', "' in text or "-0.0" in text or ENVELOPE_KEY in text


def enclose(text: str, notes: str | None = None) -> Json:
    if not (notes or needs_envelope(text)):
        return Json(text)
    rest = f', "notes": {notes}' if notes else ""
    return Json(f'{{"{ENVELOPE_KEY}": {encode_basestring(text)}{rest}}}')


def restore_payload(reply: dict[str, Any], name: str) -> dict[str, Any]:
    """Replace a payload in a jsonb reply by its text's value, if the reply has that too."""
    if (text := reply.pop(f"{name}_text", None)) is not None:
        reply[name] = decode(text)
    return reply
