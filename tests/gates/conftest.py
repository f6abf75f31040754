import json

import pytest


class Kernel:
    """The SQL functions as methods: named arguments in, the one row out."""

    def __init__(self, conn):
        self.conn = conn

    def __getattr__(self, function):
        def call(*positional, **named):
            places = ["%s"] * len(positional) + [f"{name} => %s" for name in named]
            values = [_text(value) for value in (*positional, *named.values())]
            query = f"select * from coordinator.{function}({', '.join(places)})"
            return self.conn.execute(query, values).fetchone()

        return call

    def ask(self, resource="api", **options):
        return self.acquire(resource, options={"lease_ttl": 10**8} | options)

    def granted(self, *tickets):
        """Which of the tickets hold a lease, without giving any resource a turn."""
        return [self.inspect(ticket.id).status == "admitted" for ticket in tickets]

    def end(self, ticket, state="completed", **usage):
        token = self.inspect(ticket.id).token
        assert self.release(ticket.id, token, state, usage=usage).status == "released"

    def rows(self, query):
        return self.conn.execute(query).fetchall()

    def available(self):
        query = "select rule, available from coordinator.rates where available is not null"
        return {rule: round(level, 6) for rule, level in self.rows(query)}

    def learned(self, tenant=None):
        query = """select amount from coordinator.rates
            where rule = 'adaptive' and tenant is not distinct from %s"""
        return self.conn.execute(query, [tenant]).fetchone().amount

    def used(self):
        query = "select coalesce(tenant || ':', '') || kind, used from coordinator.budgets"
        return {kind: float(used) for kind, used in self.rows(query) if used}


def _text(value):
    if isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict)):
        return json.dumps(value)
    return value if value is None or isinstance(value, list) else str(value)


@pytest.fixture
def db(sql):
    return Kernel(sql)


@pytest.fixture
def other_db(connect):
    return Kernel(connect())
