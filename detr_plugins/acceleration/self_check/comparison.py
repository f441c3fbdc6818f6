"""Comparing results with a reference, so that a fault is distinguished from rounding error."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ...layers.basic import DropPath
from ...losses.sampled_masks import MaskPointSampling
from ...losses.set_loss import SetPredictionLoss
from ...transformers.queries import MasksToBoxes, TopKTokens

RELATIVE_TOLERANCE = 0.05  # A fraction of the expected tensor's norm.
ROUNDING_ERROR_FACTOR = 3  # A multiple of the error of PyTorch's own mixed precision.
GLOBAL_TOLERANCE = 1e-3  # A fraction of the norm of all the expected tensors together.
SAMPLED_QUERY_COUNT = 48  # No more than the tokens of the smallest image at stride 32.

NamedTensors = Mapping[str, Tensor]


class MismatchError(Exception):
    """A fast path's result differs from the reference."""


def _compute_norm(tensor: Tensor) -> float:
    return float(tensor.detach().double().norm())


def compare_tensors(
    actual: NamedTensors,
    expected: NamedTensors,
    rounded: NamedTensors | None = None,
    tolerance: float = RELATIVE_TOLERANCE,
) -> None:
    """Raise `MismatchError` on a difference. `rounded` is the reference in the precision of `actual`."""
    rounded = rounded or expected
    global_norm = math.hypot(*map(_compute_norm, expected.values()))
    norms = {name: max(_compute_norm(tensor), 1e-12) for name, tensor in expected.items()}
    rounding_errors = {
        name: _compute_norm(rounded[name] - tensor) / norms[name]
        for name, tensor in expected.items()
    }
    # One tensor's rounding error can be small by chance, and would then leave no margin.
    median_rounding_error = statistics.median_low(rounding_errors.values())
    for name, tensor in expected.items():
        rounding_margin = ROUNDING_ERROR_FACTOR * max(rounding_errors[name], median_rounding_error)
        max_error = tolerance + rounding_margin + GLOBAL_TOLERANCE * global_norm / norms[name]
        error = _compute_norm(actual[name].to(tensor) - tensor) / norms[name]
        if not error <= max_error:  # NaN fails too.
            raise MismatchError(f"{name} is off by {error:.1%}")


def list_trained_parameters(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def group_gradients(model: nn.Module, gradients: Iterable[Tensor]) -> NamedTensors:
    """Concatenate the trained parameters' gradients, for layers whose names differ only by number."""
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = defaultdict(list)
    for name, gradient in zip(names, gradients, strict=True):
        layer_name = re.sub(r"\.?\d+|\.(weight|bias)$", "", name)
        # A single scalar's rounding error could be small by chance, and leave no margin.
        groups[layer_name if gradient.numel() > 1 else "the scalars"].append(gradient.flatten())
    return {f"the gradient of {name}": torch.cat(tensors) for name, tensors in groups.items()}


def omit_discontinuous_gradients(gradients: NamedTensors) -> NamedTensors:
    """Drop the sampling offsets' gradients, which jump when rounding moves a point across a pixel.

    In 16 bits, one such point can change them by over half. The fp32 check of the step covers
    them, and so does the attention check in every precision.
    """
    return {name: tensor for name, tensor in gradients.items() if "sampling_offsets" not in name}


def compute_grouped_gradients(model: nn.Module, loss: Tensor, loss_scale: float) -> NamedTensors:
    parameters = list_trained_parameters(model)
    gradients = torch.autograd.grad(loss * loss_scale, parameters, materialize_grads=True)
    return group_gradients(model, (gradient / loss_scale for gradient in gradients))


class FixedMatching:
    """Replaces an assigner's `solve`: target i gets query i. It keeps a sample of the costs.

    The sample has the same shape at every image size, so that any graph can overwrite it.
    """

    def __init__(self) -> None:
        self.costs: dict[str, Tensor] = {}

    def __call__(self, costs: Sequence[Tensor], target_counts: Tensor) -> Tensor:
        for index, cost in enumerate(costs):
            sample = cost[:, :, 0, :SAMPLED_QUERY_COUNT]
            name = f"the matching cost of set {index}"
            self.costs.setdefault(name, torch.empty_like(sample)).copy_(sample)
        slot_count, query_count = costs[0].shape[2:]
        slots = torch.arange(slot_count, device=target_counts.device)
        is_matched = slots < target_counts.clamp(max=query_count)[:, None]
        return torch.where(is_matched, slots, -1).expand(sum(map(len, costs)), -1, -1)


def _select_evenly_spaced_tokens(module: nn.Module, inputs: tuple, top_indices: Tensor) -> Tensor:
    count = top_indices.shape[1]
    stride = inputs[0].shape[1] // count
    return (stride * torch.arange(count, device=top_indices.device)).expand_as(top_indices)


def _keep_predicted_boxes(module: nn.Module, inputs: tuple, mask_boxes: Tensor) -> Tensor:
    return inputs[0].boxes.detach()


def _make_fixed_points(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Return a low-discrepancy sequence, from the multiples of two irrational numbers."""
    indices = torch.arange(shape[-1], dtype=like.dtype, device=like.device)
    return torch.stack([indices * 0.7548777 % 1, indices * 0.5698403 % 1], -1).expand(*shape, 2)


def fix_sampling_points(criterion: SetPredictionLoss) -> None:
    """Replace the random points of the mask losses and costs by fixed ones."""
    for term in (*criterion.terms, *criterion.assigner.match_costs):
        if isinstance(term, MaskPointSampling):
            term.sample_points = _make_fixed_points


def has_dropout(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())


@torch.no_grad()
def make_comparable(model: nn.Module) -> None:
    """Remove randomness, selections that rounding could change, and zero weights that hide faults."""
    for module in model.modules():
        for name in ("p", "dropout", "drop_prob", "label_noise", "box_noise"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
        if isinstance(module, DropPath):
            module.keep_probability.fill_(1)
        if isinstance(module, nn.BatchNorm2d) and module.training and module.affine:
            # Centered on zero, each such norm and its ReLU would amplify rounding errors, until
            # they exceed any fault.
            module.weight.fill_(0.5)
            module.bias.fill_(1)
        if isinstance(module, TopKTokens):
            module.register_forward_hook(_select_evenly_spaced_tokens)
        if isinstance(module, MasksToBoxes):
            module.register_forward_hook(_keep_predicted_boxes)
        if isinstance(module, SetPredictionLoss):
            fix_sampling_points(module)
    for parameter in model.parameters():
        if parameter.ndim > 1 and not parameter.any():
            parameter.normal_(std=0.2 / parameter[0].numel() ** 0.5)
