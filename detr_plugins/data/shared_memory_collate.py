"""Sending a batch from a data loader's worker as one block of shared memory.

torch sends each tensor as a separate file descriptor. Each costs the training process a handshake,
and eight workers with batches of 128 images exceed the limit of open files.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmdet.structures.mask import BitmapMasks
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from ..structures.rle import MaskCrop, crop_mask
from .transforms.lazy_masks import create_zero_masks

# Smaller tensors are copied, so that a few boxes do not keep their batch's images in memory.
_MIN_SHARED_BYTES = 2**14
_ALIGNMENT_BYTES = 64


def _rebuild_masks(mask_crops: list[MaskCrop], height: int, width: int) -> BitmapMasks:
    masks = create_zero_masks(len(mask_crops), (height, width))
    for mask, mask_crop in zip(masks, mask_crops, strict=True):
        mask[mask_crop.window] = mask_crop.pixels
    return masks


def _view_tensor(buffer: Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    byte_count = torch.Size(shape).numel() * dtype.itemsize
    return buffer[offset : offset + byte_count].view(dtype).view(shape)


class _BatchPickler(pickle.Pickler):
    """Pickles everything but large tensors, to which it assigns offsets in one buffer."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors_by_offset: dict[int, Tensor] = {}
        self.buffer_size = 0

    def reducer_override(self, value: Any) -> Any:
        if type(value) is BitmapMasks and value.masks.dtype == np.uint8:
            return _rebuild_masks, (list(map(crop_mask, value)), value.height, value.width)
        return NotImplemented

    def persistent_id(self, value: Any) -> tuple | None:
        if type(value) is not Tensor or value.layout != torch.strided:
            return None
        if value.nbytes < _MIN_SHARED_BYTES:
            flat = value.new_empty(value.numel()).copy_(value.detach().flatten())
            return bytearray(flat.view(torch.uint8).numpy().data), value.dtype, tuple(value.shape)
        offset = self.buffer_size
        self.tensors_by_offset[offset] = value
        self.buffer_size += -(-value.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        return offset, value.dtype, tuple(value.shape)


class _BatchUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, buffer: Tensor) -> None:
        super().__init__(io.BytesIO(pickled))
        self.buffer = buffer

    def persistent_load(self, persistent_id: tuple) -> Tensor:
        offset_or_bytes, dtype, shape = persistent_id
        if isinstance(offset_or_bytes, int):
            return _view_tensor(self.buffer, offset_or_bytes, dtype, shape)
        if not offset_or_bytes:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(offset_or_bytes, dtype=dtype).view(shape).clone()


def _rebuild_batch(pickled: bytes, buffer: Tensor) -> Any:
    return _BatchUnpickler(pickled, buffer).load()


class _SharedMemoryBatch:
    """Unpickles in the training process as the original batch."""

    def __init__(self, batch: Any) -> None:
        file = io.BytesIO()
        pickler = _BatchPickler(file)
        pickler.dump(batch)
        self.pickled = file.getvalue()
        # As `default_collate` does. `share_memory_` would first copy the uninitialized buffer.
        storage = torch.UntypedStorage._new_shared(max(pickler.buffer_size, 1))
        self.buffer = torch.empty(0, dtype=torch.uint8).set_(storage)
        for offset, tensor in pickler.tensors_by_offset.items():
            _view_tensor(self.buffer, offset, tensor.dtype, tensor.shape).copy_(tensor.detach())

    def __reduce__(self) -> tuple:
        return _rebuild_batch, (self.pickled, self.buffer)


@dataclass
class SharedMemoryCollate:
    """Wraps a data loader's `collate_fn`. It has no effect outside a worker process."""

    collate_fn: Callable[[list], Any]

    def __call__(self, samples: list) -> Any:
        batch = self.collate_fn(samples)
        return batch if get_worker_info() is None else _SharedMemoryBatch(batch)


def enable_shared_memory_collate(loader: DataLoader) -> DataLoader:
    if loader.num_workers and not isinstance(loader.collate_fn, SharedMemoryCollate):
        loader.collate_fn = SharedMemoryCollate(loader.collate_fn)
    return loader
