"""Driving the dashboard in a browser."""

_SHOWS = """(element, text) => {
    const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    while (nodes.nextNode()) {
        const start = nodes.currentNode.data.lastIndexOf(text);
        if (start < 0) continue;
        const range = new Range();
        range.setStart(nodes.currentNode, start);
        range.setEnd(nodes.currentNode, start + text.length);
        const { x, y, height } = range.getClientRects()[0];
        const onTop = document.elementFromPoint(x + 1, y + height / 2);
        if (onTop === nodes.currentNode.parentNode) return true;
    }
    return false;
}"""


def sign_in(page, url, secret, address="overview", remember=False):
    page.goto(f"{url}/dashboard#/{address}")
    page.get_by_label("Token", exact=True).fill(secret)
    if remember:
        page.get_by_label("Remember it").check()
    page.keyboard.press("Enter")


class Site:
    """A tab that is signed in. Its methods return once the page has taken the server's answer."""

    def __init__(self, page, url, secret):
        self.page, self.main = page, page.locator("main")
        sign_in(page, url, secret, "models")
        page.locator("main h1").wait_for()

    def open(self, address):
        go = "history.pushState(0, '', `#/${address}`); dispatchEvent(new Event('hashchange'))"
        self._after(go, address)
        return self.main

    def refresh(self):
        """What the timer would do in two seconds."""
        self._after("")  # one that is under way may be from before the test's last step
        self._after("document.dispatchEvent(new Event('visibilitychange'))")

    def row(self, text):
        return self.main.locator("tbody tr").filter(has_text=text)

    def row_of(self, id):
        link = self.page.get_by_role("link", name=str(id), exact=True)
        return self.main.locator("tbody tr").filter(has=link)

    def has_in_view(self, text):
        """Whether it can be read without scrolling anything."""
        return self.main.evaluate(_SHOWS, text)

    def _after(self, script, address=None):
        self.page.evaluate(f"address => {{ {script} }}", address)
        self.page.locator("main:not([aria-busy])").wait_for(state="attached")
