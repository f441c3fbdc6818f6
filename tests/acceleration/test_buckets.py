import torch

from detr_plugins.acceleration.buckets import ShapeBuckets


def test_two_sizes_stay_exact_and_more_are_rounded_up():
    buckets = ShapeBuckets(64, uses_graphs=True)
    sizes = [(480, 640), (640, 480), (480, 640), (500, 333), (480, 640)]
    padded_sizes = [buckets.choose_padded_size([torch.empty(3, *size)], 1) for size in sizes]
    assert padded_sizes == [(480, 640), (640, 480), (480, 640), (512, 384), (512, 640)]


def test_slot_count_doubles_and_never_shrinks():
    buckets = ShapeBuckets(64, uses_graphs=True)
    slot_counts = [buckets.choose_slot_count(count) for count in (0, 17, 3, 65, 101, 500)]
    assert slot_counts == [16, 32, 32, 100, 200, 800]


def test_new_sizes_use_a_coarser_grid_and_known_sizes_keep_theirs(monkeypatch):
    monkeypatch.setattr("detr_plugins.acceleration.buckets.SIZES_PER_GRID", 3)
    buckets = ShapeBuckets(64, uses_graphs=True)
    heights = [1, 2, 50, 150, 300, 400, 150, 290, 700]
    actual = [buckets.choose_padded_size([torch.empty(3, height, 64)], 1) for height in heights]
    expected = [(64, 64), (192, 64), (320, 64), (512, 128), (192, 64), (320, 64), (768, 128)]
    assert actual[2:] == expected
