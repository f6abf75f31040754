"""coordinator's plain jobs, behind lanes that cannot run. Each has a priority of its own."""

from typing import Any, NamedTuple

import psycopg
from psycopg.rows import namedtuple_row

from benchmarks.common import LIMIT, Tuning, serve, settings
from benchmarks.peer_coordinator import CoordinatorPeer

PAGE = 500  # each acquire rewrites the resource's row, which one long transaction cannot prune
JOB = "enqueue('job', '{{\"sent\": 0}}', 'slots', n, {})".format
TICKET = "acquire('slots', n, lease_ttl => '1 day', {})".format


class Cause(NamedTuple):
    gate: str  # as `why` names it
    request: str  # the call that makes lane n
    before: str = ""


def hold(arguments: str) -> str:
    """Takes a slot for good, and adds one, so that the workers still have LIMIT."""
    return f"""SELECT register_resource('slots', {LIMIT + 1});
        SELECT acquire('slots', lease_ttl => '1 day', {arguments});"""


CAUSES = {
    "limit": Cause(
        "tenant_limit",
        JOB("tenant => 'hog'"),
        "SELECT set_tenant('slots', 'hog', slot_limit => 1);" + hold("tenant => 'hog'"),
    ),
    "rate": Cause(
        "tenant_rate",
        JOB("tenant => 'hog'"),
        "SELECT set_rate('slots', '1/week', tenant => 'hog');" + hold("tenant => 'hog'"),
    ),
    "budget": Cause(
        "budget",
        JOB("""tenant => 't' || n, options => '{"budget": "spend", "cost": {"usd": 1}}'""")
        + """, reserve('spend', 'all of ' || n, '{"usd": 1}', tenant => 't' || n)""",
        """SELECT set_budget('spend', '{"usd": 1}', per_tenant => true)""",
    ),
    "worker": Cause("no_worker", "enqueue('other', '{}', 'slots', n)"),
    "host": Cause(
        "host_slots",
        TICKET("host => 'full'"),
        f"SELECT register_resource('slots', per_host => {LIMIT}), set_host('slots', 'full', 1);"
        + hold("host => 'full'"),
    ),
    "owner": Cause("owner", TICKET("owner => 'gone-' || n, attached => true")),
    "model": Cause(
        "model_busy",
        JOB("""options => '{"model": "busy"}'"""),
        hold("""options => '{"model": "busy"}'"""),
    ),
}
# A cause's value is how many lanes wait for it.
TUNING: Tuning = {"slots": {"concurrency": 8} | dict.fromkeys(CAUSES, 0)}


def add_lanes(conn: psycopg.Connection[Any], cause: Cause, lanes: int) -> None:
    # Imported here, so that a worker does without.
    from tests.residency.fleet import Host

    host = Host(conn, "gpu", 100, {"busy": 10}) if cause is CAUSES["model"] else None
    conn.execute(cause.before)
    if host:
        host.settle()
    conn.execute("SELECT pause('slots')")  # or an owner would be admitted by its own call
    for first in range(1, lanes + 1, PAGE):
        conn.execute(
            f"SELECT {cause.request} FROM generate_series(%s::integer, %s::integer) n",
            [first, min(first + PAGE - 1, lanes)],
        )
    conn.execute("SELECT resume('slots')")


class SleeperPeer(CoordinatorPeer):
    tuning = TUNING

    async def install(self) -> None:
        await super().install()
        with psycopg.connect(settings().dsn, autocommit=True, row_factory=namedtuple_row) as conn:
            conn.execute("SET search_path = coordinator")
            for name, cause in CAUSES.items():
                if lanes := self.options[name]:
                    add_lanes(conn, cause, max(round(lanes * settings().scale), 1))


if __name__ == "__main__":
    serve(SleeperPeer())
