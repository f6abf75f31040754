"""Tasks that a child process can import."""

import os

from coordinator import Coordinator, current_job

co = Coordinator()


@co.task(resource="one")
def square(n: int) -> int:
    return n * n


@co.task(resource="one", process=True, max_attempts=1)
def in_a_process() -> list[int]:
    job = current_job()
    squares = job.fan_out("squares", square, ({"n": n} for n in range(4)))
    job.suspend("pause", 0.01)
    return [os.getpid(), sum(squares.results())]


if __name__ == "__main__":
    job = in_a_process.enqueue()
    co.work(until_empty=True)
    pid, total = job.result()
    print(pid != os.getpid(), total)
