import threading

import pytest

from detr_plugins.inference.prefetch import iterate_ahead, iterate_in_thread


def test_iterate_in_thread_yields_every_item_before_an_error():
    def generate_items():
        yield from (None, [], threading.get_ident())
        raise ValueError("damaged")

    items = iterate_in_thread(generate_items(), 4)
    assert [next(items), next(items)] == [None, []]
    assert next(items) != threading.get_ident()
    with pytest.raises(ValueError, match="damaged"):
        next(items)


@pytest.mark.parametrize("iterate", [iterate_ahead, iterate_in_thread])
@pytest.mark.parametrize("count", [1, 3])
def test_prefetching_keeps_the_order_and_is_bounded(iterate, count):
    assert list(iterate(range(9), count)) == list(range(9))
    source = iter(range(9))
    items = iterate(source, count)
    assert next(items) == 0
    items.close()
    assert next(source) == count + 1
