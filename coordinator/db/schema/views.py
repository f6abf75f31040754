"""The public views' columns and types. `make reference` writes views.json from the database."""

import functools
import json
from pathlib import Path


@functools.cache
def view_columns() -> dict[str, dict[str, str]]:
    columns: dict[str, dict[str, str]] = json.loads(
        Path(__file__).with_suffix(".json").read_bytes()
    )
    return columns
