"""What can be told of a shell line before it runs."""

import re
import subprocess

# What the shell takes literally, and comments. Quotes inside a quoted $(...) are beyond this.
_LITERAL = re.compile(r"""\\.|'[^']*+'|"(?:\\.|[^"\\])*+"|(?<![^\s;&|])(\#.*)""")
_GOES_ON = re.compile(r"""['"`]|(?:&&|[|({]|\b(?:do|then|else|in))$""")
_HERE_DOCUMENT = re.compile(r"(?<!<)<<(?!<)")


def why_unfinished(line: str) -> str | None:
    """Why the command goes on in the next line, if it does."""
    line = line.rstrip()  # a blank after a backslash is a slip, and cannot be seen
    bare = _bare(line)
    if bare.endswith("\\"):
        return "it ends in a backslash"
    if _HERE_DOCUMENT.search(bare) and _is_plain(line):
        return "it starts a here-document"
    # The shell has the last word, but asking it about every line would be slow.
    if _GOES_ON.search(bare) and not _parses(line):
        return "it leaves a quote or a command open"
    return None


def redirects_as_bash(line: str) -> bool:
    """Whether it has `&>`, which sends a command to the background in a POSIX shell."""
    return re.search(r"(?<!&)&>", _bare(line)) is not None


def _bare(line: str) -> str:
    return _LITERAL.sub(lambda found: "" if found[1] else "_", line).rstrip()


def _is_plain(line: str) -> bool:
    return "((" not in line and not re.search(r'"[^"]*(\$[({]|`)', line.partition("<<")[0])


def _parses(line: str) -> bool:
    return subprocess.call(["/bin/sh", "-n", "-c", "--", line], stderr=subprocess.DEVNULL) == 0
