"""Threads and progress bars."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import TypeVar

import numba
import numpy as np
import scipy.linalg  # noqa: F401  (loads scipy's own BLAS now, so that the thread limit reaches it)
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from .._interrupts import stop_if_interrupted
from .cgroups import cpu_quota

Item = TypeVar("Item")
Result = TypeVar("Result")

#: Seconds of work after which a progress bar appears.
PROGRESS_DELAY = ContextVar("progress delay", default=3.0)


def available_cores() -> int:
    """Numba's number of threads, held to the CPU quota of a container or a cluster job."""
    return math.ceil(min(numba.config.NUMBA_NUM_THREADS, cpu_quota()))


class Workers:
    """Runs pieces of work on a number of threads. Results come in order, so they never depend on that number."""

    def __init__(self, n_jobs: int | None = None) -> None:
        if n_jobs is not None and not (isinstance(n_jobs, Real) and n_jobs != 0 and float(n_jobs).is_integer()):
            raise ValueError(f"n_jobs must be a number of threads, or None or -1 for all cores, not {n_jobs!r}.")
        cores = available_cores()
        self.count: int = cores if n_jobs is None else int(n_jobs if n_jobs > 0 else max(1, cores + 1 + n_jobs))

    def map(self, function: Callable[[Item], Result], items: Sequence[Item], label: str = "") -> list[Result]:
        """`function` of every item. Long work shows a progress bar, if it has a `label`."""
        return list(self._results(function, items, label, len(items)))

    def shares(self, length: int) -> list[slice]:
        """`range(length)` in a few pieces for each thread. For work whose result does not depend on the pieces."""
        return slices(length, 1 + length // (4 * self.count if self.count > 1 else 1))

    def both(self, first: Callable[[], Item], second: Callable[[], Result]) -> tuple[Item, Result]:
        """Two independent steps at once, so that one which has no parts of its own leaves no thread idle."""
        if self.count == 1:
            return first(), second()
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(second)
            return first(), pending.result()

    def stream(self, function: Callable[[Item], Result], items: Sequence[Item], label: str = "") -> Iterator[Result]:
        """Like `map`, but only a few results are held at a time."""
        return self._results(function, items, label, self.count)

    def _results(
        self, function: Callable[[Item], Result], items: Sequence[Item], label: str, n_ahead: int
    ) -> Iterator[Result]:
        is_serial = self.count == 1 or len(items) < 2
        results = map(function, items) if is_serial else self._threaded(function, items, n_ahead)
        return with_progress(results, len(items), label)

    def _threaded(self, function: Callable[[Item], Result], items: Sequence[Item], n_ahead: int) -> Iterator[Result]:
        """The threads run at most `n_ahead` items ahead of the one that is waited for."""
        pool = ThreadPoolExecutor(self.count)
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > n_ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


#: For work that already runs on one of several threads.
SERIAL = Workers(1)


def with_progress(results: Iterable[Result], total: int, label: str) -> Iterator[Result]:
    if not label:
        yield from results
        return
    shape = "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(total=total, desc=label, delay=PROGRESS_DELAY.get(), leave=False, bar_format=shape) as bar:
        for result in results:
            stop_if_interrupted()
            yield result
            bar.update()


def slices(length: int, step: int) -> list[slice]:
    """`range(length)` cut into pieces of `step`."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def spaced(rows: np.ndarray, size: int) -> np.ndarray:
    """At most `size` of the rows, at even steps."""
    return rows[np.linspace(0, len(rows) - 1, min(size, len(rows))).astype(np.int64)]


_limit_lock = threading.Lock()
_limit = ExitStack()
_limit_holders = 0


@contextmanager
def serial_libraries() -> Iterator[None]:
    """Hold BLAS and OpenMP to one thread, since our threads call them and their parallel sums vary from run to run.

    The limit is process-wide, so overlapping calls share it and the last one out restores the user's setting.
    """
    global _limit_holders
    libraries = ThreadpoolController()
    with _limit_lock:
        if _limit_holders == 0:
            _limit.enter_context(libraries.limit(limits=1, user_api="blas"))
        _limit_holders += 1
    try:
        with libraries.limit(limits=1, user_api="openmp"):  # this one is per thread
            yield
    finally:
        with _limit_lock:
            _limit_holders -= 1
            if _limit_holders == 0:
                _limit.close()
