"""The copy of a detector that is rewritten for speed, beside the master weights."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...layers.basic import Float32Linear
from ...ops.precision import autocast, has_onednn
from ..attention_backends import list_auto_backend_modules
from .conv_bn_fusion import FusedConvBN, fuse_resnet_norms, merge_conv_bn_branches, reload_norms
from .cpu_fast_paths import apply_cpu_fast_paths
from .onednn_prepack import invalidate_prepacked_weights, prepack_convolutions

# The gradient buckets, in the order that a backward pass completes them. The first includes the
# neck and the head.
TRANSFORMER, BACKBONE = range(2)


class _ParameterPair(NamedTuple):
    master: Tensor
    compute: Tensor
    scale: Tensor | None  # That of a fused BatchNorm: compute = master · scale.


class ComputeModel:
    """A copy of `master_model` with conv-BN fusion, channels-last convolutions and `dtype` weights.

    The master model keeps the fp32 weights, and is what is optimized, averaged and saved. Casting
    them all at once saves the hundreds of tiny kernels that autocast would launch. Without
    `cpu_fast_paths`, a copy on a CPU has the same layers as on a GPU.
    """

    def __init__(
        self,
        master_model: nn.Module,
        dtype: torch.dtype,
        attention_backend: str | None = None,
        cpu_fast_paths: bool = True,
    ) -> None:
        self.dtype = dtype
        self.device = next(master_model.parameters()).device
        # New autograd leaves on the same storage. DDP has created the master's gradient accumulators
        # on the default stream, and reaching one of those would invalidate a graph capture.
        # Unlike `detach`, `data` does not share the version counter, which `TorchEngine` watches.
        leaves = {
            id(parameter): nn.Parameter(parameter.data, parameter.requires_grad)
            for parameter in master_model.parameters()
        }
        self.model: Any = _copy_model(master_model, leaves)
        self._auto_backend_modules = list_auto_backend_modules(self.model)
        self.set_attention_backend(attention_backend)
        fuse_resnet_norms(self.model.backbone)
        if not master_model.training:
            merge_conv_bn_branches(self.model)
        if self.device.type == "cpu" and cpu_fast_paths:
            apply_cpu_fast_paths(self.model)
            if not master_model.training and has_onednn(dtype):
                prepack_convolutions(self.model)
        scales = _cast_weights(self.model, dtype)

        self._pairs = []
        for parameter in master_model.parameters():
            leaf = leaves[id(parameter)]
            self._pairs.append(_ParameterPair(parameter, leaf, scales.get(id(leaf))))
        self._trained_pairs = [pair for pair in self._pairs if pair.master.requires_grad]
        backbone_ids = set(map(id, master_model.get_submodule("backbone").parameters()))
        self._bucket_pairs: list[list[_ParameterPair]] = [[], []]
        for pair in self._trained_pairs:
            bucket_index = BACKBONE if id(pair.master) in backbone_ids else TRANSFORMER
            self._bucket_pairs[bucket_index].append(pair)
        self.reload_weights()

    def set_attention_backend(self, backend: str | None) -> None:
        """Set `backend` on the modules whose configured backend is 'auto'."""
        for module in self._auto_backend_modules:
            module.backend = backend or "auto"

    @cached_property
    def gradient_buckets(self) -> list[Tensor]:
        """The flat gradients of the master parameters, by `TRANSFORMER` and `BACKBONE`."""
        sizes = [
            sum(_get_aligned_size(pair.master) for pair in pairs) for pairs in self._bucket_pairs
        ]
        return [self._trained_pairs[0].master.new_zeros(size) for size in sizes]

    @cached_property
    def gradients(self) -> dict[Tensor, Tensor]:
        """Each trained master parameter's view of `gradient_buckets`, in the model's order."""
        views = {}
        for pairs, bucket in zip(self._bucket_pairs, self.gradient_buckets, strict=True):
            start = 0
            for master, _, _ in pairs:
                views[master] = bucket[start : start + master.numel()].view(master.shape)
                start += _get_aligned_size(master)
        return {pair.master: views[pair.master] for pair in self._trained_pairs}

    @torch.no_grad()
    def reload_weights(self, trained_only: bool = False) -> None:
        """Copy the master model's current weights."""
        if not trained_only:
            reload_norms(self.model)
            invalidate_prepacked_weights(self.model)
        pairs = self._trained_pairs if trained_only else self._pairs
        pairs = [pair for pair in pairs if pair.compute.data_ptr() != pair.master.data_ptr()]
        _copy_scaled(
            [pair.compute for pair in pairs],
            [pair.master for pair in pairs],
            [pair.scale for pair in pairs],
        )

    def compute_bucket_gradients(
        self,
        bucket_index: int,
        outputs: Sequence[Tensor],
        grad_outputs: Sequence[Tensor],
        inputs: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        """Overwrite one gradient bucket. Return the gradients of the additional `inputs`."""
        pairs = self._bucket_pairs[bucket_index]
        leaves = [*inputs, *(pair.compute for pair in pairs)]
        if not leaves:
            return ()
        gradients = torch.autograd.grad(outputs, leaves, grad_outputs, materialize_grads=True)
        destinations = [self.gradients[pair.master] for pair in pairs]
        _copy_scaled(destinations, gradients[len(inputs) :], [pair.scale for pair in pairs])
        return gradients[: len(inputs)]

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.dtype, cache=False)


