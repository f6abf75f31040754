"""Finding, reading and retrying jobs in Chromium."""

import base64
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from coordinator import PermanentFailure, current_job
from tests.residency.fleet import Host, Ticket, call
from tests.support.command import run_inline

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]  # a browser starts slowly under load

# Their own text has none of the words that they print.
NOISY = (
    r"seq 40000; sleep 0.1; printf 'caf\303\251 \377 \033[31mr''ed\033[0m\n' >&2;"
    " echo attempt $COORDINATOR_ATTEMPT ran out of memory >&2; exit 3"
)
BURIED = "echo no' 'disk >&2; sleep 0.1; seq 40000; exit 1"


def work(lab):
    with ThreadPoolExecutor() as other:  # the browser has this thread's event loop
        other.submit(lab.co.work, 8, until_empty=True).result()


@pytest.fixture(scope="module")
def commands(lab, tmp_path_factory):
    """The ids of failed commands: two that were submitted, and two lines of a batch."""
    co, file = lab.co, tmp_path_factory.mktemp("batch") / "lines"
    co.register_resource("cpu", capacity=4)
    jobs = {
        "submitted": co.submit(["sh", "-c", NOISY], resource="cpu", name="train", retries=1).id,
        "buried": co.submit(["sh", "-c", BURIED], resource="cpu").id,
    }
    file.write_text(f"seq 9000; echo short' 'end; exit 1\n{NOISY}")
    run_inline(["batch", file, "-r", "cpu", "--name", "b", "--detach", "--dsn", lab.dsn])
    worker = ["worker", "--shell", "-r", "cpu", "--until-empty", "--dsn", lab.dsn]
    subprocess.run([sys.executable, "-m", "coordinator", *worker], check=True)
    jobs["short line"], jobs["line"] = sorted(row.id for row in co.history(task="shell:b"))
    return jobs


def cancelled(lab, task, **options):
    job = lab.co.enqueue(task, **options)
    lab.co.cancel(job.id)
    return job.id


def test_output_is_text_with_its_end_in_view(site, commands, expect):
    for id, end in [
        (commands["submitted"], "attempt 2 ran out of memory"),
        (commands["buried"], "no disk"),
        (commands["short line"], "short end"),
        (commands["line"], "attempt 1 ran out of memory"),
    ]:
        site.open(f"jobs/{id}")
        assert site.has_in_view(end), end
        expect(site.main).not_to_contain_text("more characters")
    expect(site.main).to_contain_text("café \\xff red")


def test_each_attempt_has_its_output(site, commands, expect):
    site.open(f"jobs/{commands['submitted']}")
    site.main.locator(".output").last.evaluate("box => box.scrollTop = -1000")
    site.main.get_by_role("link", name="output of attempt 1").first.click()
    expect(site.main).to_contain_text("attempt 1 ran out of memory")
    assert site.has_in_view("attempt 1 ran out of memory")
    site.open("history?task=shell")
    site.row_of(commands["submitted"]).last.get_by_role("link").first.click()
    expect(site.main).to_contain_text("attempt 1 ran out of memory")


def test_the_end_of_a_huge_chunk_is_reached(site, lab):
    job = lab.co.enqueue("raw").id
    lab.sql.execute("""select coordinator.register_worker('raw', '{default}', '{"raw": {}}')""")
    call(lab.sql, "exchange", owner="raw", want=1)
    [[token]] = lab.sql.execute("select token from coordinator.leases where id = %s", [job])
    chunks = [
        {"id": job, "token": token, "sequence": n, "stream": "stdout"}
        | {"data": base64.b64encode(data).decode()}
        for n, data in enumerate([b"line\n" * 500_000, b"the last words\n"])
    ]
    lab.sql.execute("select coordinator.append_output(%s)", [json.dumps(chunks)])
    site.open(f"jobs/{job}")
    assert site.has_in_view("the last words")
    call(lab.sql, "release", id=job, token=token)


def test_history_names_and_finds_a_command(site, commands, expect):
    site.open("history?resource=cpu")
    expect(site.row_of(commands["submitted"]).first).to_contain_text("train: sh -c 'seq 40000;")
    site.page.get_by_label("Command contains").fill("SEQ 9000")
    site.page.keyboard.press("Enter")
    expect(site.main.locator("tbody tr")).to_have_count(1)
    expect(site.row_of(commands["short line"])).to_contain_text("seq 9000; echo short")


def test_history_holds_still_and_retry_names_its_job(site, lab, expect):
    page, chosen = site.page, cancelled(lab, "still")
    site.open("history?task=still")
    box = page.get_by_role("button", name=f"Retry {chosen}").bounding_box()
    later = cancelled(lab, "still")
    site.refresh()
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    expect(page.get_by_role("dialog")).to_contain_text(f"job {chosen} (still)")
    page.get_by_role("button", name="Yes").click()
    expect(site.row_of(chosen)).to_contain_text("now waiting")
    assert call(lab.sql, "inspect", id=later)[0].status == "terminal"
    page.get_by_role("link", name="Show newer").click()
    expect(site.row_of(later)).to_be_visible()


