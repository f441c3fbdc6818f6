"""A tiny model of every family overfits a few images through the real runner."""

import re

import pytest

from detr_plugins.backbones.depatch_pvt import DEPTHS
from detr_plugins.configuration.image_sizes import rescale_lengths
from tools.shapes import write_shapes_dataset

from ..support.models import VARIANTS
from ..support.runs import build_job, make_run_config, read_logged_values

pytestmark = pytest.mark.slow

# For the families that converge slowly.
STEPS_AND_LR = {"anchor": (160, 2e-3), "dab": (160, 2e-3), "dn": (160, 2e-3), "rf": (200, 2e-3)}


@pytest.fixture(scope="module")
def tiny_dataset(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("few"), 4, 1, [(64, 64)], max_objects=2)


def overfit_model(name, data, work_dir, steps, lr=1.5e-3, **options):
    """Train from random weights for `steps`, and return a getter of the metrics on the training images."""
    config = make_run_config(name, data, work_dir, **options)
    for split in ("train", "val"):
        loader = config[f"{split}_dataloader"]
        pipeline = [
            transform
            for transform in loader.dataset.pipeline
            if not re.search("Flip|Torchvision", transform["type"])
        ]
        loader.dataset.pipeline = rescale_lengths(pipeline, 64 / 96)
        loader.batch_size = 4
        loader.dataset.split = "train"
    if "ResNet" in config.model.backbone.type:
        config.model.backbone.update(
            frozen_stages=-1, norm_eval="mask_head" in config.model, norm_cfg={"type": "BN"}
        )
    loader = config.train_dataloader
    loader.pop("collate_fn", None)
    loader.dataset = {"type": "RepeatDataset", "times": steps, "dataset": loader.dataset}
    loader.sampler.shuffle = False
    loader.batch_sampler = None
    config.default_hooks.grouping = None
    config.optim_wrapper.update(paramwise_cfg=None, clip_grad={"max_norm": 1})
    config.optim_wrapper.optimizer.lr = lr
    config.param_scheduler = [
        {"type": "LinearLR", "start_factor": 0.1, "end": 10, "by_epoch": False},
        {"type": "CosineAnnealingLR", "end": steps, "by_epoch": False},
    ]
    config.default_hooks.logger.interval = steps
    build_job(config).train()
    return lambda key: read_logged_values(work_dir, key)[-1]


@pytest.mark.parametrize("name", [name for name in VARIANTS if "single_scale" not in name])
def test_set_prediction_detector_overfits(name, tiny_dataset, tmp_path):
    get_metric = overfit_model(
        name, tiny_dataset, tmp_path, *STEPS_AND_LR.get(name.partition("_")[0], [80])
    )
    assert get_metric("coco/bbox_mAP_50") >= 0.5
    assert not re.search("mask|seg", name) or get_metric("coco/segm_mAP_50") >= 0.8


def test_mask_dino_overfits_panoptic_segments(tiny_dataset, tmp_path):
    assert (
        overfit_model("mask_dino_r50_panoptic", tiny_dataset, tmp_path, 60)("coco_panoptic/PQ")
        >= 50
    )


@pytest.mark.exhaustive
def test_detr_panoptic_head_overfits(tiny_dataset, tmp_path):
    width_options = {"model.transformer.width": 128, "model.neck.out_channels": 128}
    overfit_model(
        "detr_r50_panoptic_boxes", tiny_dataset, tmp_path / "boxes", 200, 5e-4, **width_options
    )
    weights = str(tmp_path / "boxes/best.pth")
    get_metric = overfit_model(
        "detr_r50_panoptic", tiny_dataset, tmp_path / "masks", 450, 4e-3, load_from=weights
    )
    assert get_metric("coco_panoptic/PQ") >= 30


@pytest.mark.parametrize(
    "name",
    [
        "deformable_detr_dpt_tiny",
        pytest.param("retinanet_dpt_tiny", marks=pytest.mark.exhaustive),
        pytest.param("mask_rcnn_dpt_tiny", marks=pytest.mark.exhaustive),
    ],
)
def test_detector_on_dpt_backbone_overfits(name, tiny_dataset, tmp_path, monkeypatch):
    monkeypatch.setitem(DEPTHS, "tiny", (1, 1, 1, 1))
    narrow_model_options = {
        "retinanet_dpt_tiny": {
            "neck.out_channels": 32,
            "bbox_head.in_channels": 32,
            "bbox_head.feat_channels": 32,
            "bbox_head.stacked_convs": 1,
            "bbox_head.anchor_generator.octave_base_scale": 2,
        },
        "mask_rcnn_dpt_tiny": {
            **dict.fromkeys(
                ["neck.out_channels", "rpn_head.in_channels", "rpn_head.feat_channels"], 16
            ),
            **{f"roi_head.{task}_roi_extractor.out_channels": 16 for task in ("bbox", "mask")},
            **{
                f"roi_head.{key}": 16
                for key in (
                    "bbox_head.in_channels",
                    "mask_head.in_channels",
                    "mask_head.conv_out_channels",
                )
            },
            "roi_head.bbox_head.fc_out_channels": 64,
            "roi_head.mask_head.num_convs": 1,
            "rpn_head.anchor_generator.scales": [4],
            "train_cfg.rcnn.sampler.num": 16,
            "train_cfg.rpn_proposal": {"nms_pre": 100, "max_per_img": 20},
            "test_cfg.rpn": {"nms_pre": 100, "max_per_img": 10},
        },
    }
    options = {f"model.{key}": value for key, value in narrow_model_options.get(name, {}).items()}
    get_metric = overfit_model(
        name, tiny_dataset, tmp_path, 140 if "rcnn" in name else 70, 1e-3, **options
    )
    assert get_metric("coco/bbox_mAP_50") >= 0.5
    assert "rcnn" not in name or get_metric("coco/segm_mAP_50") >= 0.5
