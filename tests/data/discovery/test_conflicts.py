"""Files with equal bytes are one image, with one set of labels, in one split."""

import base64
import json
import shutil

import PIL.Image
import pytest

from detr_plugins.data.splits import DataFolder
from detr_plugins.errors import InputError

from ...support.labeled_data import (
    CAT,
    DOG,
    LABEL_FORMATS,
    assert_rejected,
    get_exclusion_reasons,
    make_labelme_text,
    make_voc_text,
    make_yolo_text,
    read_objects,
    read_objects_by_content,
    read_stems,
    write_file,
    write_labeled_images,
    write_unique_image,
)


@pytest.mark.parametrize("is_copied", [False, True])
def test_duplicate_export_is_excluded_and_reported(is_copied, tmp_path):
    write_labeled_images(tmp_path / "one", "coco", ["a", "b"])
    other = tmp_path / ("two" if is_copied else "one")
    for name in "ab":
        write_file(other / f"{name}.xml", make_voc_text())
        write_file(other / f"{name}.png", (tmp_path / f"one/{name}.png").read_bytes())
    assert len(read_objects(tmp_path, "test")) == 2
    assert get_exclusion_reasons(tmp_path) == {
        **{f"{other.name}/{name}.xml": "labels that repeat those that are read" for name in "ab"},
        **{f"two/{name}.png": "copies of images that are read" for name in "ab" if is_copied},
    }


@pytest.mark.parametrize("label_format", ["yolo", "voc", "labelme"])
def test_validation_split_without_images_is_rejected(label_format, tmp_path):
    for split in ("train", "val"):
        write_labeled_images(tmp_path / split, label_format, 2)
    for image in tmp_path.glob("val/*.png"):
        image.unlink()
    assert_rejected(tmp_path, "The val split has label files")


def test_validation_split_with_an_empty_coco_file_is_rejected(tmp_path):
    for split in ("train", "val"):
        write_labeled_images(tmp_path / split, "coco", 2)
    write_file(tmp_path / "val/labels.json")
    with pytest.raises(InputError, match=r"labels\.json is not valid JSON"):
        read_objects(tmp_path, "val")


@pytest.mark.parametrize(("label_format", "label"), [("yolo", "a.txt"), ("voc", "a.xml")])
def test_different_images_with_one_label_file_are_excluded(label_format, label, tmp_path):
    write_labeled_images(tmp_path, label_format, ["a", "b"])
    write_unique_image(tmp_path / "a.jfif")
    assert read_stems(tmp_path, "test") == ["b"]
    assert set(get_exclusion_reasons(tmp_path)) == {"a.png", "a.jfif", label}
    PIL.Image.open(tmp_path / "a.png").save(tmp_path / "a.jfif", "JPEG", quality=98)
    assert read_stems(tmp_path, "test") == ["a", "b"]


@pytest.mark.parametrize("label_format", LABEL_FORMATS)
def test_copies_are_read_once_and_excluded_from_the_holdout(label_format, tmp_path):
    write_labeled_images(tmp_path, label_format, [f"image{index}" for index in range(18)])
    for index in range(9):
        shutil.copy(tmp_path / f"image{index}.png", tmp_path / f"image{index + 9}.png")
    training, validation = (read_objects_by_content(tmp_path, split) for split in ("train", "val"))
    assert (len(read_objects(tmp_path, "train")), len(read_objects(tmp_path, "val"))) == (7, 2)
    assert len(training | validation) == 9


@pytest.mark.parametrize("is_embedded", [False, True])
def test_labelme_data_and_its_renamed_yolo_conversion_are_deduplicated(is_embedded, tmp_path):
    write_labeled_images(tmp_path, "labelme", "abcde")
    write_file(
        tmp_path / "yolo/dataset.yaml", "train: images/train\nval: images/val\nnames: [cat, dog]"
    )
    for image in list(tmp_path.glob("*.png")):
        split = "val" if image.stem == "a" else "train"
        write_file(tmp_path / f"yolo/images/{split}/{image.stem}_9f.png", image.read_bytes())
        write_file(tmp_path / f"yolo/labels/{split}/{image.stem}_9f.txt", make_yolo_text())
        if is_embedded:
            document = json.loads(make_labelme_text(image.name))
            document["imageData"] = base64.b64encode(image.read_bytes()).decode()
            write_file(image.with_suffix(".json"), json.dumps(document))
            image.unlink()
    assert (len(read_objects(tmp_path, "train")), len(read_objects(tmp_path, "val"))) == (4, 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", make_yolo_text([DOG, CAT])),
        ("a.txt", ""),
        ("a.xml", make_voc_text([DOG, CAT])),
        ("a.json", make_labelme_text("a.png", [DOG, CAT])),
    ],
)
def test_conflicting_label_file_is_rejected_and_both_suggested_fixes_work(name, text, tmp_path):
    data = tmp_path / "data"
    write_file(data / "labels/classes.txt", "cat\ndog")
    for stem in "ab":
        write_unique_image(data / f"images/{stem}.png")
        write_file(data / f"labels/{stem}.txt", make_yolo_text())
    write_file(data / "images/b.txt", "A caption is no label file.")
    correction = write_file(data / "images" / name, text)
    with pytest.raises(
        InputError, match=rf"labels/a\.txt and .*images/{name}.*Delete.*later --data"
    ):
        DataFolder(data)
    expected = [[CAT, DOG] if text else [], [DOG]]

    later = tmp_path / "later"
    write_file(later / "classes.txt", "cat\ndog")
    shutil.copy(data / "images/a.png", later)
    correction.rename(later / name)
    assert sorted(read_objects([data, later], "test").values()) == expected

    (later / name).rename(correction)
    (data / "labels/a.txt").unlink()
    assert sorted(read_objects(data, "test").values()) == expected


def test_voc_list_splits_take_precedence_over_an_unsplit_conversion(tmp_path):
    write_labeled_images(tmp_path / "JPEGImages", "yolo", "abc")
    for stem in "abc":
        write_file(tmp_path / f"Annotations/{stem}.xml", make_voc_text())
    write_file(tmp_path / "ImageSets/Main/train.txt", "a")
    write_file(tmp_path / "ImageSets/Main/val.txt", "b\nc")
    assert [path.stem for path in read_objects(tmp_path, "val")] == ["b", "c"]


@pytest.mark.parametrize("label_format", ["coco", "voc"])
def test_predictions_for_a_copy_are_counted_and_not_scored(label_format, tmp_path, run_command):
    data = tmp_path / "data"
    write_labeled_images(data, label_format, "abc")
    shutil.copy(data / "a.png", data / "c.png")
    keys = [{"image_id": index} for index in range(3)]
    if label_format == "voc":
        keys = [{"file_name": f"{stem}.png"} for stem in "abc"]
    boxes = [DOG[1], DOG[1], CAT[1]]
    records = [
        key | {"label": "dog", "bbox": box, "score": 1}
        for key, box in zip(keys, boxes, strict=True)
    ]
    file = write_file(tmp_path / "predictions.json", json.dumps(records))
    with pytest.warns(UserWarning, match="1 prediction for copies"):
        scores = run_command("evaluate", "--data", data, "--predictions", file, "--json")
    assert json.loads(scores)["AP"] == pytest.approx(1)
