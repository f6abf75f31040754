"""Ways to break the installed kernel, which show that the checker can fail."""

import re

import psycopg

# The functions to edit, what to find in each, and what to put there.
MUTATIONS = {
    "ledger-lock": (
        ["_open", "_try_ledger", "_wait_for_ledger"],
        r" for no key update( skip locked)?",
        "",
    ),
    "token-check": (
        ["assert_fence", "renew", "_try_leases"],
        r" and (s\.)?token = (\w+\.)?token",
        "",
    ),
    "recovery": (["_expire_leases"], r"expires_at between l\.expiry_from and l\.turn_at", "false"),
    "wake-ups": (["_tenants_settle", "_hosts_settle"], r"l := _wake\(l, .*\);", ""),
}


def edit(conn, functions, pattern, replacement):
    """Replace a pattern in installed functions. Returns the statements that put them back."""
    originals = []
    with conn.transaction():
        conn.execute("set local search_path = coordinator")
        for function in functions:
            [(source,)] = conn.execute("select pg_get_functiondef(%s::regproc)", [function])
            broken, edits = re.subn(pattern, replacement, source)
            assert edits, f"{function} no longer contains {pattern}"
            conn.execute(broken)
            originals.append(source)
    return ";".join(["set local search_path = coordinator", *originals])


def take_out(name, dsn):
    with psycopg.connect(dsn) as conn:
        edit(conn, *MUTATIONS[name])
