"""What each process saw: a file of JSON lines, written unbuffered so that SIGKILL loses none.

Times are `time.monotonic()`, which all processes of a machine share and no skew touches.
"""

import functools
import json
import os
import time
from pathlib import Path

FOLDER = "CHAOS_FOLDER"
ACTOR = "CHAOS_ACTOR"


@functools.cache
def _file():
    name = f"{os.environ[ACTOR]}.{os.getpid()}.jsonl"
    return os.open(Path(os.environ[FOLDER], name), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)


def note(kind, **facts):
    os.write(_file(), f"{json.dumps({'kind': kind, 'at': time.monotonic(), **facts})}\n".encode())


def read(folder, actors="*"):
    for path in sorted(folder.glob(f"{actors}.jsonl")):
        with path.open() as lines:
            for line in lines:
                if line.endswith("\n"):  # or else its writer was killed part of the way through
                    yield json.loads(line) | {"actor": path.stem}


def noted(folder, kinds, **facts):
    """A worker's first note of one of these kinds that has these facts."""
    notes = read(folder, "worker-*")
    return next((n for n in notes if n["kind"] in kinds and facts.items() <= n.items()), None)
