"""Runs jobs side by side, while progress and cancelling stay on the thread that started them."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from feed.failures import Cancelled
from feed.progress import Progress

T = TypeVar("T")

TICK = 0.1
"""Seconds between two reports of progress."""


class Tally:
    """Adds up the progress of several jobs, each of which counts for its weight."""

    def __init__(self, weights: Iterable[int]) -> None:
        self.weights = tuple(weights)
        self.total = sum(self.weights)
        self._done = [0] * len(self.weights)
        self._stopped = threading.Event()

    @property
    def done(self) -> int:
        return sum(self._done)

    def meter(self, index: int) -> Progress:
        """The `Progress` of one job. It raises `Cancelled` once the tally is stopped."""

        def note(done: int, total: int) -> None:
            if self._stopped.is_set():
                raise Cancelled
            self._done[index] = self.weights[index] * min(done, total) // total if total else 0

        return note

    def stop(self) -> None:
        self._stopped.set()


def side_by_side(
    job: Callable[[int], T], tallies: Sequence[Tally], report: Callable[[], None], *, workers: int = 6
) -> list[T]:
    """Run `job` for each index of the tallies, heaviest first, and return the results in the order of the indexes.

    The first failure, or an exception from `report`, stops every job at its next report. None outlives this call.
    """
    weights = tallies[0].weights
    pool = ThreadPoolExecutor(workers)
    try:
        report()
        futures = {i: pool.submit(job, i) for i in sorted(range(len(weights)), key=lambda i: -weights[i])}
        running = set(futures.values())
        while running:
            finished, running = wait(running, TICK, FIRST_EXCEPTION)
            for future in finished:
                future.result()
            report()
        return [futures[i].result() for i in range(len(weights))]
    finally:
        for tally in tallies:
            tally.stop()
        pool.shutdown(cancel_futures=True)
