"""Modulated deformable convolution, computed with the deformable attention operator."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.attention import FeatureLevels, attend_at_locations
from ..ops.linear import linear
from ..ops.precision import upcast_to_fp32
from .tokens import arange_like


class DeformableConv(nn.Conv2d):
    """3×3, with the results of torchvision's `deform_conv2d`, which is slower and lacks bf16."""

    def __init__(self, channels: int, stride: int, backend: str = "auto") -> None:
        super().__init__(channels, channels, 3, stride, padding=1, bias=False)
        self.backend = backend

    def forward(self, x: Tensor, offsets: Tensor, modulation: Tensor) -> Tensor:  # type: ignore[override]
        """Convolve with nine (dy, dx) `offsets` and nine `modulation` factors per output position.

        Both are resized if their size is not the output's.
        """
        batch_size, channels, height, width = x.shape
        stride = self.stride[0]
        output_size = (height - 1) // stride + 1, (width - 1) // stride + 1
        if offsets.shape[2:] != output_size:
            offsets = F.interpolate(offsets, output_size, mode="bilinear")
            modulation = F.interpolate(modulation, output_size, mode="bilinear")
        dy, dx = upcast_to_fp32(offsets).movedim(1, 3).unflatten(3, (3, 3, 2)).unbind(-1)
        kernel_offsets = arange_like(3, dy) - 0.5
        grid_y = stride * arange_like(output_size[0], dy)[:, None] + kernel_offsets
        grid_x = stride * arange_like(output_size[1], dx)[:, None] + kernel_offsets
        sample_y = grid_y[:, None, :, None] + dy
        sample_x = grid_x[:, None] + dx
        locations = torch.stack([sample_x / width, sample_y / height], -1)
        locations = locations.reshape(batch_size, -1, 1, 1, 1, 2)
        samples = attend_at_locations(
            x.flatten(2).mT[:, :, None],
            FeatureLevels.from_sizes([(height, width)], x.device),
            locations,
            modulation.movedim(1, 3).reshape(locations.shape[:-1]),
            self.backend,
        )
        patches = samples.reshape(batch_size, *output_size, 9 * channels)
        return linear(patches, self.weight.movedim(1, 3).flatten(1)).movedim(3, 1)
