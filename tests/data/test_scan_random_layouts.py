"""A random directory gives exactly the written objects, or an error that names the faulty file."""

import random
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from detr_plugins.data.splits import DataFolder
from detr_plugins.errors import InputError

from ..support.labeled_data import (
    RANDOM_CLASSES,
    get_objects_by_image,
    list_files,
    make_coco_text,
    make_labelme_text,
    make_random_objects,
    make_voc_text,
    make_yolo_text,
    write_file,
    write_labeled_images,
    write_unique_image,
)

SPLIT_NAMES = {
    "train": ["train", "Train", "training", "train2017"],
    "val": ["val", "valid", "Validation", "val2017"],
    "test": ["test", "Test", "testing", "test2017"],
}
# The directories of images and of labels. Without a {} for the split name, lists define the splits.
LAYOUTS = {
    "coco": [("{}", "{}"), ("images/{}", "annotations")],
    "yolo": [
        ("{}", "{}"),
        ("images/{}", "labels/{}"),
        ("{}/images", "{}/labels"),
        ("images", "labels"),
    ],
    "voc": [
        ("{}", "{}"),
        ("{}/img", "{}/ann"),
        ("img/{}", "ann/{}"),
        ("JPEGImages", "Annotations"),
    ],
    "labelme": [("{}", "{}"), ("{}/photos", "{}/json")],
}
LABEL_SUFFIXES = {"yolo": ".txt", "voc": ".xml", "labelme": ".json"}
FAULTS = [
    "missing image",
    "missing label",
    "renamed image",
    "renamed label",
    "duplicate image",
    "duplicate label",
    "extra file",
    "extra image",
    "extra directory",
    "none",
]


class ExpectedOutcome(NamedTuple):
    error_file: Path | None = None  # An error is allowed only if its message names this file.
    excluded_file: Path | None = None  # Without an error, the report must exclude this file.


def make_label_text(label_format, objects, classes, image_path):
    if label_format == "yolo":
        return make_yolo_text(objects, classes)
    if label_format == "voc":
        return make_voc_text(objects)
    return make_labelme_text(image_path, objects)


def perturb_objects(rng, objects):
    """Return `objects` with one deleted, added, moved or given another class."""
    (name, (x, y, w, h)), *others = objects
    other_name = rng.choice([other for other in RANDOM_CLASSES if other != name])
    replacements = [
        [],
        [objects[0], (other_name, (30, 20, 5, 5))],
        [(name, (x + 3, y, w, h))],
        [(other_name, (x, y, w, h))],
    ]
    return sorted([*rng.choice(replacements), *others])


