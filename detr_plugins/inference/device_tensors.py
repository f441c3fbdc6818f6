"""Converting an image tensor to uint8 on its device, by the range rules for arrays."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..image.pixel_range import DeclaredRange, resolve_array_range


def _read_representative_samples(samples: Tensor) -> np.ndarray:
    """Return three values that the range rules treat like all of `samples`.

    They are the finite minimum, the finite maximum, and the value with the largest fractional part.
    """
    values = samples.float()
    minimum = values.nan_to_num(math.inf, math.inf, math.inf).amin()
    maximum = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    least_integral = values.take(values.frac().abs_().nan_to_num_(-1).argmax())
    representatives = torch.stack([minimum, maximum, least_integral]).cpu()[None]
    dtype = torch.float32 if samples.is_floating_point() else samples.dtype
    return representatives.to(dtype).numpy()


def convert_tensor_to_uint8(samples: Tensor, pixel_range: Sequence[float] | None) -> Tensor:
    """Return a (height, width, 3) uint8 copy of (height, width, 1 or 3) `samples`."""
    samples = samples.detach()
    if samples.dtype == torch.uint8:
        return samples.expand(-1, -1, 3).clone()
    if samples.dtype == torch.bool or not isinstance(pixel_range, DeclaredRange):
        pixel_range = resolve_array_range(_read_representative_samples(samples), pixel_range)
    assert pixel_range is not None
    black, white = pixel_range
    scaled = (samples.float().nan_to_num() - black) * (255 / (white - black or 1))
    return scaled.clamp_(0, 255).round_().byte().expand(-1, -1, 3)
