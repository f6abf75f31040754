"""What becomes of each column and option that can hold text. A new one must be added here."""

from tests.erasure.marked import COLUMNS, Marked, maintain_until, pass_days, places, set_up

ATTEMPT = "state task owner host also_slots"
# The tenant's own text. The test below puts a marker in each, and sees it go.
ERASED = {
    "_archive": "cause options usage error args result",
    "_history": "cause options usage error args result",
    "_waiting": "options args",
    "_lease": "options args",
    "_merge": "request args",
    "_mark": "data",
    "_key": "key",
    "_step": "name result",
    "_receipt": "operation key output error kind",
    "_progress": "message",
    "_signal": "name payload",
    "_signal_wait": "name key",
    "_timer": "key",
    "_spawn": "key",
    "_retryable": "key",
    "_output_chunk": "bytes",
    "_batch": "directory",
    "_schedule": "name args options",
    "_change": "name old new",
    "_reservation": "reservation",
    "_execution": "ids claim_key cause",
    "_event": "payload",
}
# These go with their row, or with the rest of it.
ERASED_TOO = {
    "_waiting": "parked task",
    "_lease": "owner host task declared also_slots",
    "_mark": "kind owner",
    "_key": "tenant",
    "_step": "receipt",
    "_receipt": "receipt tenant state waiters",
    "_signal": "key",
    "_signal_wait": "signal",
    "_spawn": "digest fingerprint",
    "_retryable": "task path",
    "_output_chunk": "stream",
    "_output_stream": "stream",
    "_schedule": "cron timezone missed overlap task resource skip_reason",
}
# The names and amounts by which work is counted: tenant, task, user, host, unit. Also states.
COUNTED = {
    "_archive": ATTEMPT,
    "_history": ATTEMPT,
    "_hourly": "tenant task submitted_by unit",
    "_total": "tenant task submitted_by unit",
    "_long_hold": "tenant task submitted_by",
    "_account": "tenant limits used",
    "_correction": "account amounts",
    "_reservation": "account tenant asked granted used",
    "_batch": "name resource",
    "_spawn": "path task",
    "_replay": "path",
    "_execution": "announced_status state",
    "_event": "type",
    "_change": "role actor application kind part setting",
    "_erasure": "tenant batch within stage",
    "_erasing": "state",
}
# Admission's own notes, which hold such names and the options that make a lane.
ADMISSION = {
    "_arrival": "shape",
    "_bucket": "tenant levels",
    "_claim": "host",
    "_dependency": "path target_path",
    "_lane": "task tenant shape awaits met",
    "_ledger": "alarm_owner awake opened closed resting",
    "_mail": "kind path tasks tenant",
    "_memory_claim": "host",
    "_memory_use": "host",
    "_passed_over": "condition",
    "_permit": "charged",
    "_permit_wait": "tenant options",
    "_promise": "host tenant",
    "_running": "host tenant owner",
    "_running_charge": "account tenant granted",
    "_tenant_queue": "tenant awaits",
    "_wait": "condition terms",
}
# What operators and machines say of themselves: settings, tokens, workers, runners and models.
OPERATORS = {
    "_access": "role level",
    "_housekeeping": "sealed_writers",
    "_admin_call": "key request salt",
    "_advertisement": "templates",
    "_attempt_token": "hash",
    "_budget": "name limits period time_zone",
    "_draining_release": "name",
    "_host": "host tags",
    "_instance": "provider_runner_id launch_kind state labels enrolled_labels template_key "
    "provider_kind protocol_version capabilities reason first_seen",
    "_inventory": "name",
    "_model": "host runtime model kind control url down state reason error",
    "_model_event": "host runtime model event reason details",
    "_model_host": "host owner",
    "_model_name": "name runtime_model key details",
    "_model_setting": "key name currency fallbacks",
    "_old_secret": "hash prefix",
    "_rate": "tenant given rules",
    "_resource": "name state gates backend model location metadata budget",
    "_revision": "version_num",
    "_runner_reservation": "labels kind ended_as",
    "_runner_settings": "installation_workspaces reserved_labels",
    "_runtime": "name url key_header models",
    "_session": "labels capabilities host",
    "_tenant": "tenant",
    "_token": "hash prefix kind name settings spent_by workspace_budgets",
    "_worker": "owner host task_names tasks options",
    "_workspace": "name state budgets",
}

NO_TEXT = ["integer", "number", "boolean", "seconds", "time", "size", "keep_alive"]
# Who asked, for what, and where it ran.
KEPT_OPTIONS = """
    tenant owner host submitted_by enqueued_by by_token with_tokens batch aliases release
    capabilities cost also budget tree_budget price billed metered least_cost depends_on
    on_dependency_failure labels requires gang members part_of device_indexes model model_host
    reserve_models alone lasts trusted impatient planned_limit usual_timeout
"""
# No caller can set these, so they are not declared.
KEPT_NOTES = "path ancestry failed_tasks erased_at erased_by"


def columns(*decisions):
    return sorted(
        f"{table}.{column}"
        for decision in decisions
        for table, names in decision.items()
        for column in names.split()
    )


def test_every_column_that_can_hold_text_is_decided_once(kernel):
    existing = sorted(f"{table}.{column}" for table, column in kernel.rows(COLUMNS))
    assert columns(ERASED, ERASED_TOO, COUNTED, ADMISSION, OPERATORS) == existing


def test_every_option_that_can_hold_text_is_decided_once(kernel):
    kernel.run("set search_path = coordinator")
    declared = kernel.value("select _option_specs()")
    texts = [name for name, spec in declared.items() if spec.get("type") not in NO_TEXT]
    erased = declared.keys() & kernel.value("select _erased_options('erasure')")
    assert sorted([*erased, *KEPT_OPTIONS.split()]) == sorted(texts)


def test_what_is_said_to_be_erased_is(kernel, clock, co):
    set_up(kernel)
    acme = Marked(kernel, "acme", "MARKER")
    kernel.set_retention(history="3 days")
    forgotten = acme.start("forgotten")  # its steps outlast its history
    acme.work(forgotten)
    kernel.release(*forgotten)
    kernel.run("delete from coordinator._history")
    clock.advance(1)
    archived = acme.start("archived")
    acme.fail(archived)
    kernel.release(*acme.start("archived"), result=acme.text, usage=acme.text)
    pass_days(kernel, clock, 2)
    acme.ended(), acme.batch(), acme.live()
    assert sorted(places(kernel, "MARKER")) == columns(ERASED)

    erasure = co.erase(tenant="acme", wait=0)
    assert erasure.running == [id for id, _ in acme.holding]
    acme.stop()
    maintain_until(kernel, lambda: not kernel.rows("table coordinator._erasing"))
    assert places(kernel, "MARKER") == set()

    left = """select distinct key from coordinator._attempts, jsonb_each(options)
        where jsonb_path_exists(value, '$.** ? (@.type() == "string")')"""
    assert set(kernel.column(left)) <= {*KEPT_OPTIONS.split(), *KEPT_NOTES.split(), "run_at"}
