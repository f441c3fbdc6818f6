"""Dropout in Numba. The mask is a hash of each element's index, so it need not be stored."""

import numba
import numpy as np
import torch
from numpy import uint32
from torch import Tensor

from ...jit import jit
from ..precision import upcast_to_fp32
from .cpu_threads import run_in_threads

CHUNK_SIZE = 2**21  # The elements that share a hash key and a thread.


@numba.njit(inline="always")
def _is_kept(index, key, threshold):
    bits = uint32(uint32(index) * uint32(0x9E3779B1) + key[0])
    bits = uint32(((bits ^ (bits >> uint32(16))) * uint32(0x21F0AAAD)) ^ key[1])
    return uint32((bits ^ (bits >> uint32(15))) * uint32(0x735A2D97)) >= threshold


@jit(nogil=True)
def _dropout_kernel(key, probability, output, x, gate=None):
    dtype = x.dtype.type
    threshold = uint32(probability * 2**32)
    scale = dtype(1 / (1 - probability))
    for index in range(len(x)):
        is_kept = _is_kept(index, key, threshold)
        if gate is not None:
            is_kept &= gate[index] > 0
        output[index] = x[index] * (scale if is_kept else dtype(0))


@jit(nogil=True)
def _bf16_dropout_kernel(key, probability, output, x, gate=None):
    """Take bf16 as int16, which holds the upper half of fp32's bits. NumPy has no bf16."""
    threshold = uint32(probability * 2**32)
    scale = np.float32(1 / (1 - probability))
    for index in range(len(x)):
        is_kept = _is_kept(index, key, threshold)
        if gate is not None:
            is_kept &= gate[index] > 0
        value = uint32(uint32(x[index]) << uint32(16)).view(np.float32)
        bits = np.float32(value * (scale if is_kept else np.float32(0))).view(np.uint32)
        rounding_bias = uint32(0x7FFF) + ((bits >> uint32(16)) & uint32(1))  # Ties go to even.
        output[index] = np.int16(uint32(bits + rounding_bias) >> uint32(16))


def _split_into_chunks(tensor: Tensor) -> list[np.ndarray]:
    return [chunk.numpy() for chunk in tensor.view(-1).split(CHUNK_SIZE)]


def apply_dropout(x: Tensor, gate: Tensor | None, seed: Tensor, probability: float) -> Tensor:
    is_bf16 = x.dtype == torch.bfloat16
    inputs = [tensor.detach().contiguous() for tensor in (x, gate) if tensor is not None]
    inputs = [tensor.view(torch.int16) if is_bf16 else upcast_to_fp32(tensor) for tensor in inputs]
    output = torch.empty_like(inputs[0])
    chunks = [_split_into_chunks(tensor) for tensor in (output, *inputs)]
    keys = np.random.SeedSequence(int(seed)).generate_state(2 * len(chunks[0])).reshape(-1, 2)
    calls = [(tuple(key), probability, *arrays) for key, *arrays in zip(keys, *chunks, strict=True)]
    run_in_threads(_bf16_dropout_kernel if is_bf16 else _dropout_kernel, calls)
    return output.view(x.dtype) if is_bf16 else output.to(x.dtype)
