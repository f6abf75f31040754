"""Priced calls through the gateway, under a budget: the load, and the cases that are staged."""

import http.client
import json
import os
import select
import time

from tests.chaos import clients, journal, limits
from tests.support.replication import ask
from tests.support.waiting import wait_until

_PATIENCE = 60.0
_HUNG_UP = """
    select count(*) from coordinator.model_calls
    where token_id is not null and host is not null and state = 'cancelled'"""
_BROKEN_OFF = (OSError, http.client.HTTPException)


class Call:
    """The fields `seconds` and `refuse` tell the runtime what to do."""

    def __init__(self, port, secret, model, **fields):
        self.model, self.prompt = model, clients.new_key()
        self._link = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
        self._body = json.dumps({"model": model, "prompt": self.prompt, **fields})
        self._headers = {"authorization": f"Bearer {secret}"}

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        self._link.close()
        if isinstance(error, _BROKEN_OFF):
            journal.note("refused", error=kind.__name__)
        return isinstance(error, _BROKEN_OFF)

    def send(self):
        self._link.request("POST", "/inference/v1/completions", self._body, self._headers)

    def has_answer(self):
        return bool(select.select([self._link.sock], [], [], 0)[0])

    def read(self):
        response = self._link.getresponse()
        facts = {"status": response.status, "answer": json.loads(response.read())}
        facts["id"] = int(response.getheader("x-coordinator-request", 0))
        journal.note("called", model=self.model, prompt=self.prompt, **facts)
        return response.status


def caller(port):
    def call(rng):
        [model] = rng.choices([*limits.MODELS, limits.HOSTED], [8, 8, 1, 8])
        # A bound above what it will use, one below, and none.
        fields = rng.choice([*[{"max_tokens": 20}] * 6, {"max_tokens": 1}, {}])
        fields = fields | {"seconds": rng.uniform(0, 0.05)}
        fields["refuse"] = model == limits.HOSTED and rng.random() < 0.1
        with Call(port, os.environ["COORDINATOR_API_TOKEN"], model, **fields) as call:
            call.send()
            if rng.random() < 0.1:
                time.sleep(rng.uniform(0, 0.05))
            else:
                call.read()

    clients.run_loops(*[(call, 0.3)] * 3)


def _hosted(world, **fields):
    return Call(world.port, world.caller_secret, limits.HOSTED, **({"max_tokens": 1} | fields))


def _is_answered(world, status, **fields):
    with _hosted(world, **fields) as call:
        call.send()
        return call.read() == status


def _is_cut_off(world, cut):
    """The provider has the call, and would take a minute over it."""

    def was_received():
        notes = journal.read(world.folder, "provider.*")
        return any(note.get("prompt") == call.prompt for note in notes)

    with _hosted(world, seconds=_PATIENCE, stream=True) as call:
        call.send()
        wait_until(lambda: was_received() or call.has_answer(), _PATIENCE, interval=0.05)
        return was_received() and cut()


def end_badly(world):
    """A call is too dear, the provider refuses one, and a caller hangs up."""
    for step in (
        lambda: _is_answered(world, 402, max_tokens=10**6),
        lambda: _is_answered(world, 429, refuse=True),
        lambda: _is_cut_off(world, lambda: ask(world.dsn, _HUNG_UP)),  # in an earlier try
    ):
        wait_until(step, _PATIENCE, interval=0.2)


def lose_the_gateway(world):
    def kill():
        with (service := world.actors["service"]).afflicted:
            service.kill()
        return True

    wait_until(lambda: _is_cut_off(world, kill), _PATIENCE, interval=0.2)
