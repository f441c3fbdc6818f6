"""`ClosingEpochsHook` disables augmentation, and restores the best weights."""

from functools import partial
from types import SimpleNamespace

import pytest
from mmdet.registry import DATASETS
from mmengine.dataset import pseudo_collate
from mmengine.logging import MMLogger

from detr_plugins.data.shared_memory_collate import SharedMemoryCollate
from detr_plugins.data.transforms.augmentations import resizing_collate
from detr_plugins.errors import InputError
from detr_plugins.evaluation.metrics import DetectionMetric
from detr_plugins.training.augmentation_schedule import ClosingEpochsHook

from ..support.runs import build_job, make_run_config

LOAD_TRANSFORMS = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations"}]

ZOOM_OUT = {"type": "TorchvisionTransform", "name": "RandomZoomOut", "p": 1, "side_range": (2, 2)}


def run_closing_epoch(dataset, collate=pseudo_collate, **settings):
    loader = SimpleNamespace(dataset=dataset, collate_fn=collate)
    runner = SimpleNamespace(
        epoch=1,
        max_epochs=2,
        train_loop=SimpleNamespace(dataloader=loader),
        logger=MMLogger.get_current_instance(),
    )
    ClosingEpochsHook(0.5, **settings).before_train_epoch(runner)
    return loader


def make_dataset_config(shapes, *transforms):
    return {
        "type": "CocoFolderDataset",
        "data_root": str(shapes),
        "pipeline": [*LOAD_TRANSFORMS, *transforms],
    }


def get_image_sizes(dataset):
    return {dataset[index]["img"].shape[:2] for index in range(len(dataset))}


@pytest.mark.slow
def test_strong_augmentation_is_removed_from_every_wrapped_dataset(shapes, log_messages):
    mosaic = {"type": "Mosaic", "img_scale": (50, 50)}
    affine = {"type": "RandomAffine", "border": (-25, -25)}
    dataset_config = {
        "type": "MultiImageMixDataset",
        "dataset": {
            "type": "ConcatDataset",
            "datasets": [
                make_dataset_config(
                    shapes, ZOOM_OUT, {"type": "CachedMixUp", "img_scale": (40, 40)}
                ),
                make_dataset_config(
                    shapes,
                    {"type": "RandomChoice", "transforms": [[ZOOM_OUT], [ZOOM_OUT, ZOOM_OUT]]},
                ),
            ],
        },
        "pipeline": [mosaic, affine, {"type": "Pad", "size_divisor": 32}],
    }
    dataset = DATASETS.build(dataset_config)
    assert get_image_sizes(dataset) == {(64, 64)}
    run_closing_epoch(dataset)
    assert get_image_sizes(dataset) == {(64, 96), (96, 64)}
    assert dataset.pipeline_types == ["Pad"]
    assert log_messages[-1].endswith("without Mosaic, RandomAffine, RandomZoomOut, CachedMixUp.")


def test_drop_selects_the_transforms_to_remove(shapes, log_messages):
    dataset = DATASETS.build(
        make_dataset_config(shapes, ZOOM_OUT, {"type": "Resize", "scale": (9, 9)})
    )
    run_closing_epoch(dataset, drop=["mmdet.Resize"])
    assert get_image_sizes(dataset) == {(128, 192), (160, 128)}
    assert log_messages[-1].endswith("without Resize.")
    with pytest.raises(InputError, match="Mosiac"):
        ClosingEpochsHook(0.5, drop=["Mosiac"])


def test_only_resizing_collate_is_replaced(log_messages):
    assert run_closing_epoch(None, list).collate_fn is list
    assert "no augmentation to drop" in log_messages[-1]
    resizing = partial(resizing_collate, unchanged_weight=20)
    assert run_closing_epoch(None, resizing).collate_fn is pseudo_collate
    assert run_closing_epoch(None, SharedMemoryCollate(resizing)).collate_fn == SharedMemoryCollate(
        pseudo_collate
    )
    assert log_messages[-1].endswith("without batch resizing.")


@pytest.mark.slow
@pytest.mark.parametrize(("interval", "loads_best"), [(1, True), (2, False)])
def test_from_best_loads_weights_only_if_all_later_epochs_were_validated(
    interval, loads_best, shapes, tmp_path, monkeypatch, log_messages
):
    decreasing_scores = iter([0.4, 0.3, 0.2, 0.1])
    monkeypatch.setattr(
        DetectionMetric, "compute_metrics", lambda *_: {"bbox_mAP": next(decreasing_scores)}
    )
    hook = {"type": "ClosingEpochsHook", "start": 3 / 4, "from_best": True}
    options = {"default_hooks.closing": hook, "train_cfg.val_interval": interval}
    options["train_dataloader.dataset.indices"] = 2
    build_job(make_run_config("detr_r50", shapes, tmp_path, 4, **options)).train()
    assert (
        any(line.startswith("Loaded") and "best.pth" in line for line in log_messages) == loads_best
    )
