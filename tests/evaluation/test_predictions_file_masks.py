"""Validation of the RLE masks in a predictions file."""

import json

import numpy as np
import pytest

from detr_plugins.data.splits import DataFolder
from detr_plugins.errors import InputError
from detr_plugins.evaluation.predictions_file import read_predictions
from detr_plugins.structures.rle import check_rle, encode_dense_mask

from ..support.files import write_text


@pytest.mark.parametrize("counts", ["", "1", "0o", "\u00e9", [5, 5]])
def test_rle_that_does_not_cover_the_image_is_rejected(counts, shapes, tmp_path):
    annotations = DataFolder(shapes).source("val").load()
    rle = {"size": annotations.images[0].size, "counts": counts}
    record = {"image_id": 1, "category_id": 1, "score": 1, "segmentation": rle}
    write_text(tmp_path / "predictions.json", json.dumps([record]))
    with pytest.raises(InputError, match="do not fill"):
        read_predictions(tmp_path / "predictions.json", annotations)


def test_rle_of_any_dense_mask_is_accepted():
    rng = np.random.default_rng(0)
    for foreground_fraction in (0, 1e-4, 0.01, 0.5, 0.9999, 1):
        mask = rng.random(rng.integers(1, 900, 2)) < foreground_fraction
        check_rle(encode_dense_mask(mask))
