"""Thread counts, and thread pools for work that releases the GIL, such as image decoding."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter, thread_time

from boxwright.cpu_quota import read_cpu_quota
from boxwright.errors import BoxwrightError

MAX_DEFAULT_WORKER_COUNT = 8  # More threads than this mostly wait for the GIL.
MAX_READY_WAIT_SECONDS = 0.002  # An iterator that blocks for longer had no item ready.
READY_ITEMS_PER_PREFETCH = 8


def get_cpu_count() -> int:
    """Return the number of CPUs for this process, given its affinity mask and its container's CPU quota.

    The processes that torchrun starts on one machine divide them equally.
    """
    cpu_count = os.process_cpu_count() or 1
    quota = read_cpu_quota()
    if quota is not None:
        cpu_count = min(cpu_count, math.ceil(quota))
    return max(cpu_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def get_default_worker_count() -> int:
    """Return the default size of a thread pool."""
    return min(get_cpu_count(), MAX_DEFAULT_WORKER_COUNT)


def prefetch_iterator[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Produce the next item on a thread while the caller uses the current one. No item may be None."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int | None = None
) -> Generator[Result]:
    """Map lazily and in order on `worker_count` threads, reading only that many items ahead."""
    worker_count = worker_count or get_default_worker_count()
    with ThreadPoolExecutor(worker_count) as executor:
        yield from executor.map(function, items, buffersize=worker_count)


def map_with_adaptive_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Generator[Result]:
    """Like `map_with_prefetch`, but without delaying the results of a live source, such as a camera.

    It starts without reading ahead, reads one item further ahead for every `READY_ITEMS_PER_PREFETCH` that arrive
    without blocking, and stops reading ahead whenever `items` blocks.
    """

    def get_idle_time() -> float:
        return perf_counter() - thread_time()

    pending: deque[Future[Result]] = deque()
    ready_count = 0
    with ThreadPoolExecutor(worker_count) as executor:
        idle_time = get_idle_time()
        for item in items:
            has_blocked = get_idle_time() - idle_time > MAX_READY_WAIT_SECONDS
            ready_count = 0 if has_blocked else ready_count + 1
            pending.append(executor.submit(function, item))
            while len(pending) > min(ready_count // READY_ITEMS_PER_PREFETCH, worker_count):
                yield pending.popleft().result()
            idle_time = get_idle_time()
        while pending:
            yield pending.popleft().result()


def capture_errors[Item, Result](function: Callable[[Item], Result]) -> Callable[[Item], Result | BoxwrightError]:
    """Wrap `function` to return a `BoxwrightError` instead of raising it, so that one item cannot end a stream."""

    def call_function(item: Item) -> Result | BoxwrightError:
        try:
            return function(item)
        except BoxwrightError as error:
            return error

    return call_function


def filter_errors[Result](
    results: Iterable[Result | BoxwrightError], on_error: Callable[[BoxwrightError], None] | None
) -> Iterator[Result]:
    """Yield the successful results. Pass each error to `on_error`, or raise it if `on_error` is None."""
    for result in results:
        if not isinstance(result, BoxwrightError):
            yield result
        elif on_error is not None:
            on_error(result)
        else:
            raise result
