"""Broken copies of the SQL fail the model and the properties, which shows that those can fail."""

import contextlib
import functools

import pytest

from tests.chaos.mutations import edit
from tests.kernel import test_corners, test_overtaking
from tests.kernel.call_machine import CallMachine
from tests.kernel.lab_machine import LabMachine
from tests.kernel.machine import AdmissionMachine
from tests.kernel.test_batches import check_batches

pytestmark = pytest.mark.direct


@functools.cache
def model(*gates):
    return lambda shared, seed: AdmissionMachine(shared, gates, seed).run(steps=100)


@functools.cache
def lab(*features):
    return lambda shared, seed: LabMachine(shared, features, seed).run(steps=60)


def calls(shared, seed):
    CallMachine(shared, seed).run(steps=80)


def batches(*gates):
    return lambda shared, seed: check_batches(shared, gates, seed)


def case(test, *arguments):
    return lambda shared, seed: test(shared.empty(), *arguments)


WAKE = r"l := _wake\(l, .*\);"
# The function, what to find in it, what to put there, and the check that must then fail.
MUTATIONS = {
    "no wake for a tenant": ("_tenants_settle", WAKE, "", model("tenants")),
    "no wake for a host": ("_hosts_settle", WAKE, "", model("hosts")),
    "no wake for a time": (
        "_wake_for_turn",
        r"if l.wake_at <= l.turn_at",
        "if false",
        model("rates"),
    ),
    "no wake for a worker": (
        "_wake_for_offers",
        r"where _serves",
        "where false and _serves",
        model(),
    ),
    "no wake for a refund": ("_budgets_settle", r" \|\| _after_refund\(.*\)", "", model("budgets")),
    "no alarm for sleepers": (
        "_finish_turn",
        r"l.alarm_at, l.wake_at",
        "l.alarm_at",
        model("rates"),
    ),
    "rate not charged": ("_rates_charge", r"_draw\(.*\)", "'{}'", model("rates")),
    "budget not charged": (
        "_budgets_charge",
        r"used = excluded.used",
        "used = '{}'",
        model("budgets"),
    ),
    "a resource's budget binds nobody": (
        "_is_under",
        r"r.budget = b.name",
        "false",
        model("budgets"),
    ),
    "the guess is the largest": ("_expected_cost", r"avg\(", "max(", model("budgets")),
    "a call waits for nothing": ("_without_calls", r"-amount", "0", calls),
    "a guess passes the limit": ("_judge_closely", r"least\(value", "greatest(value", calls),
    "a hold binds all runtimes": ("_hold_runtime", r"where host = .*;", ";", calls),
    "priority ignored": ("_lanes_by_rank", r"order by rank, ", "order by ", model()),
    "no holding back": (
        "_refuse_lane",
        r"promotion.more := false",
        "closes := false",
        model("weights"),
    ),
    "all count as starved": (
        "_refuse_lane",
        r"stop.starved := n.starved",
        "stop.starved := true",
        model("tenants", "weights"),
    ),
    "none counts as starved": (
        "_refuse_lane",
        r"stop.starved := .*;",
        "stop.starved := false;",
        case(
            test_overtaking.test_the_oldest_request_starts_between_two_gates,
            ("host", "tenant_limit"),
        ),
    ),
    "the starved ignore sleepers": (
        "_sleeps_ahead",
        r"return exists",
        "return false and exists",
        case(test_corners.test_a_starved_request_holds_nothing_behind_an_earlier_one_that_sleeps),
    ),
    "no place is kept": (
        "_keep_place",
        r"if v.id is distinct from k.kept_for",
        "if false",
        case(test_overtaking.test_a_job_starts_though_its_worker_has_a_backlog_on_another_resource),
    ),
    "newcomers start at one time": (
        "_after_service",
        r"if v_left > v_start",
        "if false",
        case(test_overtaking.test_newcomers_under_fair_share_starve_nobody, 1, 6),
    ),
    "a batch ignores shares": ("_fair_requests", r"n.step \*", "0 *", batches("fair_share")),
    "a line goes backwards": ("_pass_turns", r"by line, id", "by line, id desc", model("serial")),
    "holders' limits ignored": (
        "_pass_turns",
        r"least\(head.most, min\(most\)\)",
        "head.most",
        model("serial"),
    ),
    "a retry loses the turn": ("_serial_settle", r"(v_only\.)?is_final and ", "", model("serial")),
    "the next in line jumps the queue": (
        "_pass_turns",
        r"greatest\(w.queued_at, p_since\)",
        "w.queued_at",
        model("serial"),
    ),
    "the gone get the turn": (
        "_pass_turns",
        r"not _owner_is_gone\(options, p_caller\)",
        "true",
        model("serial", "owners"),
    ),
    "a retry by hand skips the line": (
        "_on_requeued",
        r"w := _back_in_line\(w\);",
        "",
        model("serial"),
    ),
    "a started job takes merges": ("_is_unstarted", r" and attempt = 1", "", model("unique")),
    "no job follows a late merge": (
        "_unique_release",
        r"perform _store\(w, false\);",
        "",
        model("unique"),
    ),
    "a debounce keeps old arguments": ("_merged", r"w.args := p_args;", "", model("unique")),
    "max_debounce ignored": ("_merged", r"'max_debounce'", "'none'", model("unique")),
}
PLACEMENT = {
    "backfill forgets the grace": (
        "_backfill",
        r"_longest_hold\(r, options, v_declared\)",
        "_time_limit(r, options, v_declared)",
        lab("backfill"),
    ),
    "no backfill": ("_consider", r"is null and r.backfill", "is null and false", lab("backfill")),
    "equals are preempted": (
        "_is_lower",
        r"p_static < p_wish.static",
        "p_static <= p_wish.static",
        lab("preemption"),
    ),
    "the oldest is preempted": (
        "_victims_on",
        r"admitted_at desc, job desc",
        "admitted_at, job",
        lab("preemption"),
    ),
    "a gang outlives a member": ("_member_ends", r"perform _give_way.*;", "", lab("gangs")),
    "a part spans devices": (
        "_pick_slots",
        r"if p_per_device is null",
        "if true",
        lab("devices"),
    ),
}
MUTATIONS |= PLACEMENT


@contextlib.contextmanager
def mutated(kernel, function, pattern, replacement):
    undo = edit(kernel.conn, [function], pattern, replacement)
    try:
        yield
    finally:
        kernel.conn.rollback()
        kernel.conn.execute(undo)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in PLACEMENT)) for name in MUTATIONS],
)
def test_a_broken_kernel_fails(shared, kernel, name):
    *mutation, check = MUTATIONS[name]
    with mutated(kernel, *mutation):
        seed = next((seed for seed in range(30) if fails(check, shared, seed)), None)
    assert seed is not None
    passes_unbroken(check, shared, seed)  # so the mutation was the cause


@functools.cache
def passes_unbroken(check, shared, seed):
    check(shared, seed)


def fails(check, shared, seed):
    try:
        check(shared, seed)
    except AssertionError:
        return True
    return False
