"""Hosts and tickets driven through the public SQL, one step at a time."""

import hashlib
from datetime import timedelta

from psycopg.types.json import Jsonb


def call(conn, function, **arguments):
    named = ", ".join(f"{name} => %({name})s" for name in arguments)
    values = {k: Jsonb(v) if isinstance(v, dict | list) else v for k, v in arguments.items()}
    return conn.execute(f"select * from coordinator.{function}({named})", values).fetchall()


def new_key(conn):
    """The hash of a new client token."""
    return hashlib.sha256(call(conn, "create_token", kind="client")[0].secret.encode()).hexdigest()


class Host:
    """An agent whose loads and unloads finish when the test says so."""

    def __init__(self, conn, name, memory, models, control="full", **settings):
        self.conn, self.name, self.control = conn, name, control
        settings = {"lease_ttl": 10**6} | settings
        for setting in settings.keys() - {"max_loaded"}:
            settings[setting] = timedelta(seconds=settings[setting])
        [row] = call(
            conn, "register_model_host", host=name, owner=name, memory=str(memory), **settings
        )
        self.token = row.token
        self.declare(models)

    def declare(self, models, error=None):
        declared = models and [
            {"name": name, "url": f"http://{self.name}/{name}"}
            | (given if isinstance(given, dict) else {"memory": given})
            for name, given in models.items()
        ]
        runtime = {"name": "rt", "kind": "process", "control": self.control, "error": error}
        self.sync(runtimes=[runtime | {"models": declared}])

    def sync(self, **arguments):
        [row] = call(self.conn, "sync_model_host", host=self.name, token=self.token, **arguments)
        self.models = {model["model"]: model for model in row.models}
        return {name: m["state"] for name, m in self.models.items() if m["state"] != "unloaded"}

    def report(self, name, found, **more):
        self.sync()
        return self.sync(reports=[self.models[name] | {"is": found, "reason": None} | more])

    def settle(self):
        """Carry out every load and unload, and return what is resident then."""
        outcomes = {"loading": "resident", "checking": "resident", "unloading": "gone"}
        states = self.sync()
        while due := [name for name, state in states.items() if state in outcomes]:
            states = self.report(due[0], outcomes[states[due[0]]])
        return sorted(states)


class Ticket:
    def __init__(self, conn, resource, options):
        self.conn = conn
        options = {"host": "a", "lease_ttl": 10**6} | options
        self.id = call(conn, "acquire", resource=resource, options=options)[0].id

    @classmethod
    def through_gateway(cls, conn, key, model, **arguments):
        self = cls.__new__(cls)
        self.conn = conn
        self.id = call(conn, "acquire_inference", hash=key, model=model, **arguments)[0].id
        return self

    @property
    def row(self):
        return call(self.conn, "inspect", id=self.id)[0]

    @property
    def admitted(self):
        return self.row.status == "admitted"

    @property
    def gate(self):
        return self.row.details.get("gate")

    @property
    def host(self):
        return self.row.details["placement"]["host"]

    def poll(self):
        return call(self.conn, "admission_status", id=self.id)[0]

    def release(self):
        assert call(self.conn, "release", id=self.id, token=self.row.token)[0].status == "released"

    def cancel(self):
        call(self.conn, "cancel", id=self.id)


class Fleet:
    def __init__(self, conn, clock):
        self.conn, self.clock = conn, clock
        self.hosts = []
        call(conn, "register_resource", name="models", unlimited=True, strict_priority=True)

    def host(self, memory, models, name="a", **settings):
        self.hosts.append(Host(self.conn, name, memory, models, **settings))
        return self.hosts[-1]

    def ask(self, model=None, resource="models", **options):
        return Ticket(self.conn, resource, {"model": model} | options)

    def hold(self, model=None, **options):
        ticket = self.ask(model, **options)
        for host in self.hosts:
            host.settle()
        assert ticket.admitted, ticket.row
        return ticket

    def use(self, model, **options):
        self.hold(model, **options).release()

    def call(self, function, **arguments):
        return call(self.conn, function, **arguments)

    def events(self, *kinds):
        return self.conn.execute(
            "select model, event, reason from coordinator.model_events"
            " where event = any(%s) order by id",
            [list(kinds)],
        ).fetchall()

    def view(self, name):
        return self.conn.execute(f"select * from coordinator.{name} order by 1").fetchall()
