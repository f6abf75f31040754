"""The dashboard in Chromium, while workers keep the system busy."""

import re
import shutil
from urllib.parse import quote

import pytest

from coordinator import Coordinator
from tests.monitoring.busy import MARKUP, traffic
from tests.support import missing
from tests.support.service import run_service

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]  # a browser starts slowly under load


@pytest.fixture(scope="module")
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture(scope="module")
def browser(furnished):
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or missing("chromium is not installed")
    with traffic(furnished.dsn, pace=0.3), sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Fails the test if a script fails, the page's policy is broken, or another site is asked."""
    faults, hosts = [], set()
    with browser.new_context(timezone_id="Asia/Tokyo") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
    assert (faults, len(hosts)) == ([], 1)


def sign_in(page, url, secret, address="overview"):
    page.goto(f"{url}/dashboard#/{address}")
    page.get_by_label("Token", exact=True).fill(secret)
    page.keyboard.press("Enter")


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
    press("Enter")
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
