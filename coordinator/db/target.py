"""Which database and schema to use: the argument, else the environment, else the default."""

import os
import re
import sys
import threading

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from coordinator.db.schema.sources import DEFAULT_SCHEMA
from coordinator.errors import ConfigurationError

_MAX_NAME_BYTES = 63
_BOOLEANS = {
    **dict.fromkeys(("", "on", "true", "yes", "1"), True),
    **dict.fromkeys(("off", "false", "no", "0"), False),
}
_notice_given = threading.Lock()  # taken once and never released


def resolve_schema(schema: str | None) -> str:
    """Return the schema's name exactly as PostgreSQL stores it, without quotes."""
    name = schema or os.environ.get("COORDINATOR_SCHEMA") or DEFAULT_SCHEMA
    if not name.isprintable():
        raise ConfigurationError(f"the schema name {name!r} has a character that is not printable")
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise ConfigurationError(f"the schema name {name!r} is over {_MAX_NAME_BYTES} bytes long")
    if name.startswith("pg_") or name in ("information_schema", "$user"):
        raise ConfigurationError(f"the schema name {name!r} is reserved by PostgreSQL")
    return name


def resolve_dsn(dsn: str | None, schema: str) -> str:
    """Return the DSN to connect to. Blocks while it starts or migrates the embedded database."""
    if configured := configured_dsn(dsn):
        return configured
    from coordinator.db.embedded import ensure_current

    return ensure_current(start_embedded(), schema)


def service_url(dsn: str | None) -> str | None:
    """Return the user's choice if it is not a database, but the URL of `coordinator serve`."""
    text = (dsn or os.environ.get("COORDINATOR_DSN") or "").strip()
    return text if text.lower().startswith(("http://", "https://")) else None


def configured_dsn(dsn: str | None) -> str | None:
    """Return the DSN that the user chose, checked for form, or None for the embedded database."""
    text = (dsn or os.environ.get("COORDINATOR_DSN") or "").strip()
    if not text:
        return None
    if service_url(text):
        raise ConfigurationError("this needs the database's own DSN, and not the service's URL")
    # Applications often have SQLAlchemy's spelling at hand, which libpq does not know.
    text = re.sub(r"^postgresql\+\w+://", "postgresql://", text)
    if not _is_well_formed(text):
        # libpq's own complaint quotes the text, and with it the password.
        raise ConfigurationError(
            "the DSN is not valid: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with "
            "special characters percent-encoded, or 'host=HOST dbname=DATABASE user=USER'"
        )
    return text


def start_embedded() -> str:
    """Start the embedded server unless it is up or forbidden, and return its DSN."""
    switch = os.environ.get("COORDINATOR_EMBEDDED", "")
    allowed = _BOOLEANS.get(switch.strip().lower())
    if allowed is None:
        raise ConfigurationError(f"COORDINATOR_EMBEDDED must be on or off, not {switch!r}")
    if not allowed:
        raise ConfigurationError(
            f"no database is set, and COORDINATOR_EMBEDDED={switch} forbids the embedded one: "
            "set COORDINATOR_DSN"
        )
    from coordinator.db.embedded import Cluster

    cluster = Cluster()
    cluster.start()
    if _notice_given.acquire(blocking=False):
        sys.stderr.write(
            f"coordinator: using the embedded database in {cluster.base}; "
            "set COORDINATOR_DSN to share one between hosts\n"
        )
    return cluster.dsn


def _is_well_formed(dsn: str) -> bool:
    try:
        parts = conninfo_to_dict(dsn)
    except (ProgrammingError, UnicodeError):
        return False
    # A bare @ or / in a URL's password spills the rest of it into the host, port or database,
    # which connection errors quote.
    hosts = str(parts.get("host", "")).split(",")
    return (
        not any("@" in host[1:] and not host.startswith("/") for host in hosts)
        and re.fullmatch(r"[\d,]*", str(parts.get("port", ""))) is not None
        and re.match(r"postgres(ql)?://[^/]*/[^?]*@", dsn) is None
    )