def _copy_model(model: nn.Module, leaves: dict[int, nn.Parameter]) -> nn.Module:
    """Return a copy that shares the buffers, and replaces each parameter by `leaves[id(parameter)]`."""
    buffers = {id(buffer): buffer for buffer in model.buffers()}
    # Hooks set their own steps on the model, and those hold other compute models.
    steps = {id(step): None for name, step in vars(model).items() if name.endswith("_step")}
    memo: dict[int, Any] = {**leaves, **buffers, **steps}
    return deepcopy(model, memo)


def _cast_weights(model: nn.Module, dtype: torch.dtype) -> dict[int, Tensor]:
    """Cast linear and convolution weights. Return the fused BatchNorm scales, by the weight's id."""
    scales = {}
    for module in model.modules():
        if isinstance(module, FusedConvBN):
            scales[id(module.conv.weight)] = module.scale
            module.shift = module.shift.to(dtype)
        if isinstance(module, (nn.Linear, nn.Conv2d)) and not isinstance(module, Float32Linear):
            for leaf in module.parameters(recurse=False):
                layout = torch.channels_last if leaf.ndim == 4 else torch.contiguous_format
                leaf.data = leaf.data.to(dtype, memory_format=layout, copy=id(leaf) in scales)
    return scales


def _get_aligned_size(parameter: Tensor) -> int:
    return -(-parameter.numel() // 4) * 4  # Each then starts on 16 bytes, for vectorized loads.


def _copy_scaled(
    destinations: Sequence[Tensor], sources: Sequence[Tensor], scales: Sequence[Tensor | None]
) -> None:
    # A list takes one launch only if all of it has the same dtypes, and matching strides.
    groups: dict[tuple, tuple[list[Tensor], list[Tensor]]] = {}
    for destination, source, scale in zip(destinations, sources, scales, strict=True):
        if scale is not None:
            torch.mul(source, scale, out=destination)
            continue
        if destination.is_contiguous() and source.is_contiguous():
            # Flattened, because an axis of length 1 can have any stride.
            destination = destination.view(-1)
            source = source.view(-1)
        key = (destination.dtype, source.dtype, destination.stride() == source.stride())
        group_destinations, group_sources = groups.setdefault(key, ([], []))
        group_destinations.append(destination)
        group_sources.append(source)
    for group_destinations, group_sources in groups.values():
        torch._foreach_copy_(group_destinations, group_sources)
