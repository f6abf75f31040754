"""The store of output and `submit`, in SQL."""

import base64
import random

import pytest
from psycopg.types.json import Jsonb

from coordinator.db.schema import migration
from tests.kernel.calls import Kernel, refused
from tests.placement.lab import Lab
from tests.promises import frozen


@pytest.fixture
def kernel(dsn, clock):
    kernel = Kernel(dsn)
    with kernel.conn:
        yield kernel


def start(kernel, owner="worker"):
    kernel.enqueue(owner, options={"backoff": 0})
    worker = kernel.worker(owner, ["default"], [owner])
    [job] = worker.exchange(want=1)
    return worker, job


def append(kernel, job, *chunks):
    """Each chunk is its sequence number, its bytes and optionally more. Gives the statuses."""
    given = [
        {"id": job["id"], "token": job["token"], "sequence": n, "stream": "stdout"}
        | {"data": base64.b64encode(data).decode(), **dict(*more)}
        for n, data, *more in chunks
    ]
    return kernel.column("select status from coordinator.append_output(%s)", Jsonb(given))


def logs(kernel, id, columns="text", attempt=None):
    query = f"select {columns} from coordinator.logs(%s, %s)"
    return [tuple(row) for row in kernel.rows(query, id, attempt)]


def test_each_attempts_output_is_stored_once_and_read_in_pages(kernel):
    worker, first = start(kernel)
    id = first["id"]
    assert append(kernel, first, (1, b"b"), (0, b"a"), (0, b"again")) == []
    assert append(kernel, first | {"token": 0}, (2, b"forged")) == ["lease_lost"]
    page = kernel.poll_logs(id)
    assert (page.status, [chunk["start"] for chunk in page.chunks]) == ("running", [0, 1])
    assert kernel.poll_logs(id, attempt=2).status == "queued"

    kernel.release(id, first["token"], "failed")
    assert append(kernel, first, (2, b"late", {"stream": "stderr"})) == []
    assert kernel.poll_logs(id, attempt=1).status == "ended"
    [second] = worker.exchange(want=1)
    append(kernel, second, *[(n, b"%d " % n) for n in range(1500)])
    kernel.release(id, second["token"])
    assert logs(kernel, id, "stream, text, dropped", attempt=1) == [
        ("stdout", "a", 0),
        ("stdout", "b", 0),
        ("stderr", "late", 0),
    ]
    rest = kernel.poll_logs(id, after=page.cursor)
    last = kernel.poll_logs(id, after=rest.cursor)
    assert (rest.more, last.more, last.status) == (True, False, "ended")
    read = b"".join(base64.b64decode(chunk["data"]) for chunk in rest.chunks + last.chunks)
    assert read == b"late" + b"".join(b"%d " % n for n in range(1500))
    assert [chunk["attempt"] for chunk in kernel.poll_logs(id, tail=10).chunks] == [2, 2]

    for arguments, sqlstate, cause in [
        ({"id": id + 9}, "CO008", "there is no job"),
        ({"id": id, "attempt": 3}, "22023", "has no attempt 3"),
        ({"id": id, "rank": 0}, "22023", "not a gang"),
        ({"id": id, "after": "x"}, "22023", "not a cursor"),
        ({"id": kernel.acquire("default").id}, "22023", "is a ticket"),
    ]:
        with refused(sqlstate, cause):
            kernel.poll_logs(**arguments)


def test_past_the_limit_the_end_of_that_stream_is_kept(kernel):
    kernel.run(
        "create or replace function coordinator._output_limit(p_id bigint) returns bigint"
        " language sql return 2 * (64 + 10)"
    )
    _, job = start(kernel)
    append(kernel, job, (0, b"error", {"stream": "stderr"}))
    assert append(kernel, job, *[(n, b"%010d" % n) for n in (1, 2, 3, 4, 1)]) == ["cut"] * 3
    append(kernel, job, (9, b"after a gap", {"stream": "stderr", "start": 105}))
    assert logs(kernel, job["id"], "dropped, text") == [
        (0, "error"),
        (20, "0000000003"),
        (0, "0000000004"),
        (100, "after a gap"),
    ]


