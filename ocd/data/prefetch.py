"""An ordered parallel map with bounded lookahead."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from ocd.data.memory_budget import reserve_memory


def map_with_prefetch[A, B](
    function: Callable[[A], B], items: Iterable[A], threads: int
) -> Generator[B]:
    """Maps `function` on threads. Unlike `Executor.map`, buffers only `threads` + 1 results.

    A call holds the memory that it reserves, as by reading an image, until it returns. So fewer
    calls run at once on large images. A result should not keep a full-size image alive.
    """
    pending: deque[Future[B]] = deque()
    cancelled = threading.Event()

    def run_task(item: A) -> B:
        with reserve_memory(cancelled=cancelled):
            return function(item)

    with ThreadPoolExecutor(threads) as pool:
        try:
            for item in items:
                pending.append(pool.submit(run_task, item))
                if len(pending) > threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            cancelled.set()  # after an error, the calls that wait for memory do not run
