"""Log records quote users' text, which must not control a terminal or pass for another record.

The library's loggers escape a record before any handler sees it, so this holds under every
set-up of logging, and under none.
"""

import logging
import re

# A logger's filter does not see the records of the loggers below it, so each is named.
LOGGERS = (
    "coordinator",
    "coordinator.host",
    "coordinator.provisioner",
    "coordinator.runner",
    "coordinator.worker",
)

# Control characters, line separators, direction overrides, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_INDENT = "    "


def printable(text: str) -> str:
    """The text on one line, with whatever a terminal would obey spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_output(text: str) -> str:
    """`printable`, but with the line ends, tabs and carriage returns that programs print."""
    return _UNPRINTABLE.sub(
        lambda found: found[0] if found[0] in "\n\r\t" else printable(found[0]), text
    )


def printable_lines(text: str) -> str:
    """`printable`, but lines after the first are kept, and indented unless they already are."""
    lines = text.split("\n")
    indented = all(line.startswith(_INDENT) for line in lines[1:])
    return ("\n" if indented else f"\n{_INDENT}").join(map(printable, lines))


def _escape(record: logging.LogRecord) -> bool:
    """Keeps the template and `exc_info`, by which error trackers group what they are sent."""
    record.msg = printable_lines(str(record.msg))
    if isinstance(record.args, tuple):
        record.args = tuple(map(_escaped_argument, record.args))
    if record.exc_info:  # a formatter prints `exc_text` in place of its own rendering
        trace = logging.Formatter().formatException(record.exc_info)
        record.exc_text = printable_lines(f"\n{trace}")[1:]
    return True


def _escaped_argument(value: object) -> object:
    try:
        text = str(value)
    except Exception:
        return value  # logging reports that, and does not raise it into the caller
    return value if (escaped := printable_lines(text)) == text else escaped


def escape_records() -> None:
    for name in LOGGERS:
        logging.getLogger(name).addFilter(_escape)
