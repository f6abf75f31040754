"""What has to be declared twice, for type checkers, is held together here."""

from coordinator import JobOptions, ResourceSettings, TicketOptions
from coordinator.client.async_client import AsyncClient
from coordinator.client.sync_client import SyncClient

# What clients and the service set by themselves.
PLUMBING = {
    "by_token",
    "with_tokens",
    "aliases",  # a task gives its own
    "owner",
    "attached",
    "default_lease_ttl",
    "enqueued_by",
    "trace",
    "priority_ceiling",
    "by_workspace",
}


def test_python_has_the_options_that_sql_has(sql):
    sql.execute("set search_path = coordinator")
    specs = sql.execute("select _option_specs()").fetchone()[0]
    for kind, declared in (("ticket", TicketOptions), ("job", JobOptions)):
        allowed = {
            n for n, s in specs.items() if s.get("only", kind) == kind and "private" not in s
        }
        assert declared.__optional_keys__ - {"resource", "idempotency_key"} == allowed - PLUMBING


def test_python_has_the_resource_settings_that_sql_has(sql):
    query = "select proargnames[:pronargs] from pg_proc where oid = %s::regproc"
    names = sql.execute(query, ["coordinator.register_resource"]).fetchone()[0]
    assert ResourceSettings.__optional_keys__ == set(names) - {"name", "capacity"}


def test_both_clients_have_the_same_methods():
    blocking, awaited = ({n for n in vars(c) if n[0] != "_"} for c in (SyncClient, AsyncClient))
    assert blocking == awaited
