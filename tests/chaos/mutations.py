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
# These cannot keep the load from starting, so they go in before it and get more of it.
EARLY = {
    "serial-limits": (["_serial_limit"], r"coalesce\(.*\)", "1000"),
    "serial-order": (["_pass_turns", "_waiters_from"], r"by line, id", "by line, id desc"),
    "signal-repeats": (["signal"], r"v_key := .*;", "v_key := uuid_send(gen_random_uuid());"),
    "signal-wake-ups": (["_review_signal"], r" or _kept_signal\(.*\) is not null", ""),
    "followers": (["_unique_release"], r"perform _store\(w, false\);", ""),
    "failure-reports": (["_on_ended"], r"h\.options \? 'on_failure'", "false"),
    "backfill-limits": (["_backfill"], r"_longest_hold\(r, options, v_declared\) <= v_gap", "true"),
    "victims-exit": (
        ["_own_spots"],
        r"v_spots := v_spots \|\|",
        r"v_host.held := '{}'; v_host.room := v_host.size; \g<0>",
    ),
    "call-charges": (["_charge_call"], r"used = a\.used", "used = _account.used"),
    "lost-calls": (["_priced_usage"], r"p_cause in \(.*?\)", "false"),
    "whole-gangs": (["_members"], r"coalesce\(.*\)", "1"),
}
MUTATIONS |= EARLY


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


def take_out(names, dsn):
    with psycopg.connect(dsn) as conn:
        for name in names:
            edit(conn, *MUTATIONS[name])
