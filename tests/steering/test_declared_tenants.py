"""Under declared_tenants_only, no request gets a slot without a declared tenant."""

import pytest

from coordinator import InvalidArgument
from tests.trees.kernel import refused


@pytest.fixture(autouse=True)
def lab(kernel):
    kernel.call("register_resource", name="one", declared_tenants_only=True)
    for tenant in ("vision", "nlp"):
        kernel.call("set_tenant", resource="one", tenant=tenant)


def diagnosed(kernel):
    query = "select problem, cure from coordinator.diagnoses where code = 'cannot_run'"
    return [" ".join(row) for row in kernel.conn.execute(query)]


def test_every_way_in_refuses_a_missing_or_mistyped_tenant(co, kernel, clock):
    for tenant, cause in [
        (None, "names no tenant$"),
        *((typo, 'mean "vision"') for typo in ("Vision", "visoin", "vison", "visions", "vi_sion")),
        ("audio", 'tenant "audio" is not declared$'),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            co.enqueue("a", resource="one", tenant=tenant)
    parent = kernel.start("parent")
    for ask in (
        lambda: kernel.call("acquire", resource="one"),
        lambda: kernel.call("acquire", resource="other", options={"also": {"one": 1}}),
        lambda: kernel.fan_out(parent, "k", "child", 2, "one"),
        lambda: kernel.call("enqueue_many", task="a", args="[{}]", resource="one"),
        lambda: kernel.enqueue("a", "one", labels=["x"]),
        lambda: kernel.call("set_schedule", name="s", cron="* * * * *", task="a", resource="one"),
    ):
        with refused("22023", '"one" is only for declared tenants'):
            ask()
    with pytest.raises(InvalidArgument, match="only for declared tenants"):
        co.acquire("one")
    co.set_workspace("visio")
    with refused("22023", "is not declared\n"):  # and learns no other's name
        kernel.enqueue("a", "one", tenant="visio")

    clock.advance(3 * 86400)
    kernel.call("recover")
    kernel.call("maintain")
    assert kernel.call("acquire", resource="one", tenant="nlp").status == "admitted"


def test_what_waits_already_or_tells_of_a_failure_is_kept_until_its_tenant_is_declared(co, kernel):
    ended, waiting = (kernel.enqueue("a", "one", tenant="nlp") for _ in range(2))
    co.cancel(ended)
    kernel.call("set_tenant", resource="one", tenant="nlp", declared=False)
    with refused("22023", "not declared"):
        kernel.call("retry", id=ended)
    handler = {"task": "a", "resource": "one"}
    kernel.end(kernel.start("b", max_attempts=1, on_failure=handler), "failed")

    allowed = kernel.enqueue("a", "one", tenant="vision")
    kernel.end(job := kernel.run("a", want=3))
    assert job.id == allowed
    assert kernel.take("a") == []
    assert co.why(waiting).gate == "tenant"
    missing, named = sorted(diagnosed(kernel), key=lambda each: "nlp" in each)
    assert "no tenant" in missing and "coordinator resource tenant one nlp" in named

    kernel.call("set_tenant", resource="one", tenant="nlp")
    kernel.end(job := kernel.run("a"))
    assert job.id == waiting
    kernel.call("register_resource", name="one", declared_tenants_only=False)
    assert kernel.run("a").args["failure"]["task"] == "b"
    assert diagnosed(kernel) == []


def test_apply_declares_the_tenants_that_it_names_and_no_others(co, kernel):
    settings = {"declared_tenants_only": True, "tenants": {"vision": {}, "audio": {}}}
    changes = co.apply({"resources": {"one": settings}})
    assert {(each.part, each.setting, each.new) for each in changes} == {
        ("audio", "declared", True),
        ("nlp", "declared", None),
    }
    declared = kernel.conn.execute("select tenant from coordinator.tenants where declared")
    assert {row.tenant for row in declared} == {"vision", "audio"}
