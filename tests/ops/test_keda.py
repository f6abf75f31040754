"""The queries of ops/kubernetes/keda.yaml, run as a reader: how many pods each state asks for."""

import math
from pathlib import Path

import pytest
import yaml

from coordinator import Coordinator
from tests.trees.kernel import Kernel

FILE = Path(__file__).parents[2] / "ops/kubernetes/keda.yaml"
TRIGGERS = {
    each["metadata"]["name"]: each["spec"]["triggers"][0]["metadata"]
    for each in yaml.safe_load_all(FILE.read_text())
    if each["kind"] == "ScaledObject"
}


@pytest.fixture
def co(dsn):
    with Coordinator(dsn, host="h1") as co:
        yield co


@pytest.fixture
def pods(sql):
    def pods(kind="worker"):
        trigger = TRIGGERS[f"coordinator-{kind}"]
        with sql.transaction():
            sql.execute("set local role coordinator_reader")
            [[value]] = sql.execute(trigger["query"])
        return math.ceil(value / int(trigger["targetQueryValue"]))

    return pods


def enqueue(co, count, **options):
    return co.enqueue_many("embed", [{}] * count, resource="gpu", **options)


def test_workers_follow_the_free_slots(co, pods, sql):
    assert pods() == 0
    co.register_resource("gpu", capacity=40)
    enqueue(co, 50, delay=3600)
    enqueue(co, 50, labels=["macos"])
    assert pods() == 0
    with co.acquire("gpu", weight=40):
        ticket = co.request("gpu")
        assert pods() == 0
        enqueue(co, 100, weight=2)
        assert pods() == 1  # or tickets could keep the slots for ever
        ticket.cancel()
    assert pods() == 3  # 20 jobs
    enqueue(co, 30, priority=5)
    assert pods() == 5  # those, and 5 of the heavy ones
    assert len(Kernel(sql).take("embed", want=9, resources=["gpu"])) == 9
    assert pods() == 5
    co.pause("gpu")
    assert pods() == 2


def test_without_a_limit_every_job_counts(co, pods):
    co.register_resource("gpu", unlimited=True)
    enqueue(co, 17)
    assert pods() == 3


def test_slots_per_host_scale_from_no_host_at_all(co, pods):
    co.register_resource("gpu", per_host=4)
    assert pods() == 0
    enqueue(co, 9)
    assert pods() == 3
    enqueue(co, 2, weight=3)
    assert pods() == 5
    co.register_resource("gpu", capacity=8)
    assert pods() == 2
    co.pause("gpu")
    assert pods() == 0


def test_a_gang_needs_a_pod_on_each_of_its_hosts(co, pods):
    co.register_resource("gpu", per_host=4)
    enqueue(co, 1, hosts=3)
    assert pods() == 3


def test_only_declared_hosts_count_where_only_they_have_slots(co, pods, sql):
    co.register_resource("gpu", per_host=4, declared_hosts_only=True)
    for host in ("h1", "h2", "h3"):
        co.set_host("gpu", host, tags=[host])
    job = co.enqueue("embed", resource="gpu", requires=["h3"])
    assert pods() == 3  # any fewer might miss it
    job.cancel()
    enqueue(co, 100)
    assert pods() == 3
    sql.execute(
        """select coordinator.register_worker('w', '{gpu}', '{"embed": {}}', host => 'h1')"""
    )
    sql.execute("select coordinator.exchange('w', want => 8)")
    co.set_host("gpu", "h2", capacity=0)
    assert pods() == 2
    for host in ("h1", "h3"):
        co.set_host("gpu", host, capacity=0)
    assert pods() == 1  # for what still runs


def test_runners_follow_their_own_jobs(co, pods):
    assert pods("runner") == 0
    co.register_resource("gpu", capacity=4)
    enqueue(co, 5)
    enqueue(co, 5, labels=["linux"], delay=3600)
    enqueue(co, 5, labels=["linux"], weight=2)
    co.enqueue("embed", labels=["macos"])
    co.enqueue("embed", labels=["linux"], tenant="another")
    assert pods("runner") == 2
    co.register_resource("gpu", unlimited=True)
    assert pods("runner") == 5
    co.pause("gpu")
    assert pods("runner") == 0


def test_runners_scale_from_no_host_at_all(co, pods):
    co.register_resource("gpu", per_host=2)
    enqueue(co, 5, labels=["linux"])
    assert pods("runner") == 5
    co.register_resource("gpu", declared_hosts_only=True)
    assert pods("runner") == 0
    co.set_host("gpu", "h1", capacity=3)
    assert pods("runner") == 3
