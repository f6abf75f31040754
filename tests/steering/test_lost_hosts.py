"""`doctor` names what a change to the hosts has left out."""


def test_undeclared_hosts_and_requests_that_no_longer_fit_are_named(co, kernel):
    def diagnosed():
        query = "select problem from coordinator.diagnoses where code ~ 'cannot_run|undeclared'"
        return sorted(row.problem for row in kernel.conn.execute(query))

    co.register_resource("gpu", per_host=2, declared_hosts_only=True)
    co.set_host("gpu", "h1", tags=["a100"])
    co.set_host("gpu", "h2")
    for options in ({"requires": ["a100|h100"]}, {"hosts": 2}, {"weight": 2}, {}):
        co.enqueue("a", resource="gpu", **options)
    assert diagnosed() == []

    kernel.call("register_worker", owner="w", resources=["gpu"], tasks={"b": {}}, host="h2")
    co.set_host("gpu", "h1", tags=["t4"], disabled_slots=[0])
    co.set_host("gpu", "h2", declared=False)
    assert diagnosed() == [
        '1 waiting on "gpu" for 2 hosts with 1 or more slots, and it has 1',
        (
            '1 waiting on "gpu" for a host with 1 or more slots and the tags ["a100|h100"], '
            "and it has 0"
        ),
        '1 waiting on "gpu" for a host with 2 or more slots, and it has 0',
        'host "h2" is not declared, so its workers get nothing of "gpu"',
    ]
    co.set_host("gpu", "h2", tags=["h100"])
    assert diagnosed() == []
