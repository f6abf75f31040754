"""Our parsers, given damaged examples: each gives a sane value, or a short refusal of its own."""

import io
import json
import math
import random
import re
import tempfile
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from pathlib import Path

import psycopg
import pytest
from psycopg.types.json import Jsonb

from coordinator import (
    ConfigurationError,
    Coordinator,
    CoordinatorError,
    InvalidArgument,
    UnknownResource,
)
from coordinator.cli import apply
from coordinator.cli.batch.lines import spool_lines
from coordinator.durations import parse_seconds
from coordinator.residency.config import read_settings
from coordinator.runners.provisioner.config import load
from coordinator.tomlfile import read_toml
from tests.promises.caps import capped
from tests.support import pooling
from tests.support.server import database

ROOT = Path(__file__).parents[2]
NOW = datetime(2031, 3, 1, tzinfo=UTC)
PIECES = [
    *"0123456789.,;:-+*/#%=_ \t\r\n\"'\\[]{}eEkmlµ٣²İ\xa0\ufeff\u2028🙂",
    *["inf", "nan", "-0", "1e999", "9" * 19, "9" * 400, "0" * 40, "." * 40, "1s" * 45, " " * 300],
]
VALUES = [
    *[
        "0",
        "-1",
        "1.5",
        "inf",
        "nan",
        "1e308",
        "9" * 30,
        "9" * 5000,
        "true",
        "2031-03-01",
        "03:00:00",
    ],
    *[
        '""',
        '"x"',
        '"\\u0000"',
        '"{"',
        '"\'"',
        f'"{"9" * 400}%"',
        "[]",
        "[[]]",
        "[1]",
        "{}",
        "{a = 1}",
    ],
]


@pytest.fixture(params=[400, pytest.param(1000, marks=pytest.mark.slow)])
def damage(request):
    def damage(examples, share=1):
        rng = random.Random(request.param)
        yield from examples
        for _ in range(int(request.param * share)):
            text = rng.choice(examples)
            for _ in range(rng.randint(1, 3)):
                start = rng.randint(0, len(text))
                end = min(start + rng.choice([0, 0, 1, 1, 2, 5]), len(text))
                piece = rng.choice(
                    [rng.choice(PIECES), "", text[start:end] * 2, rng.choice(examples)]
                )
                if "=" in text and rng.random() < 0.5:
                    value = rng.choice([*re.finditer(r"(?<==).*", text)])
                    (start, end), piece = value.span(), rng.choice(VALUES)
                text = text[:start] + piece + text[end:]
            yield text

    return damage


@pytest.fixture(scope="module")
def shared(server_dsn, template):
    with (
        database(server_dsn, template, direct=True) as dsn,
        pooling.connect(dsn, autocommit=True, options="-c search_path=coordinator") as conn,
    ):
        yield dsn, conn


@pytest.fixture
def ask(shared):
    return lambda query, *values: shared[1].execute(f"select {query}", values).fetchone()[0]


def readings(parse, texts, refusal):
    """The texts that were read, with their values. Some must be, and some must not."""
    read, refused = [], 0
    with capped():
        for text in texts:
            try:
                value = parse(text)
            except Exception as error:
                ours = isinstance(error, refusal) and len(str(error).partition("\n")[0]) < 1000
                if isinstance(error, psycopg.Error):
                    ours &= "function _refuse(" in error.diag.context
                if not ours:
                    raise AssertionError(f"reading {text[:2000]!r}") from error
                value = None
            refused += value is None
            read += [(text, value)] * (value is not None)
    assert len(read) > 5 and refused > 5
    return read


def test_durations(damage):
    texts = damage(["90", "1.5s", "250ms", "10 min", "1h30m", "2 weeks", ".5d"])
    for _, seconds in readings(parse_seconds, texts, ValueError):
        assert 0 <= seconds <= 36_500 * 86400
    with capped(seconds=1), pytest.raises(ValueError, match="at most"):
        parse_seconds("1" * 10**6 + "!")


def test_sizes(damage, ask):
    def parse(text):
        return ask("_bytes(%s)", Jsonb(text))

    for text, size in readings(parse, damage(["20GB", "1.5 GiB", "512mb", "1024", "3k"]), ()):
        number, unit = re.fullmatch(r"\s*([\d.]+)\s*(\w*?)b?\s*", text.lower()).groups()
        factor = (1024 if "i" in unit else 1000) ** ("kmgt".find(unit[:1] or "?") + 1)
        assert size == pytest.approx(float(number) * factor, abs=1), text


