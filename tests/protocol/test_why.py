"""Why a runner job waits: `why`, `runner_waits` and `diagnoses` give one answer."""

import pytest
from psycopg.types.json import Jsonb

from coordinator.service import metrics
from tests.protocol.world import LINUX, Provisioner, template

MESSAGE = "InsufficientInstanceCapacity in zone b"


@pytest.fixture
def world(world):
    world.clock.advance(61)  # so that other tests' installation provisioners are not live
    return world


def why(world, job):
    return world.row("select * from why(%s)", job)


def causes(world, jobs):
    answers = [why(world, job) for job in jobs]
    return [answer.details.get("runner_cause", answer.gate) for answer in answers]


def waits(world):
    query = "select cause, jobs from runner_waits() where workspace = %s"
    found = dict(world.rows(query, world.name))
    assert found.keys() <= set(metrics.CAUSES)
    return found


def diagnosed(world, *provisioners):
    subjects = [world.name, *(each.id for each in provisioners)]
    return dict(world.rows("select code, problem from diagnoses where subject = any(%s)", subjects))


def stuck(world, job, cause, *provisioners):
    """The reason of a job whose cause is a fault."""
    answer = why(world, job)
    assert (answer.gate, answer.details["runner_cause"]) == ("no_runner", cause)
    assert world.value("select (inspect(%s)).details", job)["runner_cause"] == cause
    assert cause in waits(world) and cause in diagnosed(world, *provisioners)
    return answer.reason


def advertise(provisioner, *templates):
    """A poll that reserves nothing."""
    query = "select poll_demand(%s, %s, 0)"
    provisioner.world.rows(query, provisioner.id, Jsonb(templates))


def on_host(world, host, labels=LINUX):
    return world.register(world.service.token("runner", world.name), labels, host=host)


def test_no_live_provisioner(world):
    [job] = world.enqueue()
    assert "has no live provisioner" in stuck(world, job, "no_provisioner")
    secret = world.service.token("provisioner", world.name)
    assert "has never used it" in stuck(world, job, "no_provisioner")

    provisioner = Provisioner(world, secret)
    advertise(provisioner, template())
    assert causes(world, [job]) == ["starting"] and diagnosed(world, provisioner) == {}
    seen = f"{world.clock.now:%Y-%m-%d %H:%M:%S}"
    world.clock.advance(61)
    assert f"was last seen at {seen}" in stuck(world, job, "no_provisioner")
    world.rows("update _token set expires_at = _now() where id = %s returning 1", provisioner.id)
    assert "a token that expired at" in stuck(world, job, "no_provisioner")
    world.rows("select revoke_token(%s)", provisioner.id)
    world.manual(["other"])
    assert "had its token revoked" in stuck(world, job, "no_provisioner")
    advertise(world.provisioner(), template(["other"]))
    assert "may have them, had its token revoked" in stuck(world, job, "no_template")


def test_a_workspace_that_was_never_created(world):
    [job] = world.enqueue(tenant=f"{world.name}-new")
    assert causes(world, [job]) == ["no_provisioner"]


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (["linux", "gpus"], 'has the label "gpus"; on offer are ["arm"], ["gpu"], ["linux"]'),
        (["a", "b", "linux"], 'has any of the labels ["a","b"]'),
        (["arm", "linux"], 'no single template or runner has all of the labels ["arm","linux"]'),
    ],
)
def test_labels_that_nothing_has(world, labels, said):
    advertise(world.provisioner(), template(), template(["GPU"]))
    world.manual(["arm"])
    neighbour = world.neighbour()
    advertise(neighbour.provisioner(), template(labels))
    neighbour.manual(labels)
    [job] = world.enqueue(labels=labels)
    assert said in stuck(world, job, "no_template")


def test_a_reserved_label(world):
    world.configure(reserved_labels=["trusted"])
    advertise(world.provisioner(), template(["linux", "trusted"]))
    [job] = world.enqueue(labels=["linux", "trusted"])
    assert 'the label "trusted" is reserved' in stuck(world, job, "no_template")


def test_the_policy_the_cap_and_suspension(lone_world):
    world = lone_world
    shared = world.installation()
    assert shared.poll() == "403 forbidden"
    jobs = world.enqueue(2)
    assert "do not serve workspace" in stuck(world, jobs[0], "not_served")
    neighbour = world.neighbour()
    world.configure(installation_workspaces=[neighbour.name])
    advertise(shared, template())
    assert neighbour.name not in stuck(world, jobs[0], "not_served")

    world.configure(installation_workspaces=["*"])
    world.rows("update _workspace set max_machines = 1 where id = %s returning 1", world.id)
    shared.start(shared.poll(budget=1)["reservations"][0]["reservation_id"])
    assert causes(world, jobs) == ["booting", "workspace_cap"]
    assert "its cap of 1 on machines" in why(world, jobs[1]).reason
    advertise(world.provisioner(), template())
    assert causes(world, jobs) == ["booting", "starting"]

    world.rows("select set_workspace(%s, state => 'suspended')", world.name)
    assert causes(world, jobs) == ["suspended"] * 2 and waits(world) == {"suspended": 2}


