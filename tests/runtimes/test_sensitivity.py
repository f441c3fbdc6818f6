import random
from functools import cache, partial

import numpy as np
import pytest

from detr_plugins.runtimes.comparison import compute_output_error
from detr_plugins.runtimes.quantization import Layer
from detr_plugins.runtimes.sensitivity import MAX_GROUP_COUNT, rank_layer_groups, select_int8_layers


def make_outputs(score=0.9, shift=0.0, label=0):
    boxes = np.array([[0.0, 0, 100, 100]]) + shift
    return {"boxes": boxes, "scores": np.array([score]), "labels": np.array([label])}


def run_with_errors(errors, layers):
    """Simulate a model whose box moves by the sum of the quantized layers' `errors`."""
    return [make_outputs(shift=sum(errors[layer] for layer in layers))]


def test_output_error_adds_score_and_relative_box_differences():
    expected = make_outputs()
    assert compute_output_error(expected, make_outputs(0.8, 5)) == pytest.approx(0.1 + 0.05)
    assert compute_output_error(expected, make_outputs(label=1)) == 1
    assert compute_output_error(expected, make_outputs(shift=np.nan)) == 1


def test_groups_are_ranked_by_error_for_each_multiply_add():
    errors = {Layer(("a",), 100): 4, Layer(("b",), 1): 1, Layer(("c",), 100): 9}
    groups = rank_layer_groups(list(errors), partial(run_with_errors, errors))
    assert [layer.node_names[0] for (layer,) in groups] == ["b", "c", "a"]


@pytest.mark.parametrize("seed", range(10))
def test_search_equals_exhaustive_search_with_few_validations(seed):
    generator = random.Random(seed)
    errors = {Layer((str(index),), 1): generator.random() ** 4 for index in range(MAX_GROUP_COUNT)}
    limits = [generator.uniform(-0.1, 1.5) * sum(errors.values()) for _ in range(2)]
    checks = [
        cache(lambda layers, limit=limit: sum(map(errors.get, layers)) <= limit) for limit in limits
    ]
    selected = select_int8_layers(list(errors), partial(run_with_errors, errors), checks)

    expected = sorted(errors, key=errors.get)
    while expected and sum(map(errors.get, expected)) > min(limits):
        expected.pop()
    assert set(selected) == set(expected)
    if limits[0] <= limits[1]:
        assert checks[0].cache_info().misses <= 5
        assert checks[1].cache_info().misses <= 1
