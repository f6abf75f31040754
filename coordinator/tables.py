"""The public views as SQLAlchemy Core tables: `from coordinator.tables import history`."""

import functools
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql as pg

from coordinator.db.schema.sources import DEFAULT_SCHEMA
from coordinator.db.schema.views import view_columns

__all__ = ["metadata"]

_TYPES: dict[str, sa.types.TypeEngine[Any]] = {
    "bigint": sa.BigInteger(),
    "boolean": sa.Boolean(),
    "date": sa.Date(),
    "double precision": sa.Double(),
    "integer": sa.Integer(),
    "interval": pg.INTERVAL(),
    "jsonb": pg.JSONB(),
    "numeric": sa.Numeric(),
    "text": sa.Text(),
    "timestamp with time zone": sa.DateTime(timezone=True),
    "uuid": sa.Uuid(),
}


@functools.cache
def metadata(schema: str = DEFAULT_SCHEMA, /) -> sa.MetaData:
    """Every view of the installation in `schema`, under the key `"schema.view"`."""
    views = sa.MetaData(schema=schema)
    for view, columns in view_columns().items():
        sa.Table(view, views, *(sa.Column(name, _type(kind)) for name, kind in columns.items()))
    return views


def __getattr__(view: str) -> sa.Table:
    if view not in view_columns():
        raise AttributeError(f"coordinator has no view {view!r}")
    return metadata().tables[f"{DEFAULT_SCHEMA}.{view}"]


def _type(name: str) -> sa.types.TypeEngine[Any]:
    return pg.ARRAY(_TYPES[name[:-2]]) if name.endswith("[]") else _TYPES[name]
