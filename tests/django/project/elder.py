"""A client of the project's own, as in a program that is older than its use of the app."""

from coordinator import Coordinator

co = Coordinator()


@co.task
def double(n: int) -> int:
    return 2 * n
