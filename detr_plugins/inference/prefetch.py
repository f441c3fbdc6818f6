"""Ordered, bounded prefetching for iterators."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

_MAX_THREADS = 6


def map_with_prefetch[Item](
    function: Callable[[Item], Any], items: Iterable[Item], prefetch_count: int
) -> Iterator[tuple[Item, Future]]:
    """Yield each item with the future of `function(item)`, in order.

    At most `prefetch_count` items are submitted beyond the one that was last yielded.
    """
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as executor:
        pairs = ((item, executor.submit(function, item)) for item in items)
        yield from iterate_ahead(pairs, prefetch_count)


def iterate_in_thread[Item](items: Iterable[Item], prefetch_count: int) -> Iterator[Item]:
    """Yield `items` in order, while another thread produces up to `prefetch_count` further ones."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as executor:

        def submit_read() -> Future[list[Item]]:
            return executor.submit(lambda: list(islice(iterator, 1)))  # Empty at the end.

        pending = deque(submit_read() for _ in range(prefetch_count))
        while next_items := pending.popleft().result():
            pending.append(submit_read())
            yield from next_items


def iterate_ahead[Item](items: Iterable[Item], lookahead_count: int) -> Iterator[Item]:
    """Yield each item once `lookahead_count` further ones have been produced, in the same thread."""
    pending: deque[Item] = deque()
    for item in items:
        pending.append(item)
        if len(pending) > lookahead_count:
            yield pending.popleft()
    yield from pending