def test_a_gangs_members_are_told_apart(kernel, sql, clock, cli):
    lab = Lab(sql, clock).open(2, per_host=1)
    lab.call("pause", resource="gpu")
    gang = lab.add(hosts=2)
    waiting = kernel.poll_logs(gang, rank=1)
    assert (waiting.status, waiting.chunks) == ("queued", [])
    lab.call("resume", resource="gpu")
    lab.settle()
    first, second = map(vars, lab.members(gang))
    for member, sequence, data in [
        (second, 0, b"be"),
        (first, 0, b"a\n"),
        (second, 1, b"gun\nend"),
    ]:
        clock.advance(1)
        append(kernel, member, (sequence, data))
    assert cli("logs", gang).stdout == "[0] a\n[1] begun\n[1] end\n"
    assert cli("logs", gang, "--rank", 1).stdout == "begun\nend"
    assert "the ranks 0 to 1" in cli.refuses("logs", gang, "--rank", 2)
    cursor = kernel.poll_logs(gang, after=waiting.cursor).cursor
    append(kernel, first, (1, b"more"))
    assert [(c["rank"], c["start"]) for c in kernel.poll_logs(gang, after=cursor).chunks] == [
        (0, 2)
    ]


@pytest.mark.slow
@pytest.mark.direct
def test_an_upgrade_keeps_short_output_and_knows_what_was_cut(empty_dsn):
    frozen.restore(empty_dsn, frozen.read(frozen.RELEASES / "0.1.0", "database.sql"))
    kernel = Kernel(empty_dsn)
    with kernel.conn:
        line = kernel.value(
            """update coordinator._history set result = '{"stderr": "short", "stdout_bytes": 2}'
            where task = 'shell:lines' returning id"""
        )
        cut = kernel.value(
            "update coordinator._execution set output_truncated = true, output_bytes = output_bytes"
            " + 1064 where output_bytes > 0 returning request_id"
        )
        migration.upgrade(empty_dsn)
        assert logs(kernel, line, "stream, bytes") == [("stdout", b"\0\xff"), ("stderr", b"short")]
        assert logs(kernel, cut, "dropped") == [(0,), (1000,)]
        assert kernel.read_output(cut)["truncated"]


def test_any_bytes_read_as_python_would_spell_them(kernel):
    pieces = [*"aé€😀\0\\", b"\xff", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe2\x82"]
    chosen = random.Random(1).choices(pieces, k=500)
    data = b"".join(each if isinstance(each, bytes) else each.encode() for each in chosen)
    expected = data.decode(errors="backslashreplace").replace("\0", r"\x00")
    assert kernel.value("select coordinator._output_text(%s)", data) == expected


@pytest.mark.direct
def test_output_is_a_payload_and_goes_with_its_jobs_history(kernel):
    _, ended = start(kernel)
    append(kernel, ended, (0, b"secret"))
    kernel.release(ended["id"], ended["token"])
    kernel.run("set role coordinator_reader")
    for function in (kernel.logs, kernel.poll_logs):
        with refused("42501", "may not read payloads"):
            function(ended["id"])
    kernel.run("set role coordinator_worker")
    assert logs(kernel, ended["id"]) == [("secret",)]
    kernel.run("reset role")

    _, live = start(kernel, "other")
    append(kernel, live, (0, b"needed"))
    kernel.advance(40 * 86400)
    for _ in range(3):
        kernel.run("call coordinator.run_maintenance()")
        kernel.advance(86400)
    for table in ("_output_chunk", "_output_stream"):
        assert kernel.column(f"select id from coordinator.{table}") == [live["id"]]


def test_submit_records_its_command_and_trusts_only_the_installations_users(kernel):
    def submitted(**named):
        id = kernel.submit("default", ["echo", "a b", ""], **named)
        return kernel.rows("select args, options from coordinator._waiting where id = %s", id)[0]

    args, options = submitted(directory="/srv", env={"A": "1"}, name="n", options={"tenant": "t"})
    command = {"command": ["echo", "a b", ""], "directory": "/srv", "env": {"A": "1"}}
    assert args == command | {"retries": 0}
    assert options == {
        "tenant": "t",
        "trusted": True,
        "max_attempts": 5,
        "metadata": {"name": "n"},
        "submitted_by": kernel.value("select session_user::text"),
    }
    assert submitted(options={"max_attempts": 3}).args["retries"] == 2
    assert "trusted" not in submitted(options={"tenant": "t", "by_workspace": True}).options
    assert "trusted" not in submitted(options={"enqueued_by": "1"}).options
    with refused("22023", 'option "trusted"'):
        kernel.enqueue("shell", {"command": "env"}, options={"trusted": True})
    for named, cause in [
        ({"directory": "here"}, "must be absolute"),
        ({"env": {"A B": "1"}}, "not the name of an environment variable"),
        ({"env": {"A": 1}}, "must be text"),
        ({"env": {"A": "1"}, "slots_variable": "A"}, "both the slots and a value"),
        ({"retries": 2, "options": {"max_attempts": 2}}, "no room"),
        ({"options": {"unique_key": "k"}}, "no unique_key"),
    ]:
        with refused("22023", cause):
            submitted(**named)
    for command in ([], [""], ["a", None]):
        with refused("22023", "a command is a list"):
            kernel.value("select coordinator.submit('default', %s::text[])", command)
