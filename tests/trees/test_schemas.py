"""Two installations in one database."""

import pytest

from coordinator import Coordinator, current_job
from coordinator.db.schema import migration


@pytest.mark.large
@pytest.mark.direct
def test_two_schemas_neither_see_nor_wake_each_other(dsn, sql, connect):
    migration.upgrade(dsn, "twin")
    ears = {schema: connect() for schema in ("coordinator", "twin")}
    for schema, ear in ears.items():  # the same names on both sides, and soon the same ids
        ear.execute(f"select {schema}.listen('w')")
        ear.execute(f"select {schema}.register_worker('w', '{{default}}', '{{\"idle\": {{}}}}')")
        ear.execute(f"select {schema}.exchange('w', want => 1)")

    def heard(schema):
        """What has come since the last call. Notifications arrive in the order of commits."""
        sql.execute(f"select {schema}.ping('w', 'end')")
        payloads = []
        for notice in ears[schema].notifies(timeout=60):
            if "ping" in notice.payload:
                return payloads
            payloads.append(notice.payload)
        raise AssertionError("the ping did not arrive")

    for busy, other in [("coordinator", "twin"), ("twin", "coordinator")]:
        with Coordinator(dsn, schema=busy) as co, Coordinator(dsn, schema=other) as bystander:
            before = list(bystander.history()), bystander.schedules(), bystander.releases()
            heard(other)

            @co.task
            def child(schema: str) -> str:
                return current_job().step("shared", lambda: schema, key="the same")

            @co.task
            def parent(schema: str) -> str:
                return current_job().spawn("a", child, {"schema": schema}).result()

            job = parent.enqueue(busy)
            co.work(until_empty=True, release="v1")
            co.enqueue("idle")
            co.set_schedule("s", "* * * * *", "nobody's")
            co.pause_schedule("s")

            assert (job.id, job.result()) == (1, busy)
            assert {'{"work": true}', '{"schedules": true}'} <= set(heard(busy))
            assert heard(other) == []
            assert (
                list(bystander.history()),
                bystander.schedules(),
                bystander.releases(),
            ) == before