class RandomDataset:
    """A directory in a random format and layout. `objects` has the expected objects by split and image."""

    def __init__(self, root, rng):
        self.root = root
        self.rng = rng
        self.format = rng.choice(list(LAYOUTS))
        self.layout = rng.choice(LAYOUTS[self.format])
        self.has_lists = "{}" not in self.layout[0]
        self.repeats_stems = not self.has_lists and rng.random() < 0.5
        has_yaml = self.format == "yolo" and (self.has_lists or rng.random() < 0.5)
        self.yaml_classes = rng.sample(RANDOM_CLASSES, len(RANDOM_CLASSES)) if has_yaml else None
        self.objects = {}
        self.label_files = {}
        split_paths = {
            split: self._write_split(split, rng.choice(names))
            for split, names in SPLIT_NAMES.items()
        }
        if has_yaml:
            entries = "".join(f"{split}: {path}\n" for split, path in split_paths.items())
            write_file(root / "data.yaml", f"{entries}names: {self.yaml_classes}")

    def _write_split(self, split, split_name):
        """Write one split, and return its path for data.yaml."""
        image_directory, label_directory = (
            self.root / pattern.format(split_name) for pattern in self.layout
        )
        classes = self.yaml_classes or self.rng.sample(RANDOM_CLASSES, len(RANDOM_CLASSES))
        prefix = "frame" if self.repeats_stems else f"{split[:2]}x"
        stems = [f"{prefix}{index}" for index in range(4)]
        images = [write_unique_image(image_directory / f"{stem}.png") for stem in stems]
        objects_by_image = {image: make_random_objects(self.rng, min_count=1) for image in images}
        objects_by_image[images[-1]] = []
        self.objects[split] = objects_by_image
        if self.format == "coco":
            is_shared = label_directory.name == "annotations"
            name = f"instances_{split_name}.json" if is_shared else "_annotations.json"
            objects_by_name = {image.name: objects for image, objects in objects_by_image.items()}
            write_file(label_directory / name, make_coco_text(objects_by_name, classes))
            return None
        for image, objects in objects_by_image.items():
            windows_path = f"..\\{image_directory.name}\\{image.name}"
            text = make_label_text(self.format, objects, classes, windows_path)
            label_file = label_directory / f"{image.stem}{LABEL_SUFFIXES[self.format]}"
            self.label_files[image] = write_file(label_file, text)
        if self.format == "yolo" and not self.yaml_classes:
            write_file(label_directory / "classes.txt", "\n".join(classes))
        if self.has_lists and self.format == "voc":
            list_file = self.root / f"ImageSets/Main/{split_name.removesuffix('2017')}.txt"
            write_file(list_file, "\n".join(stems))
        elif self.has_lists:
            entries = "\n".join(f"./images/{stem}.png" for stem in stems)
            return write_file(self.root / f"{split_name}.txt", entries).name
        return image_directory.relative_to(self.root)

    def inject_fault(self, fault):
        """Apply one of `FAULTS` if the layout allows it, and return the `ExpectedOutcome`."""
        split, image, _ = self.choose_image()
        objects_by_image = self.objects[split]
        label = self.label_files.get(image)
        if fault == "missing image":
            image.unlink()
            del objects_by_image[image]
            return (
                ExpectedOutcome(excluded_file=label) if label else ExpectedOutcome(error_file=image)
            )
        if fault == "renamed image":
            renamed = image.rename(image.with_stem(f"{image.stem[:-1]}_0{image.stem[-1]}"))
            del objects_by_image[image]
            return ExpectedOutcome(error_file=None if label else image, excluded_file=renamed)
        if fault == "extra file":
            name = self.rng.choice(["notes.txt", "meta.json", "layout.xml", "clip.mp4"])
            return ExpectedOutcome(excluded_file=write_file(image.with_name(name), '{"note": 1}'))
        if fault == "extra image":
            extra_image = write_unique_image(image.with_name("holiday.png"))
            if self.format == "yolo" and not self.has_lists:
                objects_by_image[extra_image] = []
                return ExpectedOutcome()
            return ExpectedOutcome(excluded_file=extra_image)
        if fault == "extra directory" and not self.has_lists:
            write_labeled_images(self.root / "round2", self.format, 1)
            return ExpectedOutcome(excluded_file=self.root / "round2/round20.png")
        if fault == "duplicate image" and self.format in ("yolo", "voc") and not self.has_lists:
            del objects_by_image[image]
            return ExpectedOutcome(excluded_file=write_unique_image(image.with_suffix(".jpg")))
        if label and fault == "missing label":
            label.unlink()
            if self.format == "yolo" or self.has_lists:
                objects_by_image[image] = []
                return ExpectedOutcome()
            del objects_by_image[image]
            return ExpectedOutcome(excluded_file=image)
        if label and fault == "renamed label":
            renamed = label.rename(label.with_stem(f"{label.stem[:-1]}_{label.stem[-1]}"))
            if self.format == "labelme":  # Its imagePath still names the image.
                return ExpectedOutcome()
            del objects_by_image[image]
            return ExpectedOutcome(excluded_file=renamed)
        if label and fault == "duplicate label":
            copy = shutil.copy(label, label.with_stem(f"{label.stem}_copy"))
            return ExpectedOutcome(excluded_file=Path(copy))
        return ExpectedOutcome()

    def choose_image(self):
        """Return a split, one of its images that has objects, and those objects."""
        split = self.rng.choice(list(self.objects))
        return split, *self.rng.choice(list(self.objects[split].items())[:3])

    def write_label_beside(self, image, label_format, objects):
        classes = self.yaml_classes or RANDOM_CLASSES
        if label_format == "yolo":
            write_file(image.with_name("classes.txt"), "\n".join(classes))
        text = make_label_text(label_format, objects, classes, image.name)
        return write_file(image.with_suffix(LABEL_SUFFIXES[label_format]), text)

    def add_unrelated_images(self):
        """Add a directory of other images, and one of copies. Neither has labels."""
        name = self.rng.choice(["depth", "runs/detect/predict"])
        for image in self.objects["train"]:
            write_unique_image(self.root / name / f"{image.stem}_depth.png")
            write_file(self.root / "raw" / f"raw_{image.name}", image.read_bytes())

    def add_second_format(self, is_conflicting):
        """Label every image again, and return the label files that conflict."""
        label_format = self.rng.choice([name for name in LABEL_SUFFIXES if name != self.format])
        for objects_by_image in self.objects.values():
            for image, objects in objects_by_image.items():
                self.write_label_beside(image, label_format, objects)
        if not is_conflicting:
            return []
        _, image, objects = self.choose_image()
        label = self.write_label_beside(image, label_format, perturb_objects(self.rng, objects))
        return [label, self.label_files.get(image, image)]

    def add_copy(self, is_conflicting):
        """Label a copy of an image in the test split, and return the files that conflict."""
        _, image, objects = self.choose_image()
        objects = perturb_objects(self.rng, objects) if is_conflicting else objects
        sibling = next(iter(self.objects["test"]))
        copy = write_file(sibling.with_stem("zcopy"), image.read_bytes())
        if self.format == "coco":
            (test_file,) = (
                path
                for path in self.root.rglob("*.json")
                if "test" in str(path.relative_to(self.root)).lower()
            )
            objects_by_image = self.objects["test"] | {copy: objects}
            objects_by_name = {path.name: objects_by_image[path] for path in objects_by_image}
            write_file(test_file, make_coco_text(objects_by_name, RANDOM_CLASSES))
        else:
            label = self.label_files[sibling].with_stem(copy.stem)
            classes_file = label.with_name("classes.txt")
            classes = self.yaml_classes
            if classes_file.exists():
                classes = classes_file.read_text("utf-8").split("\n")
            write_file(label, make_label_text(self.format, objects, classes, copy.name))
        if self.has_lists:
            (list_file,) = self.root.rglob("[tT]est*.txt")
            entry = copy.stem if self.format == "voc" else f"./images/{copy.name}"
            write_file(list_file, f"{list_file.read_text()}\n{entry}")
        return [image, copy] if is_conflicting else []

    def add_later_directory(self, directory):
        """Label a renamed copy of an image differently. It must stay in the original's split."""
        split, image, objects = self.choose_image()
        copy = write_file(directory / "again.png", image.read_bytes())
        objects = perturb_objects(self.rng, objects)
        self.write_label_beside(copy, self.rng.choice(list(LABEL_SUFFIXES)), objects)
        del self.objects[split][image]
        self.objects[split][copy] = objects


