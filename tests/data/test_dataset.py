"""`CocoFolderDataset` gives MMDetection's transforms the labels in a form that they accept."""

import base64
import io

import numpy as np
import PIL.Image
import pytest

from detr_plugins.data.dataset import CocoFolderDataset

from ..support.labeled_data import HEIGHT, WIDTH, make_labelme_text, write_file, write_unique_image
from .transforms.samples import LOAD_IMAGE, LOAD_MASKS


@pytest.mark.parametrize("test_mode", [False, True])
def test_bitmap_mask_is_loaded_and_not_ignored(test_mode, tmp_path):
    crop = np.tri(6, dtype=np.uint8)
    png = io.BytesIO()
    PIL.Image.fromarray(crop).save(png, "PNG")
    shape = {
        "label": "dog",
        "shape_type": "mask",
        "points": [[5, 3], [10, 8]],
        "mask": base64.b64encode(png.getvalue()).decode(),
    }
    for split in ("train", "val"):
        write_unique_image(tmp_path / split / "a.png")
        write_file(tmp_path / split / "a.json", make_labelme_text("a.png", [], [shape]))
    expected = np.zeros((1, HEIGHT, WIDTH), np.uint8)
    expected[0, 3:9, 5:11] = crop

    pipeline = [LOAD_IMAGE, LOAD_MASKS]
    sample = CocoFolderDataset(str(tmp_path), test_mode=test_mode, pipeline=pipeline)[0]
    assert sample["gt_ignore_flags"].tolist() == [False]
    assert np.array_equal(sample["gt_masks"].masks, expected)
