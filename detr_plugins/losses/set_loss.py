"""The loss of prediction sets against a batch's targets."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.utils import reduce_mean
from torch import Tensor, nn

from ..errors import InputError
from ..matching.assigner import DEFORMABLE_COSTS, BatchedHungarianAssigner
from ..matching.prediction_sets import MAIN_SET, PredictionSet
from ..matching.schemes import LayerUnion, MatchingScheme, OneToOne
from ..matching.targets import Targets
from .terms import LossTerm, QualityTerm

# An override's term name and argument. Any other override is an argument of the class term.
_OVERRIDE_DESTINATIONS = {
    "class_term": ("loss_cls", "type"),
    "class_weight": ("loss_cls", "weight"),
    "l1_weight": ("loss_bbox", "weight"),
    "giou_weight": ("loss_iou", "weight"),
}


def _build_term(config: dict, overrides: dict[str, Any]) -> LossTerm:
    """Build a loss term with the `overrides` that apply to it, and remove those from `overrides`."""
    name = TASK_UTILS.build(dict(config)).name
    arguments = {}
    for key in list(overrides):
        term_name, argument = _OVERRIDE_DESTINATIONS.get(key, ("loss_cls", key))
        if term_name == name:
            arguments[argument] = overrides.pop(key)
    if arguments.get("type", config["type"]) != config["type"]:
        config = {key: value for key, value in config.items() if key == "weight"}
    term = TASK_UTILS.build({**config, **arguments})
    if not isinstance(term.weight, int | float):
        raise InputError(
            f"The weight of {name} must be one number for all classes, not {term.weight}. "
            "To oversample rare classes, wrap the dataset in ClassBalancedDataset."
        )
    return term


@MODELS.register_module()
class SetPredictionLoss(nn.Module):
    """The Hungarian-matched loss of DETR models, computed for all layers at once.

    Args:
        scoring: 'sigmoid' for Deformable DETR's default terms and costs, or 'softmax' for DETR's.
        assigner: Arguments of `BatchedHungarianAssigner`, such as `match_costs`.
        terms: The configs of the loss terms, instead of the default class, L1 and GIoU terms.
        pooled_terms: The configs of further terms, on the union of all sets' and layers' matches,
            as in D-FINE.
        **overrides: Changes to the terms: `class_term`, such as 'VarifocalTerm'; `class_weight`,
            `l1_weight` and `giou_weight`. Any other goes to the class term: `alpha` and `gamma`
            with 'sigmoid', and `no_object_weight` with 'softmax'.
    """

    compiled_methods = ("compute_costs", "compute_losses")

    def __init__(
        self,
        scoring: str = "sigmoid",
        assigner: dict | None = None,
        terms: Sequence[dict] | None = None,
        pooled_terms: Sequence[dict] = (),
        **overrides: Any,
    ) -> None:
        super().__init__()
        if scoring not in ("sigmoid", "softmax"):
            raise ValueError(f"scoring must be 'sigmoid' or 'softmax', not {scoring!r}.")
        match_costs = list(DEFORMABLE_COSTS)
        if scoring == "softmax":
            match_costs[0] = {"type": "mmdet.ClassificationCost", "weight": 1.0}
        self.assigner: BatchedHungarianAssigner = TASK_UTILS.build(
            {"type": "BatchedHungarianAssigner", "match_costs": match_costs, **(assigner or {})}
        )

        class_term = "FocalTerm" if scoring == "sigmoid" else "CrossEntropyTerm"
        terms = terms or [{"type": class_term}, {"type": "L1Term"}, {"type": "GIoUTerm"}]
        overrides = {key: value for key, value in overrides.items() if value is not None}
        self.matched_terms = [_build_term(config, overrides) for config in terms]
        self.schemes: list[tuple[MatchingScheme, list[LossTerm]]] = [
            (OneToOne(), self.matched_terms)
        ]
        if pooled_terms:
            union_terms = [_build_term(config, overrides) for config in pooled_terms]
            self.schemes.append((LayerUnion(), union_terms))
        if overrides:
            raise InputError(f"The loss has no term that {', '.join(overrides)} could change.")
        for term in self.terms:
            if scoring == "softmax" and isinstance(term, QualityTerm):
                raise InputError(
                    f"{type(term).__name__} needs a head with scoring='sigmoid', not 'softmax'."
                )

    @property
    def terms(self) -> list[LossTerm]:
        return [term for _, terms in self.schemes for term in terms]

    def forward(self, logits: Tensor, boxes: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Match and score (layers, batch, queries, ·) predictions. One layer may omit the first axis."""
        sets = {MAIN_SET: PredictionSet(logits, boxes)}
        matches = self.assigner.solve(self.compute_costs(sets, targets), targets.valid.sum(1))
        normalizers = self.average_over_ranks(self.count_pairs(targets, matches)).clamp(min=1)
        return self.compute_losses(sets, targets, matches, normalizers)

    def count_pairs(self, targets: Targets, matches: Tensor) -> Tensor:
        """Return this rank's number of pairs in a layer, for each matching scheme."""
        counts = [scheme.count_pairs(targets, matches) for scheme, _ in self.schemes]
        return torch.stack(counts).float()

    def average_over_ranks(self, counts: Tensor) -> Tensor:
        """All-reduce in training only: in validation, ranks have different numbers of batches."""
        return reduce_mean(counts) if self.training else counts

    def compute_costs(self, sets: Mapping[str, PredictionSet], targets: Targets) -> list[Tensor]:
        """Return the cost matrices of each set that needs matching."""
        return [
            self.assigner.compute_costs(predictions, targets)
            for predictions in sets.values()
            if predictions.denoising_targets is None
        ]

    def compute_losses(
        self,
        sets: Mapping[str, PredictionSet],
        targets: Targets,
        matches: Tensor,
        normalizers: Tensor,
    ) -> dict[str, Tensor]:
        """Return each term of the main set's last layer, `loss_aux`, and one sum per other set.

        `loss_aux` is the sum over the main set's other layers.

        Args:
            matches: The assigner's solution for the result of `compute_costs`.
            normalizers: One for each scheme, and a last one if there are denoising sets.
        """
        prepared_sets = [predictions.prepare_for_loss() for predictions in sets.values()]
        term_losses: dict[str, list[Tensor]] = {name: [] for name in sets}
        for index, (scheme, terms) in enumerate(self.schemes):
            set_pairs = scheme.make_pairs(prepared_sets, targets, matches, normalizers[index:])
            for name, pairs in zip(sets, set_pairs, strict=True):
                term_losses[name] += [term.weight * term(pairs) for term in terms]
        main_losses = torch.stack(term_losses.pop(MAIN_SET), 1)  # (layers, terms)
        losses = dict(zip([term.name for term in self.terms], main_losses[-1], strict=True))
        if len(main_losses) > 1:
            losses["loss_aux"] = main_losses[:-1].sum()
        for name, set_losses in term_losses.items():
            losses[f"loss_{name}"] = torch.stack(set_losses).sum()
        return losses
