"""Class names match by one rule, in time that is linear in their number."""

import random

import pytest

from detr_plugins.data.formats import coco_records
from detr_plugins.data.splits import DataFolder
from detr_plugins.structures.class_names import match_class_names

from ..support.labeled_data import (
    DOG,
    make_coco_text,
    write_file,
    write_labeled_images,
    write_unique_image,
)


@pytest.mark.parametrize(
    ("names", "known_names", "expected"),
    [
        (["elephant", "cat"], ["Elephant"], {"elephant": "Elephant"}),
        (["a", "A"], ["A", "a"], {"a": "a", "A": "A"}),
        (["a", "A"], ["A"], {"A": "A"}),
        (["ab"], ["AB", "Ab"], {}),
    ],
)
def test_exact_matches_precede_case_insensitive_matches(names, known_names, expected):
    assert match_class_names(names, known_names) == expected


def test_matching_is_symmetric():
    generator = random.Random(0)
    for _ in range(200):
        first, second = (generator.sample(["ab", "Ab", "AB", "c", "C", "d"], 3) for _ in range(2))
        inverse = {known: name for name, known in match_class_names(first, second).items()}
        assert match_class_names(second, first) == inverse


def test_joined_directories_share_a_class_that_differs_in_case(tmp_path):
    write_labeled_images(tmp_path / "first", "voc", 2)
    write_labeled_images(tmp_path / "later", "voc", 3, [("Dog", DOG[1])])
    data = DataFolder([tmp_path / "first", tmp_path / "later"])
    assert data.source("test").load().count_objects_by_class() == {"dog": 5}


def test_name_comparisons_grow_linearly_with_the_classes(tmp_path, monkeypatch, run_command):
    class CountedName(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(None)
            return str.__eq__(self, other)

    def count_comparisons(class_count):
        root = tmp_path / str(class_count)
        names = [f"class {index}" for index in range(class_count)]
        for split in ("train", "val"):
            write_unique_image(root / split / "a.png")
            objects = {"a.png": [(name, DOG[1]) for name in names]}
            write_file(root / split / "labels.json", make_coco_text(objects, names))
        comparisons.clear()
        run_command("check-data", root)
        return len(comparisons)

    comparisons = []
    monkeypatch.setattr(coco_records, "as_class_name", CountedName)
    assert 0 < count_comparisons(300) < 11 * count_comparisons(30)
