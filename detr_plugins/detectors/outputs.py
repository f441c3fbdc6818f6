"""The intermediate results of `SetPredictionDetector`."""

from typing import NamedTuple

from torch import Tensor

from ..heads.box_head import TransformerOutput
from ..matching.prediction_sets import MAIN_SET, PredictionSet
from ..matching.targets import Targets


class NetworkOutput(NamedTuple):
    """The prediction sets by name, and the transformer output that they were computed from."""

    sets: dict[str, PredictionSet]
    decoded: TransformerOutput

    @property
    def main(self) -> PredictionSet:
        return self.sets[MAIN_SET]

    @property
    def logits(self) -> Tensor:
        """(layers, batch, queries, num_logits)."""
        return self.main.logits

    @property
    def boxes(self) -> Tensor:
        """(layers, batch, queries, 4): cx, cy, w, h, relative to the unpadded image."""
        return self.main.boxes


class PendingStep(NamedTuple):
    """A training step up to the assignment: its output, its targets and their matching costs."""

    output: NetworkOutput
    targets: Targets  # The labels are logit indices.
    costs: list[Tensor]
