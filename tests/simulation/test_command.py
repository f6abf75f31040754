"""`coordinator simulate`: its flags, what it prints, and what it leaves behind."""

import signal
from xml.etree import ElementTree

import psutil
import pytest

from tests.support import wait_until

TRACE = "submitted,started,duration,weight,tenant\n0,0,60,2,<b>\x1b[2J\n10,70,60,1,acme\n"


@pytest.fixture
def arguments(cli, one_server):
    (cli.folder / "jobs.csv").write_text(TRACE)
    return "simulate", "gpu", "--trace", "jobs.csv"


def texts_of(path):
    return [each.text for each in ElementTree.fromstring(path.read_text()).iter() if each.text]


def test_a_table_and_a_chart_show_the_past_beside_the_prediction(cli, arguments):
    done = cli(*arguments, "--set", "capacity=2", "--chart", "waits.svg")
    lines = [line.split() for line in done.stdout.splitlines()]
    assert lines[0] == ["gpu:", "2", "requests", "in", "jobs.csv,", "over", "10s"]
    assert ["as", "it", "was", "2", "30s", "30s", "57s", "1m", "0", "█" * 20] in lines
    assert ["would", "be", "2", "25s", "25s", "47.5s", "50s", "0", "█" * 17] in lines
    assert ["acme", "would", "be", "1", "50s", "50s", "50s", "50s"] in lines
    assert ["would", "be", "100%", "2", "3m", "2m", "0", "0s"] in lines
    assert "never submitted" in done.stdout
    assert "\x1b" not in done.stdout
    assert done.stderr.startswith("coordinator: Replaying: ")
    assert {"acme, would be: 50s", "size 1, as it was: 1m"} < set(
        texts_of(cli.folder / "waits.svg")
    )


def test_lists_of_values_make_curves(cli, arguments):
    asked = "--set", "capacity=2,3", "--set", "Aging=off, 1h"
    study = cli.json(*arguments, *asked, "--chart", "waits.svg")
    assert [
        (*point["settings"].values(), round(point["mean_wait"])) for point in study["curve"]
    ] == [*((2, "off", 25), (2, "1h", 25), (3, "off", 0), (3, "1h", 0))]
    assert {"■ aging=off", "■ aging=1h", "capacity", "25s"} < set(
        texts_of(cli.folder / "waits.svg")
    )
    last = cli.json(*arguments, "--set", "capacity=2", "--since", "5s")
    assert (last["requests"], round(last["mean_wait"])) == (1, 0)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("capasity=2", "'capasity' is not a setting that can be replayed; did you mean capacity?"),
        ("share=2", "did you mean tenants.NAME.share?"),
        ("gpus.a.share=2", "'gpus.a.share' is not a setting"),
        ("tenant_limit=many", "tenant_limit: "),
        ("tenant_limit=-1", "tenant_limit must be at least"),
        ("tenant_limit=", "tenant_limit needs a value"),
        ("tenant_limit=1,,2", "tenant_limit needs a value"),
        ("tenant_limit=1,000", "'1,000' is ambiguous"),
        ("tenant_limit", "'tenant_limit' is not NAME=VALUE"),
        ("Capacity=3", "capacity is given twice"),
        ("rate=often", "cannot read the rate"),
        ("tenants.acme.share=2", "tenants.acme.share has no effect without fair_share=true"),
        ("tenants.amce.slot_limit=2", "no such tenant takes part"),
        ("budgets.spend.usd=2", "no such budget takes part; there are none"),
        ("hosts=2", "hosts has no effect without per_host"),
        ("per_host=2", "no host is known"),
        ("time_limit=0", "time_limit must be above 0"),
        ("preemptible=2", "preemptible must be true or false"),
        ("time_limit=long", "time_limit: 'long' is not a duration"),
        (f"max_depth={','.join('1' * 65)}", "limit of 64 replays"),
    ],
)
def test_a_bad_setting_is_named(cli, arguments, setting, message):
    status = 2 if setting in ("tenant_limit", "tenant_limit=1,000") else 1
    assert message in cli(*arguments, "--set", "capacity=2", "--set", setting, status=status).stderr


def test_a_budget_can_be_made_up_but_not_its_kind_of_charge(cli, arguments):
    asked = *arguments, "--set", "capacity=4", "--set", "budget=b", "--set"
    assert cli.json(*asked, "budgets.b.requests=1")["never_started"] == 1
    assert "budgets.b.uds: nothing is charged so" in cli.refuses(*asked, "budgets.b.uds=1")


def test_it_needs_demand_and_a_place_for_its_chart(cli, arguments):
    assert "--since 30d, or --trace" in cli("simulate", "gpu", status=2).stderr
    assert ".svg" in cli(*arguments, "--chart", "waits.png", status=2).stderr
    assert "none.csv: No such file" in cli.refuses("simulate", "default", "--trace", "none.csv")


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_its_server_and_folder_go_however_it_ends(cli, open_folder, ending):
    (cli.folder / "jobs.csv").write_text(
        "submitted,duration\n" + "".join(f"{n},5\n" for n in range(50_000))
    )
    command = "simulate", "gpu", "--trace", "jobs.csv", "--set", "capacity=1,2,3"
    process = cli.start(*command, env={"TMPDIR": str(open_folder)})
    assert "Replaying" in process.stderr.readline()
    [pid_file] = open_folder.rglob("postmaster.pid")
    server = psutil.Process(int(pid_file.read_text().split()[0]))
    process.send_signal(ending)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    wait_until(lambda: cli.is_dead(server) and not list(open_folder.iterdir()))
