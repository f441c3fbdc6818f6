"""YOLO: one text file for each image, in Ultralytics', Roboflow's or Darknet's layout."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

import yaml

from ...errors import InputError
from ...image.exif import orient_size
from ...structures.annotations import Annotations, MaskMode
from ...text_files import disable_gc, read_text_prefix
from ..discovery.file_index import FileIndex, get_stem
from ..discovery.pairing import DiscoveredFiles, ImageLists, Pairs, get_label_directories
from ..discovery.split_assignment import assign_splits, get_split_directories
from ..discovery.split_names import NO_SPLIT, UNSPLIT
from .per_image import LabeledImage, build_annotations, probe_images
from .yolo_lists import add_darknet_lists, read_yaml_lists
from .yolo_names import (
    CLASS_LIST_SUFFIXES,
    CLASSES_FILE,
    ClassList,
    ClassListFinder,
    find_dataset_yaml,
    is_class_list,
)
from .yolo_rows import are_keypoint_files, format_row, has_label_rows, read_shapes


class NoClassNamesError(InputError):
    """No file names the classes of the label `files`."""

    files: Sequence[str] = ()


def _is_blank_file(file: str) -> bool:
    return os.path.isfile(file) and not read_text_prefix(file).strip()


def _pair_with_labels(
    file_index: FileIndex, images: Collection[str]
) -> tuple[Pairs, dict[str, str]]:
    """Return each image's label file, and the image of each duplicate label file.

    Label directories outside the root are added to `file_index`.
    """
    label_directories = {
        directory: get_label_directories(directory)
        for directory in dict.fromkeys(map(os.path.dirname, images))
    }
    for directories in label_directories.values():
        for directory in directories:
            file_index.add_directory(directory, recursive=False)
    files_by_stem = {file[: -len(".txt")]: file for file in file_index.get_files(".txt")}
    pairs: Pairs = {}
    duplicate_labels: dict[str, str] = {}
    for image in images:
        image_directory, stem = os.path.split(os.path.splitext(image)[0])
        keys = (directory + os.sep + stem for directory in label_directories[image_directory])
        files = [files_by_stem[key] for key in keys if key in files_by_stem]
        if len(files) > 1:
            # Other text beside the image, such as a caption, is not a label file.
            label_files = [file for file in files if has_label_rows(file) or _is_blank_file(file)]
            files = label_files or files[:1]
            duplicate_labels |= dict.fromkeys(files[1:], image)
        pairs[image] = files[0] if files else None
    return pairs, duplicate_labels


def _get_directories(image: str, label_file: str) -> tuple[str, str]:
    """Return the label directory and the image directory, which together select a class list."""
    return label_file.rpartition(os.sep)[0], image.rpartition(os.sep)[0]


def _find_class_lists(
    finder: ClassListFinder, label_files: Mapping[str, str]
) -> dict[tuple[str, str], ClassList]:
    """Return the class list for each pair of directories in `label_files`, which is by image."""
    class_lists: dict[tuple[str, str], ClassList] = {}
    for image, label_file in label_files.items():
        directories = _get_directories(image, label_file)
        if directories in class_lists:
            continue
        class_list = finder.find_class_list(*directories)
        if class_list is None:
            error = NoClassNamesError(
                f"{label_file} is in YOLO's format, but nothing names its classes. Put a "
                "classes.txt in its directory, with one name on each line starting from class 0, "
                "or a data.yaml in a parent directory."
            )
            error.files = list(label_files.values())
            raise error
        class_lists[directories] = class_list
    return class_lists


def _has_yolo_files(file_index: FileIndex) -> bool:
    files = file_index.get_files(*CLASS_LIST_SUFFIXES)
    return any(is_class_list(file) or has_label_rows(file) for file in files)


def discover_files(file_index: FileIndex) -> DiscoveredFiles | None:
    """Pair the images with label files, or return None if there is no file in YOLO's format."""
    yaml_file, document = find_dataset_yaml(file_index) or (None, {})
    lists = read_yaml_lists(file_index, yaml_file, document) if yaml_file else ImageLists()
    if not lists.images:
        if yaml_file:
            file_index.add_directory(file_index.root)
        elif not _has_yolo_files(file_index):
            return None
        add_darknet_lists(lists, file_index)
    listed_images = [image for images in lists.images.values() for image in images]
    for directory in dict.fromkeys(map(os.path.dirname, listed_images)):
        file_index.add_directory(directory, recursive=False)
    all_images = dict.fromkeys([*file_index.get_images(), *listed_images])
    all_pairs, duplicate_labels = _pair_with_labels(file_index, all_images)
    pairs_by_split = assign_splits(file_index, all_pairs, lists.images)

    finder = ClassListFinder(file_index, yaml_file)
    label_files = {
        image: file
        for split, pairs in pairs_by_split.items()
        for image, file in pairs.items()
        if file and split != NO_SPLIT
    }
    class_lists = _find_class_lists(finder, label_files)
    classes = [name for class_list in class_lists.values() for name in class_list.names if name]
    for file, image in duplicate_labels.items():
        directories = _get_directories(image, file)
        if image in label_files and directories not in class_lists:
            default_list = class_lists[_get_directories(image, label_files[image])]
            class_lists[directories] = finder.find_class_list(*directories) or default_list
    detect_keypoints = cache(lambda: are_keypoint_files(label_files.values()))

    auxiliary_files = list(dict.fromkeys([*finder.used_files, *lists.files]))
    sources = get_split_directories(pairs_by_split)
    if yaml_file or len(finder.used_files) == 1:
        sources = dict.fromkeys(sources, Path(auxiliary_files[0]))

    @disable_gc()
    def read_split(split: str, pairs: Pairs | None, masks: MaskMode) -> Annotations:
        pairs = pairs or pairs_by_split[split]
        image_infos = probe_images(sources[split], list(pairs))
        images = []
        for (image_path, file), info in zip(pairs.items(), image_infos, strict=True):
            size = orient_size(info.size, info.orientation)
            shapes = []
            if file:
                class_list = class_lists[_get_directories(image_path, file)]
                shapes = read_shapes(file, size, class_list, detect_keypoints)
            images.append(LabeledImage(image_path, info, shapes, size, file))
        # A duplicate label file, which is read only for comparison, may have further classes.
        used_names = (shape.name for image in images for shape in image.shapes)
        all_classes = list(dict.fromkeys([*classes, *used_names]))
        return build_annotations(sources[split], images, masks, all_classes)

    used_files = {*all_pairs.values(), *duplicate_labels, *auxiliary_files}
    unused_files = [file for file in file_index.get_files(".txt") if file not in used_files]
    return DiscoveredFiles(
        "YOLO",
        sources,
        lambda: pairs_by_split,
        read_split,
        listed_images=lists.listed_images,
        auxiliary_files=auxiliary_files,
        unmatched_labels=list(filter(has_label_rows, unused_files)),
        duplicate_labels=duplicate_labels,
        excluded=dict.fromkeys(filter(_is_blank_file, unused_files), "empty text files"),
        notes=lists.notes,
    )


