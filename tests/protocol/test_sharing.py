"""Workspaces take turns on an installation's machines."""

from collections import Counter

import pytest

from tests.protocol.world import LINUX, template

GPU = ["gpu"]


class Shared:
    def __init__(self, world, count=2):
        self.spaces = [world, *(world.neighbour() for _ in range(count - 1))]
        self.provisioner = world.installation(*self.spaces)

    def run(self, *templates, **poll):
        """Starts what a poll brings: the place of each one's workspace, and how to end it."""
        started = []
        for made in self.provisioner.poll(*templates, **poll)["reservations"]:
            place = [each.id for each in self.spaces].index(made["workspace_id"])
            for _ in range(made["count"]):
                machine = self.provisioner.start(made["reservation_id"])
                started.append((place, self._ending(machine, made["labels"])))
        return started

    def _ending(self, machine, labels):
        lease = machine.register(labels).claim()
        return lambda: (lease.finish(), self.provisioner.report(machine.name, "terminated"))

    def one_at_a_time(self, count, *templates):
        order = []
        for _ in range(count):
            [(place, end)] = self.run(*templates, slots=1)
            order.append(place)
            end()
        return order


@pytest.mark.parametrize("settings", [{}, {"capacity": 1}, {"capacity": 3}, {"rate": "1000/min"}])
def test_they_take_turns_at_a_single_machine_whatever_else_limits_them(world, settings):
    shared, resource = Shared(world, 3), world.resource(**settings)
    for space, jobs in zip(shared.spaces, (6, 1, 3), strict=True):
        space.enqueue(jobs, resource=resource)
        world.clock.advance(1)
    assert shared.one_at_a_time(8) == [0, 1, 2, 0, 2, 0, 2, 0]


def test_a_free_machine_goes_to_whoever_holds_the_fewest(world):
    shared = Shared(world)
    world.enqueue(20)
    assert len(shared.run(slots=4)) == 4
    shared.spaces[1].enqueue(20)
    assert shared.one_at_a_time(3) == [1, 1, 1]
    assert Counter(place for place, _ in shared.run(slots=6)) == {0: 1, 1: 5}


@pytest.mark.parametrize("large", [GPU, [*GPU, *LINUX]])
def test_machines_of_another_kind_do_not_count(world, large):
    shared = Shared(world)
    world.enqueue(3)
    assert len(shared.run()) == 3
    for space in shared.spaces:
        space.enqueue(2, GPU)
        world.clock.advance(1)
    offered = template(LINUX, 0), template(large, 1, "gpu")
    assert shared.one_at_a_time(4, *offered) == [0, 1, 0, 1]


def test_nor_do_they_within_one_poll(world):
    shared = Shared(world)
    world.enqueue(10)
    for space in shared.spaces:
        world.clock.advance(1000)
        space.enqueue(8, GPU)
    answer = shared.provisioner.poll(template(), template(GPU, 4, "gpu"), budget=14)
    assert sorted(each["count"] for each in answer["reservations"]) == [2, 2, 10]


def test_priority_orders_a_workspaces_own_jobs(world):
    shared, resource = Shared(world), world.resource(capacity=1)
    world.enqueue(2, LINUX, resource)
    world.enqueue(2, GPU, resource, priority=100)
    shared.spaces[1].enqueue(4, LINUX, resource)
    shared.one_at_a_time(8, template(), template(GPU, key="gpu"))
    query = "select labels from history where tenant = %s order by token"
    assert [labels for (labels,) in world.rows(query, world.name)] == [GPU, GPU, LINUX, LINUX]


def test_idle_machines_are_shared_too(world):
    shared = Shared(world)
    machines = [shared.provisioner.start() for _ in range(4)]
    for machine in machines:
        machine.enroll()
    for space in shared.spaces:
        space.enqueue(4)
    assert shared.provisioner.poll(slots=0, budget=0)["newly_reserved_count"] == 4
    assert sorted(Counter(each.row.workspace_id for each in machines).values()) == [2, 2]


def test_a_cap_spans_the_installations_provisioners_and_leaves_the_slots_to_others(world):
    shared, resource = Shared(world), world.resource(capacity=5)
    world.rows("select set_workspace(%s, max_machines => 2)", world.name)
    for space in shared.spaces:
        space.enqueue(10, resource=resource)
        world.clock.advance(1)
    started = shared.run()
    assert Counter(place for place, _ in started) == {0: 2, 1: 3}
    world.enqueue(5)
    second = world.installation(world)
    assert second.poll()["reservations"] == []
    waiting = world.waiting(second.poll, wait=30)
    dict(started)[0]()
    assert [each["count"] for each in waiting.result()["reservations"]] == [1]
    waiting = world.waiting(second.poll, wait=30)
    world.rows("select set_workspace(%s, max_machines => 3)", world.name)
    assert [each["count"] for each in waiting.result()["reservations"]] == [1]


def test_a_workspaces_own_machines_have_no_cap(world):
    world.rows("select set_workspace(%s, max_machines => 0)", world.name)
    world.enqueue(3)
    assert world.installation(world).poll()["reservations"] == []
    assert world.provisioner().poll()["reservations"][0]["count"] == 3
