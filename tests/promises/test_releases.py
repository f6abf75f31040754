"""The two promises: programs written against a release keep working, and its databases open.

Each folder of releases/ is held to them, and so is today's code, frozen for the occasion.
"""

import json

import pytest

from coordinator.db.schema import migration
from coordinator.service import health
from tests.db.conftest import new_role  # noqa: F401
from tests.kernel.calls import Kernel
from tests.promises import frozen, sample, surface
from tests.support.clock import Clock
from tests.support.server import database

pytestmark = [pytest.mark.slow, pytest.mark.direct]
RELEASED = sorted(frozen.RELEASES.glob("*"))
UNRELEASED = pytest.param(None, id="today")
# With these, any worker could have prompts and upstream keys sent where it liked, or stop them.
TAKEN_FROM_WORKERS = ("register_model_host", "report_inference_backpressure", "sync_model_host")


@pytest.fixture(scope="module", params=[*RELEASED, UNRELEASED], ids=lambda folder: folder.name)
def release(request, server_dsn, template, tmp_path_factory):
    if request.param:
        return request.param
    folder = tmp_path_factory.mktemp("frozen") / "today"
    with database(server_dsn, template, direct=True) as dsn:
        frozen.write(folder, dsn)
    return folder


def test_the_public_surface_has_only_grown(release, sql):
    promised = (release / "surface.txt").read_text("utf-8")
    assert {line.split()[0] for line in promised.splitlines()} >= {
        "python",
        "sql",
        "command",
        "route",
    }
    assert list(surface.breaks(promised, surface.describe(sql))) == [
        f"sql {function}(): worker is gone or has changed"
        for function in TAKEN_FROM_WORKERS
        if release.name == "0.1.0"
    ]


@pytest.mark.usefixtures("template")  # which makes the roles that the dump names
def test_an_upgrade_takes_from_workers_what_is_no_longer_theirs(empty_dsn, connect, new_role):  # noqa: F811
    frozen.restore(empty_dsn, frozen.read(frozen.RELEASES / "0.1.0", "database.sql"))
    conn, named, admin = connect(empty_dsn), new_role()[0], new_role()[0]
    for role, level in [(named, "worker"), (admin, "worker"), (admin, "admin")]:
        conn.execute("select coordinator.grant_access(%s, %s)", [role, level])

    def may(role):
        query = "select has_function_privilege(%s, %s::regproc, 'execute')"
        return [
            conn.execute(query, [role, f"coordinator.{function}"]).fetchone()[0]
            for function in (*TAKEN_FROM_WORKERS, "enqueue")
        ]

    assert may("coordinator_worker") == may(named) == [True] * 4
    migration.upgrade(empty_dsn)
    assert may("coordinator_worker") == may(named) == [False, False, False, True]
    assert may(admin) == [True] * 4
    conn.execute("select coordinator.grant_access(%s, 'host')", [named])
    assert may(named) == [True, False, True, True]


def test_a_released_database_opens_whole(release, empty_dsn, dsn):
    frozen.restore(empty_dsn, frozen.read(release, "database.sql"))
    frozen.reinstall(empty_dsn)
    assert not migration.upgrade(empty_dsn).changed
    definitions = ["--schema-only", "--exclude-table=coordinator._history_2*"]
    assert frozen.dump(empty_dsn, *definitions) == frozen.dump(dsn, *definitions), (
        "an upgrade differs from a fresh install: change tables in a new revision"
    )

    shown = json.loads(frozen.read(release, "views.json"))
    kernel = Kernel(empty_dsn)
    with kernel.conn:
        Clock(kernel.conn)
        kernel.run("update public.test_clock set now = %s", shown["now"])
        current = sample.views(kernel.conn)
        if release.name == "0.1.0":  # which did not list runners that were registered by hand
            current["runners"] = [row for row in current["runners"] if row["provisioner_id"]]
        for view, rows in shown["views"].items():
            kept = [{column: row[column] for column in rows[0]} for row in current[view] if rows]
            assert sorted(kept, key=str) == sorted(rows, key=str), view
        with_settings = "select declared from coordinator.tenants where share <> 1"
        assert {row[0] for row in kernel.conn.execute(with_settings)} == {True}
        sample.carry_on(kernel)


@pytest.mark.parametrize(
    ("now", "complaint"),
    [
        ("f: a! b=1 | c= d!", None),
        ("f: a! b=1 e=2 | c= d! g=\nh: x!", None),
        ("f: a=0 b=1 c= | d=", None),
        ("g: a! b=1 | c= d!", "f is gone"),
        ("f: b=1 a! | c= d!", "a! is no longer at place 1"),
        ("f: a! | b=1 c= d!", "b=1 is no longer at place 2"),
        ("f: a! b=2 | c= d!", "b=1 is no longer"),
        ("f: a! b=1 | d!", "c= is gone"),
        ("f: a! b=1 | c! d!", "c= is gone or has changed"),
        ("f: a! b=1 | c= d! e!", "e! is new and required"),
    ],
)
def test_additions_are_allowed_and_breaks_are_not(now, complaint):
    found = list(surface.breaks("f: a! b=1 | c= d!", now))
    assert complaint in found[0] if complaint else not found


def test_a_break_of_each_kind_is_seen(sql, monkeypatch):
    before = surface.describe(sql)
    sql.execute("alter view coordinator.history rename column error to problem")
    sql.execute("revoke all on function coordinator.why from coordinator_reader")
    monkeypatch.delitem(surface.COMMANDS, "doctor")
    monkeypatch.setattr("coordinator.Coordinator.pause", lambda self, other: None, raising=False)
    monkeypatch.setattr("coordinator.service.app.ROUTERS", [health.router])
    found = "\n".join(surface.breaks(before, surface.describe(sql)))
    for item in (
        "sql history",
        "sql why()",
        "command doctor",
        "Coordinator.pause",
        "POST /v1/jobs",
    ):
        assert item in found


@pytest.mark.parametrize(("keys", "count"), [("a b c", 0), ("a c", 1)])
def test_options_may_change_their_type_but_lose_no_key(keys, count):
    released = "python A: | a b\npython f: | **A\n"
    current = f"python A: | a b\npython B: | {keys}\npython f: | **B\n"
    assert len(list(surface.breaks(released, current))) == count
