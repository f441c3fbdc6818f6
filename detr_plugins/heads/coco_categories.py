"""COCO's categories. The papers' heads have a logit for each category id, used or not."""

from mmdet.datasets import CocoDataset, CocoPanopticDataset

_UNUSED_THING_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_THING_IDS = [category_id for category_id in range(1, 91) if category_id not in _UNUSED_THING_IDS]
_STUFF_IDS = [92, 93, 95, 100, 107, 109, 112, 118, 119, 122, 125, 128, 130, 133, 138, 141, 144, 145]
_STUFF_IDS += [147, 148, 149, 151, 154, 155, 156, 159, 161, 166, 168, 171, 175, 176, 177, 178]
_STUFF_IDS += [180, 181, *range(184, 201)]

# By the number of classes: the number of logits, and each class's logit index.
COCO_LOGIT_LAYOUTS = {80: (91, _THING_IDS), 133: (250, _THING_IDS + _STUFF_IDS)}
COCO_CLASS_NAMES = {
    80: list(CocoDataset.METAINFO["classes"]),
    133: list(CocoPanopticDataset.METAINFO["classes"]),
}
