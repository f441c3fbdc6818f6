"""Small versions of MMDetection's own configs."""

from uuid import uuid4

from mmengine import Config

from tools.toys import make_tiny_mmdet_config


def make_mmdet_runner_config(source, data_root, work_dir):
    """Combine a config's model, optimizer and hooks with MMDetection's data loading, for two steps."""
    source_config = make_tiny_mmdet_config(source)
    pipeline = [
        {"type": "LoadImageFromFile"},
        {"type": "LoadAnnotations", "with_mask": source_config.model.type == "Mask2Former"},
        {"type": "Resize", "scale": (96, 96), "keep_ratio": True},
        {"type": "PackDetInputs"},
    ]
    settings = {
        key: source_config[key]
        for key in ("model", "optim_wrapper", "custom_hooks", "custom_imports")
        if key in source_config
    }
    for split in ("train", "val"):
        dataset = {
            "type": "CocoDataset",
            "ann_file": str(data_root / f"annotations/instances_{split}.json"),
            "data_prefix": {"img": str(data_root / split)},
            "metainfo": {"classes": ("square", "triangle", "disc")},
            "pipeline": pipeline,
            "indices": 4,
        }
        settings[f"{split}_dataloader"] = {
            "batch_size": 2,
            "sampler": {"type": "DefaultSampler"},
            "dataset": dataset,
        }
    evaluator = {
        "type": "CocoMetric",
        "ann_file": settings["val_dataloader"]["dataset"]["ann_file"],
    }
    return Config(
        {
            **settings,
            "default_scope": "mmdet",
            "work_dir": str(work_dir),
            "randomness": {"seed": 0},
            "experiment_name": uuid4().hex,
            "train_cfg": {"by_epoch": True, "max_epochs": 1},
            "val_cfg": {},
            "test_cfg": {},
            "val_evaluator": evaluator,
            "test_evaluator": evaluator,
            "test_dataloader": settings["val_dataloader"],
            "log_processor": {"window_size": 1},
            "default_hooks": {"logger": {"type": "LoggerHook", "interval": 1}},
        }
    )
