import pytest
from psycopg.conninfo import make_conninfo
from psycopg.types.json import Jsonb

from coordinator.db.embedded import Cluster
from tests.support import wait_until


def findings(cli, status=1, **env):
    cli.env |= env
    return {each["code"]: each for each in cli.json("doctor", status=status)}


def diagnosed(sql):
    rows = sql.execute("select * from coordinator.diagnoses where code <> 'durability'")
    return {row.code: row for row in rows}


@pytest.mark.large
@pytest.mark.direct
def test_a_sound_installation_is_well_until_a_setting_is_unsafe(cli, own_server, connect):
    assert findings(cli, COORDINATOR_DSN=own_server.dsn).keys() == {"durability"}
    own_server.stop()
    own_server.cluster = Cluster(own_server.cluster.home)  # without the tests' shortcuts
    own_server.start()
    assert cli("doctor").stdout.startswith("All is well")
    admin = connect(own_server.dsn)
    admin.execute(f"alter database {admin.info.dbname} set synchronous_commit = off")
    printed = cli("doctor", status=1).stdout
    assert "synchronous_commit is off" in printed
    assert "set by: database" in printed


def test_a_missing_schema_and_a_dead_server_are_findings(cli, empty_dsn, tmp_path):
    assert "db upgrade" in findings(cli, COORDINATOR_DSN=empty_dsn)["schema"]["cure"]
    assert "connection" in findings(cli, COORDINATOR_DSN=f"host={tmp_path}")


@pytest.mark.direct
def test_a_pooler_that_swallows_notifications_is_named(cli, pgbouncer):
    assert "pooler" in findings(cli, COORDINATOR_DSN=pgbouncer.dsn)["listen"]["problem"]


def test_an_old_snapshot_is_named_with_the_bloat_that_it_causes(kernel, sql, dsn, clock, connect):
    analyst = connect(make_conninfo(dsn, application_name="notebook"))
    analyst.execute("begin isolation level repeatable read; table coordinator.totals")
    sql.execute("""
        insert into coordinator._mark (id, kind) select generate_series(1, 110000), 'watch';
        delete from coordinator._mark; select pg_stat_force_next_flush()""")
    clock.advance(120)
    found = wait_until(lambda: "bloat" in diagnosed(sql) and diagnosed(sql))
    assert "notebook" in found["old_snapshot"].problem
    assert found["bloat"].subject == "_mark"

    sql.execute(found["old_snapshot"].cure.partition("run: ")[2].replace(")", ", 30000)"))
    wait_until(
        lambda: sql.execute(found["bloat"].cure.partition("run: ")[2]) and not diagnosed(sql)
    )


@pytest.mark.direct
def test_faults_of_the_queue_are_named_and_their_cures_work(kernel, sql, clock, connect, cli):
    kernel.register_resource("gpu", capacity=2)
    kernel.acquire("gpu", lease_ttl="1 s")
    kernel.enqueue("embed", resource="gpu")
    sql.execute("update coordinator._ledger set busy = 2 where busy = 1")
    sql.execute("grant execute on function coordinator.pause to public")
    forgetful = connect(autocommit=False)
    forgetful.execute("select coordinator.acquire('default')")
    clock.advance(62)

    found = diagnosed(sql)
    assert found.keys() == {
        *("no_worker", "ledger", "locked", "maintenance", "open_to_public", "old_snapshot")
    }
    assert '1 waiting on "gpu" for task "embed"' in found["no_worker"].problem
    assert str(forgetful.info.backend_pid) in found["locked"].cure

    forgetful.rollback()
    cli("recover", status=1)
    kernel.worker(tasks=["embed"])
    sql.execute(found["open_to_public"].cure.removeprefix("run: "))
    assert diagnosed(sql) == {}


def test_a_doubtful_cron_line_of_an_earlier_release(sql):
    sql.execute("select coordinator.set_schedule('nightly', '@daily', 't')")
    sql.execute("update coordinator._schedule set cron = '30 23 * * ? *'")
    [found] = sql.execute("select * from coordinator.diagnoses where code = 'cron'")
    assert found.subject == "nightly"
    assert "if the last is a year" in found.cure


def test_a_job_without_a_runner_is_a_warning_and_a_boot_is_a_note(cli, kernel):
    kernel.enqueue_copies(3, "default", "build", labels=["linux"], tenant="acme")
    assert findings(cli)["no_provisioner"]["severity"] == "warning"

    provisioner = kernel.create_token("provisioner", "acme").id
    template = {"template_key": "small", "labels": ["linux"], "available_slots": 1}
    [reservation] = kernel.poll_demand(provisioner, Jsonb([template]), 5)["reservations"]
    kernel.create_instances(provisioner, Jsonb([{"reservation_id": reservation["reservation_id"]}]))
    kernel.poll_demand(provisioner, Jsonb([template | {"available_slots": 0}]), 0)
    found = {code: each["severity"] for code, each in findings(cli).items() if code != "durability"}
    assert found == {"booting": "note", "maximum": "note"}
    assert 'acme linux: 2 maximum: template "small" is at its maximum' in cli("demand").stdout