@pytest.mark.parametrize("address", ["queue?resource=", "resource?name="])
def test_no_row_moves_under_the_pointer(site, lab, expect, address):
    page, name = site.page, address[:5]
    lab.co.register_resource(name, capacity=3)
    if name == "queue":
        lab.co.pause(name)
    first, second, third = (Ticket(lab.sql, name, {}).id for _ in range(3))
    site.open(address + name)
    button = page.get_by_role("button", name=f"Cancel {second}")
    button.hover()
    place = button.bounding_box()
    site.refresh()
    expect(page.locator("#live")).to_have_text("Live")  # nothing would move
    leave = (
        lab.co.cancel
        if name == "queue"
        else lambda id: call(
            lab.sql, "release", id=id, token=call(lab.sql, "inspect", id=id)[0].token
        )
    )
    leave(first)
    site.refresh()
    assert button.bounding_box() == place
    expect(page.locator("#live")).to_have_text("Held")
    page.mouse.move(0, 0)
    expect(site.row_of(first)).to_have_count(0)
    expect(site.row_of(third)).to_be_visible()
    expect(page.locator("#live")).to_have_text("Live")


def test_retry_is_offered_only_where_it_would_work(site, lab, expect):
    lab.co.task(name="mended")(lambda: None)
    done = cancelled(lab, "mended", tenant="retrier")
    lab.co.retry(done)
    work(lab)
    waiting, twice = (cancelled(lab, "unserved", tenant="retrier") for _ in range(2))
    for id in (waiting, twice):
        lab.co.retry(id)
    lab.co.cancel(twice)
    lab.co.register_resource("gone")
    homeless = cancelled(lab, "unserved", tenant="retrier", resource="gone")
    call(lab.sql, "drop_resource", resource="gone")
    site.open("history?tenant=retrier&state=cancelled")
    expect(site.main.locator("tbody tr")).to_have_count(5)
    expect(site.main.locator("tbody button")).to_have_count(1)
    expect(site.row_of(twice).first.get_by_role("button", name="Retry")).to_be_visible()
    expect(site.row_of(done)).to_contain_text("now completed")
    expect(site.open(f"jobs/{homeless}").get_by_role("button")).to_have_count(0)


def test_a_wide_tree_shows_what_failed(site, lab, expect):
    lab.co.register_resource("forest", capacity=20)

    @lab.co.task(resource="forest")
    def leaf(n: int):
        if n == 209:
            raise PermanentFailure("a bad shard")

    @lab.co.task(resource="forest")
    def branch(n: int):
        if n == 99:  # only the last child has children, and it gets over their failure
            job = current_job()
            leaves = job.fan_out("leaves", leaf, [{"n": n} for n in range(210)])
            job.gather([leaves], return_exceptions=True)

    @lab.co.task(resource="forest")
    def trunk():
        job = current_job()
        job.gather([job.fan_out("branches", branch, [{"n": n} for n in range(100)])])

    root = trunk.enqueue()
    work(lab)
    tree = site.open(f"jobs/{root.id}").get_by_role("region", name="Tree")
    expect(tree.locator("tr").filter(has_text="a bad shard")).to_contain_text("failed")
    expect(tree.locator("tbody tr").nth(2)).to_contain_text("a bad shard")
    expect(site.main).to_contain_text("1 failed, 309 completed")
    expect(tree).to_contain_text(re.compile(r"and \d+ more"))


def test_a_ticket_is_named_by_what_it_does(site, lab, expect):
    lab.co.register_resource("card", capacity=1)
    lab.co.register_resource("licence", capacity=4)
    host = Host(lab.sql, "a", 100, {"judge": 10})
    asked = {"metadata": {"program": "train.py"}, "agent": "ada", "model": "judge"}
    holder = Ticket(lab.sql, "card", asked | {"also": {"licence": 2}})
    host.settle()
    waiter = Ticket(lab.sql, "card", asked | {"also": {"licence": 2}})
    words = re.compile(r"train\.py.*model judge.*agent ada.*licence", re.DOTALL)
    for name in ("card", "licence"):
        site.open(f"resource?name={quote(name)}")
        expect(site.row_of(holder.id)).to_contain_text(words)
        expect(site.main.locator(".slot a").first).to_contain_text(words)
    expect(site.row_of(holder.id)).to_contain_text("0, 1")
    site.open("queue?resource=card")
    expect(site.row_of(waiter.id)).to_contain_text(words)
    for ticket in (holder, waiter):
        expect(site.open(f"jobs/{ticket.id}")).to_contain_text(
            re.compile("train.py.*judge.*ada.*licence", re.DOTALL)
        )
    holder.release()
    site.open("history?resource=card")
    expect(site.row_of(holder.id)).to_contain_text(words)


def test_an_erased_job_says_so_and_has_no_retry(site, lab, expect):
    kept, erased = (cancelled(lab, "private", args={"name": "Ada"}) for _ in range(2))
    lab.co.erase(ids=[erased])
    site.open("history?task=private")
    expect(site.row_of(kept).get_by_role("button", name="Retry")).to_be_visible()
    for place in (lambda: site.row_of(erased), lambda: site.open(f"jobs/{erased}")):
        expect(place().locator(".state.erased")).to_be_visible()
        expect(place().get_by_role("button")).to_have_count(0)
        expect(place()).not_to_contain_text("Ada")
