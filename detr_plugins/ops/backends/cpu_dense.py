"""Dense attention in Numba, in fp32. head_dim is a multiple of `LANES`.

Each lane holds one query, so a softmax over the keys needs no sum across lanes. Logits are in base 2.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...jit import jit
from .cpu_simd import LANES, broadcast, exp2, load, select_if_less, store
from .cpu_threads import run_in_threads

kernel = jit(nogil=True)
ROW_BLOCK = 4  # The rows that a matrix product accumulates at once, in registers.
MASKED_LOGIT = -1e30


@kernel
def _add_matmul(output, addend, left, right):
    """Compute `output = addend + left @ right`."""
    for row in range(0, len(left), ROW_BLOCK):
        for column in range(0, right.shape[1], LANES):
            sum0 = load(addend, (row, column))
            sum1 = load(addend, (row + 1, column))
            sum2 = load(addend, (row + 2, column))
            sum3 = load(addend, (row + 3, column))
            for inner in range(len(right)):
                right_row = load(right, (inner, column))
                sum0 = sum0 + broadcast(left[row, inner]) * right_row
                sum1 = sum1 + broadcast(left[row + 1, inner]) * right_row
                sum2 = sum2 + broadcast(left[row + 2, inner]) * right_row
                sum3 = sum3 + broadcast(left[row + 3, inner]) * right_row
            store(output, (row, column), sum0)
            store(output, (row + 1, column), sum1)
            store(output, (row + 2, column), sum2)
            store(output, (row + 3, column), sum3)


@kernel
def _copy_transposed(destination, source):
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            destination[column, row] = source[row, column]


@kernel
def _compute_softmax_numerators(weights, transposed, queries, key, bias):
    """Fill the (keys, LANES) `weights`, and return 1 over their sum. `transposed` is scratch space."""
    _copy_transposed(transposed, queries)
    _add_matmul(weights, bias, key, transposed)
    max_logit = load(weights, (0, 0))
    total = broadcast(np.float32(0))
    for row in range(len(key)):
        logits = load(weights, (row, 0))
        max_logit = select_if_less(max_logit, logits, logits, max_logit)
    for row in range(len(key)):
        numerator = exp2(load(weights, (row, 0)) - max_logit)
        store(weights, (row, 0), numerator)
        total = total + numerator
    return broadcast(np.float32(1)) / total


@kernel
def _forward_kernel(bias, query, key, value, output):
    weights = np.empty_like(bias[0])
    transposed = np.empty((key.shape[1], LANES), np.float32)
    zeros = np.zeros_like(transposed)
    for block in range(len(query) // LANES):
        rows = slice(block * LANES, (block + 1) * LANES)
        inverse_sum = _compute_softmax_numerators(
            weights, transposed, query[rows], key, bias[block % len(bias)]
        )
        _add_matmul(transposed, zeros, value.T, weights)
        for channel in range(len(transposed)):
            store(transposed, (channel, 0), load(transposed, (channel, 0)) * inverse_sum)
        _copy_transposed(output[rows], transposed)


@kernel
def _backward_kernel(bias, query, key, value, grad, grad_query, grad_key, grad_value):
    """Add to `grad_key` and `grad_value`. The gradients are those of logits in base e."""
    weights = np.empty_like(bias[0])
    transposed = np.empty((key.shape[1], LANES), np.float32)
    grad_logits = np.empty_like(weights)
    zeros = np.zeros((max(key.shape), LANES), np.float32)
    for block in range(len(query) // LANES):
        rows = slice(block * LANES, (block + 1) * LANES)
        inverse_sum = _compute_softmax_numerators(
            weights, transposed, query[rows], key, bias[block % len(bias)]
        )
        _copy_transposed(transposed, grad[rows])
        _add_matmul(grad_logits, zeros, value, transposed)  # So far, the weights' gradient.
        mean_grad = broadcast(np.float32(0))
        for row in range(len(key)):
            weight = load(weights, (row, 0)) * inverse_sum
            store(weights, (row, 0), weight)
            mean_grad = mean_grad + weight * load(grad_logits, (row, 0))
        for row in range(len(key)):
            weight = load(weights, (row, 0))
            store(grad_logits, (row, 0), weight * (load(grad_logits, (row, 0)) - mean_grad))
        _add_matmul(grad_value, grad_value, weights, grad[rows])
        _add_matmul(grad_key, grad_key, grad_logits, query[rows])
        _add_matmul(transposed, zeros, key.T, grad_logits)
        _copy_transposed(grad_query[rows], transposed)


def _pad_tokens(tensor: Tensor, multiple: int) -> Tensor:
    """Return a contiguous fp32 copy of (batch, heads, tokens, head_dim), with zero tokens added."""
    batch_size, num_heads, token_count, head_dim = tensor.shape
    padded_count = token_count + -token_count % multiple
    padded = torch.empty(batch_size, num_heads, padded_count, head_dim, dtype=torch.float32)
    padded[:, :, :token_count] = tensor
    padded[:, :, token_count:] = 0
    return padded


def _make_bias(mask: Tensor | None, key_count: int) -> np.ndarray:
    """Return (batch, heads, query blocks, keys, LANES). The first three may be 1, to broadcast."""
    mask = torch.ones(key_count, dtype=torch.bool) if mask is None else mask
    mask = mask[(None,) * (4 - mask.ndim)]
    if mask.shape[2] == 1:
        mask = mask.expand(-1, -1, LANES, -1)
    padding = (0, -key_count % ROW_BLOCK, 0, -mask.shape[2] % LANES)
    blocks = F.pad(mask, padding).unflatten(2, (-1, LANES)).mT.contiguous()
    return np.where(blocks.numpy(), np.float32(0), np.float32(MASKED_LOGIT))


def _launch_per_head(function, bias: np.ndarray, *tensors: Tensor) -> None:
    arrays = [tensor.numpy() for tensor in tensors]
    calls = [
        (bias[image % len(bias), head % bias.shape[1]], *(array[image, head] for array in arrays))
        for image, head in np.ndindex(arrays[0].shape[:2])
    ]
    run_in_threads(function, calls)


def _prepare_operands(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    scaled_query = _pad_tokens(query, LANES).mul_(query.shape[3] ** -0.5 / math.log(2))
    return [scaled_query, _pad_tokens(key, ROW_BLOCK), _pad_tokens(value, ROW_BLOCK)]


@torch.no_grad()
def forward(query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None) -> Tensor:
    operands = _prepare_operands(query, key, value)
    output = torch.empty_like(operands[0])
    _launch_per_head(_forward_kernel, _make_bias(attention_mask, key.shape[2]), *operands, output)
    return torch.empty_like(query).copy_(output[:, :, : query.shape[2]])


@torch.no_grad()
def backward(
    query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, grad: Tensor
) -> list[Tensor]:
    operands = _prepare_operands(query, key, value)
    padded_grads = [torch.zeros_like(operand) for operand in operands]
    bias = _make_bias(attention_mask, key.shape[2])
    _launch_per_head(_backward_kernel, bias, *operands, _pad_tokens(grad, LANES), *padded_grads)
    factors = (query.shape[3] ** -0.5, math.log(2), 1)
    return [
        torch.mul(padded[:, :, : tensor.shape[2]], factor, out=torch.empty_like(tensor))
        for tensor, padded, factor in zip((query, key, value), padded_grads, factors, strict=True)
    ]
