"""What the production guide says of a failover and of a restore."""

import subprocess

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from coordinator import Coordinator
from coordinator.db.embedded.account import Account
from tests.support import wait_until
from tests.support.server import Server, database, with_options

pytestmark = pytest.mark.slow


def test_a_lease_and_the_queue_outlive_a_failover(own_server, open_folder, connect):
    standby = Server(open_folder / "standby")
    own_server.stop()
    standby.copy_from(own_server.cluster.home)
    (standby.cluster.data / "standby.signal").touch()
    with (standby.cluster.data / "postgresql.auto.conf").open("a") as settings:
        settings.write(f"primary_conninfo = '{own_server.dsn}'\n")
    Account.for_new_cluster().chown(standby.cluster.data / "standby.signal")
    own_server.start()
    standby.start()
    hosts = ",".join(conninfo_to_dict(server.dsn)["host"] for server in (standby, own_server))
    both = with_options(own_server.dsn, host=hosts, target_session_attrs="read-write")

    with Coordinator(both) as co:
        co.register_resource("gpu")
        task = co.task(name="x", resource="gpu")(lambda: "done")
        with co.acquire("gpu") as lease:
            job = task.enqueue()
            replica = connect(standby.dsn)
            wait_until(lambda: replica.execute("table coordinator.waiting").fetchall())
            own_server.crash()
            assert replica.execute("select pg_promote()").fetchone()[0]
            assert co.inspect(lease.id).token == lease.token
        co.work(until_empty=True)
        assert job.result() == "done"
        assert [row.state for row in co.history()] == ["completed", "completed"]


def test_a_restore_runs_jobs_again_and_refuses_later_leases(dsn, server_dsn, postgres_bin):
    with Coordinator(dsn) as co:
        co.register_resource("gpu")
        job = co.enqueue("x", resource="gpu")
        dump = subprocess.check_output([postgres_bin / "pg_dump", "-Fc", "-n", "coordinator", dsn])
        co.cancel(job.id)
        with co.acquire("gpu") as later:
            pass

    with database(server_dsn) as restored, Coordinator(restored) as co:
        restore = [postgres_bin / "pg_restore", "--single-transaction", "--dbname", restored]
        subprocess.run(restore, input=dump, check=True)
        assert co.inspect(job.id).status == "queued"
        with co.acquire("gpu") as fresh, psycopg.connect(restored) as conn:
            assert (fresh.id, fresh.token > later.token) == (later.id, True)
            with pytest.raises(psycopg.Error) as refusal:
                conn.execute("select coordinator.assert_fence(%s, %s)", [later.id, later.token])
            assert refusal.value.sqlstate == "CO002"