def test_the_first_jobs_boot_and_the_rest_wait_for_the_maximum(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve(10, slots=2)
    query = "select id from waiting where tenant = %s order by id"
    jobs = [row.id for row in world.rows(query, world.name)]
    full = template(slots=0) | {"maximum": 2}
    first = provisioner.start(reservation)
    advertise(provisioner, full)
    assert causes(world, jobs[:3]) == ["booting", "starting", "maximum"]
    world.clock.advance(5)
    second = provisioner.start(reservation)
    query = "update _instance set boot_by = '2100-01-01 12:00' where id = %s returning 1"
    world.rows(query, first.id)
    assert causes(world, jobs) == ["booting"] * 2 + ["maximum"] * 8
    assert why(world, jobs[0]).reason.startswith(
        f'machine "{first.name}" has been booting for 5 s, and may take until 2100-01-01 12:00'
    )
    assert second.name in why(world, jobs[1]).reason
    assert 'template "t" is at its maximum of 2' in why(world, jobs[2]).reason
    assert waits(world) == {"booting": 2, "maximum": 8} and diagnosed(world, provisioner) == {}

    [urgent] = world.enqueue(resource=world.resource(), priority=1000)
    session = second.register()
    assert causes(world, [urgent, *jobs[:2]]) == ["claiming", "booting", "maximum"]
    assert session.claim().job["id"] == urgent
    assert causes(world, jobs[:2]) == ["booting", "maximum"]

    world.clock.advance(901)
    advertise(provisioner, full)
    assert "at its maximum of 2" in diagnosed(world)["maximum"]


def test_a_warm_machine_that_boots_is_waited_for(world):
    provisioner = world.provisioner()
    body = {"runner_instances": [{"template_key": "t"}]}
    provisioner.post("/provisioners/runner-instances/batch", body)
    advertise(provisioner, template(slots=0))
    assert causes(world, world.enqueue(2)) == ["booting", "maximum"]


def test_limits_go_first(world):
    provisioner, resource = world.provisioner(), world.resource(capacity=1)
    jobs = world.enqueue(2, resource=resource)
    machine = provisioner.start(provisioner.poll()["reservations"][0]["reservation_id"])
    assert causes(world, jobs) == ["booting", "order"]
    assert waits(world) == {"booting": 1, "limits": 1}
    machine.register().claim()
    assert causes(world, jobs[1:]) == ["slots"] and waits(world) == {"limits": 1}


def test_failing_starts_as_our_provisioner_tells_them(world):
    provisioner = world.provisioner()
    failing = template(slots=0, key="spot") | {"maximum": 5, "problem": MESSAGE}
    [job] = world.enqueue()
    advertise(provisioner, failing, template(key="dear"))
    assert causes(world, [job]) == ["starting"]
    assert MESSAGE in diagnosed(world, provisioner)["starts_failing"]
    advertise(provisioner, failing, template(slots=0, key="dear"))
    said = stuck(world, job, "starts_failing", provisioner)
    assert f'template "spot" cannot start machines: "{MESSAGE}"' in said

    everything = """
        select concat(why(%s), (select array_agg(v) from runner_waits() v),
            (select array_agg(v) from runner_templates v), (select array_agg(v) from diagnoses v))
    """
    for hide in ("set local role coordinator_reader", "set local coordinator.payloads = hidden"):
        with world.transaction() as conn:
            conn.execute(hide)
            [seen] = conn.execute(everything, [job]).fetchone()
        assert "cannot start machines" in seen and MESSAGE not in seen


def fail_a_start(provisioner):
    [reservation] = provisioner.poll(budget=1)["reservations"]
    id = reservation["reservation_id"]
    machine = provisioner.start(id)
    provisioner.report(machine.name, "failed", reason=MESSAGE, template_key="t", reservation_id=id)


def test_failing_starts_as_a_stock_provisioner_reports_them(world):
    provisioner, jobs = world.provisioner(), world.enqueue(2)
    fail_a_start(provisioner)
    assert MESSAGE in stuck(world, jobs[0], "starts_failing", provisioner)
    world.clock.advance(1)
    machine = provisioner.start(provisioner.poll(budget=1)["reservations"][0]["reservation_id"])
    provisioner.report(machine.name, "starting", template_key="t")
    assert causes(world, jobs) == ["booting", "starts_failing"]
    assert MESSAGE in why(world, jobs[0]).reason
    machine.enroll()
    assert causes(world, jobs) == ["claiming", "starting"] and diagnosed(world, provisioner) == {}


def test_a_message_about_another_workspaces_machine_is_left_out(lone_world):
    world, neighbour = lone_world, lone_world.neighbour()
    shared = world.installation(world, neighbour)
    [theirs] = neighbour.enqueue()
    fail_a_start(shared)
    [ours] = world.enqueue()
    assert MESSAGE in stuck(neighbour, theirs, "starts_failing", shared)
    assert MESSAGE not in stuck(world, ours, "starts_failing", shared)


def test_runners_that_were_registered_by_hand(world):
    session, jobs = on_host(world, "bench"), world.enqueue(2, lease_ttl=9000)
    assert causes(world, jobs) == ["claiming", "runners_busy"]
    lease = session.claim()
    world.clock.advance(4000)
    lease.heartbeat()
    assert "has a job (1 in all)" in stuck(world, jobs[1], "runners_busy")
    world.clock.advance(36)
    assert 'on host "bench", was last heard at' in stuck(world, jobs[1], "no_provisioner")


def test_a_runners_host(world):
    resource = world.resource(per_host=1, declared_hosts_only=True)
    world.rows("select set_host(%s, 'a')", resource)
    jobs = world.enqueue(2, resource=resource)
    assert "it needs a declared host" in why(world, jobs[0]).reason
    on_host(world, "b")
    assert 'host "b", which is not a declared host' in stuck(world, jobs[0], "wrong_host")
    on_host(world, "a")
    assert causes(world, jobs) == ["claiming", "order"]  # the first will take the only slot
    world.rows("select acquire(%s, options => %s)", resource, Jsonb({"host": "a"}))
    answer = why(world, jobs[0])
    assert answer.gate == "host_slots" and 'host "a", which has too few slots' in answer.reason

    world.rows("select set_host(%s, 'c', tags => '{a100}')", resource)
    [tagged] = world.enqueue(resource=resource, requires=["a100"])
    assert 'host "a", which lacks the tags' in why(world, tagged).reason


def test_a_machine_on_the_wrong_host(world):
    resource, provisioner = (
        world.resource(per_host=1, declared_hosts_only=True),
        world.provisioner(),
    )
    world.rows("select set_host(%s, 'a')", resource)
    [job] = world.enqueue(resource=resource)
    machine = provisioner.start(provisioner.poll()["reservations"][0]["reservation_id"])
    machine.register()
    assert f'host "{machine.name}", which is not a declared' in stuck(world, job, "wrong_host")


def test_one_row_for_each_runner_that_was_registered_by_hand(world):
    def listed():
        query = "select host, state, activity, job from runners where workspace = %s order by 2, 3"
        return [tuple(row) for row in world.rows(query, world.name)]

    def register():
        return world.register(secret, host="h")

    secret, idle = world.service.token("runner", world.name), ("h", "running", "idle", None)
    first = register()
    world.clock.advance(1)
    second = register()
    assert listed() == [idle, idle]
    [job] = world.enqueue(lease_ttl=60)
    second.claim()
    assert listed() == [("h", "running", "busy", job), idle]
    world.clock.advance(36)
    first.claim()
    assert listed() == [idle, ("h", "stopped", "silent", job)]

    world.rows("select cancel(%s)", job)
    world.sweep(3555)
    first.claim()
    world.clock.advance(10)
    assert first.claim() == "401 unauthorized"
    register()
    assert listed() == [idle, ("h", "stopped", "ended", job)]


def test_silent_machines_are_diagnosed_unless_they_are_on_their_way_out(world):
    provisioner = world.provisioner()
    busy, idle = provisioner.start(provisioner.reserve()), provisioner.start()
    busy.register().claim()
    idle.enroll()
    query = "update _instance set silent_at = _now() where id = %s returning 1"
    world.rows(query, idle.id)
    assert diagnosed(world, provisioner) == {}
    world.rows(query, busy.id)
    assert "has 1 silent" in diagnosed(world, provisioner)["silent_machine"]
    world.clock.advance(300)
    assert "has 2 silent" in diagnosed(world, provisioner)["silent_machine"]


def test_a_workspace_and_an_observer_ask_over_http(world):
    advertise(world.provisioner(), template(slots=0) | {"maximum": 1, "problem": MESSAGE})
    [job] = world.enqueue()
    service = world.service
    client = service.client(service.token("client", world.name))
    observer = service.client(service.token("operator", role="admin-observer"))
    answer = client.get(f"/v1/jobs/{job}/why").json()
    assert answer["details"]["runner_cause"] == "starts_failing" and MESSAGE in answer["reason"]
    for path in (
        f"/v1/jobs/{job}/why",
        "/dashboard/pages/runners",
        f"/dashboard/pages/queue?tenant={world.name}",
    ):
        text = observer.get(path).raise_for_status().text
        assert "cannot start machines" in text and MESSAGE not in text
