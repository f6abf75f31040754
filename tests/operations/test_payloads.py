"""Error text and keys are payloads, which a plain reader does not see."""

import subprocess

import pytest

from coordinator import Coordinator, JobError, current_job
from coordinator.db.schema.views import view_columns

SECRET = "hunter2"
pytestmark = pytest.mark.direct


class Declined(Exception):
    pass


def telling(conn, ids):
    """The columns in which the secret shows."""
    queries = {view: f"table coordinator.{view}" for view in view_columns()}
    del queries["tokens"], queries["payloads"]
    queries["why"] = f"select w.* from unnest(array{ids}) id, coordinator.why(id) w"
    return {
        f"{name}.{column.name}"
        for name, query in queries.items()
        for rows in [conn.execute(query)]
        for row in rows.fetchall()
        for column, value in zip(rows.description, row, strict=True)
        if SECRET in str(value)
    }


def test_errors_and_keys_show_only_with_the_right_to_read_payloads(dsn, sql, dsn_as, connect):
    with Coordinator(dsn) as co:

        @co.task(max_attempts=1)
        def backup():
            subprocess.run(["false", "--password", SECRET], check=True)

        @co.task(max_attempts=1)
        def pay():
            def decline():
                raise Declined(SECRET)

            current_job().step("find", lambda: 1, key=SECRET)
            current_job().step("charge", decline, key=SECRET)

        @co.task(max_attempts=1)
        def refuse():
            raise JobError(f"Mr{SECRET}: no such user")

        ids = [task.enqueue().id for task in (backup, pay, refuse)]
        ids.append(co.enqueue("pay", idempotency_key=f"{SECRET}-ended").id)
        co.work(until_empty=True)
        ids.append(co.enqueue("other", idempotency_key=f"{SECRET}-waiting").id)
        co.set_budget("spend", {"usd": 5})
    [held] = sql.execute(
        "select id from coordinator.acquire('default', idempotency_key => %s)", [SECRET]
    )
    sql.execute("""select coordinator.reserve('spend', %s, '{"usd": 1}')""", [SECRET])
    ids.append(held.id)

    reader = connect(dsn_as("reader"))
    assert telling(reader, ids) == set()
    assert telling(connect(dsn_as("worker")), ids) == {
        *("history.error", "receipts.error", "why.details", "receipts.key", "charges.reservation"),
        *("history.idempotency_key", "queue.idempotency_key", "leases.idempotency_key"),
    }
    seen = reader.execute("""
        select error, cause, (coordinator.why(id)).details ->> 'error' as told
        from coordinator.history order by id limit 3
    """)
    assert seen.fetchall() == [
        ("CalledProcessError", "error", "CalledProcessError"),
        ("Declined", "error", "Declined"),
        (None, "error", None),
    ]
    for probe in (
        f"history where error like '%{SECRET}%' or idempotency_key like '{SECRET}%'",
        "receipts where receipt is not null",
        "steps where receipt is not null",
    ):
        assert reader.execute(f"select from coordinator.{probe}").rowcount == 0
        assert sql.execute(f"select from coordinator.{probe}").rowcount > 0


@pytest.mark.parametrize("fault", ["down", "error"])
def test_a_runtimes_error_is_a_payload_too(sql, clock, dsn_as, connect, fault):
    sql.execute(f"""
        set search_path = coordinator;
        select register_model_host('box', 'agent', '8GB');
        insert into _model (host, runtime, model, kind, control, bytes, parallel, priority,
            reserved, default_keep_alive, declared_pinned, pinned, changed_at, retry_at, {fault})
        values ('box', 'r', 'm', 'process', 'full', 1, 1, 1, false, 1, false, false, now(),
            now() + '1 hour', 'bad key {SECRET}');
        insert into _model_name select 'm', id, 'm' from _model;
        select _log_host('box', now(), 'runtime_down', '{{"error": "bad key {SECRET}"}}');
        select register_worker('w', '{{default}}', '{{"t": {{}}}}');
        select pause('default');
        select enqueue('t', options => '{{"model": "m"}}');
        update _resource set state = 'available';
    """)
    assert telling(connect(dsn_as("reader")), [1]) == set()
    assert telling(sql, [1]) == {"models.error", "model_events.details", "why.reason"}


def test_only_an_exceptions_name_counts_as_a_type(sql):
    trace = '\n\nTraceback (most recent call last):\n  File "a.py", line 1, in f\n'
    types = {
        "ValueError: 7": "ValueError",
        "TimeoutError": "TimeoutError",
        "Exception: 7": "Exception",
        f"Http404: 7{trace}": "Http404",
        f"Boom{trace}": "Boom",
        "Hunter2": None,
        "AKIAIOSFODNN7: denied": None,
        "JohnSmith: no such user": None,
        "login of ann failed with ValueError: 7": None,
        f"hunter2: 7{trace}": None,
    }
    query = "select coordinator._error_type(%s)"
    assert {text: sql.execute(query, [text]).fetchone()[0] for text in types} == types
