"""Thread-based parallelism. Kernels, NumPy and Polars release the GIL, so processes are unnecessary."""

import contextvars
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

_MAX_PREFETCHED_ITEMS = 2
# More threads would mostly contend for the GIL.
_MAX_THREADS = 4
# A thread that is blocked on an idle pipe cannot be interrupted, so joining it needs a timeout.
_JOIN_TIMEOUT_S = 1


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_threads[Item, Result](
    consume: Callable[[Iterator[Item]], Result], items: Sequence[Item]
) -> list[Result]:
    """Call `consume` once per thread, on iterators that share a queue of `items`, and return the results.

    >>> sum(run_in_threads(sum, range(101)))
    5050
    """
    pending_items = deque(items)

    def iter_pending_items() -> Iterator[Item]:
        with suppress(IndexError):
            while True:
                yield pending_items.popleft()

    def run_consumer() -> Result:
        try:
            return consume(iter_pending_items())
        finally:
            pending_items.clear()  # Stops the other threads after a failure or an interrupt.

    thread_count = min(get_cpu_count(), _MAX_THREADS, len(items))
    with ThreadPoolExecutor(_MAX_THREADS) as executor:
        futures = [executor.submit(run_consumer) for _ in range(thread_count - 1)]
        return [run_consumer(), *(future.result() for future in futures)]


def prefetch_items[Item](items: Generator[Item]) -> Generator[Item]:
    """Yield `items`, producing them on a background thread. An exception is re-raised at its position.

    >>> list(prefetch_items(n * n for n in range(4)))
    [0, 1, 4, 9]
    """
    if get_cpu_count() == 1:
        yield from items
        return
    # Items are wrapped in a tuple to distinguish them from an exception and from the end marker, None.
    buffer: queue.Queue[tuple[Item] | BaseException | None] = queue.Queue(_MAX_PREFETCHED_ITEMS)
    cancelled = threading.Event()

    def produce_items() -> None:
        final_entry = None
        try:
            with closing(items):
                for item in items:
                    buffer.put((item,))
                    if cancelled.is_set():
                        return
        except BaseException as error:
            final_entry = error
        buffer.put(final_entry)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(produce_items,), daemon=True)
    thread.start()
    try:
        while (entry := buffer.get()) is not None:
            if isinstance(entry, BaseException):
                raise entry
            yield entry[0]
    finally:
        cancelled.set()
        with suppress(queue.Empty):
            while True:
                buffer.get_nowait()
        thread.join(_JOIN_TIMEOUT_S)
