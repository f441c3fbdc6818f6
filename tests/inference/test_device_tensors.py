import math
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
import torch

from detr_plugins.errors import InputError
from detr_plugins.image.pixel_range import DeclaredRange, PixelRange
from detr_plugins.inference.device_tensors import convert_tensor_to_uint8
from detr_plugins.inference.inputs import decode_input


def generate_samples():
    generator = torch.Generator().manual_seed(0)
    ranges = product((0, -0.3, -3), (1, 1.4, 3, 200, 255, 1000, 60_000), (1, 3))
    for minimum, maximum, channel_count in ranges:
        values = torch.rand(6, 7, channel_count, generator=generator)
        values = values * (maximum - minimum) + minimum
        with_gaps = values.clone()
        with_gaps[0, :3, 0] = torch.tensor([math.nan, math.inf, -math.inf])
        integral_extremes = values.clamp(math.ceil(minimum), math.floor(maximum) - 1)
        yield from (values, values.round(), values.half(), values.int(), values > 0.5)
        yield from (with_gaps, integral_extremes, values.abs().to(torch.uint16))
        yield values.clamp(0, 255).byte()


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("pixel_range", [None, PixelRange(0, 4095), DeclaredRange(-1, 300)])
def test_conversion_on_the_device_equals_the_hosts(pixel_range):
    accepted_count = 0
    for samples in generate_samples():
        expected = None
        with suppress(InputError):
            expected = decode_input(samples, pixel_range, is_bgr=False)[..., ::-1]
        if expected is None:
            with pytest.raises(InputError, match="is ambiguous"):
                convert_tensor_to_uint8(samples, pixel_range)
            continue
        actual = convert_tensor_to_uint8(samples, pixel_range)
        np.testing.assert_array_equal(actual, expected)
        assert actual.data_ptr() != samples.data_ptr()
        accepted_count += 1
    assert accepted_count > 100
