"""Signing out, filters, amounts, resizing and colours in Chromium."""

import re
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.monitoring.browsing import Site, sign_in
from tests.residency.fleet import Ticket, call
from tests.support.service import run_service

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]  # a browser starts slowly under load


@pytest.mark.parametrize("how", ["sign out", "revoke"])
def test_every_tab_signs_out(page, lab, expect, how):
    [token] = call(lab.sql, "create_token", kind="operator")
    sign_in(page, lab.service.url, token.secret, "queue", remember=True)
    expect(page.locator("main h1")).to_be_visible()
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.locator("main h1")).to_be_visible()
    if how == "revoke":
        lab.sql.execute("select coordinator.revoke_token(%s)", [token.id])
    else:
        other.locator("#live").click()  # even one that does not refresh
        page.get_by_role("button", name="Sign out").click()
    for tab in (page, other):
        expect(tab.get_by_role("heading", name="Sign in")).to_be_visible()
        expect(tab.locator("main")).to_be_empty()
        expect(tab.locator("#live")).to_be_hidden()
    sign_in(page, lab.service.url, lab.secret, "queue", remember=True)
    expect(other.locator("main h1")).to_have_text("Queue")


def test_an_outage_is_not_live_and_keeps_the_form(page, lab, expect):
    with run_service(lab.dsn) as service:
        sign_in(page, service.url, lab.secret, "queue")
        expect(page.locator("main h1")).to_be_visible()
    page.get_by_label("Task").fill("embed")
    page.keyboard.press("Enter")
    expect(page.locator("#live")).to_have_text("Stale")
    expect(page.get_by_label("Task")).to_have_value("embed")


def test_a_filter_searches_every_queue(site, lab, expect):
    for n in range(12):
        lab.co.register_resource(f"long{n}")
        lab.co.enqueue_many("common", [{}] * 3, resource=f"long{n}")
    for name in ("short", "sleepy"):
        lab.co.register_resource(name)
    ready = lab.co.enqueue("rare", resource="short", tenant="few")
    lab.co.enqueue_many("rare", [{}] * 10_001, resource="sleepy", delay=3600)
    delayed = lab.co.enqueue("rare", resource="sleepy", tenant="few", delay=3600)
    for query in ("tenant=few", "task=rare&tenant=few"):
        site.open(f"queue?{query}")
        for job in (ready, delayed):
            expect(site.row_of(job.id)).to_be_visible()
    site.open("queue?task=common")
    expect(site.main.get_by_role("table")).to_have_count(10)
    for n in range(12):
        expect(site.main.get_by_role("link", name=f"long{n}", exact=True)).to_be_visible()
    expect(site.open("queue?tenant=nobody")).to_contain_text("Nothing like that waits")


def test_a_bad_filter_keeps_its_form(site, expect):
    page = site.page
    for address, label, typed, words in [
        ("queue", "Resource", "defualt", "There is no resource 'defualt'"),
        ("history", "Error contains", "x" * 201, "at most 200 characters"),
    ]:
        site.open(address)
        page.get_by_label(label, exact=True).fill(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_label(label, exact=True)).to_have_value(typed)
    for query, words in [
        ("state=lost", "state"),
        ("until=noon", "until"),
        ("task=%00", "NUL"),
        ("tennant=a", "tennant"),
    ]:
        site.open(f"history?{query}&host=h1")
        expect(page.get_by_role("alert")).to_contain_text(words)
        expect(page.get_by_label("Host")).to_have_value("h1")
    page.get_by_role("button", name="Search").click()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_small_amounts_keep_their_digits(site, lab, expect):
    for name, limit, used in [("wide", 50, 0.0042), ("tight", 0.01, 0.006), ("full", 50, 49.999)]:
        lab.co.set_budget(name, {"usd": limit})
        lab.co.reserve(name, "once", {"usd": used})
    lab.co.register_resource("paid", capacity=5, rate="0.01 usd/day", burst=0.01)
    ticket = Ticket(lab.sql, "paid", {"cost": {"usd": 0.006}})
    site.open("tenants")
    expect(site.row("wide")).to_contain_text("0.0042 of 50")
    expect(site.row("tight")).to_contain_text(re.compile(r"0\.006 of 0\.01\s*0\.004"))
    expect(site.row("full")).to_contain_text("49.999 of 50")
    expect(site.row("usd/day")).to_contain_text(re.compile(r"0\.004\d* of 0\.01"))
    waiter = Ticket(lab.sql, "paid", {"cost": {"usd": 0.009}})
    expect(site.open(f"jobs/{waiter.id}")).to_contain_text(re.compile(r"0\.004\d* are available"))
    call(lab.sql, "release", id=ticket.id, token=ticket.row.token, usage={"usd": 0.000021})
    expect(site.open(f"jobs/{ticket.id}")).to_contain_text("0.000021 usd")


def resize(site, name, label, slots):
    site.open(f"resource?name={name}")
    site.page.get_by_label(label, exact=True).fill(str(slots))
    site.page.keyboard.press("Enter")


