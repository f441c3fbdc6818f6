"""The data set that MMDetection's data loaders iterate over."""

import os
from collections.abc import Sequence
from typing import Any

from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS

from ..configuration.datasets import loads_masks
from ..files import Paths
from ..structures.annotations import Annotations, GroundTruth, MaskMode
from ..structures.class_names import as_class_names
from ..structures.rle import as_json_rle
from ..text_files import disable_gc
from .dataset_spec import DatasetSpec
from .splits import resolve_classes
from .transforms.lazy_pipeline import LazyPipeline
from .transforms.loading import LoadLabelledImage
from .transforms.validation_resize import vectorize_resize


def _replace_image_loader(transform_config: dict) -> dict:
    if transform_config["type"].endswith("LoadImageFromFile"):
        return {**transform_config, "type": LoadLabelledImage.__name__}
    return transform_config


@DATASETS.register_module()
class CocoFolderDataset(BaseDetDataset):
    """One split of a directory in any supported format. Label i is `metainfo['classes'][i]`.

    The classes default to the training split's. If `metainfo` lists `ignored_classes`, objects of a
    class in neither list are an error.

    Args:
        data_root: A directory or an annotation file, or a list of them to concatenate.
        split: 'train', 'val' or 'test'. The default is 'train', or 'val' in test mode.
        ann_file: The path of a COCO file, which replaces file discovery.
        data_prefix: `dict(img=...)`, with the image directory of `ann_file`.
        panoptic: Whether to read panoptic annotations instead of instance annotations.
        masks: Whether to keep segmentations. A pipeline that loads masks implies it.
        strict: Whether to keep boxes as labeled, without repairs, for metrics to publish.
        pipeline: The transform configs. `LoadImageFromFile` becomes `LoadLabelledImage`.
        default_root: The config's top-level `data_root`, which is copied here automatically.
        classes: The config's top-level `classes`, which are copied here automatically.
        left_out: The content hashes of images to exclude.
        annotations: The split's annotations, if they have been loaded already.
        crowds_as_objects: Whether to ignore `iscrowd`, so that crowds count as ordinary objects.
        **settings: Passed to MMDetection's `BaseDetDataset`, such as `test_mode` and `filter_cfg`.
    """

    def __init__(
        self,
        data_root: Paths | None = None,
        split: str | None = None,
        ann_file: str = "",
        data_prefix: dict | None = None,
        panoptic: bool = False,
        masks: bool = False,
        strict: bool = False,
        pipeline: Sequence[dict] = (),
        default_root: Paths | None = None,
        classes: Any = None,
        left_out: Sequence[str] = (),
        annotations: Annotations | None = None,
        crowds_as_objects: bool = False,
        **settings: Any,
    ) -> None:
        self._spec = DatasetSpec.from_config(
            {
                "default_root": default_root,
                "data_root": data_root,
                "ann_file": ann_file,
                "data_prefix": data_prefix,
                "panoptic": panoptic,
                "crowds_as_objects": crowds_as_objects,
            }
        )
        test_mode = settings.get("test_mode")
        self._split = split or ("val" if test_mode else "train")
        self.masks = masks or loads_masks(pipeline)
        self.strict = strict
        self._configured_classes = classes
        self._excluded_hashes = left_out
        self._preloaded_annotations = annotations
        transform_configs = [_replace_image_loader(config) for config in pipeline]
        transforms = (
            vectorize_resize(transform_configs) if test_mode else [LazyPipeline(transform_configs)]
        )
        super().__init__(pipeline=transforms, data_prefix={}, **settings)

    def _load_annotations(self) -> Annotations:
        annotations = self._preloaded_annotations
        self._preloaded_annotations = None  # The data loader's workers must not inherit them.
        if annotations is not None:
            return annotations
        sources = self._spec.get_split(self._split)
        annotations = sources.load(MaskMode.from_required(self.masks), repair=not self.strict)
        return annotations.exclude_images(self._excluded_hashes)

    def _resolve_classes(self, annotations: Annotations) -> tuple[Sequence[str], Sequence[str]]:
        """Return the classes in label order, and the classes whose objects are dropped."""
        classes = self._metainfo.get("classes")
        ignored_classes = self._metainfo.get("ignored_classes")
        configured_classes = self._configured_classes
        if configured_classes and as_class_names(configured_classes) != list(classes or ()):
            classes = as_class_names(configured_classes)
            ignored_classes = annotations.find_unknown_classes(classes)
        if not classes and self._split != "train" and not self._spec.ann_file:
            classes = self._spec.scan_roots().get_training_classes()
            ignored_classes = []
        # No job has compared the splits, so this split must have every class.
        if ignored_classes is None or not classes:
            classes = resolve_classes([annotations], classes)
            ignored_classes = annotations.find_unknown_classes(classes)
        return classes, ignored_classes

    @disable_gc()
    def load_data_list(self) -> list[dict]:
        annotations = self._load_annotations()
        classes, ignored_classes = self._resolve_classes(annotations)
        self._metainfo["classes"] = tuple(classes)
        self._metainfo.setdefault("pixel_range", annotations.compute_pixel_range())
        annotations = annotations.remap_classes(classes, ignored_classes)
        self._category_ids = annotations.get_category_ids()
        # The base class serializes these into one array, which forked workers share.
        return [
            {
                "img_id": image.id,
                "img_path": os.path.abspath(str(image.path)),
                "truth": annotations.get_ground_truth(index),
            }
            for index, image in enumerate(annotations.images)
        ]

    def filter_data(self) -> list[dict]:
        """Apply `filter_cfg`, as `CocoDataset` does."""
        filter_config = {} if self.test_mode else self.filter_cfg or {}
        min_object_count = int(filter_config.get("filter_empty_gt", False))
        min_size = filter_config.get("min_size", 0)
        return [
            info
            for info in self.data_list
            if len(info["truth"].labels) >= min_object_count and min(info["truth"].size) >= min_size
        ]

    def get_cat_ids(self, idx: int) -> list[int]:
        return super().get_data_info(idx)["truth"].labels.tolist()

    def get_data_info(self, idx: int) -> dict:
        info = super().get_data_info(idx)
        ground_truth: GroundTruth = info["truth"]
        info["height"], info["width"] = ground_truth.size or (0, 0)
        info["pixel_range"] = self._metainfo.get("pixel_range")
        columns = (
            ground_truth.xyxy_boxes.tolist(),
            ground_truth.labels.tolist(),
            (ground_truth.crowd | ground_truth.ignored).tolist(),
        )
        info["instances"] = [
            {"bbox": box, "bbox_label": label, "ignore_flag": int(is_ignored)}
            for box, label, is_ignored in zip(*columns, strict=True)
        ]
        for instance, mask in zip(info["instances"], ground_truth.masks or (), strict=False):
            # MMDetection ignores an object whose RLE counts are bytes, as pycocotools' are.
            has_bytes_counts = isinstance(mask, dict) and isinstance(mask["counts"], bytes)
            instance["mask"] = as_json_rle(mask) if has_bytes_counts else mask
        return info

    def prepare_data(self, idx: int) -> Any:
        info = self.get_data_info(idx)
        ground_truth = info["truth"]
        packed = self.pipeline(info)
        if self.test_mode and packed and "data_samples" in packed:
            samples = packed["data_samples"]  # A list under test-time augmentation.
            for sample in samples if isinstance(samples, list) else [samples]:
                sample.set_metainfo({"truth": ground_truth, "category_ids": self._category_ids})
        return packed
