"""How failures rest a template."""

import pytest

from coordinator.runners.provisioner.config import Template
from coordinator.runners.provisioner.fleet import Machine
from coordinator.runners.provisioner.templates import Templates


class Rig:
    def __init__(self, monkeypatch):
        self.now, self.machines = 0.0, []
        monkeypatch.setattr("coordinator.runners.provisioner.templates.time", self)
        self.templates = Templates({"t": Template(labels=["a"], maximum=10)}, self.machines)

    def monotonic(self):
        return self.now

    def launch(self, **state):
        self.machines.append(Machine("name", "t", since=self.now, **state))
        return self.machines[-1]

    def fail(self, machine):
        self.now += 1
        self.machines.remove(machine)
        self.templates.failed(machine, "no luck")

    def free(self, after=0):
        self.now += after
        return self.templates.free_slots()["t"]


@pytest.fixture
def rig(monkeypatch):
    return Rig(monkeypatch)


def test_boots_that_were_lost_together_hold_up_no_others(rig):
    first, second, *_ = [rig.launch(started=True) for _ in range(4)]
    rig.fail(first)
    assert rig.free() == 0
    rig.fail(second)
    assert rig.free(1) == 8
    assert "problem" in rig.templates.advertisement()[0]
    rig.free(301)
    assert "problem" not in rig.templates.advertisement()[0]


def test_after_two_lost_boots_in_a_row_machines_are_tried_singly_for_a_while(rig):
    rig.launch(started=True)
    for _ in range(2):
        rig.free(5)
        rig.fail(rig.launch(started=True))
    assert (rig.free(1), rig.free(1)) == (0, 1)
    rig.launch(started=True)
    rig.templates.worked("t", booted=False)
    assert (rig.free(800), rig.free(200)) == (0, 8)


def test_a_start_that_works_ends_the_trouble_of_one_that_failed(rig):
    rig.fail(rig.launch())
    assert (rig.free(), rig.free(2)) == (0, 1)
    rig.launch(starting=True)
    assert rig.free() == 0
    rig.templates.worked("t", booted=False)
    assert rig.free() == 9
