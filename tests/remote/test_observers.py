"""An observer's token is a plain reader, unless it was given payloads."""

from coordinator import current_job
from coordinator.service.v1.rules import VIEWS


def test_payloads_reach_only_an_observer_who_was_given_them(site, direct, gpu):
    @direct.task(resource=gpu, max_attempts=1)
    def leaky(word: str, fail: bool):
        current_job().step("s", lambda: word)
        if fail:
            raise ValueError(word)
        return word

    failed, done = (
        leaky.options(idempotency_key=f"hunter2-{fail}").enqueue("hunter2", fail)
        for fail in (True, False)
    )
    direct.work(until_empty=True)
    waiting = leaky.enqueue("hunter2", False)

    def answers(http):
        paths = ["/v1/queue", "/v1/history", "/dashboard/pages/history", "/dashboard/pages/queue"]
        for id in (failed.id, done.id, waiting.id):
            paths += [f"/v1/jobs/{id}{end}" for end in ("", "/why", "/steps", "?wait_seconds=0.01")]
            paths += [f"/dashboard/pages/jobs/{id}?step=s"]
        texts = {path: http.get(path).text for path in paths}
        texts |= {view: http.post(f"/v1/sql/views/{view}", json={}).text for view in VIEWS}
        tree = {"arguments": {"id": failed.id}}
        for function in ("tree", "tree_outline"):
            texts[function] = http.post(f"/v1/sql/functions/{function}", json=tree).text
        return texts

    plain = site.client(site.token("operator", role="admin-observer"))
    trusted = site.client(site.token("operator", role="admin-observer", payloads=True))
    hidden = answers(plain)
    assert [place for place, text in hidden.items() if "hunter2" in text] == []
    assert [place for place, text in hidden.items() if "server-error" in text] == []
    assert "ValueError" in hidden[f"/dashboard/pages/jobs/{failed.id}?step=s"]
    assert sum("hunter2" in text for text in answers(trusted).values()) > 15

    search = f"/dashboard/pages/history?resource={gpu}&error=hunter2"
    assert ["No attempt matches" in http.get(search).text for http in (plain, trusted)] == [
        True,
        False,
    ]
