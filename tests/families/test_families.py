"""Adding a model family through the public extension interface."""

import pytest
import torch
from mmdet.registry import MODELS, TASK_UTILS
from torch import nn
from torch.testing import assert_close

from detr_plugins import families, load_detector, register_family, register_layout
from detr_plugins.layers.tokens import Queries, as_tokens
from detr_plugins.ops.indexing import gather_rows
from detr_plugins.transformers.queries import Proposer

from ..support.runs import build_job, make_run_config, read_logged_values


class SmoothingEncoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, memory, positions):
        feature_maps = [self.conv(feature_map) for feature_map in memory.maps()]
        return memory._replace(features=as_tokens(feature_maps))


class SeedQueries(nn.Module):
    anchor_width = 4
    query_tables = ("seeds",)

    def __init__(self, width, count):
        super().__init__()
        self.proposal_layer = Proposer(width)
        self.seeds = nn.Parameter(torch.randn(count, width))

    def forward(self, memory, head):
        proposals = head.propose(*self.proposal_layer(memory), memory)
        indices = self.proposal_layer.top_k(proposals.logits.amax(-1), len(self.seeds))
        anchors = gather_rows(proposals.boxes, indices).detach()
        return Queries(self.seeds.expand(len(anchors), -1, -1), anchors=anchors), proposals


class CenterTerm:
    name = "loss_center"
    weight = 1.0

    def __call__(self, pairs):
        squared_distances = (pairs.boxes - pairs.targets.boxes)[..., :2].square().sum(3)
        return pairs.over_targets(squared_distances) / pairs.normaliser


@pytest.mark.slow
def test_registered_family_trains_and_loads_its_layout_without_a_config(
    shapes, tmp_path, monkeypatch
):
    for registry, component in (
        (MODELS, SmoothingEncoder),
        (MODELS, SeedQueries),
        (TASK_UTILS, CenterTerm),
    ):
        monkeypatch.setitem(registry.module_dict, component.__name__, None)  # Removed at teardown.
        registry.register_module(force=True, module=component)

    config = make_run_config("dino_r50", shapes, tmp_path / "run")
    config.model.transformer.update(
        encoder={"type": "SmoothingEncoder"}, queries={"type": "SeedQueries"}, num_queries=7
    )
    config.model.loss = {
        "terms": [{"type": name} for name in ("FocalTerm", "L1Term", "CenterTerm")]
    }
    model = build_job(config).train()
    assert len(model.bbox_head.classifiers) == 3  # One of them scores the proposals.
    assert len(read_logged_values(tmp_path / "run", "loss_center")) == 4

    official_state = {
        key.replace("transformer.queries.seeds", "paper.tgt"): tensor
        for key, tensor in model.state_dict().items()
    }
    torch.save({"model": official_state}, tmp_path / "paper.pth")
    config.model.transformer.num_queries = 12
    config.dump(tmp_path / "paper.py")
    layouts = list(families.LAYOUTS)
    monkeypatch.setattr(families, "FAMILIES", list(families.FAMILIES))
    monkeypatch.setattr(families, "LAYOUTS", layouts)
    monkeypatch.setattr("detr_plugins.checkpoints.key_conversion.LAYOUTS", layouts)
    register_layout(r"^paper\.", [(r"^paper\.tgt", "transformer.queries.seeds")])
    register_family(str(tmp_path / "paper.py"), ["queries.seeds"])
    assert_close(load_detector(weights=tmp_path / "paper.pth").state_dict(), model.state_dict())
