"""The dashboard in Chromium, while workers keep the system busy."""

import re
from urllib.parse import quote

import pytest

from coordinator import Coordinator
from tests.monitoring.browsing import Site, sign_in
from tests.monitoring.busy import MARKUP, traffic
from tests.support.service import run_service

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]  # a browser starts slowly under load


@pytest.fixture(scope="module", autouse=True)
def busy(furnished):
    with traffic(furnished.dsn, pace=0.3):
        yield


def test_every_page_shows_markup_as_text_and_fits_a_phone(page, furnished, expect):
    ids = furnished.ids
    sign_in(page, furnished.service.url, furnished.secret, "models")
    page.set_viewport_size({"width": 400, "height": 800})
    for address, title in [
        ("overview", "Overview"),
        (f"resource?name={quote(MARKUP)}", MARKUP),
        ("queue", "Queue"),
        (f"jobs/{ids.tree}?step={quote(MARKUP)}", f"Job {ids.tree}"),
        (f"jobs/{ids.failed}", f"Job {ids.failed}"),
        ("tenants", "Tenants and limits"),
        ("runners", "Runners and workers"),
        ("models", "Models"),
        (f"history?error={quote(MARKUP)}", "History"),
    ]:
        page.goto(f"{furnished.service.url}/dashboard#/{address}")
        expect(page.locator("main h1")).to_have_text(title)
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 400, address

    page.goto(f"{furnished.service.url}/dashboard#/resource?name={quote(MARKUP + '?')}")
    expect(page.get_by_role("alert")).to_contain_text("There is no resource '<img src=x")
    assert page.evaluate("window.hacked") is None


def test_it_stays_live_without_losing_what_is_typed(page, furnished, expect):
    sign_in(page, furnished.service.url, furnished.secret, "resource?name=gpu")
    slots = page.get_by_label("Slots", exact=True)
    slots.fill("6")
    drawn = page.locator(".slot a").count()
    page.locator(".slot a").nth(drawn + 3).wait_for(state="attached")
    expect(page.get_by_role("img", name=re.compile("Queue depth"))).to_be_visible()
    expect(slots).to_be_focused()
    expect(slots).to_have_value("6")
    page.keyboard.press("Enter")
    expect(page.locator(".slot")).to_have_count(6)

    page.get_by_role("button", name="Pause gpu").click()
    page.get_by_role("button", name="Yes").click()
    expect(page.locator("main header .state")).to_have_text("paused")
    page.get_by_role("link", name="Queue").last.click()
    expect(page.locator("main table")).to_contain_text('"gpu" is paused')
    page.go_back()
    page.get_by_role("button", name="Resume gpu").click()
    page.get_by_role("button", name="Yes").click()
    expect(page.locator("main header .state")).to_have_text("available")


def test_it_works_by_keyboard_alone(page, furnished, expect):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    with Coordinator(furnished.dsn) as co:
        job = co.enqueue("nobody runs this")
    state = page.locator("main header .state")
    sign_in(page, furnished.service.url, furnished.secret)
    expect(page.locator("main")).to_be_focused()
    press("/", *str(job.id), "Enter")
    expect(state).to_have_text("waiting")
    press("Tab", "Enter", "Escape")
    expect(page.get_by_role("button", name=f"Cancel {job.id}")).to_be_focused()
    expect(state).to_have_text("waiting")
    press("Enter", "Tab", "Enter")
    expect(state).to_have_text("cancelled")
    expect(page.get_by_role("button", name=f"Retry {job.id}")).to_be_focused()
    press("Enter", "Tab", "Enter")
    expect(state).to_have_text("waiting")

    press("g", "h")
    expect(page).to_have_title("History · coordinator")
    press("Tab", "Tab", *"nobody runs this", "Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    utc, local = page.locator("time").get_attribute("datetime"), page.locator("time").inner_text()
    assert int(local[11:13]) == (int(utc[11:13]) + 9) % 24

    page.goto(f"{furnished.service.url}/dashboard#/resource?name={quote(MARKUP)}")
    page.locator(".slot > svg").first.focus()
    press("ArrowRight", "Enter")
    expect(page.locator("main h1")).to_have_text(f"Job {furnished.ids.tree}")
    press("?")
    expect(page.get_by_role("dialog", name="Keys")).to_be_visible()


def test_it_follows_the_systems_theme_until_told_otherwise(page, furnished, expect):
    light, dark = "rgb(244, 245, 248)", "rgb(15, 18, 24)"
    sign_in(page, furnished.service.url, furnished.secret, "models")
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.locator("main h1")).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_a_wrong_token_an_outage_and_a_revocation_are_each_told(page, dsn, sql, expect):
    alert = page.get_by_role("alert")
    with run_service(dsn) as service:
        sign_in(page, service.url, service.token("client"))
        expect(alert).to_contain_text("not an operator's token")
        sign_in(page, service.url, service.token("operator"), "queue")
        expect(page.locator("main")).to_contain_text("Nothing waits")
    expect(alert).to_contain_text("may be out of date")
    with run_service(dsn, int(service.url.rpartition(":")[2])):
        expect(alert).to_be_hidden()
        sql.execute("select coordinator.revoke_token(id) from coordinator.tokens")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        expect(page.locator("main")).to_be_empty()


@pytest.mark.parametrize("width", [360, 800])
def test_nothing_is_off_a_narrow_screen(page, furnished, expect, width):
    off_screen = """main => [...main.querySelectorAll("td, button, dd")].filter((each) => {
        const { left, right } = each.getBoundingClientRect();
        return left < 0 || right > innerWidth;
    }).map((each) => each.textContent)"""
    site = Site(page, furnished.service.url, furnished.secret)
    page.set_viewport_size({"width": width, "height": 800})
    jobs = [f"jobs/{id}" for id in vars(furnished.ids).values()]
    pages = ["overview", "tenants", "runners", "models", "history", "queue"]
    for address in [*jobs, f"resource?name={quote(MARKUP)}", *pages]:
        assert site.open(address).evaluate(off_screen) == [], address
    row = site.row_of(furnished.ids.waiting)
    row.scroll_into_view_if_needed()
    expect(row.get_by_text("no live worker runs")).to_be_in_viewport(ratio=0.99)
    expect(row.get_by_role("button", name="Cancel")).to_be_in_viewport(ratio=0.99)
