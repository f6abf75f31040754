"""Lets a web framework choose the database of the clients that were given none."""

import weakref
from collections.abc import Callable
from typing import Any

Adopt = Callable[[Any, str | None, str | None], None]
"""Takes a client, and the schema and the `listen_dsn` that it was given."""

_adopt: list[Adopt] = []
_made_earlier: "weakref.WeakKeyDictionary[Any, tuple[str | None, str | None]]"
_made_earlier = weakref.WeakKeyDictionary()


def offer(client: Any, schema: str | None, listen_dsn: str | None) -> None:
    if _adopt:
        _adopt[0](client, schema, listen_dsn)
    else:
        _made_earlier[client] = schema, listen_dsn


def adopt_all(adopt: Adopt) -> None:
    """Those that exist, and those that are made from now on."""
    _adopt[:] = [adopt]
    for client, given in list(_made_earlier.items()):
        adopt(client, *given)
    _made_earlier.clear()
