"""The provisioner's TOML file. Every mistake is reported with its key."""

import difflib
import re
import shlex
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic import model_validator as validator

from coordinator.durations import parse_seconds
from coordinator.errors import ConfigurationError
from coordinator.runners.dto import LONGEST_BOOT
from coordinator.tomlfile import read_toml

MACHINE_PLACEHOLDERS = ("name", "prefix", "template", "labels")
_OUR_VARIABLES = {
    f"COORDINATOR_{name}"
    for name in ("URL", "BOOTSTRAP_TOKEN", "LABELS", "IDLE_TIMEOUT", "MACHINE", "PROVIDER")
}


def _matching(pattern: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text[:80]!r} must be {rule}")
        return text

    return AfterValidator(check)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _split_labels(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _split_command(value: Any) -> Any:
    # Text pasted from a web page may have no-break spaces.
    return shlex.split(value.replace("\xa0", " ")) if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, int | float) else value


def _not_too_long(seconds: float) -> float:
    if seconds > LONGEST_BOOT:
        raise ValueError(f"the limit is {LONGEST_BOOT // 86400} days")
    return seconds


# Two hyphens separate the parts of a machine's name.
Name = Annotated[
    str,
    _matching(
        r"(?=.{1,24}$)[A-Za-z0-9]+([-_.][A-Za-z0-9]+)*",
        "up to 24 letters and digits, with single hyphens, dots or underscores between them",
    ),
]
Label = Annotated[
    str,
    BeforeValidator(_lower),
    _matching(r"[a-z0-9][a-z0-9._-]{0,127}", "up to 128 letters, digits, dots, - and _"),
]
Text = Annotated[str, BeforeValidator(_as_text), _matching(r"[^\0]*", "free of NUL characters")]
Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "letters, digits and underscores")]
Argv = Annotated[list[Text], BeforeValidator(_split_command), Field(min_length=1)]
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0)]
Count = Annotated[int, Field(ge=0, le=5000, strict=True)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Template(_Table):
    labels: Annotated[
        list[Label], BeforeValidator(_split_labels), Field(min_length=1, max_length=20)
    ]
    maximum: Count
    warm: Count = 0
    cost: Annotated[float, Field(ge=0, strict=True)] = 0
    idle_timeout: Seconds = 30
    boot_timeout: Annotated[Seconds, AfterValidator(_not_too_long)] = 300
    runner: Annotated[list[Text], BeforeValidator(_split_command)] = []
    env: dict[Variable, Text] = {}
    vars: dict[Variable, Text] = {}

    @validator(mode="after")
    def _warm_fits(self) -> Self:
        if self.warm > self.maximum:
            raise ValueError(f"warm is {self.warm}, above its maximum of {self.maximum}")
        return self


class Provider(_Table):
    kind: Annotated[Literal["local", "command"], BeforeValidator(_lower)] = "local"
    start: Argv | None = None
    list: Argv | None = None
    stop: Argv | None = None
    interval: Seconds | None = None
    timeout: Seconds = 120
    list_delay: Seconds = 10
    stop_grace: Seconds = 30
    parallel: Annotated[int, Field(ge=1, le=1000, strict=True)] = 8


class Config(_Table):
    url: Text | None = None
    runner_url: Text | None = None
    name: Name | None = None
    state_dir: Text | None = None
    reservation_ttl: Annotated[Seconds, Field(ge=1, le=600)] = 120
    provider: Provider = Provider()
    templates: Annotated[dict[Name, Template], Field(min_length=1, max_length=1000)]


def load(path: Path) -> Config:
    with path.open("rb") as file:
        tables = read_toml(file, path)
    try:
        config = Config.model_validate(tables)
    except ValidationError as error:
        # A misspelt key also counts as a missing one, and the misspelling says more.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise ConfigurationError(f"{path}: {_explain(first)}") from None
    for fault in _faults(config):
        raise ConfigurationError(f"{path}: {fault}")
    return config


def _explain(error: Any) -> str:
    path = [part for part in error["loc"] if part != "[key]"]
    key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path).removeprefix(".")
    if error["type"] == "missing":
        return f"{key} is missing"
    if error["type"] == "extra_forbidden":
        known = list({1: Config, 2: Provider, 3: Template}[len(path)].model_fields)  # type: ignore[attr-defined]
        if close := difflib.get_close_matches(path[-1].lower(), known, 1, 0.55):
            return f"{key} is not a setting: did you mean {close[0]}?"
        return f"{key} is not a setting; there are {', '.join(known)}"
    if error["type"] in ("dict_type", "model_type"):
        return f"{key} must be a table, such as [{key}{'.small' if key == 'templates' else ''}]"
    return f"{key}: {error['msg'].removeprefix('Value error, ').removeprefix('Input ')}"


