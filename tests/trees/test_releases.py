from tests.trees.kernel import refused


def test_a_tree_stays_on_its_release_until_the_lane_may_be_retired(kernel, co):
    def lane():
        (old,) = (each for each in co.releases() if each.release == "v1")
        return old.running, old.queued, old.parked, old.retirable

    kernel.enqueue("root", release=" ")
    root = kernel.run("root", release=" v1\n")
    assert lane() == (1, 0, 0, False)
    with refused("22023", "its parent's release"):
        kernel.spawn(root, "a", "part", release="v2")
    kernel.spawn(root, "a", "part", resource="other")
    kernel.suspend(root)
    assert lane() == (0, 1, 1, False)

    co.drain_release("v1")
    fresh = kernel.enqueue("root", priority=100)
    assert kernel.take("part", release="v2") == kernel.take("part") == []
    kernel.end(kernel.run("part", release="v1"))
    resumed = kernel.run("root", release="v1", want=2)  # and not the fresh one
    assert resumed.id == root.id
    kernel.end(resumed)
    assert lane() == (0, 0, 0, True)

    co.drain_release("v1", draining=False)
    assert kernel.run("root", release="v1").id == fresh
