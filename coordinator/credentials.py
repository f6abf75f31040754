"""The environment for others' commands: this process's, less what opens a database or the service.

Whoever may enqueue in a workspace chooses such a command, and must gain no more than a slot by it.
"""

import contextlib
import os
import re
from pathlib import Path

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

_NAME = re.compile(
    r"""^PG | POSTGRES | (^|_)(DSN|CONNINFO)(_|$)
    | (^|_)(DB|DATABASE|SQL|MYSQL)_?(\w+_)?(PASS|PWD|SECRET|URL|URI)
    | ^COORDINATOR_(HOME$|\w+_TOKEN|UPSTREAM_KEY_)""",
    re.VERBOSE | re.IGNORECASE,
)
_VALUE = re.compile(
    r"""postg(res|resql|is)(\+\w+)?://
    | (?<![\w+.-])(?!https?:|socks)[a-z][\w+.-]*://[^\s/:@]*:[^\s/@]+@  # a password, not a proxy's
    | ^\s*(host|hostaddr|service)\s*= | \b(dbname|password|passfile|sslkey)\s*=
    | \bco_[a-z]{2,3}_[\w-]{40}""",
    re.VERBOSE | re.IGNORECASE,
)


def withheld_variables() -> list[str]:
    """Applications choose their own names for a DSN, so values are judged too."""
    passed = os.environ.get("COORDINATOR_PASS_ENV", "").replace(",", " ").split()
    found = {n: v for n, v in os.environ.items() if _NAME.search(n) or _VALUE.search(v)}
    passwords = {_password(name, value) for name, value in found.items()} - {""}
    return sorted(
        name
        for name, value in os.environ.items()
        if (name in found or value in passwords) and name not in passed
    )


def without_credentials() -> dict[str, str]:
    withheld = withheld_variables()
    environment = {name: value for name, value in os.environ.items() if name not in withheld}
    # With nothing set, our client would open the embedded database, and libpq the user's file.
    environment["COORDINATOR_EMBEDDED"] = "off"
    if os.access(os.path.expanduser(Path("~", ".pgpass")), os.R_OK):  # noqa: PTH111 (never raises)
        environment.setdefault("PGPASSFILE", f"{os.devnull}/none")
    return environment


def _password(name: str, value: str) -> str:
    if "PASSWORD" in name.upper():
        return value
    with contextlib.suppress(ProgrammingError, UnicodeError):
        return str(conninfo_to_dict(value).get("password", ""))
    return ""
