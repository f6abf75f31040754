import pytest

from coordinator import Coordinator

FILE = """
[retention]
history = "90 days"

[resources.gpu]
per_host = 4
aging = "off"
lease_ttl = 45
hosts = { big-box = 8 }
tenants.acme = { slot_limit = 2, share = 1.5, rate = "10/min" }

[resources."llm api"]
rate = "500/min"
adaptive = true
tenant_rate = "50/min"
queue_timeout = "1h30m"

[budgets.spend]
limits = { usd = 50 }
per_tenant = true
tenants.acme = { usd = 500 }

[schedules.nightly]
cron = "0 3 * * *"
task = "report"
args = { since = 2031-01-01 }
options = { budget = "spend", tenant = "acme" }
"""


@pytest.fixture
def apply(cli):
    def apply(text, *options, run=cli):
        (cli.folder / "fleet.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return run("apply", "fleet.toml", *options)

    return apply


def test_a_dry_run_shows_what_applying_does_and_a_repeat_does_nothing(apply, sql):
    before = sql.execute("table coordinator.changes").fetchall()
    *planned, summary = apply(FILE, "--dry-run").stdout.splitlines()
    assert sql.execute("table coordinator.changes").fetchall() == before
    assert summary == f"{len(planned)} changes would be made."
    assert "+ host gpu big-box: capacity = 8" in planned
    assert '~ retention: retention = "30 days" -> "90 days"' in planned

    assert apply(FILE).stdout.splitlines()[:-1] == planned
    assert apply(FILE).stdout == "Nothing to change.\n"
    typed = "\ufeff" + FILE.replace("\n", "\r\n\r\n").replace("lease_ttl", "Lease-TTL")
    assert apply(typed).stdout == "Nothing to change.\n"


def test_what_is_left_out_of_a_resource_is_reset_and_the_rest_is_left_alone(apply, cli):
    apply(FILE)
    cli("resource", "pause", "gpu")
    changes = apply("[resources.gpu]\nper_host = 2", run=cli.json)
    assert {(c["kind"], c["setting"], c["new"]) for c in changes} == {
        ("resource", "per_host", 2),
        ("resource", "aging", "00:00:01"),
        ("resource", "lease_ttl", None),
        ("tenant", "slot_limit", None),
        ("tenant", "share", None),
        ("rate", "rate", None),
        ("host", "capacity", None),
    }


def test_a_mistake_names_its_key_and_changes_nothing(apply, cli, sql):
    for old, new, named in [
        ("per_host = 4", "per_hots = 4", "resources.gpu.per_hots is not a setting"),
        ("per_host = 4", "per_host = 0", "resources.gpu: per_host must be at least 1"),
        ("per_host = 4", "unblock_cap = -1", "resources.gpu: unblock_cap must be at least 0"),
        ("per_host = 4", "per_host = 1.5", "resources.gpu.per_host: invalid input"),
        ("per_host = 4", "per_host = 4\nPER_HOST = 4", "is given twice"),
        ("lease_ttl = 45", 'lease_ttl = "soon"', "resources.gpu.lease_ttl: invalid input"),
        ("share = 1.5", "share = 0", "resources.gpu.tenants.acme: share"),
        ("share = 1.5", "share = nan", "cannot be stored as JSON"),
        ('"500/min"', '"fast"', 'resources."llm api": cannot read the rate'),
        ('"500/min"', "500", 'resources."llm api".rate: must be text'),
        ("{ big-box = 8 }", "8", "resources.gpu.hosts must be a table"),
        ("{ usd = 500 }", "{ eur = 500 }", "budgets.spend.tenants.acme: limits names the kind"),
        ('task = "report"', "", "schedules.nightly.task is missing"),
        ("0 3 * * *", "0 25 * * *", "schedules.nightly: "),
        ('"90 days"', '"1 s"', "retention: a retention must be"),
        ("[retention]", "[retension]", "retension is not a setting"),
        ("[retention]", "[retention", "line 2"),
        ("[retention]", "[models.gpt-4.1]", "a dot in it needs quotes"),
        ("[retention]", "[models.qwen3:8b]", "a colon or a slash needs quotes"),
        ("share = 1.5", 'share = "1,5"', '"1,5" is not a plain number'),
    ]:
        assert named in apply(FILE.replace(old, new), run=cli.refuses)
    assert "not UTF-8" in apply(FILE.encode("utf-16"), run=cli.refuses)
    assert sql.execute("select resources from coordinator.totals").fetchone() == (1,)
    assert sql.execute("table coordinator.budgets").fetchall() == []


def test_a_pasted_no_break_space_in_a_duration_is_a_space(dsn):
    with Coordinator(dsn) as co:
        [change] = co.apply({"retention": {"history": "60\xa0days"}})
    assert change["new"] == "60 days"


HOSTS = "[resources.gpu]\nper_host = 4\nhosts = { big = 8 }\n"


def slots(sql):
    return dict(sql.execute("select host, capacity from coordinator.hosts").fetchall())


def test_a_host_that_an_operator_took_out_stays_out(apply, sql):
    apply(HOSTS)
    sql.execute("select coordinator.set_host('gpu', unnest('{big,small}'::text[]), 0)")
    assert apply(HOSTS).stdout.splitlines() == [
        "! host gpu big: capacity stays 0, since an operator took it out of service",
        "Nothing to change.",
    ]
    assert apply(HOSTS.replace("8", "0")).stdout == "Nothing to change.\n"
    apply(HOSTS)
    assert slots(sql) == {"big": 0, "small": 0}
    sql.execute("select coordinator.set_host('gpu', 'big', null)")
    apply(HOSTS)
    assert slots(sql) == {"big": 8, "small": 0}


def test_a_host_that_the_file_took_out_follows_the_file_until_an_operator_does_too(apply, sql):
    for by_operator, expected in [(False, 8), (True, 0)]:
        apply(HOSTS.replace("8", "0"))
        assert slots(sql) == {"big": 0}
        if by_operator:
            sql.execute("select coordinator.set_host('gpu', 'big', 0)")
        apply(HOSTS)
        assert slots(sql) == {"big": expected}


def test_what_an_operator_paused_drained_or_suspended_stays_so(apply, cli, sql):
    declared = FILE + "[workspaces.acme]\nmax_priority = 5\n"
    apply(declared)
    sql.execute("""
        set search_path = coordinator;
        select pause('gpu'), drain('llm api'), pause_schedule('nightly'),
            set_workspace('acme', state => 'suspended')
    """)
    changed = declared.replace("45", "50").replace("0 3", "0 4").replace("= 5\n", "= 6\n")
    assert {each["setting"] for each in apply(changed, run=cli.json)} == {
        *("lease_ttl", "cron", "max_priority")
    }
    assert "state is not a setting" in apply(declared + 'state = "active"', run=cli.refuses)


LAB = """
[resources.gpu]
per_host = 4
backfill = true
max_time_limit = "1d"
declared_hosts_only = true
hosts.a = { capacity = 8, tags = ["a100"], disabled_slots = [5] }
hosts.b = {}
"""


def test_the_file_declares_hosts_with_their_tags_and_leaves_slots_that_an_operator_disabled(
    apply, sql, cli
):
    def hosts():
        query = "select host, capacity, tags, disabled_slots from coordinator.hosts where declared"
        return {host: rest for host, *rest in sql.execute(query)}

    assert {
        '+ resource gpu: max_time_limit = "1 day"',
        '+ host gpu a: tags = ["a100"]',
        "+ host gpu a: disabled_slots = [5]",
        "+ host gpu b: declared = true",
    } <= set(apply(LAB).stdout.splitlines())
    assert apply(LAB).stdout == "Nothing to change.\n"
    assert hosts() == {"a": [8, ["a100"], [5]], "b": [4, [], []]}

    cli("resource", "host", "gpu", "a", "--disabled-slots", "1,5")
    kept = "! host gpu a: disabled_slots stays [1, 5], since an operator disabled 1"
    assert apply(LAB).stdout.splitlines() == [kept, "Nothing to change."]
    smaller = LAB.partition("hosts.a")[0] + "hosts.a = {}"
    assert "- host gpu b: declared = true" in apply(smaller).stdout
    assert hosts() == {"a": [4, [], [1]]}

    for wrong, message in {
        ("[5]", '"5"'): "hosts.a.disabled_slots must be a list of slot numbers",
        ("[5]", "[8]"): 'hosts.a: host "a" has the slots 0 to 7',
        ("= 8", "= 1.5"): "hosts.a.capacity must be a number of slots",
        ("tags", "tag"): "hosts.a.tag is not a setting",
    }.items():
        assert message in apply(LAB.replace(*wrong), run=cli.refuses)
