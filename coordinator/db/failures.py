"""Database errors as the library's own, by SQLSTATE and never by message."""

from coordinator import errors

# The session cannot go on, or sits on a server that is no longer the primary (25006), or holds
# a prepared statement that an upgrade or a pooler has outdated (0A000, 26000, 42P05).
_NEEDS_NEW_CONNECTION = ("08", "57P", "25006", "53300", "0A000", "26000", "42P05")
# A call gave up waiting for a table, as while an upgrade holds it, and changed nothing.
LOCK_NOT_AVAILABLE = "55P03"
# PostgreSQL's answer when an upgrade alters a table that a statement is waiting to be planned on.
INTERNAL_ERROR = "XX000"
_LOST_A_RACE = ("40001", "40P01")
_MISSING_OBJECT = ("3F000", "42883", "42P01", "42703")


def needs_new_connection(sqlstate: str | None) -> bool:
    return sqlstate is None or sqlstate.startswith(_NEEDS_NEW_CONNECTION)


def lost_a_race(sqlstate: str | None) -> bool:
    return sqlstate in _LOST_A_RACE


def describe(error: BaseException) -> str:
    """The error in one line, without the statement or the server's context."""
    primary = getattr(getattr(error, "diag", None), "message_primary", None)
    lines = str(primary or error).strip().splitlines()
    return " ".join(lines[0].split()) if lines else type(error).__name__


def translate(sqlstate: str, message: str, schema: str) -> errors.CoordinatorError:
    if known := errors._BY_SQLSTATE.get(sqlstate):
        return known(message)
    if sqlstate.startswith("22") or sqlstate == "23514":
        return errors.InvalidArgument(message)
    if sqlstate.startswith("54"):
        return errors.TooLarge(message)
    if sqlstate in _MISSING_OBJECT:
        return errors.SchemaError(
            f"{message}: if the schema {schema!r} is missing or older than this library,"
            " run `coordinator db upgrade`"
        )
    return errors.DatabaseError(f"{message} (SQLSTATE {sqlstate})")


def is_ours(sqlstate: str) -> bool:
    """Whether the error speaks of our call, as opposed to the caller's transaction."""
    return sqlstate.startswith(("CO", "22", "3F", "42", "54"))
