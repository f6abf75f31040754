"""Capacity follows demand while runners, provisioners and the server are killed."""

import re

import pytest

from tests.support import wait_until

JOBS = 100
FILE = """
reservation_ttl = 10
[templates.small]
labels = ["linux"]
maximum = 3
idle_timeout = 1
runner = ["TASKS"]
"""

# Written from the tables alone: at each grant, the units not yet used and the jobs that wait.
AUDIT = """
create table audit (granted integer, unused bigint, waiting bigint);
create function audit() returns trigger language plpgsql set search_path = coordinator, public as $$
begin
    insert into audit select new.granted,
        (select sum(v.units - (
            select count(*) from _instance i join _session s on s.id = i.session_id
            where i.reservation_id = v.id and i.released_at is null and s.claims > 0))
         from _runner_reservation v where v.ended_at is null and v.expires_at > _now()),
        (select count(*) from _waiting);
    return null;
end $$;
create trigger audit after insert on coordinator._runner_reservation
for each row execute function audit();
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_every_job_finishes_and_the_fleet_returns_to_zero(open_yard, dsn, sql):
    yard = open_yard("", dsn)
    sql.execute(AUDIT)

    def serve(port):
        server = yard.start("serve", "--port", port, COORDINATOR_DSN=dsn)
        yard.url = wait_until(lambda: re.search(r"serving on (\S+)\n", server.log()), 60)[1]
        return server

    def count(query):
        return sql.execute(query).fetchone()[0]

    def once_done(number):
        completed = "select count(*) from coordinator.history where state = 'completed'"
        wait_until(lambda: count(completed) >= number, 200, interval=0.1)

    server = serve(0)
    options = {"lease_ttl": 10, "max_attempts": 5, "backoff": 0}
    victim = yard.hold(options=options)
    arguments = [{"n": n, "seconds": 0.05} for n in range(JOBS - 1)]
    jobs = yard.co.enqueue_many(
        "square", arguments, labels=["linux"], tenant=yard.workspace, **options
    )
    [demand] = sql.execute("select queued, reserved, running from coordinator.demand")
    assert demand == (JOBS, 0, 0)

    provisioners = [yard.provisioner(FILE) for _ in range(2)]
    once_done(10)
    victim.runner().kill()
    once_done(30)
    provisioners[0].kill()
    once_done(40)
    provisioners[0] = provisioners[0].again()
    once_done(60)
    server.kill()
    server.wait()
    serve(yard.url.rpartition(":")[2])
    once_done(JOBS)

    assert jobs.results(30) == [n * n for n in range(JOBS - 1)]
    assert yard.attempts(victim)[0] == ("interrupted", "lease_expired")
    wait_until(lambda: not yard.machines() and not yard.instances(), 60, interval=0.1)
    assert list(yard.folder.glob("state/*/machines/*")) == []
    assert [each.poll() for each in provisioners] == [None, None]
    assert count("select count(distinct provisioner_id) from coordinator._instance") == 2
    assert count("select count(*) from coordinator.history where state = 'completed'") == JOBS

    assert sql.execute("select * from audit where unused > waiting").fetchall() == []
    attempts = count("select count(*) from coordinator.history")
    granted = count("select sum(granted) from audit")
    machines = count("select count(*) from coordinator._instance where booted_at is not null")
    print(f"{attempts} attempts, {granted} units reserved, {machines} machines booted")
    # Beyond one for each attempt: only what was on its way at the two kills, at most a fleet each.
    assert attempts <= machines <= granted <= attempts + 3 + 6
