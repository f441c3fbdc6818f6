"""An image's uint8 pixels, left in the memory and the channel order that they arrived in."""

from typing import Any, NamedTuple, Self

import cv2
import numpy as np


class DecodedImage(NamedTuple):
    """`pixels` may be the caller's memory, so they are never modified."""

    pixels: Any  # (height, width, 3) uint8: a NumPy array, or a tensor on a device.
    is_bgr: bool

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width."""
        return self.pixels.shape[0], self.pixels.shape[1]

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.pixels, np.ndarray)

    def to_host(self) -> Self:
        return self if self.is_on_host else self._replace(pixels=self.pixels.numpy(force=True))

    def __reduce__(self) -> tuple:
        """Pickle the pixels as an array, so that loading them needs no GPU."""
        return type(self), tuple(self.to_host())

    def copy_bgr(self) -> np.ndarray:
        return self._copy_pixels(reverse_channels=not self.is_bgr)

    def copy_rgb(self) -> np.ndarray:
        return self._copy_pixels(reverse_channels=self.is_bgr)

    def _copy_pixels(self, reverse_channels: bool) -> np.ndarray:
        pixels = self.to_host().pixels
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if reverse_channels else pixels.copy()