def test_resize_names_the_limit_that_still_binds(site, lab, expect):
    said = site.page.get_by_role("status")
    lab.co.register_resource("both", capacity=2, per_host=2)
    resize(site, "both", "Slots per host", 8)
    expect(said).to_contain_text("still has only 2 slots in all")

    lab.co.register_resource("hosted", per_host=2)
    lab.co.set_host("hosted", "h1", 2)
    resize(site, "hosted", "Slots per host", 8)
    expect(said).to_contain_text("h1 keeps its own 2")

    lab.co.register_resource("shared", capacity=2, tenant_limit=1)
    for _ in range(2):
        Ticket(lab.sql, "shared", {"tenant": "acme"})
    resize(site, "shared", "Slots", 8)
    expect(said).to_contain_text(re.compile('still waits: .*"acme"'))

    lab.co.register_resource("plain", capacity=1)
    resize(site, "plain", "Slots", 8)
    expect(said).to_have_text("plain now has 8 slots.")


def test_resize_asks_before_it_caps_an_unlimited_resource(site, lab, expect):
    page = site.page
    lab.co.register_resource("open", unlimited=True)
    resize(site, "open", "Slots", 3)
    expect(page.get_by_role("dialog")).to_contain_text("open has no limit")
    page.get_by_role("button", name="No", exact=True).click()
    assert lab.co.resource("open").capacity is None
    page.get_by_role("button", name="Resize").click()
    page.get_by_role("button", name="Yes").click()
    expect(site.main.locator(".tiles")).to_contain_text("0 of 3")
    page.get_by_role("button", name="Remove the limit").click()
    page.get_by_role("button", name="Yes").click()
    expect(site.main.locator(".tiles")).to_contain_text("0 of ∞")


def test_times_in_reasons_are_local(site, lab, expect):
    lab.co.register_resource("later")
    job = lab.co.enqueue("x", resource="later", run_at=datetime(2090, 1, 1, 20, tzinfo=UTC))
    for address in ("queue?resource=later", f"jobs/{job.id}"):
        expect(site.open(address)).to_contain_text("it is to run at 2090-01-02 05:00:00")
        expect(site.main).not_to_contain_text("+00")
    name = "2090-01-01 20:00:00+00"
    job = lab.co.enqueue(name, resource="later")
    expect(site.open(f"jobs/{job.id}")).to_contain_text(f'runs task "{name}"')


def test_a_tenant_keeps_its_colour(site, lab):
    def colours(address):
        site.open(address)
        return site.main.evaluate("""main => Object.fromEntries(
            [...main.querySelectorAll(".timeline .legend i:not(.fault)")].map(
                mark => [mark.parentNode.textContent, getComputedStyle(mark).backgroundColor]))""")

    tenants = ["acme", "globex", "initech", "umbrella", "hooli", "stark", "wayne", "wonka"]
    for name, theirs in [("all", tenants), ("some", tenants[4:]), ("one", tenants[-1:])]:
        lab.co.register_resource(name)
        for tenant in theirs:
            Ticket(lab.sql, name, {"tenant": tenant}).release()
    seen = [colours(f"resource?name={name}") for name in ("some", "all", "one")]
    site.page.reload()
    seen.append(colours("resource?name=all"))
    assert len({seen[1][tenant] for tenant in tenants}) == len(tenants)
    assert [len(each) for each in seen] == [4, 8, 1, 8]
    for each in seen:
        assert each.items() <= seen[1].items()


def test_tenants_shows_usage_over_time(page, dsn, sql, clock, expect):
    def use(tenant, resource, seconds, **usage):
        ticket = Ticket(sql, resource, {"tenant": tenant})
        clock.advance(seconds)
        call(sql, "release", id=ticket.id, token=ticket.row.token, usage=usage)

    def marks(chart):
        return site.main.get_by_role("figure", name=chart).locator("g title").all_text_contents()

    for name in ("gpu", "api"):
        call(sql, "register_resource", name=name)
    # Late in a day in Tokyo, where the browser is.
    day = (clock.now.astimezone(ZoneInfo("Asia/Tokyo")) - timedelta(days=3)).date()
    start = datetime.combine(day, time(23), ZoneInfo("Asia/Tokyo"))
    clock.advance((start - clock.now).total_seconds())
    pair = Ticket(sql, "api", {"tenant": "acme"}), Ticket(sql, "api", {"tenant": "globex"})
    clock.advance(600)
    for ticket in pair:
        ticket.release()
    use("acme", "gpu", 7200)
    for n in range(10):
        use(f"small{n}", "api", 60, input_tokens=10)
    use("spender", "api", 1, input_tokens=700, output_tokens=200, usd=0.0042)
    clock.advance((datetime.now(UTC) - clock.now).total_seconds())

    with run_service(dsn) as service:
        site = Site(page, service.url, service.token("operator"))
        expect(site.open("tenants")).to_contain_text("Nothing ran in this time")
        page.get_by_role("link", name="7d").click()
        expect(site.row("spender")).to_contain_text(re.compile(r"700\s*200\s*0\.0042 usd"))
        after = day + timedelta(days=1)
        assert {f"acme, {day}: 1h", f"acme, {after}: 1h10m"} <= set(marks("Slot time"))
        assert f"globex, {day}: 10m" in marks("Mean wait")
        assert {f"spender, {after}: 900", f"all others, {after}: 50"} <= set(marks("Tokens"))
        assert marks("Cost in usd") == [f"spender, {after}: 0.0042"]
        site.main.get_by_role("region", name="Usage").get_by_role("link", name="gpu").click()
        expect(site.row("spender")).to_have_count(0)
        assert marks("Slot time") == [f"acme, {day}: 50m", f"acme, {after}: 1h10m"]

        http = service.client(service.token("operator"))
        for zone in ("Mars/Base", "CET"):
            unknown = http.get("/dashboard/pages/tenants?span=7d", headers={"X-Time-Zone": zone})
            assert "by day in UTC" in unknown.text