def serialize_labels(
    annotations: Annotations, image_names: list[str], split: str
) -> dict[str, str]:
    """Return each label file's text by its relative path. The images are in images/."""
    # Labeling tools read the class names from this file, and training tools from data.yaml.
    texts = {f"labels/{CLASSES_FILE}": "".join(f"{name}\n" for name in annotations.classes)}
    for image_index, image_name in enumerate(image_names):
        ground_truth = annotations.get_ground_truth(image_index)
        assert ground_truth.size is not None
        labels = ground_truth.labels.tolist()
        masks = ground_truth.masks or [None] * len(labels)
        texts[f"labels/{get_stem(image_name)}.txt"] = "".join(
            format_row(label, xywh_box, mask, ground_truth.size) + "\n"
            for label, xywh_box, mask in zip(labels, ground_truth.xywh_boxes, masks, strict=True)
        )
    return texts


def serialize_dataset_yaml(classes: list[str], splits: Collection[str]) -> str:
    """Return the text of data.yaml, for splits that are in directories with their names."""
    default_path = "images" if UNSPLIT in splits else None
    paths = {"train": default_path, "val": default_path}  # Ultralytics requires both keys.
    paths |= {split: f"{split}/images" for split in splits if split != UNSPLIT}
    document = {**paths, "names": dict(enumerate(classes))}
    return yaml.safe_dump(document, allow_unicode=True, sort_keys=False)
