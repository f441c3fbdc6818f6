import unicodedata

import numpy as np
import PIL.Image
import pytest
from PIL import ExifTags

from detr_plugins.data.splits import DataFolder, load_coco_file
from detr_plugins.errors import InputError

from ...support.label_files import (
    load_first_sample,
    make_cat_record,
    make_coco_document,
    write_coco_file,
)


def test_errors_name_truncated_and_missing_images(tmp_path):
    path = write_coco_file(tmp_path / "a.json", make_coco_document(["a.jpg", "b.jpg"]), tmp_path)
    image_path = tmp_path / "b.jpg"
    image_path.write_bytes(image_path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"image id 1: Cannot read the image .*b\.jpg"):
        load_coco_file(path)
    image_path.unlink()
    with pytest.raises(InputError, match=r"1 of 2 images are missing, the first being b\.jpg"):
        load_coco_file(path)
    with pytest.raises(InputError, match=r"Looked for \*\.json"):
        DataFolder(tmp_path / "none").source("train")


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "LA", "I;16", "CMYK"])
def test_each_color_mode_with_nfd_file_name_loads_the_same_gray(mode, tmp_path):
    name = "crème brûlée 1." + ("jpg" if mode == "CMYK" else "png")
    if mode == "I;16":
        image = PIL.Image.new(mode, (100, 40), 102 * 257)
    else:
        image = PIL.Image.new("RGB", (100, 40), (102,) * 3).convert(mode)
    image.save(tmp_path / unicodedata.normalize("NFD", name))
    write_coco_file(tmp_path / "a.json", make_coco_document([name]))
    pixels = load_first_sample(tmp_path)["inputs"]
    assert pixels.shape == (3, 40, 100)
    assert abs(pixels.int() - 102).max() <= 2


def write_rotated_sample(directory, stated_size, xywh_box):
    """Write an image with a white 16×16 square in its stored top left corner, and orientation 6."""
    pixels = np.zeros((40, 100), np.uint8)
    pixels[:16, :16] = 255
    exif = PIL.Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    PIL.Image.fromarray(pixels).save(directory / "a.jpg", exif=exif)
    records = [make_cat_record(bbox=xywh_box)]
    document = make_coco_document(["a.jpg"], stated_size, annotations=records)
    write_coco_file(directory / "a.json", document)


@pytest.mark.parametrize(
    ("stated_size", "xywh_box"),
    [((40, 100), [0, 0, 16, 16]), ((100, 40), [24, 0, 16, 16]), (None, [24, 0, 16, 16])],
)
def test_stated_size_decides_whether_exif_orientation_applies(stated_size, xywh_box, tmp_path):
    write_rotated_sample(tmp_path, stated_size, xywh_box)
    sample = load_first_sample(tmp_path, test_mode=True)
    left, top, right, bottom = sample["data_samples"].gt_instances.bboxes.tensor[0].int().tolist()
    assert sample["inputs"][:, top:bottom, left:right].min() > 200
    assert sample["data_samples"].truth.size == sample["inputs"].shape[1:]


def test_stated_size_that_matches_neither_orientation_is_rejected(tmp_path):
    write_rotated_sample(tmp_path, (50, 50), [0, 0, 9, 9])
    with pytest.raises(InputError, match=r"state the size 50×50, but .*a\.jpg is 40×100"):
        load_first_sample(tmp_path)