def read_all_splits(data):
    return {split: get_objects_by_image(data.source(split).load()) for split in SPLIT_NAMES}


def assert_reads_exactly(data, actual, datasets, root):
    expected = {split: {} for split in SPLIT_NAMES}
    for dataset in datasets:
        for split, objects_by_image in dataset.objects.items():
            expected[split] |= objects_by_image
    assert actual == expected
    report = data.get_file_report()
    assert sorted([*report.read, *report.excluded]) == sorted(list_files(root))
    reported_images = {Path(file) for file, role in report.read.items() if "images" in role}
    assert reported_images == set().union(*actual.values())


@pytest.mark.parametrize("seed", range(150))
def test_faulty_directory_is_read_exactly_or_rejected_with_the_file_name(seed, tmp_path):
    rng = random.Random(seed)
    datasets = [RandomDataset(tmp_path / name, rng) for name in "ab"[: rng.randint(1, 2)]]
    error_file, excluded_file = datasets[0].inject_fault(FAULTS[seed % len(FAULTS)])
    try:
        data = DataFolder([dataset.root for dataset in datasets])
        actual = read_all_splits(data)
    except InputError as error:
        assert error_file is not None
        assert error_file.name in str(error)
        return
    assert_reads_exactly(data, actual, datasets, tmp_path)
    assert excluded_file is None or str(excluded_file) in data.get_file_report().excluded


@pytest.mark.parametrize("seed", range(80))
def test_copies_second_formats_and_unrelated_images_change_nothing_or_conflict(seed, tmp_path):
    rng = random.Random(seed)
    dataset = RandomDataset(tmp_path / "first", rng)
    roots = [dataset.root]
    add_labels = rng.choice([dataset.add_copy, dataset.add_second_format])
    conflicting_files = add_labels(is_conflicting=seed % 3 == 0)
    if rng.random() < 0.5:
        dataset.add_unrelated_images()
    if rng.random() < 0.5:
        roots.append(tmp_path / "later")
        dataset.add_later_directory(roots[-1])
    if conflicting_files:
        with pytest.raises(InputError, match="two different sets of labels") as error:
            DataFolder(roots)
        assert all(str(file) in str(error.value) for file in conflicting_files)
        return
    data = DataFolder(roots)
    assert_reads_exactly(data, read_all_splits(data), [dataset], tmp_path)
