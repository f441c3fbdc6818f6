"""Bilinear resizing of (height, width, 3) uint8 images.

Values are within one level of Pillow's. On the host, each of the two passes rounds, so a rare value
is off by two.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MAX_DEVICE_PIXELS = 2**25  # An 8K frame, whose fp32 copy takes 400 MB.
MAX_DEVICE_REDUCTION = 32  # CUDA's kernel keeps the filter weights in shared memory.


def supports_device_resize(device: torch.device) -> bool:
    return device.type == "cuda"


def fits_device_resize(original_size: tuple[int, int], size: tuple[int, int]) -> bool:
    """Return whether `resize_on_device` supports this change of height and width."""
    if size[1] == 1:  # torch 2.11's fp32 filter computes wrong values for an output width of 1.
        return False
    height, width = original_size
    reduction = max(height / size[0], width / size[1])
    return height * width <= MAX_DEVICE_PIXELS and reduction <= MAX_DEVICE_REDUCTION


def as_pixel_tensor(pixels: np.ndarray | Tensor) -> Tensor:
    """Return a tensor, which shares the memory of a contiguous and writable array."""
    if isinstance(pixels, Tensor):
        return pixels
    array = np.require(pixels, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    # Flattened, because an axis of length 1 can have a negative stride, which torch rejects.
    return torch.from_numpy(array.reshape(-1)).view(array.shape)


def resize_on_host(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize with antialiasing, on torch's vectorized path for channels-last uint8."""
    batch = as_pixel_tensor(pixels)[None].permute(0, 3, 1, 2)
    resized = F.interpolate(batch, size, mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def resize_on_device(pixels: Tensor, size: tuple[int, int], antialias: bool) -> Tensor:
    """Return (3, *size) uint8 pixels. Without `antialias`, they follow OpenCV instead of Pillow."""
    planes = pixels.permute(2, 0, 1)
    if planes.shape[1:] == size:
        return planes
    batch = planes[None].to(torch.float32, memory_format=torch.contiguous_format)
    return F.interpolate(batch, size, mode="bilinear", antialias=antialias)[0].round_().byte()