def test_keep_alives(damage, ask):
    def parse(text):
        return ask("_keep_alive(%s)", Jsonb(text))

    for text, seconds in readings(parse, damage(["300", "5m", "1h30m", "-1", "1.5s", "9µs"]), ()):
        assert seconds >= 0
        plain = re.fullmatch(r"(?!\d+\.\d{3})([\d.]+h)?([\d.]+m)?([\d.]+s)?", text)
        if plain and len(text) < 20 and math.isfinite(seconds):
            assert seconds == pytest.approx(parse_seconds(text), abs=1e-8), text


def test_rates(damage, ask):
    def parse(text):
        return ask("to_json(_parse_rate(%s, null))", text)

    examples = ["60/min", "10/5s burst 2", "1.5m tokens per day", "500 rpm; 90,000 tokens/min"]
    for text, rules in readings(parse, damage(examples), psycopg.Error):
        assert all(min(rule["amount"], rule["seconds"], rule["burst"]) > 0 for rule in rules)
        shown = parse("\n".join(rule["label"] for rule in rules))  # a label can be typed back
        assert [(r["key"], r["amount"]) for r in shown] == [
            (r["key"], r["amount"]) for r in rules
        ], text


def test_cron_lines(damage, ask):
    def parse(text):
        return ask("_cron_next(_parse_cron(%s), 'UTC', %s)", text, NOW)

    examples = ["*/5 * * * *", "30 2 1,l jan-jun *", "0 9-17/2 * * mon#2", "@daily", "1 2 3 * * 5l"]
    assert all(time > NOW for _, time in readings(parse, damage(examples), psycopg.Error))


def test_retry_after(damage, ask):
    def parse(text):
        return ask("_retry_after(%s, %s)", text, NOW)

    later = NOW + timedelta(minutes=2)
    examples = [
        "120",
        "1.2e2",
        format_datetime(later, usegmt=True),
        later.isoformat(),
        later.ctime(),
    ]
    examples.append("Saturday, 01-Mar-31 00:02:00 GMT")
    assert {parse(text) for text in examples} == {later}
    for _, time in readings(parse, damage(examples), ()):
        assert NOW <= time <= NOW + timedelta(days=1)


def test_batch_files(damage, tmp_path):
    def parse(text):
        data = text.encode().replace(b"k", b"\0").replace(b"%", b"\xff")
        (tmp_path / "batch").write_bytes(data)
        with tempfile.TemporaryFile("w+") as spool:
            spool_lines(str(tmp_path / "batch"), spool)
            return [line for page in spool for line in json.loads(page)]

    examples = ["echo a\n\n# note\n  echo 'b c'\r\ndate", "\ufeffls\rpwd\n", "date +%s"]
    for text, lines in readings(parse, damage(examples), CoordinatorError):
        typed = [line.lstrip("\ufeff").lstrip() for line in re.split(r"\r\n|\r|\n", text)]
        wanted = [(n, line) for n, line in enumerate(typed, 1) if line and line[0] != "#"]
        assert [(line["line"], line["command"]) for line in lines] == wanted


@pytest.mark.parametrize("command", ["apply", "host", "provisioner"])
def test_toml_files(damage, shared, tmp_path, command):
    with Coordinator(shared[0]) as co:
        read, paths = {
            "apply": (lambda path: co.apply(apply._read(path), dry_run=True), "docs/history.md"),
            "host": (read_settings, "examples/host.toml"),
            "provisioner": (load, "examples/provisioner/*.toml"),
        }[command]

        def parse(text):
            (tmp_path / "file.toml").write_text(text)
            return read(tmp_path / "file.toml")

        files = [path.read_text().split("```toml")[-1].split("```")[0] for path in ROOT.glob(paths)]
        examples = [re.sub(r"(?m)^#.*\n", "", text) for text in files]
        share = 0.3 if command == "apply" else 1
        readings(
            parse, damage(examples, share), (ConfigurationError, InvalidArgument, UnknownResource)
        )


@pytest.mark.parametrize(
    "text",
    [
        "k." * 10**6,
        "[" + "k." * 10**6,
        "x = {" + '"k".' * 10**5,
        "x = " + "[" * 10**5,
        "x = " + "9" * 10**5,
    ],
    ids=["key", "table", "inline key", "arrays", "digits"],
)
def test_toml_that_would_exhaust_the_parser(text):
    with capped(seconds=2), pytest.raises(ConfigurationError, match=r"parts|deeply|digits"):
        read_toml(io.BytesIO(text.encode()), "the file")
