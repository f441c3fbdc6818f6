"""Forming batches of images of one size."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import batched, groupby

DEFAULT_GPU_BATCH_SIZE = 8


def group_into_batches[Item](
    items: Iterable[Item], get_size: Callable[[Item], Hashable], batch_size: int
) -> Iterator[Sequence[Item]]:
    """Yield consecutive items of one size, in order. An item whose size is None stays alone.

    Each new batch size is planned like a new image size, so a batch is full or has one item.
    """
    for size, run in groupby(items, get_size):
        for batch in batched(run, 1 if size is None else batch_size):
            if len(batch) == batch_size:
                yield batch
            else:
                yield from ([item] for item in batch)
