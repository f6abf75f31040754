import re

import pytest

# These need a fleet, a model host or a fault, and have tests of their own.
MAY_BE_EMPTY = ("How long do runners", "Which models", "Is it healthy")


@pytest.mark.direct
def test_every_query_of_the_cookbook_answers_a_reader(kernel, clock, dsn_as, connect, request):
    clock.advance(-3600)
    kernel.register_resource("gpu", capacity=2, tenant_limit=1, adaptive=True)
    kernel.set_budget("spend", {"usd": 10})
    kernel.acquire("gpu", host="box", lease_ttl="1 minute")
    clock.advance(3500)
    kernel.recover()
    for _ in range(2):
        kernel.enqueue("work", resource="gpu", tenant="acme")
    clock.advance(100)
    [job] = kernel.worker().exchange(want=2)
    kernel.report_backpressure(job["id"], job["token"])
    kernel.reserve("spend", "first", {"usd": 1})
    kernel.enqueue("build", options={"labels": ["linux"]})

    reader = connect(dsn_as("reader"))
    reader.execute("set default_transaction_read_only = on")
    text = (request.config.rootpath / "ops/cookbook.sql").read_text()
    recipes = re.findall(r"\n\n-- (.*)\n([^;]+);", text)
    assert len(recipes) == text.count(";\n")
    unanswered = [title for title, query in recipes if not reader.execute(query).fetchall()]
    assert [title for title in unanswered if not title.startswith(MAY_BE_EMPTY)] == []
