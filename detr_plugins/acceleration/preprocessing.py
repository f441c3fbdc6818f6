"""`DetDataPreprocessor`'s work, split into an upload and a stage that a CUDA graph can replay."""

from collections.abc import Sequence

import torch
from mmdet.models import DetDataPreprocessor
from torch import Tensor, nn

from ..layers.tokens import make_padding_mask
from .cuda_graphs import CudaGraphRunner


def is_supported_preprocessor(preprocessor: nn.Module) -> bool:
    return type(preprocessor) is DetDataPreprocessor and preprocessor.batch_augments is None


def round_up_size(size: Sequence[int], multiple: int) -> tuple[int, int]:
    return -(-size[0] // multiple) * multiple, -(-size[1] // multiple) * multiple


def copy_images_to_buffer(
    runner: CudaGraphRunner, images: Sequence[Tensor], size: tuple[int, int]
) -> Tensor:
    """Return a (batch, channels, *size) buffer. Whatever it held before stays in the padding."""
    batch = runner.get_buffer("images", (len(images), len(images[0]), *size), images[0].dtype)
    destinations = [
        padded if padded.shape == image.shape else padded[:, : image.shape[1], : image.shape[2]]
        for padded, image in zip(batch.unbind(), images, strict=True)
    ]
    torch._foreach_copy_(destinations, list(images))
    return batch


def normalize_images(
    preprocessor: DetDataPreprocessor, images: Tensor, sizes: Tensor | None, rgb: bool = False
) -> Tensor:
    """Return channels-last fp32, padded beyond the (batch, 2) `sizes`. `images` are BGR unless `rgb`."""
    if preprocessor._channel_conversion != rgb:
        images = images.flip(1)
    if preprocessor._enable_normalize:
        images = (images - preprocessor.mean) / preprocessor.std
    if sizes is not None:
        padding = make_padding_mask((images.shape[2], images.shape[3]), sizes)
        images = images.masked_fill(padding[:, None], preprocessor.pad_value)
    return images.float().contiguous(memory_format=torch.channels_last)


class ImageNormalizer(nn.Module):
    """`normalize_images` as a compilable module, which makes one pass over the pixels, not five."""

    compiled_methods = ("forward",)

    def __init__(self, preprocessor: DetDataPreprocessor) -> None:
        super().__init__()
        self.preprocessor = preprocessor

    def forward(self, images: Tensor, sizes: Tensor | None) -> Tensor:
        return normalize_images(self.preprocessor, images, sizes)
