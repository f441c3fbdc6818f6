"""The snippets in docs/recipes.md, pasted into a config."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from mmdet.registry import DATASETS

from detr_plugins.checkpoints.config_inference import build_training_config
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.configuration import accessors
from detr_plugins.configuration.image_sizes import replace_image_size
from detr_plugins.errors import InputError
from tools.toys import make_tiny_config

from ..support.labeled_data import CAT, DOG, HEIGHT, WIDTH, make_coco_text, write_file
from ..support.runs import ROOT, build_job, build_runner, make_child_config, read_logged_values

AUGMENTATION_SNIPPET, NO_FLIP_SNIPPET, BALANCING_SNIPPET = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S
)


@pytest.fixture
def build_snippet_runner(tmp_path, run_command):
    """Builds a fine-tuning runner. Of 20 gray images, one has a cat, one no object, and the others a dog."""
    objects = {f"{index}.png": [DOG] for index in range(20)} | {"0.png": [CAT], "1.png": []}
    for split, split_objects in (("train", objects), ("val", {"v.png": [DOG, CAT]})):
        write_file(tmp_path / f"data/{split}/labels.json", make_coco_text(split_objects))
        for index, name in enumerate(split_objects):
            image = PIL.Image.new("RGB", (WIDTH, HEIGHT), (100 + (split == "val"),) * 3)
            image.putpixel(
                (0, 0), (index, 0, 0)
            )  # Files with equal bytes would count as one image.
            image.save(tmp_path / "data" / split / name)

    def build_with_snippets(name, *snippets):
        run_command("new-config", name, file := tmp_path / "my.py")
        file.write_text("\n".join([file.read_text(), *snippets]))
        config = make_tiny_config(file)
        options = {"data_root": str(tmp_path / "data"), "work_dir": str(tmp_path / "run")}
        options |= {"recipe": {"fine_tune": True, "size": 64, "epochs": 1}}
        options |= {f"{split}_dataloader.num_workers": 0 for split in ("train", "val")}
        config.merge_from_dict({**options, "randomness.seed": 0, "default_hooks.report": None})
        return build_runner(config)

    return build_with_snippets


def load_samples(dataset):
    return [dataset[index] for index in range(len(dataset))]


@pytest.mark.parametrize("name", ["detr_r50", "dfine_s"])
def test_snippets_add_augmentation_and_repeat_a_rare_class(name, build_snippet_runner):
    runner = build_snippet_runner(name, AUGMENTATION_SNIPPET, BALANCING_SNIPPET)
    samples = load_samples(runner.train_dataloader.dataset)
    image_counts = Counter(Path(sample["data_samples"].img_path).stem for sample in samples)
    assert image_counts == {str(index): 1 for index in range(20)} | {"0": 4}
    assert "vertical" in {sample["data_samples"].flip_direction for sample in samples}
    assert len({int(sample["inputs"].max()) for sample in samples}) > 2
    assert max(max(sample["inputs"].shape) for sample in samples) <= 64
    assert len(runner.val_dataloader.dataset) == 1


@pytest.mark.slow
def test_checkpoint_stores_augmentation_and_rejects_untrusted_transforms(
    build_snippet_runner, tmp_path
):
    runner = build_snippet_runner("detr_r50", AUGMENTATION_SNIPPET, BALANCING_SNIPPET)
    runner.train()
    assert runner.iter == np.ceil(23 / runner.cfg.train_dataloader.batch_size)
    checkpoint = read_checkpoint(tmp_path / "run/best.pth")
    restored_config = build_training_config(checkpoint)
    assert accessors.get_augmentation(restored_config)[-2]["direction"] == "vertical"
    for split in ("train", "val", "test"):
        assert accessors.equals_any(
            accessors.get_transforms(restored_config, split),
            [accessors.get_transforms(runner.cfg, split)],
        )
    for transform in ({"type": "os.system"}, {"type": "RandomResize", "resize_type": "os.system"}):
        augmentation = [{"type": "RandomApply", "transforms": [transform]}]
        checkpoint.meta["detr_plugins"]["augmentation"] = augmentation
        torch.save(checkpoint.content, tmp_path / "edited.pth")
        edited_checkpoint = read_checkpoint(tmp_path / "edited.pth")
        with pytest.raises(InputError, match=r"not trusted to name \(os.system\). Give its config"):
            build_training_config(edited_checkpoint)


def test_no_flip_snippet_disables_flips(build_snippet_runner):
    samples = load_samples(
        build_snippet_runner("detr_r50", NO_FLIP_SNIPPET).train_dataloader.dataset
    )
    assert not any(sample["data_samples"].get("flip") for sample in samples)


@pytest.mark.parametrize(
    "name", ["rf_detr_seg_nano", "mask_dino_r50", "mask_dino_r50_panoptic", "mask_rcnn_dpt_tiny"]
)
def test_color_recipe_leaves_masks_inside_their_boxes(name, shapes, tmp_path):
    config = replace_image_size(
        make_child_config(name, tmp_path, f"{AUGMENTATION_SNIPPET}data_root = {str(shapes)!r}"), 96
    )
    np.random.seed(0)
    dataset = DATASETS.build(config.train_dataloader.dataset)
    samples = [*load_samples(dataset), *load_samples(dataset), *load_samples(dataset)]
    assert "vertical" in {sample["data_samples"].flip_direction for sample in samples}
    for sample in samples:
        instances = sample["data_samples"].gt_instances
        assert instances.masks.masks.shape[1:] == sample["inputs"].shape[1:]
        visible = instances[np.flatnonzero(instances.masks.areas > 20)]
        mask_boxes = visible.masks.get_bboxes("hbox").numpy()
        assert (mask_boxes[:, :2] > visible.bboxes.numpy()[:, :2] - 4).all()
        assert (mask_boxes[:, 2:] < visible.bboxes.numpy()[:, 2:] + 4).all()


@pytest.mark.slow
def test_color_recipe_trains_a_mask_model(shapes, tmp_path):
    config = make_tiny_config(make_child_config("rf_detr_seg_nano", tmp_path, AUGMENTATION_SNIPPET))
    options = {"data_root": str(shapes), "work_dir": str(tmp_path), "default_hooks.report": None}
    config.merge_from_dict({**options, "recipe": {"size": 48, "epochs": 1}})
    build_job(config).train()
    assert len(read_logged_values(tmp_path, "coco/segm_mAP")) == 1
