"""Reads the TOML files that users write, with an error that names the cause."""

import re
import tomllib
from typing import IO, Any

from coordinator.durations import check_decimal_point
from coordinator.errors import ConfigurationError

MAX_BYTES = 4 << 20
MAX_KEY_PARTS = 100

# tomllib takes memory as the square of a key's parts: a gigabyte for 32 kB of them.
_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[{{,])[ \t\[]*+(?:{_PART}\.){{{MAX_KEY_PARTS}}}", re.MULTILINE)


def read_toml(file: IO[bytes], name: object) -> dict[str, Any]:
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigurationError(f"{name} is over the limit of {MAX_BYTES:,} bytes")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigurationError(f"{name} is not UTF-8: save it in that encoding") from None
    if _LONG_KEY.search(text):
        raise ConfigurationError(f"{name} has a key of over {MAX_KEY_PARTS} parts")
    try:
        tables = tomllib.loads(text, parse_float=_Float)
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f"{name} is not TOML: {error}{_key_at(error, text)}") from None
    except ValueError:
        raise ConfigurationError(f"{name} has a number with too many digits") from None
    except RecursionError:
        raise ConfigurationError(f"{name} is nested too deeply") from None
    _convert_floats(tables, name)
    return tables


class _Float(str):
    """A number as it was typed."""


def _convert_floats(tables: dict[str, Any], name: object) -> None:
    """Refuse a setting such as 10.000, which TOML reads as ten. Users' own data is left to TOML."""
    todo: list[tuple[Any, str, bool]] = [(tables, "", False)]
    while todo:
        node, parent, is_data = todo.pop()
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(value, dict | list):
                todo.append(
                    (value, f"{parent}{key}."[-200:], is_data or key in ("args", "metadata"))
                )
            elif isinstance(value, _Float):
                try:
                    node[key] = float(value if is_data else check_decimal_point(value))
                except ValueError as error:
                    raise ConfigurationError(f"{name}: {parent}{key}: {error}") from None


def _key_at(error: Exception, text: str) -> str:
    """The key on the line that the parser stopped at. Its value may be a secret."""
    if not (place := re.search(r"\(at line (\d+), column \d+\)$", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    if re.match(r"\s*\[[\w.-]*[:/]", line):
        return '. A name with a colon or a slash needs quotes, as in [models."qwen3:8b"]'
    return f", at {key[1]}" if (key := re.match(r"\s*([\w.-]{1,80})\s*[=:]", line)) else ""
