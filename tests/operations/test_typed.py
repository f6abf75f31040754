"""Numbers and durations as people type them: read alike everywhere, or refused."""

import io
import random

import psycopg
import pytest

from coordinator import Coordinator, InvalidArgument
from coordinator.cli.queries import call
from coordinator.durations import parse_seconds
from coordinator.errors import ConfigurationError
from coordinator.tomlfile import read_toml

DAY = 86400
DURATIONS = {
    "90": 90,
    "1.5h": 5400,
    "1h30m": 5400,
    " 1 H 30 Min ": 5400,
    "1 hour, 30 minutes": 5400,
    "01:30:00": 5400,
    "PT1H30M": 5400,
    "250ms": 0.25,
    "0.125s": 0.125,
    "1.1250s": 1.125,
    "1m30.125s": 90.125,
    "2 days 01:00:00": 2 * DAY + 3600,
    "2w": 14 * DAY,
    "P1M": 30 * DAY,
    "13 months": 395.25 * DAY,
    "5 years": 5 * 365.25 * DAY,
}
UNCLEAR = [
    "1,5h",
    "1,000s",
    "1.000s",
    "1.500",
    "1 5h",
    "1h30",
    "1:30",
    "1h1h",
    "1h ago",
    "0.1y",
    "٣s",
]


def in_python(text):
    try:
        return parse_seconds(text)
    except ValueError:
        return None


def test_a_duration_reads_the_same_in_a_flag_a_file_an_option_and_a_literal(dsn, sql):
    stored = "select extract(epoch from key_ttl)::float from coordinator.resources where name = 'r'"
    with Coordinator(dsn) as co:
        for text, seconds in DURATIONS.items():
            assert parse_seconds(text) == seconds
            co.apply({"resources": {"r": {"key_ttl": text}}})
            assert sql.execute(stored).fetchone() == (seconds,), text
            co.register_resource("r", key_ttl=text)
            assert sql.execute(stored).fetchone() == (seconds,), text
            literal = sql.execute("select extract(epoch from %s::interval)::float", [text.strip()])
            assert literal.fetchone() == (seconds,), text
            co.apply(
                {"schedules": {"s": {"cron": "@daily", "task": "t", "options": {"timeout": text}}}}
            )
            options = sql.execute("select options from coordinator.schedules")
            assert options.fetchone() == ({"timeout": seconds},), text


def test_an_unclear_duration_is_refused_by_each_front(dsn, cli, service):
    remote = Coordinator(service.url, token=service.token("operator"))
    with Coordinator(dsn) as co, remote:
        for text in UNCLEAR:
            assert in_python(text) is None
            with pytest.raises(InvalidArgument, match=r"resources\.r\.queue_timeout"):
                co.apply({"resources": {"r": {"queue_timeout": text}}})
            with pytest.raises(InvalidArgument, match="queue_timeout"):
                co.register_resource("r", queue_timeout=text)
            with pytest.raises(InvalidArgument, match="timeout"):
                co.enqueue("t", timeout=text)
            with pytest.raises(InvalidArgument, match="history"):
                call(remote, "set_retention", history=text)
    assert "write 1000, or for a fraction 1" in cli.refuses(
        "db", "retention", "--history", "1.000d", status=2
    )


def test_a_durations_text_has_at_most_100_characters(sql):
    for text, seconds in {"1s".rjust(100, "0"): 1, "1s".rjust(101, "0"): None}.items():
        assert in_python(text) == seconds
        query = "select extract(epoch from _duration(%s))"
        sql.execute("set search_path = coordinator")
        assert sql.execute(query, [text]).fetchone() == (seconds,)


def test_python_and_sql_agree_on_any_text(sql):
    pieces = [
        *"0159.,: -PT",
        "00",
        "30",
        "500",
        "\xa0",
        "\t",
        "s",
        "m",
        "ms",
        "H",
        "d",
        "w",
        "y",
        "mon",
    ]
    rng = random.Random(1)
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(6000)]
    query = "select t, extract(epoch from _duration(t))::float from unnest(%s::text[]) t"
    sql.execute("set search_path = coordinator")
    read = dict(sql.execute(query, [texts]).fetchall())
    assert sum(seconds is not None for seconds in read.values()) > 200
    for text, seconds in read.items():
        if seconds is None:
            assert in_python(text) is None, text
        elif seconds <= 36_500 * DAY:
            assert in_python(text) == pytest.approx(seconds, abs=1e-5), text


@pytest.mark.parametrize(
    "call",
    [
        "set_rate('default', '1.000/min')",
        "set_rate('default', '5/s, 90.000 tokens/min')",
        "set_rate('default', '10/1.000s')",
        "set_rate('default', '10/s burst 1.500')",
        "set_rate('default', '1,5/min')",
        "set_rate('default', '1.5,000/min')",
        "set_rate('default', '1000,500/min')",
        "register_model_host('h', 'agent', '1.500MB')",
        """enqueue('t', options => '{"memory": "2.000 MB"}')""",
        """enqueue('t', options => '{"keep_alive": "1.000s"}')""",
        """apply('{"resources": {"r": {"rate": "5/s", "burst": "1.000"}}}')""",
    ],
)
def test_a_separator_that_could_mean_either_is_refused(sql, call):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="ambiguous"):
        sql.execute(f"select coordinator.{call}")


def test_a_clear_rate_is_read_and_one_that_is_stored_goes_on(sql):
    sql.execute("set search_path = coordinator")
    for text, amount in {
        "1,000/min": 1000,
        "0.125/s": 0.125,
        "1.25/s": 1.25,
        "1.1250/s": 1.125,
    }.items():
        sql.execute("select set_rate('default', %s)", [text])
        assert sql.execute("select amount::float from rates").fetchone() == (amount,)
    sql.execute("""update _rate set given = '{"rate": "1.125/s"}'""")  # as format 1 took it
    sql.execute("select pause('default'), register_resource('default', rate => '1.125/s')")
    assert sql.execute("select amount::float from rates").fetchone() == (1.125,)


def test_amounts_in_files_and_flags(cli):
    with pytest.raises(ConfigurationError, match=r"budgets\.b\.limits\.tokens: .*write 100000"):
        read_toml(io.BytesIO(b"[budgets.b]\nlimits.tokens = 100.000"), "a.toml")
    clear = read_toml(io.BytesIO(b"a = [0.125, 12.50, 1_000.500]\nargs.pi = 3.141"), "a.toml")
    assert clear == {"a": [0.125, 12.5, 1000.5], "args": {"pi": 3.141}}
    for command in (
        "budget set b tokens=100.000",
        "resource set default --rate 5/s --burst 1.000",
        "resource tenant default acme --share 1.000",
        "enqueue t --cost tokens=2.500",
    ):
        assert "ambiguous" in cli.refuses(*command.split(), status=2)


@pytest.mark.parametrize(
    "call",
    [
        "register_resource('default', max_depth => 5, reset => '{max_depth}')",
        "set_tenant('default', 'acme', slot_limit => 1, reset => '{slot_limit}')",
        "set_rate('default', '5/s', tenant => 'acme', per_tenant => true)",
    ],
)
def test_settings_that_contradict_each_other_are_refused(sql, call):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="both"):
        sql.execute(f"select coordinator.{call}")


def test_db_commands_refuse_a_database_that_they_would_not_use(cli):
    for command in ("stop", "sql"):
        assert "no effect" in cli.refuses("db", command, "--dsn", "dbname=other", status=2)
