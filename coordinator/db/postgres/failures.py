"""Database errors as the library's own, by SQLSTATE and never by message."""

from coordinator import errors

_MISSING_OBJECT = ("3F000", "42883", "42P01", "42703")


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


def is_about_our_call(sqlstate: str) -> bool:
    """Whether the error speaks of our call, as opposed to the caller's transaction."""
    return sqlstate.startswith(("CO", "22", "3F", "42", "54"))
