"""Models' names, which match as in Ollama."""

import re


def model_key(name: str) -> str:
    """One spelling for all that count as the same name. It is SQL's `_model_key`."""
    name = re.sub("[A-Z]+", lambda letters: letters[0].lower(), name)
    return name.removeprefix("registry.ollama.ai/").removeprefix("library/").removesuffix(":latest")
