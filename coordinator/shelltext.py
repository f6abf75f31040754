"""What can be told of a shell line before it runs."""

import re
import subprocess

# What the shell takes literally, and comments. Quotes inside a quoted $(...) are beyond this.
_LITERAL = re.compile(r"""\\.|'[^']*+'|"(?:\\.|[^"\\])*+"|(?<![^\s;&|])(\#.*)""")
_MAY_CONTINUE = re.compile(r"""['"`]|(?:&&|[|({]|\b(?:do|then|else|in))$""")
_HERE_DOCUMENT = re.compile(r"(?<!<)<<(?!<)")


def why_unfinished(line: str) -> str | None:
    """Why the command goes on in the next line, if it does."""
    line = line.rstrip()  # a blank after a backslash is a typo, and cannot be seen
    bare = _without_literals(line)
    if bare.endswith("\\"):
        return "it ends in a backslash"
    if _HERE_DOCUMENT.search(bare) and _lacks_expansions(line):
        return "it starts a here-document"
    # Only the shell can be sure, but asking it about every line would be slow.
    if _MAY_CONTINUE.search(bare) and not _parses(line):
        return "it leaves a quote or a command open"
    return None


def uses_bash_redirect(line: str) -> bool:
    """Whether it has `&>`, which sends a command to the background in a POSIX shell."""
    return re.search(r"(?<!&)&>", _without_literals(line)) is not None


def _without_literals(line: str) -> str:
    return _LITERAL.sub(lambda found: "" if found[1] else "_", line).rstrip()


def _lacks_expansions(line: str) -> bool:
    return "((" not in line and not re.search(r'"[^"]*(\$[({]|`)', line.partition("<<")[0])


def _parses(line: str) -> bool:
    return subprocess.call(["/bin/sh", "-n", "-c", "--", line], stderr=subprocess.DEVNULL) == 0