def _faults(config: Config) -> Iterator[str]:
    provider = config.provider
    if (total := sum(template.maximum for template in config.templates.values())) > 5000:
        yield f"templates: the maximums add up to {total:,}; the limit is 5,000"
    for key, template in config.templates.items():
        for name in template.vars.keys() & {*MACHINE_PLACEHOLDERS, "runner"}:
            yield f"templates.{key}.vars.{name}: the provisioner sets this one itself"
        for name in template.env.keys() & _OUR_VARIABLES:
            yield f"templates.{key}.env.{name}: the provisioner sets this one itself"
        if provider.kind == "local" and not (template.runner or provider.start):
            yield f'templates.{key}.runner is missing: give arguments such as ["myapp.tasks:co"]'
    for action in ("start", "list", "stop"):
        argv = getattr(provider, action)
        if provider.kind == "command" and not argv:
            yield f"provider.{action} is missing"
        if provider.kind == "local" and argv and action != "start":
            yield f'provider.{action} needs provider.kind = "command"'
        yield from _placeholder_faults(config, action, argv or [])
    if provider.kind == "local":
        for name in provider.model_fields_set & {"timeout", "list_delay"}:
            yield f'provider.{name} needs provider.kind = "command"'
    for key, template in config.templates.items():
        for name in template.vars.keys() - _placeholders(provider):
            yield f"templates.{key}.vars.{name} has no effect: provider.start has no {{{name}}}"


def doubts(config: Config) -> Iterator[str]:
    """What is probably a mistake, and yet can be meant."""
    provider = config.provider
    for key, template in config.templates.items():
        if provider.start and template.runner and "runner" not in _placeholders(provider):
            yield f"templates.{key}.runner goes nowhere, since provider.start has no {{runner}}"
    if provider.stop and len(provider.stop) > 1 and "{name}" not in " ".join(provider.stop):
        yield "provider.stop has no {name}, so it cannot tell which machine to stop"
    for action in ("start", "list", "stop"):
        for sign in {"|", "&&", "||", ">"}.intersection(getattr(provider, action) or ()):
            yield f"provider.{action} gets {sign} as an argument, since no shell runs it: use sh -c"


def _placeholders(provider: Provider) -> set[str | None]:
    return {field[1] for word in provider.start or () for field in string.Formatter().parse(word)}


def _placeholder_faults(config: Config, action: str, argv: list[str]) -> Iterator[str]:
    for argument in argv:
        try:
            fields = [field[1:] for field in string.Formatter().parse(argument)]
        except ValueError:
            fields = [("", "", None)]
        for name, form, conversion in fields:
            if name is None:
                continue
            if form or conversion or not name.isidentifier():
                yield f"provider.{action}: write a brace in {argument!r} twice, or as in {{name}}"
            elif action != "start":
                if name not in (allowed := ("prefix",) if action == "list" else ("prefix", "name")):
                    yield f"provider.{action} knows only {' and '.join(allowed)}, not {{{name}}}"
            elif name not in (*MACHINE_PLACEHOLDERS, "runner"):
                for key, template in config.templates.items():
                    if name not in template.vars:
                        yield f"templates.{key}.vars.{name} is missing: provider.start uses it"
